"""Qwen's markup, of Flash-Next, Qwen3.5 and Qwen3-Coder: `<function=NAME>` and `<parameter=KEY>` tags."""

from collections.abc import Mapping, Sequence

from strata._types import Tool
from strata.chat.formats.base import MarkupFormat
from strata.chat.grammars.builder import BREAK, Builder
from strata.chat.grammars.markup_arguments import markup_functions
from strata.chat.parsing.calls import CallReader
from strata.chat.parsing.markups import CALL, CALL_END, QWEN
from strata.chat.parsing.tagged_calls import TAGGED_READERS
from strata.chat.turns import Call


class QwenMarkup(MarkupFormat):
    """The format of Flash-Next, Qwen3.5 and Qwen3-Coder."""

    name = "Qwen's markup"
    tags = (CALL, CALL_END)
    call_openers = (CALL,)

    @classmethod
    def recognises(cls, source: str, sample: str) -> bool:
        return CALL in source and QWEN.function in source and QWEN.parameter in source

    def call_readers(self, tools: Sequence[str]) -> Mapping[str, CallReader]:
        return TAGGED_READERS

    def calls_grammar(self, builder: Builder, tools: Sequence[Tool], *, many: bool) -> str:
        call = builder.rule(f"{builder.tag(CALL)} {BREAK} {markup_functions(builder, QWEN, tools)}")
        return f'{call} ("\\n" {call})*' if many else call

    def grammar_triggers(self, tools: Sequence[str]) -> Mapping[str, str]:
        functions = (QWEN.function + QWEN.after_name(name) for name in tools)
        return {CALL: CALL} | {function: f"{CALL}\n{function}" for function in functions}

    def write_calls(self, calls: Sequence[Call]) -> str:
        return "\n".join(f"{CALL}\n{QWEN.write_function(c.name, c.arguments)}\n{CALL_END}" for c in calls)
