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

_libc = ctypes.CDLL(None, use_errno=True)


class Scatterer:
    """For one thread at a time."""

    def __init__(self) -> None:
        context = ctypes.c_ulong()
        _call(_SETUP, DEPTH, ctypes.addressof(context))
        self._context = context.value
        self._pages = np.empty(0, np.uint8)

    def close(self) -> None:
        _call(_DESTROY, self._context)

    def read(self, file: int, offsets: npt.NDArray[np.int64], nbytes: int) -> npt.NDArray[np.uint8]:
        """[offsets][nbytes], for up to DEPTH offsets. It reads whole pages, as O_DIRECT demands."""
        page, count = mmap.PAGESIZE, len(offsets)
        skips, room = offsets % page, (nbytes // page + 2) * page
        if len(self._pages) < DEPTH * room:
            self._pages = np.frombuffer(mmap.mmap(-1, DEPTH * room), np.uint8)
        requests, starts = np.zeros(count, _REQUEST), room * np.arange(count)
        requests["index"] = np.arange(count)
        requests["file"] = file
        requests["address"] = self._pages.ctypes.data + starts
        requests["nbytes"] = (skips + nbytes + page - 1) // page * page
        requests["offset"] = offsets - skips

        events = self._run(requests)
        if (worst := int(events["result"].min())) < 0:
            raise OSError(-worst, os.strerror(-worst))
        if (events["result"] < skips[events["index"]] + nbytes).any():
            raise EOFError
        return np.asarray(np.lib.stride_tricks.sliding_window_view(self._pages, nbytes)[starts + skips])

    def _run(self, requests: npt.NDArray[np.void]) -> npt.NDArray[np.void]:
        """Whatever was submitted has ended when this returns or raises."""
        pointers = requests.ctypes.data + _REQUEST.itemsize * np.arange(len(requests))
        events, sent, ended = np.zeros(len(requests), _EVENT), 0, 0
        try:
            while sent < len(requests):
                sent += _call(_SUBMIT, self._context, len(requests) - sent, pointers[sent:].ctypes.data)
        finally:
            while ended < sent:
                ended += _call(
                    _GET_EVENTS, self._context, sent - ended, sent - ended, events[ended:].ctypes.data, 0
                )
        return events


def _call(*numbers: int) -> int:
    """An interrupted call counts as one that did nothing."""
    result: int = _libc.syscall(*map(ctypes.c_long, numbers))
    if result < 0 and (code := ctypes.get_errno()) != errno.EINTR:
        raise OSError(code, os.strerror(code))
    return max(result, 0)
