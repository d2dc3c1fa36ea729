"""Loads a model onto a device, and runs one window at a time on it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Self

from strata._activity import WindowTiming
from strata.experts.store import ExpertStore, ExpertUsage
from strata.models.architecture import Architecture, trunk_experts
from strata.ops.binding import Binding
from strata.ops.kernels import Kernels
from strata.ops.matmul import pack_kernel
from strata.ops.memory_check import check_execution
from strata.ops.program import kernels_of
from strata.ops.records import JOB_ROWS
from strata.ops.residency import FetchTally
from strata.ops.stopwatch import copy_rate
from strata.weights.direct import DirectReader
from strata.worker.execution.activations import ActivationTransfer
from strata.worker.execution.cpu_experts import CpuExperts
from strata.worker.execution.drafting import Chains, Drafter, Settler
from strata.worker.execution.exchange import Exchange
from strata.worker.execution.kv_offload import KvOffload
from strata.worker.execution.loading import load_weights
from strata.worker.execution.ngrams import NgramFeed, texts_after, texts_of
from strata.worker.execution.replay import Hooks, Replayer
from strata.worker.execution.self_test import build_and_test
from strata.worker.execution.timing import Timekeeper
from strata.worker.launch import WorkerLaunch
from strata.worker.messages import Loading, Ready, SampledToken, StepOutput, Window
from strata.worker.planning.context_length import memory_plan
from strata.worker.planning.plan import MemoryBudget, Plan, make_plan
from strata.worker.planning.programs import Shape
from strata.ze.device import Device

_log = logging.getLogger(__name__)

_USES_EVERY = 64  # windows between two reports of the experts' use
_SAVE_SECONDS = 2e-3  # that an empty window waits for a save, and so a new request for that window


@dataclass(slots=True)
class Outcome:
    """What the device has made of a window, until `Runner.conclude` turns it into the answer."""

    window: Window
    acknowledged: list[int]  # the ids of the transfers that have ended
    sampled: list[SampledToken] = field(default_factory=list)
    shapes: set[Shape] = field(default_factory=set)  # of the programs that ran
    usage: ExpertUsage | None = None  # unless it had no segments
    kv_fetches: int = 0
    chains: Chains = Chains([], 0.0)  # noqa: RUF009
    leased_seconds: float = 0.0  # as in StepOutput


class Runner:
    """A loaded model. `run` takes a window through the device, and `conclude` answers it.

    The two are apart so that the next step of a lease can be launched between them.
    """

    def __init__(
        self,
        model: Architecture,
        launch: WorkerLaunch,
        device: Device,
        reader: DirectReader,
        kernels: Kernels,
        plan: Plan,
        budget: MemoryBudget,
        binding: Binding,
        store: ExpertStore,
        cpu_experts: CpuExperts | None,
    ) -> None:
        self.plan = plan
        self.device = device
        self.binding = binding
        self.on_card = not kernels.target.cpu  # so the host may spin without taking a core from kernels
        self._experts = sum(experts.count for experts in trunk_experts(model).values())
        self.ready = Ready(
            memory=memory_plan(plan, launch, budget),
            pages=plan.programs.caches.config.pages,
            chunks=plan.chunk_costs(kernels.target),
            runs_ahead=self.on_card,
            places=store.letters[: self._experts],
            has_draft_layer=model.draft is not None,
            records=[(plan.programs.state_copies.page.nbytes, plan.programs.state_copies.state.nbytes)],
        )
        self._store = store
        self._exchange = Exchange(plan.programs, binding.view)
        self._kv_fetches = FetchTally(plan.programs.caches.fetch_counter, binding.view)
        self._timekeeper = Timekeeper(device.clock)
        self._replayer = Replayer(
            device,
            binding,
            plan,
            store,
            cpu_experts,
            self._timekeeper,
            model.layer_count,
            launch.window_timeout,
        )
        state_copies = plan.programs.state_copies
        self._settler = Settler(state_copies, binding.view)
        self._drafter = Drafter(
            plan.programs, self._exchange, self._replayer, store, launch.options.spec_min_p
        )
        self._kv_offload = None
        if launch.parking is not None:
            self._kv_offload = KvOffload(
                launch.parking,
                state_copies,
                binding.view,
                self._replayer,
                self._settler,
                launch.window_timeout,
            )
        self._windows = 0
        self._ngrams = NgramFeed(model.description.ngrams, reader) if model.description.ngrams else None
        self._lookups = {
            shape: (binding.view(lookup.count), binding.view(lookup.rows))
            for shape, lookup in plan.programs.lookups.items()
        }
        self._activation_transfer = None
        if launch.stage:
            activations = binding.view(plan.programs.transferred.at())
            self._activation_transfer = ActivationTransfer(
                launch.stage, activations, 4 * model.residual_width
            )
        self._first_layer = model.layers.start
        self._measure_copy = partial(copy_rate, device, kernels)
        self._copy_rate: float | None = None
        self._shapes_run: set[Shape] = set()

    @classmethod
    async def load(
        cls,
        model: Architecture,
        launch: WorkerLaunch,
        device: Device,
        reader: DirectReader,
        report: Callable[[Loading], None],
        budget: MemoryBudget,
        open_cpu: Callable[[], Device],
    ) -> Self:
        """Builds and tests the kernels, allocates what the plan says, and uploads the weights."""
        kernels = Kernels(device)
        if not kernels.target.cpu:
            await check_execution(device, kernels, launch.window_timeout)
        sound = False
        while not sound:  # each turn that fails has set a fast source aside
            plan = make_plan(model, launch, kernels.target, budget)
            needed = [pack_kernel(kernels.target), *kernels_of(chain(*plan.programs.by_shape.values()))]
            sound = await build_and_test(
                device,
                kernels,
                needed,
                launch.window_timeout,
                lambda *counts: report(Loading("kernels", *counts)),
            )

        if plan.lists.chunk_rows < plan.programs.prefill:
            _log.warning(
                "prompts are read in chunks of %d tokens, since a layer of %d might take %s so long that its "
                "driver gives up; lower the prefill to match, which frees memory",
                plan.lists.chunk_rows,
                plan.programs.prefill,
                device.info.name,
            )

        binding = Binding(device, kernels, plan.layout)
        cpu, cpu_experts = kernels, None
        if not kernels.target.cpu and (plan.mirror_slots or plan.programs.from_disk):
            cpu = Kernels(open_cpu(), card=kernels.target)
            await cpu.build([pack_kernel(cpu.target)])
        if plan.programs.handover:
            cpu_experts = CpuExperts(cpu, plan, binding, launch.miss_rates, launch.options.cpu_share)
            await cpu_experts.build(lambda *counts: report(Loading("kernels", *counts)))
        store = await load_weights(model, launch, plan, device, kernels, binding, reader, cpu, report)
        return cls(model, launch, device, reader, kernels, plan, budget, binding, store, cpu_experts)

    async def run(
        self, window: Window, progress: Callable[[], None], launched: Callable[[], None] = lambda: None
    ) -> Outcome:
        """Runs a window's transfers, then the model, the sampler and the draft layer.

        `progress` is called whenever there is some, and `launched` whenever the host is about to wait for
        the device. By its first return, the last outcome must have been concluded.
        """
        if window.transfers or self._saving:
            await self._transfer(window, Hooks(progress, launched, None))
        if not window.segments:
            return Outcome(window, self._ended_transfers())
        if window.timing == "kernels" and self._copy_rate is None:
            self._copy_rate = await self._measure_copy()
        rows = sum(len(segment.tokens) for segment in window.segments)
        body = self.plan.programs.body_for(rows, prompt=window.prompt)
        if self._ngrams is None:
            return await self._run(window, body, Hooks(progress, launched, None))
        count, target = self._lookups[body]
        if self._ngrams.is_few(rows) and not window.segments[0].upcoming:
            await self._ngrams.begin(texts_of(window.segments))  # first, since the drive takes longest
            fill = partial(self._ngrams.fill, window.segments, count, target, self.on_card)
            return await self._run(window, body, Hooks(progress, launched, fill))
        async with self._ngrams.filling(window.segments, count, target, progress) as filled:
            return await self._run(window, body, Hooks(progress, launched, filled.wait))

    def conclude(
        self, outcome: Outcome, send: Callable[[StepOutput], None], *, continues: bool = False
    ) -> None:
        """Answers a window, and does those of its chores that the next one's start need not wait for."""
        if outcome.usage is None:
            send(StepOutput([], acknowledged=outcome.acknowledged))
            return
        window = outcome.window
        self._windows += 1
        ends_request = (window.closing and not window.lease) or window.stops_at(outcome.sampled)
        reports_uses = window.prompt or ends_request or self._windows % _USES_EVERY == 0
        if reports_uses:
            self._store.learn()
        traffic = self._store.count(outcome.usage)
        send(
            StepOutput(
                outcome.sampled,
                new_kernels=self._new_kernels(outcome.shapes),
                timing=self._timing(window),
                traffic=traffic if self.plan.experts else None,
                uses=self._store.uses[: 4 * self._experts] if reports_uses and self.plan.experts else None,
                places=self._store.letters[: self._experts] if reports_uses else b"",
                kv_fetches=outcome.kv_fetches,
                drafts=outcome.chains.drafts,
                draft_seconds=outcome.chains.seconds,
                draft_layer_failed=self._drafter.failed,
                acknowledged=outcome.acknowledged,
                continues=continues,
                leased_seconds=outcome.leased_seconds,
            )
        )
        # After the answer, so that the engine need not wait for it. A cut step that is running would.
        if not (continues and self.plan.programs.miss_counts):
            self._store.learn()

    async def anticipate(self, window: Window, sampled: list[SampledToken]) -> None:
        """Starts reading the n-gram rows of the tokens just sampled, which the next step likely needs."""
        if self._ngrams and (texts := texts_after(window, sampled)):
            await self._ngrams.begin(texts)

    @property
    def _saving(self) -> bool:
        return self._kv_offload is not None and self._kv_offload.saving

    def _ended_transfers(self) -> list[int]:
        return self._kv_offload.take_ended() if self._kv_offload else []

    async def _transfer(self, window: Window, hooks: Hooks) -> None:
        """Starts the window's transfers, and moves on a save that is under way."""
        assert self._kv_offload
        for transfer in window.transfers:
            await self._kv_offload.start(transfer, hooks)
        await self._kv_offload.advance(hooks, 0 if window.segments or window.transfers else _SAVE_SECONDS)
        if not self.on_card:  # where its thread would take a core from the kernels
            await self._kv_offload.finish(hooks)

    async def _run(self, window: Window, body: Shape, hooks: Hooks) -> Outcome:
        rows = self._exchange.write_rows(window.segments)
        self.device.trace.passed(self._first_layer)
        if self._activation_transfer:
            self._activation_transfer.take(rows)
        programs = self.plan.programs
        async with self._store.window(
            rows,
            programs.most_chosen,
            hooks.progress,
            prompt=body.kind == "prompt",
            long=programs.is_long(body),
        ):
            sampled, ran = await self._replay(window, body, rows, hooks)
            if window.lease:  # the next step waits for the drive and for nothing else
                await self.anticipate(window, sampled)
            chains = await self._drafter.chains(window, sampled, hooks, ran)
        if self._activation_transfer:
            self._activation_transfer.give(rows)
        return Outcome(
            window,
            self._ended_transfers(),
            sampled=sampled,
            shapes=ran,
            usage=self._store.leave(),
            kv_fetches=self._kv_fetches.take(),
            chains=chains,
        )

    async def _replay(
        self, window: Window, body: Shape, rows: int, hooks: Hooks
    ) -> tuple[list[SampledToken], set[Shape]]:
        """Runs the body, and the head for each group of samples. Returns the tokens and the shapes run."""
        shapes = [*self._settler.before(window.segments), body]
        ran, reach = set(shapes), window.segments[0].start + rows
        sampled: list[SampledToken] = []
        for first in range(0, len(window.samples), JOB_ROWS):
            if first:
                hooks.progress()
                self._timekeeper.collect()
            samples = window.samples[first : first + JOB_ROWS]
            self._exchange.write_samples(samples)
            ran.add(head := self.plan.programs.shape_for("head", len(samples)))
            await self._replayer.run([*shapes, head], rows, window.timing, hooks, reach)
            sampled += self._exchange.read_sampled(samples)
            shapes, rows = [], 1
        if shapes:
            await self._replayer.run(shapes, rows, window.timing, hooks, reach)
        return sampled, ran

    def _new_kernels(self, ran: set[Shape]) -> list[str]:
        """Returns the names of these shapes' kernels, unless all the shapes have run before."""
        if ran <= self._shapes_run:
            return []
        self._shapes_run |= ran
        programs = self.plan.programs.by_shape
        return sorted({kernel.label for shape in ran for kernel in kernels_of(programs[shape])})

    def _timing(self, window: Window) -> WindowTiming | None:
        if not window.timing:
            self._timekeeper.forget()
            return None
        position = max(segment.start + len(segment.tokens) for segment in window.segments)
        ceiling = self._copy_rate if window.timing == "kernels" else None
        return self._timekeeper.close_window(window.prompt, position, ceiling)
