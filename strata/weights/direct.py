"""Reads ranges of model files straight into the caller's buffers, past the page cache."""

import contextlib
import ctypes
import errno
import io
import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

import anyio
import anyio.lowlevel
import anyio.to_thread
import numpy as np
import numpy.typing as npt

from strata._deadlines import Countdown, move_on_after
from strata._errors import ModelError, first_error
from strata.linux.aio import ReadRing, RingRead
from strata.linux.files import drop_cached, read_at_least, set_direct
from strata.linux.scattered import Offsets, Scatterer
from strata.weights.cached_table import CachedTable
from strata.weights.gguf_files.fingerprint import Stamp

ALIGNMENT = 4096

_LANES = 4  # threads of a gather; submitting a read takes one several microseconds
_PIECE_ROWS = 2048  # between signs of progress
_LEAST_PIECE_ROWS = 128  # that are worth waking a thread for
_LOOK_SECONDS = 1e-3  # the longest that a burst holds up the event loop

_log = logging.getLogger(__name__)

# Who refuses O_DIRECT, by error number. The kernel cannot pin some memory that drivers hand out.
_REFUSERS = {errno.EINVAL: "the file system", errno.EFAULT: "the host buffer"}
_AIO_REMEDIES: dict[int | None, str] = {
    errno.EAGAIN: "other programs have used up the sysctl fs.aio-max-nr, so raise it",
    errno.ENOMEM: "free some memory",
}
_ALLOW_AIO = "allow that call in the container or sandbox, or use a kernel with CONFIG_AIO"


def aligned_size(offset: int, nbytes: int) -> int:
    """Returns the size of the aligned range that covers `nbytes` bytes at `offset`."""
    end = offset % ALIGNMENT + nbytes
    return end + -end % ALIGNMENT


class Burst(NamedTuple):
    """A few reads of rows that `start_burst` has started and `finish_burst` collects."""

    path: Path
    offsets: Sequence[int]
    nbytes: int
    scatterer: Scatterer
    started: bool  # whether the kernel took all the reads


@dataclass(eq=False)
class PendingRead:
    """A read that `start` has started, in Linux's ring or else on a thread."""

    path: Path
    part: tuple[int, int, memoryview]  # as `read` takes it
    has_ended: bool = False  # as of the last look. From then on nothing writes to its buffer
    is_whole: bool = False


class DirectReader:
    """Reads model files on threads, under a deadline.

    Runs up to `threads` calls at once. Each may take `deadline` seconds once it has a thread.

    A read from a file that no longer has its stamp in `stamps` raises ModelChangedError.
    """

    def __init__(
        self, *, deadline: float = 60.0, threads: int = 8, stamps: Mapping[Path, Stamp] = {}
    ) -> None:
        self._stamps = stamps
        self._deadline = deadline
        self._turns = anyio.Semaphore(threads)
        self._limiter = anyio.CapacityLimiter(threads)  # instead of the one that the whole loop shares
        self._pool = futures.ThreadPoolExecutor(threads, "strata-read")  # for the further parts of each
        self._files: dict[Path, io.FileIO] = {}
        self._warning = threading.Lock()  # taken, for good, by the thread that warns
        self._aio_warning = threading.Lock()  # likewise
        self._stalled: str | None = None
        self._gathering = anyio.Lock()
        self._scatterers: dict[tuple[Path, int, int], Scatterer] = {}  # by file, row size and lane
        self._tables: list[CachedTable] = []
        self._in_ring: dict[int, PendingRead] = {}  # by tag
        self._on_threads: dict[futures.Future[None], PendingRead] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(wait=False)
        while self._tables:
            self._tables.pop().close()
        while self._scatterers and not self._stalled:  # closing waits for the reads in flight
            self._scatterers.popitem()[1].close()
        if not self._stalled:
            futures.wait(self._on_threads, self._deadline)
            if ring := self.__dict__.pop("_ring", None):
                ring.close()
        while self._files:
            self._files.popitem()[1].close()

    async def read(self, path: Path, parts: Sequence[tuple[int, int, memoryview]]) -> None:
        """Reads the aligned range around each (offset, nbytes) into its buffer, many at once.

        A buffer is page-aligned and holds at least `aligned_size(offset, nbytes)` bytes. When this returns or
        raises, even by cancellation, nothing writes to it any more, with one exception: a read that
        passed its deadline cannot be stopped. Its buffer is then lost, and every later read fails.
        """
        ranges = [_aligned(*part) for part in parts]

        def read(file: io.FileIO) -> None:
            # A turn through the event loop for each would cost more than a fast drive takes over it.
            others = [self._pool.submit(self._read_range, file.fileno(), *each) for each in ranges[1:]]
            try:
                self._read_range(file.fileno(), *ranges[0])
            finally:
                futures.wait(others)  # the caller's deadline covers this
            for other in others:
                other.result()

        await self._run(path, max(start + needed for start, needed, _ in ranges), read)

    def start(self, parts: Sequence[tuple[Path, int, int, memoryview]]) -> list[PendingRead]:
        """Starts a read for each (path, offset, nbytes, buffer), whose buffer is as in `read`.

        They are all with the drive at once, and need no task or thread. Whatever goes wrong, `finish` tells.
        """
        reads = [PendingRead(path, (offset, nbytes, into)) for path, offset, nbytes, into in parts]
        files = []
        with contextlib.suppress(OSError):
            files = [self._open(read.path).fileno() for read in reads]
        if self._stalled or not files:
            return [replace(read, has_ended=True) for read in reads]
        ranges = [_aligned(*read.part) for read in reads]
        taken = 0
        if self._ring and not self._warning.locked():  # without O_DIRECT, Linux would read within the call
            taken = self._ring.start(
                [
                    RingRead(id(read), file, _address_of(into), len(into), start)
                    for read, file, (start, _, into) in zip(reads, files, ranges, strict=True)
                ]
            )
        self._in_ring |= {id(read): read for read in reads[:taken]}
        for read, file, each in list(zip(reads, files, ranges, strict=True))[taken:]:
            self._on_threads[self._pool.submit(self._read_range, file, *each)] = read
        return reads

    def look(self, seconds: float = 0) -> None:
        """Notes which of the started reads have ended. It waits so long at most for one to do so."""
        if self._in_ring:
            assert self._ring
            for tag, result in self._ring.ended(seconds):
                read = self._in_ring.pop(tag)
                offset, nbytes, _ = read.part
                read.has_ended, read.is_whole = True, result >= offset % ALIGNMENT + nbytes
            seconds = 0
        if self._on_threads:
            for future in futures.wait(self._on_threads, seconds, futures.FIRST_COMPLETED).done:
                read = self._on_threads.pop(future)
                read.has_ended, read.is_whole = True, future.exception() is None

    async def outwait(self, reads: Sequence[PendingRead]) -> None:
        """Waits until started reads have ended, well or badly. Past the deadline their buffers are lost."""
        countdown, turn_due = Countdown(self._deadline), time.monotonic() + _LOOK_SECONDS
        while running := [read for read in reads if not read.has_ended]:
            if not countdown.left():
                self._stall(running[0].path)
            if self._stalled:
                raise ModelError(self._stalled)
            if time.monotonic() > turn_due:
                await anyio.lowlevel.checkpoint()
                turn_due = time.monotonic() + _LOOK_SECONDS
            self.look(_LOOK_SECONDS)

    async def finish(self, reads: Sequence[PendingRead]) -> None:
        """Returns once started reads have filled their buffers. Raises ModelError as `read` does."""
        await self.outwait(reads)
        for read in reads:
            if not read.is_whole:
                # The slow way completes a short read, gets round a refusal of O_DIRECT, and explains the
                # rest.
                await self.read(read.path, [read.part])
        for path in {read.path for read in reads}:
            self._check_stamp(path)

    async def gather(
        self, path: Path, offsets: Offsets, nbytes: int, progress: Callable[[], None] = lambda: None
    ) -> npt.NDArray[np.uint8]:
        """Reads `nbytes` at each of the rising offsets, with many reads in flight.

        Returns [offsets][nbytes].
        """
        rows = np.empty((len(offsets), nbytes), np.uint8)
        length = min(max(math.ceil(len(offsets) / _LANES), _LEAST_PIECE_ROWS), _PIECE_ROWS)
        pieces = (slice(first, first + length) for first in range(0, len(offsets), length))

        def read(lane: int, piece: slice, file: io.FileIO) -> None:
            self._scatterer(path, file, nbytes, lane).read(offsets[piece], rows[piece])

        async def serve(lane: int) -> None:
            for piece in pieces:
                await self._run(path, int(offsets[piece][-1]) + nbytes, partial(read, lane, piece))
                progress()

        try:
            async with self._gathering, anyio.create_task_group() as tasks:
                for lane in range(_LANES):
                    tasks.start_soon(serve, lane)
        except ExceptionGroup as errors:
            raise first_error(errors) from None
        return rows

    def cached_table(self, path: Path, start: int, nbytes: int, row_bytes: int) -> CachedTable:
        """Starts to bring a table into the page cache. It is closed with this reader."""
        table = CachedTable(path, start, nbytes, row_bytes, self._stamps.get(path), self._deadline)
        self._tables.append(table)
        return table

    def start_burst(self, path: Path, offsets: Sequence[int], nbytes: int) -> Burst:
        """Starts up to DEPTH reads from this thread, since waking another takes as long as they do.

        One burst must be finished before the next is started.
        """
        try:
            if self._stalled:
                raise ModelError(self._stalled)
            scatterer = self._scatterer(path, self._open(path), nbytes, _LANES)
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from None
        try:
            scatterer.start(offsets)
        except OSError:
            return Burst(path, offsets, nbytes, scatterer, started=False)
        return Burst(path, offsets, nbytes, scatterer, started=True)

    def extend_burst(self, burst: Burst, offsets: Sequence[int]) -> Burst:
        """Adds reads to a burst that has not been finished, up to DEPTH in all."""
        longer = burst._replace(offsets=[*burst.offsets, *offsets])
        if burst.started:
            try:
                burst.scatterer.start(longer.offsets, len(burst.offsets))
            except OSError:
                return longer._replace(started=False)
        return longer

    async def finish_burst(self, burst: Burst, spin: bool) -> list[bytes]:
        """Waits for a burst and returns its rows.

        With `spin` the thread stays awake for the first millisecond.
        """
        began, countdown = time.monotonic(), Countdown(self._deadline)
        while not burst.scatterer.wait(0 if spin else _LOOK_SECONDS):
            if not countdown.left():
                self._stall(burst.path)
                raise ModelError(self._stalled)
            if not spin or time.monotonic() - began > _LOOK_SECONDS:
                spin = False
                await anyio.lowlevel.checkpoint()
        if burst.started:
            with contextlib.suppress(OSError, EOFError):
                self._check_stamp(burst.path)
                return burst.scatterer.rows()
        # The slow way gets round a refusal of O_DIRECT, and explains any other failure.
        rising, places = np.unique(burst.offsets, return_inverse=True)
        return [row.tobytes() for row in (await self.gather(burst.path, rising, burst.nbytes))[places]]

    def _scatterer(self, path: Path, file: io.FileIO, nbytes: int, lane: int) -> Scatterer:
        if (key := (path, nbytes, lane)) not in self._scatterers:
            self._scatterers[key] = Scatterer(file.fileno(), nbytes, self._pool)
            if refusal := self._scatterers[key].refusal:
                self._warn_of_threads(refusal)
        return self._scatterers[key]

    @cached_property
    def _ring(self) -> ReadRing | None:
        try:
            return ReadRing()
        except OSError as refusal:
            self._warn_of_threads(refusal)
            return None

    def _warn_of_threads(self, refusal: OSError) -> None:
        if self._aio_warning.acquire(blocking=False):
            _log.warning(
                "Linux refuses asynchronous I/O (io_setup: %s), so decode reads the disk on threads, "
                "which is slower; %s",
                refusal.strerror,
                _AIO_REMEDIES.get(refusal.errno, _ALLOW_AIO),
            )

    def _read_range(self, file: int, start: int, needed: int, into: memoryview) -> None:
        read_at_least(file, start, needed, into)
        if self._warning.locked():  # without O_DIRECT, experts would crowd other files out of the cache
            drop_cached(file, start, len(into))

    async def _run(self, path: Path, end: int, read: Callable[[io.FileIO], None]) -> None:
        """Calls `read`, which needs the file's bytes up to `end`, on a thread."""
        buffer_in_use = threading.Lock()

        def work() -> None:
            if buffer_in_use.acquire(blocking=False):
                try:
                    self._fill(path, end, read)
                finally:
                    buffer_in_use.release()

        async with self._turns:
            if self._stalled:
                raise ModelError(self._stalled)
            countdown = Countdown(self._deadline)
            try:
                with move_on_after(countdown):
                    await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._limiter)
                    return
                self._stall(path)
                raise ModelError(self._stalled)
            finally:
                if not await _take(buffer_in_use, countdown):
                    self._stall(path)

    def _stall(self, path: Path) -> None:
        self._stalled = f"reading {path} took more than {self._deadline:g} s; check the disk"

    def _fill(self, path: Path, end: int, read: Callable[[io.FileIO], None]) -> None:
        """Calls `read` on the open file, and once more through the page cache if O_DIRECT is refused."""
        try:
            file = self._open(path)
            try:
                read(file)
            except OSError as error:
                self._accept_refusal(path, error)
                set_direct(file.fileno(), False)
                read(file)
            self._check_stamp(path)
        except EOFError:
            raise ModelError(f"{path} ends before byte {end:,}; download it again") from None
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from None

    def _check_stamp(self, path: Path) -> None:
        if stamp := self._stamps.get(path):
            stamp.check(path, self._files[path].fileno())

    def _open(self, path: Path) -> io.FileIO:
        if known := self._files.get(path):
            return known
        file = io.FileIO(path)
        try:
            set_direct(file.fileno())
        except OSError as error:
            self._accept_refusal(path, error)
        # Several threads may have opened it at once, and the first one's is kept.
        kept = self._files.setdefault(path, file)
        if kept is not file:
            file.close()
        return kept

    def _accept_refusal(self, path: Path, error: OSError) -> None:
        """Warn if `error` is a refusal of O_DIRECT, and raise it if not."""
        if error.errno not in _REFUSERS:
            raise error
        if self._warning.acquire(blocking=False):
            _log.warning("%s refuses O_DIRECT for %s; reading it normally", _REFUSERS[error.errno], path)


def _aligned(offset: int, nbytes: int, into: memoryview) -> tuple[int, int, memoryview]:
    """Returns where a read starts, the bytes from there that must exist, and its buffer."""
    size, skip = aligned_size(offset, nbytes), offset % ALIGNMENT
    if len(into) < size or _address_of(into) % ALIGNMENT:
        raise ValueError(f"the buffer must be page-aligned and hold {size} bytes")
    return offset - skip, skip + nbytes, into[:size]


def _address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


async def _take(lock: threading.Lock, countdown: Countdown) -> bool:
    """Take a read's lock for good, so that its thread has finished or will never start."""
    while not lock.acquire(blocking=False):
        if not countdown.left():
            return False
        # We only get here while a cancellation is already on its way up. The shield holds off
        # anyio's repeats of it, but not a second Task.cancel().
        with anyio.CancelScope(shield=True), contextlib.suppress(anyio.get_cancelled_exc_class()):
            await anyio.sleep(0.001)
    return True
