"""Decides how many of a layer's misses cross the link, and how many the CPU computes meanwhile. No I/O.

The layer ends when the slower of the two does. Each path's time is taken to be a straight line in the number
of its experts. The lines start from rates that were measured at load, and follow what the layers then take.
"""

from collections.abc import Sequence

import msgspec

_MEMORY = 512  # samples that a line follows: about ten steps of a deep model
_PRIOR_COUNTS = (1, 8)  # the starting line counts as a sample at each of these, which never fades
_MOST_SURPRISE = 3.0  # a sample counts as at most this many times what was expected: a thread may have slept
_LEAST_SLOPE = 0.1  # of the starting line's


class MissRates(msgspec.Struct, frozen=True):
    """How fast the two paths take experts from the mirror while both are busy. The defaults are a guess."""

    link: float = 13e9  # bytes a second
    cpu: float = 13e9
    round_trip: float = 50e-6  # seconds from submitting an empty list to the card to seeing its fence


def seconds_saved(rates: MissRates, missed_bytes: float) -> float:
    """Estimates what the CPU's help saves a layer, compared with a step that never stops for the host.

    The CPU loses about one and a half round trips, in which the link goes on: it hears of the router late,
    and must end early enough for the next list to be submitted. It is below 0 if stopping costs more.
    """
    lost = 1.5 * rates.round_trip
    shared = max(lost, (missed_bytes + rates.cpu * lost) / (rates.link + rates.cpu))
    return missed_bytes / rates.link - shared


class TimeLine:
    """Fits `seconds = fixed + each * count` to recent samples by least squares.

    Where there are none, it returns to the line that it started with, so an unused path is tried again.
    """

    def __init__(self, fixed: float, each: float) -> None:
        self.fixed, self.each = fixed, each
        self._least_each = _LEAST_SLOPE * each
        self._prior = [(count, fixed + each * count) for count in _PRIOR_COUNTS]
        self._samples: list[tuple[float, float]] = []  # since the last fit
        self._sums = [0.0] * 5  # of the earlier ones: 1, count, count squared, seconds, count * seconds

    def seconds(self, count: float) -> float:
        return self.fixed + self.each * count

    def note(self, count: float, seconds: float) -> None:
        self._samples.append((count, min(seconds, _MOST_SURPRISE * self.seconds(count))))

    def fit(self, layers: int) -> None:
        """Takes in the samples that were noted while so many layers ran."""
        fading = 0.5 ** (layers / _MEMORY)
        self._sums = _with_samples([fading * each for each in self._sums], self._samples)
        self._samples.clear()
        weight, counts, squares, seconds, products = _with_samples(self._sums, self._prior)
        slope = (weight * products - counts * seconds) / (weight * squares - counts * counts)
        self.each = max(slope, self._least_each)
        self.fixed = max((seconds - self.each * counts) / weight, 0.0)


def _with_samples(sums: list[float], samples: Sequence[tuple[float, float]]) -> list[float]:
    weight, counts, squares, times, products = sums
    for count, seconds in samples:
        weight += 1
        counts += count
        squares += count * count
        times += seconds
        products += count * seconds
    return [weight, counts, squares, times, products]


class MissSplitter:
    """The split for experts of one size, in windows of one shape.

    `card` is the time from the router's signal to the end of the card's part, by the experts that it fetches.
    `cpu` is the same for the CPU's part, which must end a round trip earlier.
    """

    def __init__(self, slot_bytes: int, rates: MissRates, cpu_share: float | None = None) -> None:
        """With `cpu_share`, the CPU takes that part of the misses, whatever the times."""
        self.card = TimeLine(rates.round_trip, slot_bytes / rates.link)
        self.cpu = TimeLine(rates.round_trip, slot_bytes / rates.cpu)
        self.layers = 0  # that have run since the last `link_counts`; the caller counts them
        self._round_trip = rates.round_trip
        self._cpu_share = cpu_share

    def link_counts(self, most: int) -> list[int]:
        """Returns, for each number of misses up to `most`, how many of them should cross the link."""
        self.card.fit(self.layers)
        self.cpu.fit(self.layers)
        self.layers = 0
        if self._cpu_share is not None:
            return [misses - round(self._cpu_share * misses) for misses in range(most + 1)]
        return [self._best(misses) for misses in range(most + 1)]

    def seconds(self, on_link: int, on_cpu: int) -> float:
        """Returns how long a layer is expected to take with such a split."""
        cpu = self.cpu.seconds(on_cpu) + self._round_trip if on_cpu else 0.0
        return max(self.card.seconds(on_link), cpu)

    def _best(self, misses: int) -> int:
        # The two paths would end together at this count.
        lead = self.cpu.seconds(misses) + self._round_trip - self.card.fixed
        even = min(max(int(lead / (self.card.each + self.cpu.each)), 0), misses)
        counts = (misses, min(even + 1, misses), even)
        return min(counts, key=lambda on_link: self.seconds(on_link, misses - on_link))
