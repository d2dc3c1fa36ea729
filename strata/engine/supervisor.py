"""Feeds the scheduler's windows to a worker, and replaces the worker when it fails."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import NoReturn, Self

import anyio
from msgspec.structs import replace

from strata._errors import DeviceError, StrataError
from strata._types import MemoryPlan, Status
from strata.engine.learning import Learner
from strata.engine.process import Worker
from strata.engine.reply import Reply
from strata.engine.scheduler import Job, Scheduler
from strata.worker.messages import Load, Ready, Window

logger = logging.getLogger(__name__)

_RESTART_DELAYS = (0.0, 0.5, 2.0, 8.0)  # seconds before each attempt in a row
_SETTLED_SECONDS = 60.0  # a worker that lasts this long, or is given work, ends the row


class Supervisor:
    """Gives every submitted request a final event or an error."""

    def __init__(self, worker: Worker, ready: Ready, learner: Learner) -> None:
        self.status = Status(state="ready")
        self.ready = ready  # of the latest worker
        self.kernels: set[str] = set()  # that have run
        self._worker = worker
        self._learner = learner
        self._scheduler = Scheduler(prefill=ready.prefill, pages=ready.pages, chunk_pairs=ready.chunk_pairs)
        self._replies: dict[Job, Reply] = {}
        self._attempts = 0
        self._idle = anyio.CancelScope()  # cancelled to say that there is work
        self._lifetime = anyio.CancelScope()

    @classmethod
    @asynccontextmanager
    async def running(cls, worker: Worker, ready: Ready, learner: Learner) -> AsyncIterator[Self]:
        """Take over a loaded worker for the length of the block."""
        supervisor = cls(worker, ready, learner)
        # A task group would wrap the block's errors in a group, and tie entry and exit to one task.
        task = asyncio.create_task(supervisor._run(), name="strata supervisor")
        try:
            yield supervisor
        finally:
            supervisor._lifetime.cancel()
            with anyio.CancelScope(shield=True):
                await task

    @property
    def memory(self) -> MemoryPlan:
        """The latest worker's plan."""
        assert self.ready.memory is not None
        return self.ready.memory

    def submit(self, reply: Reply) -> None:
        """Queue a request. Raises BusyError, or DeviceError once closed."""
        if self.status.state == "closed":
            raise DeviceError(self.status.reason or "the engine is closed and takes no more requests")
        self._scheduler.submit(reply.job)
        self._replies[reply.job] = reply
        self._idle.cancel()

    def withdraw(self, job: Job) -> None:
        """Forget a request, whatever its state."""
        self._scheduler.cancel(job)
        self._replies.pop(job, None)

    async def _run(self) -> None:
        reason = ""
        try:
            with self._lifetime:
                while True:
                    await self._replace_worker(await self._serve_until_fault())
        except Exception as error:
            logger.exception("the supervisor failed")
            reason = f"the engine stopped on an internal error: {error!r}"
        finally:
            self.status = Status(state="closed", reason=reason)
            self._fail(self._replies, DeviceError(reason or "the engine was closed before the request ended"))
            await self._worker.aclose()

    async def _serve_until_fault(self) -> StrataError:
        began = time.monotonic()
        try:
            await self._serve()
        except StrataError as error:
            logger.error("%s: %s", type(error).__name__, error)
            self._fail(self._scheduler.abandon(), error)
            if time.monotonic() - began >= _SETTLED_SECONDS:
                self._attempts = 0
            return error

    async def _serve(self) -> NoReturn:
        while True:
            if (window := self._scheduler.plan()) is None:
                self._idle = anyio.CancelScope()
                self._learner.rest()
                await self._worker.watch(until=self._idle)
            else:
                self._attempts = 0
                await self._run_windows(window)

    async def _run_windows(self, first: Window) -> None:
        """Keep the device busy until no work is left."""
        began = time.perf_counter()
        await self._worker.send(first)
        window: Window | None = first
        while window is not None:
            picked = await self._worker.result(window)
            ended = time.perf_counter()
            step = self._scheduler.record(window, picked.choices)
            window = self._scheduler.plan()
            try:
                # The device works on the next window while this one is turned into text.
                if window is not None:
                    await self._worker.send(window)
            finally:
                self.kernels.update(picked.new_kernels)
                self._learner.observe(picked.uses)
                reply = self._replies.get(step.job)
                if reply is not None and reply.advance(step, ended - began, picked):
                    self.withdraw(step.job)
            began = ended

    async def _replace_worker(self, fault: StrataError) -> None:
        """Return once a fresh worker is ready, however many requests it takes to ask for one."""
        while True:
            self.status = Status(state="restarting", reason=str(fault))
            await self._worker.aclose()
            if self._attempts == len(_RESTART_DELAYS):
                await self._give_up(fault)
            await anyio.sleep(_RESTART_DELAYS[self._attempts])
            self._attempts += 1
            try:
                self._worker = await Worker.spawn(await self._load_again())
                self.ready = await self._worker.ready()
            except StrataError as error:
                logger.error("restart %d of %d failed: %s", self._attempts, len(_RESTART_DELAYS), error)
                fault = error
            else:
                self._scheduler.attach(
                    prefill=self.ready.prefill, pages=self.ready.pages, chunk_pairs=self.ready.chunk_pairs
                )
                self.status = Status(state="ready")
                logger.info("a fresh worker is ready")
                return

    async def _load_again(self) -> Load:
        """Waiting requests were checked against this context, and other choices would round differently."""
        memory = self.memory
        return replace(
            self._worker.load,
            max_context=memory.max_context,
            auto_context=False,
            kv=memory.kv,
            prefill=memory.prefill,
            resident_experts=memory.resident_experts,
            ranking=await self._learner.ranking(),
        )

    async def _give_up(self, fault: StrataError) -> None:
        """Fail the waiting requests, and rest until another one comes."""
        reason = f"no working device after {self._attempts} restarts: {fault}"
        logger.error("%s", reason)
        self.status = Status(state="failed", reason=reason)
        self._fail(self._replies, DeviceError(reason))
        with anyio.CancelScope() as self._idle:
            await anyio.sleep_forever()
        self.status = Status(state="restarting", reason=str(fault))
        self._attempts = 0

    def _fail(self, jobs: Iterable[Job], error: StrataError) -> None:
        for job in list(jobs):
            if reply := self._replies.get(job):
                reply.fail(type(error)(str(error)))  # a copy each, as raising changes it
            self.withdraw(job)
