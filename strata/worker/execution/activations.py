"""Carries a window's activations from one stage of a layer split to the next, through shared memory."""

import mmap

from strata.linux.memory import take_pages
from strata.worker.launch import Stage

HALVES = 2  # a stage writes one window while the next stage reads the window before


class ActivationTransfer:
    """Copies activations between a stage's own host buffer and the memory that it shares with its neighbours.

    Every window passes every stage in order, so their counts of windows name the same half of that memory. A
    card reaches only `activations`, so no page is ever known to two cards.
    """

    def __init__(self, stage: Stage, activations: memoryview, row_bytes: int) -> None:
        self._activations = activations
        self._row_bytes = row_bytes
        self._windows = 0
        self._inbox, self._outbox = (
            None if box is None else _mapped(box, HALVES * activations.nbytes)
            for box in (stage.inbox, stage.outbox)
        )

    def take(self, rows: int) -> None:
        """Fetches the rows from the stage before, ahead of the window's first list."""
        if self._inbox:
            self._activations[: rows * self._row_bytes] = self._inbox[self._half(rows)]

    def give(self, rows: int) -> None:
        """Leaves the rows for the next stage, after the window's last fence."""
        if self._outbox:
            self._outbox[self._half(rows)] = self._activations[: rows * self._row_bytes]
        self._windows += 1

    def skip(self) -> None:
        """Passes over a window that the stages before have run, and that this one will not."""
        self._windows += 1

    def _half(self, rows: int) -> slice:
        start = self._windows % HALVES * self._activations.nbytes
        return slice(start, start + rows * self._row_bytes)


def _mapped(descriptor: int, nbytes: int) -> memoryview:
    """Maps shared memory, which it only ever grows: both sides do this, perhaps for different prefills."""
    take_pages(descriptor, 0, nbytes)
    return memoryview(mmap.mmap(descriptor, nbytes))
