"""The turns of a conversation as Strata holds them between a client's messages and a chat template."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from strata.chat.parsing.values import to_json

# In a turn's text, an image is its number between two of these. Users' own are shielded.
IMAGE_SIGN = "\ufffc"
IMAGE = re.compile(f"{IMAGE_SIGN}([0-9]+){IMAGE_SIGN}")


def image_text(number: int) -> str:
    return f"{IMAGE_SIGN}{number}{IMAGE_SIGN}"


def image_numbers(text: str) -> list[int]:
    return [int(number) for number in IMAGE.findall(text)]


class Verbatim(dict[str, Any]):
    """A JSON object that a template's `tojson` shows as the model wrote it."""

    def __init__(self, value: Mapping[str, Any], spelling: str) -> None:
        super().__init__(value)
        self.spelling = spelling


@dataclass(frozen=True)
class Call:
    """A tool call in a history."""

    id: str
    name: str
    arguments: Mapping[str, Any]

    def arguments_json(self) -> str:
        return self.arguments.spelling if isinstance(self.arguments, Verbatim) else to_json(self.arguments)

    def as_json(self, key: str = "arguments") -> str:
        return f'{{"name": {to_json(self.name)}, "{key}": {self.arguments_json()}}}'


@dataclass(frozen=True)
class Turn:
    """One message."""

    role: str
    content: str = ""
    reasoning: str | None = None
    calls: Sequence[Call] = ()
    call_id: str | None = None  # of the call that a result answers
    others: Mapping[str, Any] | None = None  # the message's further fields, such as `name`


@dataclass(frozen=True, kw_only=True)
class Fit:
    """The changes that a history needs before a template takes it whole. `a | b` has those of both."""

    # The template cannot show these, so we write them into the text of turns:
    tools_as_text: bool = False
    calls_as_text: bool = False
    calls_with_text_as_text: bool = False  # only those of a turn that also says something
    several_calls_as_text: bool = False
    results_as_text: bool = False  # in a user turn
    stray_results_as_text: bool = False  # only those that do not follow their call
    system_as_text: bool = False  # in the first user turn
    # It needs the turns in a certain order:
    user_first: bool = False
    user_before_calls: bool = False  # and a user turn somewhere, if there are no calls
    alternate: bool = False  # user and assistant turns, apart from calls and their results
    no_empty_replies: bool = False
    known_roles: bool = False  # any other becomes the user's

    def __or__(self, other: "Fit") -> "Fit":
        both = zip(vars(self), astuple(self), astuple(other), strict=True)
        return Fit(**{name: mine or theirs for name, mine, theirs in both})
