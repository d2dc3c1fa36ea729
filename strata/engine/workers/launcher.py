"""Starts a model's workers, and starts them again in the light of what went wrong."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from strata._deadlines import move_on_after
from strata._errors import (
    DeviceError,
    DeviceMemoryError,
    DeviceUnusableError,
    ImportRefusedError,
    ModelChangedError,
    ModelError,
    OptionError,
    StrataError,
    WindowTimeoutError,
)
from strata._model import LoadProgress, MemoryPlan
from strata._options import DEFAULT_WINDOW_TIMEOUT, MAX_COUNT, EngineOptions
from strata._tasks import in_thread
from strata._upstream import UpstreamVariables
from strata.devices import FaultRouting
from strata.engine.opening.loading import ResolvedModel
from strata.engine.profiles.learning import Learner
from strata.engine.workers.client import Worker
from strata.engine.workers.incidents import describe_incident, save_incident
from strata.engine.workers.pipeline import Pipeline
from strata.engine.workers.sums import sum_plans
from strata.estimate.machines import NamedMachine
from strata.linux.memory import memfd_create
from strata.worker.launch import ModelFiles, PlanChoices, WorkerLaunch
from strata.worker.messages import Ready, Surveyed

logger = logging.getLogger(__name__)

_FIRST_STARTS = 3
LINGER_SECONDS = 30.0
_SAVE_SECONDS = 2.0
_FILE_CHECK_SECONDS = 300.0
_SHRINK = 8  # a smaller plan gives up this part of what its experts had
_LONGER_TIMEOUT = 4  # times the usual, for a patient worker
_STAT_BLOCK_BYTES = 512

_Progress = Callable[[LoadProgress], object] | None


def launch_for(
    options: EngineOptions, model: ResolvedModel | None = None, machine: NamedMachine | None = None
) -> WorkerLaunch:
    """Returns the launch of one worker for all of `model`, or without a model that of a survey."""
    upstream = UpstreamVariables.read(os.environ)
    if options.conversation_cache_slots == 0:
        parking_bytes = 0
    elif options.conversation_cache_mib is None:
        parking_bytes = None
    else:
        parking_bytes = options.conversation_cache_mib << 20
    longest = 0 if model is None else min(model.trained_context, MAX_COUNT)
    choices = PlanChoices(
        max_context=options.max_context or longest,
        auto_context=options.max_context is None,
        kv="q4_0" if options.kv == "q4" else options.kv,
        prefill=None if options.prefill == "auto" else options.prefill,
        auto_prefill=options.prefill == "auto",
        expert_cache=None if options.expert_cache == "auto" else options.expert_cache,
        resident_experts=options.resident_experts,
        parking_bytes=parking_bytes,
        mirror_bytes=upstream.mirror_bytes,
    )
    return WorkerLaunch(
        goal="survey" if model is None else "serve",
        files=ModelFiles() if model is None else model.files,
        options=options.for_workers(),
        choices=choices,
        device=options.device,
        machine=machine,
        window_timeout=options.window_timeout or DEFAULT_WINDOW_TIMEOUT,
        auto_timeout=options.window_timeout is None,
        headroom_bytes=upstream.headroom_bytes,
        read_threads=upstream.read_threads,
    )


async def survey(options: EngineOptions, machine: NamedMachine | None = None) -> Surveyed:
    """Asks a short-lived worker which cards `options.device` offers, and how much memory they have."""
    async with aclosing(await Worker.spawn(launch_for(options, None, machine))) as worker:
        return await worker.answer(Surveyed)


@dataclass
class _StageState:
    """What the launcher keeps for one stage from each of its workers to the next."""

    launch: WorkerLaunch  # as the user's options made it
    choices: PlanChoices  # as the plans and the faults so far have settled them
    parking: int | None  # the descriptor of its memory for conversations, which outlives its workers
    copy_engine_stalled: bool = False

    def choose(self, **choices: Any) -> None:
        self.choices = replace(self.choices, **choices)

    def pin(self, context: int, kv: str, prefill: int) -> None:
        """Leaves its later workers no choice in the three sizes that all stages must share."""
        self.choose(max_context=context, auto_context=False, kv=kv, prefill=prefill)


class Launcher:
    """Starts a worker for each stage, and replacements that avoid what went wrong.

    It owns the latest workers, which are in `pipeline`, until `aclose`.
    """

    def __init__(
        self, launches: Sequence[WorkerLaunch], learner: Learner, model: ResolvedModel, faults: FaultRouting
    ) -> None:
        self.pipeline = Pipeline()
        self.starts = 0
        # Called before workers start on files that may have been written to. Its owner must then drop all
        # that earlier workers computed. The error is for requests that cannot go on without it.
        self.on_disturbed_files: Callable[[ModelError], None] = lambda error: None
        self._faults = faults
        self._stages: list[_StageState] = []
        for launch in launches:
            parking = None if launch.choices.parking_bytes == 0 else memfd_create("strata conversations")
            self._stages.append(_StageState(launch, launch.choices, parking))
        self._learner = learner
        self._architecture = model.file.architecture
        self._fingerprint = model.fingerprint
        self._shortages = 0  # of device memory, in a row
        self._copy_stalled = False  # in the latest incident
        self._import_refused = False

    @property
    def parkings(self) -> list[int]:
        """The descriptor of each stage's memory for conversations."""
        return [stage.parking for stage in self._stages if stage.parking is not None]

    def model_digest(self) -> bytes:
        """Returns the digest of the files as the latest workers have found them."""
        return self._fingerprint.digest

    async def plan(self) -> MemoryPlan:
        """Returns what the workers would allocate. They load no weights."""
        return await self._spawn(goal="plan")

    async def start_first(self, on_progress: _Progress) -> Ready:
        """Starts the first workers. A device that opens and then fails is tried in fresh processes."""
        while True:
            try:
                return await self.start(on_progress)
            except (ModelChangedError, ImportRefusedError) as error:
                await self.stop(error)
                if self.starts >= _FIRST_STARTS:  # a file that was only touched gets through the next time
                    raise
            except DeviceError as error:
                culprit = self.pipeline.culprit
                if culprit is None or culprit.plan is None or isinstance(error, DeviceUnusableError):
                    raise
                if self.starts < _FIRST_STARTS:
                    logger.error("%s", error)
                await self.stop(error)
                if self.starts >= _FIRST_STARTS:
                    raise

    async def start(self, on_progress: _Progress = None, *, patient: bool = False) -> Ready:
        """Starts the workers once, and waits until they have loaded the model.

        `patient` workers get a longer window timeout, in case what looked like stalls was slow work.
        """
        await self.pipeline.require_ended(LINGER_SECONDS)
        changes: dict[str, Any] = {"ranking": await self._learner.ranking()}
        if patient:
            timeout = _LONGER_TIMEOUT * self._stages[0].launch.window_timeout
            changes |= {"window_timeout": timeout, "auto_timeout": False}
            logger.warning("the next worker may take %g s between signs of progress", timeout)
        self.starts += 1
        await self._check_files()
        planned = await self._spawn(**changes)
        logger.log(logging.INFO if self.starts == 1 else logging.DEBUG, "%s", planned)
        ready = await self.pipeline.ready(on_progress)
        if ready.memory != planned:  # a fast kernel was set aside
            logger.info("%s", ready.memory)
        # Waiting requests are checked against this context, and other choices would round differently.
        for stage, plan in zip(self._stages, ready.memory.stages or [ready.memory], strict=True):
            stage.pin(plan.max_context, plan.kv, plan.prefill)
            stage.choose(resident_experts=plan.resident_experts)
            if plan.conversation_bytes:
                stage.choose(parking_bytes=plan.conversation_bytes)
        return ready

    async def stop(self, error: StrataError) -> None:
        """Kills all the workers, reports the incident, and learns from it."""
        culprit, self.pipeline.culprit = self.pipeline.culprit, None
        if isinstance(error, ModelChangedError):  # no fault of a device, and no bug to report
            culprit = None
        if isinstance(error, ImportRefusedError):  # nor is this, which would meet every stage alike
            logger.warning("%s, so the next workers use its own memory, and reads need one more copy", error)
            culprit, self._import_refused = None, True
        report = culprit and describe_incident(error, culprit, self._architecture)
        self.pipeline.kill()
        if culprit and report:
            self._learn(error, culprit, report["queue"])
            with move_on_after(_SAVE_SECONDS):  # the disk may be what has stalled
                await in_thread(lambda: save_incident(report))

    async def aclose(self) -> None:
        """Ends the workers and frees the parked conversations."""
        try:
            await self.pipeline.aclose()
        finally:
            for stage in self._stages:
                if stage.parking is not None:
                    os.close(stage.parking)
                    stage.parking = None

    async def _check_files(self) -> None:
        """Raises ModelChangedError if the model's files now hold another model."""
        with move_on_after(_FILE_CHECK_SECONDS) as wait:
            self._fingerprint, disturbed = await in_thread(self._fingerprint.renewed)
        if wait.cancelled_caught:
            raise ModelError(f"the model's files were not read in {_FILE_CHECK_SECONDS:g} s; check the disk")
        if disturbed:
            cause = f"{disturbed[0]} was touched or rewritten while it was in use"
            logger.warning("%s, so the model is loaded afresh, without its cached conversations", cause)
            self.on_disturbed_files(ModelChangedError(f"{cause}; send the request again"))

    async def _spawn(self, **changes: Any) -> MemoryPlan:
        """Starts the workers with `changes` to their launches, and returns the sum of their plans.

        Stages that choose differently are started again, with the least that any chose.
        """
        while True:
            await self.pipeline.aclose()
            self.pipeline = Pipeline()
            try:
                plans = await self.pipeline.spawn(self._next_launches(changes))
            except OptionError:
                if not any(stage.choices.device_bytes for stage in self._stages):
                    raise
                logger.warning("no smaller plan fits, so the first is tried again")
                for stage in self._stages:
                    stage.choose(device_bytes=None)
                continue
            for stage, plan in zip(self._stages, plans, strict=True):
                stage.choose(others_bytes=plan.other_programs_bytes)
            if len({(plan.max_context, plan.kv, plan.prefill) for plan in plans}) == 1:
                return sum_plans(plans)
            smallest = min(plans, key=lambda plan: (plan.max_context, plan.kv == "fp16"))
            prefill = min(smallest.max_context, *(plan.prefill for plan in plans))
            for stage in self._stages:
                stage.pin(smallest.max_context, smallest.kv, prefill)

    def _next_launches(self, changes: dict[str, Any]) -> list[WorkerLaunch]:
        """Puts together each stage's launch from all that is known now."""
        stamps = {str(path): stamp for path, stamp in self._fingerprint.stamps.items()}
        parked_blocks = sum(os.fstat(parking).st_blocks for parking in self.parkings)
        launches = []
        for stage, fault in zip(self._stages, self._faults(self.starts, len(self._stages)), strict=True):
            environment = stage.launch.environment | fault
            if stage.copy_engine_stalled:
                environment["STRATA_COPY_ENGINE"] = "0"
            if self._import_refused:
                environment["STRATA_IMPORT_PAGES"] = "0"
            launch = replace(
                stage.launch,
                files=replace(stage.launch.files, stamps=stamps),
                choices=stage.choices,
                environment=environment,
                parking=stage.parking,
                parked_bytes=_STAT_BLOCK_BYTES * parked_blocks,
                **changes,
            )
            launches.append(launch)
        return launches

    def _learn(self, error: StrataError, worker: Worker, traced_queue: str | None) -> None:
        """Changes the stage of the `worker` that failed, so that its replacement may not fail likewise."""
        stage = self._stages[self.pipeline.workers.index(worker)]

        stalled_before, self._copy_stalled = self._copy_stalled, False
        if isinstance(error, WindowTimeoutError) and traced_queue == "copy":
            self._copy_stalled = True
            # A frozen worker may just not have seen a copy end, so this takes its own word, or two stalls.
            if stalled_before or error.queue == "copy":
                logger.warning("the copy engine stalled, so copies go on the compute queue from now on")
                stage.copy_engine_stalled = True

        self._shortages = self._shortages + 1 if isinstance(error, DeviceMemoryError) else 0
        if self._shortages and worker.plan and stage.launch.options.kv_contexts is None:
            memory = worker.plan.memory
            if memory.kv_pool_tokens > memory.max_context:  # the memory that it grew into was not spare
                logger.warning("the driver is short of memory, so the KV cache holds one context from now on")
                stage.choose(auto_pool=False)
                return
        if self._shortages > 1 and worker.plan and (plan := worker.plan.memory).expert_slots > 1:
            logger.warning("the driver is short of memory again, so the experts get less of it")
            if stage.choices.expert_cache is not None:
                stage.choose(expert_cache=plan.expert_slots * (_SHRINK - 1) // _SHRINK)
                return
            taken = plan.dense_bytes + plan.kv_bytes + plan.scratch_bytes + plan.slot_bytes
            if plan.host_free_bytes is None:  # the device is the CPU, so these come out of the same memory
                taken += plan.host_buffer_bytes
            stage.choose(device_bytes=taken - plan.slot_bytes // _SHRINK)
