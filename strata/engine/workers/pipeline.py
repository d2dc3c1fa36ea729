"""Moves windows through the workers of one start, one for each stage, which live and die together."""

import asyncio
import os
import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import NamedTuple, TypeVar

import anyio
from msgspec.structs import replace

from strata._errors import DeviceError, StrataError, WindowTimeoutError, reworded
from strata._model import LoadProgress, MemoryPlan
from strata._tasks import together
from strata.engine.workers.client import Worker
from strata.engine.workers.sums import sum_outputs, sum_ready
from strata.linux.machine import available_bytes
from strata.linux.memory import memfd_create
from strata.worker.launch import WorkerLaunch
from strata.worker.messages import Masks, Ready, StepOutput, Window

_T = TypeVar("_T")


class _Passage(NamedTuple):
    """A window on its way through the stages."""

    window: Window
    outputs: list[StepOutput]  # of the stages that it has passed


class Pipeline:
    """The workers of all stages, which the supervisor uses as one.

    Windows move in rounds: `send` starts one, and when `result` returns each has passed one more stage. After
    an answer that `continues`, call `result` again: the last stage takes a lease's steps through the others.
    """

    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self.culprit: Worker | None = None  # the first to fail
        self._windows: list[_Passage | None] = []  # at each stage
        self._is_relayed = False  # whether the window at the last stage is a step that it has begun itself
        self._acknowledgements = Counter[int]()  # by the id of a transfer, the stages that have ended it

    @property
    def busy(self) -> bool:
        """Whether a window is in flight."""
        return any(self._windows)

    async def spawn(self, launches: Sequence[WorkerLaunch]) -> list[MemoryPlan]:
        """Starts a worker for each stage, and returns their plans while they go on to load."""
        with ExitStack() as stack:
            boxes = [memfd_create("strata activations") for _ in launches[1:]]
            images = [memfd_create("strata images")] if launches[0].files.mmproj_path else []
            for box in (*boxes, *images):
                stack.callback(os.close, box)
            # Stage n reads from one end of link n, and the stage before it writes to the other.
            links = [
                [stack.enter_context(end).fileno() for end in socket.socketpair()] for _ in launches if boxes
            ]
            ram = available_bytes()
            for number, (launch, (inbox, outbox)) in enumerate(
                zip(launches, pairwise([None, *boxes, None]), strict=True)
            ):
                ring = (links[number][0], links[(number + 1) % len(links)][1]) if links else None
                stage = launch.stage and replace(
                    launch.stage, ram_available=ram, inbox=inbox, outbox=outbox, ring=ring
                )
                launch = replace(launch, stage=stage, images=images[0] if images else None)
                self.workers.append(await Worker.spawn(launch))
        self._windows = [None] * len(launches)
        return await self._each(Worker.planned)

    async def ready(self, on_progress: Callable[[LoadProgress], object] | None) -> Ready:
        """Waits until every stage is loaded, and reports their progress as one."""
        counts: dict[str, dict[Worker, LoadProgress]] = {}

        def report(worker: Worker, progress: LoadProgress) -> None:
            parts = counts.setdefault(progress.stage, {})
            parts[worker] = progress
            done = sum(part.done for part in parts.values())
            total = sum(part.total for part in parts.values())
            if on_progress and len(parts) == len(self.workers):
                on_progress(LoadProgress(stage=progress.stage, done=done, total=total))

        return sum_ready(await self._each(lambda worker: worker.ready(partial(report, worker))))

    async def send(self, window: Window | None) -> None:
        """Starts a round: each stage gets the window that has reached it, and the first gets `window`."""
        self._windows[0] = _Passage(window, []) if window else None
        for worker, held in zip(self.workers, self._windows, strict=True):
            if held:
                await self._blaming(worker, worker.send(self._part_for(worker, held.window)))

    def recall(self) -> None:
        """Asks for the end of the lease in flight, if there is one. It never waits or raises."""
        self.workers[-1].recall()

    async def send_masks(self, masks: Masks) -> None:
        await self._blaming(self.workers[-1], self.workers[-1].tell(masks))

    async def result(self) -> tuple[Window, StepOutput] | None:
        """Ends a round, and returns the window that has left the last stage, if any, with its answer."""
        held = dict(zip(self.workers, self._windows, strict=True))
        # A stage without a window is watched for failure until the others are done.
        resting = {worker: anyio.CancelScope() for worker in self.workers if not held[worker]}
        working = set(self.workers) - set(resting)

        async def attend(worker: Worker) -> None:
            if not (passage := held[worker]):
                await worker.watch(until=resting[worker])
                return
            passage.outputs.append(await worker.result(self.workers[:-1] if self._is_relayed else ()))
            working.remove(worker)
            if not working:
                for scope in resting.values():
                    scope.cancel()

        await self._each(attend)
        leaving = self._windows.pop()
        self._windows.insert(0, None)
        if not leaving:
            return None
        outputs, (*earlier, last) = [*leaving.outputs[-1].earlier, *leaving.outputs], self.workers
        output = sum_outputs(outputs)
        if earlier:
            output = replace(output, acknowledged=self._ended_everywhere(outputs))
        if last.window:
            self._windows[-1] = _Passage(last.window, [])
        if last.window or self._is_relayed:
            for worker in earlier:
                worker.follow(last.window)
        self._is_relayed = last.window is not None
        return leaving.window, output

    async def watch(self, until: anyio.CancelScope) -> None:
        """Wait, with nothing in flight, for `until` to be cancelled. Raises if a worker fails first."""
        scopes = {worker: anyio.CancelScope() for worker in self.workers}

        async def wake() -> None:
            with until:
                await anyio.Event().wait()  # sets no timer
            for scope in scopes.values():
                scope.cancel()

        await together(wake, partial(self._each, lambda worker: worker.watch(scopes[worker])))

    def kill(self) -> None:
        for worker in self.workers:
            worker.kill()

    async def require_ended(self, seconds: float) -> None:
        """Raises unless the killed workers end in time. One stuck in the driver still holds the card."""
        for worker in self.workers:
            if not await worker.process.ended(seconds):
                raise DeviceError(
                    f"worker {worker.process.pid} was killed but has not ended, and may still hold the card; "
                    "if it stays, restart the machine"
                )

    async def aclose(self) -> None:
        self.kill()
        with anyio.CancelScope(shield=True):
            await asyncio.gather(*(worker.aclose() for worker in self.workers))

    def _ended_everywhere(self, outputs: Sequence[StepOutput]) -> list[int]:
        """Counts the stages' acknowledgements, and returns the transfers that all have now ended."""
        for output in outputs:
            self._acknowledgements.update(output.acknowledged)
        ended = sorted(each for each, stages in self._acknowledgements.items() if stages == len(self.workers))
        for transfer_id in ended:
            del self._acknowledgements[transfer_id]
        return ended

    def _part_for(self, worker: Worker, window: Window) -> Window:
        """Returns the window as this worker gets it. The first stage alone encodes, and the last samples."""
        if window.image and worker is not self.workers[0]:
            window = replace(window, image=None)
        return (
            window if worker is self.workers[-1] else replace(window, samples=[], lease=None, vocabulary=b"")
        )

    async def _each(self, action: Callable[[Worker], Awaitable[_T]]) -> list[_T]:
        """Does something with all the workers at once."""

        async def act(worker: Worker) -> _T:
            return await self._blaming(worker, action(worker))

        return await together(*(partial(act, worker) for worker in self.workers))

    async def _blaming(self, worker: Worker, action: Awaitable[_T]) -> _T:
        """Awaits `action`. If it fails, the worker is the culprit and the error names its layers."""
        try:
            return await action
        except StrataError as error:
            if self._is_relayed and isinstance(error, WindowTimeoutError) and not error.queue:
                # The last stage is silent also while it waits for one that has frozen with work on its queue.
                worker = next((each for each in self.workers if each.process.whereabouts().queue), worker)
            self.culprit = self.culprit or worker
            if stage := worker.launch.stage:
                raise reworded(error, f"layers {stage.first} to {stage.end - 1}: {error}") from None
            raise
