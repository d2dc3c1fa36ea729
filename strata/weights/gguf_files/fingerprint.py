"""Notices when a model's files change while they are in use.

Hashing tens of gigabytes would slow every start, so there are two cheap checks. A stamp, from `stat`, shows
that a file has not been written to. A digest of its header and of samples of its weights tells another
model from one that was only touched or copied. It can miss a small edit, so whatever was computed under
an older stamp must still be dropped.
"""

import contextlib
import copy
import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Self

import msgspec

from strata._errors import ModelChangedError, ModelError

_SAMPLES = 64  # of each file, evenly spaced
_SAMPLE_BYTES = 4096


class Stamp(msgspec.Struct, frozen=True):
    """What `stat` says of a file at one moment."""

    identity: tuple[int, int]  # device and inode
    size: int
    modified_ns: int
    changed_ns: int  # the ctime, which no program can set back
    attributes: tuple[int, int, int, int]  # mode, links, user and group

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        attributes = (status.st_mode, status.st_nlink, status.st_uid, status.st_gid)
        identity = (status.st_dev, status.st_ino)
        return cls(identity, status.st_size, status.st_mtime_ns, status.st_ctime_ns, attributes)

    def check(self, path: Path, descriptor: int) -> None:
        """Raises ModelChangedError unless the file that was opened from `path` is unchanged.

        Call it after a read: Linux updates the times before a write changes any byte.
        """
        if not self.still_holds(path, os.fstat(descriptor)):
            raise changed(path)

    def still_holds(self, path: Path, status: os.stat_result) -> bool:
        """Returns whether `status`, of a file that was opened from `path`, shows the bytes of this stamp."""
        if (status.st_dev, status.st_ino) != self.identity:
            return False
        if status.st_size != self.size or status.st_mtime_ns != self.modified_ns:
            return False
        if status.st_ctime_ns == self.changed_ns:
            return True
        # chmod, ln, mv and rm move the ctime too. Without one of those, the file was written to and then
        # given its old mtime, as `cp -p` can do.
        return Stamp.of(status).attributes != self.attributes or not _names(path, status)


class Fingerprint:
    """Identifies all the files of a model, from their first reading on. Its methods block."""

    def __init__(self, stamps: Mapping[Path, Stamp], header_bytes: Mapping[Path, int]) -> None:
        self.stamps = dict(stamps)
        self._header_bytes = dict(header_bytes)
        self._digests = {path: self._digest(path, stamp) for path, stamp in stamps.items()}

    @property
    def digest(self) -> bytes:
        """A name for these very files, which outlasts the process. Any write to one changes it."""
        stamps = ((stamp.size, stamp.modified_ns, stamp.changed_ns) for stamp in self.stamps.values())
        return hashlib.sha256(msgspec.msgpack.encode([*self._digests.values(), *stamps])).digest()

    def renewed(self) -> tuple[Self, list[Path]]:
        """Returns a copy with the stamps of now, and the files that were replaced or may have been written
        to.

        Raises ModelChangedError if a file holds another model, or is gone.
        """
        stamps, disturbed = {}, []
        for path, old in self.stamps.items():
            try:
                status = path.stat()
            except OSError:
                raise changed(path) from None
            stamps[path] = new = Stamp.of(status)
            if new == old:
                continue
            if new.size != old.size or self._digest(path, new) != self._digests[path]:
                raise changed(path)
            if not old.still_holds(path, status):
                disturbed.append(path)
        renewed = copy.copy(self)
        renewed.stamps = stamps
        return renewed, disturbed

    def _digest(self, path: Path, stamp: Stamp) -> bytes:
        header_bytes = self._header_bytes[path]
        span = max(stamp.size - header_bytes - _SAMPLE_BYTES, 0)
        with reading(path, stamp) as descriptor:
            digest = hashlib.sha256(os.pread(descriptor, header_bytes, 0))
            for number in range(_SAMPLES):
                offset = header_bytes + span * number // (_SAMPLES - 1)
                digest.update(os.pread(descriptor, _SAMPLE_BYTES, offset))
        return digest.digest()


def check_stamps(stamps: Mapping[str, Stamp]) -> None:
    """Raises ModelChangedError unless each path still leads to the file that had its stamp."""
    for path, stamp in stamps.items():
        with reading(Path(path), stamp):
            pass


@contextlib.contextmanager
def reading(path: Path, stamp: Stamp | None) -> Iterator[int]:
    """Gives a descriptor of the file, and afterwards checks that what was read from it had `stamp`."""
    try:
        with path.open("rb", buffering=0) as file:
            yield file.fileno()
            if stamp is not None:
                stamp.check(path, file.fileno())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


def changed(path: Path) -> ModelChangedError:
    """Returns the error for a file that changed while it was in use."""
    return ModelChangedError(
        f"{path} changed while it was in use; put the old file back, or start again to use the new one"
    )


def _names(path: Path, status: os.stat_result) -> bool:
    """Returns whether `path` still leads to the file of `status`."""
    try:
        return os.path.samestat(path.stat(), status)
    except OSError:
        return False
