"""Loads a model onto a device, and runs one window at a time on it."""

import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Self

import numpy as np
from msgspec.structs import replace

from strata._activity import WindowTiming
from strata._tasks import in_thread
from strata.experts.store import ExpertStore, ExpertUsage
from strata.experts.upload import Uploader
from strata.images.decoding import decode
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
from strata.worker.execution.drafting import Drafter
from strata.worker.execution.exchange import Exchange
from strata.worker.execution.image_rows import ImageRowFile
from strata.worker.execution.kv_offload import KvOffload
from strata.worker.execution.loading import load_weights
from strata.worker.execution.ngrams import NgramFeed, texts_after, texts_of
from strata.worker.execution.replay import Hooks, Replayer
from strata.worker.execution.rigged_drafts import DraftRig
from strata.worker.execution.self_test import build_and_test
from strata.worker.execution.settling import Settler
from strata.worker.execution.timing import Timekeeper
from strata.worker.execution.tower import TowerRunner
from strata.worker.launch import WorkerLaunch
from strata.worker.messages import (
    Encoding,
    Guesses,
    Loading,
    Ready,
    SampledToken,
    SampleRequest,
    StateCopy,
    StepOutput,
    Window,
)
from strata.worker.planning.context_length import memory_plan
from strata.worker.planning.plan import MemoryBudget, Plan, make_plan
from strata.worker.planning.programs import Shape
from strata.worker.planning.tower import kept_rows
from strata.ze.device import Device

_log = logging.getLogger(__name__)

_USES_EVERY = 64  # tokens between two reports of the experts' use
_SAVE_SECONDS = 2e-3  # that an empty window waits for a save, and so a new request for that window

_Masks = Callable[[], Awaitable[list[bytes | None]]]  # waits for those of a step's samples


@dataclass(slots=True)
class Outcome:
    """What the device has made of a window, until `Runner.conclude` turns it into the answer."""

    window: Window
    acknowledged: list[int]  # the ids of the transfers that have ended
    sampled: list[SampledToken] = field(default_factory=list)
    shapes: set[Shape] = field(default_factory=set)  # of the programs that ran
    usage: ExpertUsage | None = None  # unless it had no segments
    kv_fetches: int = 0
    guesses: Guesses = field(default_factory=list)
    seconds: float = 0.0  # this and the next are as in StepOutput
    earlier: list[StepOutput] = field(default_factory=list)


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
        uploader: Uploader,
    ) -> None:
        self.plan = plan
        self.device = device
        self.binding = binding
        self.on_card = not kernels.target.cpu  # so the host may spin without taking a core from kernels
        self._experts = sum(experts.count for experts in trunk_experts(model).values())
        memory = memory_plan(plan, launch, budget)
        table = model.description.ngrams
        in_ram = memory.page_cache_bytes / table.rows.nbytes if table else 0.0
        chunks = plan.chunk_costs(kernels.target, ngrams_in_ram=in_ram)
        self.ready = Ready(
            memory=memory,
            pages=plan.programs.caches.config.pages,
            chunks=replace(chunks, as_asked=not launch.choices.auto_prefill),
            places=store.letters[: self._experts],
            has_draft_layer=model.draft is not None,
            draft_vocabulary=model.draft.shortlist.size if model.draft and model.draft.shortlist else 0,
            image_rows=kept_rows(model.tower, plan.programs.prefill),
            layout=plan.programs.state_copies.layout,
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
        self._drafter = None
        if model.draft:
            self._drafter = Drafter(
                plan.programs, binding.view, self._replayer, store, launch.options.spec_min_p
            )
        self.rig: DraftRig | None = None  # for benchmarks
        rates = launch.miss_rates
        self._miss_rate = rates.link + (rates.cpu if cpu_experts else 0)  # bytes a second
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
        self._ngrams = NgramFeed(table, reader, page_cached=memory.page_cache_bytes) if table else None
        self._lookups = {
            shape: (binding.view(lookup.count), binding.view(lookup.rows))
            for shape, lookup in plan.programs.lookups.items()
        }
        self.tower = None
        if plan.tower:
            self.tower = TowerRunner(
                device, binding, plan.tower, uploader, launch.window_timeout, resident=plan.tower_bytes > 0
            )
        self._image_rows = None if launch.images is None else ImageRowFile(launch.images, model.width)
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
            commands = chain(*plan.programs.by_shape.values(), plan.tower.commands if plan.tower else ())
            needed = [pack_kernel(kernels.target), *kernels_of(commands)]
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
        uploader = Uploader(device, kernels, reader, launch.window_timeout)
        store = await load_weights(
            model, launch, plan, device, kernels, binding, reader, uploader, cpu, report
        )
        runner = cls(
            model, launch, device, reader, kernels, plan, budget, binding, store, cpu_experts, uploader
        )
        # A vocabulary starts with its commonest tokens.
        if runner._drafter and (size := runner.ready.draft_vocabulary):
            hooks = Hooks(lambda: None, lambda: None, None)
            await runner._drafter.use_vocabulary(np.arange(size, dtype="<u4").tobytes(), hooks)
        return runner

    async def run(
        self,
        window: Window,
        progress: Callable[[], None],
        launched: Callable[[], None] = lambda: None,
        *,
        masks: _Masks | None = None,
        copy: StateCopy | None = None,
    ) -> Outcome:
        """Runs a window's transfers and the `copy`, then the model, the sampler and the draft layer.

        `progress` is called whenever there is some, and `launched` whenever the host is about to wait for
        the device. By its first return, the last outcome must have been concluded.
        """
        if not window.segments:
            await self._prepare(window, copy, Hooks(progress, launched, None))
            if window.image:
                await self._encode(window.image, progress)
            return Outcome(window, self._ended_transfers())
        if window.timing == "kernels" and self._copy_rate is None:
            self._copy_rate = await self._measure_copy()
        rows = sum(len(segment.tokens) for segment in window.segments)
        body = self.plan.programs.body_for(rows, prompt=window.prompt)
        # The reads start first, since the drive is slowest.
        ngrams, segments = self._ngrams, window.segments
        if ngrams and (segments[0].upcoming or not ngrams.is_few(rows)):
            async with ngrams.filling(segments, *self._lookups[body], progress) as filled:
                return await self._run(window, body, Hooks(progress, launched, filled.wait), masks, copy)
        if ngrams and ngrams.needs_drive:  # otherwise they are found while the first layer runs
            await ngrams.begin(texts_of(segments), self.on_card)
        fill = partial(ngrams.fill, segments, *self._lookups[body], self.on_card) if ngrams else None
        return await self._run(window, body, Hooks(progress, launched, fill), masks, copy)

    def skip(self) -> None:
        """Passes over a provisional step of the stages before."""
        assert self._activation_transfer
        self._activation_transfer.skip()

    def conclude(
        self, outcome: Outcome, send: Callable[[StepOutput], None], *, following: Window | None = None
    ) -> None:
        """Answers a window, and does the chores that the `following` step of its lease need not wait for."""
        if outcome.usage is None:
            tower = self.plan.tower.commands if self.plan.tower and outcome.window.image else []
            labels = sorted({kernel.label for kernel in kernels_of(tower)})
            send(StepOutput([], new_kernels=labels, acknowledged=outcome.acknowledged))
            return
        window = outcome.window
        segment = window.segments[0]  # by its positions, the stages of a split all report in the same step
        is_due = segment.start % _USES_EVERY + len(segment.tokens) >= _USES_EVERY
        ends_request = (window.closing and not following) or window.stops_at(outcome.sampled)
        reports_uses = window.prompt or ends_request or is_due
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
                guesses=outcome.guesses,
                draft_layer_failed=self._drafter is not None and self._drafter.failed,
                acknowledged=outcome.acknowledged,
                next_drafts=[segment.drafts for segment in following.segments] if following else None,
                seconds=outcome.seconds,
                miss_seconds=traffic.stalled_seconds
                + (traffic.link_bytes + traffic.cpu_bytes) / self._miss_rate,
                earlier=outcome.earlier,
            )
        )
        # After the answer, so that the engine need not wait for it. A cut step that is running would.
        if not (following and self.plan.programs.miss_counts):
            self._store.learn()

    async def anticipate(self, window: Window, sampled: list[SampledToken], guesses: Guesses) -> None:
        """Starts reading the n-gram rows of the tokens just sampled and guessed, for the next step."""
        if (
            self._ngrams
            and (texts := texts_after(window, sampled, guesses))
            and self._ngrams.is_few(len(texts))
        ):
            await self._ngrams.begin(texts, self.on_card)

    def expect(self, tokens: list[int]) -> None:
        """Has `read_expected` read the n-gram rows of a prompt's likely ending."""
        if self._ngrams:
            self._ngrams.expect(tokens)

    async def read_expected(self) -> None:
        """Reads what is expected, beside the windows, until it is cancelled."""
        if self._ngrams:
            await self._ngrams.read_expected()

    async def _encode(self, image: Encoding, progress: Callable[[], None]) -> None:
        """Takes an image file through the vision tower, and stores its rows."""
        assert self.tower and self.plan.tower and self._image_rows
        processor, stored = self.plan.tower.tower.processor, 0
        await self._store.vacate()
        for tile in await in_thread(lambda: processor.tiles(decode(image.data))):
            rows = await self.tower.encode(tile, progress)
            self._image_rows.write(rows, image.places[stored : stored + len(rows)])
            stored += len(rows)
        assert stored == len(image.places)

    def _ended_transfers(self) -> list[int]:
        return self._kv_offload.take_ended() if self._kv_offload else []

    async def _prepare(self, window: Window, copy: StateCopy | None, hooks: Hooks) -> None:
        """Does what comes before a window's forward pass."""
        if copy and (shapes := self._settler.copying(copy)):
            await self._replayer.run(shapes, 1, None, hooks)
        if window.vocabulary and self._drafter:
            await self._drafter.use_vocabulary(window.vocabulary, hooks)
        if not (offload := self._kv_offload) or not (window.transfers or offload.saving):
            return
        for transfer in window.transfers:
            await offload.start(transfer, hooks)
        await offload.vacate([segment.sequence for segment in window.segments], hooks)
        if window.prompt and len(window.segments[0].upcoming) <= JOB_ROWS:
            return  # a first token is near, and saves can wait for it
        if self.on_card:
            await offload.advance(hooks, 0 if window.segments or window.transfers else _SAVE_SECONDS)
        else:  # where their threads would take cores from the kernels
            await offload.finish(hooks)

    async def _run(
        self, window: Window, body: Shape, hooks: Hooks, masks: _Masks | None, copy: StateCopy | None
    ) -> Outcome:
        await self._prepare(window, copy, hooks)
        began, programs, guesses = time.monotonic(), self.plan.programs, Guesses()
        rows = self._exchange.write_rows(window.segments)
        if (images := window.segments[0].images) and programs.images:
            assert self._image_rows
            self._image_rows.read(self.binding.view(programs.images.at()), images.rows)
        self.device.trace.passed(self._first_layer)
        if self._activation_transfer:
            self._activation_transfer.take(rows)
        if self._drafter:
            self._drafter.prepare(window)
        if programs.borrows(body):
            await self._store.vacate()
        async with self._store.window(
            rows,
            programs.most_chosen,
            hooks.progress,
            prompt=body.kind == "prompt",
            long=programs.is_long(body),
        ):
            sampled, ran = await self._replay(window, body, rows, hooks, masks)
            if self._drafter and self._drafter.rounds:
                guesses = await self._drafter.collect(
                    window, hooks, partial(self.anticipate, window, sampled)
                )
                ran.update(*self._drafter.rounds)
            elif window.lease and self._ngrams and self._ngrams.needs_drive:  # the next step waits for that
                await self.anticipate(window, sampled, [])
        if self._activation_transfer:
            self._activation_transfer.give(rows)
        if self.rig:
            self.rig.observe(window, sampled, guesses)
        return Outcome(
            window,
            self._ended_transfers(),
            sampled=sampled,
            shapes=ran,
            usage=self._store.leave(),
            kv_fetches=self._kv_fetches.take(),
            guesses=guesses,
            seconds=time.monotonic() - began,
        )

    async def _replay(
        self, window: Window, body: Shape, rows: int, hooks: Hooks, masks: _Masks | None
    ) -> tuple[list[SampledToken], set[Shape]]:
        """Runs the body, and the head for each group of samples. Returns the tokens and the shapes run."""
        shapes = [*self._settler.before(window.segments), body]
        ran, reach = set(shapes), window.segments[0].start + rows
        wanted = self.rig.samples(window) if self.rig else window.samples
        if self._drafter and self._drafter.rounds:
            hooks = hooks._replace(submitted=partial(self._drafter.queue, window))
        if masks:
            hooks = hooks._replace(before_last=partial(self._write_masked, wanted, masks))
        sampled: list[SampledToken] = []
        for first in range(0, len(wanted), JOB_ROWS):
            if first:
                hooks.progress()
                self._timekeeper.collect()
            samples = wanted[first : first + JOB_ROWS]
            if not masks:
                self._exchange.write_samples(samples)
            ran.add(head := self.plan.programs.shape_for("head", len(samples)))
            await self._replayer.run([*shapes, head], rows, window.timing, hooks, reach)
            sampled += self._exchange.read_sampled(samples)
            shapes, rows = [], 1
        if shapes:
            await self._replayer.run(shapes, rows, window.timing, hooks, reach)
        return sampled, ran

    async def _write_masked(self, samples: list[SampleRequest], masks: _Masks) -> None:
        pairs = zip(samples, await masks(), strict=True)
        self._exchange.write_samples([replace(sample, mask=mask) for sample, mask in pairs])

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
