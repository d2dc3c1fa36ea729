"""Tracks and removes the files that Strata has brought into the hub's cache, which other tools share.

There a file is a link in `models--OWNER--REPO/snapshots/REVISION` to a blob, which other links may share.
All here blocks.
"""

import contextlib
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal

import msgspec

from strata.linux.files import whole_file

IN_SNAPSHOT = re.compile(r"(?P<repository>.*/models--[^/]+)/snapshots/(?P<revision>[0-9a-f]{40})/.+")
NOTE_SUFFIX = ".fetching"


class _Note(msgspec.Struct):
    """The weights that the cache lacked when a download began. It lasts until the model is ready."""

    version: Literal[1]
    files: list[str]


def note_fetching(note: Path, files: Iterable[Path]) -> None:
    """Adds those of `files` that are not there yet to a note."""
    if lacking := {path for path in files if not path.exists()}:
        with whole_file(note) as partial:
            partial.write_bytes(msgspec.json.encode(_Note(1, sorted(map(str, lacking | {*noted(note)})))))


def noted(note: Path) -> list[Path]:
    """Returns the files in a note, if there is one."""
    try:
        files = msgspec.json.decode(note.read_bytes(), type=_Note).files
    except (OSError, msgspec.DecodeError):
        return []
    return [Path(name) for name in files if IN_SNAPSHOT.fullmatch(name)]


def discard_noted(note: Path) -> None:
    """Removes the weights of a checkpoint that was fetched only to be converted."""
    with contextlib.suppress(OSError):  # the conversion is good all the same
        for path in with_own_blobs(noted(note)):
            path.unlink(missing_ok=True)
        note.unlink(missing_ok=True)


def repository_of(path: Path) -> Path | None:
    """Returns the folder of the repository to which a file in the cache belongs."""
    match = IN_SNAPSHOT.fullmatch(str(path))
    return Path(match["repository"]) if match else None


def with_own_blobs(files: Collection[Path]) -> list[Path]:
    """Returns those of `files` that exist, and then the blobs to which no other file links."""
    found, blobs = [path for path in files if os.path.lexists(path)], set()
    for repository in set(filter(None, map(repository_of, found))):
        links = [path for path in (repository / "snapshots").rglob("*") if path.is_symlink()]
        own = {link.resolve() for link in links if link in files}
        own -= {link.resolve() for link in links if link not in files}
        blobs |= {blob for blob in own if blob.parent == (repository / "blobs").resolve() and blob.exists()}
    return found + sorted(blobs)
