"""Turns what the user calls a model, a path, `hf:owner/repo[:quant]` or a short name, into a local file."""

import contextlib
import itertools
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import quote

from strata._deadlines import Countdown
from strata._errors import ModelError
from strata._paths import cache_dir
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
from strata.weights.gguf_files.model_file import is_sound, is_truncated, open_model, shard_names
from strata.weights.hub import choice, published
from strata.weights.hub.client import POLL_SECONDS, Repository

_log = logging.getLogger(__name__)

_PREFIX = "hf:"
_HUB_NAME = re.compile(r"hf:(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::([\w./+-]{1,200}))?", re.ASCII)
_IN_SNAPSHOT = re.compile(r"(?P<repository>.*/models--[^/]+)/snapshots/(?P<revision>[0-9a-f]{40})/.+")
_LOCK_SECONDS = 12 * 3600  # another process may be downloading 100 GB

_Progress = Callable[[str, int, int], None]


class _NoMmprojError(Exception):
    """A repository has no vision tower that Strata can use."""


def resolve(model: str | os.PathLike[str], *, progress: _Progress | None = None) -> Path:
    """Returns the GGUF file for `model`, downloaded and converted if it is not cached. This blocks.

    `progress(phase, done, total)` counts bytes for "download" and "convert"; `total` is 0 while it
    is unknown. It is called often, even when nothing moves, and may raise to abort.
    """
    model = _spelled_out(model)
    if not _is_hub_name(model):
        return local_path(model)
    repo, quant = _parse(str(model))
    record, report = _record(repo, quant), progress or _ignore
    path = _recall_or(lambda: _fetch(repo, quant, record.parent, report), record, report)
    if _is_conversion(path):
        with contextlib.suppress(OSError):  # a cache that is read-only still serves
            if added_settings.is_due(path):
                _add_lost_settings(repo, path, report)
    return path


def is_on_hub(model: str | os.PathLike[str]) -> bool:
    """Says whether a model is named by its repository, or by a short name, rather than by its file."""
    return _is_hub_name(_spelled_out(model))


def resolve_mmproj(model: str, progress: _Progress) -> Path | None:
    """Returns the mmproj file of a name's repository, if it has one, fetched or converted. This blocks.

    That it has none is noted too, so that a second start needs no network.
    """
    repo, _ = _parse(str(_spelled_out(model)))
    record = _record(repo, "file:mmproj")
    if os.path.exists(none := record.with_suffix(".none")):  # noqa: PTH110 (Path's own can raise)
        return None
    try:
        return _recall_or(lambda: _fetch_mmproj(repo, record.parent, progress), record, progress)
    except _NoMmprojError:
        with contextlib.suppress(OSError):
            none.touch()
        return None


def check_name(model: str) -> None:
    """Refuses what `resolve` is sure not to find. This uses no network."""
    if _is_hub_name(name := _spelled_out(model)):
        _parse(str(name))
    elif not os.path.exists(local_path(name)):  # noqa: PTH110 (Path's own can raise)
        raise ModelError(f"cannot find {model}; give the path of a .gguf file, hf:OWNER/REPO or flash-next")


def fetch_file(repo: str, name: str, progress: _Progress) -> Path:
    """Returns one file of a repository, downloaded if it is not cached. This blocks."""
    record = _record(repo, f"file:{name}")  # no QUANT has a colon
    return _recall_or(lambda: Repository(repo, progress).download([name]) / name, record, progress)


def downloaded_sizes(name: str) -> list[str]:
    """Lists the sizes of a short name that are whole in the cache. This blocks, but uses no network."""
    found = []
    for size in published.sizes_of(name):
        with contextlib.suppress(OSError):  # `resolve` says what is wrong with the cache
            if _recall(_record(*_parse(str(published.hub_name(f"{name}:{size}"))))):
                found.append(size)
    return found


def fetch_checkpoint(model: str | os.PathLike[str], *, progress: _Progress | None = None) -> Path:
    """Returns the safetensors folder for `model`, which is a folder or `hf:owner/repo`. This blocks."""
    if not _is_hub_name(model):
        return local_path(model)
    repo, quant = _parse(str(model))
    if quant:
        raise ModelError(f"a checkpoint has no quantisation to choose; write hf:{repo}")
    repository = Repository(repo, progress or _ignore)
    if not _has_checkpoint(repository):
        raise ModelError(
            repository.failure
            or f"hf:{repo} has no {SINGLE_FILE} to convert; if it has GGUF files, serve it as it is"
        )
    return _download_checkpoint(repository)


def local_path(model: str | os.PathLike[str]) -> Path:
    """Returns a path with its `~` expanded."""
    return Path(os.path.expanduser(model))  # noqa: PTH111 (Path's own raises on an unknown ~user)


def _spelled_out(model: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """Turns a short name into a hub name, unless a file has that name."""
    if isinstance(model, str) and re.match(r"https?://", model):
        raise ModelError(
            "a model is not fetched by its URL; write hf:OWNER/REPO[:QUANT], or download it first"
        )
    if isinstance(model, str) and not os.path.isfile(model):  # noqa: PTH113 (Path's own can raise)
        return published.hub_name(model) or model
    return model


def _is_hub_name(model: str | os.PathLike[str]) -> bool:
    return isinstance(model, str) and model.startswith(_PREFIX)


def _parse(model: str) -> tuple[str, str | None]:
    match = _HUB_NAME.fullmatch(model.strip())
    if match is None:
        raise ModelError(f"{model!r} is not a model's name; write hf:OWNER/REPO or hf:OWNER/REPO:QUANT")
    return match[1], match[2]


def _ignore(phase: str, done: int, total: int) -> None:
    pass


def _record(repo: str, quant: str | None) -> Path:
    """Returns the file that notes what a name last stood for, so that a second start needs no network."""
    name = quote(quant.upper() if quant else "default", safe="")
    return cache_dir().absolute() / "models" / repo / f"{name}.path"


def _is_conversion(path: Path) -> bool:
    """Returns whether a file that a name stands for is our own, rather than a download in the hub's cache."""
    return not _IN_SNAPSHOT.fullmatch(str(path))


def _recall(record: Path) -> Path | None:
    """Returns the file that a record names, unless it is gone or has to be fetched again."""
    if not record.exists():
        return None
    path = Path(os.fsdecode(record.read_bytes()))
    if _is_conversion(path):
        return path if is_sound(path) else None
    shards = [path.parent / name for name in shard_names(path.name)]
    return path if all(shard.is_file() and not is_truncated(shard) for shard in shards) else None


def _recall_or(fetch: Callable[[], Path], record: Path, progress: _Progress) -> Path:
    """Returns the file that a record names, or else fetches it, under a lock, and notes it."""
    try:
        if not (path := _recall(record)):
            with locked(record.parent, progress, "download"):
                path = _recall(record) or fetch()
                record.write_bytes(os.fsencode(path))
    except OSError as error:
        raise ModelError(f"cannot use {record.parent}: {error.strerror}; set STRATA_CACHE") from None
    _protect_from_pruning(path, record)
    return path


def _protect_from_pruning(path: Path, record: Path) -> None:
    """Gives the file's revision a ref of our own in the hub's cache.

    `hf cache prune` deletes revisions that have none, and `main` moves on whenever a tool sees a newer one.
    """
    if not (match := _IN_SNAPSHOT.fullmatch(str(path))):
        return
    ref = Path(match["repository"], "refs", f"strata-{record.stem}")
    with contextlib.suppress(OSError):  # a cache that is read-only cannot be pruned either
        if not ref.exists() or ref.read_text() != match["revision"]:
            ref.parent.mkdir(exist_ok=True)
            ref.write_text(match["revision"])


def _fetch(repo: str, quant: str | None, folder: Path, progress: _Progress) -> Path:
    """Downloads a repository's GGUF, or converts its checkpoint if none suits. Returns the first file."""
    conversion = folder / f"{folder.name}-{(quant or DEFAULT_QUANT).upper()}.gguf"
    if is_sound(conversion):  # made under another spelling of the name, such as without `:Q8_0`
        return conversion
    if conversion.exists():
        _log.warning("%s is damaged, so it is converted again", conversion)

    repository = Repository(repo, progress)
    models = choice.gguf_models(repository.sizes)
    if _has_checkpoint(repository) and (
        not models or (quant and quant.upper() in QUANTS and not choice.matching(models, quant))
    ):
        _convert(repository, conversion, quant or DEFAULT_QUANT, progress)
        return conversion

    if not models:
        raise ModelError(
            repository.failure
            or f"hf:{repo} has neither GGUF files nor {SINGLE_FILE}; use another repository"
        )
    if repository.failure and quant and not choice.matching(models, quant):
        raise ModelError(repository.failure)
    first = choice.choose(models, quant, repo)
    return repository.download(shard_names(first)) / first


def _fetch_mmproj(repo: str, folder: Path, progress: _Progress) -> Path:
    """Downloads a repository's mmproj file, or converts the tower of its checkpoint."""
    repository = Repository(repo, progress)
    if name := choice.choose_mmproj(repository.sizes, _PREFIX + repo):
        return repository.download([name]) / name
    if _has_checkpoint(repository) and has_tower(repository.download([CONFIG_FILE])):
        convert_tower(
            _download_checkpoint(repository), conversion := folder / f"mmproj-{folder.name}.gguf", progress
        )
        return conversion
    raise ModelError(repository.failure) if repository.failure else _NoMmprojError


def _convert(repository: Repository, conversion: Path, quant: str, progress: _Progress) -> None:
    if repository.failure and quant.upper() not in QUANTS:  # the hub may have a GGUF file of that kind
        raise ModelError(repository.failure)
    quant = check_quant(quant)
    remove_leftovers(conversion.parent)
    source = _download_checkpoint(repository)
    conversion.unlink(missing_ok=True)
    added_settings.forget(conversion)
    convert(source, conversion, quant, progress=progress, name=repository.name)
    added_settings.store(conversion, {}, complete=not repository.failure)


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


def _download_checkpoint(repository: Repository) -> Path:
    """Downloads the small files, and then the weights if the model can be converted. Returns the folder."""
    small = [
        CONFIG_FILE,
        *_present(repository, INDEX_FILE, GENERATION_FILE, PROCESSOR_FILE, *TOKENIZER_FILES),
    ]
    if repository.failure:  # a tokenizer that is not in the cache may just not have been downloaded
        small += USUAL_TOKENIZER_FILES
    source = repository.download(small)
    check_convertible(source, _PREFIX + repository.name)
    weights = weight_files(source)
    # Offline, the folder must hold all the files, although several revisions may be cached.
    return repository.download(small + weights if repository.failure else weights)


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
