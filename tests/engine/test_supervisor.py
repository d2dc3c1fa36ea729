"""Faults, with a scripted worker."""

import asyncio
import logging
import os
import random
import signal
import sys
import time
from collections import Counter

import anyio
import pytest

import strata
from strata import Engine
from tests.support.engines import children, collect, eventually, ids, open_descriptors
from tests.support.scripted_worker import Script


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        ("exit", strata.WorkerDiedError, "exited with status 3; its last output: scripted last words"),
        ("stall", strata.WindowTimeoutError, "no progress for 1 s in the decode window at position 3"),
        ("chatter", strata.WindowTimeoutError, "no progress"),
        ("DeviceLostError", strata.DeviceLostError, "scripted failure"),
        ("WindowTimeoutError", strata.WindowTimeoutError, "scripted failure"),
        ("NoSuchError", strata.DeviceError, "scripted failure"),
        ("garbage", strata.DeviceError, "broke the protocol"),
    ],
)
async def test_a_fault_fails_the_running_request_and_the_others_keep_their_place(
    tiny_gguf, workers, fault, error, words
):
    workers.rewrite(Script(tokens=[5, 6], fault=fault, at=2), Script(tokens=[8]))
    async with Engine.open(tiny_gguf, window_timeout=1) as engine:
        streams = [engine.generate([first, 1], max_tokens=3, ignore_eos=True) for first in (10, 11, 12)]
        for stream in streams:
            await anext(stream)
        assert [(await anext(streams[0])).id for _ in range(2)] == [5, 6]
        with pytest.raises(strata.StrataError, match=words) as raised:
            await anext(streams[0])
        assert type(raised.value) is error
        assert engine.status == strata.Status(state="restarting", reason=str(raised.value))

        assert [ids(await collect(stream)) for stream in streams[1:]] == [[8, 8, 8]] * 2
        assert engine.status == strata.Status(state="ready")
        assert [window.spans[0].tokens[0] for window in workers.windows() if window.prompt] == [10, 11, 12]
        first, second = workers.pids()
        assert children() & {first, second} == {second}


async def test_every_client_gets_an_answer_amid_faults_and_cancels(tiny_gguf, workers):
    rng = random.Random(0)
    faults = [
        Script(tokens=[1, 2, 3], fault=fault, at=rng.randrange(40)) for fault in ["exit", "garbage"] * 3
    ]
    workers.rewrite(*faults, Script(tokens=[1, 2, 3]))
    outcomes = Counter()

    async def client(engine, prompt_length, patience):
        events = []
        try:
            async for event in engine.generate([1] * prompt_length, max_tokens=6):
                events.append(event)
                if len(events) > patience:
                    break
        except strata.DeviceError:
            outcomes["failed"] += 1
        else:
            assert len(events) == min(patience + 1, 8)
            outcomes["done" if isinstance(events[-1], strata.Done) else "left"] += 1
        assert ids(events) == [1, 2, 3, 1, 2, 3][: len(ids(events))]

    async with Engine.open(tiny_gguf, max_context=128) as engine, anyio.create_task_group() as tasks:
        for _ in range(100):
            tasks.start_soon(client, engine, rng.randint(1, 100), rng.randrange(14))
    assert len(workers.pids()) == len(faults) + 1
    assert outcomes["failed"] <= len(faults)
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


async def test_a_caller_that_blocks_its_loop_does_not_time_the_worker_out(tiny_gguf, workers):
    workers.rewrite(Script(delay=0.1))
    async with Engine.open(tiny_gguf, window_timeout=0.3) as engine:
        stream = engine.generate([1], max_tokens=2, ignore_eos=True)
        await anext(stream)
        await anext(stream)
        time.sleep(1)  # noqa: ASYNC251
        assert ids(await collect(stream)) == [7]


async def test_a_frozen_worker_cannot_block_a_large_window(tiny_gguf, workers):
    async with Engine.open(tiny_gguf, window_timeout=0.5, max_context=40_000, prefill=40_000) as engine:
        os.kill(workers.pids()[0], signal.SIGSTOP)
        with pytest.raises(strata.WindowTimeoutError, match="prompt chunk at position 0"):
            await collect(engine.generate([1] * 39_000, prompt_logprobs=True))


async def test_idle_deaths_are_repaired_unasked_and_leak_nothing(tiny_gguf, workers):
    async with Engine.open(tiny_gguf) as engine:
        descriptors = open_descriptors()
        for count in range(2, 6):  # more than the cap, which work in between resets
            os.kill(workers.pids()[-1], signal.SIGKILL)
            await eventually(lambda: len(workers.pids()) == count and engine.status.state == "ready")  # noqa: B023
            assert ids(await collect(engine.generate([1], max_tokens=1))) == [7]
        assert open_descriptors() == descriptors


async def test_a_device_that_stays_dead_fails_requests_until_it_is_back(tiny_gguf, workers):
    workers.rewrite(Script(fault="exit"), Script(fault="DeviceError", at="load"))
    async with Engine.open(tiny_gguf) as engine:
        running, waiting = engine.generate([1]), engine.generate([2])
        await anext(running)
        await anext(waiting)
        with pytest.raises(strata.WorkerDiedError):
            await collect(running)
        with pytest.raises(strata.DeviceError, match="after 2 restarts: scripted failure") as raised:
            await collect(waiting)
        assert engine.status == strata.Status(state="failed", reason=str(raised.value))
        assert len(workers.pids()) == 3
        assert not children() & set(workers.pids())

        with pytest.raises(strata.DeviceError, match="scripted failure"):
            await collect(engine.generate([1]))
        workers.rewrite(Script())
        assert ids(await collect(engine.generate([1], max_tokens=1))) == [7]
        assert engine.status.state == "ready"


async def test_a_worker_that_keeps_dying_while_idle_is_given_up(tiny_gguf, workers):
    workers.rewrite(Script(fault="exit", at="idle"))
    async with Engine.open(tiny_gguf) as engine:
        await eventually(lambda: engine.status.state == "failed")
        assert len(workers.pids()) == 3


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        ("OptionError", strata.OptionError, "scripted failure"),
        ("exit", strata.WorkerDiedError, "scripted last words"),
        ("stall", strata.WindowTimeoutError, "no progress for 2 s while loading kernels"),
    ],
)
async def test_a_fault_at_the_first_start_is_raised_by_open(
    tiny_gguf, workers, monkeypatch, fault, error, words
):
    monkeypatch.setattr("strata.engine.process._STARTUP_SECONDS", 2)
    workers.rewrite(Script(fault=fault, at="load"))
    with pytest.raises(error, match=words):
        async with Engine.open(tiny_gguf, window_timeout=0.1):
            pass
    assert len(workers.pids()) == 1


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
    monkeypatch.setattr("strata.engine.scheduler.Scheduler.record", lambda *_: 1 / 0)
    async with Engine.open(tiny_gguf) as engine:
        for _ in range(2):
            with pytest.raises(strata.DeviceError, match="ZeroDivisionError"):
                await collect(engine.generate([1]))
        assert engine.status.state == "closed"


async def test_what_a_worker_says_goes_to_the_log(tiny_gguf, workers, caplog, capfd):
    caplog.set_level(logging.INFO, "strata")
    workers.rewrite(Script(fault="exit"), Script())
    async with Engine.open(tiny_gguf) as engine:
        with pytest.raises(strata.WorkerDiedError):
            await collect(engine.generate([1]))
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
    monkeypatch.setattr("strata.engine.process._PROGRAM", as_module)
    async with Engine.open(tiny_gguf):
        (pid,) = workers.pids()
        assert os.getsid(pid) == pid
