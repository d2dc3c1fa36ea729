"""Turns a caller's prompt and sampling options into a request, or says what is wrong with them."""

import hashlib
import logging
import reprlib
import secrets
from collections.abc import Collection, Mapping, Set
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from functools import cache
from itertools import compress
from numbers import Integral
from typing import Annotated, Any, NamedTuple, Self, cast

import msgspec
from msgspec import Meta

from strata._checks import Checks
from strata._errors import ContextLengthError, ModelError, RequestError
from strata._model import SamplingDefaults
from strata._types import Chat, Sampling
from strata.engine.scheduling.prompt import Prompt
from strata.engine.scheduling.request_state import RequestState
from strata.worker.messages import MAX_BIASES, Sampler

logger = logging.getLogger(__name__)

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow on the device
_SEEDS = range(-(1 << 63), 1 << 64)  # clients send signed and unsigned ones
_SUPPRESSED = -1e6  # a bias that no logit or temperature outweighs
_Bias = Annotated[float, Meta(ge=-100, le=100)]
_Stops = Annotated[list[Any], Meta(max_length=MAX_STOPS)]
_Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_CHARACTERS)]
# Options that hold other values. They are checked where they are used, so that a refusal names the part.
_COMPOUND_OPTIONS = frozenset([
    "logit_bias", "stop", "cut_off", "allowed_tokens",
    "tools", "tool_names", "json_schema", "template_variables",
])  # fmt: skip
_DEFAULTS = {
    **asdict(SamplingDefaults()),
    "logit_bias": {},
    "ignore_eos": False,
    "top_logprobs": 0,
    "prompt_logprobs": False,
    "cache_prompt": True,
    "cache_salt": "",
}
_FILE_KEYS = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
}

_check = Checks(RequestError)


class _Presets(NamedTuple):
    """The sampling that a family's makers recommend, with thinking and without.

    A GGUF file has room for one recommendation, and many files have none. A model that can think needs two.
    """

    with_thinking: Mapping[str, float]
    without_thinking: Mapping[str, float]


# From Qwen's model cards. Some also suggest a presence penalty against loops. It is left to the user, since
# it counts against every name that a reply has used once, and code must repeat its names exactly.
_QWEN3 = _Presets(
    with_thinking={"temperature": 0.6, "top_p": 0.95, "top_k": 20},
    without_thinking={"temperature": 0.7, "top_p": 0.8, "top_k": 20},
)
_QWEN35 = _Presets(
    with_thinking={"temperature": 1.0, "top_p": 0.95, "top_k": 20},
    without_thinking={"temperature": 0.7, "top_p": 0.8, "top_k": 20},
)
_PRESETS_BY_ARCHITECTURE = {
    "qwen3": _QWEN3,
    "qwen3moe": _QWEN3,
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35,
    "qwen4exp": _QWEN35,
}


def _preset(metadata: Mapping[str, Any], *, thinks: bool) -> Mapping[str, float]:
    """Returns the makers' sampling options, or none if models of many makers share the architecture."""
    presets = _PRESETS_BY_ARCHITECTURE.get(str(metadata.get("general.architecture")))
    if presets is None:
        return {}
    return presets.with_thinking if thinks else presets.without_thinking


def given_options(options: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Returns those of these options that are not None, with each single value checked against `Chat`."""
    return {
        name: value if name in _COMPOUND_OPTIONS else _check.value(name, value, Chat.__annotations__[name])
        for name, value in options.items()
        if name in names and value is not None
    }


def sampling_defaults(metadata: Mapping[str, Any], *, thinks: bool = False) -> dict[str, Any]:
    """Returns our default sampling, overridden by the family's preset and then by the model's file.

    `thinks` says whether the model thinks by default, which is the mode that its file speaks of.
    """
    defaults = {**_DEFAULTS, **_preset(metadata, thinks=thinks)}
    for key, name in _FILE_KEYS.items():
        if key not in metadata:
            continue
        try:
            value = _check.value(name, metadata[key], Sampling.__annotations__[name])
            # A top_k of -1 means all, as does 0, and 0.95 is stored as 0.949999988.
            defaults[name] = max(value, 0) if name == "top_k" else round(value, 6)
        except RequestError as error:
            logger.warning("not using the file's %s: %s", key, error)
    return defaults


def too_long(size: str, max_context: int, tokens: int | None = None) -> ContextLengthError:
    """Returns the error for a prompt of this `size`, in words, that does not fit the context."""
    return ContextLengthError(
        f"the prompt ({size}) exceeds the available context size ({max_context} tokens); "
        "shorten it or raise the maximum context",
        prompt_tokens=tokens,
        max_context=max_context,
    )


def token_id(name: str, value: object, vocab_size: int) -> int:
    """Returns `value`, a part of the argument `name`, as a plain int if the vocabulary has such a token."""
    if type(value) is int:
        token = value
    elif isinstance(value, Integral) and not isinstance(value, bool):
        token = int(value)  # without msgspec, whose cost for each call adds up over a long prompt
    else:
        raise _check.refusal(f"a token id in {name}", "an integer of at least 0", value)
    if not 0 <= token < vocab_size:
        raise RequestError(
            f"token id {reprlib.repr(token)} in {name} is out of range: "
            f"the vocabulary has {vocab_size} tokens"
        )
    return token


@cache
def _token_ids(vocab_size: int) -> type[list[int]]:
    return list[Annotated[int, Meta(ge=0, lt=vocab_size)]]


def id_sequence(name: str, value: object) -> Collection[object]:
    """Returns `value` if it is a list, a tuple or a flat array. The ids inside are still to be checked."""
    is_flat = isinstance(value, Collection) and getattr(value, "ndim", 1) == 1
    if not is_flat or isinstance(value, str | bytes | bytearray | Mapping | Set):
        raise _check.refusal(name, "a list of token ids", value)
    return cast(Collection[object], value)


@dataclass(frozen=True, kw_only=True)
class RequestValidator:
    """Checks requests against one model's vocabulary and context, and fills in its default sampling."""

    vocab_size: int
    max_context: int
    stop_ids: frozenset[int]
    defaults: Mapping[str, Any]
    # What overrides the defaults in a reply that thinks (True), or in one that does not (False).
    by_thinking: Mapping[bool, Mapping[str, Any]] = field(default_factory=dict)
    turn_ends: frozenset[int] = frozenset()  # the tokens that end a message, beside `stop_ids`
    suppressed: frozenset[int] = frozenset()  # the tokens that the model's file forbids

    @classmethod
    def of_model(
        cls,
        metadata: Mapping[str, Any],
        *,
        vocab_size: int,
        max_context: int,
        stop_ids: frozenset[int],
        thinks_by_default: bool,
        turn_ends: frozenset[int] = frozenset(),
    ) -> Self:
        """Makes a validator with the model's recommended sampling, with thinking and without."""
        other_mode = not thinks_by_default
        import numpy as np  # late, so that `import strata` stays quick

        listed = np.ravel(metadata.get("tokenizer.ggml.suppress_tokens", np.zeros(0, int)))
        if listed.dtype.kind not in "iu" or len(listed) > MAX_BIASES // 2:
            raise ModelError(
                f"the key tokenizer.ggml.suppress_tokens must list at most {MAX_BIASES // 2} token ids; "
                "use another file"
            )
        return cls(
            vocab_size=vocab_size,
            max_context=max_context,
            stop_ids=stop_ids,
            defaults=sampling_defaults(metadata, thinks=thinks_by_default),
            by_thinking={other_mode: _preset(metadata, thinks=other_mode)},
            turn_ends=turn_ends,
            suppressed=frozenset(token for token in listed.tolist() if 0 <= token < vocab_size),
        )

    def sampling(self, *, thinks: bool | None = None) -> SamplingDefaults:
        """Returns the values that `request` gives to the sampling options that are left out."""
        defaults = self._defaults(thinks)
        return SamplingDefaults(**{each.name: defaults[each.name] for each in fields(SamplingDefaults)})

    def request(
        self, prompt: object, sampling: Mapping[str, Any], *, thinks: bool | None = None
    ) -> RequestState:
        """Returns the request that the scheduler will run, or raises a RequestError that says what is wrong.

        `prompt` is token ids, or a chat's `Prompt`. `thinks` says whether the reply to a chat begins by
        thinking. It is None for a plain prompt.
        """
        if unknown := sampling.keys() - Sampling.__annotations__.keys():
            raise RequestError(
                f"there is no sampling option {reprlib.repr(min(unknown))}; "
                f"choose from {', '.join(Sampling.__annotations__)}"
            )
        given = given_options(sampling, Sampling.__annotations__)
        options = self._defaults(thinks) | given
        if "cut_off" in given and not callable(given["cut_off"]):
            raise _check.refusal("cut_off", "a function", given["cut_off"])
        cap = options.get("max_tokens", self.max_context)
        # Some servers take 0 for no cap, so it must be plain that an empty reply is wanted.
        if cap == 0 and not (options["prompt_logprobs"] or given.get("cache_prompt")):
            raise RequestError(
                "max_tokens must be at least 1, unless prompt_logprobs or cache_prompt is true"
            )
        whole = prompt if isinstance(prompt, Prompt) else None
        ids = self._prompt(
            whole.ids if whole is not None else id_sequence("the prompt", prompt), generates=cap > 0
        )
        turn_ends = self.stop_ids | self.turn_ends
        return RequestState(
            prompt=whole or Prompt(ids),
            max_tokens=min(cap, self.max_context - len(ids)),
            sampler=self._sampler(options, len(ids)),
            mask=self._mask(options["allowed_tokens"]) if "allowed_tokens" in options else None,
            stop_ids=frozenset() if options["ignore_eos"] else self.stop_ids,
            score_prompt=options["prompt_logprobs"],
            turns=list(compress(range(1, len(ids)), map(turn_ends.__contains__, ids))),
            cache_prompt=options["cache_prompt"],
            # Only a digest is kept, since a salt may be long and is a secret.
            cache_salt=hashlib.sha256(options["cache_salt"].encode(errors="surrogatepass")).digest(),
        )

    def _defaults(self, thinks: bool | None) -> dict[str, Any]:
        overrides = {} if thinks is None else self.by_thinking.get(thinks, {})
        return {**self.defaults, **overrides}

    def _prompt(self, prompt: Collection[object], *, generates: bool) -> list[int]:
        if len(prompt) == 0:
            raise RequestError("the prompt is empty; give at least one token")
        if len(prompt) > self.max_context:
            raise too_long(f"{len(prompt)} tokens", self.max_context, len(prompt))
        if len(prompt) == self.max_context and generates:
            raise too_long(f"{len(prompt)} tokens, and one to generate", self.max_context, len(prompt))
        with suppress(msgspec.ValidationError):  # at the speed of C, since every turn brings all ids again
            return msgspec.convert(prompt, _token_ids(self.vocab_size))
        return [token_id("the prompt", token, self.vocab_size) for token in prompt]

    def _sampler(self, options: Mapping[str, Any], prompt_length: int) -> Sampler:
        greedy = options["temperature"] < _GREEDY_BELOW or options["top_p"] == 0
        top_k = options["top_k"]
        seed = options.get("seed", secrets.randbits(64))
        if seed not in _SEEDS:
            raise _check.refusal("seed", f"an integer from {_SEEDS[0]} to {_SEEDS[-1]}", seed)
        return Sampler(
            temperature=0.0 if greedy else options["temperature"],
            top_k=top_k if 0 < top_k < self.vocab_size else 0,
            top_p=1.0 if greedy else options["top_p"],
            min_p=options["min_p"],
            seed=seed % (1 << 64),
            repetition_penalty=options["repetition_penalty"],
            presence_penalty=options["presence_penalty"],
            frequency_penalty=options["frequency_penalty"],
            prompt_length=prompt_length,
            biases=self._biases(options["logit_bias"]),
            top_logprobs=options["top_logprobs"],
        )

    def _biases(self, biases: object) -> list[tuple[int, float]]:
        by_token = _check.value("logit_bias", biases, dict, "a mapping from token ids to numbers")
        if len(by_token) > (most := MAX_BIASES - len(self.suppressed)):
            raise RequestError(f"logit_bias has {len(by_token)} entries; give at most {most}")
        given = {
            token_id("logit_bias", token, self.vocab_size): _check.value("a value in logit_bias", bias, _Bias)
            for token, bias in by_token.items()
        }
        return list((given | dict.fromkeys(self.suppressed, _SUPPRESSED)).items())

    def _mask(self, allowed: object) -> bytes:
        """Returns the allowed tokens as bits: token t is bit t % 8 of byte t // 8."""
        tokens = allowed if isinstance(allowed, Set) else id_sequence("allowed_tokens", allowed)
        if len(tokens) == 0:
            raise RequestError("allowed_tokens is empty; allow at least one token, or leave it out")
        mask = bytearray((self.vocab_size + 7) // 8)
        for value in tokens:
            token = token_id("allowed_tokens", value, self.vocab_size)
            mask[token // 8] |= 1 << token % 8
        return bytes(mask)


def stop_strings(stop: object) -> list[str]:
    """Returns the option `stop`, which may be one string or several, as a checked list."""
    if stop is None:
        return []
    stops = [stop] if isinstance(stop, str) else stop
    texts = _check.value("stop", stops, _Stops, f"a string or a list of up to {MAX_STOPS} strings")
    wanted = f"text of 1 to {MAX_STOP_CHARACTERS} characters"
    return [_check.value("a stop string", text, _Stop, wanted) for text in texts]
