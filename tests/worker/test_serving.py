"""The workers' loops, around runners whose model counts upwards."""

import socket
from contextlib import ExitStack, asynccontextmanager

import anyio
import anyio.lowlevel
import pytest

from strata.worker.channel import EngineChannel, WorkerChannel
from strata.worker.draft_policy import DraftPolicy, Guess
from strata.worker.execution.runner import Outcome
from strata.worker.messages import (
    Expect,
    Lease,
    Masks,
    Recall,
    SampledToken,
    Sampler,
    SampleRequest,
    Segment,
    StepOutput,
    Window,
)
from strata.worker.serving import WindowLoop


class CountingRunner:
    on_card = False

    def __init__(self):
        self.events = []
        self.during = {}  # what happens while the step on a token runs

    async def run(self, window, progress, launched=lambda: None, *, masks=None, copy=None):
        if copy:
            self.events.append(f"copy {copy.source} to {copy.target}")
        tokens = [token for segment in window.segments for token in segment.tokens]
        if tokens:
            self.events.append(f"launch {' '.join(map(str, tokens))}")
            launched()
            self.during.get(tokens[0], lambda: None)()
        if masks:
            self.events.append(f"masks {await masks()}")
        await anyio.lowlevel.checkpoint()
        return Outcome(
            window, [], sampled=[SampledToken(tokens[each.row] + 1, 0.0, []) for each in window.samples]
        )

    def skip(self):
        self.events.append("skip")

    def conclude(self, outcome, send, *, following=None):
        if outcome.sampled:
            self.events.append(f"answer {outcome.window.segments[0].tokens[0]}")
        drafts = following and [segment.drafts for segment in following.segments]
        send(StepOutput(outcome.sampled, next_drafts=drafts, earlier=outcome.earlier))

    async def anticipate(self, window, sampled, guesses):
        pass

    def expect(self, tokens):
        self.events.append(f"expect {tokens}")

    async def read_expected(self):
        pass


@asynccontextmanager
async def serving(stages=1):
    """Gives the channel to the last stage, and every stage's runner."""
    with ExitStack() as stack, anyio.fail_after(60):

        def pair(kind):
            ours, theirs = map(stack.enter_context, socket.socketpair())
            channels = kind(ours), WorkerChannel(theirs)
            for channel in channels:
                stack.callback(channel.detach)
            return channels

        links, runners = (
            [pair(WorkerChannel) for _ in range(stages)],
            [CountingRunner() for _ in range(stages)],
        )
        async with anyio.create_task_group() as tasks:
            for number, runner in enumerate(runners):
                engine, worker = pair(EngineChannel)
                ring = (links[number][0], links[(number + 1) % stages][1]) if stages > 1 else None
                tasks.start_soon(WindowLoop(worker, runner, 60, lambda: None, ring).serve)
            yield engine, *runners
            tasks.cancel_scope.cancel()


def lease(steps, end=999, repeat=(), **terms):
    policy = DraftPolicy([0.9], row_cost=0.1, most=2)
    return Lease(steps, [end], [0], [[Guess(token, 0) for token in repeat]], policy, **terms)


async def tokens(engine, first, terms, stages=1, **fields):
    window = Window(
        False, [Segment(0, 0, [first], 0, [0])], [SampleRequest(0, Sampler())], lease=terms, **fields
    )
    await engine.send(window)
    found, earlier = [], 0
    while True:
        output = await engine.receive()
        assert len(output.earlier) == earlier
        found += (accepted := window.accepted_ids(output.sampled))[0]
        if not output.continues:
            return found
        window, earlier = window.next_step(accepted, output.next_drafts), stages - 1
        if terms.masked:
            await engine.send(Masks([bytes(found[-1:])]))


async def test_each_step_of_a_lease_is_launched_before_the_last_is_answered():
    async with serving() as (engine, runner):
        assert await tokens(engine, 1, lease(2)) == [2, 3, 4]
    assert runner.events == ["launch 1", "launch 2", "answer 1", "launch 3", "answer 2", "answer 3"]


async def test_under_a_grammar_only_the_head_waits_for_the_engine():
    async with serving() as (engine, runner):
        assert await tokens(engine, 1, lease(1, masked=True)) == [2, 3]
    assert runner.events == ["launch 1", "launch 2", "answer 1", r"masks [b'\x02']", "answer 2"]


async def test_a_stop_token_or_the_end_of_its_pages_ends_a_lease():
    async with serving() as (engine, _):
        assert await tokens(engine, 1, lease(9), stop_ids=frozenset([4])) == [2, 3, 4]
        assert await tokens(engine, 1, lease(9, end=6, repeat=range(2, 20))) == [2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("at", "expected"), [(1, [2]), (2, [2, 3]), (4, [2, 3, 4, 5])])
async def test_a_recall_ends_a_lease_with_the_running_step_and_spares_the_next(at, expected, masked):
    async with serving() as (engine, runner):
        runner.during[at] = lambda: engine.post(Recall())
        assert await tokens(engine, 1, lease(3, masked=masked)) == expected
        assert await tokens(engine, 10, lease(2)) == [11, 12, 13]


@pytest.mark.parametrize("stages", [2, 3])
async def test_the_last_stage_sends_a_leases_steps_round_the_others(stages):
    async with serving(stages) as (engine, *earlier, _):
        assert await tokens(engine, 1, lease(3), stages) == [2, 3, 4, 5]
    assert all(runner.events == ["launch 2", "launch 3", "launch 4"] for runner in earlier)


@pytest.mark.parametrize("stages", [2, 3])
async def test_earlier_stages_begin_the_next_step_on_a_guess_and_undo_a_wrong_one(stages):
    terms = lease(4, repeat=[2, 3, 4, 5, 6, 70, 71, 72, 73], overlaps=True, spare=3)
    async with serving(stages) as (engine, *earlier, last):
        assert await tokens(engine, 1, terms, stages) == list(range(2, 10))
    begun = ["launch 2 3 4", "copy 0 to 3", "launch 5 6 70", "copy 0 to 3", "launch 71 72 73"]
    assert all(runner.events == [*begun, "copy 3 to 0", "launch 7", "launch 8"] for runner in earlier)
    assert [event for event in last.events if "answer" not in event][1:5] == [
        "launch 2 3 4",
        "launch 5 6 70",
        "skip",
        "launch 7",
    ]


async def test_a_provisional_step_is_undone_before_a_recalled_lease_ends():
    async with serving(2) as (engine, first, last):
        last.during[2] = lambda: engine.post(Recall())
        assert await tokens(engine, 1, lease(9, repeat=range(2, 30), overlaps=True, spare=3), 2) == [
            2,
            3,
            4,
            5,
        ]
    assert first.events == ["launch 2 3 4", "copy 0 to 3", "launch 5 6 7", "copy 3 to 0"]
    assert last.events[-2:] == ["skip", "answer 2"]


@pytest.mark.parametrize("stages", [1, 2])
async def test_an_expected_prompt_is_passed_on_at_any_time_and_ends_no_lease(stages):
    async with serving(stages) as (engine, *_, runner):
        engine.offer(Expect([1]))
        runner.during[11] = lambda: engine.offer(Expect([2]))
        assert await tokens(engine, 10, lease(4), stages) == [11, 12, 13, 14, 15]
    assert [each for each in runner.events if "expect" in each] == ["expect [1]", "expect [2]"]
