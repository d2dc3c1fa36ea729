"""Keeps recurrent states right around drafts, which they cannot simply forget."""

import struct
from collections.abc import Callable, Mapping, Sequence

from strata.ops.program import Region
from strata.worker.messages import Segment, StateCopy
from strata.worker.planning.programs import Shape
from strata.worker.planning.state_copies import DUPLICATE, SETTLE, StateCopyPrograms

_ACCEPTED = struct.Struct("<2I")  # for each sequence: the position of its first draft, and how many stood


class Settler:
    """Brings recurrent states up to date with the drafts that were accepted.

    A delta net's state stops before a window's drafts. Where the sequence goes on tells how many stood.
    """

    def __init__(self, state_copies: StateCopyPrograms, view: Callable[[Region], memoryview]) -> None:
        self._accepted = view(state_copies.accepted.host("runs")) if SETTLE in state_copies.programs else None
        self._copied = (
            view(state_copies.copied.host("sequences")).cast("I")
            if DUPLICATE in state_copies.programs
            else None
        )
        self._first_drafts: dict[int, int] = {}  # their positions, by sequence

    def before(self, segments: Sequence[Segment]) -> list[Shape]:
        """Returns the programs that must run before these segments, and notes where their drafts begin."""
        shapes = []
        if self._first_drafts:
            shapes = self.up_to({segment.sequence: segment.start for segment in segments})
        for segment in segments:
            if segment.drafted and self._accepted is not None:
                self._first_drafts[segment.sequence] = segment.first_draft
        return shapes

    def copying(self, copy: StateCopy) -> list[Shape]:
        """Returns the programs that copy a sequence's state to another, with any drafts that it awaits."""
        self.forget(copy.target)
        if copy.source in self._first_drafts:
            self._first_drafts[copy.target] = self._first_drafts[copy.source]
        if self._copied is None:  # this stage has no such state
            return []
        self._copied[0], self._copied[1] = copy.source, copy.target
        return [Shape(DUPLICATE, 1)]

    def forget(self, sequence: int) -> None:
        """Drops the drafts of a sequence whose state is about to be replaced."""
        self._first_drafts.pop(sequence, None)

    def up_to(self, positions: Mapping[int, int]) -> list[Shape]:
        """Returns the programs that bring each sequence's state to its position in `positions`."""
        firsts = {sequence: self._first_drafts.pop(sequence, at) for sequence, at in positions.items()}
        due = {sequence: first for sequence, first in firsts.items() if first < positions[sequence]}
        if not due or self._accepted is None:
            return []
        self._accepted[:] = bytes(len(self._accepted))
        for sequence, first in due.items():
            _ACCEPTED.pack_into(self._accepted, sequence * _ACCEPTED.size, first, positions[sequence] - first)
        return [Shape(SETTLE, 1)]
