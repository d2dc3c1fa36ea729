"""The experts' slots on the device, and the loading of them as the cache decides."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping

import numpy as np
import numpy.typing as npt

from strata.experts.cache import ExpertCache, Shelf, Wave
from strata.experts.upload import Piece, Uploader, pieces_of
from strata.ops.weights import Experts
from strata.ze.device import Device
from strata.ze.memory import Buffer

Table = npt.NDArray[np.uint64]  # a slot's address, or 0, for each expert of a layer


def shelves_of(layers: Iterable[Experts]) -> dict[int, Shelf]:
    return {experts.layer: Shelf(experts.count, experts.slot_bytes) for experts in layers}


class ExpertStore:
    def __init__(
        self,
        device: Device,
        uploader: Uploader,
        layers: Iterable[Experts],
        pools: Mapping[int, int],
        arena_bytes: int,
    ) -> None:
        self.loads = 0  # experts read for windows so far
        self._uploader = uploader
        self._layers = {experts.layer: experts for experts in layers}
        self._cache = ExpertCache(shelves_of(self._layers.values()), pools)
        self._slots = {size: _allocate(device, size, count, arena_bytes) for size, count in pools.items()}

    def first_fill(self) -> list[tuple[Experts, list[Piece], Table]]:
        """For each layer, what to upload at the start, and the table that then holds."""
        return [
            (self._layers[layer], self._pieces(layer, wave), self._table(layer, wave))
            for layer, wave in self._cache.first_fill()
        ]

    async def waves(
        self, layer: int, chosen: npt.NDArray[np.int64], progress: Callable[[int], object]
    ) -> AsyncIterator[Table]:
        """Tables that between them name every chosen expert. Each step reuses slots, so the caller takes
        it only after the fence of whatever used the table before.
        """
        for wave in self._cache.waves(layer, chosen):
            if pieces := self._pieces(layer, wave):
                await self._uploader.upload(pieces, progress)
                self.loads += int(wave.absent.sum())
            yield self._table(layer, wave)

    def age(self) -> None:
        self._cache.age()

    def _pieces(self, layer: int, wave: Wave) -> list[Piece]:
        experts = self._layers[layer]
        slots = self._slots[experts.slot_bytes]
        absent = zip(wave.experts[wave.absent].tolist(), wave.slots[wave.absent].tolist(), strict=True)
        return [
            piece
            for expert, slot in absent
            for stack in (experts.gate_up, experts.down)
            for piece in pieces_of(stack, slots[slot], expert)
        ]

    def _table(self, layer: int, wave: Wave) -> Table:
        experts = self._layers[layer]
        table = np.zeros(experts.count, np.uint64)
        table[wave.experts] = [self._slots[experts.slot_bytes][slot].address for slot in wave.slots.tolist()]
        return table


def _allocate(device: Device, size: int, count: int, arena_bytes: int) -> list[Buffer]:
    slots: list[Buffer] = []
    while len(slots) < count:
        here = min(count - len(slots), max(1, arena_bytes // size))
        arena = device.alloc(here * size, "expert slots")
        slots += [arena.slice(index * size, size) for index in range(here)]
    return slots
