"""When to look at a fence again, and how to get there without blocking the event loop."""

import asyncio
import ctypes
import os
import threading
import time
from collections.abc import Callable

# Seconds.
_SHORTEST_NAP = 150e-6
LONGEST_NAP = 25e-3
_SPIN_WINDOW = 1e-3  # either side of the expected finish

_EARLY = 0.92  # the part of the expected duration that is slept through

_libc = ctypes.PyDLL(None, use_errno=True)  # these calls never block, so they keep the GIL

_lock = threading.Lock()
_nudged: dict[int, bool] = {}  # for each poll's timer, whether a nudge came since its last look


def next_delay(elapsed: float, expected: float | None) -> float:
    """Seconds until the next poll of work that a card was given `elapsed` seconds ago. Zero means spin."""
    if expected is None:
        delay = elapsed / 8
    elif abs(elapsed - expected) < _SPIN_WINDOW:
        return 0.0
    else:
        until_near = min(_EARLY * expected, expected - _SPIN_WINDOW) - elapsed
        # Near the finish a nap wastes at most 1/500 of the work; past it, naps grow geometrically.
        delay = max(until_near, expected / 500, (elapsed - expected) / 16)
    return min(max(delay, _SHORTEST_NAP), LONGEST_NAP)


def nudge() -> None:
    """Makes every poll look again now. For a driver in this process to call, from any thread."""
    with _lock:
        for timer in _nudged:
            _nudged[timer] = True
            _arm(timer, 0)


async def poll(step: Callable[[], float | None]) -> None:
    """Call `step` until it returns None, pausing for the seconds that it returns.

    asyncio rounds its timers up to a millisecond, so naps use a timerfd. `step` runs straight from
    the loop's callback: waking the task each time would double the cost of a poll.
    """
    loop = asyncio.get_running_loop()
    finished: asyncio.Future[None] = loop.create_future()
    timer = _libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)
    if timer < 0:
        raise OSError(ctypes.get_errno(), "cannot create a timer")

    def tick() -> None:
        if finished.done():
            return
        _nudged[timer] = False
        try:
            delay = step()
        except Exception as error:
            finished.set_exception(error)
            return
        if delay is None:
            finished.set_result(None)
        elif delay:  # left expired, the timer fires on each turn of the loop, like sleep(0)
            with _lock:
                _arm(timer, 0 if _nudged[timer] else delay)

    try:
        with _lock:
            _nudged[timer] = False
            _arm(timer, 0)
        loop.add_reader(timer, tick)
        tick()
        await finished
    finally:
        loop.remove_reader(timer)
        with _lock:
            del _nudged[timer]
        os.close(timer)


def _arm(timer: int, delay: float) -> None:
    """Setting a timer also clears its expiry, so it is never read."""
    setting = (ctypes.c_long * 4)(0, 0, *divmod(max(int(delay * 1e9), 1), 10**9))  # struct itimerspec
    _libc.timerfd_settime(timer, 0, setting, None)
