"""The engine's side of one worker: sends it messages and waits for its answers, under deadlines."""

import asyncio
import logging
import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self, TypeVar

import anyio
from msgspec.structs import replace

from strata._errors import DeviceError, WindowTimeoutError, rebuilt, reworded
from strata._model import LoadProgress, MemoryPlan
from strata.engine.workers.process import Process, runaway
from strata.linux.machine import read_available_bytes
from strata.worker.channel import EngineChannel, ProtocolError
from strata.worker.launch import WorkerLaunch
from strata.worker.messages import (
    Beat,
    Expect,
    Failed,
    FromWorker,
    Loading,
    Masks,
    Note,
    Planned,
    Ready,
    Recall,
    StepOutput,
    Window,
)

logger = logging.getLogger(__name__)

STARTUP_SECONDS = 300.0  # without progress; a driver may take minutes over one module
GRACE_SECONDS = 2.0  # lets the worker report its own timeout, about which it knows more
_LOOK_SECONDS = 0.25  # between looks at its memory

_PATIENCE = 10  # times the longest silence so far
_LEAST_PATIENCE_SECONDS = 15.0  # more than a disk takes to wake
_BLOCK_STEPS = 16  # decode steps whose median time is one measurement
_SLOW = 5  # times the best pace
_FLAT_POSITIONS = 1024  # up to here, a step's cost hardly depends on its position

_HUNG_UP = (EOFError, ConnectionError)

_Answer = TypeVar("_Answer")


class Pace:
    """Judges a worker by the speed that it has shown: how long to wait for it, and whether it has slowed."""

    def __init__(self, timeout: float, *, adaptive: bool) -> None:
        self._timeout = timeout
        self._adaptive = adaptive
        self._longest_silence = 0.0
        self._block: list[float] = []
        self._best: tuple[float, int] | None = None  # a step's seconds, and its position
        self._warned = False

    def patience(self, prompt: bool) -> float:
        """Returns the seconds allowed without progress. A chunk may be far larger than any earlier window."""
        if prompt or not self._adaptive:
            return self._timeout
        return min(self._timeout, max(_LEAST_PATIENCE_SECONDS, _PATIENCE * self._longest_silence))

    def heard(self, silence: float) -> None:
        """Notes a sign of progress that came after so many seconds."""
        self._longest_silence = max(self._longest_silence, silence)

    def stepped(self, seconds: float, position: int) -> float | None:
        """Notes the time of a decode step with one row.

        Once in a worker's life, returns by what factor decode has slowed beyond what the context explains.
        """
        self._block.append(seconds)
        if len(self._block) < _BLOCK_STEPS:
            return None
        pace, position = statistics.median(self._block), max(position, _FLAT_POSITIONS)
        self._block = []
        if self._best is None or pace < self._best[0]:
            self._best = pace, position
        best, best_at = self._best
        if self._warned or best <= 0 or pace < _SLOW * best * max(1, position / best_at):
            return None
        self._warned = True
        return pace / best


class Worker:
    """One worker process and the channel to it.

    After any error it can only be looked at and closed, which its owner must do.
    """

    def __init__(self, launch: WorkerLaunch, process: Process) -> None:
        self.launch = replace(launch, trace=process.trace)
        self.process = process
        self.plan: Planned | None = None
        self.loaded = False
        self.window: Window | None = None  # in flight, or the step of its lease that is
        self.windows = 0  # begun so far. Each step of a lease counts, and a window of transfers does not
        self._recalled = False  # whether that window's lease has been recalled
        self._channel = EngineChannel(process.socket)
        self._pace = Pace(launch.window_timeout, adaptive=launch.auto_timeout)
        self._most_rss: int | None = None
        self._heard = self._looked = time.monotonic()

    @classmethod
    async def spawn(cls, launch: WorkerLaunch) -> Self:
        """Start a process that loads the model while the caller does something else."""
        stage = launch.stage
        boxes = (
            launch.parking,
            launch.images,
            *((stage.inbox, stage.outbox, *(stage.ring or ())) if stage else ()),
        )
        try:
            worker = cls(launch, Process([box for box in boxes if box is not None], launch.environment))
        except OSError as error:
            raise DeviceError(f"cannot start a worker process: {error}") from error
        try:
            # Only now, since a long ranking does not fit in the socket until someone reads it.
            with suppress(ConnectionError, TimeoutError):  # the wait for its answer finds out why
                await worker._channel.send(worker.launch, STARTUP_SECONDS)
        except BaseException:
            await worker.aclose()
            raise
        return worker

    @property
    def silence(self) -> float:
        """Seconds since its last sign of progress, or since it was given its window."""
        return time.monotonic() - self._heard

    @property
    def position(self) -> int:
        """The position that the window in flight has reached, for reports."""
        return self.window.position if self.window else 0

    async def planned(self) -> MemoryPlan:
        """Wait for its memory plan."""
        self.plan = await self.answer(Planned)
        return self.plan.memory

    async def ready(self, on_progress: Callable[[LoadProgress], object] | None = None) -> Ready:
        """Wait until the model is loaded."""
        ready = await self.answer(Ready, on_progress)
        self.loaded, self._most_rss = True, ready.most_rss_bytes
        self.process.rss()
        return ready

    async def answer(
        self, kind: type[_Answer], on_progress: Callable[[LoadProgress], object] | None = None
    ) -> _Answer:
        """Wait for what the `WorkerLaunch` asked for."""
        seconds = max(STARTUP_SECONDS, self.launch.window_timeout)
        phase = "starting"
        while True:
            match await self._receive_within(seconds):
                case answer if isinstance(answer, kind):
                    return answer
                case Loading() as loading:
                    phase = f"loading {loading.phase}"
                    if on_progress is not None:
                        on_progress(LoadProgress(stage=loading.phase, done=loading.done, total=loading.total))
                case None:
                    raise WindowTimeoutError(
                        f"the worker made no progress for {seconds:g} s while {phase}; "
                        "check the driver and the disk"
                    )
                case other:
                    raise _unexpected(other)

    async def send(self, window: Window) -> None:
        """Set a window going. `result` comes next."""
        self.window, self._heard = window, time.monotonic()
        self._recalled = False
        if window.kind != "transfer":
            self.windows += 1
        await self.tell(window)

    async def tell(self, message: Window | Masks) -> None:
        """Sends the window in flight, or the masks for it."""
        assert self.window
        try:
            await self._channel.send(message, patience := self._patience(self.window))
        except ConnectionError:
            pass  # `result` finds out why
        except TimeoutError:
            raise self._in_window(_stalled(patience)) from None
        except (ProtocolError, OSError, OverflowError) as error:  # so that only its requests are blamed
            raise self._in_window(DeviceError(f"it cannot be sent to the worker: {error}")) from None

    def recall(self) -> None:
        """Ask it to end the lease that it holds, if any, with the step that is running."""
        if self.window and self.window.lease and not self._recalled:
            self._recalled = True
            self._channel.post(Recall())

    def expect(self, tokens: list[int]) -> None:
        """Tells it how a prompt is likely to end. It never waits or raises."""
        self._channel.offer(Expect(tokens))

    def follow(self, step: Window | None) -> None:
        """Notes the step of a lease that is now in flight, or that there is none."""
        self.window = step
        self.windows += step is not None

    async def result(self, earlier: Sequence["Worker"] = ()) -> StepOutput:
        """Wait for the answer to the window in flight, whose next step follows if that `continues`.

        If the step comes round a ring, the progress of the `earlier` stages counts too.
        """
        window, began = self.window, self._heard
        assert window
        try:
            while isinstance(message := await self._progress(window, earlier), Beat):
                pass
            if not isinstance(message, StepOutput) or len(message.sampled) != len(window.samples):
                raise _unexpected(message)
            step = _next_step(window, message)
        except DeviceError as error:
            raise self._in_window(error) from None
        self._check_pace(window, message, self._heard - began)
        self.follow(step)
        return message

    async def watch(self, until: anyio.CancelScope) -> None:
        """Wait, with no answer due, for `until` to be cancelled. Raises if the worker fails first."""
        try:
            with until:
                while isinstance(message := await self._receive(), Beat):
                    self._heard = time.monotonic()
                raise _unexpected(message)
        except _HUNG_UP:
            raise self._in_window(await self.process.death()) from None
        except DeviceError as error:
            raise self._in_window(error) from None

    def kill(self) -> None:
        self._channel.detach()
        self.process.kill()

    async def aclose(self) -> None:
        """Kill and reap its process, even when cancelled. May be called again."""
        self.kill()
        await self.process.aclose()

    def _patience(self, window: Window) -> float:
        return self._pace.patience(window.prompt or bool(window.transfers or window.image))

    def _check_pace(self, window: Window, output: StepOutput, seconds: float) -> None:
        """Warns once if plain decode steps of one row have become far slower than they were."""
        if window.kind != "decode" or window.timing == "kernels" or window.transfers:
            return
        first = window.segments[0]
        if len(window.segments) > 1 or len(first.tokens) > 1 or first.ahead:
            return
        stalled = output.traffic.stalled_seconds if output.traffic else 0
        if factor := self._pace.stepped((output.seconds or seconds) - stalled, self.position):
            logger.warning(
                "decode has become %.0f times slower. Another program may be using the card, its memory "
                "or the processor; close it, or raise the VRAM reserve",
                factor,
            )

    async def _progress(self, window: Window, earlier: Sequence["Worker"]) -> FromWorker:
        """Wait for the next sign of progress on a window, or raise WindowTimeoutError."""
        patience, before = self._patience(window), self._heard
        while (message := await self._receive_within(patience)) is None:
            if all(worker.silence > patience for worker in earlier):
                raise _stalled(patience)
        self._pace.heard(self._heard - before)
        if self._heard > self._looked + _LOOK_SECONDS:  # it may grow while it works, too
            self._looked = self._heard
            self._check_memory(None, None)
        return message

    def _check_memory(self, available: int | None, available_before: int | None) -> None:
        if complaint := runaway(self.process.rss(), self._most_rss, available, available_before):
            raise DeviceError(f"{complaint}; if this repeats, update the GPU driver")

    async def _receive(self, deadline: float | None = None) -> FromWorker:
        """Returns the next message. Notes go to the log on the way, and a failure is raised."""
        while True:
            try:
                message = await self._channel.receive(deadline=deadline)
            except ProtocolError as error:
                raise DeviceError(f"the worker broke the protocol: {error}") from error
            if isinstance(message, Failed):
                raise rebuilt(message.error, message.message, message.causes)
            if not isinstance(message, Note):
                return message
            logger.log(message.level, "%s", message.text)

    async def _receive_within(self, seconds: float) -> FromWorker | None:
        """Returns the next message, or None after `seconds` and some grace.

        Time is counted in slices, so the worker is not blamed for time that we spent suspended.
        """
        loop, available_before = asyncio.get_running_loop(), None
        try:
            for _ in range(math.ceil((seconds + GRACE_SECONDS) / _LOOK_SECONDS)):
                with suppress(TimeoutError):
                    message = await self._receive(loop.time() + _LOOK_SECONDS)
                    self._heard = time.monotonic()
                    return message
                if self.loaded:
                    available = read_available_bytes()
                    available_before = available_before or available
                    self._check_memory(available, available_before)
        except _HUNG_UP:
            raise await self.process.death() from None
        return None

    def _in_window(self, error: DeviceError) -> DeviceError:
        """Returns the error with the place at which it happened, if that was in a window."""
        if self.window is None:
            return error
        kind, position = self.window.kind, self.position
        name = {"prompt": "a prompt chunk", "image": "an image", "transfer": "a transfer"}.get(kind, kind)
        return reworded(error, f"window {self.windows}, {name} at position {position}: {error}")


def _next_step(window: Window, output: StepOutput) -> Window | None:
    """Returns the step that an answer announces, if any."""
    if output.next_drafts is None:
        return None
    if window.lease and window.lease.steps and not window.stops_at(output.sampled):
        step = window.next_step(window.accepted_ids(output.sampled), output.next_drafts)
        if all(
            each.start + len(each.tokens) <= end
            for each, end in zip(step.segments, window.lease.ends, strict=True)
        ):
            return step
    raise DeviceError("the worker broke the protocol by going on beyond its lease")


def _stalled(seconds: float) -> WindowTimeoutError:
    return WindowTimeoutError(
        f"no progress for {seconds:.3g} s; if the device is only slow, raise the window timeout"
    )


def _unexpected(message: FromWorker) -> DeviceError:
    return DeviceError(f"the worker broke the protocol with an unexpected {type(message).__name__}")
