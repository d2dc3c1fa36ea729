"""Moves the rows of encoded images to and from the memory that a model's stages share."""

import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import numpy.typing as npt

from strata._errors import DeviceError
from strata.worker.messages import ImageRow

_Call = Callable[[int, list[memoryview], int], int]  # preadv or pwritev


class ImageRowFile:
    """Rows of float32 in a memfd, at places that the engine chooses. No card can reach it."""

    def __init__(self, descriptor: int, width: int) -> None:
        self._descriptor = descriptor
        self._row_bytes = 4 * width

    def write(self, rows: npt.NDArray[np.float32], places: Sequence[int]) -> None:
        self._copy(os.pwritev, rows.data.cast("B"), range(len(rows)), places)

    def read(self, window: memoryview, rows: Sequence[ImageRow]) -> None:
        """Puts each row where it lies in a window's buffer of [rows][width]."""
        self._copy(os.preadv, window, [row.row for row in rows], [row.place for row in rows])

    def _copy(self, call: _Call, buffer: memoryview, rows: Sequence[int], places: Sequence[int]) -> None:
        size = self._row_bytes
        for first, count in _runs(rows, places):
            piece = buffer[rows[first] * size : (rows[first] + count) * size]
            try:
                is_whole = call(self._descriptor, [piece], places[first] * size) == len(piece)
            except OSError:
                is_whole = False
            if not is_whole:
                raise DeviceError("the system has no memory for an image's rows; free some RAM")


def _runs(rows: Sequence[int], places: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yields the first index and the length of each stretch that is consecutive in both."""
    breaks = np.flatnonzero((np.diff(rows) != 1) | (np.diff(places) != 1)) + 1
    starts = [0, *breaks.tolist()]
    return zip(starts, np.diff([*starts, len(rows)]).tolist(), strict=True)
