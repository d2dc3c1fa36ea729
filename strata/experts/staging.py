"""Brings a prompt chunk's absent experts to the device, a layer at a time, without evicting any."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import pairwise

import anyio
import anyio.abc
import numpy as np

from strata.experts.meter import Meter
from strata.experts.placement import NOWHERE, Numbers
from strata.experts.slots import Slots, record_copies
from strata.experts.tiers import Tiers
from strata.experts.upload import Uploader
from strata.ze.memory import Buffer
from strata.ze.queue import Queue

# With this many choices for each expert, nearly all are chosen, so they are sent before the router has run.
_AHEAD_CHOICES = 4


@dataclass
class _Delivery:
    experts: Numbers  # in the order of their slots in the area
    arrived: anyio.Event = field(default_factory=anyio.Event)


class Stager:
    """Layers take turns in two areas, so that one is filled while the other is read."""

    def __init__(
        self,
        queue: Queue,
        uploader: Uploader,
        tiers: Tiers,
        areas: Sequence[Mapping[int, Sequence[Buffer]]],  # slots of each size
        meter: Meter,
        timeout: float,
    ) -> None:
        self._queue = queue
        self._uploader = uploader
        self._tiers = tiers
        self._meter = meter
        self._timeout = timeout
        slots = [{size: Slots(buffers) for size, buffers in area.items()} for area in areas]
        self._areas = {
            layer: slots[turn % len(slots)][experts.slot_bytes]
            for turn, (layer, experts) in enumerate(tiers.layers.items())
        }
        self._following = dict(pairwise(tiers.layers))
        self._lists = {layer: queue.new_list(f"experts of layer {layer}") for layer in tiers.layers}
        self._recorded: dict[int, bytes] = {}  # the mirror's slots that each list copies
        self._reading = anyio.Lock()  # the earlier layer gets all of the disk
        self._deliveries: dict[int, _Delivery] = {}
        self._tasks: anyio.abc.TaskGroup
        self._progress: Callable[[int], None]

    @asynccontextmanager
    async def chunk(self, choices: int, progress: Callable[[int], None]) -> AsyncIterator[None]:
        """Owns the transfers of a window in which each layer makes `choices` choices."""
        first = next(iter(self._tiers.layers.values()))
        self._progress = progress
        async with anyio.create_task_group() as self._tasks:
            if choices >= _AHEAD_CHOICES * first.count:
                self._send(first.layer, self._tiers.numbers(first.layer))
            yield

    async def addresses(self, layer: int, chosen: Numbers) -> np.ndarray:
        """Of the chosen experts, once all are on the device. The layer before must have finished."""
        if layer not in self._deliveries:
            self._send(layer, chosen)
        elif (following := self._following.get(layer)) is not None:
            self._send(following, self._tiers.numbers(following))
        delivery = self._deliveries.pop(layer)
        if not delivery.arrived.is_set():  # otherwise the device gets its work before the next list is made
            with self._meter.stalling():
                await delivery.arrived.wait()
        first = self._tiers.placement.firsts[layer]
        table = self._tiers.addresses(self._tiers.span(layer))
        table[delivery.experts - first] = self._areas[layer].addresses[: len(delivery.experts)]
        return table[chosen - first]

    def _send(self, layer: int, experts: Numbers) -> None:
        placement = self._tiers.placement
        absent = experts[placement.card.slots[experts] == NOWHERE]
        # Those on disk first, and then in the mirror's order.
        self._deliveries[layer] = _Delivery(absent[np.argsort(placement.mirror.slots[absent], kind="stable")])
        self._tasks.start_soon(self._deliver, layer, self._deliveries[layer])

    async def _deliver(self, layer: int, delivery: _Delivery) -> None:
        tiers, experts = self._tiers, delivery.experts
        sources, targets = tiers.placement.mirror.slots[experts], self._areas[layer][np.arange(len(experts))]
        on_disk, size = int((sources == NOWHERE).sum()), tiers.layers[layer].slot_bytes
        self._meter.link_bytes += len(experts) * size
        self._meter.disk_bytes += on_disk * size
        copying = None
        if on_disk < len(experts):
            if self._recorded.get(layer) != sources.tobytes():
                record_copies(self._lists[layer], targets[on_disk:], tiers.mirror[sources[on_disk:]])
                self._recorded[layer] = sources.tobytes()
            copying = self._queue.submit([self._lists[layer]])
        if on_disk:
            async with self._reading:
                pieces = tiers.pieces(layer, experts[:on_disk], targets[:on_disk])
                await self._uploader.upload(pieces, lambda _: self._progress(layer))
        if copying:
            await copying.wait(self._timeout)
        delivery.arrived.set()
