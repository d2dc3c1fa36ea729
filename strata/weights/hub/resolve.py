"""Turns what the user calls a model, a path, `hf:owner/repo[:quant]` or a short name, into a local file."""

import contextlib
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from strata._deadlines import Countdown
from strata._errors import ModelError
from strata.linux.files import remove_leftovers, try_lock
from strata.weights.conversion.checkpoint import INDEX_FILE, SINGLE_FILE, weight_files
from strata.weights.conversion.config import (
    CONFIG_FILE,
    GENERATION_FILE,
    has_tower,
    language_config,
    sampling_keys,
)
from strata.weights.conversion.convert import DEFAULT_QUANT, QUANTS, check_convertible, check_quant, convert
from strata.weights.conversion.towers import PROCESSOR_FILE, convert_tower
from strata.weights.conversion.vocabulary import TOKENIZER_FILES, USUAL_TOKENIZER_FILES
from strata.weights.gguf_files import added_settings
from strata.weights.gguf_files.model_file import ModelFile, is_sound, is_truncated, open_model, shard_names
from strata.weights.hub import choice, names, published
from strata.weights.hub.client import POLL_SECONDS, Repository
from strata.weights.hub.hub_cache import IN_SNAPSHOT, NOTE_SUFFIX, discard_noted
from strata.weights.hub.records import MMPROJ, file_record, is_conversion, record_of, ref_of, tower_conversion

_log = logging.getLogger(__name__)

_LOCK_SECONDS = 12 * 3600  # another process may be downloading 100 GB

_Progress = Callable[[str, int, int], None]


class _NoMmprojError(Exception):
    """A repository has no vision tower that Strata can use."""


def resolve(
    model: str | os.PathLike[str], *, progress: _Progress | None = None, hollow: Path | None = None
) -> Path:
    """Returns the GGUF file for `model`, downloaded and converted if it is not cached. This blocks.

    `progress(phase, done, total)` counts bytes for "download" and "convert"; `total` is 0 while it
    is unknown. It is called often, even when nothing moves, and may raise to abort. Given the folder
    `hollow`, a model that is not cached is put there without its weights.
    """
    if not is_on_hub(model):
        return _model_in(local_path(model))
    record, report = record_of(str(model)), progress or _ignore
    repo, quant = names.parse(names.spelled_out(str(model)))
    path = _recall_or(lambda: _fetch(repo, quant, record, report, hollow), record, report, hollow)
    if is_conversion(path) and not (hollow and path.is_relative_to(hollow)):
        with contextlib.suppress(OSError):  # a cache that is read-only still serves
            if added_settings.is_due(path):
                _add_lost_settings(repo, path, report)
    return path


def is_on_hub(model: str | os.PathLike[str]) -> bool:
    """Says whether a model is named by its repository or a short name. A file of that name comes first."""
    if not isinstance(model, str) or os.path.isfile(model):  # noqa: PTH113 (Path's own can raise)
        return _is_hub_name(model)
    return _is_hub_name(names.spelled_out(model))


def shown_name(model: str | os.PathLike[str], file: ModelFile) -> str:
    """Returns a name by which the user will know a model."""
    if is_on_hub(model):
        return names.of_hub_model(str(model))
    return names.of_file(file.path, file.text("general.name", ""))


def resolve_mmproj(model: str, progress: _Progress, hollow: Path | None = None) -> Path | None:
    """Returns the mmproj file of a name's repository, if it has one, fetched or converted. This blocks.

    That it has none is noted too, so that a second start needs no network.
    """
    repo, _ = names.parse(names.spelled_out(model))
    record = file_record(repo, MMPROJ)
    if os.path.exists(none := record.with_suffix(".none")):  # noqa: PTH110 (Path's own can raise)
        return None
    try:
        return _recall_or(lambda: _fetch_mmproj(repo, record, progress, hollow), record, progress, hollow)
    except _NoMmprojError:
        with contextlib.suppress(OSError):
            none.touch()
        return None


def check_name(model: str) -> None:
    """Refuses what `resolve` is sure not to find. This uses no network."""
    if is_on_hub(model):
        record_of(model)
    elif not os.path.exists(local_path(model)):  # noqa: PTH110 (Path's own can raise)
        raise ModelError(f"cannot find {model}; give the path of a .gguf file, hf:OWNER/REPO or flash-next")


def fetch_file(repo: str, name: str, progress: _Progress, hollow: Path | None = None) -> Path:
    """Returns one file of a repository, downloaded if it is not cached. This blocks."""
    record = file_record(repo, name)
    return _recall_or(
        lambda: Repository(repo, progress, hollow).download([name]) / name, record, progress, hollow
    )


def downloaded_sizes(name: str) -> list[str]:
    """Lists the sizes of a short name that are whole in the cache. This blocks, but uses no network."""
    found = []
    for size in published.sizes_of(name):
        with contextlib.suppress(OSError):  # `resolve` says what is wrong with the cache
            if _recall(record_of(f"{name}:{size}")):
                found.append(size)
    return found


def fetch_checkpoint(
    model: str | os.PathLike[str], *, progress: _Progress | None = None, note: Path | None = None
) -> Path:
    """Returns the safetensors folder for `model`, which is a folder or a hub name. This blocks.

    Weights that have to be downloaded are added to `note`.
    """
    if not is_on_hub(model):
        return local_path(model)
    repo, quant = names.parse(names.spelled_out(str(model)))
    if quant:
        raise ModelError(f"a checkpoint has no quantisation to choose; write hf:{repo}")
    repository = Repository(repo, progress or _ignore)
    if not _has_checkpoint(repository):
        raise ModelError(
            repository.failure
            or f"hf:{repo} has no {SINGLE_FILE} to convert; if it has GGUF files, serve it as it is"
        )
    return _download_checkpoint(repository, note)


@contextlib.contextmanager
def borrowed_checkpoint(model: str, progress: _Progress) -> Iterator[Path]:
    """Gives what `fetch_checkpoint` does. If the block succeeds, weights fetched for it are removed."""
    if not is_on_hub(model):
        yield local_path(model)
        return
    note = record_of(model).with_suffix(NOTE_SUFFIX)
    with _using(note.parent), locked(note.parent, progress, "download"):
        yield fetch_checkpoint(model, progress=progress, note=note)
        discard_noted(note)


def local_path(model: str | os.PathLike[str]) -> Path:
    """Returns a path with its `~` expanded."""
    return Path(os.path.expanduser(model))  # noqa: PTH111 (Path's own raises on an unknown ~user)


def _model_in(path: Path) -> Path:
    """Returns the one model in a folder or its subfolders. Any other path is returned as it is."""
    if not os.path.isdir(path):  # noqa: PTH112 (Path's own can raise)
        return path
    files = (str(each.relative_to(path)) for pattern in ("*.gguf", "*/*.gguf") for each in path.glob(pattern))
    models = choice.gguf_models(name for name in files if not Path(name).name.startswith("."))
    if len(models) > 1:
        raise ModelError(f"{path} holds several models, such as {' and '.join(models[:2])}; name one")
    return path / models[0] if models else path


def _is_hub_name(model: str | os.PathLike[str]) -> bool:
    return isinstance(model, str) and model.startswith(names.PREFIX)


def _ignore(phase: str, done: int, total: int) -> None:
    pass


def _recall(record: Path) -> Path | None:
    """Returns the file that a record names, unless it is gone or has to be fetched again."""
    if not record.exists():
        return None
    path = Path(os.fsdecode(record.read_bytes()))
    if is_conversion(path):
        return path if is_sound(path) else None
    shards = [path.parent / name for name in shard_names(path.name)]
    return path if all(shard.is_file() and not is_truncated(shard) for shard in shards) else None


def _recall_or(fetch: Callable[[], Path], record: Path, progress: _Progress, hollow: Path | None) -> Path:
    """Returns the file that a record names, or else fetches it, under a lock, and notes it."""
    with _using(record.parent):
        if hollow:
            return _recall(record) or fetch()
        if not (path := _recall(record)):
            with locked(record.parent, progress, "download"):
                path = _recall(record) or fetch()
                record.write_bytes(os.fsencode(path))
                note = record.with_suffix(NOTE_SUFFIX)
                if is_conversion(path):
                    discard_noted(note)
                note.unlink(missing_ok=True)
    _protect_from_pruning(path, record)
    return path


@contextlib.contextmanager
def _using(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot use {folder}: {error.strerror}; set STRATA_CACHE") from None


def _protect_from_pruning(path: Path, record: Path) -> None:
    """Gives the file's revision a ref of our own in the hub's cache.

    `hf cache prune` deletes revisions that have none, and `main` moves on whenever a tool sees a newer one.
    """
    if not (match := IN_SNAPSHOT.fullmatch(str(path))):
        return
    ref = ref_of(record, Path(match["repository"]))
    with contextlib.suppress(OSError):  # a cache that is read-only cannot be pruned either
        if not ref.exists() or ref.read_text() != match["revision"]:
            ref.parent.mkdir(exist_ok=True)
            ref.write_text(match["revision"])


def _fetch(repo: str, quant: str | None, record: Path, progress: _Progress, hollow: Path | None) -> Path:
    """Downloads a repository's GGUF, or converts its checkpoint if none suits. Returns the first file."""
    folder, note = record.parent, record.with_suffix(NOTE_SUFFIX)
    conversion = folder / f"{folder.name}-{(quant or DEFAULT_QUANT).upper()}.gguf"
    if is_sound(conversion):  # made under another spelling of the name, such as without `:Q8_0`
        return conversion
    if conversion.exists():
        _log.warning("%s is damaged, so it is converted again", conversion)

    repository = Repository(repo, progress, hollow)
    models = choice.gguf_models(repository.sizes)
    if _has_checkpoint(repository) and (
        not models or (quant and quant.upper() in QUANTS and not choice.matching(models, quant))
    ):
        return _convert(repository, conversion, quant or DEFAULT_QUANT, note, progress)

    if not models:
        raise ModelError(
            repository.failure
            or f"hf:{repo} has neither GGUF files nor {SINGLE_FILE}; use another repository"
        )
    if repository.failure and quant and not choice.matching(models, quant):
        raise ModelError(repository.failure)
    first = choice.choose(models, quant, repo)
    return repository.download(shard_names(first), note) / first


def _fetch_mmproj(repo: str, record: Path, progress: _Progress, hollow: Path | None) -> Path:
    """Downloads a repository's mmproj file, or converts the tower of its checkpoint."""
    conversion = tower_conversion(hollow or record.parent, repo)
    if is_sound(conversion):  # made together with the model
        return conversion
    repository = Repository(repo, progress, hollow)
    if name := choice.choose_mmproj(repository.sizes, names.PREFIX + repo):
        return repository.download([name]) / name
    if _has_checkpoint(repository) and has_tower(repository.download([CONFIG_FILE])):
        source = _download_checkpoint(repository, record.with_suffix(NOTE_SUFFIX))
        convert_tower(source, conversion, progress, hollow=bool(hollow))
        return conversion
    raise ModelError(repository.failure) if repository.failure else _NoMmprojError


def _convert(repository: Repository, conversion: Path, quant: str, note: Path, progress: _Progress) -> Path:
    """Converts a checkpoint, and its tower while the weights are at hand. Returns the model's file."""
    if repository.failure and quant.upper() not in QUANTS:  # the hub may have a GGUF file of that kind
        raise ModelError(repository.failure)
    quant = check_quant(quant)
    if repository.hollow:
        repository.hollow.mkdir(parents=True, exist_ok=True)
        conversion = repository.hollow / conversion.name
        convert(_download_checkpoint(repository), conversion, quant, name=repository.name, hollow=True)
        return conversion
    remove_leftovers(conversion.parent)
    source = _download_checkpoint(repository, note)
    conversion.unlink(missing_ok=True)
    added_settings.forget(conversion)
    convert(source, conversion, quant, progress=progress, name=repository.name)
    added_settings.store(conversion, {}, complete=not repository.failure)
    if has_tower(source) and not is_sound(tower := tower_conversion(conversion.parent, repository.name)):
        with contextlib.suppress(ModelError):  # whoever wants the tower tries again, and is told
            convert_tower(source, tower, progress)
    return conversion


def _add_lost_settings(repo: str, conversion: Path, progress: _Progress) -> None:
    """Looks up what an earlier conversion may have dropped. It costs two small files, and no weights."""
    keys: added_settings.Keys = {}
    try:
        repository = Repository(repo, progress)
        source = repository.download([CONFIG_FILE, *_present(repository, GENERATION_FILE)])
        config = language_config(source)
        keys |= sampling_keys(source)
        if config.attention_window:
            architecture = open_model(conversion).architecture
            keys[f"{architecture}.attention.sliding_window"] = config.attention_window
        failure = repository.failure
    except ModelError as error:
        failure = str(error)
    if failure:
        _log.warning("%s may lack its checkpoint's sampling or sliding window: %s", conversion, failure)
    added_settings.store(conversion, keys, complete=not failure)


def _has_checkpoint(repository: Repository) -> bool:
    return bool(_present(repository, SINGLE_FILE, INDEX_FILE))


def _present(repository: Repository, *names: str) -> list[str]:
    return [name for name in names if name in repository.sizes]


def _download_checkpoint(repository: Repository, note: Path | None = None) -> Path:
    """Downloads the small files, and then the weights if the model can be converted. Returns the folder."""
    small = [
        CONFIG_FILE,
        *_present(repository, INDEX_FILE, GENERATION_FILE, PROCESSOR_FILE, *TOKENIZER_FILES),
    ]
    if repository.failure:  # a tokenizer that is not in the cache may just not have been downloaded
        small += USUAL_TOKENIZER_FILES
    source = repository.download(small)
    check_convertible(source, names.PREFIX + repository.name)
    weights = weight_files(source)
    # Offline, the folder must hold all the files, although several revisions may be cached.
    return repository.download(small + weights if repository.failure else weights, note)


@contextlib.contextmanager
def locked(folder: Path, progress: _Progress, phase: str) -> Iterator[None]:
    """Let one process at a time fill `folder`. The lock goes when its holder does."""
    folder.mkdir(parents=True, exist_ok=True)
    countdown = Countdown(_LOCK_SECONDS)
    with (folder / "lock").open("ab") as file:
        for attempt in itertools.count():
            if try_lock(file.fileno()):
                break
            if attempt == 0:
                _log.warning("waiting for another process to %s %s", phase, folder.name)
            if not countdown.left():
                raise ModelError(f"another process holds {file.name}; stop it and start again")
            progress(phase, 0, 0)
            time.sleep(POLL_SECONDS)
        yield
