"""Saves that outlast their window. The CPU stands in for a card here, to spare the building of kernels."""

import os
import random
import threading
from contextlib import asynccontextmanager

import pytest

from strata import DeviceError, WindowTimeoutError
from strata.engine.scheduling.prefix_cache import PrefixCache
from strata.engine.scheduling.prompt import Prompt
from strata.engine.scheduling.request_state import RequestState
from strata.engine.scheduling.scheduler import Scheduler
from strata.linux.memory import memfd_create
from strata.worker.execution.kv_offload import KvOffload
from strata.worker.messages import Sampler, Window
from tests.support.local_runner import local_runner

pytestmark = pytest.mark.long

PROMPT = random.Random(0).choices(range(100), k=200)


class Rig:
    def __init__(self, local):
        self.local = local
        ((page, state),) = local.runner.ready.records
        self.scheduler = Scheduler(local.runner.ready, prefix_cache=PrefixCache(1000, -(-state // page), 8))

    def submit(self, prompt, count):
        self.scheduler.submit(
            request := RequestState(prompt=Prompt(prompt), max_tokens=count, sampler=Sampler(top_logprobs=5))
        )
        return request

    async def run(self, until=lambda: False):
        """The choices that it made."""
        choices = []
        while not until() and (window := self.scheduler.plan()):
            for step in self.scheduler.record(window, await self.local.pick(window)):
                choices += step.generated
        return choices

    async def lose_saves(self):
        """As a fault does. The worker stays, so what it has begun is left to end unheard."""
        while self.local.runner._kv_offload.saving:
            await self.local.pick(Window(False, [], []))
        self.scheduler.rewind()
        self.scheduler.attach(self.scheduler.ready)


@pytest.fixture
def rig(model, monkeypatch):
    # so that pages take several turns
    monkeypatch.setattr("strata.worker.planning.state_copies.BATCH_BYTES", 1)

    @asynccontextmanager
    async def start(*, behind):
        with os.fdopen(memfd_create("parking")) as memory:
            options = {"parking_bytes": None, "parking": memory.fileno()}
            async with local_runner(model("qwen4exp-merged"), "cpu", **options) as local:
                local.runner.on_card = behind
                yield Rig(local)

    return start


@pytest.fixture
def gate(monkeypatch):
    """Writes wait until it is set."""
    gate, write = threading.Event(), os.pwritev
    monkeypatch.setattr(os, "pwritev", lambda *arguments: gate.wait(60) and write(*arguments))
    yield gate
    gate.set()


async def test_decode_goes_on_beside_a_save_which_still_holds_the_earlier_state(rig, gate):
    answers = []
    for behind in (True, False):
        async with rig(behind=behind) as at:
            request = at.submit(PROMPT, 20)
            await at.run(until=lambda: request.ended)  # noqa: B023
            assert len(at.scheduler.cache.entry_of(request).tokens) == (0 if behind else len(PROMPT))
            gate.set()
            await at.run()
            at.submit(PROMPT[::-1] * 2 + PROMPT[:100], 1)  # which overwrites every page on the device
            await at.run()
            edited = at.submit([*PROMPT, 100 + (request.output[0] == 100)], 3)
            answers.append(await at.run())
            assert edited.cached == len(PROMPT)
    assert answers[0] == answers[1]


@pytest.mark.parametrize("is_lost", [False, True])
async def test_a_next_turn_goes_on_beside_the_last_save_and_gets_the_same_bits(rig, is_lost):
    """The save is of the state from before that turn. If a fault loses it, the turn still has those bits."""
    answers = []
    for behind in (True, False):
        async with rig(behind=behind) as at:
            first = at.submit(PROMPT, 12)
            await at.run(until=lambda: first.ended and behind)  # noqa: B023
            history = [*PROMPT, *first.output]
            second = at.submit([*history, *PROMPT[:40]], 4)
            choices = await at.run(until=lambda: second.output)  # noqa: B023
            saved = len(at.scheduler.cache.entry_of(second).tokens)
            assert (second.cached, saved < second.cached) == (len(history) - 1, behind)
            if is_lost and behind:
                await at.lose_saves()
            choices += await at.run()
            if not is_lost:
                other = at.submit([*history, *PROMPT[50:90]], 4)
                choices += await at.run()
                assert other.cached == second.cached
            answers.append(choices)
    assert answers[0] == answers[1]


async def test_a_save_that_never_ends_becomes_a_timeout(rig, gate, monkeypatch):
    def impatient(descriptor, state_copies, view, replayer, settler, timeout):
        return KvOffload(descriptor, state_copies, view, replayer, settler, 0.2)

    monkeypatch.setattr("strata.worker.execution.runner.KvOffload", impatient)
    async with rig(behind=True) as at:
        at.submit(PROMPT, 2)
        with pytest.raises(WindowTimeoutError, match="saving a conversation took more than"):
            await at.run()
        gate.set()


async def test_a_save_that_fails_is_reported_by_a_later_window(rig, monkeypatch):
    monkeypatch.setattr(os, "pwritev", lambda *_: 0)
    async with rig(behind=True) as at:
        request = at.submit(PROMPT, 2)
        with pytest.raises(DeviceError, match="no memory for the conversation cache"):
            await at.run()
        assert not at.scheduler.cache.entry_of(request).tokens
