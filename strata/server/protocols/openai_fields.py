"""Reads the request fields that OpenAI's protocols share, and refuses those that we cannot honour.

Among them are custom tools, which take free text. To a model, one is a function of one string.
"""

from typing import Any, Literal

import msgspec

import strata
from strata.server.protocols.fields import PEERS_FIELDS, Cap, Fields, Json, first_given, tool

# These do not change the answer.
HARMLESS = frozenset({
    "metadata", "parallel_tool_calls", "prediction", "prompt_cache_key",
    "prompt_cache_options", "prompt_cache_retention", "safety_identifier", "service_tier", "store", "user",
})  # fmt: skip

# These would change it, unless they are empty or hold one of the values listed.
# Where a route's schema has a field of the same name, the schema wins.
_UNSUPPORTED: dict[str, list[Any]] = {
    **PEERS_FIELDS,
    # OpenAI's
    "audio": [],
    "best_of": [1],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [],
    "modalities": [["text"]],
    "moderation": [],
    "n": [1],
    "reasoning_effort": [],
    "response_format": [{"type": "text"}],
    "suffix": [],
    "tool_choice": ["none", "auto"],
    "tools": [],
    "top_logprobs": [0],
    "verbosity": ["medium"],
    "web_search_options": [],
    # OpenRouter's and Anthropic's
    "reasoning": [],
    "thinking": [],
}

_INPUT = "input"
_SCHEMA = {"type": "object", "properties": {_INPUT: {"type": "string"}}, "required": [_INPUT]}


class StreamOptions(msgspec.Struct):
    """The `stream_options` field."""

    include_usage: bool | None = None


class _Schema(msgspec.Struct):
    schema: Json | None = None


class Format(msgspec.Struct):
    """Chat's `response_format`, or the flatter `text.format` of Responses."""

    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None
    json_schema: _Schema | None = None

    def enforced(self) -> Json | None:
        """Returns the schema that the answer must match, or None for plain text."""
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.type == "json_schema" and schema is None:
            raise strata.RequestError("a format of type `json_schema` needs a `schema`")
        return None if self.type == "text" else {"type": "object"} if schema is None else schema


class SharedFields(Fields, kw_only=True):
    """The fields that chat completions, text completions and infill all have."""

    harmless = HARMLESS
    unsupported = _UNSUPPORTED

    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    max_tokens: Cap | None = None
    max_completion_tokens: Cap | None = None
    n_predict: Cap | None = None  # llama.cpp's

    @property
    def cap(self) -> int | None:
        """The most tokens that the reply may have, under any of its names."""
        return first_given(self.max_completion_tokens, self.max_tokens, self.n_predict)


class ChoiceFields(SharedFields, kw_only=True):
    """The fields of a route whose reply has a list of choices."""

    n: int = 1


class Grammar(msgspec.Struct, omit_defaults=True, kw_only=True):
    """What a custom tool's input must match."""

    syntax: str | None = None
    definition: str | None = None


def custom_tool(name: str, description: str | None, grammar: Grammar | None) -> strata.Tool:
    """Declares a custom tool as a function of one string."""
    text = description or ""
    if grammar and grammar.definition:
        text = f"{text}\n`{_INPUT}` must match this {grammar.syntax} grammar:\n{grammar.definition}".lstrip()
    return tool(name, text, _SCHEMA, strict=False)


def custom_arguments(text: str | None) -> Json:
    """The function's arguments, for a call in a history."""
    return {_INPUT: text or ""}


def custom_input(arguments: str) -> str:
    """The tool's input, from the arguments that the model wrote.

    A lone string is the input under any name. Anything else goes to the tool whole, so that no part is lost.
    """
    try:
        (text,) = msgspec.json.decode(arguments, type=dict[str, str]).values()
    except (msgspec.DecodeError, ValueError):
        return arguments
    return text
