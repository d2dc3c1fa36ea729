"""Gemma 4's format. A call is `<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:12}<tool_call|>`."""

from collections.abc import Callable, Mapping, Sequence

from strata._types import Tool
from strata.chat.formats.base import ChatFormat, render_with_text_first
from strata.chat.grammars.builder import Builder, literal
from strata.chat.grammars.gemma_arguments import GemmaArguments
from strata.chat.parsing.calls import CallReader, CallSink, NotACallError
from strata.chat.parsing.feed import Parse
from strata.chat.parsing.gemma_values import QUOTE, read_members, write_value
from strata.chat.parsing.json_calls import read_name
from strata.chat.parsing.reply import Thinking
from strata.chat.turns import Call, Fit, Turn

_CALL, _CALL_END, _NAMED = "<|tool_call>", "<tool_call|>", "call:"
_CHANNEL, _CHANNEL_END = "<|channel>", "<channel|>"


class Gemma(ChatFormat):
    """The format of Gemma 4."""

    name = "Gemma 4"
    tags = (_CALL, _CALL_END, QUOTE, _CHANNEL, _CHANNEL_END)
    call_openers = (_CALL,)
    before_calls = ""
    fit = Fit(stray_results_as_text=True)

    def __init__(self, source: str) -> None:
        self.thinking = Thinking(f"{_CHANNEL}thought", _CHANNEL_END, after="")

    @classmethod
    def recognises(cls, source: str, sample: str) -> bool:
        return _CALL + _NAMED in source

    def call_readers(self, tools: Sequence[str]) -> Mapping[str, CallReader]:
        return dict.fromkeys([_CALL, *(f"{_NAMED}{name}{{" for name in tools)], _read_call)

    def calls_grammar(self, builder: Builder, tools: Sequence[Tool], *, many: bool) -> str:
        functions = [
            f"{literal(_NAMED + tool.name)} {GemmaArguments(builder, tool).arguments()}" for tool in tools
        ]
        call = builder.rule(f"{builder.tag(_CALL)} {builder.rule(*functions)} {builder.tag(_CALL_END)}")
        return f"{call}+" if many else call

    def grammar_triggers(self, tools: Sequence[str]) -> Mapping[str, str]:
        return {_CALL: _CALL}

    def write_calls(self, calls: Sequence[Call]) -> str:
        return "".join(
            f"{_CALL}{_NAMED}{call.name}{write_value(call.arguments)}{_CALL_END}" for call in calls
        )

    def render(self, turns: list[Turn], render_turns: Callable[[list[Turn]], str]) -> str:
        """Its templates put a turn's text after the results of its calls, and end the model's turn there."""
        return render_with_text_first(turns, render_turns, _CALL + _NAMED, "{}")


def _read_call(calls: CallSink) -> Parse[None]:
    feed, marked = calls.feed, False
    while word := (yield from feed.take_after_space(_CALL, _NAMED, ":")):
        marked = marked or word == _CALL
    name = yield from read_name(feed, "{<")
    if not name or not (yield from feed.take_after_space("{")):
        raise NotACallError
    if marked:
        calls.begin(name)
    arguments = ["{"]
    sink = calls.add if marked else arguments.append  # without its tag, it may yet turn out to be prose
    calls.add("{" if marked else "")
    yield from read_members(feed, sink)
    braces = 0
    while (yield from feed.take_after_space("}")):
        braces += 1
    closed = False
    while (yield from feed.take_after_space(_CALL_END)):
        closed = True
    if not closed and not (braces and marked and (yield from _is_followed_by_no_more(calls))):
        raise NotACallError
    if not marked:
        calls.begin(name)
        calls.add("".join(arguments))
    calls.add("}")
    # If a brace is missing it may be that of an inner object, which has taken in the rest.
    if not braces and any(isinstance(value, dict) for value in calls.arguments().values()):
        raise NotACallError
    calls.finish()


def _is_followed_by_no_more(calls: CallSink) -> Parse[bool]:
    """Whether the reply ends or another call begins."""
    if (yield from calls.feed.look_after_space(_CALL)):
        return True
    return (yield from calls.is_at_end(_CALL_END)) and not calls.feed.cut
