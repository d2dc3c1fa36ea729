"""A JSON object between `<tool_call>` tags, as in Qwen2.5, Qwen3, Hermes and Granite 4."""

import re
from collections.abc import Mapping, Sequence

from strata._types import Tool
from strata.chat.formats.base import ChatFormat
from strata.chat.grammars.builder import BREAK, Builder
from strata.chat.grammars.json_arguments import call_object
from strata.chat.parsing.calls import CallReader
from strata.chat.parsing.markups import CALL, CALL_END
from strata.chat.parsing.tagged_calls import TAGGED_READERS
from strata.chat.turns import Call

_OPENED_OBJECT = re.compile(r'<tool_call>\s*\{\s*"')


class TaggedJson(ChatFormat):
    """The format of Qwen2.5, Qwen3, Hermes and Granite 4."""

    name = "JSON in <tool_call>"
    tags = (CALL, CALL_END)
    call_openers = (CALL,)

    @classmethod
    def recognises(cls, source: str, sample: str) -> bool:
        return bool(_OPENED_OBJECT.search(sample))

    def call_readers(self, tools: Sequence[str]) -> Mapping[str, CallReader]:
        return TAGGED_READERS

    def calls_grammar(self, builder: Builder, tools: Sequence[Tool], *, many: bool) -> str:
        objects = call_object(builder, tools)
        call = builder.rule(f"{builder.tag(CALL)} {BREAK} {objects} {BREAK} {builder.tag(CALL_END)}")
        return f'{call} ("\\n" {call})*' if many else call

    def grammar_triggers(self, tools: Sequence[str]) -> Mapping[str, str]:
        return {CALL: CALL}

    def write_calls(self, calls: Sequence[Call]) -> str:
        return "\n".join(f"{CALL}\n{call.as_json()}\n{CALL_END}" for call in calls)
