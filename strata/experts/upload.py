"""The way onto the device: disk, mapped host memory, the copy queue, then the kernel that packs tiles.

What is bound for the mirror is packed on the device too, and copied back. The CPU needs neither copy.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import anyio

from strata.ops.binding import Recorder
from strata.ops.kernels import Kernels
from strata.ops.products import pack_kernel, pack_numbers
from strata.ops.records import TILE, round_up
from strata.ops.weights import Slab, Stack
from strata.weights.direct import ALIGNMENT, DirectReader, span
from strata.ze.device import Device
from strata.ze.memory import Buffer, HostBuffer, map_pages

_LANES = 4
_LANE_BYTES = 8 << 20
_PIECE_BYTES = _LANE_BYTES - 2 * ALIGNMENT  # a direct read is widened at both ends
DEVICE_BYTES = HOST_BYTES = 2 * _LANES * _LANE_BYTES  # at most


@dataclass(frozen=True)
class Piece:
    """Rows to be packed into `target`, or bytes to be put there as they are."""

    source: Slab | bytes
    target: Buffer

    @property
    def nbytes(self) -> int:
        return len(self.source) if isinstance(self.source, bytes) else self.source.nbytes

    @property
    def staged_bytes(self) -> int:
        """What it takes of a lane, read or packed."""
        if isinstance(self.source, bytes):
            return span(0, self.nbytes)
        return max(span(self.source.offset, self.nbytes), round_up(self.source.packed_bytes, ALIGNMENT))

    def split(self) -> Iterator["Piece"]:
        """Parts that each fit in a lane."""
        source = self.source
        if isinstance(source, bytes):
            for start in range(0, len(source), _PIECE_BYTES):
                yield Piece(source[start : start + _PIECE_BYTES], self.target.slice(start))
            return
        rows = _PIECE_BYTES // (TILE * source.row_bytes) * TILE
        for first in range(0, source.rows, rows):
            part = source.cut(first, min(rows, source.rows - first))
            yield Piece(part, self.target.slice(first * source.row_bytes))


def pieces_of(stack: Stack, memory: Buffer, expert: int = 0) -> list[Piece]:
    slabs = zip(stack.slabs, stack.offsets, strict=True)
    return [Piece(slab.for_expert(expert), memory.slice(offset, slab.packed_bytes)) for slab, offset in slabs]


class Uploader:
    """Several lanes, so that reads, copies and packing overlap. Uploads take turns."""

    def __init__(self, device: Device, kernels: Kernels, reader: DirectReader, timeout: float) -> None:
        self._lanes = [_Lane(device, kernels, reader, timeout) for _ in range(_LANES)]
        self._turn = anyio.Lock(fast_acquire=True)

    async def upload(self, pieces: Iterable[Piece], progress: Callable[[int], object]) -> None:
        """Returns once the device can use every target. `progress` gets the bytes of each batch."""
        batches = _batches(part for piece in pieces for part in piece.split())

        async def work(lane: _Lane) -> None:
            for batch in batches:
                await lane.carry(batch)
                progress(sum(piece.nbytes for piece, _ in batch))

        async with self._turn, anyio.create_task_group() as tasks:
            for lane in self._lanes:
                tasks.start_soon(work, lane)


_Batch = list[tuple[Piece, int]]  # each with its offset in a lane


def _batches(pieces: Iterable[Piece]) -> Iterator[_Batch]:
    batch: _Batch = []
    used = 0
    for piece in pieces:
        if used + piece.staged_bytes > _LANE_BYTES:
            yield batch
            batch, used = [], 0
        batch.append((piece, used))
        used += piece.staged_bytes
    if batch:
        yield batch


class _Lane:
    """The host sees each stage's fence before it starts the next, so no queue ever waits for another."""

    def __init__(self, device: Device, kernels: Kernels, reader: DirectReader, timeout: float) -> None:
        self._device = device
        self._kernels = kernels
        self._reader = reader
        self._timeout = timeout
        self._staging = device.alloc_host(_LANE_BYTES, "staging")
        self._landing: Buffer = self._staging
        self._leaving = None
        if not kernels.target.cpu:
            self._landing = device.alloc(_LANE_BYTES, "landing")
            self._leaving = device.alloc(_LANE_BYTES, "leaving")
        # O_DIRECT cannot pin a driver's own host memory, so without import a read goes by pages of ours.
        self._detour = None if self._staging.direct_io else map_pages(_LANE_BYTES)[1]
        self._copying = device.copy.new_list("upload")
        self._packing = device.compute.new_list("pack")

    async def carry(self, batch: _Batch) -> None:
        async with anyio.create_task_group() as tasks:
            for piece, offset in batch:
                tasks.start_soon(self._stage, piece, offset)

        if self._landing is not self._staging:
            last, offset = batch[-1]
            await self._copy([(self._landing, self._staging.slice(0, offset + last.staged_bytes))])

        self._packing.reset()
        recorder = Recorder(self._packing)
        returning = []
        for piece, offset in batch:
            target = piece.target
            if self._leaving and isinstance(target, HostBuffer) and isinstance(piece.source, Slab):
                target = self._leaving.slice(offset, piece.source.packed_bytes)
                returning.append((piece.target, target))
            self._pack(recorder, piece.source, offset, target)
        self._packing.close()
        await self._device.compute.submit([self._packing]).wait(self._timeout)
        if returning:
            await self._copy(returning)

    async def _copy(self, copies: Iterable[tuple[Buffer, Buffer]]) -> None:
        self._copying.reset()
        for target, source in copies:
            self._copying.copy(target, source)
        self._copying.close()
        await self._device.copy.submit([self._copying]).wait(self._timeout)

    async def _stage(self, piece: Piece, offset: int) -> None:
        source, place = piece.source, slice(offset, offset + piece.staged_bytes)
        view = self._staging.view[place]
        if isinstance(source, bytes):
            view[: len(source)] = source
        elif self._detour is None:
            await self._reader.read(source.path, source.offset, source.nbytes, view)
        else:
            await self._reader.read(source.path, source.offset, source.nbytes, self._detour[place])
            view[:] = self._detour[place]

    def _pack(self, recorder: Recorder, source: Slab | bytes, offset: int, into: Buffer) -> None:
        target = self._kernels.target
        if isinstance(source, bytes):
            recorder.copy(into, self._landing.slice(offset, len(source)))
            return
        rows = self._landing.slice(offset + source.offset % ALIGNMENT, source.nbytes)
        kernel, grid = self._kernels[pack_kernel(target)], (source.tiles, 1, 1)
        recorder.launch(kernel, grid, target.team("pack"), [into], [rows], pack_numbers(target, source))
