"""GLM's markup: `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`.

Up to GLM-4.6 a line break stands between those tags, and from GLM-4.7 on nothing.
"""

from collections.abc import Mapping, Sequence

from strata._types import Tool
from strata.chat.formats.base import THINK_TAGS, MarkupFormat
from strata.chat.grammars.builder import Builder, literal
from strata.chat.grammars.markup_arguments import markup_functions
from strata.chat.parsing.calls import CallReader, CallSink, NotACallError
from strata.chat.parsing.feed import Parse
from strata.chat.parsing.markup_calls import read_function
from strata.chat.parsing.markups import CALL, CALL_END, KEY, KEY_END, QWEN, VALUE, VALUE_END, KeysAndValues
from strata.chat.parsing.tagged_calls import TAGGED_READERS
from strata.chat.turns import Call


class Glm(MarkupFormat):
    """The format of GLM-4.5 and its successors."""

    name = "GLM"
    tags = (CALL, CALL_END, KEY, KEY_END, VALUE, VALUE_END)
    call_openers = (CALL,)
    thinks_unasked = True

    def __init__(self, source: str) -> None:
        super().__init__(source)
        between = "" if KEY_END + VALUE in source else "\n"
        self._markup = KeysAndValues(separator=between)
        if self.thinking:
            self.thinking = THINK_TAGS._replace(padding="", before=between, after=between)

    @classmethod
    def recognises(cls, source: str, sample: str) -> bool:
        return CALL in sample and KEY in sample and VALUE in sample

    def call_readers(self, tools: Sequence[str]) -> Mapping[str, CallReader]:
        unmarked = [name + self._markup.separator + KEY for name in tools]
        return {
            **dict.fromkeys(unmarked, self._read_unmarked),
            CALL: self._read_call,
            KEY: self._read_nameless,
        }

    def calls_grammar(self, builder: Builder, tools: Sequence[Tool], *, many: bool) -> str:
        call, between = markup_functions(builder, self._markup, tools), self._markup.separator
        return f"{call} ({literal(between) if between else ''} {call})*" if many else call

    def grammar_triggers(self, tools: Sequence[str]) -> Mapping[str, str]:
        return {CALL: CALL}

    def write_calls(self, calls: Sequence[Call]) -> str:
        markup = self._markup
        return markup.separator.join(markup.write_function(call.name, call.arguments) for call in calls)

    def _read_call(self, calls: CallSink) -> Parse[None]:
        feed, start = calls.feed, calls.feed.at
        yield from feed.take(CALL)
        is_qwens = yield from feed.look_after_space("{", QWEN.function)
        feed.at = start
        yield from (
            TAGGED_READERS[CALL](calls) if is_qwens else read_function(calls, self._markup, marked=True)
        )

    def _read_unmarked(self, calls: CallSink) -> Parse[None]:
        if not calls.begins_line:  # the name may be the end of another
            raise NotACallError
        yield from read_function(calls, self._markup, marked=False)

    def _read_nameless(self, calls: CallSink) -> Parse[None]:
        """A parameter outside a call. Its value may quote calls, which must not be run."""
        calls.inside = (yield from self._markup.read_key(calls.feed)) is not None
        raise NotACallError
