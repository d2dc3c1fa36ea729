"""Parts the text of a reply into thinking, content and tool calls as it arrives."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from strata._types import Reasoning, ToolArguments, ToolCall
from strata.chat.parsing.calls import CallContext, CallReader, CallSink, NotACallError, Piece
from strata.chat.parsing.feed import NO_WORDS, Feed, Parse, Sink, Words
from strata.chat.parsing.values import TooDeepError

_FENCE = "```"
_MARKS = re.compile(r"[`\n]|[^`\n]+")
_SPAN_ENDS, _BLOCK_ENDS = Words(["`", "\n"]), Words(["\n" + _FENCE])

# Text that turns out to be no call is read again from the next trigger on. This bounds the time for that.
_REREAD_CHARACTERS = 200_000
_FREE_REREAD_CHARACTERS = 32  # each time, so that braces in ordinary text cost nothing


class CodeSpans:
    """Knows whether the content so far ends inside code."""

    def __init__(self) -> None:
        self._in_block = self._in_span = False
        self._line = ""  # its beginning, without indentation
        self._has_prose = False  # outside blocks

    @property
    def is_open(self) -> bool:
        return self._in_block or self._in_span

    def follow(self, text: str) -> None:
        for mark in _MARKS.findall(text):
            if mark == "\n":
                self._in_span, self._line = False, ""
                continue
            was_fence = self._line == _FENCE
            self._line = (self._line + mark).lstrip()[: len(_FENCE)]
            if self._line == _FENCE:
                if not was_fence:
                    self._in_block, self._in_span = not self._in_block, False
            elif mark == "`":
                self._in_span = not self._in_span
            elif not self._in_block and mark.strip():
                self._has_prose = True

    def holds_example(self, feed: Feed) -> Parse[bool]:
        """Whether the open span or block is an example: prose came before it, and it gets closed."""
        if self._in_block and not self._has_prose:
            return False
        start = feed.at
        end = yield from feed.take_until(_BLOCK_ENDS if self._in_block else _SPAN_ENDS, lambda text: None)
        feed.at = start
        return end not in (None, "\n")


class Thinking(NamedTuple):
    """The tags around a model's thinking."""

    opener: str
    closer: str
    padding: str = "\n"  # between the tags and the text
    before: str = ""  # the opener
    after: str | None = None  # the closer, if not twice the padding

    @property
    def opening(self) -> str:
        return self.before + self.opener + self.padding

    @property
    def closing(self) -> str:
        return self.padding + self.closer + (2 * self.padding if self.after is None else self.after)


class Expectations(NamedTuple):
    """What the prompt and the request say about the reply."""

    in_thinking: bool = False  # the prompt has opened the thinking
    may_think: bool = False  # the reply may open it
    constrained: bool = False  # a grammar makes the whole answer either JSON or calls


class ReplyParser:
    """Runs a format's `read_reply` over a growing text. Its pieces, joined, do not depend on the cuts.

    `read_thinking` and `read_answer` are the steps that most formats are made of.
    """

    def __init__(
        self,
        read_reply: Callable[["ReplyParser"], Parse[None]] | None = None,
        context: CallContext | None = None,
        expectations: Expectations | None = None,
    ) -> None:
        self.feed = Feed()
        self.context = context or CallContext({})
        self.expectations = expectations or Expectations()
        self.thinking = self.expectations.in_thinking
        self.unfinished = False  # whether a call was reported as started that will never be finished
        self._called = False
        self._reread = 0  # characters
        self._after_call = False  # whether the last piece ended a call
        self._pieces: list[Piece] = []
        self._steps = read_reply(self) if read_reply else self.read_answer({})

    def push(self, text: str, *, final: bool = False, cut: bool = False) -> list[Piece]:
        """Takes more text, and returns the pieces that it made certain. `cut`: a limit ended the reply."""
        self.feed.text += text
        self.feed.ended, self.feed.cut = final, cut
        next(self._steps, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def add(self, piece: Piece) -> None:
        """Reports a piece of the reply."""
        self._after_call = isinstance(piece, ToolCall)
        self._called = self._called or self._after_call
        if isinstance(piece, ToolArguments) and self._pieces and isinstance(self._pieces[-1], ToolArguments):
            self._pieces[-1] = ToolArguments(text=self._pieces[-1].text + piece.text)
        else:
            self._pieces.append(piece)

    def read_thinking(self, tags: Thinking, readers: Mapping[str, CallReader]) -> Parse[None]:
        """Reads the thinking at the start of the reply, if there is any."""
        feed = self.feed
        while self.expectations.may_think and (yield from feed.take_after_space(tags.opener)):
            self.thinking = True
        if not self.thinking:
            return
        if self.expectations.constrained:  # the grammar asks for the calls after the thinking
            readers = {}
        reasoning, words = (
            _Trimmed(lambda text: self.add(Reasoning(text=text))),
            Words([tags.closer, *readers]),
        )
        yield from feed.skip_space()
        while (trigger := (yield from feed.take_until(words, reasoning))) and trigger != tags.closer:
            after = feed.at
            feed.at -= len(trigger)
            if self._may_look and (yield from self._read_last_calls(tags.closer, readers)):
                break
            self._go_back(after)
            reasoning(trigger)
        self.thinking = False
        while (yield from feed.take_after_space(tags.closer)):
            pass
        yield from feed.skip_space()
        feed.answer_start = feed.at

    def read_answer(self, readers: Mapping[str, CallReader], tags: Collection[str] = ()) -> Parse[None]:
        """Reads content to the end. At each trigger in `readers`, its reader looks for calls.

        The triggers that are among `tags` mark a call for certain, and the others are only signs of one.
        """
        feed, code = self.feed, CodeSpans()
        if not readers:
            yield from feed.take_until(NO_WORDS, self.add)
            return
        content, triggers, start = _Trimmed(self.add, code.follow), Words(readers), feed.at
        yield from feed.skip_space()
        feed.answer_start, feed.at = feed.at, start
        while trigger := (yield from feed.take_until(triggers, content)):
            start = feed.at = feed.at - len(trigger)
            calls = CallSink(feed, self.context, lambda p: content(p) if isinstance(p, str) else self.add(p))
            try:
                if not self._may_look or (self.expectations.constrained and not calls.begins_reply):
                    raise NotACallError
                if code.is_open and (trigger not in tags or (yield from code.holds_example(feed))):
                    raise NotACallError
                yield from readers[trigger](calls)
            except (NotACallError, TooDeepError):
                if calls.inside:
                    yield from self._give_up(calls, content)
                elif calls.start > start:  # some calls of a list were read
                    self._go_back(calls.start)
                else:
                    self._go_back(start + len(trigger))
                    content(trigger)
            else:
                if self._after_call:
                    yield from feed.skip_space()
                    feed.answer_start = feed.at
        if not self._called and not self.unfinished:
            content.flush()

    def read_calls(self, reader: CallReader, start: int) -> Parse[None]:
        """Reads calls that something from `start` on has announced. If that fails, the rest is content."""
        calls = CallSink(self.feed, self.context, self.add)
        calls.start = start
        try:
            yield from reader(calls)
        except (NotACallError, TooDeepError):
            yield from self._give_up(calls, _Trimmed(self.add))

    @property
    def _may_look(self) -> bool:
        return self._reread < _REREAD_CHARACTERS

    def _go_back(self, position: int) -> None:
        self._reread += max(self.feed.at - position - _FREE_REREAD_CHARACTERS, 0)
        self.feed.at = position

    def _give_up(self, calls: CallSink, content: "_Trimmed") -> Parse[None]:
        """Makes content of a call with no certain meaning, and of all after it, which it may quote."""
        self.unfinished = calls.started is not None
        if self.unfinished and self.feed.cut:  # it may have been right, and the client learns of the limit
            self.feed.at = len(self.feed.text)
            return
        self.feed.at = calls.start
        yield from self.feed.take_until(NO_WORDS, content)
        content.flush()

    def _read_last_calls(self, closer: str, readers: Mapping[str, CallReader]) -> Parse[bool]:
        """Reads calls inside the thinking. They count only if it ends with them."""
        pieces: list[Piece] = []
        longest_first = sorted(readers, key=len, reverse=True)
        while trigger := (yield from self.feed.look_after_space(*longest_first)):
            yield from self.feed.skip_space()
            calls = CallSink(self.feed, self.context, pieces.append, until=closer)
            try:
                yield from readers[trigger](calls)
            except (NotACallError, TooDeepError):
                return False
            if any(isinstance(piece, str) for piece in pieces):
                return False
            if (yield from calls.is_at_end(closer)):
                end, openers = self.feed.at, Words(each for each in readers if len(each) > 1)
                if (yield from self.feed.take_until(openers, lambda text: None)):
                    return False  # the answer has calls too, so these were their drafts
                self.feed.at = end
                for piece in pieces:
                    self.add(piece)
                return True
        return False


class _Trimmed:
    """Passes text on, but holds white space back until something follows it."""

    def __init__(self, sink: Sink, observer: Sink = lambda text: None) -> None:
        """`observer` is given all text at once."""
        self._observer = observer
        self._held = ""
        self._sink = sink

    def __call__(self, text: str) -> None:
        self._observer(text)
        text = self._held + text
        body = text.rstrip()
        self._held = text[len(body) :]
        if body:
            self._sink(body)

    def flush(self) -> None:
        if self._held:
            self._sink(self._held)
        self._held = ""
