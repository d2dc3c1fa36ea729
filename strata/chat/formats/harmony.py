"""Harmony, the format of gpt-oss. A reply is a row of messages, each with a header that names its channel:

    <|channel|>analysis<|message|>THINKING<|end|><|start|>assistant
    <|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>

The answer is in the channel `final`. The recipient may also come before the channel.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from strata._types import Reasoning, Tool
from strata.chat.formats.base import ChatFormat, render_with_text_first
from strata.chat.grammars.builder import Builder, literal
from strata.chat.grammars.json_arguments import JsonArguments
from strata.chat.parsing.calls import MAX_NAME, CallReader, CallSink, NotACallError
from strata.chat.parsing.feed import Feed, Parse, Sink, Words
from strata.chat.parsing.json_calls import read_arguments, refuse_leftovers, take_closers
from strata.chat.parsing.reply import ReplyParser, Thinking
from strata.chat.turns import Call, Fit, Turn

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_END, _CALL = "<|end|>", "<|call|>"
_ASSISTANT = _START + "assistant"
_TO = " to=functions."
_ANALYSIS, _COMMENTARY, _FINAL = _CHANNELS = ("analysis", "commentary", "final")

_HEADER_TAGS = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE)
_MAX_HEADER = MAX_NAME + 200  # characters
_RECIPIENT = re.compile(r"(?:to=|<\|constrain\|>(?=functions\.))(?:functions\.)?([^\s<{]+)")
_MESSAGE_ENDS, _ANSWER_ENDS = Words([_END, _ASSISTANT]), Words([_END])


class _Header(NamedTuple):
    """What a message is."""

    channel: str
    recipient: str | None = None


class Harmony(ChatFormat):
    """The format of gpt-oss."""

    name = "Harmony"
    tags = (*_HEADER_TAGS, _END, _CALL)
    call_openers = ()  # no one token opens a call
    before_calls = _END + _ASSISTANT
    answer_opening = _CHANNEL + _FINAL + _MESSAGE
    fit = Fit(stray_results_as_text=True, known_roles=True)
    thinks_unasked = True
    thinks_before_grammar = True

    def __init__(self, source: str) -> None:
        self.thinking = Thinking(_CHANNEL + _ANALYSIS + _MESSAGE, _END + _ASSISTANT, padding="")

    @classmethod
    def recognises(cls, source: str, sample: str) -> bool:
        return all(tag in source for tag in (_ASSISTANT, _CHANNEL, _MESSAGE, _CALL))

    def closes_thinking(self, prompt: str) -> bool:
        return False  # every prompt ends as thinking does

    def call_readers(self, tools: Sequence[str]) -> Mapping[str, CallReader]:
        return {}  # a call is a message of its own

    def read_reply(self, parser: ReplyParser) -> Parse[None]:
        feed, expected, has_spoken = parser.feed, parser.expectations, False
        header = (
            _Header(_ANALYSIS) if expected.in_thinking else None if expected.may_think else _Header(_FINAL)
        )
        while header or not (yield from feed.is_at_end(_ASSISTANT, _CHANNEL)):
            start = feed.at
            header = header or (yield from _read_header(feed, parser.context.tools))
            parser.thinking = header.channel == _ANALYSIS and not header.recipient
            if header.recipient:
                yield from parser.read_calls(partial(_read_call, header.recipient), start)
            elif parser.thinking:
                yield from _read_text(feed, lambda text: parser.add(Reasoning(text=text)), is_last=False)
            elif (yield from feed.peek()):
                if has_spoken:
                    parser.add("\n\n")
                yield from _read_text(feed, parser.add, is_last=header.channel == _FINAL)
                has_spoken = True
            header, parser.thinking = None, False

    def calls_grammar(self, builder: Builder, tools: Sequence[Tool], *, many: bool) -> str:
        channel = f'{builder.tag(_CHANNEL)} ("{_COMMENTARY}" | "{_ANALYSIS}")'
        kind = builder.rule(
            f'(" json" | " code" | " "? {builder.tag(_CONSTRAIN)} "json")? {builder.tag(_MESSAGE)}'
        )
        functions = []
        for tool in tools:
            name, arguments = literal(_TO + tool.name), JsonArguments(builder, tool).arguments()
            functions.append(f"({channel} {name} | {name} {channel}) {kind} {arguments}")
        call = builder.rule(*functions)
        # A model stops after one, with `<|call|>`, unless it ends that message as it would any other.
        return f'{call} ({builder.tag(_END)} {builder.tag(_START)} "assistant" {call})*' if many else call

    def answer_grammar(self, builder: Builder, answer: str) -> str:
        kind = f'(" " {builder.tag(_CONSTRAIN)} "json")?'
        return f'{builder.tag(_CHANNEL)} "{_FINAL}" {kind} {builder.tag(_MESSAGE)} {answer}'

    def grammar_triggers(self, tools: Sequence[str]) -> Mapping[str, str]:
        in_channels = [f"{_CHANNEL}{channel} to=" for channel in (_COMMENTARY, _ANALYSIS)]
        return {each: each for each in in_channels} | {f"{_ASSISTANT} to=": " to=", f"\n{_TO}": _TO}

    def write_calls(self, calls: Sequence[Call]) -> str:
        return (_CALL + _ASSISTANT).join(
            f"{_CHANNEL}{_COMMENTARY}{_TO}{call.name} {_CONSTRAIN}json{_MESSAGE}{call.arguments_json()}"
            for call in calls
        )

    def render(self, turns: list[Turn], render_turns: Callable[[list[Turn]], str]) -> str:
        """Its templates show one call a turn, take text beside it for thinking, and name that `thinking`."""
        turns = [
            replace(turn, others={**(turn.others or {}), "thinking": turn.reasoning})
            if turn.reasoning
            else turn
            for turn in _one_call_a_turn(turns)
        ]
        preamble = f"{_ASSISTANT}{_CHANNEL}{_COMMENTARY}{_MESSAGE}{{}}{_END}"
        return render_with_text_first(turns, render_turns, _ASSISTANT + _TO, preamble)


def _one_call_a_turn(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Gives each call a turn of its own, followed by its result. Results are in the order of their calls."""
    at = 0
    while at < len(turns):
        turn, at = turns[at], at + 1
        if len(turn.calls) < 2:
            yield turn
            continue
        results = list(takewhile(lambda each: each.role == "tool", turns[at : at + len(turn.calls)]))
        at += len(results)
        for index, call in enumerate(turn.calls):
            yield Turn(turn.role, calls=[call]) if index else replace(turn, calls=[call])
            yield from results[index : index + 1]


def _read_header(feed: Feed, tools: Collection[str]) -> Parse[_Header]:
    """Reads up to a message's text. Text that has no header is the answer."""
    start = feed.at
    tagged = yield from feed.look_after_space(*_HEADER_TAGS)
    if tagged or (yield from feed.look_after_space("to=", "assistant", *_CHANNELS)):
        yield from feed.skip_space()
        while not (ended := (yield from feed.take(_MESSAGE))) and feed.at - start < _MAX_HEADER:
            if (yield from feed.peek()) in ("", "\n", "{"):
                break
            feed.at += 1
        text, following = feed.text[start : feed.at], (yield from feed.peek())
        channel = next((name for name in _CHANNELS if name in text), _FINAL)
        recipient = _recipient(text, tools)
        if ended or (recipient and following == "{") or (tagged and not following and feed.cut):
            while (yield from feed.take(_MESSAGE)):
                pass
            return _Header(channel, recipient if following else None)
    feed.at = start
    # The tag between the header and the text may have been dropped.
    while (yield from feed.take_after_space(_ASSISTANT, _CHANNEL)):
        pass
    named = (yield from feed.take(*_CHANNELS)) if feed.text.endswith(_CHANNEL, start, feed.at) else None
    return _Header(named or _FINAL)


def _recipient(header: str, tools: Collection[str]) -> str | None:
    if not (match := _RECIPIENT.search(header)):
        return None
    spaced = (name for name in tools if " " in name and header.startswith(name, match.start(1)))
    return max(spaced, key=len, default=match[1])


def _read_text(feed: Feed, sink: Sink, *, is_last: bool) -> Parse[None]:
    """Reads a message's text. Nothing follows the answer, so the headers that it quotes stay text."""
    while tag := (yield from feed.take_until(_ANSWER_ENDS if is_last else _MESSAGE_ENDS, sink)):
        after = feed.at
        while (yield from feed.take(_END)):
            pass
        if tag == _ASSISTANT or (yield from feed.is_at_end(_ASSISTANT)):
            return
        if not is_last and (yield from feed.take_after_space(_ASSISTANT)):
            return
        if not is_last and (yield from feed.look_after_space(*_HEADER_TAGS, "assistant")):
            return
        feed.at = after
        sink(tag)


def _read_call(name: str, calls: CallSink) -> Parse[None]:
    if not (yield from calls.feed.look_after_space("{")):
        raise NotACallError
    calls.begin(name)
    yield from read_arguments(calls)
    if not (yield from take_closers(calls, (_CALL, _END))):
        yield from refuse_leftovers(calls)
    calls.finish()
