"""Finds the GGUF file of a draft layer: given, converted from upstream Strata's directory, or published."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from strata._errors import ModelError
from strata._paths import cache_dir
from strata.linux.files import remove_leftovers
from strata.weights.draft_layers import draft_convert, draft_layout
from strata.weights.draft_layers.draft_layout import ARCHITECTURE, DraftError, MismatchError
from strata.weights.gguf_files.model_file import ModelFile, is_sound
from strata.weights.gguf_files.writing import check_room, write_gguf
from strata.weights.hub import published, resolve

_FORMAT = 1  # raise it when a directory would convert to other bytes than before

_Progress = Callable[[str, int, int], None]


def resolve_draft(
    given: str | os.PathLike[str],
    model: ModelFile,
    progress: _Progress | None = None,
    *,
    chunk_bytes: int = 1 << 20,
) -> Path:
    """Returns the draft GGUF for `given`: itself, or for a directory a conversion that is kept. This blocks.

    `progress("convert", done, total)` counts bytes, and may raise to abort. Dense weights are copied about
    `chunk_bytes` at a time.
    """
    path = resolve.local_path(given)
    if not os.path.isdir(path):  # noqa: PTH112 (Path's own can raise)
        return path
    if model.architecture != ARCHITECTURE:
        raise ModelError(
            f"a draft folder such as {path} serves only Qwen3.8-Flash-Next, which {model.path} is not; "
            "leave out --mtp, or give it a draft GGUF"
        )
    folder = cache_dir().absolute() / "drafts"
    try:
        return _converted(path, model, folder, progress or _ignore, chunk_bytes)
    except MismatchError as error:
        raise ModelError(f"{path} does not suit {model.path}: {error}; give this model's draft") from None
    except DraftError as error:
        raise ModelError(f"in {path}, {error}; make or copy the folder again, or give a draft GGUF") from None
    except OSError as error:
        raise ModelError(f"cannot use {folder}: {error.strerror}; make room, or set STRATA_CACHE") from None


def published_draft(
    model: str | os.PathLike[str], progress: _Progress | None = None, hollow: Path | None = None
) -> Path | None:
    """Returns the draft GGUF that goes with a short name, downloaded if it is not cached. This blocks."""
    # As in `resolve.resolve`, a file comes before a name.
    if not isinstance(model, str) or not published.has_draft(model) or os.path.isfile(model):  # noqa: PTH113
        return None
    repository, name = published.DRAFT
    return resolve.fetch_file(repository, name, progress or _ignore, hollow)


def _converted(
    directory: Path, model: ModelFile, folder: Path, progress: _Progress, chunk_bytes: int
) -> Path:
    """Returns the cached conversion of a directory, which is made first if it is missing or out of date."""
    files = draft_convert.survey(directory)
    keys, outputs = draft_convert.describe(directory, files, model, chunk_bytes)
    stamps = _stamps(files.values())
    source = _head_stamp(model) if draft_layout.VOCABULARY in files else None
    pair = _digest(directory.resolve(), model.path.resolve())
    target = folder / f"{pair}-{_digest(_FORMAT, stamps, source, _listed(keys))}.gguf"
    if is_sound(target):
        return target

    def report(done: int, total: int) -> None:
        progress("convert", done, total)
        if done == total and _stamps(draft_convert.survey(directory).values()) != stamps:
            raise ModelError(f"{directory} changed while it was being converted; start again")

    with resolve.locked(folder, progress, "convert"):
        if not is_sound(target):
            remove_leftovers(folder)
            for outdated in folder.glob(f"{pair}-*"):  # what these two paths gave before: a gigabyte each
                outdated.unlink()
            check_room(folder, outputs)
            write_gguf(target, ARCHITECTURE, keys, outputs, report)
    return target


def _stamps(files: Iterable[os.stat_result]) -> list[tuple[int, ...]]:
    """Returns what tells these files from changed ones.

    Hashing a gigabyte would slow every start. A copy can keep the mtime, but not the ctime.
    """
    return [(file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for file in files]


def _head_stamp(model: ModelFile) -> object:
    head = draft_layout.head(model)
    try:
        return _stamps([head.path.stat()]), head.offset
    except OSError as error:
        raise ModelError(f"cannot read {head.path}: {error.strerror}; start again") from None


def _listed(keys: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(key, value.tolist() if isinstance(value, np.ndarray) else value) for key, value in keys.items()]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _ignore(phase: str, done: int, total: int) -> None:
    pass
