"""Linux's calls on files and sockets: limits, locks, direct reads, and writes that appear only whole."""

import contextlib
import errno
import fcntl
import os
import resource
import socket
import struct
import termios
from collections.abc import Iterator
from pathlib import Path

_PARTIAL_SUFFIX = ".partial"


def descriptor_limit() -> int:
    """Returns how many descriptors this process may have open, which `ulimit -n` sets."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def unsent_bytes(connection: socket.socket) -> int:
    """Returns the bytes in Linux's queue that a socket's peer has yet to take, or 0 if Linux will not say."""
    try:
        return int(struct.unpack("i", fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)))[0])
    except OSError:  # a sandbox may lack this call
        return 0


def try_lock(descriptor: int) -> bool:
    """Locks an open file until it is closed, and returns False at once if another holds the lock."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def set_direct(descriptor: int, direct: bool = True) -> None:
    """Makes a file's reads bypass the page cache (O_DIRECT), or use it again. A refusal raises EINVAL."""
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT if direct else 0)


def read_at_least(descriptor: int, start: int, needed: int, into: memoryview) -> None:
    """Reads from `start` into a buffer until it has `needed` bytes or more. Raises EOFError if it cannot."""
    done = 0
    while done < needed:
        count = os.preadv(descriptor, [into[done:]], start + done)
        done += count
        # Reading on from an unaligned end of file would look like a refusal of O_DIRECT.
        if done < needed and (count == 0 or start + done >= os.fstat(descriptor).st_size):
            raise EOFError


def drop_cached(descriptor: int, start: int, nbytes: int) -> None:
    """Drops a range of a file from the page cache."""
    os.posix_fadvise(descriptor, start, nbytes, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def whole_file(target: Path, mode: int = 0o666) -> Iterator[Path]:
    """Gives the path of an empty file, which replaces `target` if the block ends without an error.

    The file has no name meanwhile, so even a killed process leaves nothing. NFS, exFAT and some others
    cannot do that. There it is TARGET.partial, which the next attempt takes over.
    """
    partial = target.with_name(target.name + _PARTIAL_SUFFIX)
    try:
        descriptor, is_named = os.open(target.parent, os.O_TMPFILE | os.O_RDWR, mode), False
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        descriptor, is_named = _take_over(partial, mode), True
    try:
        path = partial if is_named else Path(f"/proc/self/fd/{descriptor}")
        yield path
        os.fsync(descriptor)
        if not is_named:  # a link cannot replace a file, but a rename can
            partial.unlink(missing_ok=True)
            # Python follows the symbolic link only if it is given a folder, which an absolute path ignores.
            os.link(path, partial, src_dir_fd=descriptor)
            is_named = True
        partial.replace(target)
    except BaseException:
        if is_named:
            partial.unlink(missing_ok=True)
        raise
    finally:
        os.close(descriptor)


def remove_leftovers(folder: Path) -> None:
    """Removes the unfinished files of killed processes. Nobody may be writing to `folder`."""
    for leftover in folder.glob(f"*{_PARTIAL_SUFFIX}"):
        leftover.unlink()


def _take_over(partial: Path, mode: int) -> int:
    """Opens, locks and empties a named partial file, and returns its descriptor."""
    descriptor = os.open(partial, os.O_CREAT | os.O_RDWR, mode)
    if not try_lock(descriptor):
        os.close(descriptor)
        raise OSError(errno.EBUSY, "another process is writing it")
    os.ftruncate(descriptor, 0)
    return descriptor
