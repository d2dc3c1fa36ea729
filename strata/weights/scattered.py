"""Many small reads in flight at once, through Linux's asynchronous I/O.

A prompt needs 16 scattered rows for each token. A thread and a system call for each would be slower
than the card that waits for them.
"""

import ctypes
import errno
import mmap
import os

import numpy as np
import numpy.typing as npt

DEPTH = 256  # reads in one batch

Offsets = npt.NDArray[np.int64]

_BUFFER_BYTES = 4 << 20
# Rows this close share a read: a drive takes about as long over one more request as over these bytes.
_GAP_BYTES = 16 << 10
_RUN_BYTES = 256 << 10  # the rows of one read start within one such stretch of the file
_SECTOR = 512

_SETUP, _DESTROY, _GET_EVENTS, _SUBMIT = 206, 207, 208, 209  # system calls of x86-64; libc has no wrappers
# struct iocb, with all other fields zero for a read, and struct io_event.
_REQUEST = np.dtype(
    {
        "names": ["index", "file", "address", "nbytes", "offset"],
        "formats": ["<u8", "<u4", "<u8", "<u8", "<i8"],
        "offsets": [0, 20, 24, 32, 40],
        "itemsize": 64,
    }
)
_EVENT = np.dtype([("index", "<u8"), ("request", "<u8"), ("result", "<i8"), ("unused", "<i8")])

_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.argtypes = [ctypes.c_long] * 6


class Scatterer:
    """Reads rows of `nbytes` from one file, in whole sectors as O_DIRECT demands. For one thread at a time.

    Either call `read`, or else `start`, then `wait` until it is true, then `rows`.
    """

    def __init__(self, file: int, nbytes: int) -> None:
        self._nbytes = nbytes
        self._room = (nbytes // mmap.PAGESIZE + 2) * mmap.PAGESIZE  # for a lone row's sectors
        pages = mmap.mmap(-1, max(_BUFFER_BYTES, DEPTH * self._room))
        self._unit = _smallest_read(file, memoryview(pages))
        self._pages = np.frombuffer(pages, np.uint8)
        self._windows = np.lib.stride_tricks.sliding_window_view(self._pages, nbytes)
        self._lone_places = self._room * np.arange(DEPTH)

        # A decode step waits for `start`, so whatever can be is worked out here.
        requests, events = np.zeros(DEPTH, _REQUEST), np.zeros(DEPTH, _EVENT)
        requests["index"], requests["file"] = np.arange(DEPTH), file
        self._addresses, self._sizes, self._starts = (
            requests[key] for key in ("address", "nbytes", "offset")
        )
        self._indices, self._results = events["index"], events["result"]
        self._pointers = requests.ctypes.data + _REQUEST.itemsize * np.arange(DEPTH)
        self._pages_at, self._pointers_at = self._pages.ctypes.data, self._pointers.ctypes.data
        self._events_at = events.ctypes.data
        self._timeout = (ctypes.c_long * 2)()  # struct timespec
        self._sent = self._ended = 0
        self._needed = self._places = np.zeros(0, np.int64)  # the bytes of each read; where each row lands

        context = ctypes.c_ulong()
        _call(_SETUP, DEPTH, ctypes.addressof(context))
        self._context = context.value

    def close(self) -> None:
        """Waits for the reads in flight."""
        _call(_DESTROY, self._context)

    def read(self, offsets: Offsets, rows: npt.NDArray[np.uint8]) -> None:
        """For any number of rising offsets. Nothing is in flight when it returns or raises."""
        apart = (np.diff(offsets) > _GAP_BYTES) | (np.diff(offsets // _RUN_BYTES) > 0)
        firsts = np.flatnonzero(np.concatenate([[True], apart, [True]]))  # each read's first row, and the end
        starts = offsets[firsts[:-1]] // self._unit * self._unit
        needed = offsets[firsts[1:] - 1] + self._nbytes - starts
        places = np.concatenate([[0], np.cumsum(needed + -needed % mmap.PAGESIZE)])
        within = offsets + np.repeat(places[:-1] - starts, np.diff(firsts))
        first = 0
        while first < len(starts):
            fitting = int(np.searchsorted(places, places[first] + len(self._pages), "right")) - 1
            end = min(first + DEPTH, fitting)
            self._places = within[firsts[first] : firsts[end]] - places[first]
            try:
                self._submit(starts[first:end], needed[first:end], places[first:end] - places[first])
            finally:
                while not self.wait(1):  # the caller's deadline covers this
                    pass
            rows[firsts[first] : firsts[end]] = self.rows()
            first = end

    def start(self, offsets: Offsets) -> None:
        """For up to DEPTH offsets, in any order."""
        skips, places = offsets % self._unit, self._lone_places[: len(offsets)]
        self._submit(offsets - skips, skips + self._nbytes, places)
        self._places = places + skips

    def wait(self, seconds: float) -> bool:
        """Whether every read has ended."""
        if left := self._sent - self._ended:
            self._timeout[:] = [*divmod(int(seconds * 1e9), 10**9)]
            events = self._events_at + _EVENT.itemsize * self._ended
            self._ended += _call(
                _GET_EVENTS, self._context, left, left, events, ctypes.addressof(self._timeout)
            )
        return self._ended == self._sent

    def rows(self) -> npt.NDArray[np.uint8]:
        results = self._results[: self._sent]
        if (results < self._needed[self._indices[: self._sent]]).any():
            if (worst := int(results.min())) < 0:
                raise OSError(-worst, os.strerror(-worst))
            raise EOFError
        return self._windows[self._places]

    def _submit(self, starts: Offsets, needed: Offsets, places: Offsets) -> None:
        count = len(starts)
        self._starts[:count] = starts
        self._sizes[:count] = needed + -needed % self._unit
        self._addresses[:count] = self._pages_at + places
        self._needed, self._sent, self._ended = needed, 0, 0
        while self._sent < count:
            self._sent += _call(
                _SUBMIT, self._context, count - self._sent, self._pointers_at + 8 * self._sent
            )


def _smallest_read(file: int, pages: memoryview) -> int:
    """Most drives take reads of one old-style sector, and are quicker over them."""
    try:
        os.preadv(file, [pages[:_SECTOR]], _SECTOR)
    except OSError:
        return mmap.PAGESIZE
    return _SECTOR


def _call(number: int, a: int, b: int = 0, c: int = 0, d: int = 0, e: int = 0) -> int:
    """An interrupted call counts as one that did nothing."""
    result: int = _syscall(number, a, b, c, d, e)
    if result < 0 and (code := ctypes.get_errno()) != errno.EINTR:
        raise OSError(code, os.strerror(code))
    return max(result, 0)
