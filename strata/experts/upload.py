"""The way onto the device: disk, mapped host memory, the copy queue, then the kernel that packs tiles.

What is bound for the mirror is packed on the device too, and copied back. The CPU needs neither copy.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain, islice

import anyio
import numpy as np

from strata.experts.batches import BATCH_BYTES, MOST_PIECES, Batch, Piece, batches
from strata.experts.slots import record_copies
from strata.ops.binding import Recorder
from strata.ops.kernels import Kernels
from strata.ops.products import pack_kernel, pack_numbers
from strata.weights.direct import DirectReader
from strata.ze.device import Device
from strata.ze.memory import Buffer, HostBuffer, map_pages

_LANES = 6
_JOB_BYTES = 16  # a target's address and a source's offset, as in spirv/pack.cl
DEVICE_BYTES = 2 * _LANES * BATCH_BYTES  # at most
HOST_BYTES = DEVICE_BYTES + _LANES * MOST_PIECES * _JOB_BYTES


class Uploader:
    """Several lanes, so that reads, copies and packing overlap. Uploads that run at once share them."""

    def __init__(self, device: Device, kernels: Kernels, reader: DirectReader, timeout: float) -> None:
        self._free = asyncio.Queue[_Lane](_LANES)
        for _ in range(_LANES):
            self._free.put_nowait(_Lane(device, kernels, reader, timeout))

    async def upload(self, pieces: Iterable[Piece], progress: Callable[[int], object]) -> None:
        """Returns once the device can use every target. `progress` gets the bytes of each batch.

        If it raises, the uploader must not be used again.
        """
        waiting = batches(pieces)

        async def work(first: Batch) -> None:
            for batch in chain([first], waiting):
                lane = await self._free.get()  # its holders' deadlines cover this
                await lane.carry(batch)
                self._free.put_nowait(lane)  # not after a failure, when the device may still be using it
                progress(sum(placed.piece.nbytes for placed in batch.pieces))

        async with anyio.create_task_group() as tasks:
            for first in islice(waiting, _LANES):
                tasks.start_soon(work, first)


class _Lane:
    """The host sees each stage's fence before it starts the next, so no queue ever waits for another."""

    def __init__(self, device: Device, kernels: Kernels, reader: DirectReader, timeout: float) -> None:
        self._device = device
        self._kernels = kernels
        self._reader = reader
        self._timeout = timeout
        self._staging = device.alloc_host(BATCH_BYTES, "staging")
        self._jobs = device.alloc_host(MOST_PIECES * _JOB_BYTES, "pack jobs")
        self._landing: Buffer = self._staging
        self._leaving = None
        if not kernels.target.cpu:
            self._landing = device.alloc(BATCH_BYTES, "landing")
            self._leaving = device.alloc(BATCH_BYTES, "leaving")
        # O_DIRECT cannot pin a driver's own host memory, so without import a read goes by pages of ours.
        self._pages = self._staging.view if self._staging.direct_io else map_pages(BATCH_BYTES)[1]
        self._copying = device.copy.new_list("upload")
        self._packing = device.compute.new_list("pack")

    async def carry(self, batch: Batch) -> None:
        await self._stage(batch)
        if self._landing is not self._staging:
            await self._copy([self._landing], [self._staging.slice(0, batch.staged_bytes)])
        returning = self._record_packing(batch)
        await self._device.compute.submit([self._packing]).wait(self._timeout)
        if returning:
            await self._copy(returning.keys(), returning.values())

    async def _stage(self, batch: Batch) -> None:
        if batch.path:
            parts = [(read.offset, read.nbytes, self._pages[read.staged :]) for read in batch.reads]
            await self._reader.read(batch.path, parts)
        for (source, _), staged, _ in batch.pieces:
            if isinstance(source, bytes):
                self._pages[staged : staged + len(source)] = source
        if not self._staging.direct_io:
            self._staging.view[: batch.staged_bytes] = self._pages[: batch.staged_bytes]

    def _record_packing(self, batch: Batch) -> dict[Buffer, Buffer]:
        """One launch for the pieces of each shape. Returns the host targets, with where each was packed."""
        self._packing.reset()
        recorder, target = Recorder(self._packing), self._kernels.target
        returning: dict[Buffer, Buffer] = {}
        jobs = defaultdict[tuple[int, ...], list[tuple[int, int]]](list)
        for (source, into), staged, packed in batch.pieces:
            if isinstance(source, bytes):
                recorder.copy(into, self._landing.slice(staged, len(source)))
                continue
            if self._leaving and isinstance(into, HostBuffer):
                returning[into] = self._leaving.slice(packed, source.packed_bytes)
            address = returning.get(into, into).address
            jobs[source.tiles, *pack_numbers(target, source)].append((address, staged))

        kernel, start = self._kernels[pack_kernel(target, many=True)], 0
        for (tiles, *numbers), alike in jobs.items():
            table = self._jobs.slice(start, len(alike) * _JOB_BYTES)
            table.view[:] = np.array(alike, "<u8").tobytes()
            recorder.launch(
                kernel, (tiles, len(alike), 1), target.team("pack"), [], [self._landing, table], numbers
            )
            start += table.nbytes
        self._packing.close()
        return returning

    async def _copy(self, targets: Iterable[Buffer], sources: Iterable[Buffer]) -> None:
        record_copies(self._copying, targets, sources)
        await self._device.copy.submit([self._copying]).wait(self._timeout)
