"""The folder of conversations, which several servers may share. All here blocks, and runs on threads.

A file never changes once it has its name, which is random. So there are no locks: at worst two servers keep
the same conversation, or one finds that the other has just removed a file.
"""

import errno
import mmap
import os
import secrets
import shutil
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from strata._paths import cache_dir
from strata.engine.conversations.header import (
    CHECKSUM,
    PREFIX,
    DamagedError,
    Header,
    body_length,
    decode,
    encode,
)
from strata.engine.conversations.memory import CacheMemory, Part
from strata.linux.files import drop_cached, read_at_least, set_direct, whole_file

SUFFIX = ".conversation"
_MOST_FILES = 256
_FREE_BYTES = 1 << 30  # that are left of the disk
_ABANDONED_SECONDS = 3600  # after which an unfinished file is taken to be a killed server's
_READ_BYTES = 8 << 20  # at once; smaller reads leave a drive well below its rate


class AbandonedError(Exception):
    """Nobody wants a file to be finished any more."""


class Stored(NamedTuple):
    """A conversation in the folder."""

    path: Path
    header: Header
    start: int  # the offset of its first part


class _Piece(NamedTuple):
    """A stretch of a file, and its place in the prefix cache's memory."""

    number: int  # of its part
    at: int  # in the file
    descriptor: int
    offset: int
    nbytes: int


def conversations_dir() -> Path:
    return Path(os.environ.get("STRATA_CONVERSATIONS") or cache_dir() / "conversations").expanduser()


class Folder:
    """The conversations of all models, in at most `most_bytes`. The least recently used give way."""

    def __init__(self, path: Path, most_bytes: int) -> None:
        self.path = path
        self._most_bytes = most_bytes
        self._known: dict[Path, Stored | None] = {}  # None for a file that is of no use to this server

    def stored(self, model: bytes, layout: str, scope: bytes) -> list[Stored]:
        """Returns the conversations that were computed by this very model, for this scope."""
        known = {
            path: self._known[path] if path in self._known else _open(path, model, layout)
            for path in self._paths()
        }
        self._known = known
        return [
            each
            for each in known.values()
            if each and (each.header.model, each.header.scope) == (model, scope)
        ]

    def write(
        self, header: Header, parts: Sequence[Part], memory: CacheMemory, is_wanted: Callable[[], bool]
    ) -> None:
        """Keeps a conversation in place of its earlier turns, unless it adds nothing. Raises OSError.

        The parts' memory is only known to be theirs for as long as the file `is_wanted`.
        """
        others = self.stored(header.model, header.layout, header.scope)
        if container := next((each for each in others if each.header.contains(header)), None):
            return touch(container)
        start = len(encode(header))
        self._make_room(
            start + header.pages * memory.page_bytes + len(header.checkpoints) * memory.state_bytes
        )
        with (
            whole_file(self.path / f"{secrets.token_hex(16)}{SUFFIX}", mode=0o600) as path,
            path.open("r+b") as file,
        ):
            file.seek(start)
            checksums = bytearray()
            for part in parts:
                checksum = 0
                for descriptor, offset, nbytes in memory.pieces(part):
                    file.write(data := os.pread(descriptor, nbytes, offset))
                    checksum = zlib.crc32(data, checksum)
                checksums += CHECKSUM.pack(checksum)
                if not is_wanted():
                    raise AbandonedError
            file.seek(0)
            file.write(encode(replace(header, checksums=bytes(checksums))))
            file.flush()
            os.fsync(file.fileno())
            drop_cached(file.fileno(), 0, 0)  # the RAM is better spent on experts
        for each in others:
            if each.header.is_replaced_by(header):
                remove(each)
        return None

    def _paths(self, suffix: str = SUFFIX) -> list[Path]:
        return list(self.path.glob(f"*{suffix}"))

    def _files(self, suffix: str = SUFFIX) -> Iterator[tuple[float, int, Path]]:
        """Yields the time of last use, the size and the path of each file that is still there."""
        for path in self._paths(suffix):
            with suppress(FileNotFoundError):
                status = path.stat()
                yield status.st_mtime, status.st_size, path

    def _make_room(self, nbytes: int) -> None:
        """Removes files for a new one to fit the cap. If it cannot fit, that raises OSError and none goes."""
        if nbytes > self._most_bytes:
            raise OSError(
                errno.EFBIG, f"it takes {nbytes >> 20:,} MiB, more than conversation_disk_mib allows"
            )
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        for modified, _, path in self._files(f"{SUFFIX}.partial"):
            if modified < time.time() - _ABANDONED_SECONDS:
                path.unlink(missing_ok=True)
        files, leaving = sorted(self._files(), reverse=True), []
        while len(files) >= _MOST_FILES or sum(size for _, size, _ in files) + nbytes > self._most_bytes:
            leaving.append(files.pop())
        if shutil.disk_usage(self.path).free + sum(size for _, size, _ in leaving) < nbytes + _FREE_BYTES:
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        for _, _, path in leaving:
            path.unlink(missing_ok=True)


def read_parts(stored: Stored, parts: Sequence[tuple[int, Part]], memory: CacheMemory) -> None:
    """Fills parts, each of which comes with its number in the file. Raises DamagedError or OSError."""
    checksums, buffer = {number: 0 for number, _ in parts}, memoryview(b"")
    with stored.path.open("rb", buffering=0) as file:
        with suppress(OSError):  # the page cache would cost a copy, and push out what is of more use
            set_direct(file.fileno())
        for run in _runs(stored, parts, memory):
            start = run[0].at - run[0].at % mmap.PAGESIZE
            needed = run[-1].at + run[-1].nbytes - start
            aligned = needed + -needed % mmap.PAGESIZE
            if len(buffer) < aligned:
                buffer = memoryview(mmap.mmap(-1, aligned + mmap.PAGESIZE, mmap.MAP_PRIVATE))
            try:
                read_at_least(file.fileno(), start, needed, buffer[:aligned])
            except EOFError:
                raise DamagedError from None
            for piece in run:
                data = buffer[piece.at - start :][: piece.nbytes]
                if os.pwrite(piece.descriptor, data, piece.offset) != piece.nbytes:
                    raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
                checksums[piece.number] = zlib.crc32(data, checksums[piece.number])
    if any(checksum != stored.header.checksum(number) for number, checksum in checksums.items()):
        raise DamagedError


def _runs(stored: Stored, parts: Sequence[tuple[int, Part]], memory: CacheMemory) -> Iterator[list[_Piece]]:
    """Yields the parts' pieces, in runs that lie together in the file and make one read."""
    run: list[_Piece] = []
    for number, part in parts:
        pages = min(number, stored.header.pages)
        at = stored.start + pages * memory.page_bytes + (number - pages) * memory.state_bytes
        for descriptor, offset, nbytes in memory.pieces(part):
            if run and (at != run[-1].at + run[-1].nbytes or at - run[0].at >= _READ_BYTES):
                yield run
                run = []
            run.append(_Piece(number, at, descriptor, offset, nbytes))
            at += nbytes
    if run:
        yield run


def touch(stored: Stored) -> None:
    """Notes that a conversation has been used."""
    with suppress(OSError):
        os.utime(stored.path)


def remove(stored: Stored) -> None:
    with suppress(OSError):
        stored.path.unlink()


def files_by_model(folder: Path) -> dict[bytes, list[Path]]:
    """Returns our user's conversations by their model's fingerprint, which is empty if it cannot be read."""
    files: dict[bytes, list[Path]] = {}
    for path in folder.glob(f"*{SUFFIX}"):
        with suppress(OSError):
            if path.stat().st_uid == os.geteuid():
                stored = None
                with suppress(DamagedError):
                    stored = _read_header(path)
                files.setdefault(stored.header.model if stored else b"", []).append(path)
    return files


def _open(path: Path, model: bytes, layout: str) -> Stored | None:
    """Reads the header of a file that is our user's and suits this model. A damaged one is removed."""
    with suppress(OSError):
        try:
            stored = _read_header(path)
        except DamagedError:
            path.unlink()
            return None
        if stored and (stored.header.model, stored.header.layout) == (model, layout):
            return stored
    return None


def _read_header(path: Path) -> Stored | None:
    """Returns None for a file of another user or another release. Raises DamagedError or OSError."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_uid != os.geteuid():
            return None
        if (length := body_length(prefix := file.read(PREFIX.size))) is None:
            return None
        return Stored(path, decode(prefix, file.read(length)), PREFIX.size + length)
