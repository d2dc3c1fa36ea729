"""A large table of a model file, kept in the page cache: in RAM that Linux takes back when it is wanted."""

import asyncio
import io
import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import numpy.typing as npt

from strata._deadlines import move_on_after
from strata._errors import ModelError
from strata.linux import aio
from strata.linux.machine import default_threads
from strata.linux.page_cache import cached_rows, fill_page_cache, read_cached
from strata.linux.scattered import Offsets
from strata.weights.gguf_files.fingerprint import Stamp

_log = logging.getLogger(__name__)

_MOST_LANES = 8  # threads; a row takes one about two microseconds
_LANE_ROWS = 256  # that are worth waking a thread for
_INLINE_ROWS = 768  # that the loop's own thread reads before others would have woken and answered
_JUDGED_ROWS = 4096  # after which it is given up, if most were absent


class CachedTable:
    """Finds rows of `row_bytes` in the page cache, which a thread fills with `nbytes` from `start` on.

    It is of use while it `is_ready`. A row beyond those bytes, or one that Linux has dropped, is left to the
    caller, who also explains a file that cannot be read. One that has lost its `stamp` raises
    ModelChangedError.
    """

    def __init__(
        self, path: Path, start: int, nbytes: int, row_bytes: int, stamp: Stamp | None, deadline: float
    ) -> None:
        self.is_ready = False
        self._path = path
        self._row_bytes = row_bytes
        self._last = start + nbytes - row_bytes  # the greatest offset of a row that it has
        self._stamp = stamp
        self._deadline = deadline
        # Each lane has a context and an open file of its own, since every read changes their counters.
        self._contexts: list[int] = []
        self._files: list[io.FileIO] = []
        self._lanes = ThreadPoolExecutor(_MOST_LANES, "strata-table")
        self._asked = self._absent = 0  # rows, since it was last judged
        self._closing = threading.Event()
        self._filler = threading.Thread(target=self._fill, args=(start, nbytes), daemon=True)
        self._filler.start()

    def close(self) -> None:
        self._closing.set()
        self._filler.join(self._deadline)
        self.is_ready = False
        self._lanes.shutdown(wait=False)
        if not self._filler.is_alive():
            while self._contexts:
                aio.call(aio.DESTROY, self._contexts.pop())
            while self._files:
                self._files.pop().close()

    def find(self, offsets: Sequence[int]) -> list[bytes | None]:
        """Returns a few rows, with None for each absent one. It uses no numpy, for a decode step's sake."""
        within = [offset for offset in offsets if offset <= self._last]
        rows = cached_rows(self._files[0].fileno(), within, self._row_bytes)
        self._note(len(rows), rows.count(None))
        if len(within) == len(offsets):
            return rows
        found = iter(rows)
        return [next(found) if offset <= self._last else None for offset in offsets]

    async def gather(self, offsets: Offsets) -> tuple[npt.NDArray[np.uint8], npt.NDArray[np.bool_]]:
        """Returns [offsets][row_bytes], and which of those rows were found. One call at a time."""
        if (within := offsets <= self._last).all():
            return await self._read(offsets)
        rows, found = np.empty((len(offsets), self._row_bytes), np.uint8), np.zeros(len(offsets), bool)
        rows[within], found[within] = await self._read(offsets[within])
        return rows, found

    async def _read(self, offsets: Offsets) -> tuple[npt.NDArray[np.uint8], npt.NDArray[np.bool_]]:
        rows = np.empty((len(offsets), self._row_bytes), np.uint8)
        try:
            if len(offsets) <= _INLINE_ROWS:
                found = read_cached(self._contexts[0], self._files[0].fileno(), offsets, rows)
            else:
                found = await self._read_on_lanes(offsets, rows)
        except OSError:
            self.is_ready = False
            return np.empty_like(rows), np.zeros(len(rows), bool)  # other lanes may still write to `rows`
        self._note(len(found), len(found) - int(found.sum()))
        return rows, found

    async def _read_on_lanes(self, offsets: Offsets, rows: npt.NDArray[np.uint8]) -> npt.NDArray[np.bool_]:
        loop, lanes = asyncio.get_running_loop(), min(len(offsets) // _LANE_ROWS, len(self._files))
        shares = np.array_split(offsets, lanes), np.array_split(rows, lanes)
        reads = [
            loop.run_in_executor(self._lanes, read_cached, context, file.fileno(), wanted, into)
            for context, file, wanted, into in zip(self._contexts, self._files, *shares, strict=False)
        ]
        with move_on_after(self._deadline):
            return np.concatenate(await asyncio.gather(*reads))
        raise ModelError(f"reading {self._path} took more than {self._deadline:g} s; check the disk")

    def _fill(self, start: int, nbytes: int) -> None:
        try:
            for _ in range(min(default_threads(), _MOST_LANES)):
                self._files.append(io.FileIO(self._path))
                self._contexts.append(aio.io_setup())
            if len({Stamp.of(os.fstat(each.fileno())).identity for each in self._files}) > 1:
                return  # it has just been replaced, and only the first one's stamp is checked
            file, row_bytes = self._files[0].fileno(), self._row_bytes
            # tmpfs, ZFS and others cannot read without waiting, so the first row tries that.
            os.pread(file, row_bytes, start)
            if cached_rows(file, [start], row_bytes)[0] and fill_page_cache(
                file, start, nbytes, self._closing
            ):
                for each in self._files:  # a miss is to start no long read
                    os.posix_fadvise(each.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
                self.is_ready = True
                _log.info("%d MiB of the n-gram table are in the page cache", nbytes >> 20)
                return
            reason = "its file system does not offer that"
        except OSError as error:
            reason = str(error.strerror)
        if not self._closing.is_set():
            _log.info("the n-gram table is not read from the page cache: %s", reason)

    def _note(self, asked: int, absent: int) -> None:
        """Checks the file after a read, and gives the table up if Linux has taken most of it back."""
        if self._stamp:
            self._stamp.check(self._path, self._files[0].fileno())
        self._asked += asked
        self._absent += absent
        if self._asked >= _JUDGED_ROWS:
            if 2 * self._absent > self._asked:
                _log.info("other programs have needed the n-gram table's RAM, so it is read from disk again")
                self.is_ready = False
            self._asked = self._absent = 0
