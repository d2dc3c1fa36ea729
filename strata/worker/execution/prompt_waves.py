"""Serves a short prompt's experts at each cut, without evicting any.

card   hits, and a wave of fetched experts | a further wave | ... |    | collect, next layer ...
CPU    the mirrored experts with the fewest rows ................
disk   the first wave's | the next wave's | ...
"""

import time
from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from strata.experts.placement import NO_EXPERTS, Numbers
from strata.experts.store import Choices, ExpertStore
from strata.experts.waves import Wave, cpu_work, deal
from strata.ops.binding import Binding
from strata.ops.fetch import UNUSED
from strata.worker.execution.cpu_experts import CpuExperts
from strata.worker.planning.programs import Programs
from strata.ze.queue import Submission

_LONGEST_NAP = 150e-6  # seconds, since the card idles until the host sees a wave end


class PromptWaves:
    """The host's part in a short prompt's program, which is cut after each router."""

    def __init__(
        self,
        binding: Binding,
        programs: Programs,
        store: ExpertStore,
        cpu_experts: CpuExperts | None,
        timeout: float,
        spins: bool,
    ) -> None:
        assert programs.waves
        self._spins = spins and cpu_experts is not None  # whose threads leave the host a core
        self._computing: Submission | None = None  # the CPU's share, until it is seen to end
        self._cpu_ended = 0.0
        self._binding = binding
        self._waves = waves = programs.waves
        self._store = store
        self._cpu_experts = cpu_experts
        self._timeout = timeout
        binding.view(waves.mailbox.host("size")).cast("I")[0] = waves.size
        self._ids = np.frombuffer(binding.view(waves.mailbox.host("ids")), np.uint32)
        self._sources = np.frombuffer(binding.view(waves.mailbox.host("sources")), np.uint64)
        self._addresses = np.frombuffer(binding.view(waves.mailbox.host("addresses")), np.uint64)
        if handover := programs.handover:
            self._cpu_addresses = np.frombuffer(binding.view(handover.addresses.at()), np.uint64)
            self._cpu_pairs = np.frombuffer(binding.view(handover.marked_pairs.at()), np.uint32)

    async def serve(
        self, shape_rows: int, layer: int, ids: npt.NDArray[np.uint32], submit: Callable[[], Submission]
    ) -> None:
        """Has the experts of `ids` computed, and returns once all are. `submit` starts a wave."""
        choices, for_cpu = self._store.note_short_layer(layer, ids), NO_EXPERTS
        fetched = choices.mirrored
        if self._cpu_experts:
            splitter = self._cpu_experts.prompt_splitter(shape_rows, layer)
            for_cpu = fetched[splitter.for_cpu(choices.rows[fetched])]
            fetched = np.setdiff1d(fetched, for_cpu, assume_unique=True)
            self._cpu_addresses[: len(choices.rows)] = 0
            self._cpu_addresses[for_cpu] = choices.addresses[for_cpu]
            self._computing = self._cpu_experts.start(shape_rows, layer) if len(for_cpu) else None
            self._cpu_pairs[: len(ids)] = self._cpu_addresses[ids] != 0
            if self._spins:
                self._cpu_experts.stay_awake()
        began = time.monotonic()
        await self._run(
            shape_rows, layer, deal(choices.hits, choices.on_disk, fetched, self._waves.size), choices, submit
        )
        card_seconds = time.monotonic() - began
        if self._computing:
            await self._await(self._computing)
            self._watch_cpu()
        if self._cpu_experts and not len(choices.on_disk):  # while the disk is read, nobody watches the two
            splitter.card.note(len(fetched), card_seconds)
            if len(for_cpu):
                splitter.cpu.note(float(cpu_work(choices.rows[for_cpu]).sum()), self._cpu_ended - began)
        self._store.count_short_layer(layer, link=len(fetched) + len(choices.on_disk), cpu=len(for_cpu))

    async def _await(self, submission: Submission) -> None:
        nap = 0.0 if self._spins else _LONGEST_NAP
        await submission.wait(self._timeout, longest_nap=nap, meanwhile=self._watch_cpu)

    def _watch_cpu(self) -> None:
        if self._computing and self._computing.done():
            self._computing, self._cpu_ended = None, time.monotonic()

    async def _run(
        self,
        shape_rows: int,
        layer: int,
        waves: list[Wave],
        choices: Choices,
        submit: Callable[[], Submission],
    ) -> None:
        spare = self._binding.buffer(self._waves.spare_slots[shape_rows, layer])
        slot_bytes, running = spare.nbytes // self._waves.size, None
        for wave in waves:
            slots = range(wave.first_slot, wave.first_slot + len(wave.read))
            targets = [spare.slice(slot * slot_bytes, slot_bytes) for slot in slots]
            if targets:
                await self._store.read_into(layer, wave.read, targets)
            if running:
                await self._await(running)
            self._addresses[:] = 0
            self._addresses[wave.hits] = choices.addresses[wave.hits]
            self._addresses[wave.read] = [target.address for target in targets]
            self._write_fetches(slots.stop, wave.fetched, choices)
            running = submit()
        assert running
        await self._await(running)

    def _write_fetches(self, first_slot: int, experts: Numbers, choices: Choices) -> None:
        slots = slice(first_slot, first_slot + len(experts))
        self._sources[:] = UNUSED
        self._sources[slots], self._ids[slots] = choices.addresses[experts], experts
