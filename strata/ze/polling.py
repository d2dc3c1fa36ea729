"""When to look at a fence again, and how to get there without blocking the event loop."""

import asyncio
import ctypes
import os
import time
from collections.abc import Callable

# Seconds.
_SHORTEST_NAP = 150e-6
_LONGEST_NAP = 25e-3
_SPIN_WINDOW = 1e-3  # either side of the expected finish

_EARLY = 0.92  # the part of the expected duration that is slept through

_libc = ctypes.PyDLL(None, use_errno=True)  # these calls never block, so they keep the GIL


def next_delay(elapsed: float, expected: float | None, may_spin: bool) -> float:
    """Seconds until the next poll of work submitted `elapsed` seconds ago. Zero means spin."""
    if expected is None:
        delay = elapsed / 8
    elif may_spin and abs(elapsed - expected) < _SPIN_WINDOW:
        return 0.0
    else:
        until_near = _EARLY * expected - elapsed
        if may_spin:
            until_near = min(until_near, expected - _SPIN_WINDOW - elapsed)
        # Near the finish a nap wastes at most 1/500 of the work; past it, naps grow geometrically.
        delay = max(until_near, expected / 500, (elapsed - expected) / 16)
    return min(max(delay, _SHORTEST_NAP), _LONGEST_NAP)


async def poll(step: Callable[[], float | None]) -> None:
    """Call `step` until it returns None, pausing for the seconds that it returns.

    asyncio rounds its timers up to a millisecond, so naps use a timerfd. `step` runs straight from
    the loop's callback: waking the task each time would double the cost of a poll.
    """
    first = step()
    if first is None:
        return
    loop = asyncio.get_running_loop()
    finished: asyncio.Future[None] = loop.create_future()
    timer = _libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)
    if timer < 0:
        raise OSError(ctypes.get_errno(), "cannot create a timer")
    setting = (ctypes.c_long * 4)()  # struct itimerspec: the interval, then the first expiry

    def arm(delay: float) -> None:
        # Setting the timer also clears its expiry, so it is never read.
        setting[2], setting[3] = divmod(max(int(delay * 1e9), 1), 10**9)
        _libc.timerfd_settime(timer, 0, setting, None)

    def tick() -> None:
        if finished.done():
            return
        try:
            delay = step()
        except Exception as error:
            finished.set_exception(error)
            return
        if delay is None:
            finished.set_result(None)
        elif delay:  # left expired, the timer fires on each turn of the loop, like sleep(0)
            arm(delay)

    try:
        arm(first)
        loop.add_reader(timer, tick)
        await finished
    finally:
        loop.remove_reader(timer)
        os.close(timer)
