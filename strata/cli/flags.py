"""Makes flags of the options that the library declares, reads flags' values, and makes keywords of them.

The declarations are `EngineOptions` and `Chat`. An option has a flag if its type is annotated with `Help`.
The readers of values are argparse's `type` functions, and they raise its errors.
"""

import argparse
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from strata import Chat
from strata._checks import Help, alternatives, base_type, bounds, choices, help_of
from strata._options import COMMON_SECTIONS, MAX_STAGES, OPTION_TYPES, EngineOptions
from strata.estimate.machines import PRODUCTS

_REPLY_TYPES = {name: hint for name, hint in Chat.__annotations__.items() if help_of(hint)}
REPLY_OPTIONS = tuple(_REPLY_TYPES)


def add_engine_flags(parser: argparse.ArgumentParser, own_defaults: Mapping[str, str] = {}) -> None:
    """Adds the flags that every command with an engine takes.

    `own_defaults` says, by option and in words, where this command's default is not the library's.
    """
    for section in COMMON_SECTIONS:
        add_section(parser.add_argument_group(section), section, own_defaults)


def add_section(group: argparse._ArgumentGroup, section: str, own_defaults: Mapping[str, str] = {}) -> None:
    """Adds the flags of those options of `Engine.open` whose `Help` names this section."""
    for name, hint in OPTION_TYPES.items():
        if (text := help_of(hint)) and text.section == section:
            default = own_defaults.get(name) or text.default or _in_words(getattr(EngineOptions, name))
            _add_flag(group, name, hint, replace(text, default=default))


def add_options(parser: argparse.ArgumentParser, *names: str) -> None:
    """Adds the flags of these options of `Engine.open`."""
    for name in names:
        if text := help_of(OPTION_TYPES[name]):
            _add_flag(parser, name, OPTION_TYPES[name], text)


def add_reply_flags(parser: argparse.ArgumentParser, title: str) -> None:
    """Adds the flags for options of `Engine.chat`, in a section of `--help` with this title."""
    group = parser.add_argument_group(title)
    for name, hint in _REPLY_TYPES.items():
        if text := help_of(hint):
            _add_flag(group, name, hint, text)


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """Returns keywords for `Engine.open`. An option whose flag was not given keeps the library's default."""
    return {name: value for name, value in vars(args).items() if name in OPTION_TYPES and value is not None}


def text_engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """Returns `engine_options` for a command that shows no image, and so fetches no mmproj file unasked."""
    return ({} if args.vision else {"mmproj": False}) | engine_options(args)


def reply_options(args: argparse.Namespace) -> Chat:
    """Returns keywords for `Engine.chat`. An option whose flag was not given keeps the library's default."""
    return cast(Chat, {name: value for name in REPLY_OPTIONS if (value := getattr(args, name)) is not None})


def _add_flag(group: argparse._ActionsContainer, name: str, hint: Any, text: Help) -> None:
    dashed = name.replace("_", "-")
    keywords = _how_to_parse(hint)
    if text.metavar:
        keywords["metavar"] = text.metavar
    meaning = f"{text.meaning} (default: {text.default})" if text.default else text.meaning
    group.add_argument(f"--{dashed}", help=meaning, **keywords)
    if text.negated:
        group.add_argument(f"--no-{dashed}", dest=name, action="store_false", default=None, help=text.negated)


def _how_to_parse(hint: Any) -> dict[str, Any]:
    """Returns the keywords of `add_argument` that read a value of this type from a command line."""
    by_type = {base_type(alternative): alternative for alternative in alternatives(hint)}
    words = [word for alternative in by_type.values() for word in choices(alternative)]
    if os.PathLike[str] in by_type:
        return {"metavar": "FILE"}
    if str in by_type:
        return {}
    if bool in by_type:
        return {"action": argparse.BooleanOptionalAction}
    if int in by_type:
        least, most = bounds(by_type[int])
        return {"type": integer(least, most, words), "metavar": "|".join(["N", *words])}
    if float in by_type:
        least, most = bounds(by_type[float])
        return {"type": number(least, most), "metavar": "F"}
    return {"choices": words}


def _in_words(default: object) -> str:
    if default is None:
        return ""
    return f"{default:g}" if isinstance(default, float) else str(default)


def integer(least: int, most: int | None = None, words: Sequence[str] = ()) -> Callable[[str], int | str]:
    """Returns a reader of whole numbers in this range. It also takes each of `words` as it is."""
    bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
    expected = " or ".join([*words, f"a whole number {bounds}"])

    def integer(text: str) -> int | str:
        if text in words:
            return text
        if text.removeprefix("-").isdecimal() and least <= int(text) and (most is None or int(text) <= most):
            return int(text)
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")

    return integer


def counts(text: str) -> list[int]:
    """Reads whole numbers from 0 up, with commas between."""
    return [int(integer(0)(part)) for part in text.split(",")]


def number(least: float, most: float) -> Callable[[str], float]:
    """Returns a reader of numbers in this range."""

    def number(text: str) -> float:
        try:
            if least <= float(text) <= most:
                return float(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected a number from {least} to {most}, not {text!r}")

    return number


def keys(text: str) -> list[str]:
    """Reads API keys. An empty one is refused, since it is usually a variable that was never set."""
    keys = [key.strip() for key in text.split(",")]
    if not all(re.fullmatch(r"[!-~]+", key) for key in keys):
        raise argparse.ArgumentTypeError("expected keys of printable ASCII, with commas between")
    return keys


def hosts(text: str) -> list[str]:
    """Reads host names, and spells them in lower case and without a final dot."""
    names = [name.strip().lower().removesuffix(".") for name in text.split(",")]
    if not all(re.fullmatch(r"[0-9a-z_.-]+", name) for name in names):
        raise argparse.ArgumentTypeError(f"expected a name such as box.lan, without a port, not {text!r}")
    return names


def origins(text: str) -> list[str]:
    """Reads origins, and spells them as a browser does: in lower case, without the scheme's own port."""
    origins = [origin.strip().lower().removesuffix("/") for origin in text.split(",")]
    if not all(re.fullmatch(r"\*|[a-z][0-9a-z+.-]*://[0-9a-z_.:\[\]-]+", origin) for origin in origins):
        raise argparse.ArgumentTypeError(
            f"expected * or an origin such as http://localhost:3000, not {text!r}"
        )
    return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin) for origin in origins]


def cards(text: str) -> tuple[str, ...]:
    """Reads the cards of a named machine, which has none for `cpu`."""
    names = tuple(re.sub(r"^(?:intel|arc|pro|[\s_-])+", "", name.strip()) for name in text.lower().split(","))
    if names != ("cpu",) and (len(names) > MAX_STAGES or not set(names) <= PRODUCTS.keys()):
        raise argparse.ArgumentTypeError(
            f"expected cpu, or some of {', '.join(PRODUCTS)} with commas, not {text!r}"
        )
    return () if names == ("cpu",) else names


def gigabytes(text: str) -> float:
    """Reads a number of GB or GB/s, with or without that unit."""
    return number(0.5, 4096)(re.sub(r"(?i)\s*gi?b?(/s)?$", "", text))


def address(text: str) -> str:
    """Reads a server's address, and spells it with a scheme and without /v1."""
    if not re.fullmatch(
        r"(?:https?://)?(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::\d{1,5})?(?:/[\w./-]*)?", text, re.ASCII
    ):
        raise argparse.ArgumentTypeError(f"expected an address such as http://127.0.0.1:8080, not {text!r}")
    return (text if "://" in text else f"http://{text}").rstrip("/").removesuffix("/v1")


def seconds(text: str) -> float:
    """Reads a finite number of seconds above 0."""
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, not {text!r}")
