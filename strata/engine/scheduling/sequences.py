"""Keeps track of the device's sequences, and of the saved recurrent states that idle ones still hold."""

from strata.engine.scheduling.prefix_cache import Checkpoint


class SequencePool:
    """Hands out sequences. One that holds a checkpoint goes last, or to a request that goes on from that."""

    def __init__(self, count: int) -> None:
        self._free: dict[int, Checkpoint | None] = dict.fromkeys(range(count))  # the longest idle first

    @property
    def has_free(self) -> bool:
        return bool(self._free)

    def holding(self, checkpoint: Checkpoint | None) -> int | None:
        """Returns a free sequence that has this state, if there is one."""
        return next((each for each, held in self._free.items() if held and held is checkpoint), None)

    def take(self, wanted: int | None = None) -> int:
        """Returns the free sequence that is `wanted`, or else the one whose state is least likely to be."""
        if wanted is None:
            empty = [each for each, held in self._free.items() if not (held and held.holders)]
            wanted = min(empty, default=next(iter(self._free)))
        del self._free[wanted]
        return wanted

    def give_back(self, sequence: int, holds: Checkpoint | None = None) -> None:
        self._free[sequence] = holds

    def forget_states(self) -> None:
        self._free = dict.fromkeys(self._free)
