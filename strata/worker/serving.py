"""A loaded worker's main loop: receives a window, runs it and the steps of its lease, and answers each.

The stages of a split form a ring, round which the last sends a lease's steps without the engine. While it
verifies one step, the others may begin a provisional one on the guess that all of its drafts are right:

    first stage   step 1 | step 2, provisional | step 3, provisional | undo, step 3 | ...
    last stage           | step 1              | step 2 (a draft fails)             | step 3
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from strata._tasks import alongside
from strata.worker.channel import WorkerChannel, first_of
from strata.worker.execution.runner import Outcome, Runner
from strata.worker.leases import Step, provisional_after, step_after
from strata.worker.messages import Beat, Expect, Masks, Recall, Relay, StateCopy, StepOutput, ToWorker, Window

_SPIN_SECONDS = 1e-3  # the next message usually comes sooner than a sleeper would wake
_IDLE_CHECK_SECONDS = 0.4

_Message = TypeVar("_Message", Masks, Relay)


class WindowLoop:
    """Serves the engine's windows until the process ends. It calls `on_step` before each forward pass.

    In a split, `ring` has its channels from the stage before and to the stage after.
    """

    def __init__(
        self,
        channel: WorkerChannel,
        runner: Runner,
        timeout: float,
        on_step: Callable[[], None],
        ring: tuple[WorkerChannel, WorkerChannel] | None = None,
    ) -> None:
        self._channel = channel
        self._runner = runner
        self._on_step = on_step
        self._ring = ring
        self._sources = [channel, ring[0]] if ring else [channel]
        self._early: list[ToWorker] = []  # Masks, and at most two Relays, that came before their turn
        self._recalled = False  # whether the latest window's lease has been
        self._beat_interval = min(1.0, timeout / 4)
        self._beat_due = 0.0

    async def serve(self) -> None:
        async with alongside(self._runner.read_expected):
            while True:
                message = await self._receive()
                self._beat_due = time.monotonic() + self._beat_interval
                if isinstance(message, Relay):
                    await self._relay(message)
                elif isinstance(message, Window):  # a Recall has crossed with the end of its lease
                    await self._run(message)

    async def _run(self, window: Window) -> None:
        """Runs a window of the engine's, and the steps of its lease."""
        self._recalled = False
        if window.kind != "transfer":
            self._on_step()
        outcome, provisional = await self._runner.run(window, self._beat), None
        while step := self._step_after(outcome, provisional):
            if self._ring:
                outcome, provisional = await self._lead(outcome, step, provisional)
            else:
                outcome = await self._run_leased(outcome, step.window)
        if provisional:
            self._pass_on(Relay(Window(False, [], []), copy=_undoing(provisional)))
            outcome.acknowledged += await self._discard()
            outcome.acknowledged += _acknowledged(await self._await(Relay))
        self._runner.conclude(outcome, self._channel.send)
        await self._runner.anticipate(outcome.window, outcome.sampled, outcome.guesses)

    def _step_after(self, outcome: Outcome, provisional: Step | None) -> Step | None:
        if not outcome.window.lease:
            return None
        while isinstance(message := self._channel.poll(), Expect):
            self._runner.expect(message.tokens)
        # Between two steps, the engine sends nothing else but a Recall.
        if self._recalled or message is not None:
            return None
        return step_after(outcome.window, outcome.sampled, outcome.guesses, provisional)

    async def _run_leased(self, previous: Outcome, window: Window) -> Outcome:
        """Runs the step after `previous`, which it answers only once the device is busy again."""
        answered = False

        def answer() -> None:
            nonlocal answered
            if not answered:
                answered = True
                self._runner.conclude(previous, self._channel.send, following=window)

        try:
            return await self._run_step(window, answer)
        finally:
            answer()  # the earlier token is good, whatever became of this one

    async def _run_step(self, window: Window, launched: Callable[[], None] = lambda: None) -> Outcome:
        """Runs a leased step. The engine works out a grammar's masks while the body runs."""

        async def masks() -> list[bytes | None]:
            return (await self._await(Masks)).masks

        self._on_step()
        is_masked = window.lease and window.lease.masked
        return await self._runner.run(window, self._beat, launched, masks=masks if is_masked else None)

    # The ring of a split

    async def _lead(
        self, previous: Outcome, step: Step, provisional: Step | None
    ) -> tuple[Outcome, Step | None]:
        """Takes a step through all stages, as the last. Returns also any provisional one after it."""
        wrong = provisional if provisional and provisional.window is not step.window else None
        if wrong or not provisional:
            self._pass_on(Relay(_for_earlier_stages(step.window), copy=wrong and _undoing(wrong)))
        self._runner.conclude(previous, self._channel.send, following=step.window)
        acknowledged = await self._discard() if wrong else []
        relay = await self._await(Relay)
        if following := provisional_after(step):
            self._pass_on(Relay(_for_earlier_stages(following.window), copy=_keeping(following)))
        outcome = await self._run_step(step.window)
        outcome.earlier = relay.outputs
        outcome.acknowledged += acknowledged
        return outcome, following

    async def _discard(self) -> list[int]:
        """Waits for a wrong provisional step to come round, and returns the transfers that ended in it."""
        relay = await self._await(Relay)
        self._runner.skip()
        return _acknowledged(relay)

    async def _relay(self, relay: Relay) -> None:
        """Runs this stage's part of a step that the last has sent round."""

        def pass_on(output: StepOutput) -> None:
            self._pass_on(replace(relay, outputs=[*relay.outputs, output]))

        if relay.window.segments:
            self._on_step()
        self._runner.conclude(await self._runner.run(relay.window, self._beat, copy=relay.copy), pass_on)

    def _pass_on(self, relay: Relay) -> None:
        assert self._ring
        with suppress(ConnectionError):  # the engine finds out that a stage has died, and ends the others
            self._ring[1].send(relay)

    # Waiting. The engine keeps the deadlines, and a worker ends with it.

    async def _await(self, kind: type[_Message]) -> _Message:
        """Waits, within a lease, for the next message of one kind."""
        while True:
            for message in self._early:
                if isinstance(message, kind):
                    self._early.remove(message)
                    return message
            if isinstance(message := await self._receive(), Recall):
                self._recalled = True
            else:
                self._early.append(message)

    async def _receive(self) -> ToWorker:
        """Waits for the next message, and meanwhile checks on a card, which can be lost while it rests."""
        on_card = self._runner.on_card
        spin = _SPIN_SECONDS if on_card else 0.0
        while True:
            deadline = asyncio.get_running_loop().time() + _IDLE_CHECK_SECONDS if on_card else None
            try:
                message = await first_of(self._sources, spin=spin, deadline=deadline)
                if not isinstance(message, Expect):
                    return message
                self._runner.expect(message.tokens)
                spin = 0.0  # which would keep the loop from starting the reads
            except TimeoutError:
                self._runner.device.check_status()
                spin = 0.0
            except EOFError:
                if len(self._sources) == 1:
                    raise
                self._sources.pop().detach()  # if it was the engine that hung up, the next look tells again

    def _beat(self) -> None:
        """Tells the engine of progress, often enough for its deadline and no more."""
        if (now := time.monotonic()) >= self._beat_due:
            self._beat_due = now + self._beat_interval
            self._channel.send(Beat())


def _for_earlier_stages(window: Window) -> Window:
    return replace(window, samples=[], lease=None, closing=False)


def _keeping(provisional: Step) -> StateCopy | None:
    """Returns the copy that keeps a recurrent state from before a provisional step."""
    window = provisional.window
    assert window.lease
    return None if window.lease.spare is None else StateCopy(window.segments[0].sequence, window.lease.spare)


def _undoing(provisional: Step) -> StateCopy | None:
    kept = _keeping(provisional)
    return kept and StateCopy(kept.target, kept.source)


def _acknowledged(relay: Relay) -> list[int]:
    return [transfer for output in relay.outputs for transfer in output.acknowledged]
