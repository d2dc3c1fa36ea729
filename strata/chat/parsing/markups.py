"""The tags of each markup in which a call's values are bare text: Qwen's, MiniMax's and GLM's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from strata.chat.parsing.calls import MAX_NAME
from strata.chat.parsing.feed import Feed, Parse, Words
from strata.chat.parsing.json_calls import read_name
from strata.chat.parsing.values import to_json

CALL, CALL_END = "<tool_call>", "</tool_call>"
KEY, KEY_END, VALUE, VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"

# What a tag opens or closes, from the inside out.
PARAMETER, FUNCTION, BLOCK = "parameter", "function", "block"

_NAME = rf"[^<>\n]{{1,{MAX_NAME + 2}}}"


class Meaning(NamedTuple):
    """What a tag says."""

    kind: str
    closes: bool = False
    name: str | None = None
    foreign: bool = False  # an element of quoted XML, whose closing tag looks like ours


@dataclass(frozen=True, kw_only=True)
class Markup:
    """XML-like tags: a block holds functions, and a function its parameters."""

    block: str  # or nothing
    block_end: str
    function: str  # up to its name
    function_end: str
    parameter: str  # up to its key
    parameter_end: str = "</parameter>"
    quote: str = ""  # around names and keys
    padding: str = ""  # between a value and its tags
    separator: str = "\n"  # between tags
    shares_block: bool = False  # whether all calls of a turn lie in one

    # Writing.

    def after_name(self, name: str) -> str:
        """The rest of a function's opening tag."""
        return f"{self.quote}{name}{self.quote}>"

    def after_key(self, key: str) -> str:
        """The rest of a parameter's opening tag."""
        return self.after_name(key)

    def write_function(self, name: str, arguments: Mapping[str, Any]) -> str:
        lines = [self.function + self.after_name(name)]
        for key, value in arguments.items():
            text = value if isinstance(value, str) else to_json(value)
            lines.append(self.padding.join([self.parameter + self.after_key(key), text, self.parameter_end]))
        return self.separator.join([*lines, self.function_end])

    # Reading a regular call as it arrives.

    @cached_property
    def closers(self) -> dict[str, str]:
        """The closing tags by their kinds, from the inside out."""
        tags = {PARAMETER: self.parameter_end, FUNCTION: self.function_end, BLOCK: self.block_end}
        return {kind: tag for kind, tag in tags.items() if tag}

    @cached_property
    def tags_in_value(self) -> Words:
        """Every tag. A line break before one may belong to it, and so is held back with it."""
        closers = [*self.closers.values(), *(tag.replace(">", "\n") for tag in self.closers.values())]
        return Words(line_break + tag for tag in (*self._openers, *closers) for line_break in ("", "\n"))

    def read_name(self, feed: Feed) -> Parse[str | None]:
        """The name in the function's opening tag that comes next, if one does."""
        return _read_named_tag(feed, self.function)

    def read_key(self, feed: Feed) -> Parse[str | None]:
        """The key in the parameter's opening tag that comes next, if one does."""
        return _read_named_tag(feed, self.parameter)

    # Repairing one.

    @cached_property
    def any_tag(self) -> re.Pattern[str]:
        elements = "|".join(self._kinds)
        parameter_end, block_end = re.escape(self.parameter_end), re.escape(self.block_end)
        return re.compile(
            rf"(?P<named>{re.escape(self.parameter)}|{re.escape(self.function)})(?P<name>{_NAME})"
            + (r"(?:>(?: {1,8}(?=\n))?|(?=\n))" if self.padding else ">")
            + rf"|</(?P<closed>{elements})(?:>|(?=\n))|(?P<block>{re.escape(self.block)})"
            + rf"|(?<={parameter_end}\n)</(?P<misnamed>[\w.-]+)>(?=\n{block_end})"  # for the function's
            + rf"|<(?P<foreign>{elements})(?:\s[^<>]{{0,1000}})?(?<!/)>"
        )

    def meaning(self, match: re.Match[str]) -> Meaning:
        """What a match of `any_tag` says."""
        if match["named"]:
            kind = PARAMETER if match["named"] == self.parameter else FUNCTION
            return Meaning(kind, name=match["name"].strip().strip("\"'"))
        if element := match["closed"] or match["foreign"]:
            return Meaning(self._kinds[element], closes=bool(match["closed"]), foreign=bool(match["foreign"]))
        return Meaning(BLOCK) if match["block"] else Meaning(FUNCTION, closes=True)

    def hides(self, key: str, text: str) -> bool:
        """Whether a value holds what may be a misspelt opening tag of this parameter."""
        before, after = ("^", "$") if self.padding else ("", "")
        return bool(
            re.search(rf"""(?m){before}</?param\w*(?:=| name=| |>)["']?{re.escape(key)}["']?>{after}""", text)
        )

    @property
    def _openers(self) -> tuple[str, ...]:
        return self.block, self.function, self.parameter

    @cached_property
    def _kinds(self) -> dict[str, str]:
        """By the elements' names."""
        return {tag[2:-1]: kind for kind, tag in self.closers.items()}


@dataclass(frozen=True, kw_only=True)
class KeysAndValues(Markup):
    """GLM's. There is no block, the name follows `<tool_call>`, and a key has tags of its own."""

    block: str = ""
    block_end: str = ""
    function: str = CALL
    function_end: str = CALL_END
    parameter: str = KEY
    parameter_end: str = VALUE_END

    def after_name(self, name: str) -> str:
        return name

    def after_key(self, key: str) -> str:
        return f"{key}{KEY_END}{self.separator}{VALUE}"

    def read_name(self, feed: Feed) -> Parse[str | None]:
        """The tag before the name may be missing."""
        while (yield from feed.take_after_space(CALL)):
            pass
        return (yield from read_name(feed, "<>{")) or None

    def read_key(self, feed: Feed) -> Parse[str | None]:
        """One of the two tags between the key and its value may be missing."""
        if not (yield from feed.take_after_space(KEY)):
            return None
        while (yield from feed.take(KEY)):
            pass
        key, closed = (yield from read_name(feed, "<>")), False
        while (yield from feed.take_after_space(KEY_END)):
            closed = True
        if not (yield from feed.take_after_space(VALUE)):
            if not closed:
                return None
            yield from feed.take(self.separator)
        return key or None

    @cached_property
    def any_tag(self) -> re.Pattern[str]:
        key_end = rf"(?:\s*{KEY_END})"
        return re.compile(
            rf"(?:{KEY})+(?P<key>{_NAME})(?:{key_end}*\s*{VALUE}|{key_end}+(?:{self.separator})?)"
            rf"|(?P<call>{CALL})(?P<name>{_NAME})?|</(?P<closed>arg_value|tool_call)(?:>|(?=\n))|{VALUE}"
        )

    def meaning(self, match: re.Match[str]) -> Meaning:
        if match["closed"]:
            return Meaning(self._kinds[match["closed"]], closes=True)
        name = match["name"] or match["key"]
        return Meaning(FUNCTION if match["call"] else PARAMETER, name=name and name.strip().strip("\"'"))

    def hides(self, key: str, text: str) -> bool:
        return KEY + key in text or key + KEY_END in text or key + self.separator + VALUE in text

    @property
    def _openers(self) -> tuple[str, ...]:
        return CALL, KEY, KEY_END, VALUE


QWEN = Markup(
    block=CALL,
    block_end=CALL_END,
    function="<function=",
    function_end="</function>",
    parameter="<parameter=",
    padding="\n",
)
MINIMAX = Markup(
    block="<minimax:tool_call>",
    block_end="</minimax:tool_call>",
    function="<invoke name=",
    function_end="</invoke>",
    parameter="<parameter name=",
    quote='"',
    shares_block=True,
)


def _read_named_tag(feed: Feed, opening: str) -> Parse[str | None]:
    """Its `>` may be missing at the end of a line."""
    if not (yield from feed.take_after_space(opening)):
        return None
    name = yield from read_name(feed, "<>")
    closed = (yield from feed.take(">")) or (yield from feed.peek()) == "\n"
    return name if name and closed else None
