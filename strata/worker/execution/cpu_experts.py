"""Runs the CPU as a second device, which computes its share of a window's misses in the mirror."""

import time
from collections.abc import Callable

import numpy as np

from strata.experts.miss_split import MissRates, MissSplitter
from strata.experts.waves import PromptSplitter
from strata.linux.machine import allowed_cpus, default_threads
from strata.ops.binding import Binding
from strata.ops.kernels import Kernels
from strata.ops.layout import MemoryLayout
from strata.ops.program import Command, kernels_of
from strata.ops.records import JOB_ROWS
from strata.worker.planning.plan import Plan
from strata.ze.queue import Shortcut, Submission

_REVIEW_LAYERS = 128  # that run between two corrections of a split
_AWAKE_SECONDS = 0.02  # after a layer, in which the threads spin for the next. Waking one takes 50 µs or more
_MANY_CPUS = 8


def threads_beside_card(wanted: int | None) -> int:
    """Returns the CPU's threads, which leave a logical CPU to the worker, and of many one to the server."""
    cpus = len(allowed_cpus())
    return max(1, min(wanted or default_threads(), cpus - (2 if cpus > _MANY_CPUS else 1)))


class CpuExperts:
    """The CPU's programs for each layer's experts, and the splits that tell the card what to leave to them.

    `build` must return before anything else is used. `rows` are always those of a shape.
    """

    def __init__(
        self, kernels: Kernels, plan: Plan, card: Binding, rates: MissRates, cpu_share: float | None
    ) -> None:
        programs, handover = plan.programs, plan.programs.handover
        assert handover
        self._kernels = kernels
        self._queue = kernels.device.compute
        layers = programs.model.description.experts
        self._programs: dict[tuple[int, int], list[Command]] = {
            (shape.rows, experts.layer): handover.on_cpu(kernels.target, shape.rows, experts)
            for shape in programs.by_shape
            if shape.kind in ("decode", "draft") or shape in programs.short
            for experts in layers
        }
        layout = MemoryLayout(self._programs.values(), [], plan.arena_bytes)
        self._binding = Binding(kernels.device, kernels, layout, sharing=card)
        self._lists: dict[tuple[int, int], Shortcut] = {}
        self._awake_until = 0.0

        self._slot_bytes = {experts.layer: experts.slot_bytes for experts in layers}
        kinds = {(rows, self._slot_bytes[layer]) for rows, layer in self._programs}
        self._prompt_splitters = {
            (rows, size): PromptSplitter(size, rates, cpu_share) for rows, size in kinds if rows > JOB_ROWS
        }
        kinds -= self._prompt_splitters.keys()
        self._splitters = {(rows, size): MissSplitter(size, rates, cpu_share) for rows, size in kinds}
        self._tables = {kind: np.frombuffer(card.view(handover.link_counts(*kind)), "<u4") for kind in kinds}
        self._unwritten = {kind: self._link_counts(kind) for kind in kinds}

    async def build(self, progress: Callable[[int, int], object]) -> None:
        """Builds the kernels and records the lists."""
        needed = [kernel for program in self._programs.values() for kernel in kernels_of(program)]
        await self._kernels.build(needed, progress)
        for (rows, layer), program in self._programs.items():
            commands = self._binding.record(f"the CPU's experts of layer {layer}", program)
            self._lists[rows, layer] = self._queue.shortcut(commands)

    def start(self, rows: int, layer: int) -> Submission:
        """Starts to compute the experts that the card has just left to the CPU."""
        return self._lists[rows, layer].start()

    def stay_awake(self) -> None:
        """Keeps the threads spinning for the layers to come. Most calls find that done already."""
        if (now := time.monotonic()) > self._awake_until - _AWAKE_SECONDS / 2:
            self._queue.stay_awake(_AWAKE_SECONDS)
            self._awake_until = now + _AWAKE_SECONDS

    def splitter(self, rows: int, layer: int) -> MissSplitter:
        return self._splitters[rows, self._slot_bytes[layer]]

    def prompt_splitter(self, rows: int, layer: int) -> PromptSplitter:
        return self._prompt_splitters[rows, self._slot_bytes[layer]]

    def review_splits(self) -> None:
        """Corrects the splits by the times that have been noted. This is for a moment when the host idles."""
        for kind, splitter in self._splitters.items():
            if splitter.layers >= _REVIEW_LAYERS:
                self._unwritten[kind] = self._link_counts(kind)

    def write_splits(self) -> None:
        """Tells the card of any corrections. No program may be running."""
        while self._unwritten:
            kind, counts = self._unwritten.popitem()
            self._tables[kind][:] = counts

    def _link_counts(self, kind: tuple[int, int]) -> list[int]:
        return self._splitters[kind].link_counts(len(self._tables[kind]) - 1)
