"""Reads a call in a markup, in which values are bare text between tags. Qwen's is

    <tool_call>
    <function=write>
    <parameter=path>
    a.txt
    </parameter>
    </function>
    </tool_call>

A regular call is streamed. At the first tag that is out of place, the reader waits for the rest of the reply,
and `markup_repair` works out whether that tag is a slip or a quotation.
"""

from collections.abc import Mapping

from strata.chat.parsing.calls import CallSink, NotACallError
from strata.chat.parsing.feed import NO_WORDS, Feed, Parse, Words
from strata.chat.parsing.json_calls import read_arguments, take_closers
from strata.chat.parsing.markup_repair import OpenCall, repair
from strata.chat.parsing.markups import Markup
from strata.chat.parsing.values import is_always_string, to_json, typed_arguments
from strata.chat.schemas import Schema


def read_function(calls: CallSink, markup: Markup, *, marked: bool) -> Parse[None]:
    """Reads a call from its function's opening tag. `marked` says whether the tag for calls has come."""
    feed = calls.feed
    name = yield from markup.read_name(feed)
    if name is None:
        raise NotACallError
    if marked and name in calls.context.tools:
        calls.begin(name)
    while (yield from feed.look_after_space(markup.function)):
        if (yield from markup.read_name(feed)) != name:
            raise NotACallError
    closers = list(markup.closers.values())
    if calls.context.schema(name).keys:  # then a value's closing tag here would end one that has lost its key
        closers.remove(markup.parameter_end)
    following = yield from feed.look_after_space(markup.parameter, "{", *closers)
    if following is None:  # a tag that prose only mentions
        raise NotACallError
    if not calls.inside:
        calls.begin(name)

    if following == markup.parameter:
        yield from _read_parameters(calls, markup, calls.context.schema(name))
        return
    if following == "{":  # Llama 3's form, which other models also fall into
        yield from read_arguments(calls)
        declared = calls.context.schema(name).keys
        if declared and not calls.arguments().keys() <= declared:  # a value whose opening tag was dropped
            raise NotACallError
    else:
        calls.add("{}")
    closed = yield from take_closers(calls, closers)
    if (yield from feed.look_after_space(markup.parameter)) or not (closed or (yield from calls.is_at_end())):
        raise NotACallError
    calls.finish()


class _Arguments:
    """Writes a call's JSON as the bare text of its parameters arrives. A string is streamed."""

    def __init__(self, calls: CallSink, markup: Markup, schema: Schema) -> None:
        self.texts: dict[str, str] = {}  # of the parameters that have ended
        self._calls = calls
        self._markup = markup
        self._schema = schema
        # In a union, a later argument may decide the type of an earlier one, so all wait for the end.
        self._waits = len(schema.objects) > 1
        self._written = 0  # parameters whose key is in the JSON
        self._streamed: int | None = None  # characters of the open parameter, if it is a string

    def open(self, key: str) -> None:
        if not self._waits and is_always_string(self._schema, key):
            self._write(key, '"')
            self._streamed = 0

    def extend(self, text: str) -> None:
        if self._streamed is not None:
            self._calls.add(to_json(text)[1:-1])
            self._streamed += len(text)

    def close(self, key: str, text: str) -> None:
        """Ends a parameter. `text` is all of its value, of which `extend` has had the beginning."""
        self.texts[key] = text
        if self._streamed is not None:
            self._calls.add(to_json(text[self._streamed :])[1:])
            self._streamed = None
        elif not self._waits:
            self._write_typed({key: text})

    def finish(self) -> None:
        missing = self._schema.keys - self.texts.keys()
        for text in self.texts.values():
            if "<" in text and any(key in text and self._markup.hides(key, text) for key in missing):
                raise NotACallError  # that parameter has ended up in this one's value
        if self._waits:
            self._write_typed(self.texts)
        self._calls.add("}")
        self._calls.finish(self.texts)

    def _write_typed(self, texts: Mapping[str, str]) -> None:
        for key, value in typed_arguments(self._schema, texts).items():
            self._write(key, value)

    def _write(self, key: str, value: str) -> None:
        self._calls.add(f"{', ' if self._written else '{'}{to_json(key)}: {value}")
        self._written += 1


def _read_parameters(calls: CallSink, markup: Markup, schema: Schema) -> Parse[None]:
    feed, arguments, closer = calls.feed, _Arguments(calls, markup, schema), markup.parameter_end
    key = yield from markup.read_key(feed)
    if key is None:
        raise NotACallError
    while True:
        arguments.open(key)
        if markup.padding:
            yield from _take_trailing_spaces(feed)
        after_tag = feed.at
        is_padded = bool((yield from feed.take(markup.padding)))
        start = feed.at
        tag = yield from feed.take_until(markup.tags_in_value, arguments.extend)
        text = feed.text[start : feed.at - len((tag if markup.padding else closer) or "")]
        if tag == f"\n{closer}" or (tag == closer and not (is_padded and text)):
            after_value = feed.at
            following = yield from markup.read_key(feed)
            if following in schema.keys and following != key and following not in arguments.texts:
                arguments.close(key, text)
                key = following
                continue
            feed.at = after_value
            if (yield from _take_regular_end(calls, markup)):
                arguments.close(key, text)
                arguments.finish()
                return
        call = OpenCall(markup, schema, arguments.texts, key, after_tag)
        yield from _read_irregular_rest(calls, arguments, call)
        return


def _take_trailing_spaces(feed: Feed) -> Parse[None]:
    """Takes the spaces at the end of an opening tag's line, which are no part of the value."""
    after_tag = feed.at
    yield from feed.take_while(lambda char: char == " ", most=8)
    following = yield from feed.peek()
    if following == "\r":  # then the value's line ends cannot be told from the markup's
        raise NotACallError
    if following != "\n":
        feed.at = after_tag


def _take_regular_end(calls: CallSink, markup: Markup) -> Parse[bool]:
    """Takes the closing tags, if the reply ends or another call begins after them.

    With anything else after them they may be a quotation, and the value may go on.
    """
    feed = calls.feed
    if not (yield from feed.take_after_space(markup.function_end)):
        return False
    if markup.shares_block and (yield from feed.look_after_space(markup.function)):
        return True
    if markup.block_end and not (yield from feed.take_after_space(markup.block_end)):
        return False
    next_call = markup.block or markup.function
    return bool((yield from feed.look_after_space(next_call))) or (yield from calls.is_at_end())


def _read_irregular_rest(calls: CallSink, arguments: _Arguments, call: OpenCall) -> Parse[None]:
    feed = calls.feed
    feed.at = call.value_start
    until = yield from feed.take_until(Words([calls.until]) if calls.until else NO_WORDS, lambda text: None)
    text = feed.text[: feed.at - len(until or "")]
    reading = repair(text, call, calls.context, cut=until is None and feed.cut)
    if reading is None:
        raise NotACallError
    for key, value in reading.texts.items():
        if key != call.key:
            arguments.open(key)
        arguments.close(key, value)
    feed.at = reading.end
    arguments.finish()
