"""What goes wrong beside the scheduler costs one request at most, and never the engine."""

import errno
import os
import resource
import signal
from contextlib import contextmanager

import anyio
import pytest

import strata
from strata import Engine
from strata.chat.parsing.stream import TextStream
from tests.support.engines import collect, eventually, ids
from tests.support.scripted_worker import Script

pytestmark = pytest.mark.long


def broken(*_, **__):
    raise ZeroDivisionError


@contextmanager
def no_descriptors_left():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


async def test_a_long_prompt_outlasts_a_lack_of_descriptors(tiny_gguf, workers):
    workers.rewrite(Script(fault="hold"))
    async with Engine.open(tiny_gguf) as engine:
        await anext(stream := engine.generate([1], max_tokens=2))
        await eventually(workers.windows)
        with no_descriptors_left():  # the engine looks at the machine's memory four times a second
            await eventually(
                lambda: engine.status.seconds_without_progress > 1 or engine.status.state != "ready"
            )
        workers.release()
        assert ids(await collect(stream)) == [7, 7]
        assert engine.status == strata.Status(state="ready")


async def test_a_fault_without_descriptors_is_recovered_from_once_there_are_some(tiny_gguf, workers):
    async with Engine.open(tiny_gguf) as engine:
        (pid,) = workers.pids()
        with no_descriptors_left():
            os.kill(pid, signal.SIGKILL)
            await eventually(lambda: engine.status.state in ("failed", "closed"))
        assert engine.status.state == "failed"
        assert os.strerror(errno.EMFILE) in engine.status.reason
        workers.allow_probe()
        await eventually(lambda: engine.status.state == "ready")
        assert ids(await collect(engine.generate([1], max_tokens=1))) == [7]


async def test_a_reply_whose_parser_fails_fails_alone(tiny_gguf, workers, monkeypatch):
    def stream_of(spell, stop=(), **options):
        return TextStream(broken if stop else spell, stop, **options)

    monkeypatch.setattr("strata.engine.requests.text.TextStream", stream_of)
    async with Engine.open(tiny_gguf) as engine:
        before, spoiled, after = (engine.generate([1], max_tokens=9, stop=stop) for stop in (None, "x", None))
        for stream in before, spoiled, after:
            await anext(stream)
        with pytest.raises(strata.StrataError, match=r"internal error \(ZeroDivisionError"):
            await collect(spoiled)
        assert [ids(await collect(stream)) for stream in (before, after)] == [[7] * 9] * 2
        assert (engine.status.state, engine.status.restarts) == ("ready", 0)


@pytest.mark.parametrize(
    "chore",
    [
        "workers.tally.Tally.window",
        "workers.tally.Tally.fault",
        "profiles.learning.Learner.observe",
        "workers.launcher.describe_incident",
        "workers.launcher.save_incident",
    ],
)
async def test_failed_bookkeeping_is_logged_once_and_costs_no_request(
    tiny_gguf, workers, monkeypatch, caplog, chore
):
    monkeypatch.setattr(f"strata.engine.{chore}", broken)
    workers.rewrite(Script(fault="DeviceLostError", at=1), Script(fault="stall", at=2), Script())
    async with Engine.open(tiny_gguf, spec=0, window_timeout=0.5) as engine:
        assert ids(await collect(engine.generate([1], max_tokens=6))) == [7] * 6
        assert engine.status.state == "ready"
    assert caplog.text.count("which affects no request") == 1


async def test_a_window_too_large_to_send_fails_its_request_alone(tiny_gguf, workers, monkeypatch):
    async with Engine.open(tiny_gguf, max_context=8192, prefill=4096) as engine:
        monkeypatch.setattr("strata.worker.channel.MAX_MESSAGE_BYTES", 4000)
        with pytest.raises(strata.DeviceError, match="cannot be sent to the worker"):
            await collect(engine.generate([1] * 5000))
        assert ids(await collect(engine.generate([1], max_tokens=1))) == [7]


async def test_a_draft_layer_that_brings_the_device_down_is_set_aside(tiny_gguf, workers, caplog):
    count = list(range(20, 80))
    workers.rewrite(Script(tokens=count, draft_layer=True, fault="exit", at="guess"))
    async with Engine.open(tiny_gguf) as engine:
        assert ids(await collect(engine.generate([1], max_tokens=60))) == count
        assert engine.status.restarts == 2
    assert "the draft layer is set aside" in caplog.text


async def test_a_program_can_wait_for_the_engine_to_die(tiny_gguf, workers, monkeypatch):
    async with Engine.open(tiny_gguf) as engine:
        with anyio.move_on_after(0.05) as waiting:
            await engine.wait_closed()
        assert waiting.cancelled_caught
        monkeypatch.setattr("strata.engine.scheduling.scheduler.Scheduler.record", broken)
        await anext(stream := engine.generate([1]))
        with anyio.fail_after(60):
            await engine.wait_closed()
        assert "ZeroDivisionError" in engine.status.reason
        with pytest.raises(strata.DeviceError, match="ZeroDivisionError"):
            await anext(stream)
