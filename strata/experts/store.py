"""Has each window's experts where its kernels will look for them, and learns from what was chosen."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from strata._errors import DeviceError, ModelError
from strata._types import ExpertTraffic
from strata.experts.disk_loader import DiskLoader
from strata.experts.placement import NOWHERE, Numbers
from strata.experts.prompt_stream import PromptStreamer
from strata.experts.read_ahead import Guess, ReadAheadPolicy
from strata.experts.tiers import Addresses, ExpertMover, Tiers, TrafficMeter
from strata.ops.fetch import HAS_HOME, IN_MIRROR, MissCounts
from strata.ze.memory import Buffer

_PROMPT_STEPS = 64  # the decode steps that a chunk counts for at most, so that its answer can outweigh it

_Ids = npt.NDArray[np.uint32]  # of experts within their layer, as a router writes them
_Tally = npt.NDArray[np.uint32]


class WildRouteError(DeviceError):
    """A router chose an expert that does not exist. The device is idle."""

    def __init__(self, layer: int) -> None:
        super().__init__(f"the router of layer {layer} chose an expert that does not exist")


class ExpertTables(NamedTuple):
    """The host memory through which the store and the kernels talk."""

    addresses: Addresses  # of each expert. Kernels use them, so they are written only while none runs
    homes: Addresses  # of the slot that awaits each expert whose address has HAS_HOME
    tallies: _Tally  # a copy of the device's counts of each expert's uses, which wrap round


class Choices(NamedTuple):
    """What a short prompt has chosen in one layer. Experts are numbered within that."""

    rows: Numbers  # that chose each expert
    addresses: Addresses  # of each expert, without their tags
    # The chosen experts, by tier:
    hits: Numbers
    mirrored: Numbers
    on_disk: Numbers


@dataclass(frozen=True)
class ExpertUsage:
    """The record of a finished window, from which its traffic is reported and the placement learns."""

    prompt: bool
    rows: int
    meter: TrafficMeter  # what the host counted while it ran
    # The device's tallies before and after it, unless the host noted the uses at a prompt's cuts.
    tallied: tuple[_Tally, _Tally] | None
    addresses: Addresses | None  # that it ran with, if the host did not count its traffic at cuts

    @cached_property
    def tallies(self) -> _Tally:
        """Each expert's uses."""
        assert self.tallied
        return self.tallied[1] - self.tallied[0]

    @cached_property
    def chosen(self) -> Numbers:
        return np.flatnonzero(self.tallies != 0)  # several times faster on truth values than on counts


class ExpertStore:
    """The expert cache as a window sees it. The caller runs the kernels, and the store never calls back.

    A window's lists run inside `window`. If its program is cut, the caller tells of each layer's choices:
    with `stream_layer` in a long prompt, `note_short_layer` in a short one, and `note_layer` in decode, where
    experts on disk then come in further waves, each between `load_wave` and `close_wave`.
    Afterwards `leave` returns the window's record, for `count` and `learn`, which can wait until the next
    window is running.
    """

    def __init__(
        self,
        tiers: Tiers,
        tables: ExpertTables,
        loader: DiskLoader | None,  # None if no expert is on disk
        streamer: PromptStreamer | None,  # None if the device holds every expert
        mover: ExpertMover,
        adapt_every: int,  # decode steps between rounds of moves, or 0 for none
        read_ahead: ReadAheadPolicy,
        draft_layer: int | None,
    ) -> None:
        # Why some of the draft layer's experts are not what their slots hold, if that has happened.
        self.draft_read_error: str | None = None
        self._draft_layer = draft_layer
        self._read_ahead = read_ahead
        self._addresses = tables.addresses.data.cast("B").cast(
            "Q"
        )  # far quicker than numpy for a few entries
        self._tiers = tiers
        self._placement = tiers.placement
        self._tables = tables
        self._loader = loader
        self._streamer = streamer
        self._mover = mover
        self._adapt_every = adapt_every
        self._tallied = np.zeros_like(tables.tallies)  # as they stood after the last window
        self._steps = 0  # since the last round of moves
        self._unlearned: ExpertUsage | None = None
        # Of the window that is running, or else of the next:
        self._meter = TrafficMeter()
        self._prompt = False
        self._rows = 1
        self._was_cut = False
        self._progress: Callable[[], None] = lambda: None
        self._published: Addresses  # a copy of the table, as the window finds it
        self._publish_all()

    @property
    def uses(self) -> bytes:
        """Each expert's recent uses, as float32."""
        return self._placement.uses.tobytes()

    @property
    def letters(self) -> bytes:
        """A letter for each expert: v on the card, r in the mirror, or d on disk only."""
        card, mirror = self._placement.on_card(slice(-1)), self._placement.mirror.slots[:-1] != NOWHERE
        return np.select([card, mirror], list(b"vr"), ord("d")).astype(np.uint8).tobytes()

    def expert_count(self, layer: int) -> int:
        return self._tiers.layers[layer].count

    async def vacate(self) -> None:
        """Evicts the experts that lie in a prompt's buffers, for the next window to use those."""
        if self._streamer:
            self.learn()
            await self._mover.finish()  # no move may be bound for such a slot
            self._placement.empty_lent_slots()
            self._publish_all()

    def window(
        self, rows: int, chosen: int, progress: Callable[[], None], *, prompt: bool, long: bool
    ) -> AbstractAsyncContextManager[None]:
        """Owns the transfers of one window, each of whose rows takes `chosen` experts of a layer.

        A `long` prompt chunk streams whole layers of them, and needs `vacate` first.
        """
        self._prompt, self._rows, self._was_cut = prompt, rows, False
        self._progress = progress
        if long and self._streamer:
            return self._streaming(self._streamer, rows * chosen)
        if self._mover.advance():
            self._publish_all()
        return nullcontext()

    @asynccontextmanager
    async def _streaming(self, streamer: PromptStreamer, choices: int) -> AsyncIterator[None]:
        async with streamer.chunk(choices, self._meter, self._progress):
            yield
        self._publish_all()

    async def stream_layer(self, layer: int, ids: _Ids) -> None:
        """Returns once all the experts that a prompt chunk's router chose have an address on the device."""
        assert self._streamer
        chosen = self._note_choices(layer, ids)
        self._meter.count(self._tiers.addresses(chosen))
        self._tables.addresses[chosen] = await self._streamer.receive(layer, chosen)

    @property
    def is_sending_ahead(self) -> bool:
        """Whether the chunk that is running gets each layer's experts before their router has run."""
        return self._streamer is not None and self._streamer.is_sending_ahead

    async def send_further_ahead(self) -> None:
        """Keeps the link busy while such a chunk pauses between two layers. No kernel may be running."""
        assert self._streamer
        await self._streamer.fill_both_areas()

    def note_short_layer(self, layer: int, ids: _Ids) -> Choices:
        """Counts what a short prompt's router chose, and returns where those experts lie."""
        chosen = self._note_choices(layer, ids) - self._placement.firsts[layer]
        addresses = self._tiers.addresses(self._tiers.experts_of(layer))
        self._meter.count(tagged := addresses[chosen])
        is_mirrored = tagged & IN_MIRROR != 0
        return Choices(
            rows=np.bincount(ids, minlength=len(addresses)),
            addresses=addresses & ~np.uint64(IN_MIRROR | HAS_HOME),
            hits=chosen[(tagged != 0) & ~is_mirrored],
            mirrored=chosen[is_mirrored],
            on_disk=chosen[tagged == 0],
        )

    async def read_into(self, layer: int, experts: Numbers, targets: Sequence[Buffer]) -> None:
        """Brings some of a layer's experts from the disk into memory of the caller's, on the device."""
        assert self._streamer
        self._meter.disk_bytes += len(experts) * self._tiers.layers[layer].slot_bytes
        with self._meter.stalling():
            await self._streamer.read(layer, self._placement.firsts[layer] + experts, targets, self._progress)

    def count_short_layer(self, layer: int, *, link: int, cpu: int) -> None:
        """Counts how many of a layer's experts have crossed the link, and how many the CPU has computed."""
        self._count_paths(layer, MissCounts(0, link, cpu, 0))
        self._progress()

    def note_layer(self, layer: int, ids: list[int], counts: MissCounts) -> list[int]:
        """Counts a decode layer's first wave. Starts to read the chosen experts on disk, and returns them."""
        meter = self._meter
        self._was_cut = True
        meter.vram += counts.hits
        meter.ram += counts.link + counts.cpu
        meter.disk += counts.absent
        self._count_paths(layer, counts)
        if self._loader is None:
            return []
        absent = []
        if counts.absent:
            first = self._placement.firsts[layer]
            absent = [expert for expert in dict.fromkeys(ids) if not self._addresses[first + expert]]
            self._loader.want(layer, absent, meter)
        self._read_ahead.score(layer, ids, needs_disk=bool(absent))
        return absent

    async def load_wave(self, layer: int, absent: list[int]) -> list[int]:
        """Puts as many of a layer's absent experts into slots as fit, and returns the rest.

        No kernel may be running, since any expert may be evicted. Until `close_wave`, the new ones alone of
        their layer have an address, so that kernels skip those that have been computed.
        """
        assert self._loader
        self.learn()
        self._note_fetched()
        tiers, addresses = self._tiers, self._tables.addresses
        numbers = self._placement.firsts[layer] + np.array(absent)
        tier, slots, evicted = self._placement.admit(numbers)
        loaded = numbers[: len(slots)]
        addresses[evicted] = tiers.addresses(evicted)
        addresses[tiers.experts_of(layer)] = 0
        addresses[loaded] = tiers.addresses(loaded)
        for expert, slot in zip(absent, tiers.slots_of(tier)[slots], strict=False):
            try:
                await self._loader.load(layer, expert, slot, self._meter)
            except ModelError as error:
                if layer != self._draft_layer:
                    raise
                self.draft_read_error = str(error)  # the step goes on, and its guesses are thrown away
            self._progress()
        return absent[len(slots) :]

    def close_wave(self, layer: int, counts: MissCounts) -> None:
        """Counts a further wave, once the device has read its addresses, and restores the layer's others."""
        self._count_paths(layer, counts)
        of_layer = self._tiers.experts_of(layer)
        self._tables.addresses[of_layer] = self._tiers.addresses(of_layer)

    def read_ahead(self, predictions: Sequence[tuple[int, list[int]]], chosen: int) -> None:
        """Starts to read likely experts. Each of the next layers comes with its ids, as [rows][chosen]."""
        assert self._loader
        guesses = []
        for distance, (layer, ids) in enumerate(predictions, 1):
            first, count = self._placement.firsts[layer], self.expert_count(layer)
            guesses += [
                Guess(layer, expert, distance, pair % chosen)
                for pair, expert in enumerate(ids)
                if expert < count and not self._addresses[first + expert]
            ]
        if guesses:
            self._loader.read_ahead(
                self._read_ahead.trusted(guesses), self._read_ahead.most_at_once, self._meter
            )

    def stalling(self) -> AbstractContextManager[None]:
        """Counts the time within as spent waiting for experts."""
        return self._meter.stalling()

    def leave(self) -> ExpertUsage:
        """Returns the record of the window that has just ended. It is quick, since the device is idle."""
        self.learn()
        before, self._tallied = self._tallied, self._tables.tallies.copy()
        tallied = None if self._was_cut and self._prompt else (before, self._tallied)
        addresses = None if self._was_cut else self._published
        self._unlearned = ExpertUsage(self._prompt, self._rows, self._meter, tallied, addresses)
        self._meter = TrafficMeter()
        if self._streamer and self._note_fetched():
            self._published = self._tables.addresses.copy()
        return self._unlearned

    def count(self, usage: ExpertUsage) -> ExpertTraffic:
        """Completes a window's traffic with the device's own tallies, and returns it. Call it once."""
        if usage.addresses is not None:
            addresses = usage.addresses[usage.chosen]
            if usage.meter.count(addresses):
                usage.meter.link_bytes += self._mirrored_bytes(usage.chosen, addresses)
        return usage.meter.traffic()

    def learn(self) -> None:
        """Updates the placement from the last window's record, and perhaps prepares a round of moves.

        The caller picks a moment at which the host is idle. If it has not by the time that the placement is
        next needed, the store does this itself.
        """
        usage, self._unlearned = self._unlearned, None
        if usage is None:
            return
        if usage.tallied:
            self._placement.note(usage.chosen, usage.tallies[usage.chosen] * _weight(usage.rows))
        self._placement.age(min(usage.rows, _PROMPT_STEPS))
        self._steps += 1
        may_move = self._streamer and not usage.prompt and not self._mover.busy
        if may_move and (0 < self._adapt_every <= self._steps or self._placement.has_vacancy):
            self._meter.link_bytes += self._mover.prepare()
            self._steps = 0

    def _note_choices(self, layer: int, ids: _Ids) -> Numbers:
        """Counts the uses of what a prompt's router chose, and returns the distinct experts' numbers."""
        self.learn()
        self._was_cut = True
        if ids.max() >= self.expert_count(layer):
            raise WildRouteError(layer)
        counts = np.bincount(ids)
        chosen = self._placement.firsts[layer] + np.flatnonzero(counts)
        self._placement.note(chosen, counts[counts > 0] * _weight(self._rows))
        return chosen

    def _count_paths(self, layer: int, counts: MissCounts) -> None:
        slot_bytes = self._tiers.layers[layer].slot_bytes
        self._meter.link_bytes += counts.link * slot_bytes
        self._meter.cpu += counts.cpu
        self._meter.cpu_bytes += counts.cpu * slot_bytes

    def _mirrored_bytes(self, experts: Numbers, addresses: Addresses) -> int:
        """Returns the bytes that kernels fetch over the link for experts with these addresses."""
        return int(self._placement.sizes[experts[addresses & IN_MIRROR != 0]].sum())

    def _note_fetched(self) -> bool:
        """Tells the placement which slots the kernels have filled, if any. None may be running."""
        slots = np.flatnonzero(self._placement.awaiting)
        owners = self._placement.card.owners[slots]
        filled = slots[self._tables.addresses[owners] == self._tiers.card.addresses[slots]]
        if len(filled):
            self._placement.note_fetched(filled)
        return len(filled) > 0

    def _publish_all(self) -> None:
        """Tells the kernels where every expert lies, and which slots await one."""
        slots = np.flatnonzero(self._placement.awaiting)
        self._tables.homes[self._placement.card.owners[slots]] = self._tiers.card.addresses[slots]
        self._published = self._tiers.addresses(slice(len(self._tables.addresses)))
        self._tables.addresses[:] = self._published


def _weight(rows: int) -> float:
    """Returns what one use counts for in a window of so many rows."""
    return min(1.0, _PROMPT_STEPS / rows)
