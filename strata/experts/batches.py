"""Describes what is to be uploaded, and groups it into few reads and launches. No I/O."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from strata.ops.records import TILE
from strata.ops.weights import Slab, Stack
from strata.weights.direct import ALIGNMENT, aligned_size
from strata.ze.memory import Buffer

BATCH_BYTES = 8 << 20
MOST_PIECES = BATCH_BYTES // ALIGNMENT  # in a batch
_PIECE_BYTES = BATCH_BYTES - 2 * ALIGNMENT  # a direct read is widened at both ends


class Piece(NamedTuple):
    """One upload: rows of the file to be packed into `target`, or bytes to be put there as they are."""

    source: Slab | bytes
    target: Buffer

    @property
    def nbytes(self) -> int:
        return len(self.source) if isinstance(self.source, bytes) else self.source.nbytes

    def split(self) -> Iterator["Piece"]:
        """Yields parts that each fit in a batch."""
        source = self.source
        if isinstance(source, bytes):
            for start in range(0, len(source), _PIECE_BYTES):
                yield Piece(source[start : start + _PIECE_BYTES], self.target.slice(start))
        elif source.packed_bytes <= _PIECE_BYTES:
            yield self
        else:
            rows = _PIECE_BYTES // (TILE * source.row_bytes) * TILE
            for first in range(0, source.rows, rows):
                part = source.cut(first, min(rows, source.rows - first))
                yield Piece(part, self.target.slice(first * source.packed_row_bytes))


def pieces_of(stack: Stack, memory: Buffer, expert: int = 0) -> list[Piece]:
    """Returns the uploads that put a matrix, or one expert of it, into `memory`."""
    slabs = zip(stack.slabs, stack.offsets, strict=True)
    return [Piece(slab.for_expert(expert), memory.slice(offset, slab.packed_bytes)) for slab, offset in slabs]


class PlacedPiece(NamedTuple):
    """A piece with its offset in the buffers of the lane that carries it."""

    piece: Piece
    read_to: int  # where its first byte is read to


class FileRead(NamedTuple):
    """One read from the file into a lane's buffer."""

    offset: int
    nbytes: int
    read_to: int  # where the page that holds `offset` goes


@dataclass
class Batch:
    """Pieces of one file that fit in BATCH_BYTES. Neighbours share a read."""

    path: Path | None = None
    pieces: list[PlacedPiece] = field(default_factory=list)
    reads: list[FileRead] = field(default_factory=list)
    read_bytes: int = 0

    def take(self, piece: Piece) -> bool:
        """Adds a piece, or returns False, with nothing changed, if it does not fit."""
        source, nbytes = piece.source, piece.nbytes
        if isinstance(source, bytes):
            return self._place(piece, self.read_bytes, self.read_bytes + aligned_size(0, nbytes))
        if self.path not in (None, source.path):
            return False
        read = FileRead(source.offset, nbytes, self.read_bytes)
        extends_last = self._ends_at(source.offset)
        if extends_last:
            last = self.reads[-1]
            read = FileRead(last.offset, last.nbytes + nbytes, last.read_to)
        first = read.read_to + read.offset % ALIGNMENT + read.nbytes - nbytes
        read_end = read.read_to + aligned_size(read.offset, read.nbytes)
        if not self._place(piece, first, read_end):
            return False
        self.path = source.path
        if extends_last:
            self.reads.pop()
        self.reads.append(read)
        return True

    def _ends_at(self, offset: int) -> bool:
        """Says whether the batch's last piece is read from just before this offset of the file."""
        if not self.reads or not isinstance(self.pieces[-1].piece.source, Slab):
            return False
        return self.reads[-1].offset + self.reads[-1].nbytes == offset

    def _place(self, piece: Piece, first: int, read_end: int) -> bool:
        if read_end > BATCH_BYTES or len(self.pieces) == MOST_PIECES:
            return False
        self.pieces.append(PlacedPiece(piece, first))
        self.read_bytes = read_end
        return True


def batches(pieces: Iterable[Piece]) -> Iterator[Batch]:
    """Groups pieces into batches, in their order."""
    batch = Batch()
    for part in (part for piece in pieces for part in piece.split()):
        if not batch.take(part):
            yield batch
            batch = Batch()
            batch.take(part)
    if batch.pieces:
        yield batch
