"""Lists and removes the models that Strata has downloaded or converted. All here blocks."""

import contextlib
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from strata._errors import ModelError
from strata.linux.files import try_lock
from strata.weights.gguf_files import added_settings
from strata.weights.gguf_files.model_file import shard_names
from strata.weights.hub import hub_cache, published, records


@dataclass(frozen=True)
class Installed:
    """A model on disk, under all the names that have stood for it."""

    records: tuple[Path, ...]
    path: Path | None  # its first file; None if its download is unfinished
    files: tuple[Path, ...]
    companions: tuple[Path, ...]  # the records of its vision tower and draft layer, which others may share

    @property
    def names(self) -> list[str]:
        return [records.name_of(record) for record in self.records]

    @property
    def companion_files(self) -> list[Path]:
        return [path for record in self.companions for path in _files_of(record)]


def installed() -> list[Installed]:
    """Returns every model that has a record, or whose download has begun."""
    begun = records.models_dir().glob(f"*/*/*{hub_cache.NOTE_SUFFIX}")
    found = {
        *records.models_dir().glob(f"*/*/*{records.SUFFIX}"),
        *(each.with_suffix(records.SUFFIX) for each in begun),
    }
    by_file: dict[Path, list[Path]] = {}
    for record in sorted(filter(records.is_of_model, found)):
        by_file.setdefault(_target(record) or record, []).append(record)
    models = (
        Installed(tuple(own), _target(own[0]), tuple(_files_of(own[0])), _companions(own))
        for own in by_file.values()
    )
    return sorted(models, key=lambda model: model.names)


def disk_bytes(files: Iterable[Path]) -> int:
    """Returns the size of files, in which those that are one file count once."""
    sizes = {}
    for path in files:
        with contextlib.suppress(OSError):
            status = path.stat()
            sizes[status.st_dev, status.st_ino] = status.st_size
    return sum(sizes.values())


def removable(leaving: Collection[Installed], staying: Collection[Installed]) -> list[Path]:
    """Returns the paths that go with some models. What another model or link needs stays."""
    kept = {record for model in staying for record in model.companions}
    own = {record for model in leaving for record in (*model.records, *model.companions)} - kept
    needed = {path for model in staying for path in (*model.files, *model.companion_files)}
    paths = hub_cache.with_own_blobs({path for record in own for path in _files_of(record)} - needed)
    for record in own:
        paths += [record, record.with_suffix(hub_cache.NOTE_SUFFIX)]
        if repository := hub_cache.repository_of(_target(record) or record):
            paths.append(records.ref_of(record, repository))
    return [path for path in paths if os.path.lexists(path)]


def remove(models: Iterable[Installed], paths: Iterable[Path]) -> None:
    """Removes the paths, unless one of the models is being fetched."""
    with contextlib.ExitStack() as locks:
        for folder in {model.records[0].parent for model in models}:
            if not try_lock(locks.enter_context((folder / "lock").open("ab")).fileno()):
                raise ModelError(f"another process is fetching {folder.name}; stop it, or wait for it")
        for path in paths:
            path.unlink(missing_ok=True)


def _target(record: Path) -> Path | None:
    try:
        return Path(os.fsdecode(record.read_bytes()))
    except FileNotFoundError:
        return None


def _files_of(record: Path) -> list[Path]:
    """Returns the files that a record stands for, or what there is of its download."""
    files = hub_cache.noted(record.with_suffix(hub_cache.NOTE_SUFFIX))
    for repository in set(filter(None, map(hub_cache.repository_of, files))):
        files += repository.glob("blobs/*.partial")
    if (path := _target(record)) is None:
        tower = records.tower_conversion(record.parent, records.repo_of(record))  # made with its model
        return files + [tower] * (record == records.file_record(records.repo_of(record), records.MMPROJ))
    if not records.is_conversion(path):
        return files + [path.with_name(name) for name in shard_names(path.name)]
    # A cache that was copied has records of the original's files.
    return files + [path, added_settings.path_for(path)] * (path.parent.resolve() == record.parent.resolve())


def _companions(own: list[Path]) -> tuple[Path, ...]:
    companions = [records.file_record(records.repo_of(own[0]), records.MMPROJ)]
    if any(published.has_draft(records.name_of(record)) for record in own):
        companions.append(records.file_record(*published.DRAFT))
    return tuple(companions)
