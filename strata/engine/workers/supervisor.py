"""Feeds the scheduler's windows to the workers, and carries every request over to their replacements."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, NoReturn

import anyio

from strata._activity import Activity, Status
from strata._deadlines import move_on_after
from strata._errors import DeviceError, ModelChangedError, StrataError, reworded
from strata._options import EngineOptions
from strata.engine.conversations.archive import Archive
from strata.engine.conversations.folder import Folder, conversations_dir
from strata.engine.conversations.memory import CacheMemory
from strata.engine.profiles.learning import Learner
from strata.engine.scheduling.drafts import Drafts
from strata.engine.scheduling.prefix_cache import prefix_cache_for
from strata.engine.scheduling.request_state import RequestState, RequestUpdate
from strata.engine.scheduling.retries import SETTLED_SECONDS
from strata.engine.scheduling.scheduler import Scheduler
from strata.engine.workers.launcher import Launcher
from strata.engine.workers.tally import Tally
from strata.linux.machine import resident_bytes
from strata.worker.messages import Ready, StepOutput, Window

if TYPE_CHECKING:
    from strata.engine.requests.reply import Reply
    from strata.engine.scheduling.draft_vocabulary import DraftVocabulary

logger = logging.getLogger(__name__)

_CLOSED = "the engine was closed before the request ended"
_LAST_SAVE_SECONDS = 10.0


class Supervisor:
    """The one task that talks to the workers. It gives every submitted request a final event or an error.

    It only carries out decisions: the scheduler makes them about windows, and its retry policy about faults.
    """

    def __init__(
        self,
        launcher: Launcher,
        ready: Ready,
        learner: Learner,
        options: EngineOptions,
        experts_in_layer: int,
        vocabulary: "DraftVocabulary | None",
    ) -> None:
        self.kernels: set[str] = set()  # the names of those that have run
        self._state = Status(state="ready")
        self._launcher = launcher
        launcher.on_disturbed_files = self._drop_computed
        self._learner = learner
        # A provisional step needs a sequence to spare, in which to keep the state from before it.
        overlaps = len(ready.records) > 1 and options.parallel > 1
        self._drafts = Drafts(
            options.spec, options.spec_min_p, has_layer=ready.has_draft_layer, overlaps=overlaps
        )
        cache = prefix_cache_for(ready, options.conversation_cache_slots)
        self._scheduler = Scheduler(
            ready,
            options.parallel,
            self._drafts,
            cache,
            vocabulary=vocabulary,
            max_waiting=options.max_waiting,
        )
        self._archive = None
        if cache and options.conversation_disk_mib:
            memory = CacheMemory(launcher.parkings, ready.records, cache.state_units)
            folder = Folder(conversations_dir(), options.conversation_disk_mib << 20)
            self._archive = Archive(cache, memory, folder, launcher.model_digest, ready.layout, self._wake)
        self._replies: dict[RequestState, Reply] = {}
        self._retries = self._scheduler.retries
        self._tally = Tally(experts_in_layer)
        self._tally.places = ready.places
        self._idle_seconds = math.inf if options.idle_unload is None else options.idle_unload
        self._wakings = 0  # starts after an idle unload, which are no restarts
        self._idle = anyio.CancelScope()  # cancelled to say that there is work
        self._lifetime = anyio.CancelScope()
        self._closing = False
        self._drained = asyncio.Event()  # set whenever the workers are found to have no request left
        self._closed = asyncio.Event()
        self._failed_chores: set[str] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Take over loaded workers for the length of the block."""
        # A task group would wrap the block's errors in a group, and tie entry and exit to one task.
        task = asyncio.create_task(self._run(), name="strata supervisor")
        try:
            yield
        finally:
            with anyio.CancelScope(shield=True):
                try:
                    await self._save_requests()
                finally:
                    self._lifetime.cancel()
                    await task

    @property
    def ready(self) -> Ready:
        """What the latest workers said once they were loaded."""
        return self._scheduler.ready

    @property
    def status(self) -> Status:
        state, workers = self._state, self._launcher.pipeline.workers
        waits = [worker.silence for worker in workers if worker.window and state.state == "ready"]
        return Status(
            state=state.state,
            reason=state.reason,
            restarts=max(self._launcher.starts - 1 - self._wakings, 0),
            seconds_without_progress=max(waits, default=0.0),
        )

    @property
    def activity(self) -> Activity:
        workers = sum(resident_bytes(worker.process.pid) for worker in self._launcher.pipeline.workers)
        return self._tally.activity(self._scheduler, resident_bytes() + workers)

    async def wait_closed(self) -> None:
        """Returns once the state is `closed`, and every open request has been given its error."""
        await self._closed.wait()

    @property
    def reads_ngrams_from_disk(self) -> bool:
        return bool(self.ready.chunks and self.ready.chunks.ngram_row)

    def expect(self, tokens: list[int]) -> None:
        """Has the n-gram rows of these tokens read, for a request that has yet to be submitted."""
        if tokens and self._state.state == "ready":
            for worker in self._launcher.pipeline.workers:
                worker.expect(tokens)

    async def recall(self, request: RequestState) -> None:
        """Brings what the disk has of a request's prompt into the cache, before the request is submitted."""
        if self._archive:
            await self._archive.recall(request)

    def submit(self, reply: "Reply") -> None:
        """Queue a request. Raises BusyError, or DeviceError while there is no hope for it."""
        if self._state.state in ("failed", "closed") or self._closing:
            raise DeviceError(self._state.reason or "the engine is closed and takes no more requests")
        self._scheduler.submit(reply.request)
        self._replies[reply.request] = reply
        self._idle.cancel()
        self._check_lease()

    def withdraw(self, request: RequestState) -> None:
        """Forget a request, whatever its state."""
        self._scheduler.cancel(request)
        self._replies.pop(request, None)
        self._check_lease()

    def _wake(self) -> None:
        """Has idle workers' loop plan again. An unloaded model stays so."""
        if self._state.state == "ready":
            self._idle.cancel()

    async def _save_requests(self) -> None:
        """Ends the open requests, and lets the workers save those that the disk will want."""
        self._closing = True
        self._fail(self._replies, DeviceError(_CLOSED))
        archive, admitted = self._archive, self._scheduler.admission.admitted
        if archive and self._state.state == "ready" and any(archive.wants(each.tokens) for each in admitted):
            with move_on_after(_LAST_SAVE_SECONDS):
                self._drained.clear()
                await self._drained.wait()

    def _check_lease(self) -> None:
        """Recalls a lease as soon as it is unwanted, so that the device begins at most one more step."""
        if self._state.state == "ready" and self._scheduler.wants_recall:
            self._launcher.pipeline.recall()

    async def _run(self) -> None:
        """Serves and recovers by turns until the engine closes, and then fails what is left."""
        reason = ""
        try:
            with self._lifetime:
                while True:
                    await self._recover(await self._serve_until_fault())
        except Exception as error:
            logger.exception("the supervisor failed")
            reason = f"the engine stopped on an internal error: {error!r}"
        finally:
            self._state = Status(state="closed", reason=reason)
            self._fail(self._replies, DeviceError(reason or _CLOSED))
            self._closed.set()
            try:
                await self._launcher.aclose()
            finally:
                if self._archive:
                    if not reason:
                        self._archive.keep_all()
                    await self._archive.aclose()

    async def _serve_until_fault(self) -> StrataError:
        began = time.monotonic()
        try:
            await self._serve()
        except StrataError as error:
            if time.monotonic() - began >= SETTLED_SECONDS:
                self._retries.lasted()
            return error

    async def _serve(self) -> NoReturn:
        """Runs windows while there is work, and watches the idle workers while there is none."""
        while True:
            if (window := self._scheduler.plan()) is None:
                self._idle = anyio.CancelScope(deadline=anyio.current_time() + self._idle_seconds)
                self._learner.rest()
                if not self._scheduler.admission.admitted:
                    self._drained.set()
                await self._launcher.pipeline.watch(until=self._idle)
                if anyio.current_time() >= self._idle.deadline and not self._replies:
                    await self._sleep()
            else:
                self._retries.lasted()  # a fault from here on counts against the request
                await self._run_windows(window)

    async def _sleep(self) -> None:
        """Gives the card back until there is a request. Parked conversations stay."""
        logger.info("idle for %g s, so the model is unloaded until the next request", self._idle_seconds)
        self._state, self._idle = Status(state="unloaded"), anyio.CancelScope()
        self._scheduler.rewind()
        if self._archive:
            self._archive.keep_all()
        self._tally.places = b"d" * len(self._tally.places)
        await self._launcher.pipeline.aclose()
        with self._idle:
            await anyio.Event().wait()
        logger.info("loading the model again")
        self._wakings += 1
        await self._start()

    async def _start(self, *, patient: bool = False) -> None:
        """Starts fresh workers in place of those that were stopped."""
        try:
            ready = await self._launcher.start(patient=patient)
        except ModelChangedError as error:
            self._fail(self._replies, error)
            raise
        except (OSError, MemoryError) as error:  # a shortage that may pass, so it is tried again
            raise DeviceError(f"cannot start a worker process: {str(error) or 'out of memory'}") from error
        self._scheduler.attach(ready)
        self._tally.places = ready.places
        self._state = Status(state="ready")

    def _drop_computed(self, error: StrataError) -> None:
        """Ends the replies that have begun and empties the cache. Other requests start from nothing."""
        self._fail([request for request in self._replies if request.output or request.scored], error)
        self._scheduler.clear_prefix_cache()

    async def _run_windows(self, first: Window) -> None:
        """Keep the devices busy until no work is left."""
        pipeline, began = self._launcher.pipeline, time.perf_counter()
        await pipeline.send(first)
        while pipeline.busy:
            if (finished := await pipeline.result()) is None:
                await pipeline.send(self._scheduler.plan())
                continue
            window, output = finished
            ended = time.perf_counter()
            updates = self._scheduler.record(window, output, ended - began)
            try:
                # The device works on its next step while this one is turned into text.
                if output.continues:
                    if masks := self._scheduler.masks():
                        await pipeline.send_masks(masks)
                    self._check_lease()
                else:
                    await pipeline.send(self._scheduler.plan())
            finally:
                self._deliver(output, updates, ended - began)
            began = ended

    def _deliver(self, output: StepOutput, updates: list[RequestUpdate], seconds: float) -> None:
        """Passes a recorded answer on to its requests, and to all that keep count."""
        self._retries.worked()
        self.kernels.update(output.new_kernels)
        if output.draft_layer_failed:
            self._drafts.set_layer_aside()
        if output.guesses:
            self._retries.drafted()
        with self._chore("learning which experts are used"):
            self._learner.observe(output.uses)
        with self._chore("counting tokens and traffic"):
            self._tally.window(output, updates, seconds)
        for update in updates:
            reply = self._replies.get(update.request)
            if reply is not None and reply.advance(update, seconds, output):
                self.withdraw(update.request)

    @contextmanager
    def _chore(self, name: str) -> Iterator[None]:
        """Guards work that no answer depends on. Its first failure is logged, and none goes further."""
        try:
            yield
        except Exception:
            if name not in self._failed_chores:
                self._failed_chores.add(name)
                logger.exception("%s failed, which affects no request", name)

    async def _stop_workers(self, fault: StrataError) -> None:
        with self._chore("reporting an incident"):
            self._tally.fault(fault)
            await self._launcher.stop(fault)
        self._launcher.pipeline.kill()  # in case the report failed before that

    async def _recover(self, fault: StrataError) -> None:
        """Stops the workers, fails the requests that are given up, and returns once fresh ones are ready."""
        logger.error("%s: %s", type(fault).__name__, fault)
        self._state = Status(state="restarting", reason=str(fault))
        self._suspect_draft_layer()
        blamed = self._scheduler.rewind()
        await self._stop_workers(fault)
        recovery = self._retries.judge(blamed, fault)
        for request, tries in recovery.given_up.items():
            prefix = f"the request failed {tries} times, so it is given up: " if tries > 1 else ""
            self._fail([request], reworded(fault, f"{prefix}{fault}"))

        while True:
            if self._retries.exhausted:
                self._give_up(fault)
            await anyio.sleep(self._retries.next_delay(recovery.setbacks))
            try:
                await self._start(patient=recovery.patient)
                break
            except StrataError as error:
                logger.error("a fresh worker failed: %s", error)
                fault = error
                await self._stop_workers(fault)
                if self._state.state == "restarting":
                    self._state = Status(state="restarting", reason=str(fault))
        logger.info("a fresh worker is ready")

    def _suspect_draft_layer(self) -> None:
        """Counts a fault against the draft layer, if the window in flight used it."""
        workers = self._launcher.pipeline.workers
        window = workers[-1].window if workers else None  # the last stage has the draft layer
        used_layer = window and any(segment.ahead for segment in window.segments)
        if used_layer and self._retries.blame_draft_layer():
            logger.warning("the draft layer is set aside, since the device fails whenever it is used")
            self._drafts.set_layer_aside()

    def _give_up(self, fault: StrataError) -> None:
        """Declares the device failed, which fails every request."""
        reason = f"the device keeps failing: {fault}" if isinstance(fault, DeviceError) else str(fault)
        logger.error("%s", reason)
        self._state = Status(state="failed", reason=reason)
        self._fail(self._replies, DeviceError(reason))

    def _fail(self, requests: Iterable[RequestState], error: StrataError) -> None:
        for request in list(requests):
            if reply := self._replies.get(request):
                reply.fail(reworded(error, str(error)))  # a copy each, as raising changes it
            self.withdraw(request)
