"""The request fields that OpenAI's two completion protocols share, and those we cannot honour."""

import logging
from typing import Annotated, Any, TypeVar

import msgspec

import strata

_log = logging.getLogger(__name__)

# These do not change the answer. `model` is among them because any name gets the one model we serve.
_HARMLESS = frozenset({
    "cache_prompt", "metadata", "model", "parallel_tool_calls", "prediction", "prompt_cache_key",
    "prompt_cache_options", "prompt_cache_retention", "safety_identifier", "service_tier", "store", "user",
})  # fmt: skip

# These would change it, unless they are empty or hold one of the values listed.
# Where a route's schema has a field of the same name, the schema wins.
_UNSUPPORTED: dict[str, list[Any]] = {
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
    # OpenRouter's and Anthropic's
    "reasoning": [],
    "thinking": [],
}
# For these an empty object is a request, not the lack of one.
_MEANT_WHEN_EMPTY = frozenset({"guided_json", "json_schema", "web_search_options"})

_Cap = Annotated[int, msgspec.Meta(ge=-1)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class SharedFields(msgspec.Struct, kw_only=True):
    """Only types are checked here. The engine knows the ranges."""

    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    max_tokens: _Cap | None = None
    max_completion_tokens: _Cap | None = None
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

    @property
    def cap(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def sampling(self) -> strata.Sampling:
        penalty = self.repeat_penalty if self.repetition_penalty is None else self.repetition_penalty
        # Clients of llama.cpp and vLLM write -1 for no cap and for a random seed.
        return strata.Sampling(
            max_tokens=None if self.cap in (0, -1) else self.cap,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=None if self.seed == -1 else self.seed,
            logit_bias=self.logit_bias,
            stop=self.stop or None,
            ignore_eos=self.ignore_eos,
        )


_Schema = TypeVar("_Schema", bound=SharedFields)


def parse_fields(fields: dict[str, Any], schema: type[_Schema]) -> _Schema:
    """Checks a request's fields, none of them null, against a route's schema."""
    unknown = []
    for name, value in fields.items():
        if name in _HARMLESS or name in schema.__struct_fields__:
            continue
        if name not in _UNSUPPORTED:
            unknown.append(name)
        elif not _asks_for_nothing(name, value):
            neutral = "".join(f" or send {msgspec.json.encode(v).decode()}" for v in _UNSUPPORTED[name][:1])
            raise strata.RequestError(f"`{name}` is not supported on this route; leave it out{neutral}")
    try:
        parsed = msgspec.convert(fields, schema, str_keys=True)
    except msgspec.ValidationError as error:
        raise strata.RequestError(f"invalid request: {error}") from None
    if unknown:
        _log.warning("ignoring request fields that no protocol we know defines: %.200a", unknown[:20])
    return parsed


def _asks_for_nothing(name: str, value: Any) -> bool:
    return value in _UNSUPPORTED[name] or (value in ("", [], {}) and name not in _MEANT_WHEN_EMPTY)
