"""Streams a prompt chunk's absent experts to the device, a layer at a time, without evicting any."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import pairwise

import anyio
import anyio.abc
import numpy as np

from strata.experts.placement import NOWHERE, Numbers
from strata.experts.tiers import Addresses, Slots, Tiers, TrafficMeter
from strata.experts.upload import Uploader, record_copies
from strata.ze.device import Device
from strata.ze.memory import Buffer

# With this many choices for each expert, all are sent before the router has run. Routers have favourites:
# at 8 choices each, gpt-oss-120b's stand-in leaves half of them unchosen.
_AHEAD_CHOICES = 10


def least_choices_ahead(experts: int) -> int:
    """Returns how many choices among a layer's `experts` a chunk must make to be sent them all, ahead."""
    return _AHEAD_CHOICES * experts


@dataclass
class _Delivery:
    """One layer's absent experts, on their way into its area."""

    experts: Numbers  # in the order of their slots in the area
    unpacked: int  # how many of the first arrive as the file has them
    arrived: anyio.Event = field(default_factory=anyio.Event)
    is_followed: bool = False  # whether the other area has been left to the next layer


class PromptStreamer:
    """Sends each layer's absent experts into one of two areas, so that one is filled while the other is read.

    A chunk that will choose nearly all sends them while the layer before runs. Any other waits for each
    router, and sends only what that chose, as every chunk does on a card with room for only one area.

    Packing an expert from disk is a kernel, which would wait for the layer that is running, and the disk with
    it. So where copies have an engine of their own, what is sent ahead is packed between the two layers.
    """

    def __init__(
        self,
        device: Device,
        uploader: Uploader,
        tiers: Tiers,
        areas: Sequence[Mapping[int, Sequence[Buffer]]],  # each with slots of every size
        layers: Sequence[int],  # those that a prompt passes
        timeout: float,
    ) -> None:
        self._queue = device.copy
        self._packs_late = device.copy is not device.compute
        self._may_send_ahead = len(areas) > 1
        self._uploader = uploader
        self._tiers = tiers
        self._timeout = timeout
        slots = [{size: Slots(buffers) for size, buffers in area.items()} for area in areas]
        self._area: dict[int, Slots] = {}  # by layer
        self._other_area: dict[int, Slots] = {}
        for turn, layer in enumerate(layers):
            size = tiers.layers[layer].slot_bytes
            self._area[layer] = slots[turn % len(slots)][size]
            self._other_area[layer] = slots[(turn + 1) % len(slots)][size]
        self._following = dict(pairwise(layers))
        self._lists = {layer: self._queue.new_list(f"experts of layer {layer}") for layer in layers}
        self._recorded: dict[int, bytes] = {}  # the mirror's slots that each list copies
        self._reading = anyio.Lock()  # the earlier layer gets all of the disk
        # Of the chunk that is running:
        self._deliveries: dict[int, _Delivery] = {}
        self._tasks: anyio.abc.TaskGroup
        self._meter: TrafficMeter
        self._progress: Callable[[], None]

    @asynccontextmanager
    async def chunk(
        self, choices: int, meter: TrafficMeter, progress: Callable[[], None]
    ) -> AsyncIterator[None]:
        """Owns the transfers of a window in which each layer makes `choices` choices."""
        first = next(iter(self._tiers.layers.values()))
        self._meter, self._progress = meter, progress
        async with anyio.create_task_group() as self._tasks:
            if self._may_send_ahead and choices >= least_choices_ahead(first.count):
                self._send(first.layer)
            yield

    @property
    def is_sending_ahead(self) -> bool:
        """Whether a layer's experts have been sent whose router has yet to run."""
        return bool(self._deliveries)

    async def fill_both_areas(self) -> None:
        """Starts the delivery after the one that is under way, for a chunk that has to pause between layers.

        No kernel may be running.
        """
        await self._follow(next(iter(self._deliveries)))

    async def receive(self, layer: int, chosen: Numbers) -> Addresses:
        """Waits until the experts that a layer's router chose are on the device, and returns their addresses.

        Since that router has run, the layer before is done with the other area, and the next may have it.
        """
        if layer in self._deliveries:
            await self._follow(layer)
        else:
            self._send(layer, chosen)
        delivery = self._deliveries.pop(layer)
        if not delivery.arrived.is_set():  # otherwise the device gets its work before the next list is made
            with self._meter.stalling():
                await delivery.arrived.wait()
        first = self._tiers.placement.firsts[layer]
        table = self._tiers.addresses(self._tiers.experts_of(layer))
        table[delivery.experts - first] = self._area[layer].addresses[: len(delivery.experts)]
        return table[chosen - first]

    async def read(
        self, layer: int, experts: Numbers, targets: Sequence[Buffer], progress: Callable[[], None]
    ) -> None:
        """Brings experts from the disk to the device, outside any chunk's deliveries."""
        await self._uploader.upload(self._tiers.pieces(layer, experts, targets), lambda _: progress())

    async def _follow(self, layer: int) -> None:
        """Starts the next layer's delivery, unless that has been done. The other area must be free."""
        delivery = self._deliveries[layer]
        if not delivery.is_followed:
            delivery.is_followed = True
            await self._pack(layer)  # by way of the other area, so before the next layer is sent there
            if layer in self._following:
                self._send(self._following[layer])

    async def _pack(self, layer: int) -> None:
        """Packs those of a layer's experts that arrive as the file has them."""
        delivery = self._deliveries[layer]
        if delivery.unpacked:
            slots = np.arange(delivery.unpacked)
            landed, spare = self._area[layer][slots], self._other_area[layer][slots]
            with self._meter.stalling():
                await delivery.arrived.wait()
                await self._uploader.repack(self._tiers.layers[layer], landed, spare)

    def _send(self, layer: int, chosen: Numbers | None = None) -> None:
        """Starts the delivery of the chosen experts, or else of all, ahead of the layer's router."""
        placement = self._tiers.placement
        experts = self._tiers.numbers(layer) if chosen is None else chosen
        absent = experts[placement.card.slots[experts] == NOWHERE]
        sources = placement.mirror.slots[absent]
        unpacked = int(np.count_nonzero(sources == NOWHERE)) if chosen is None and self._packs_late else 0
        # Those on disk first, and then in the mirror's order.
        self._deliveries[layer] = _Delivery(absent[np.argsort(sources, kind="stable")], unpacked)
        self._tasks.start_soon(self._deliver, layer, self._deliveries[layer])

    async def _deliver(self, layer: int, delivery: _Delivery) -> None:
        """Copies a delivery's experts from the mirror, and meanwhile reads the others from disk."""
        tiers, experts = self._tiers, delivery.experts
        sources = tiers.placement.mirror.slots[experts]
        targets = self._area[layer][np.arange(len(experts))]
        on_disk = int(np.count_nonzero(sources == NOWHERE))
        self._meter.link_bytes += len(experts) * tiers.layers[layer].slot_bytes
        self._meter.disk_bytes += on_disk * tiers.layers[layer].slot_bytes
        copying = None
        if on_disk < len(experts):
            if self._recorded.get(layer) != sources.tobytes():
                record_copies(self._lists[layer], targets[on_disk:], tiers.mirror[sources[on_disk:]])
                self._recorded[layer] = sources.tobytes()
            copying = self._queue.submit([self._lists[layer]])
        if on_disk:
            read = self._uploader.upload_unpacked if delivery.unpacked else self._uploader.upload
            pieces = tiers.pieces(layer, experts[:on_disk], targets[:on_disk])
            async with self._reading:
                await read(pieces, lambda _: self._progress())
        if copying:
            await copying.wait(self._timeout)
        delivery.arrived.set()
