"""A device or a driver that fails while it serves."""

import json
import logging
import math
import re

import pytest

import strata
from tests.support.answers import answer
from tests.support.engines import eventually
from tests.support.faulty_engines import PREFILL, PROMPT, SAMPLING, SMALL_CACHE, sample, sample_until_error

pytestmark = pytest.mark.long

UNPLUG_SECONDS = 0.5  # from the start of its window to the loss


def errors(incidents):
    return [report["error"] for report in incidents()]


async def test_a_loss_that_only_the_status_reports_is_noticed_within_a_second(moe, incidents):
    await moe.survive("lost@2,lost@9", restarts=2)
    assert errors(incidents) == ["DeviceLostError"] * 2
    assert [report["window"] for report in incidents()] == [
        {"number": 2, "kind": "prompt", "position": 16, "rows": 16},
        {"number": 9, "kind": "decode", "position": 45, "rows": 1},
    ]
    for report in incidents():
        assert report["seconds_without_progress"] < 1
        assert (report["state"], report["queue"]) == ("working", "compute")
        assert report["driver_version"]
        assert report["memory"]["worker_rss_bytes"] > 0
        assert not re.search(r"\D+".join(map(str, PROMPT[16:19])), json.dumps(report))


async def test_the_loss_of_an_idle_card_is_noticed_too(moe, incidents):
    expected = await moe.expected("sim:b70")
    async with moe.open("unplug@4", "sim:b70") as engine:
        _, done = await answer(engine, PROMPT, 2, **SAMPLING)
        await eventually(lambda: engine.status.restarts)
        assert await sample(engine) == expected
    (report,) = incidents()
    assert (report["error"], report["state"]) == ("DeviceLostError", "idle")
    assert done.decode_seconds + report["seconds_without_progress"] - UNPLUG_SECONDS < 1


async def test_recovery_is_exact_while_the_cpu_computes_a_share_of_the_misses(moe):
    info = await moe.survive("lost@9", "sim:b70", restarts=1, expert_cache=4, cpu_share=0.5)
    assert info.memory.resident_experts


async def test_a_queue_that_never_drains_meets_its_deadline(moe, incidents):
    await moe.survive("stall@2", window_timeout=2, restarts=1)
    (report,) = incidents()
    assert report["error"] == "WindowTimeoutError"
    assert re.match(r"window 2, a prompt chunk at position 16: .*no progress for 2 s", report["message"])


async def test_memory_that_runs_away_inside_or_outside_rss_is_stopped(moe, incidents, monkeypatch):
    """The limits are moved, so that the faults need not fill the machine."""
    monkeypatch.setattr("strata.engine.workers.process.SLACK_BYTES", 0)
    expected = await moe.expected()
    async with moe.open("leak@5,drain@20", window_timeout=60) as engine:
        assert await sample(engine) == expected
        monkeypatch.setattr("strata.engine.workers.process.FLOOR_BYTES", math.inf)
        assert await sample(engine) == expected
    leak, drain = incidents()
    assert "the worker has grown to" in leak["message"]
    assert "available memory fell from" in drain["message"]
    assert drain["memory"]["worker_rss_bytes"] < leak["memory"]["worker_rss_bytes"]


async def test_a_call_that_never_returns_is_timed_from_outside(moe, incidents, monkeypatch):
    monkeypatch.setattr("strata.engine.workers.client.GRACE_SECONDS", 0.5)
    await moe.survive("hang@6", window_timeout=1.5, restarts=1)
    (report,) = incidents()
    assert (report["error"], report["queue"]) == ("WindowTimeoutError", "compute")
    # A worker submits a step before it answers the last, so that is the one which the engine still awaits.
    assert report["message"].startswith("window 5, decode at position 41: no progress for 1.5 s")


async def test_a_driver_that_aborts_while_loading_or_serving(moe, incidents):
    await moe.survive("crash@0,crash@6", restarts=2)
    assert errors(incidents) == ["WorkerDiedError"] * 2
    assert [report["state"] for report in incidents()] == ["loading", "working"]
    assert all("signal 6" in report["message"] for report in incidents())


async def test_any_error_of_a_submission_ends_the_worker(moe, incidents):
    await moe.survive("unknown@3,no-memory@8", restarts=2)
    unknown, shortage = incidents()
    assert "ZE_RESULT_ERROR_UNKNOWN" in unknown["message"]
    assert "ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY" in shortage["message"]


async def test_nothing_is_loaded_beside_a_killed_worker_that_lingers(moe, monkeypatch, caplog):
    """It lingers for 3 s, which outlasts the first wait for it."""
    monkeypatch.setattr("strata.engine.workers.launcher.LINGER_SECONDS", 1.5)
    caplog.set_level(logging.DEBUG, "strata.engine")
    await moe.survive("linger@5", restarts=1)
    noticed, started = (
        max(record.created for record in caplog.records if record.getMessage().startswith(words))
        for words in ("DeviceLostError", "started worker")
    )
    assert started - noticed >= 3
    assert "was killed but has not ended, and may still hold the card" in caplog.text


async def test_a_request_that_always_kills_the_device_fails_alone(moe):
    """Every worker dies in its fourth window, which a request for one token does not reach."""
    expected = await moe.expected()
    async with moe.open("lost@4*") as engine:
        tokens, error = await sample_until_error(engine)
        assert (tokens, type(error)) == (expected[:1], strata.DeviceLostError)
        assert "the request failed 3 times, so it is given up" in str(error)
        assert await sample(engine, count=1) == expected[:1]
        assert engine.status.restarts == 3


async def test_a_device_that_stays_dead_is_reported_until_it_comes_back(moe, monkeypatch):
    monkeypatch.setattr("strata.engine.scheduling.retries.RESTART_DELAYS", (0.0,))
    monkeypatch.setattr("strata.engine.scheduling.retries.PROBE_DELAYS", (0.5,))
    expected = await moe.expected()
    async with moe.open("lost@6,lost@0") as engine:
        tokens, error = await sample_until_error(engine)
        assert tokens == expected[:3]
        assert re.match("the device keeps failing: .*DEVICE_LOST", str(error))
        assert (engine.status.state, engine.status.reason) == ("failed", str(error))
        with pytest.raises(strata.DeviceError, match="the device keeps failing"):
            await sample(engine, PROMPT[:PREFILL])
        await eventually(lambda: engine.status.state == "ready")
        assert await sample(engine) == expected


async def test_a_stalled_copy_engine_is_named_and_never_used_again(moe, incidents, caplog):
    await moe.survive("copy-stall@2*", "sim:b70", window_timeout=3, restarts=1, **SMALL_CACHE)
    (report,) = incidents()
    assert (report["error"], report["queue"]) == ("WindowTimeoutError", "copy")
    assert "on the copy queue" in report["message"]
    assert "copies go on the compute queue from now on" in caplog.text


async def test_both_stages_go_back_when_either_card_dies(moe, incidents):
    """The first loss finds a chunk in each stage, and the second a token that one stage has taken in."""
    await moe.survive("lost@2:1,lost@7:2", "sim:b70,sim:b70", restarts=2)
    first, second = incidents()
    assert first["message"].startswith("layers 0 to 0: window 2, a prompt chunk at position 16")
    assert second["message"].startswith("layers 1 to 1: window 7, decode at position 43")
