"""Decides how many slots of each size the tiers get. No I/O."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from strata.ops.program import Kind, Region, Storage
from strata.ops.records import divide_up
from strata.ops.weights import Experts

# A mirror that holds all that the card does not has spare slots, for a pool's experts that leave the card.
# Each stays taken until the expert that was promised the card's slot has been fetched, some 25 steps later.
_LEAST_SPARE = 32
_SPARE_SHARE = 0.01

SlotsBySize = dict[int, list[Region]]


@dataclass(frozen=True)
class LayerExperts:
    """The number and the size of a layer's experts. Layers with one slot size share a pool."""

    count: int
    slot_bytes: int


@dataclass(frozen=True)
class Pool:
    """The experts of one size, and the slots for them."""

    experts: int
    own: int  # on the device, and at least 1
    lent: int = 0  # on the device between prompts, whose buffers they lie in
    mirror: int = 0

    @property
    def on_disk(self) -> int:
        return max(0, self.experts - self.own - self.mirror)


@dataclass(frozen=True)
class ExpertBudget:
    """The bytes that experts may take in each tier."""

    device: int
    includes_lent: bool  # whether lent slots count toward `device`, as they do if the user chose the number
    mirror: int


class PromptBuffers:
    """The areas that a prompt chunk's absent experts stream through. Each takes all of any one layer."""

    def __init__(self, layers: Mapping[int, LayerExperts], arena_bytes: int, areas: int = 2) -> None:
        self.storages: list[Storage] = []
        self.areas: list[SlotsBySize] = []  # within an area, the slots of different sizes overlap
        most = {
            size: max(layer.count for layer in layers.values() if layer.slot_bytes == size)
            for size in count_by_size(layers)
        }
        count, largest = max(most.values()), max(most)
        parts = divide_up(count, max(1, arena_bytes // largest))
        part_bytes = divide_up(count, parts) * largest
        for _ in range(areas):
            area = [Storage("streamed experts", part_bytes, Kind.SCRATCH) for _ in range(parts)]
            self.storages += area
            self.areas.append({size: carve(area, {size: wanted})[size] for size, wanted in most.items()})


def share_experts(
    counts: Mapping[int, int], budget: ExpertBudget, lendable: Sequence[Storage]
) -> tuple[dict[int, Pool], SlotsBySize]:
    """Returns the pool of each slot size, and the slots that the storages of `lendable` lend it."""
    own = share_out(counts, budget.device, least=1)
    if budget.includes_lent:
        most_lent = {size: count // 2 for size, count in own.items()}
    else:
        most_lent = {size: counts[size] - count for size, count in own.items()}
    lent = carve(lendable, share_out(most_lent, sum(storage.nbytes for storage in lendable)))
    if budget.includes_lent:
        own = {size: count - len(lent[size]) for size, count in own.items()}
    mirror = size_mirror(counts, own, budget.mirror)
    pools = {size: Pool(count, own[size], len(lent[size]), mirror[size]) for size, count in counts.items()}
    return pools, lent


def layer_sizes(layers: Iterable[Experts]) -> dict[int, LayerExperts]:
    """Returns the number and the size of each layer's experts, by layer."""
    return {experts.layer: LayerExperts(experts.count, experts.slot_bytes) for experts in layers}


def count_by_size(layers: Mapping[int, LayerExperts]) -> dict[int, int]:
    """Returns the number of experts of each slot size."""
    counts = Counter[int]()
    for layer in layers.values():
        counts[layer.slot_bytes] += layer.count
    return dict(counts)


def total_bytes(counts: Mapping[int, int]) -> int:
    """Returns the bytes of so many slots of each size."""
    return sum(size * count for size, count in counts.items())


def share_out(wanted: Mapping[int, int], budget: int, least: int = 0) -> dict[int, int]:
    """Grants the same share of the slots wanted of every size, within `budget` bytes.

    Each size gets `least`, even if that exceeds the budget.
    """
    total = max(1, total_bytes(wanted))
    return {size: min(count, max(least, count * budget // total)) for size, count in wanted.items()}


def spare_slots(experts: int) -> int:
    """Returns the spare slots that the mirror wants for a pool of so many experts."""
    return max(_LEAST_SPARE, int(_SPARE_SHARE * experts))


def size_mirror(counts: Mapping[int, int], own: Mapping[int, int], budget: int) -> dict[int, int]:
    """Returns the mirror's slots of each size: for what the device's `own` leave, and then some spare."""
    needed = share_out({size: count - own[size] for size, count in counts.items()}, budget)
    spare = {
        size: min(spare_slots(counts[size]), own[size]) if 0 < count == counts[size] - own[size] else 0
        for size, count in needed.items()
    }
    spare = share_out(spare, budget - total_bytes(needed))
    return {size: count + spare[size] for size, count in needed.items()}


def carve(storages: Sequence[Storage], wanted: Mapping[int, int]) -> SlotsBySize:
    """Cuts storages into slots that do not overlap, as many of those wanted of each size as fit."""
    slots: SlotsBySize = {size: [] for size in wanted}
    for storage in storages:
        start = 0
        for size in sorted(wanted, reverse=True):
            count = min(wanted[size] - len(slots[size]), (storage.nbytes - start) // size)
            slots[size] += [storage.at(start + index * size, size) for index in range(count)]
            start += count * size
    return slots
