"""Waiting is polling: it has a deadline, asks the device's status, and leaves the event loop free."""

import asyncio
import math
import threading
import time

import pytest

from strata._errors import DeviceError, DeviceLostError, WindowTimeoutError
from strata.ze import bindings as ze
from strata.ze.polling import Forecast, next_delay, nudge, poll
from tests.support.engines import open_descriptors
from tests.ze.exercise import DEADLINE
from tests.ze.spy import Spy


def submit(device, *events):
    commands = device.compute.new_list("window")
    for event in events:
        commands.barrier(event)
    commands.close()
    return device.compute.submit([commands])


def hang(spy):
    """As Intel's driver does on a dead or stalled card."""
    spy.answer("zeFenceQueryStatus", ze.ZE_RESULT_NOT_READY)


def hold_until(spy, name, ready):
    spy.instead[name] = lambda real, handle: real(handle) if ready(handle) else ze.ZE_RESULT_NOT_READY


async def test_a_stall_on_a_healthy_device_ends_at_the_deadline(spy):
    submission = submit(spy.open())
    hang(spy)
    started = time.monotonic()
    with pytest.raises(
        WindowTimeoutError, match=r"'window' on the compute queue made no progress for 0\.3 s"
    ):
        await submission.wait(0.3)
    assert 0.3 <= time.monotonic() - started < 3
    assert "zeDeviceGetStatus" in spy.calls


async def test_a_loss_that_only_the_status_reports_is_noticed_long_before_the_deadline(spy):
    submission = submit(spy.open())
    hang(spy)
    answers = iter([ze.ZE_RESULT_SUCCESS, ze.ZE_RESULT_ERROR_DEVICE_LOST])
    spy.instead["zeDeviceGetStatus"] = lambda *_: next(answers)
    started = time.monotonic()
    with pytest.raises(DeviceLostError, match="'window' on the compute queue was lost: zeDeviceGetStatus"):
        await submission.wait(DEADLINE)
    assert time.monotonic() - started < 3


async def test_a_loss_is_preferred_to_a_timeout_however_short_the_deadline(spy):
    submission = submit(spy.open())
    hang(spy)
    spy.answer("zeDeviceGetStatus", ze.ZE_RESULT_ERROR_DEVICE_LOST)
    with pytest.raises(DeviceLostError):
        await submission.wait(0.001)


async def test_any_other_failure_of_the_status_ends_the_wait(spy):
    submission = submit(spy.open())
    hang(spy)
    spy.answer("zeDeviceGetStatus", ze.ZE_RESULT_ERROR_UNKNOWN)
    with pytest.raises(DeviceError, match="zeDeviceGetStatus failed with ZE_RESULT_ERROR_UNKNOWN"):
        await submission.wait(DEADLINE)


async def test_a_loss_is_latched_and_the_driver_is_left_alone(spy):
    device = spy.open()
    spare = device.copy.new_list("spare")
    spare.close()
    submission = submit(device)
    hang(spy)
    spy.answer("zeDeviceGetStatus", ze.ZE_RESULT_ERROR_DEVICE_LOST)
    with pytest.raises(DeviceLostError):
        await submission.wait(DEADLINE)

    spy.instead.clear()  # it looks healthy again
    spy.calls.clear()
    with pytest.raises(DeviceLostError):
        await submission.wait(DEADLINE)
    with pytest.raises(DeviceLostError):
        device.copy.submit([spare])
    device.close()
    assert spy.calls == []


@pytest.mark.parametrize("listening", [True, False])
async def test_progress_restarts_the_deadline(spy, listening):
    device = spy.open()
    events = device.new_events(4)
    started = time.monotonic()
    due = {event.handle: started + 0.2 * number for number, event in enumerate(events, 1)}
    hold_until(spy, "zeEventQueryStatus", lambda event: time.monotonic() > due[event])
    hold_until(spy, "zeFenceQueryStatus", lambda _: time.monotonic() > started + 1)
    seen = []
    await submit(device, *events).wait(0.6, progress=events, on_progress=seen.append if listening else None)
    assert time.monotonic() - started > 1
    assert seen == ([0, 1, 2, 3] if listening else [])


@pytest.mark.parametrize(("passed", "where"), [(0, "before the first of its 3 events"), (2, "after event 1")])
async def test_a_timeout_says_how_far_the_list_got(spy, passed, where):
    device = spy.open()
    events = device.new_events(3)
    reached = [event.handle for event in events[:passed]]
    hang(spy)
    hold_until(spy, "zeEventQueryStatus", lambda event: event in reached)
    with pytest.raises(WindowTimeoutError, match=where):
        await submit(device, *events).wait(0.5, progress=events)


@pytest.mark.parametrize("timeout", [0, -1, math.inf, math.nan])
async def test_a_wait_without_a_real_deadline_is_refused(spy, timeout):
    with pytest.raises(ValueError, match="positive, finite timeout"):
        await submit(spy.open()).wait(timeout)


async def test_other_tasks_run_during_a_wait_and_a_cancelled_wait_can_be_resumed(spy):
    device = spy.open()
    submission = submit(device)
    hang(spy)
    descriptors = open_descriptors()
    waiter = asyncio.create_task(submission.wait(DEADLINE))
    await asyncio.sleep(0.05)
    assert waiter.cancel()
    with pytest.raises(asyncio.CancelledError):
        await waiter
    assert open_descriptors() == descriptors
    assert not device.compute.idle()
    spy.instead.clear()
    await submission.wait(DEADLINE)
    assert device.compute.idle()


async def test_a_cpu_device_is_never_polled_in_a_spin():
    spy = Spy(gpu=False)
    submission = submit(spy.open())
    hang(spy)
    with pytest.raises(WindowTimeoutError):
        await submission.wait(0.5, expected=0.01)
    assert spy.calls.count("zeFenceQueryStatus") < 200


async def test_a_nudge_ends_a_nap_even_if_it_comes_during_a_look():
    looks = []

    def look():
        looks.append(None)
        if len(looks) == 1:
            threading.Timer(0.05, nudge).start()
        elif len(looks) == 2:
            nudge()
        return 3600 if len(looks) < 3 else None

    await asyncio.wait_for(poll(look), DEADLINE)
    assert len(looks) == 3


async def test_polls_that_end_at_once_do_not_starve_a_thread_or_its_future():
    work = asyncio.get_running_loop().run_in_executor(None, time.sleep, 0.01)
    deadline = time.monotonic() + DEADLINE
    while not work.done() and time.monotonic() < deadline:
        await poll(lambda: None)
    assert work.done()


def test_a_gpu_is_spun_on_only_near_the_expected_finish():
    assert next_delay(0.0199, 0.02) == 0
    assert (
        next_delay(0, 0.003) == 0 < next_delay(0.005, 0.003)
    )  # short work is spun through, until it is late
    assert next_delay(0.05, 0.02) > 0
    assert 0.01 < next_delay(0, 0.02) < 0.02
    assert all(0 < next_delay(3600, expected) < 0.1 for expected in (None, 0.02, 1e6))


@pytest.mark.parametrize("slow", [{0}, {1}, {40}, {40, 41, 42}, set(range(0, 100, 5))])
def test_slow_runs_do_not_make_later_ones_oversleep(slow):
    forecast, overslept = Forecast(), []
    for run in range(100):
        elapsed, needed = 0.0, 0.02 if run in slow else 0.003
        while elapsed < needed:
            elapsed += next_delay(elapsed, forecast.seconds()) or 1e-5
        forecast.note(elapsed)
        overslept += [] if run in slow or run < 2 else [elapsed - needed]
    assert max(overslept) <= 2e-5


def test_a_forecast_follows_work_that_grows():
    forecast = Forecast()
    for seconds in [0.003] * 20 + [0.01] * 20:
        forecast.note(seconds)
    assert forecast.seconds() == 0.01


async def test_fences_are_reused_and_submissions_are_bounded(spy):
    device = spy.open()
    for _ in range(5):
        await submit(device).wait(DEADLINE)
    assert spy.calls.count("zeFenceCreate") == 1
    hang(spy)
    with pytest.raises(DeviceError, match="submissions running: wait for one"):
        for _ in range(1000):
            submit(device)


def test_closing_a_busy_device_frees_nothing(spy):
    device = spy.open()
    device.alloc(64, "x")
    submit(device)
    hang(spy)
    spy.calls.clear()
    device.close()
    assert set(spy.calls) == {"zeFenceQueryStatus"}
