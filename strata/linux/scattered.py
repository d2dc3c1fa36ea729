"""Keeps many small reads in flight at once, through Linux's asynchronous I/O.

A prompt needs 16 scattered rows for each token. A thread and a system call for each would be slower
than the card that waits for them.
"""

import contextlib
import ctypes
import mmap
import os
import struct
from collections.abc import Sequence
from concurrent.futures import Executor, wait

import numpy as np
import numpy.typing as npt

from strata.linux import aio
from strata.linux.aio import DEPTH

Offsets = npt.NDArray[np.int64]

_BUFFER_BYTES = 4 << 20
# Rows this close share a read: a drive takes about as long over one more request as over these bytes.
_GAP_BYTES = 16 << 10
_RUN_BYTES = 256 << 10  # the rows of one read start within one such stretch of the file
_HANDFUL = 16  # reads in one system call of `start`; the drive sees none of them until it has queued them all
_PAGE = mmap.PAGESIZE

# struct iocb, with all other fields zero for a read, and struct io_event.
REQUEST = np.dtype(
    {
        "names": ["index", "flags", "file", "address", "nbytes", "offset"],
        "formats": ["<u8", "<u4", "<u4", "<u8", "<u8", "<i8"],
        "offsets": [0, 12, 20, 24, 32, 40],
        "itemsize": 64,
    }
)
EVENT = np.dtype([("index", "<u8"), ("request", "<u8"), ("result", "<i8"), ("unused", "<i8")])
_RANGE, _RANGE_AT = struct.Struct("QQq"), 24  # the last three of those fields of a request


class Scatterer:
    """Reads rows of `nbytes` from one file, in whole pages as O_DIRECT demands. For one thread at a time.

    Either call `read`, or else `start`, then `wait` until it is true, then `rows`.
    If Linux refuses asynchronous I/O, `refusal` says why. Then `read` uses `threads`, and `start` raises.
    """

    def __init__(self, file: int, nbytes: int, threads: Executor) -> None:
        self.refusal: OSError | None = None
        self._file = file
        self._threads = threads
        self._nbytes = nbytes
        self._lone_bytes = (nbytes // _PAGE + 2) * _PAGE  # for a lone row's pages
        self._pages = mmap.mmap(-1, max(_BUFFER_BYTES, DEPTH * self._lone_bytes), flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # a long read into huge pages is one segment to the drive
            self._pages.madvise(mmap.MADV_HUGEPAGE)
        # Its item n is the row that starts at byte n of the buffer.
        self._row_at = np.lib.stride_tricks.sliding_window_view(np.frombuffer(self._pages, np.uint8), nbytes)
        self._requests, self._events = np.zeros(DEPTH, REQUEST), np.zeros(DEPTH, EVENT)
        self._requests["index"], self._requests["file"] = np.arange(DEPTH), file
        self._pointers = self._requests.ctypes.data + REQUEST.itemsize * np.arange(DEPTH)

        # A decode step waits for `start` and `rows`, so whatever can be is worked out here.
        self._request_bytes = self._requests.view(np.uint8).data
        self._event_bytes = self._events.view(np.uint8).data
        self._pages_at, self._pointers_at = self._row_at.ctypes.data, self._pointers.ctypes.data
        self._events_at = self._events.ctypes.data
        self._timeout = (ctypes.c_long * 2)()  # struct timespec
        self._sent = self._ended = 0
        self._lone: Sequence[int] = ()  # the offsets last started

        self._context = 0
        try:
            self._context = aio.io_setup()
        except OSError as error:
            self.refusal = error

    def close(self) -> None:
        """Waits for the reads in flight, and gives Linux its context back."""
        if not self.refusal:
            aio.call(aio.DESTROY, self._context)

    def read(self, offsets: Offsets, rows: npt.NDArray[np.uint8]) -> None:
        """Reads the rows at any number of rising offsets. Nothing is in flight when it returns or raises."""
        apart = (np.diff(offsets) > _GAP_BYTES) | (np.diff(offsets // _RUN_BYTES) > 0)
        firsts = np.flatnonzero(np.concatenate([[True], apart, [True]]))  # each read's first row, and the end
        starts = offsets[firsts[:-1]] // _PAGE * _PAGE
        needed = offsets[firsts[1:] - 1] + self._nbytes - starts
        places = np.concatenate([[0], np.cumsum(needed + -needed % _PAGE)])
        within = offsets + np.repeat(places[:-1] - starts, np.diff(firsts))
        read_batch = self._read_on_threads if self.refusal else self._read_batch
        first = 0
        while first < len(starts):
            fitting = int(np.searchsorted(places, places[first] + len(self._pages), "right")) - 1
            end = min(first + DEPTH, fitting)
            read_batch(starts[first:end], needed[first:end], places[first:end] - places[first])
            landed = slice(firsts[first], firsts[end])
            rows[landed] = self._row_at[within[landed] - places[first]]
            first = end

    def start(self, offsets: Sequence[int], started: int = 0) -> None:
        """Starts to read the rows at up to DEPTH offsets, in any order. The first may have been `started`.

        This is plain Python: numpy's code has left the caches by the time that a decode step ends, and then
        costs ten microseconds a call.
        """
        if self.refusal:
            raise OSError(*self.refusal.args)
        self._lone = offsets
        if not started:
            self._sent = self._ended = 0
        for index, offset in enumerate(offsets[started:], started):
            skip, place = offset % _PAGE, self._pages_at + index * self._lone_bytes
            size = (skip + self._nbytes + _PAGE - 1) // _PAGE * _PAGE
            _RANGE.pack_into(
                self._request_bytes, index * REQUEST.itemsize + _RANGE_AT, place, size, offset - skip
            )
            if (index + 1) % _HANDFUL == 0:
                self._send(index + 1)
        self._send(len(offsets))

    def wait(self, seconds: float) -> bool:
        """Waits for `seconds` at most, and returns whether every read has ended."""
        if left := self._sent - self._ended:
            self._timeout[:] = list(divmod(int(seconds * 1e9), 10**9))
            events = self._events_at + EVENT.itemsize * self._ended
            self._ended += aio.call(
                aio.GET_EVENTS, self._context, left, left, events, ctypes.addressof(self._timeout)
            )
        return self._ended == self._sent

    def rows(self) -> list[bytes]:
        """Returns the rows that `start` asked for. Raises OSError or EOFError if a read failed."""
        for index, _, result, _ in aio.EVENT.iter_unpack(self._event_bytes[: self._sent * EVENT.itemsize]):
            _check(result, self._lone[index] % _PAGE + self._nbytes)
        places = (index * self._lone_bytes + offset % _PAGE for index, offset in enumerate(self._lone))
        return [self._pages[place : place + self._nbytes] for place in places]

    def _read_batch(self, starts: Offsets, needed: Offsets, places: Offsets) -> None:
        """Reads `needed[i]` bytes from `starts[i]` in the file to `places[i]` in our buffer."""
        requests, events = self._requests[: len(starts)], self._events[: len(starts)]
        requests["offset"], requests["address"] = starts, self._pages_at + places
        requests["nbytes"] = needed + -needed % _PAGE
        self._sent = self._ended = 0
        try:
            self._send(len(starts))
        finally:
            while not self.wait(1):  # the caller's deadline covers this
                pass
        for index, _, result, _ in events[events["result"] < needed[events["index"]]].tolist():
            _check(result, needed[index])

    def _read_on_threads(self, starts: Offsets, needed: Offsets, places: Offsets) -> None:
        pages = memoryview(self._pages)

        def read(start: int, nbytes: int, place: int) -> None:
            into = pages[place : place + nbytes + -nbytes % _PAGE]
            _check(os.preadv(self._file, [into], start), nbytes)

        ranges = zip(starts.tolist(), needed.tolist(), places.tolist(), strict=True)
        reads = [self._threads.submit(read, *each) for each in ranges]
        wait(reads)  # the caller's deadline covers this
        for ended in reads:
            ended.result()

    def _send(self, count: int) -> None:
        """Submits those of the first `count` requests that have not been submitted."""
        while self._sent < count:
            self._sent += aio.call(
                aio.SUBMIT, self._context, count - self._sent, self._pointers_at + 8 * self._sent
            )


def _check(result: int, needed: int) -> None:
    """Raises unless a read's result, its bytes or minus an error number, covers what is needed."""
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    if result < needed:
        raise EOFError
