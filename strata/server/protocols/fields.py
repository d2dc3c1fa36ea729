"""Reads a request's fields, in any protocol."""

import logging
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, ClassVar, TypeVar, cast

import msgspec
from starlette.requests import Request

import strata
from strata.server.http.body import read_object

_log = logging.getLogger(__name__)

Json = dict[str, Any]
Cap = Annotated[int, msgspec.Meta(ge=-1)]

# Fields of llama.cpp and vLLM that would change the answer on any route, unless they are empty or hold one of
# the values listed. Where a route's schema has a field of the same name, the schema wins.
PEERS_FIELDS: dict[str, list[Any]] = {
    # llama.cpp's
    "dry_multiplier": [0],
    "dynatemp_range": [0],
    "grammar": [],
    "json_schema": [],
    "lora": [],
    "mirostat": [0],
    "n_predict": [-1],
    "n_probs": [0],
    "repeat_last_n": [-1],
    "samplers": [],
    "top_n_sigma": [-1, 0],
    "typical_p": [1],
    "xtc_probability": [0],
    # vLLM's
    "add_generation_prompt": [True],
    "allowed_token_ids": [],
    "bad_words": [],
    "chat_template": [],
    "chat_template_kwargs": [],
    "continue_final_message": [False],
    "documents": [],
    "guided_choice": [],
    "guided_grammar": [],
    "guided_json": [],
    "guided_regex": [],
    "include_stop_str_in_output": [False],
    "min_tokens": [0],
    "prompt_logprobs": [],
    "return_token_ids": [False],
    "stop_token_ids": [],
    "structured_outputs": [],
    "truncate_prompt_tokens": [],
    "use_beam_search": [False],
}

# For these an empty object is a request, not the lack of one.
_MEANT_WHEN_EMPTY = frozenset({"guided_json", "json_schema", "web_search_options"})
_KEPT = 100  # characters at each end of a long complaint


class Fields(msgspec.Struct, kw_only=True):
    """A route's schema. Only types are checked here: the engine knows the ranges."""

    # Of the fields that the schema lacks: those that would not change the answer, and those that would
    # unless they are empty or hold one of the values listed.
    harmless: ClassVar[Collection[str]]
    unsupported: ClassVar[Mapping[str, list[Any]]]

    model: Any = None  # one that is not listed means the loaded model
    stream: bool = False
    # No protocol defines all of these, but llama.cpp or vLLM take them on every route.
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    logit_bias: dict[int, float] | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    cache_prompt: bool | None = None

    def sampling(self, cap: int | None) -> strata.Sampling:
        """Returns the library's sampling options.

        Clients of llama.cpp and vLLM write 0 or -1 for no cap, and -1 for a random seed.
        """
        return strata.Sampling(
            max_tokens=None if cap in (0, -1) else cap,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=first_given(self.repetition_penalty, self.repeat_penalty),
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=None if self.seed == -1 else self.seed,
            logit_bias=self.logit_bias,
            stop=self.stop or None,
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
            cache_prompt=self.cache_prompt,
        )

    def only_filling_the_cache(self) -> strata.Sampling:
        """The options of a request that has its prompt read and cached, and generates nothing."""
        if self.cache_prompt is False:
            raise strata.RequestError("this request only fills the cache, so `cache_prompt` cannot be false")
        return strata.Sampling(max_tokens=0, cache_prompt=True)


_Schema = TypeVar("_Schema", bound=Fields)
_Value = TypeVar("_Value")


async def read_fields(
    request: Request, schema: type[_Schema], translate: Callable[[_Schema], _Value]
) -> tuple[_Schema, _Value]:
    """The request's fields, and what `translate` makes of them. Both are worked out on a thread."""

    def use(body: Json) -> tuple[_Schema, _Value]:
        fields = _checked(body, schema)
        return fields, translate(fields)

    return await read_object(request, use)


def _checked(fields: Json, schema: type[_Schema]) -> _Schema:
    unknown = []
    for name, value in fields.items():
        if name in schema.harmless or name in schema.__struct_fields__:
            continue
        if (neutral := schema.unsupported.get(name)) is None:
            unknown.append(name)
        elif value not in neutral and (value not in ("", [], {}) or name in _MEANT_WHEN_EMPTY):
            other = "".join(f" or send {msgspec.json.encode(v).decode()}" for v in neutral[:1])
            raise strata.RequestError(f"`{name}` is not supported on this route; leave it out{other}")
    parsed: _Schema = converted(fields, schema)
    if unknown:
        _log.warning("ignoring request fields that no protocol we know defines: %.200a", unknown[:20])
    return parsed


def converted(value: object, kind: Any, place: str | None = None) -> Any:
    """Converts a decoded value to `kind`, or raises a RequestError that names its `place`."""
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        reason = _shortened(str(error))
        raise strata.RequestError(f"invalid {f'`{place}`' if place else 'request'}: {reason}") from None


def encoded(value: object) -> msgspec.Raw:
    """A part of a reply, encoded ahead so that encoding the whole does not hold the GIL for long."""
    return msgspec.Raw(msgspec.json.encode(value))


def _shortened(reason: str) -> str:
    """Shortens one of msgspec's complaints.

    It may quote a value of any length, and ends with that value's place.
    """
    return reason if len(reason) <= 3 * _KEPT else f"{reason[:_KEPT]}...{reason[-_KEPT:]}"


def required(value: _Value | None, place: str) -> _Value:
    """Returns `value`, or refuses the request if a field that its type of part needs is missing."""
    if value is None:
        raise strata.RequestError(f"`{place}` is missing")
    return value


def first_given(*values: _Value | None) -> _Value | None:
    """Returns the first value that is not None."""
    return next((value for value in values if value is not None), None)


def thinking(on: bool | None, effort: str | None, budget: int | None, variables: Json | None) -> strata.Chat:
    """Returns the library's options for thinking.

    `on` is a plain switch, or None if the request has none. The template's `variables` win over it.
    """
    if on is False:
        return strata.Chat(reasoning_effort="none", template_variables=variables or None)
    if on and effort is None and budget != 0:
        # This overrides a default of no thinking. An effort would too, but it changes the cached prefix.
        variables = {"enable_thinking": True, **(variables or {})}
    return strata.Chat(
        reasoning_effort=cast(Any, effort), reasoning_budget=budget, template_variables=variables or None
    )


def tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> strata.Tool:
    """Declares a function, with defaults for what a client left out."""
    return strata.Tool(
        name=name,
        description=description or "",
        parameters=parameters or {"type": "object", "properties": {}},
        strict=bool(strict),
    )
