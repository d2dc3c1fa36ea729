"""Finds saved pages and states where the workers keep them: in each stage's memory for the prefix cache."""

import os
import weakref
from collections.abc import Iterator, Sequence

from strata.engine.scheduling.prefix_cache import Checkpoint, SavedPage
from strata.worker.messages import unit_bytes

Part = SavedPage | Checkpoint


class CacheMemory:
    """The prefix cache's memory.

    It has descriptors of its own, which stay open for as long as a thread still uses them.
    """

    def __init__(
        self, descriptors: Sequence[int], records: Sequence[tuple[int, int]], state_units: int
    ) -> None:
        """`records` has each stage's bytes of a page and of a state."""
        self.page_bytes, self.state_bytes = map(sum, zip(*records, strict=True))
        self._stages = []
        for descriptor, (page, state) in zip(map(os.dup, descriptors), records, strict=True):
            weakref.finalize(self, os.close, descriptor)
            self._stages.append((descriptor, page, state, unit_bytes(page, state, state_units)))

    def pieces(self, part: Part) -> Iterator[tuple[int, int, int]]:
        """Yields the descriptor, the offset and the size of each piece of a part, in a file's order."""
        for descriptor, page, state, unit in self._stages:
            nbytes = page if isinstance(part, SavedPage) else state
            for start, at in zip(range(0, nbytes, unit), part.units, strict=False):
                yield descriptor, at * unit, min(unit, nbytes - start)
