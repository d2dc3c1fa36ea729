"""Decides when to look at a fence again, and waits until then without blocking the event loop."""

import asyncio
import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable

from strata.linux.timers import arm_timer, create_counter, create_timer

# Seconds.
_SHORTEST_NAP = 150e-6
LONGEST_NAP = 25e-3
_SPIN_MARGIN = 1e-3  # either side of the expected finish
_SPIN_SLICE = 250e-6  # between turns for other tasks
_LONGEST_TURN = 5e-3  # of a run of brief waits, for which other tasks do not run
# After a nap the host's code has left the core's caches, and takes twice as long to start the next step.
_SPUN_THROUGH = 6e-3  # so work that is shorter than this is awaited without one
_LONGEST_WAKE = 25e-3  # without a nap

_EARLY = 0.92  # the part of the expected duration that is slept through
_RECENT_RUNS = 8

_lock = threading.Lock()
_nudges = 0
_timers: set[int] = set()  # of the naps in progress
_woke = 0.0  # from the latest
_turn_taken = 0.0  # when other tasks last ran between brief waits
_bell: int | None = None


class Forecast:
    """Predicts how long some work will take: as little as it lately has.

    A run that is slept through seems as long as the nap. So going by the last run alone, one slow run would
    slow dozens. The first, for which a driver loads code, is often such a one.
    """

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=_RECENT_RUNS)

    def note(self, seconds: float) -> None:
        self._recent.append(seconds)

    def seconds(self) -> float | None:
        """Returns the prediction, or None before the second run."""
        return min(self._recent) if len(self._recent) > 1 else None


def next_delay(elapsed: float, expected: float | None) -> float:
    """Returns the seconds until the next poll of work that a card was given `elapsed` seconds ago.

    Zero means spin.
    """
    if expected is None:
        delay = elapsed / 8
    elif elapsed < expected < _SPUN_THROUGH or abs(elapsed - expected) < _SPIN_MARGIN:
        return 0.0
    else:
        until_near = min(_EARLY * expected, expected - _SPIN_MARGIN) - elapsed
        # Near the finish a nap wastes at most 1/500 of the work; past it, naps grow geometrically.
        delay = max(until_near, expected / 500, (elapsed - expected) / 16)
    return min(max(delay, _SHORTEST_NAP), LONGEST_NAP)


def nudge() -> None:
    """Makes every poll look again now. For a driver in this process to call, from any thread."""
    global _nudges
    with _lock:
        _nudges += 1
        for timer in _timers:
            arm_timer(timer, 0)


def bell() -> int:
    """Returns an eventfd, a write to which is a nudge. That is for a driver's threads that run no Python."""
    global _bell
    with _lock:
        if _bell is None:
            _bell = create_counter()
        return _bell


async def poll(step: Callable[[], float | None]) -> None:
    """Call `step` until it returns None, pausing for the seconds that it returns.

    A spin touches neither a timer nor the loop, so that nothing is left to undo when it ends. Steps so
    short that they only spin would keep the loop from other tasks, and the GIL from other threads, for ever.
    """
    if time.monotonic() - _woke > _LONGEST_WAKE:
        await _nap(_SHORTEST_NAP, _nudges)
    turn_due = time.monotonic() + _SPIN_SLICE
    while True:
        nudges = _nudges
        if (delay := step()) is None:
            return
        if delay:
            await _nap(delay, nudges)
        elif time.monotonic() >= turn_due:
            await asyncio.sleep(0)
            turn_due = time.monotonic() + _SPIN_SLICE


def turn_is_due() -> bool:
    """Says whether a run of brief waits, which only spin, has kept the loop from other tasks for too long."""
    return time.monotonic() - _turn_taken > _LONGEST_TURN


async def take_turn() -> None:
    """Lets other tasks run, without a nap."""
    global _turn_taken
    await asyncio.sleep(0)
    _turn_taken = time.monotonic()


async def _nap(seconds: float, nudges: int) -> None:
    """Sleeps for `seconds`, or until there have been more than `nudges` nudges."""
    global _woke
    loop = asyncio.get_running_loop()
    over: asyncio.Future[None] = loop.create_future()
    timer = create_timer()
    ear = None

    def wake() -> None:
        if not over.done():
            over.set_result(None)

    def hear(descriptor: int) -> None:
        wake()
        with contextlib.suppress(BlockingIOError):  # another nap has heard it, and told the rest
            os.read(descriptor, 8)
            nudge()

    try:
        with _lock:
            _timers.add(timer)
            arm_timer(timer, seconds if nudges == _nudges else 0)
        loop.add_reader(timer, wake)
        if _bell is not None:
            ear = os.dup(_bell)  # a loop has one reader for each descriptor
            loop.add_reader(ear, hear, ear)
        await over
    finally:
        if ear is not None:
            loop.remove_reader(ear)
            os.close(ear)
        loop.remove_reader(timer)
        with _lock:
            _timers.discard(timer)
        os.close(timer)
        _woke = time.monotonic()
