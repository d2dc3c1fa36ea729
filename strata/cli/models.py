"""`strata list`, `pull`, `show` and `rm` look after the models on disk."""

import argparse
import contextlib
import itertools
import math
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from strata import ModelError, OptionError
from strata._options import EngineOptions
from strata.cli.console import harmless
from strata.cli.flags import engine_options
from strata.cli.progress import for_engine, showing_progress
from strata.cli.signals import run_until_signal
from strata.cli.typed_history import history_path
from strata.engine.conversations.folder import conversations_dir, files_by_model
from strata.engine.opening.loading import ResolvedModel, resolve_model
from strata.engine.opening.sizing import with_size
from strata.weights.gguf_files.model_file import fingerprint_of, open_model
from strata.weights.hub import installed, names, records
from strata.weights.hub.installed import Installed, disk_bytes
from strata.weights.hub.resolve import is_on_hub

_Conversations = dict[bytes, list[Path]]  # by their model's fingerprint


def run(args: argparse.Namespace) -> None:
    try:
        lines = list({"list": _list, "pull": _pull, "show": _show, "rm": _remove}[args.command](args))
    except OSError as error:
        raise ModelError(f"cannot use {error.filename}: {error.strerror}") from None
    print(*map(harmless, lines), sep="\n")


def _list(args: argparse.Namespace) -> Iterator[str]:
    models, conversations = installed.installed(), files_by_model(conversations_dir())
    rows = [["NAME", "SIZE", "CONVERSATIONS", ""]]
    for model in models:
        remark = "unfinished" if not model.path else "" if model.path.exists() else "its file is gone"
        size = disk_bytes([*model.files, *model.companion_files])
        rows.append([", ".join(model.names), _size(size), _kept(_own(model, conversations)), remark])
    yield from _table(rows) if models else ["No model has been downloaded; try `strata pull MODEL`."]
    in_all = disk_bytes(path for model in models for path in (*model.files, *model.companion_files))
    yield f"\nModels take {_size(in_all)}. Kept conversations of all models: {_kept(_all(conversations))}."
    if args.settings.models:
        yield "\nIn the settings file:"
        yield from _table([[name, values["model"]] for name, values in args.settings.models.items()])


def _pull(args: argparse.Namespace) -> Iterator[str]:
    if not is_on_hub(args.model):
        raise OptionError(f"{args.model} is not a hub name; write hf:OWNER/REPO[:QUANT] or flash-next[:SIZE]")
    model = run_until_signal(partial(_resolved, args, None))
    yield f"{model.name} is ready, in {_size(disk_bytes(model.fingerprint.stamps))}: {model.file.path}"


def _show(args: argparse.Namespace) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="strata-show-", ignore_cleanup_errors=True) as hollow:
        model = run_until_signal(partial(_resolved, args, Path(hollow)))
        file, types = model.file, Counter[str]()
        for tensor in file.tensors.values():
            types[tensor.type.name] += tensor.nbytes
        weights = sum(math.prod(tensor.shape) for tensor in file.tensors.values())
        layers, experts = model.expert_shape
        chosen = file.integer(f"{file.architecture}.expert_used_count", 0)
        kept = files_by_model(conversations_dir()).get(model.fingerprint.digest, [])
        rows = [
            ["name", model.name],
            ["architecture", file.architecture],
            [
                "parameters",
                f"{weights / 1e9:.1f} billion" if weights >= 1e9 else f"{weights / 1e6:.1f} million",
            ],
            [
                "types",
                ", ".join(f"{name} {nbytes / types.total():.0%}" for name, nbytes in types.most_common(5)),
            ],
            ["experts", f"{chosen} of {experts} in each of {layers} layers" if layers else "none"],
            ["context", f"{model.trained_context:,} tokens"],
            ["chat template", "yes" if "tokenizer.chat_template" in file.metadata else "no"],
            ["draft layer", "yes" if model.draft_path else "no"],
            ["images", "yes" if model.mmproj_path else "no"],
            ["conversations", _kept(kept)],
            ["size", _size(disk_bytes(model.fingerprint.stamps))],
        ]
        for path in model.fingerprint.stamps:
            where = f"{path.name}, not downloaded" if path.is_relative_to(hollow) else str(path)
            rows.append(["file", f"{where} ({_size(disk_bytes([path]))})"])
    yield from _table(rows)


async def _resolved(args: argparse.Namespace, hollow: Path | None) -> ResolvedModel:
    with showing_progress() as report:
        options = EngineOptions(args.model, on_progress=for_engine(report), **engine_options(args))
        return await resolve_model(await with_size(options), hollow)


def _remove(args: argparse.Namespace) -> Iterator[str]:
    if not args.models and not args.conversations:
        raise OptionError("name a model that `strata list` shows, or give --conversations")
    models, conversations = installed.installed(), files_by_model(conversations_dir())
    listed = (args.settings.models.get(args.settings.listed(name), {"model": name}) for name in args.models)
    leaving = list(dict.fromkeys(_installed_as(each["model"], models) for each in listed))
    paths = installed.removable(leaving, [model for model in models if model not in leaving])
    spoken = (
        _all(conversations)
        if args.conversations
        else [path for each in leaving for path in _own(each, conversations)]
    )
    typed = [history_path()] * args.conversations
    freed = disk_bytes(path for path in (*paths, *spoken, *typed) if not path.is_symlink())
    if not args.dry_run:
        installed.remove(leaving, [*paths, *spoken, *typed])
    what = [model.names[0] for model in leaving]
    if spoken or args.conversations:
        what.append(f"{len(spoken)} kept conversation{'s' * (len(spoken) != 1)}")
    verb, frees = ("would remove", "would free") if args.dry_run else ("removed", "frees")
    yield f"{verb} {' and '.join(what)}, which {frees} {_size(freed)}"


def _installed_as(name: str, models: Sequence[Installed]) -> Installed:
    """Returns the one model that a name means. Without a size or QUANT, there must be only one."""
    spelled = name if is_on_hub(name) else names.PREFIX + name
    if Path(name).suffix == ".gguf" and not is_on_hub(name):
        raise OptionError(
            f"{name} is a file of your own; `strata rm` takes the names that `strata list` shows"
        )
    with contextlib.suppress(ModelError):
        family = f"{spelled.lower()}:"
        found = [
            model for model in models if any(f"{each.lower()}:".startswith(family) for each in model.names)
        ]
        # A bare short name stands for no size in particular.
        if ":" in spelled or not found:
            found = [model for model in models if records.record_of(spelled) in model.records] or found
        if len(found) == 1 and (":" in spelled or found[0].names[0].lower().startswith(family)):
            return found[0]
        if len(found) > 1:
            raise OptionError(f"{name} could be {' or '.join(model.names[0] for model in found)}; name one")
    raise ModelError(f"no model called {name} has been downloaded; see `strata list`")


def _own(model: Installed, conversations: _Conversations) -> list[Path]:
    """Returns a model's conversations, whether or not it ran with its draft layer and its vision tower."""
    if not (conversations and model.path):
        return []
    try:
        file = open_model(model.path)
        # In the order in which an engine has them.
        others = [
            open_model(path)
            for path in reversed(model.companion_files)
            if path.suffix == ".gguf" and path.exists()
        ]
        choices = (some for count in range(len(others) + 1) for some in itertools.combinations(others, count))
        return [
            path for some in choices for path in conversations.get(fingerprint_of(file, *some).digest, [])
        ]
    except ModelError:
        return []


def _all(conversations: _Conversations) -> list[Path]:
    return [path for paths in conversations.values() for path in paths]


def _kept(conversations: Sequence[Path]) -> str:
    return f"{len(conversations)}, in {_size(disk_bytes(conversations))}" if conversations else "none"


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e9:.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"


def _table(rows: Sequence[Sequence[str]]) -> Iterable[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
