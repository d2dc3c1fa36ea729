"""Decides which expert lies in which slot. No I/O.

Every token visits the layers in the same order, which makes "least recently used" evict just what is
needed next. So the victim is the expert used least often, with old uses fading.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

_HALF_LIFE = 256  # windows
_EMPTY = -1

_Numbers = npt.NDArray[np.int64]


@dataclass(frozen=True)
class Shelf:
    """A layer's experts, as the cache sees them. Layers with one slot size share a pool of slots."""

    count: int
    slot_bytes: int


@dataclass(frozen=True)
class Wave:
    """Experts of one layer that are on the device together, once `absent` have been loaded."""

    experts: _Numbers
    slots: _Numbers  # of each, within the layer's pool
    absent: npt.NDArray[np.bool_]


def size_pools(shelves: Mapping[int, Shelf], budget: int) -> dict[int, int]:
    """Slots of each size: the same share of every size's experts, and one at least."""
    counts = Counter[int]()
    for shelf in shelves.values():
        counts[shelf.slot_bytes] += shelf.count
    total = sum(size * count for size, count in counts.items())
    return {size: min(count, max(1, count * budget // total)) for size, count in counts.items()}


class ExpertCache:
    def __init__(self, shelves: Mapping[int, Shelf], pools: Mapping[int, int]) -> None:
        self._shelves = shelves
        # Experts are numbered through all layers. One more entry stands for _EMPTY, whose index is -1.
        *firsts, total = np.cumsum([0, *(shelf.count for shelf in shelves.values())]).tolist()
        self._firsts = dict(zip(shelves, firsts, strict=True))
        self._slots = np.full(total + 1, _EMPTY)
        self._uses = np.zeros(total + 1)
        self._uses[_EMPTY] = -np.inf
        self._owners = {size: np.full(count, _EMPTY) for size, count in pools.items()}

    def first_fill(self) -> Iterator[tuple[int, Wave]]:
        """Fills every slot, sharing each pool evenly among its layers."""
        for size, owners in self._owners.items():
            layers = [layer for layer, shelf in self._shelves.items() if shelf.slot_bytes == size]
            left = len(owners)
            for place, layer in enumerate(sorted(layers, key=lambda layer: self._shelves[layer].count)):
                count = min(self._shelves[layer].count, left // (len(layers) - place))
                left -= count
                yield layer, self._admit(layer, np.arange(count))

    def waves(self, layer: int, chosen: Sequence[int] | _Numbers) -> Iterator[Wave]:
        """Brings each chosen expert in once. Take the next wave only when the last one has run."""
        first, capacity = self._firsts[layer], len(self._owners[self._shelves[layer].slot_bytes])
        experts, counts = np.unique(chosen, return_counts=True)
        self._uses[first + experts] += counts
        # Those present go first, so that none is evicted before its turn.
        experts = experts[np.argsort(self._slots[first + experts] == _EMPTY, kind="stable")]
        for start in range(0, len(experts), capacity):
            yield self._admit(layer, experts[start : start + capacity])

    def age(self) -> None:
        """A window has passed."""
        self._uses *= 0.5 ** (1 / _HALF_LIFE)

    def _admit(self, layer: int, experts: _Numbers) -> Wave:
        owners, numbers = self._owners[self._shelves[layer].slot_bytes], self._firsts[layer] + experts
        absent = self._slots[numbers] == _EMPTY
        if missing := int(absent.sum()):
            worth = self._uses[owners]
            worth[self._slots[numbers[~absent]]] = np.inf
            victims = np.sort(np.argpartition(worth, missing - 1)[:missing])
            self._slots[owners[victims]] = _EMPTY
            owners[victims] = numbers[absent]
            self._slots[numbers[absent]] = victims
        return Wave(experts, self._slots[numbers], absent)
