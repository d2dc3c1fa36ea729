"""Reads the settings file, whose keys are the flags of `strata-serve`. Only `read_settings` does I/O."""

import argparse
import difflib
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from strata import OptionError

VERSION = 1
MAX_BYTES = 1 << 16
# The options that name a file, and so belong to one model.
PATHS = ("ple_gguf", "chat_template_file", "mtp", "mmproj", "expert_profile", "expert_profile_save")

_NAME = re.compile(r"[^\x00-\x1f\x7f]{1,256}")
_MOST_PARTS = 8  # of a model's name, between dots

Values = dict[str, Any]  # as in argparse's namespace
# Takes a key and its value, and says whether they are a model's. Raises OptionError.
Reader = Callable[[str, Any, bool], Values]


@dataclass(frozen=True)
class Settings:
    """What a settings file says. Each named model's values include its `model`."""

    defaults: Values = field(default_factory=dict)
    models: dict[str, Values] = field(default_factory=dict)
    first: str | None = None  # the model to start with, by any kind of name

    def listed(self, name: str) -> str | None:
        """Returns the file's own spelling of a model's name, if it lists that."""
        return next((each for each in self.models if each.lower() == name.lower()), None)


def choose_model(args: argparse.Namespace, settings: Settings, fallback: str) -> argparse.Namespace:
    """Returns the arguments for the model to start with. Their `others` has those for each other listed one.

    A flag wins over a model's table, and that over the top of the file. Flags that name a model's files, and
    its alias, are for the first model alone.
    """
    model = (settings.first or fallback) if args.model is None else args.model
    given = {name: value for name, value in vars(args).items() if value is not None and name != "model"}
    shared = {name: value for name, value in given.items() if name not in (*PATHS, "alias")}

    def merged(name: str | None, flags: Values) -> argparse.Namespace:
        own = settings.models[name] | {"alias": name} if name else {"model": model}
        return argparse.Namespace(**dict.fromkeys(vars(args)) | settings.defaults | own | flags)

    listed = settings.listed(model)
    first = merged(listed, given)
    first.others = [merged(name, shared) for name in settings.models if name != listed]
    return first


def default_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "strata", "config.toml").expanduser()


def read_settings(named: str | None, read: Reader) -> Settings:
    """Reads the file that was named, or else the default one if there is one."""
    path = default_path() if named is None else Path(os.path.expanduser(named))  # noqa: PTH111 (Path's can raise)
    try:
        if named is None and not path.exists():
            return Settings()
        if path.exists() and (not path.is_file() or path.stat().st_size > MAX_BYTES):
            raise OptionError(f"{path} is no settings file of up to {MAX_BYTES >> 10} KiB; name another")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise OptionError(f"cannot read the settings file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise OptionError(f"{path} is not UTF-8 text; save it as that") from None
    return parse_settings(text, path.absolute(), read)


def parse_settings(text: str, path: Path, read: Reader) -> Settings:
    """Checks a file's text. Relative paths in it start from its own folder."""
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, ValueError, RecursionError) as error:
        reason = error if isinstance(error, tomllib.TOMLDecodeError) else "a value is too large"
        raise OptionError(f'{path} is not valid TOML: {reason}; write lines such as kv = "int8"') from None
    return _Document(text, path, read).settings(document)


@dataclass(frozen=True)
class _Document:
    """Turns decoded TOML into settings, and names the line of whatever is wrong."""

    text: str
    path: Path
    read: Reader

    def settings(self, document: dict[str, Any]) -> Settings:
        if document.pop("version", VERSION) != VERSION:
            self._refuse(["version"], f"this Strata reads version {VERSION}; upgrade it")
        tables = document.pop("models", {})
        if not isinstance(tables, dict):
            self._refuse(["models"], "give each model a table, [models.NAME]")
        models: dict[str, Values] = {}
        for keys, table in self._models(["models"], tables):
            name = ".".join(keys[1:])
            if not _NAME.fullmatch(name) or name.lower() in map(str.lower, models):
                self._refuse(keys, "give each model a name of its own, of 1 to 256 printable characters")
            models[name] = self._values(keys, table)
        defaults = self._values([], document)
        first = defaults.pop("model", None)
        if listed := first and Settings(models=models).listed(document["model"]):
            first = listed
        elif first and models and not re.search(r"/|\.gguf$|^flash-next", document["model"], re.IGNORECASE):
            self._refuse(["model"], f"no model has this name; write one of {', '.join(models)}, or a path")
        return Settings(defaults, models, first or next(iter(models), None))

    def _models(
        self, keys: list[str], tables: Mapping[str, Any]
    ) -> Iterator[tuple[list[str], dict[str, Any]]]:
        """Yields each model's table. TOML takes the dot of [models.qwen3.5] for a table within a table."""
        for key, table in tables.items():
            if not isinstance(table, dict) or len(keys) > _MOST_PARTS:
                self._refuse([*keys, key], 'give each model a table, [models.NAME], with model = "..." in it')
            inner = {name: value for name, value in table.items() if isinstance(value, dict)}
            own = {name: value for name, value in table.items() if name not in inner}
            if own or not inner:
                if "model" not in own:
                    self._values([*keys, key], own)  # which names a misspelling of it
                    self._refuse([*keys, key], 'add model = "...", with a GGUF file or a hub name')
                yield [*keys, key], own
            yield from self._models([*keys, key], inner)

    def _values(self, keys: list[str], table: Mapping[str, Any]) -> Values:
        values: Values = {}
        for key, value in table.items():
            try:
                read = self._model(value) if key == "model" else self.read(key, value, bool(keys))
            except OptionError as error:
                self._refuse([*keys, key], str(error))
            if read.keys() & values.keys():
                self._refuse([*keys, key], "it is set twice, under two spellings; keep one")
            values |= {name: self._anchored(each) if name in PATHS else each for name, each in read.items()}
        return values

    def _model(self, value: object) -> Values:
        from strata.weights.hub import names

        if not isinstance(value, str) or not _NAME.match(value) or "\0" in value:
            raise OptionError("expected a GGUF file or a hub name, in quotes")
        return {"model": value if names.is_remote(value) else self._anchored(value)}

    def _anchored(self, value: Any) -> Any:
        return str(self.path.parent / os.path.expanduser(value)) if isinstance(value, str) else value  # noqa: PTH111

    def _refuse(self, keys: Sequence[str], reason: str) -> NoReturn:
        raise OptionError(
            f"{self.path}, line {line_of(self.text, keys)}: {keys[-1][:80]!a}: {reason}"
        ) from None


def line_of(text: str, keys: Sequence[str]) -> int:
    """Returns the line at which a key is set. tomllib keeps no places, so the text is parsed in part."""
    lines, found = text.split("\n"), 1
    for number, line in enumerate(lines, 1):
        if keys[-1] in line and not line.lstrip().startswith("#"):
            try:
                before: Any = tomllib.loads("\n".join(lines[: number - 1]) + "\n")
            except tomllib.TOMLDecodeError:  # the line lies within a value
                continue
            for key in keys:
                before = before.get(key) if isinstance(before, dict) else None
            if before is not None:
                break
            found = number
    return found


def unknown_key(key: str, known: Sequence[str]) -> OptionError:
    meant = difflib.get_close_matches(key.lower(), [*known, "model", "models"], n=1, cutoff=0.7)
    return OptionError("there is no such key; " + (f"try {meant[0]}" if meant else "see strata-serve --help"))
