"""Reads rows of a file that lie in Linux's page cache, and never waits for the drive."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt

from strata.linux import aio
from strata.linux.aio import DEPTH
from strata.linux.scattered import EVENT, REQUEST, Offsets

_FILL_BYTES = 16 << 20  # between two looks at whether to stop


def fill_page_cache(file: int, start: int, nbytes: int, stop: threading.Event) -> bool:
    """Brings a range of a file into the page cache, without a copy, and returns whether it got to the end."""
    with Path(os.devnull).open("wb") as sink:
        end = start + nbytes
        while start < end and not stop.is_set():
            if not (sent := os.sendfile(sink.fileno(), file, start, min(_FILL_BYTES, end - start))):
                break
            start += sent
    return start >= end


def cached_rows(file: int, offsets: Sequence[int], nbytes: int) -> list[bytes | None]:
    """Returns a few rows, with None for each that is not all in the page cache."""
    rows: list[bytes | None] = []
    into = [bytearray(nbytes)]
    for offset in offsets:
        try:
            rows.append(bytes(into[0]) if os.preadv(file, into, offset, os.RWF_NOWAIT) == nbytes else None)
        except OSError:
            rows.append(None)
    return rows


def read_cached(
    context: int, file: int, offsets: Offsets, rows: npt.NDArray[np.uint8]
) -> npt.NDArray[np.bool_]:
    """Reads those rows that are in the page cache, and returns which they were.

    `context` is from `aio.io_setup`. Linux does such reads within the call that submits them, and one call
    takes hundreds. `rows` is contiguous, [offsets][bytes].
    """
    count, nbytes = rows.shape
    requests, events = np.zeros(count, REQUEST), np.zeros(count, EVENT)
    requests["index"] = indices = np.arange(count)
    requests["flags"], requests["file"], requests["nbytes"] = os.RWF_NOWAIT, file, nbytes
    requests["offset"], requests["address"] = offsets, rows.ctypes.data + nbytes * indices
    pointers = requests.ctypes.data + REQUEST.itemsize * indices
    pointers_at, events_at, sent, ended = pointers.ctypes.data, events.ctypes.data, 0, 0
    while ended < count:
        if sent == ended:
            sent += aio.call(aio.SUBMIT, context, min(DEPTH, count - sent), pointers_at + 8 * sent)
        if left := sent - ended:
            ended += aio.call(aio.GET_EVENTS, context, left, left, events_at + EVENT.itemsize * ended)
    found = np.zeros(count, bool)
    found[events["index"]] = events["result"] == nbytes
    return found
