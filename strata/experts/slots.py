"""The memory of a tier's slots, and copies between slots."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from strata.experts.placement import Numbers
from strata.ze.commands import CommandList
from strata.ze.memory import Buffer


class Slots:
    def __init__(self, buffers: Sequence[Buffer], tag: int = 0) -> None:
        self._buffers = buffers
        # With `tag` in their low bits, as kernels are told them, and a last one of 0 for NOWHERE.
        self.addresses = np.array([*(buffer.address | tag for buffer in buffers), 0], np.uint64)

    @property
    def allocations(self) -> set[Buffer]:
        return {buffer.base for buffer in self._buffers}

    def __getitem__(self, slots: Numbers) -> list[Buffer]:
        return [self._buffers[slot] for slot in slots.tolist()]


def allocate(alloc: Callable[[int], Buffer], size: int, count: int, arena_bytes: int) -> list[Buffer]:
    slots: list[Buffer] = []
    while len(slots) < count:
        here = min(count - len(slots), max(1, arena_bytes // size))
        arena = alloc(here * size)
        slots += [arena.slice(index * size, size) for index in range(here)]
    return slots


def record_copies(commands: CommandList, targets: Iterable[Buffer], sources: Iterable[Buffer]) -> None:
    """Records the list afresh."""
    commands.reset()
    for target, source in joined(targets, sources):
        commands.copy(target, source)
    commands.close()


def joined(targets: Iterable[Buffer], sources: Iterable[Buffer]) -> list[tuple[Buffer, Buffer]]:
    """The two in pairs. Neighbours on both sides become one pair."""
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
