"""Faults, with a scripted worker."""

import asyncio
import logging
import os
import random
import re
import signal
import sys
import time
from collections import Counter

import anyio
import pytest

import strata
from strata import Engine
from strata.engine.workers.client import Worker
from tests.support.engines import children, collect, eventually, ids, open_descriptors, text
from tests.support.scripted_worker import Script
from tests.support.stand_ins import use_program

pytestmark = pytest.mark.long

COUNT = list(range(20, 60))


def tokens_read(windows):
    """Checks that the windows follow on from position 0."""
    tokens = []
    for window in windows:
        assert window.segments[0].start == len(tokens)
        tokens += window.segments[0].tokens
    return tokens


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        ("exit", "WorkerDiedError", "the worker exited with status 3; its last output: scripted last words"),
        ("stall", "WindowTimeoutError", "no progress for 1 s"),
        ("chatter", "WindowTimeoutError", "no progress for 1 s"),
        ("DeviceLostError", "DeviceLostError", "scripted failure"),
        ("WindowTimeoutError", "WindowTimeoutError", "scripted failure"),
        ("NoSuchError", "DeviceError", "scripted failure"),
        ("garbage", "DeviceError", "the worker broke the protocol"),
    ],
)
async def test_a_fault_is_a_pause_in_the_stream_and_the_others_keep_their_place(
    tiny_gguf, workers, caplog, fault, error, words
):
    workers.rewrite(Script(tokens=COUNT, fault=fault, at=2), Script(tokens=COUNT, fault="hold", at="load"))
    async with Engine.open(tiny_gguf, window_timeout=1, parallel=1) as engine:
        streams = [engine.generate([first, 1], max_tokens=4) for first in (10, 11, 12)]
        for stream in streams:
            await anext(stream)
        await eventually(lambda: engine.status.state == "restarting")
        reason = engine.status.reason
        assert reason.startswith(f"window 3, decode at position 3: {words}")
        assert f"{error}: {reason}" in caplog.messages

        workers.release()
        assert [ids(await collect(stream)) for stream in streams] == [COUNT[:4]] * 3
        assert engine.status == strata.Status(state="ready", restarts=1)
        first, second = workers.pids()
        assert [window.segments[0].tokens[0] for window in workers.windows(second) if window.prompt] == [
            10,
            11,
            12,
        ]
        assert children() & {first, second} == {second}


@pytest.mark.parametrize(
    "faults",
    [[0], [1, 2], [3], [14, 4], [17, 6]],
    ids=["first chunk", "later chunks", "first step", "in the replay", "after the replay"],
)
async def test_no_event_is_lost_or_repeated_wherever_the_fault_comes(tiny_gguf, workers, faults):
    scripts = [Script(tokens=COUNT, fault="DeviceLostError", at=window) for window in faults]
    workers.rewrite(*scripts, Script(tokens=COUNT))
    prompt = list(range(100, 140))
    request = {"max_tokens": 20, "prompt_logprobs": True, "top_logprobs": 2, "temperature": 1}
    async with Engine.open(tiny_gguf, prefill=16, conversation_cache_mib=0) as engine:
        *events, done = await collect(engine.generate(prompt, **request))
        assert engine.status.restarts == len(faults)
        windows = workers.windows(workers.pids()[-1])
        seeds = {
            pick.sampler.seed for each in workers.windows() for pick in each.samples if pick.forced is None
        }
        *undisturbed, _ = await collect(engine.generate(prompt, **request))
    assert events == undisturbed
    assert [event.id for event in events[1:]] == prompt + COUNT[:20]
    assert (done.finish_reason, done.prompt_tokens, done.completion_tokens) == ("length", 40, 20)
    assert len(seeds) == 1
    # The same bits need the same chunks, and decode windows for what decode wrote.
    assert tokens_read(windows) == prompt + COUNT[:19]
    assert [len(window.segments[0].tokens) for window in windows if window.prompt] == [16, 16, 8]


@pytest.mark.parametrize("state_bytes", [0, 3000])
async def test_a_fresh_worker_goes_on_from_what_was_saved(tiny_gguf, workers, state_bytes):
    model = {"tokens": COUNT, "state_bytes": state_bytes}
    workers.rewrite(Script(fault="exit", at=9, **model), Script(**model))
    async with Engine.open(tiny_gguf) as engine:
        await collect(engine.generate([1] * 40, max_tokens=1))
        assert ids(await collect(engine.generate([2] * 40, max_tokens=9))) == COUNT[:9]
        assert not any(window.prompt for window in workers.windows(workers.pids()[1]))
        assert (await collect(engine.generate([1] * 41, max_tokens=1)))[-1].cached_tokens == 40


@pytest.mark.parametrize(("error", "times"), [(strata.DeviceLostError, 3), (strata.ModelError, 2)])
async def test_a_request_that_kills_a_shared_window_fails_alone(
    tiny_gguf, workers, monkeypatch, error, times
):
    """All wait for a fresh worker and start together. Only the first gets as far as the fatal token."""
    monkeypatch.setattr(
        "strata.engine.scheduling.scheduler.DECODE_SHARE", 0
    )  # or a slow chunk lets one run far ahead
    poisoned = Script(tokens=COUNT, fault=error.__name__, poison=COUNT[20])
    workers.rewrite(Script(fault="hold"), poisoned)
    async with Engine.open(tiny_gguf) as engine:
        first, *others = (engine.generate([1], max_tokens=count) for count in (30, 21, 21))
        for stream in first, *others:
            await anext(stream)
        os.kill(workers.pids()[0], signal.SIGKILL)
        with pytest.raises(error, match=f"the request failed {times} times"):
            await collect(first)
        assert [ids(await collect(stream)) for stream in others] == [COUNT[:21]] * 2
    assert len(workers.windows(workers.pids()[1])[-1].segments) == 3


async def test_a_character_and_a_stop_string_may_straddle_a_fault(tiny_gguf, workers):
    tokens = list("aé<end>b".encode())
    workers.rewrite(
        *(Script(tokens=tokens, fault="exit", at=window) for window in (2, 5)), Script(tokens=tokens)
    )
    async with Engine.open(tiny_gguf) as engine:
        events = await collect(engine.generate([1], stop="<end>"))
        assert (text(events), events[-1].finish_reason, engine.status.restarts) == ("aé", "stop", 2)


async def test_a_request_that_always_kills_the_device_fails_alone(tiny_gguf, workers):
    workers.rewrite(Script(fault="DeviceLostError", poison=66))
    async with Engine.open(tiny_gguf, parallel=1) as engine:
        before, poison, after = (engine.generate([first], max_tokens=2) for first in (1, 66, 2))
        for stream in before, poison, after:
            await anext(stream)
        with pytest.raises(
            strata.DeviceLostError, match=r"^the request failed 3 times, .* scripted failure$"
        ):
            await collect(poison)
        assert [ids(await collect(stream)) for stream in (before, after)] == [[7, 7]] * 2
        assert engine.status == strata.Status(state="ready", restarts=3)
    assert workers.pauses == [0, 0.5, 0]


async def test_a_request_that_gets_further_each_time_has_more_tries(tiny_gguf, workers, monkeypatch):
    monkeypatch.setattr("strata.engine.scheduling.retries.MOST_FAULTS", 4)
    workers.rewrite(*(Script(fault="DeviceLostError", at=1 + 2 * start) for start in range(4)), Script())
    async with Engine.open(tiny_gguf, spec=0) as engine:
        with pytest.raises(strata.DeviceLostError, match="the request failed 4 times"):
            await collect(engine.generate([1]))
    assert set(workers.pauses) == {0}


async def test_a_damaged_file_is_not_read_again_for_the_same_request(tiny_gguf, workers):
    workers.rewrite(Script(fault="ModelError"), Script())
    async with Engine.open(tiny_gguf) as engine:
        with pytest.raises(strata.ModelError, match=r"^scripted failure$"):
            await collect(engine.generate([1]))
        assert ids(await collect(engine.generate([2], max_tokens=1))) == [7]
    assert [window.segments[0].tokens for window in workers.windows()] == [[1], [2]]


async def test_a_request_that_is_left_during_a_restart_is_not_read_again(tiny_gguf, workers):
    workers.rewrite(Script(fault="exit"), Script(fault="hold", at="load"))
    async with Engine.open(tiny_gguf) as engine:
        await anext(left := engine.generate([1]))
        await eventually(lambda: engine.status.state == "restarting")
        await left.aclose()
        workers.release()
        assert ids(await collect(engine.generate([2], max_tokens=1))) == [7]
    assert [window.segments[0].tokens for window in workers.windows()] == [[1], [2]]


async def test_every_client_gets_an_answer_amid_faults_and_cancels(tiny_gguf, workers):
    rng = random.Random(0)
    faults = [
        Script(tokens=[1, 2, 3], fault=fault, at=rng.randrange(15, 40)) for fault in ["exit", "garbage"] * 3
    ]
    workers.rewrite(*faults, Script(tokens=[1, 2, 3]))
    outcomes = Counter()

    async def client(engine, prompt_length, patience):
        events = []
        async for event in engine.generate([1] * prompt_length, max_tokens=6):
            events.append(event)
            if len(events) > patience:
                break
        assert len(events) == min(patience + 1, 8)
        outcomes["done" if isinstance(events[-1], strata.Done) else "left"] += 1
        assert ids(events) == [1, 2, 3, 1, 2, 3][: len(ids(events))]

    async with Engine.open(tiny_gguf, max_context=128) as engine, anyio.create_task_group() as tasks:
        for _ in range(100):
            tasks.start_soon(client, engine, rng.randint(1, 100), rng.randrange(14))
    assert len(workers.pids()) == len(faults) + 1
    assert outcomes["done"] > 30 and outcomes["left"] > 30


async def test_a_beat_from_a_step_that_nobody_asked_for_is_no_fault(tiny_gguf, workers):
    workers.rewrite(Script(fault="beat", at="idle"))
    async with Engine.open(tiny_gguf) as engine:
        await asyncio.sleep(0.2)
        assert ids(await collect(engine.generate([1], max_tokens=1))) == [7]
    assert len(workers.pids()) == 1


async def test_beats_keep_a_slow_window_alive(tiny_gguf, workers):
    workers.rewrite(Script(delay=1.5, beats=30))
    async with Engine.open(tiny_gguf, window_timeout=0.5) as engine:
        assert ids(await collect(engine.generate([1], max_tokens=1))) == [7]
        assert engine.status.restarts == 0


async def test_a_caller_that_blocks_its_loop_does_not_time_the_worker_out(tiny_gguf, workers):
    workers.rewrite(Script(delay=0.1))
    async with Engine.open(tiny_gguf, window_timeout=0.3) as engine:
        stream = engine.generate([1], max_tokens=2, ignore_eos=True)
        await anext(stream)
        await anext(stream)
        time.sleep(1)  # noqa: ASYNC251
        assert ids(await collect(stream)) == [7]
        assert engine.status.restarts == 0


async def test_a_frozen_worker_cannot_block_a_large_window(tiny_gguf, workers, caplog):
    async with Engine.open(tiny_gguf, window_timeout=0.5, max_context=40_000, prefill=40_000) as engine:
        os.kill(workers.pids()[0], signal.SIGSTOP)
        await anext(stream := engine.generate([1] * 39_000, prompt_logprobs=True))
        await eventually(lambda: "window 1, a prompt chunk at position 0: no progress" in caplog.text)
        await stream.aclose()


async def test_a_worker_that_outgrows_its_plan_is_replaced_before_its_deadline(
    tiny_gguf, workers, monkeypatch, caplog
):
    monkeypatch.setattr("strata.engine.workers.process.SLACK_BYTES", 0)
    workers.rewrite(Script(most_rss_bytes=1 << 20, fault="stall"), Script(most_rss_bytes=1 << 30, delay=0.3))
    async with Engine.open(tiny_gguf) as engine:
        assert ids(await collect(engine.generate([1], max_tokens=1))) == [7]
        assert engine.status.restarts == 1
    assert re.search(r"the worker has grown to \d+ MiB, and its plan needs 1 at most", caplog.text)


async def test_idle_deaths_are_repaired_unasked_and_leak_nothing(tiny_gguf, workers):
    async with Engine.open(tiny_gguf) as engine:
        descriptors = open_descriptors()
        for count in range(2, 7):  # more than the cap, which work in between resets
            os.kill(workers.pids()[-1], signal.SIGKILL)
            await eventually(lambda: len(workers.pids()) == count and engine.status.state == "ready")  # noqa: B023
            assert ids(await collect(engine.generate([1], max_tokens=1))) == [7]
        assert open_descriptors() == descriptors


async def test_a_device_that_stays_dead_is_given_up_and_probed_until_it_is_back(tiny_gguf, workers):
    workers.rewrite(Script(fault="exit"), Script(fault="DeviceError", at="load"))
    reason = "the device keeps failing: scripted failure"
    async with Engine.open(tiny_gguf) as engine:
        running, waiting = engine.generate([1]), engine.generate([2])
        await anext(running)
        await anext(waiting)
        for stream in running, waiting, engine.generate([3]):
            with pytest.raises(strata.DeviceError, match=reason):
                await collect(stream)
        assert engine.status == strata.Status(state="failed", reason=reason, restarts=4)
        assert workers.pauses == [0, 0.5, 2, 8, 30]
        await eventually(lambda: not children() & set(workers.pids()))

        workers.allow_probe()
        await eventually(lambda: workers.pauses[5:] == [60])
        assert engine.status == strata.Status(state="failed", reason=reason, restarts=5)

        workers.rewrite(Script(fault="hold", at="load"))
        workers.allow_probe()
        await eventually(lambda: len(workers.loads()) == 7)
        assert engine.status.state == "failed"
        workers.release()
        await eventually(lambda: engine.status.state == "ready")
        assert ids(await collect(engine.generate([4], max_tokens=1))) == [7]
    assert [window.segments[0].tokens for window in workers.windows()] == [[1], [4]]


async def test_a_worker_that_keeps_dying_while_idle_is_given_up(tiny_gguf, workers):
    workers.rewrite(Script(fault="exit", at="idle"))
    async with Engine.open(tiny_gguf) as engine:
        await eventually(lambda: engine.status.state == "failed")
        assert workers.pauses == [0, 0.5, 2, 8, 30]


async def test_a_device_that_loads_and_ends_no_window_is_given_up(tiny_gguf, workers, monkeypatch):
    monkeypatch.setattr("strata.engine.scheduling.retries.MOST_SETBACKS", 1)
    workers.rewrite(Script(fault="DeviceLostError"))
    async with Engine.open(tiny_gguf) as engine:
        for _ in range(3):
            assert engine.status.state != "failed"
            with pytest.raises(strata.DeviceLostError):
                await collect(engine.generate([1]))
        assert engine.status.state == "failed"


@pytest.mark.parametrize(
    ("fault", "at", "error", "words", "tries"),
    [
        ("OptionError", "load", strata.OptionError, "scripted failure", 1),
        ("DeviceError", "open", strata.DeviceError, "scripted failure", 1),
        ("exit", "load", strata.WorkerDiedError, "scripted last words", 3),
    ],
)
async def test_only_a_device_that_opened_gets_more_tries_at_the_first_start(
    tiny_gguf, workers, fault, at, error, words, tries
):
    workers.rewrite(Script(fault=fault, at=at))
    with pytest.raises(error, match=words):
        async with Engine.open(tiny_gguf):
            pass
    assert len(workers.pids()) == tries


async def test_a_stall_at_the_first_start_is_got_round(tiny_gguf, workers, monkeypatch, caplog):
    async def ready(worker, on_progress, real=Worker.ready):
        """Starting Python, which comes before, keeps the long deadline."""
        with monkeypatch.context() as patch:
            if len(workers.pids()) == 1:
                patch.setattr("strata.engine.workers.client.STARTUP_SECONDS", 1)
            return await real(worker, on_progress)

    monkeypatch.setattr(Worker, "ready", ready)
    workers.rewrite(Script(fault="stall", at="load"), Script())
    async with Engine.open(tiny_gguf, window_timeout=0.1) as engine:
        assert engine.status == strata.Status(state="ready", restarts=1)
    assert "no progress for 1 s while loading kernels" in caplog.text


async def test_an_interpreter_that_cannot_be_started(tiny_gguf, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    with pytest.raises(strata.DeviceError, match="cannot start a worker process"):
        async with Engine.open(tiny_gguf):
            pass


async def test_closing_during_a_restart(tiny_gguf, workers):
    workers.rewrite(Script(fault="exit", at="idle"), Script(fault="stall", at="load"))
    async with Engine.open(tiny_gguf) as engine:
        await eventually(lambda: len(workers.loads()) == 2)
        stream = engine.generate([1])
        assert await anext(stream) == strata.Started(prompt_tokens=1)
    with pytest.raises(strata.DeviceError, match="closed"):
        await anext(stream)


async def test_a_bug_in_the_supervisor_still_answers_every_request(tiny_gguf, workers, monkeypatch):
    monkeypatch.setattr("strata.engine.scheduling.scheduler.Scheduler.record", lambda *_: 1 / 0)
    async with Engine.open(tiny_gguf) as engine:
        for _ in range(2):
            with pytest.raises(strata.DeviceError, match="ZeroDivisionError"):
                await collect(engine.generate([1]))
        assert engine.status.state == "closed"


async def test_what_a_worker_says_goes_to_the_log(tiny_gguf, workers, caplog, capfd):
    caplog.set_level(logging.INFO, "strata")
    workers.rewrite(Script(fault="exit"), Script())
    async with Engine.open(tiny_gguf) as engine:
        await collect(engine.generate([1], max_tokens=1))
    assert {"scripted note", "worker: scripted last words"} <= set(caplog.messages)
    assert capfd.readouterr() == ("", "")


async def test_an_idle_engine_sets_no_timer_and_never_wakes_the_loop(tiny_gguf, workers):
    loop = asyncio.get_running_loop()
    async with Engine.open(tiny_gguf) as engine:
        await collect(engine.generate([1], max_tokens=1))
        await anyio.wait_all_tasks_blocked()
        assert not loop._ready
        assert all(timer.cancelled() for timer in loop._scheduled)


async def test_the_worker_has_its_own_session_and_ignores_the_working_directory(
    tiny_gguf, workers, monkeypatch, tmp_path
):
    impostor = tmp_path / "cwd" / "strata"
    impostor.mkdir(parents=True)
    (impostor / "__init__.py").write_text("raise SystemExit('the wrong strata')")
    monkeypatch.chdir(impostor.parent)
    monkeypatch.setenv("PYTHONPATH", ".")
    monkeypatch.setattr("sys.path", ["", *sys.path, tmp_path])  # Python skips an entry that is not a string
    as_module = ("-m", "tests.support.scripted_worker", str(workers.folder))
    use_program(monkeypatch, as_module)
    async with Engine.open(tiny_gguf):
        (pid,) = workers.pids()
        assert os.getsid(pid) == pid


async def test_a_save_that_outlasts_its_request_is_seen_to_its_end(tiny_gguf, workers):
    workers.rewrite(Script(tokens=COUNT, state_bytes=2048, lag=5))
    async with Engine.open(tiny_gguf, spec=0) as engine:
        first = [*COUNT, *ids(await collect(engine.generate(COUNT, max_tokens=3)))]
        *_, done = await collect(engine.generate([*first, 1], max_tokens=3))
        assert done.cached_tokens == len(first) - 1
        await eventually(lambda: engine.activity.parked == 1)
        assert (engine.status.state, len(workers.pids())) == ("ready", 1)


async def test_a_cancel_recalls_a_lease_at_once(tiny_gguf, workers):
    workers.rewrite(Script(tokens=COUNT, runs_ahead=True, fault="hold", at=5))
    async with Engine.open(tiny_gguf, spec=0) as engine:
        await anext(stream := engine.generate([1], max_tokens=50))
        await eventually(lambda: engine.activity.completion_tokens == 5)
        await stream.aclose()
        workers.release()
        await eventually(lambda: not engine.activity.context_share)
        assert engine.activity.completion_tokens == 6
        assert [window.lease and window.lease.ends for window in workers.windows()] == [None, [50]]
        assert ids(await collect(engine.generate([1], max_tokens=20))) == COUNT[:20]


async def test_a_fault_in_a_lease_names_its_step_and_loses_no_token(tiny_gguf, workers, incidents):
    faulty = Script(tokens=COUNT, runs_ahead=True, fault="DeviceLostError", at=5)
    workers.rewrite(faulty, Script(tokens=COUNT, runs_ahead=True))
    async with Engine.open(tiny_gguf, spec=0) as engine:
        assert ids(await collect(engine.generate([1], max_tokens=20))) == COUNT[:20]
    (report,) = incidents()
    assert report["message"].startswith("window 6, decode at position 5: ")
