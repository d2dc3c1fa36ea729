"""Granite 3: `<|tool_call|>` and a JSON list of calls. Its templates do not show earlier calls."""

from collections.abc import Mapping, Sequence

from strata._types import Tool
from strata.chat.formats.base import ChatFormat
from strata.chat.grammars.builder import Builder
from strata.chat.grammars.json_arguments import call_list
from strata.chat.parsing.calls import CallReader
from strata.chat.parsing.markups import CALL, CALL_END
from strata.chat.parsing.tagged_calls import CALL_LIST, TAGGED_READERS
from strata.chat.turns import Call


class Granite(ChatFormat):
    """The format of Granite 3."""

    name = "Granite"
    tags = (CALL_LIST, CALL, CALL_END)  # the small models often write the other families' tags
    call_openers = (CALL_LIST, CALL)
    before_calls = ""

    @classmethod
    def recognises(cls, source: str, sample: str) -> bool:
        return CALL_LIST in source

    def call_readers(self, tools: Sequence[str]) -> Mapping[str, CallReader]:
        return TAGGED_READERS

    def calls_grammar(self, builder: Builder, tools: Sequence[Tool], *, many: bool) -> str:
        return f"{builder.tag(CALL_LIST)} {call_list(builder, tools, many=many)}"

    def grammar_triggers(self, tools: Sequence[str]) -> Mapping[str, str]:
        return {CALL_LIST: CALL_LIST, CALL: CALL_LIST}

    def write_calls(self, calls: Sequence[Call]) -> str:
        return f"{CALL_LIST}[{', '.join(call.as_json() for call in calls)}]"
