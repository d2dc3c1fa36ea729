"""Gemma's notation for arguments: JSON with bare keys, whose strings lie unescaped between `<|"|>` tags."""

from collections.abc import Mapping

from strata.chat.parsing.calls import MAX_NAME, NotACallError
from strata.chat.parsing.feed import Feed, Parse, Sink, Words
from strata.chat.parsing.values import MAX_DEPTH, TooDeepError, as_json, read_json, to_json

QUOTE = '<|"|>'

_QUOTES = Words([QUOTE])
_MAX_BARE = 4096  # characters of a value without quotes


def write_value(value: object) -> str:
    """Spells a decoded JSON value."""
    if isinstance(value, str):
        return QUOTE + value + QUOTE
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{write_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(write_value, value)) + "]"
    return to_json(value)


def read_members(feed: Feed, sink: Sink, depth: int = 0) -> Parse[None]:
    """Passes on an object as JSON, from after its `{` to before its `}`. Raises NotACallError."""
    separator = ""
    while not (yield from feed.look_after_space("}", "<tool_call|>")):
        sink(separator)
        yield from _read_key(feed, sink)
        sink(": ")
        yield from _read_value(feed, sink, depth)
        if not (yield from feed.take_after_space(",")):
            return
        separator = ", "


def _read_key(feed: Feed, sink: Sink) -> Parse[None]:
    yield from feed.skip_space()
    if (yield from feed.look_after_space(QUOTE, '"', "'")):
        yield from _read_string(feed, sink)
    else:
        key = yield from feed.take_while(lambda char: char not in ":<{}\n,", MAX_NAME)
        if not key:
            raise NotACallError
        sink(to_json(key.rstrip()))
    if not (yield from feed.take_after_space(":")):
        raise NotACallError


def _read_value(feed: Feed, sink: Sink, depth: int) -> Parse[None]:
    if depth >= MAX_DEPTH:
        raise TooDeepError
    if (yield from feed.look_after_space(QUOTE, '"', "'")):
        yield from _read_string(feed, sink)
    elif opener := (yield from feed.take_after_space("{", "[")):
        closer = "}" if opener == "{" else "]"
        sink(opener)
        yield from (read_members if opener == "{" else _read_items)(feed, sink, depth + 1)
        if not (yield from feed.take_after_space(closer)):
            raise NotACallError
        sink(closer)
    else:
        yield from _read_bare(feed, sink)


def _read_items(feed: Feed, sink: Sink, depth: int) -> Parse[None]:
    separator = ""
    while not (yield from feed.look_after_space("]")):
        sink(separator)
        yield from _read_value(feed, sink, depth)
        if not (yield from feed.take_after_space(",")):
            return
        separator = ", "


def _read_string(feed: Feed, sink: Sink) -> Parse[None]:
    yield from feed.skip_space()
    if not (yield from feed.take(QUOTE)):  # the model has fallen into JSON
        yield from read_json(feed, sink)
        return
    after = feed.at
    if (yield from feed.take(QUOTE)) and (yield from feed.take(",", "}", "]", ":", "<tool_call|>")):
        feed.at = after  # it is empty. Otherwise its opening tag was doubled
    sink('"')
    if not (yield from feed.take_until(_QUOTES, lambda text: sink(to_json(text)[1:-1]))):
        raise NotACallError
    yield from feed.take(QUOTE)
    sink('"')


def _read_bare(feed: Feed, sink: Sink) -> Parse[None]:
    """Reads a number or a constant, or a simple string that has lost one of its tags or both."""
    text = yield from feed.take_while(lambda char: char not in ",:{}[]<", _MAX_BARE)
    if (yield from feed.take(QUOTE)):
        if not text or text[0].isspace():
            raise NotACallError
        sink(to_json(text))
    elif not text.strip() or not (yield from feed.peek()):  # it may have been cut
        raise NotACallError
    else:
        sink(as_json(text) or to_json(text.strip()))
