"""Answers the engine's windows, on a card without waiting to be asked for the next decode step."""

import asyncio
import time
from typing import NoReturn

from strata.worker.channel import WorkerChannel
from strata.worker.messages import Beat, Window, successor
from strata.worker.runner import Outcome, Runner

_SPIN_SECONDS = 1e-3  # after an answer; the next window usually comes sooner than a sleeper would wake


class Server:
    def __init__(self, channel: WorkerChannel, runner: Runner, timeout: float) -> None:
        self._channel = channel
        self._runner = runner
        self._interval = min(1.0, timeout / 4)
        self._beat_due = 0.0

    async def serve(self) -> NoReturn:
        outcome = await self._run(await self._receive())
        while True:
            following = successor(outcome.window, outcome.choices) if self._runner.on_card else None
            if following:
                outcome = await self._run_ahead(following, outcome)
            else:
                self._channel.send(self._runner.conclude(outcome))
                await self._runner.anticipate(outcome)
                outcome = await self._run(await self._receive(_SPIN_SECONDS if self._runner.on_card else 0))

    async def _run(self, window: Window) -> Outcome:
        self._beat_due = time.monotonic() + self._interval
        return await self._runner.run(window, self._beat)

    async def _run_ahead(self, following: Window, previous: Outcome) -> Outcome:
        """Answers `previous` and hears from the engine while the device works on `following`."""
        asked: asyncio.Task[Window] | None = None

        def answer() -> None:
            nonlocal asked
            if asked is None:
                self._channel.send(self._runner.conclude(previous))
                asked = asyncio.create_task(self._receive())

        try:
            outcome = await self._runner.run(following, self._beat, answer)
        finally:
            answer()  # the earlier token is good, whatever became of this one
        assert asked
        if (window := await asked) == following:
            return outcome
        assert window.prompt, "the engine went on with a request, but not as it had promised"
        self._runner.conclude(outcome)  # its request was given up, and another has come
        return await self._run(window)

    async def _receive(self, spin: float = 0.0) -> Window:
        window = await self._channel.receive(spin=spin)
        assert isinstance(window, Window)
        return window

    def _beat(self, layer: int) -> None:
        """Tells the engine of progress, often enough for its deadline and no more."""
        if (now := time.monotonic()) >= self._beat_due:
            self._beat_due = now + self._interval
            self._channel.send(Beat(layer))
