"""Has each window's experts where its kernels will look for them, and learns from what was chosen."""

from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import NamedTuple

import anyio
import numpy as np
import numpy.typing as npt

from strata._errors import DeviceError
from strata._types import ExpertTraffic
from strata.experts.meter import Meter
from strata.experts.mover import Mover
from strata.experts.placement import Numbers
from strata.experts.staging import Stager
from strata.experts.tiers import Tiers
from strata.experts.upload import Uploader
from strata.ops.fetch import IN_MIRROR

_PROMPT_STEPS = 64  # the decode steps that a chunk counts for at most, so that its answer can outweigh it

_Addresses = npt.NDArray[np.uint64]
_Tally = npt.NDArray[np.uint32]


class Visit(NamedTuple):
    """What a window leaves to be learned from."""

    prompt: bool
    rows: int
    tallies: _Tally | None  # each expert's uses, if the host did not see them at cuts
    addresses: _Addresses  # that it ran with


class ExpertStore:
    """`places` and `tallies` are host memory, with an entry for each expert. Kernels read the first, and
    it is written only while none runs. The second gets a copy of the device's counts, which wrap round.
    """

    def __init__(
        self,
        tiers: Tiers,
        uploader: Uploader,
        mover: Mover,
        stager: Stager | None,
        meter: Meter,
        places: _Addresses,
        tallies: _Tally,
        adapt_every: int,
    ) -> None:
        self._tiers = tiers
        self._placement = tiers.placement
        self._uploader = uploader
        self._mover = mover
        self._stager = stager
        self._meter = meter
        self._places = places
        self._tallies = tallies
        self._adapt_every = adapt_every
        self._tallied = np.zeros_like(tallies)
        self._steps = 0  # since the last round of moves
        self._prompt, self._rows, self._cut = False, 1, False  # of the window that is running
        self._publish()

    @property
    def uses(self) -> bytes:
        return self._placement.uses.tobytes()

    @asynccontextmanager
    async def window(
        self, prompt: bool, rows: int, chosen: int, progress: Callable[[int], None]
    ) -> AsyncIterator[None]:
        """Around all of a window's lists. Each of its rows takes `chosen` experts of a layer."""
        self._prompt, self._rows, self._cut = prompt, rows, False
        if prompt and self._stager:
            await self._mover.settle()
            self._placement.vacate()
            async with self._stager.chunk(rows * chosen, progress):
                yield
            self._publish()
        else:
            if self._mover.advance():
                self._publish()
            yield

    async def bring(
        self,
        layer: int,
        ids: npt.NDArray[np.uint32],
        run: Callable[[], Coroutine[None, None, None]],
        progress: Callable[[int], None],
    ) -> None:
        """At a cut after a router. `run` computes those of the layer's experts that have an address.

        It is called for as many waves as it takes, but for the last, which is left to the caller.
        """
        span, self._cut = self._tiers.span(layer), True
        if ids.max() >= span.stop - span.start:
            raise DeviceError(f"the router of layer {layer} chose an expert that does not exist")
        counts = np.bincount(ids)
        chosen = span.start + np.flatnonzero(counts)
        self._placement.note(chosen, counts[counts > 0] * _weight(self._rows))
        addresses = self._tiers.addresses(chosen)
        self._meter.count(addresses)
        if self._prompt and self._stager:
            self._places[chosen] = await self._stager.addresses(layer, chosen)
            return
        present, absent = chosen[addresses != 0], chosen[addresses == 0]
        self._tell(span, present)
        while len(absent):
            tier, slots = self._placement.admit(absent, keep=present)
            loading, absent = absent[: len(slots)], absent[len(slots) :]
            pieces = self._tiers.pieces(layer, loading, self._tiers.slots_of(tier)[slots])
            with self._meter.stalling():
                async with anyio.create_task_group() as tasks:
                    if len(present):
                        tasks.start_soon(run)
                    await self._uploader.upload(pieces, lambda _: progress(layer))
            nbytes = len(loading) * self._tiers.layers[layer].slot_bytes
            self._meter.disk_bytes += nbytes
            # It is packed on the device, so one for the mirror goes there and back.
            self._meter.link_bytes += nbytes * (2 if tier is self._placement.mirror else 1)
            self._tell(span, present := loading)

    def leave(self) -> Visit:
        """After a window's last fence. It is quick, since the device is idle."""
        before, self._tallied = self._tallied, self._tallies.copy()
        return Visit(self._prompt, self._rows, None if self._cut else self._tallied - before, self._published)

    def learn(self, visit: Visit) -> ExpertTraffic:
        """Before the next window's first cut, though that window may be running."""
        if visit.tallies is not None:
            chosen = np.flatnonzero(visit.tallies != 0)
            self._placement.note(chosen, visit.tallies[chosen] * _weight(visit.rows))
            self._meter.count(visit.addresses[chosen])
            self._count_fetches(chosen, visit.addresses[chosen])
        self._placement.age(min(visit.rows, _PROMPT_STEPS))
        self._steps += 1
        able = self._stager and not visit.prompt and not self._mover.busy
        if able and (0 < self._adapt_every <= self._steps or self._placement.has_vacancy):
            self._meter.link_bytes += self._mover.prepare()
            self._steps = 0
        return self._meter.take()

    def _tell(self, span: slice, experts: Numbers) -> None:
        """Gives these an address, and no others of the layer."""
        self._places[span] = 0
        self._places[experts] = addresses = self._tiers.addresses(experts)
        self._count_fetches(experts, addresses)

    def _count_fetches(self, experts: Numbers, addresses: _Addresses) -> None:
        self._meter.link_bytes += int(self._placement.sizes[experts[addresses & IN_MIRROR != 0]].sum())

    def _publish(self) -> None:
        self._places[:] = self._published = self._tiers.addresses(slice(len(self._places)))


def _weight(rows: int) -> float:
    return min(1.0, _PROMPT_STEPS / rows)
