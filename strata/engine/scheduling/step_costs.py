"""Learns what a decode step's rows, guesses and missed experts cost, from the times of steps. No I/O."""

import math
from typing import NamedTuple

_LEAST_COST = 0.02
_MOST_COST = 0.8  # at a higher estimate nothing would be tried again
_MOST_MISSED = 0.95  # of a step's time
_MEMORY = 16  # the times are moving averages over about so many steps


class _Step(NamedTuple):
    rows: int
    rounds: int  # of the draft layer's guesses
    seconds: float  # apart from misses
    miss_seconds: float


class StepCosts:
    """A step's time as that of its kernels and that of its misses, each of which grows with its rows.

    Where misses take most of the time, a row is dear, since it chooses experts of its own, and a guess is
    cheap. Both costs are shares of the time of a step with one row.
    """

    def __init__(self) -> None:
        self._row = 0.3  # what a further row adds to the kernels' time
        self._guess = 0.07  # and a round of guesses
        self._row_misses = 0.55  # and a row to the misses: four tokens choose about 2.6 times one's experts
        self._seconds = self._miss_seconds = 0.0  # of a step with one row
        self._last: _Step | None = None

    @property
    def row_cost(self) -> float:
        return self._row + self._missed_share * (self._row_misses - self._row)

    @property
    def guess_cost(self) -> float:
        return self._guess * (1 - self._missed_share)

    @property
    def _missed_share(self) -> float:
        return self._miss_seconds / (self._seconds + self._miss_seconds) if self._miss_seconds else 0.0

    def note(self, rows: int, rounds: int, seconds: float, miss_seconds: float) -> None:
        """Learns from a step. It is compared with the one before alone, since both slow with the context."""
        if seconds <= 0:
            return
        miss_seconds = min(miss_seconds, _MOST_MISSED * seconds)
        last, step = self._last, _Step(rows, rounds, seconds - miss_seconds, miss_seconds)
        self._last = step
        self._seconds += (step.seconds / self._kernels(step) - self._seconds) / _MEMORY
        self._miss_seconds += (miss_seconds / self._misses(step) - self._miss_seconds) / _MEMORY
        if last is None:
            return
        now, then = self._kernels(step), self._kernels(last)
        error = math.log(step.seconds / last.seconds * then / now)
        self._row = _corrected(self._row, error, (rows - 1) / now - (last.rows - 1) / then)
        self._guess = _corrected(self._guess, error, (rounds / now - last.rounds / then) / 2)
        if miss_seconds and last.miss_seconds:
            now, then = self._misses(step), self._misses(last)
            error = math.log(miss_seconds / last.miss_seconds * then / now)
            self._row_misses = _corrected(self._row_misses, error, (rows - 1) / now - (last.rows - 1) / then)

    def _kernels(self, step: _Step) -> float:
        return 1 + self._row * (step.rows - 1) + self._guess * step.rounds

    def _misses(self, step: _Step) -> float:
        return 1 + self._row_misses * (step.rows - 1)


def _corrected(cost: float, error: float, slope: float) -> float:
    """Takes one damped step of least squares, for an error in a logarithm that has this slope in the cost."""
    change = 0.2 * max(-0.5, min(error, 0.5)) * slope / (slope * slope + 1)
    return max(_LEAST_COST, min(cost + change, _MOST_COST))
