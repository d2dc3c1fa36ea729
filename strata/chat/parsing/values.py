"""Reads the JSON values of arguments, and gives a type to those that markup writes as bare text."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from strata.chat.parsing.feed import Feed, Parse, Sink
from strata.chat.schemas import TYPES, Schema, Variant
from strata.chat.validation import is_valid

# A client sends a call back inside its next request, whose body may be nested 64 levels deep.
MAX_DEPTH = 48

NOT_JSON = object()

# Some templates show earlier arguments as Python prints them, and models copy that.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class TooDeepError(Exception):
    """A value is nested more than `MAX_DEPTH` levels deep."""


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=dict)


def from_json(text: str) -> Any:
    """The value, or NOT_JSON if `text` is invalid or gives one key two different values."""
    try:
        msgspec.json.decode(text)  # stricter than `json` about NaN, huge numbers and lone surrogates
        return json.loads(text, object_pairs_hook=_unambiguous)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return NOT_JSON


def read_json(feed: Feed, sink: Sink, depth: int = 0) -> Parse[int]:
    """Passes on one value, going by its brackets and quotes alone, with harmless slips put right.

    Those are line breaks in strings, trailing commas, single quotes and Python's names for constants.
    `depth` brackets are open already. Returns how many still are, if the text ends or a tag comes first.
    """
    while char := (yield from feed.peek()):
        if char == "<" or (depth == 0 and (char in ",:]}" or char.isspace())):
            break
        if char in "\"'":
            yield from _read_string(feed, sink)
        elif char.isalpha():
            word = yield from feed.take_while(str.isalpha, most=16)
            sink(_PYTHON_WORDS.get(word, word))
        else:
            feed.at += 1
            if char != "," or not (yield from feed.look_after_space("]", "}")):
                sink(char)
            if char in "[{":
                depth += 1
            elif char in "]}":
                depth -= 1
        if depth > MAX_DEPTH:
            raise TooDeepError
        if depth == 0 and char in "\"']}":
            break
    return depth


def read_value(feed: Feed) -> Parse[Any]:
    """The next value, decoded, or NOT_JSON."""
    pieces: list[str] = []
    yield from feed.skip_space()
    yield from read_json(feed, pieces.append)
    return from_json("".join(pieces))


def is_always_string(schema: Schema, key: str) -> bool:
    """Whether an argument is a string whatever its text, so that it can be streamed."""
    return all(
        variant.types <= {"string"} and variant.named_types != {"string", "null"}
        for variant in _value_variants(schema, schema.objects, key)
    )


def can_hold(schema: Schema, key: str, text: str) -> bool:
    """Whether bare text reads as a value of some type that the argument may have."""
    return _matching_json(schema, text, _value_variants(schema, schema.objects, key)) is not None


def typed_arguments(schema: Schema, texts: Mapping[str, str]) -> dict[str, str]:
    """The JSON of each argument that markup gave as bare text.

    Where the arguments as a whole are a union, only the branches that they fit have a say. Text that is
    valid for no type of its argument is left for the tool to complain about.
    """
    objects = schema.objects
    if len(objects) > 1:
        objects = [variant for variant in objects if _fits(schema, variant, texts)] or objects
    typed = {}
    for key, text in texts.items():
        variants = _value_variants(schema, objects, key)
        typed[key] = _matching_json(schema, text, variants) or _likeliest_json(text, variants)
    return typed


def _fits(schema: Schema, variant: Variant, texts: Mapping[str, str]) -> bool:
    return set(variant.required) <= texts.keys() and all(
        _matching_json(schema, text, _value_variants(schema, [variant], key)) for key, text in texts.items()
    )


def _value_variants(schema: Schema, objects: Sequence[Variant], key: str) -> list[Variant]:
    """What an argument may be. A branch that declares it counts before one that only tolerates it."""
    declaring = [variant for variant in objects if key in variant.keys] or objects
    found = []
    for variant in declaring:
        variants = schema.variants(variant.property(key))
        found += [Variant([])] if variants is None else variants
    typed = [variant for variant in found if variant.types != TYPES]
    return typed if typed and len(declaring) > 1 else found


def _matching_json(schema: Schema, text: str, variants: Sequence[Variant]) -> str | None:
    """The JSON that bare text stands for under one of `variants`. A string is the last choice."""
    others = [variant for variant in variants if variant.types - {"string"}]
    if others and (spelled := as_json(text)):
        value = from_json(spelled)
        if not isinstance(value, str) and is_valid(schema, others, value):
            return spelled
    return to_json(text) if is_valid(schema, variants, text) else None


def _likeliest_json(text: str, variants: Sequence[Variant]) -> str:
    """The JSON of bare text that is valid for none of `variants`, by their types alone."""
    types = frozenset().union(*(variant.named_types for variant in variants))
    if types == TYPES:
        types = frozenset().union(*(variant.types for variant in variants))
    spelled = as_json(text) if types - {"string"} else None
    if spelled and ("string" not in types or (spelled == "null" and "null" in types)):
        return spelled
    return to_json(text)


def as_json(text: str) -> str | None:
    """`text` as valid JSON, or None. The model's own spelling is kept, so no digit of a number is lost."""
    feed, pieces = Feed(text.strip(), ended=True), list[str]()
    next(read_json(feed, pieces.append), None)
    spelled = "".join(pieces)
    return spelled if feed.at == len(feed.text) and from_json(spelled) is not NOT_JSON else None


def _read_string(feed: Feed, sink: Sink) -> Parse[None]:
    quote = yield from feed.peek()
    feed.at += 1
    sink('"')
    while char := (yield from feed.peek()):
        feed.at += 1
        if char == quote:
            sink('"')
            return
        if char == "\\":
            escaped = yield from feed.peek()
            feed.at += len(escaped)
            sink("'" if escaped == "'" else char + escaped)
        else:
            sink(to_json(char)[1:-1] if char < " " or char == '"' else char)


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs) and any(found[key] != value for key, value in pairs):
        raise ValueError("a key has two values")
    return found
