"""The interface of a chat format."""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from strata._types import Tool
from strata.chat.grammars.builder import Builder
from strata.chat.parsing.calls import CallReader, Spelling
from strata.chat.parsing.feed import Parse
from strata.chat.parsing.reply import ReplyParser, Thinking
from strata.chat.turns import Call, Fit, Turn, Verbatim

THINK_TAGS = Thinking("<think>", "</think>")


class ChatFormat(ABC):
    """How one family of models marks thinking and calls, and what its templates need of a history.

    Only the abstract methods are required. The defaults suit thinking in tags, followed by content in which
    calls may begin. A format that is laid out otherwise, in channels say, overrides `read_reply`.
    """

    name: ClassVar[str]  # for the log
    # The spellings that structure a reply. Quoted in a message they stay text, and if they are control
    # tokens, which have no text, the parser is given their spelling.
    tags: ClassVar[tuple[str, ...]]
    call_openers: ClassVar[tuple[str, ...]]  # those that are banned when no call is wanted
    before_calls: ClassVar[str] = "\n"  # between a turn's text and its calls
    fit: ClassVar[Fit] = Fit()  # what its templates need beyond what probing them shows
    thinks_unasked: ClassVar[bool] = False  # whether its models open their thinking if the prompt has not
    thinks_before_grammar: ClassVar[bool] = False  # whether the prompt must then open it for them
    answer_opening: ClassVar[str] = ""  # what comes before an answer's text

    def __init__(self, source: str) -> None:
        """`source` is the model's template."""
        mentioned = THINK_TAGS.opener in source or THINK_TAGS.closer in source
        self.thinking: Thinking | None = THINK_TAGS if mentioned else None

    @classmethod
    @abstractmethod
    def recognises(cls, source: str, sample: str) -> bool:
        """Whether a template is of this family. `sample` is its rendering of tools and a call."""

    def closes_thinking(self, prompt: str) -> bool:
        """Whether a prompt ends with the end of thinking."""
        return self.thinking is not None and prompt[-64:].rstrip().endswith(self.thinking.closer)

    # Reading a reply.

    @abstractmethod
    def call_readers(self, tools: Sequence[str]) -> Mapping[str, CallReader]:
        """The texts at which calls of the named tools may begin, each with its reader."""

    def read_reply(self, parser: ReplyParser) -> Parse[None]:
        """Reads a whole reply from the parser's feed, and adds its pieces to the parser."""
        tools = list(parser.context.tools)
        readers = self.call_readers(tools) if tools else {}
        if self.thinking:
            yield from parser.read_thinking(self.thinking, readers)
        yield from parser.read_answer(readers, self.tags)

    # Constraining a reply.

    @abstractmethod
    def calls_grammar(self, builder: Builder, tools: Sequence[Tool], *, many: bool) -> str:
        """An expression for one call of `tools`, or with `many` for one or more, from their first tag on."""

    def answer_grammar(self, builder: Builder, answer: str) -> str:
        """An expression for a reply, after any thinking, whose text is the expression `answer`."""
        return answer

    @abstractmethod
    def grammar_triggers(self, tools: Sequence[str]) -> Mapping[str, str]:
        """The texts with which a free reply opens a call, each with what it means to the grammar."""

    # Writing a history. All text has been shielded, so a tag that these methods add is a real one.

    @abstractmethod
    def write_calls(self, calls: Sequence[Call]) -> str:
        """Calls as the model would write them, for a template that cannot show them."""

    def call_arguments(self, arguments: Mapping[str, Any], spelling: Spelling) -> Mapping[str, Any]:
        """Returns arguments that a template shows as the model wrote them, which the cache holds."""
        return Verbatim(arguments, spelling) if isinstance(spelling, str) else arguments

    def render(self, turns: list[Turn], render_turns: Callable[[list[Turn]], str]) -> str:
        """Renders the prompt. A format overrides this to work round its templates."""
        return render_turns(turns)


class MarkupFormat(ChatFormat):
    """A format in which the values of a call are bare text between tags."""

    def call_arguments(self, arguments: Mapping[str, Any], spelling: Spelling) -> Mapping[str, Any]:
        """Gives each value as the text that it was, since the templates show a string as it is."""
        return arguments if isinstance(spelling, str) else spelling


def render_with_text_first(
    turns: list[Turn], render_turns: Callable[[list[Turn]], str], opener: str, layout: str
) -> str:
    """Renders turns with the text of each before its calls, for a template that would put it elsewhere.

    `opener` is what the template writes before a call's name, and `layout` has `{}` where the text goes.
    """
    mark, marked = secrets.token_hex(16), list(turns)
    for index, turn in enumerate(turns):
        if turn.calls and turn.content:
            first, *others = turn.calls
            first = replace(first, name=f"{mark}{index};{first.name}")
            marked[index] = replace(turn, content="", calls=[first, *others])

    def restore(match: re.Match[str]) -> str:  # a result repeats the name, without the opener
        return layout.format(turns[int(match[2])].content) + opener if match[1] else ""

    return re.sub(f"({re.escape(opener)})?{mark}([0-9]+);", restore, render_turns(marked))
