"""Uploads weights from the file, by mapped host memory, the copy queue and the kernel that packs tiles.

The CPU needs no copy, and it is the CPU's uploader that fills a card's mirror.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from itertools import chain, islice
from typing import NamedTuple

import anyio
import numpy as np
import numpy.typing as npt

from strata.experts.batches import BATCH_BYTES, MOST_PIECES, Batch, Piece, batches
from strata.linux.memory import map_pages
from strata.ops.binding import Recorder
from strata.ops.kernels import Kernels
from strata.ops.matmul import PackShape, pack_kernel, pack_shape
from strata.ops.records import TILE, divide_up
from strata.ops.weights import Experts
from strata.weights.direct import DirectReader
from strata.ze.commands import CommandList
from strata.ze.device import Device
from strata.ze.memory import Buffer, HostBuffer

_LANES = 6
_JOB_BYTES = 16  # a target's address and a source's offset, as in spirv/matmul/pack.cl
LISTS = 2 * _LANES  # command lists
DEVICE_BYTES = _LANES * BATCH_BYTES  # at most
HOST_BYTES = 2 * DEVICE_BYTES + _LANES * MOST_PIECES * _JOB_BYTES


class Uploader:
    """Carries pieces to their targets in several lanes, so that reads, copies and packing overlap.

    Uploads that run at once share the lanes. Once a call has raised, the uploader must not be used again.
    """

    def __init__(self, device: Device, kernels: Kernels, reader: DirectReader, timeout: float) -> None:
        self._free = asyncio.Queue[_Lane](_LANES)
        in_ram = [(BATCH_BYTES, "upload reads"), (MOST_PIECES * _JOB_BYTES, "pack jobs")]
        on_card = [] if kernels.target.cpu else [(BATCH_BYTES, "landing")]
        host = iter(device.alloc_many(in_ram * _LANES, device.alloc_host))
        card = iter(device.alloc_many(on_card * _LANES, device.alloc))
        for _ in range(_LANES):
            reads, jobs = next(host), next(host)
            buffers = _LaneBuffers(reads, jobs, landing=next(card, reads))
            self._free.put_nowait(_Lane(device, kernels, reader, buffers, timeout))

    async def upload(self, pieces: Iterable[Piece], progress: Callable[[int], object]) -> None:
        """Returns once the device can use every target. `progress` gets the bytes of each batch."""
        await self._spread(_Lane.carry, pieces, progress)

    async def upload_unpacked(self, pieces: Iterable[Piece], progress: Callable[[int], object]) -> None:
        """Uploads rows as the file has them, which needs no compute queue. `repack` finishes the job."""
        await self._spread(_Lane.carry_unpacked, pieces, progress)

    async def repack(self, experts: Experts, slots: Sequence[Buffer], spare: Sequence[Buffer]) -> None:
        """Packs the experts that lie unpacked in `slots`, by way of as many `spare` ones."""
        most = MOST_PIECES // len(experts.slabs)  # experts whose jobs fit in a lane's table
        async with self._lane() as lane:
            for first in range(0, len(slots), most):
                await lane.repack(experts, slots[first : first + most], spare[first : first + most])

    @asynccontextmanager
    async def _lane(self) -> AsyncIterator["_Lane"]:
        lane = await self._free.get()  # its holders' deadlines cover this
        yield lane
        self._free.put_nowait(lane)  # not after a failure, when the device may still be using it

    async def _spread(
        self,
        move: Callable[["_Lane", Batch], Awaitable[None]],
        pieces: Iterable[Piece],
        progress: Callable[[int], object],
    ) -> None:
        """Groups the pieces into batches, and has free lanes `move` them."""
        waiting = batches(pieces)

        async def work(first: Batch) -> None:
            for batch in chain([first], waiting):
                async with self._lane() as lane:
                    await move(lane, batch)
                progress(sum(placed.piece.nbytes for placed in batch.pieces))

        async with anyio.create_task_group() as tasks:
            for first in islice(waiting, _LANES):
                tasks.start_soon(work, first)


class _LaneBuffers(NamedTuple):
    """The memory of one lane. The CPU packs from `reads` straight into the targets."""

    reads: HostBuffer
    jobs: HostBuffer
    landing: Buffer  # where the pack kernel reads


class _Lane:
    """The buffers and command lists that carry one batch at a time.

    The host sees each copy's or kernel's fence before it starts the next, so no queue waits for another.
    """

    def __init__(
        self, device: Device, kernels: Kernels, reader: DirectReader, buffers: _LaneBuffers, timeout: float
    ) -> None:
        self._device = device
        self._kernels = kernels
        self._reader = reader
        self._timeout = timeout
        self._host, self._jobs, self._landing = buffers
        # O_DIRECT cannot pin a driver's own host memory, so without import a read goes by pages of ours.
        self._pages = self._host.view if self._host.direct_io else map_pages(BATCH_BYTES)[1]
        self._copying = device.copy.new_list("upload")
        self._packing = device.compute.new_list("pack")

    async def carry(self, batch: Batch) -> None:
        """Reads a batch, copies it to the device, and packs it into its targets."""
        await self._read(batch)
        if self._landing is not self._host:
            await self._copy([self._landing], [self._host.slice(0, batch.read_bytes)])
        self._record_packing(batch)
        await self._pack()

    async def carry_unpacked(self, batch: Batch) -> None:
        """Reads a batch, and copies its pieces to their targets as they are."""
        await self._read(batch)
        await self._copy(
            [piece.target.slice(0, piece.nbytes) for piece, _ in batch.pieces],
            [self._host.slice(read_to, piece.nbytes) for piece, read_to in batch.pieces],
        )

    async def repack(self, experts: Experts, slots: Sequence[Buffer], spare: Sequence[Buffer]) -> None:
        """Copies `slots` to `spare`, and packs them from there back into place."""
        self._packing.reset()
        recorder, runs = Recorder(self._packing), joined(spare, slots)
        first = 0
        for aside, landed in runs:
            recorder.copy(aside, landed)
        for aside, landed in runs:
            for slab, offset in experts.slabs:
                offsets = np.arange(offset, landed.nbytes, experts.slot_bytes, dtype=np.uint64)
                jobs = np.stack([landed.address + offsets, offsets], axis=1)
                self._launch(recorder, pack_shape(self._kernels.target, slab), 0, aside, jobs, first)
                first += len(jobs)
        await self._pack()

    async def _read(self, batch: Batch) -> None:
        if batch.path:
            parts = [(read.offset, read.nbytes, self._pages[read.read_to :]) for read in batch.reads]
            await self._reader.read(batch.path, parts)
        for (source, _), read_to in batch.pieces:
            if isinstance(source, bytes):
                self._pages[read_to : read_to + len(source)] = source
        if not self._host.direct_io:
            self._host.view[: batch.read_bytes] = self._pages[: batch.read_bytes]

    def _record_packing(self, batch: Batch) -> None:
        """Records a launch for the pieces of each shape."""
        self._packing.reset()
        recorder, target = Recorder(self._packing), self._kernels.target
        jobs = defaultdict[tuple[PackShape, int], list[tuple[int, int]]](list)
        for (source, into), read_to in batch.pieces:
            if isinstance(source, bytes):
                recorder.copy(into, self._landing.slice(read_to, len(source)))
                continue
            ragged_size = source.row_bytes // 2 if source.is_ragged else 0
            jobs[pack_shape(target, source), ragged_size].append((into.address, read_to))

        first = 0
        for shape, alike in jobs.items():
            self._launch(recorder, *shape, self._landing, np.array(alike, np.uint64), first)
            first += len(alike)

    def _launch(
        self,
        recorder: Recorder,
        shape: PackShape,
        ragged_size: int,
        source: Buffer,
        jobs: npt.NDArray[np.uint64],
        first: int,
    ) -> None:
        """Records one launch of the pack kernel, whose `jobs` go into the lane's table from entry `first`.

        If rows end within a block, `ragged_size` is their length in 16-bit units, and otherwise 0.
        """
        table = self._jobs.slice(first * _JOB_BYTES, jobs.nbytes)
        table.view[:] = jobs.tobytes()
        target = self._kernels.target
        kernel = target.kernel("pack", "pack_ragged") if ragged_size else pack_kernel(target, many=True)
        recorder.launch(
            self._kernels,
            kernel,
            (divide_up(shape.rows, TILE), len(jobs), 1),
            source=source,
            jobs=table,
            **shape._asdict(),
            **({"row_size": ragged_size} if ragged_size else {}),
        )

    async def _pack(self) -> None:
        self._packing.close()
        await self._device.compute.submit([self._packing]).wait(self._timeout)

    async def _copy(self, targets: Iterable[Buffer], sources: Iterable[Buffer]) -> None:
        record_copies(self._copying, targets, sources)
        await self._device.copy.submit([self._copying]).wait(self._timeout)


def record_copies(commands: CommandList, targets: Iterable[Buffer], sources: Iterable[Buffer]) -> None:
    """Records a list afresh, with a copy from each source to its target."""
    commands.reset()
    for target, source in joined(targets, sources):
        commands.copy(target, source)
    commands.close()


def joined(targets: Iterable[Buffer], sources: Iterable[Buffer]) -> list[tuple[Buffer, Buffer]]:
    """Pairs targets with sources. Neighbours on both sides become one pair."""
    runs: list[tuple[Buffer, Buffer]] = []
    for pair in zip(targets, sources, strict=True):
        if runs and all(map(_adjoin, runs[-1], pair)):
            runs[-1] = _join(runs[-1][0], pair[0]), _join(runs[-1][1], pair[1])
        else:
            runs.append(pair)
    return runs


def _adjoin(first: Buffer, second: Buffer) -> bool:
    return first.base is second.base and first.address + first.nbytes == second.address


def _join(first: Buffer, second: Buffer) -> Buffer:
    return Buffer(first.address, first.nbytes + second.nbytes, first.name, first.base)
