"""Copies of KV pages and recurrent states to and from host memory. See spirv/memory/parking.cl."""

from collections.abc import Sequence
from typing import NamedTuple

from strata.ops.builder import ProgramBuilder
from strata.ops.program import Region, Storage
from strata.ops.records import divide_up

_WORD = 16  # bytes
_WORK_GROUP_BYTES = {"cpu": 1 << 20, "gpu": 32 << 10}


class Side(NamedTuple):
    """Where a copy reads or writes."""

    memory: Region
    places: Region | None  # None for records that lie end to end


class Record:
    """The layout of one page or one sequence in host memory: its part of each storage, end to end."""

    def __init__(self, storages: Sequence[Storage], places: int) -> None:
        """Each storage has `places` equal parts."""
        self._parts = {storage: storage.nbytes // places for storage in storages}
        assert not any(nbytes % _WORD for nbytes in self._parts.values())
        self.nbytes = sum(self._parts.values())
        self.parts = [(storage.name, nbytes) for storage, nbytes in self._parts.items()]

    def carry(self, builder: ProgramBuilder, records: Region, places: Region, *, back: bool) -> None:
        """Fills a record for each row from its entry of `places`, or puts it `back` there."""
        offset = 0
        for storage, nbytes in self._parts.items():
            own, packed = Side(storage.at(), places), Side(records.skip(offset), None)
            target, source = (own, packed) if back else (packed, own)
            copy_parts(builder, nbytes, target, source, self.nbytes)
            offset += nbytes

    def duplicate(self, builder: ProgramBuilder, targets: Region, sources: Region) -> None:
        """Copies, for each row, what one place holds to another."""
        for storage, nbytes in self._parts.items():
            copy_parts(builder, nbytes, Side(storage.at(), targets), Side(storage.at(), sources))


def copy_parts(
    builder: ProgramBuilder, nbytes: int, target: Side, source: Side, record_bytes: int = 0
) -> None:
    """Copies `nbytes` for each row. On a side without places, they lie `record_bytes` apart."""
    builder.launch(
        builder.target.kernel("parking", "carry"),
        [divide_up(nbytes, _WORK_GROUP_BYTES[builder.target.shape]), builder.rows],
        target=target.memory,
        source=source.memory,
        target_places=target.places,
        source_places=source.places,
        count=builder.live,
        words=nbytes // _WORD,
        record_words=record_bytes // _WORD,
        moved=2 * builder.rows * nbytes,
    )


def clear(builder: ProgramBuilder, storage: Storage) -> None:
    """Fills a storage with zeros."""
    work_groups = divide_up(storage.nbytes, _WORK_GROUP_BYTES[builder.target.shape])
    builder.launch(
        builder.target.kernel("parking", "clear"),
        [work_groups],
        target=storage.at(),
        count=storage.nbytes // 4,
    )
