"""Decides who computes each expert that a short prompt has chosen in a layer, and in which wave. No I/O."""

import math
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from strata.experts.miss_split import MissRates, TimeLine
from strata.experts.placement import NO_EXPERTS, Numbers

_Work = npt.NDArray[np.float64]


class Wave(NamedTuple):
    """The experts that the card computes at once. All but the hits take spare slots from `first_slot` on."""

    hits: Numbers
    read: Numbers  # from the disk
    fetched: Numbers  # from the mirror
    first_slot: int


def deal(hits: Numbers, on_disk: Numbers, mirrored: Numbers, slots: int) -> list[Wave]:
    """Deals experts into as few waves as so many spare slots allow.

    With any on disk, waves take turns with half the slots each, so that one is read while the other runs.
    """
    size = slots // 2 if len(on_disk) else slots
    count = max(1, math.ceil((len(on_disk) + len(mirrored)) / size))
    # Dealing both kinds in one round keeps every wave within its size, and the disk busy throughout.
    return [
        Wave(
            hits=NO_EXPERTS if turn else hits,
            read=on_disk[turn::count],
            fetched=mirrored[(turn - len(on_disk)) % count :: count],
            first_slot=turn % 2 * (slots - size),
        )
        for turn in range(count)
    ]


def cpu_work(rows: Numbers) -> _Work:
    """Returns what experts with so many rows cost the CPU, if one with a single row costs 1."""
    return (1 + rows) / 2


class PromptSplitter:
    """Shares a layer's mirrored experts between the link and the CPU, so that both end together.

    An expert costs the link the same whatever its rows, so the CPU takes those with the fewest.
    """

    def __init__(self, slot_bytes: int, rates: MissRates, cpu_share: float | None = None) -> None:
        """With `cpu_share`, the CPU takes that part of them, whatever the times."""
        self.card = TimeLine(rates.round_trip, slot_bytes / rates.link)  # by the experts that it fetches
        self.cpu = TimeLine(rates.round_trip, slot_bytes / rates.cpu)  # by their `cpu_work`
        self._cpu_share = cpu_share

    def for_cpu(self, rows: Numbers) -> Numbers:
        """Returns the indices of the CPU's experts, given each one's rows."""
        self.card.fit(1)
        self.cpu.fit(1)
        order = np.argsort(rows, kind="stable")
        if self._cpu_share is not None:
            return order[: round(self._cpu_share * len(rows))]
        on_cpu = np.append(0.0, self.cpu.fixed + self.cpu.each * np.cumsum(cpu_work(rows[order])))
        on_card = self.card.fixed + self.card.each * np.arange(len(rows), -1, -1)
        return order[: np.argmin(np.maximum(on_cpu, on_card))]
