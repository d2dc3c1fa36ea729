"""MiniMax-M2's markup: `<invoke name="NAME">` and `<parameter name="KEY">` tags, all calls in one block."""

from collections.abc import Mapping, Sequence

from strata._types import Tool
from strata.chat.formats.base import MarkupFormat
from strata.chat.grammars.builder import BREAK, Builder
from strata.chat.grammars.markup_arguments import markup_functions
from strata.chat.parsing.calls import CallReader, CallSink, NotACallError
from strata.chat.parsing.feed import Parse
from strata.chat.parsing.markup_calls import read_function
from strata.chat.parsing.markups import MINIMAX
from strata.chat.turns import Call, Fit

_BLOCK, _BLOCK_END = MINIMAX.block, MINIMAX.block_end


class MiniMax(MarkupFormat):
    """The format of MiniMax-M2 to M2.7."""

    name = "MiniMax"
    tags = (_BLOCK, _BLOCK_END)
    call_openers = (_BLOCK,)
    fit = Fit(stray_results_as_text=True)
    thinks_unasked = True

    @classmethod
    def recognises(cls, source: str, sample: str) -> bool:
        return _BLOCK in source and MINIMAX.function in source

    def call_readers(self, tools: Sequence[str]) -> Mapping[str, CallReader]:
        return dict.fromkeys([_BLOCK, MINIMAX.function], _read_call)

    def calls_grammar(self, builder: Builder, tools: Sequence[Tool], *, many: bool) -> str:
        call = markup_functions(builder, MINIMAX, tools)
        further = f' ("\\n" {call})*' if many else ""
        return f'{builder.tag(_BLOCK)} {BREAK} {call}{further} "\\n" {builder.tag(_BLOCK_END)}'

    def grammar_triggers(self, tools: Sequence[str]) -> Mapping[str, str]:
        functions = (MINIMAX.function + MINIMAX.after_name(name) for name in tools)
        return {_BLOCK: _BLOCK} | {function: f"{_BLOCK}\n{function}" for function in functions}

    def write_calls(self, calls: Sequence[Call]) -> str:
        return "\n".join([_BLOCK, *(MINIMAX.write_function(c.name, c.arguments) for c in calls), _BLOCK_END])


def _read_call(calls: CallSink) -> Parse[None]:
    marked = False
    while (yield from calls.feed.take_after_space(_BLOCK)):
        marked = True
    if not (yield from calls.feed.look_after_space(MINIMAX.function)):
        # Without a readable name, a call's values may still quote others.
        calls.inside = bool((yield from calls.feed.look_after_space("<parameter", "<invoke")))
        raise NotACallError
    yield from read_function(calls, MINIMAX, marked=marked)
