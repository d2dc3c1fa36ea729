"""The public options and events of a request. Fields may be added, so all are keyword-only.

An option's range and its flag are declared here, with its type, and nowhere else.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Generator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict

from msgspec import Meta

from strata._checks import Help
from strata._schemas import decoded, schema_of

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_Probability = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]


@dataclass(frozen=True, init=False, slots=True)
class Tool:
    """A function that the model may call. A type, such as a dataclass, may be given for `parameters`."""

    name: str
    description: str
    parameters: Mapping[str, Any]  # the JSON schema of its arguments
    strict: bool  # whether every call must match that schema

    def __init__(
        self,
        *,
        name: str,
        description: str = "",
        parameters: Mapping[str, Any] | type = {},  # noqa: B006 - it is copied
        strict: bool = False,
    ) -> None:
        fields = {
            "name": name,
            "description": description,
            "parameters": schema_of(parameters),
            "strict": strict,
        }
        for field, value in fields.items():
            object.__setattr__(self, field, dict(value) if isinstance(value, dict) else value)


@dataclass(frozen=True, kw_only=True, slots=True)
class Reasoning:
    """A piece of the model's thinking, which is no part of the answer."""

    text: str


@dataclass(frozen=True, kw_only=True, slots=True)
class ToolCallStarted:
    """The model has begun a call. `ToolArguments` follow, and a `ToolCall` unless it never finishes."""

    id: str
    name: str


@dataclass(frozen=True, kw_only=True, slots=True)
class ToolArguments:
    """A piece of the latest call's JSON."""

    text: str


@dataclass(frozen=True, kw_only=True, slots=True)
class ToolCall:
    """A finished call."""

    id: str
    name: str
    arguments: str  # a JSON object: all of its pieces


ChatEvent = Reasoning | ToolCallStarted | ToolArguments | ToolCall


class Sampling(TypedDict, total=False):
    """Options of `Engine.generate` and `Engine.chat`. None is the same as leaving one out."""

    # The default is the rest of the context, to which a larger cap is shortened.
    max_tokens: Annotated[int, Meta(ge=0)] | None
    temperature: Annotated[
        Annotated[float, Meta(ge=0, le=100)] | None,
        Help("0 takes the best token"),
    ]
    top_k: Annotated[
        Annotated[int, Meta(ge=-1)] | None,  # other servers spell "all" as -1
        Help("keep the N likeliest tokens; 0: all"),
    ]
    top_p: Annotated[
        _Probability | None,
        Help("keep the likeliest tokens that have this probability together"),
    ]
    min_p: Annotated[
        _Probability | None,
        Help("drop tokens below this share of the best one's probability"),
    ]
    repetition_penalty: Annotated[
        Annotated[float, Meta(ge=0.01, le=100)] | None,
        Help("on tokens of the prompt and the output; 1: none"),
    ]
    presence_penalty: Annotated[
        _Penalty | None,
        Help("on tokens of the output; 0: none"),
    ]
    frequency_penalty: Annotated[
        _Penalty | None,
        Help("on tokens of the output, for each time that they occur; 0: none"),
    ]
    seed: int | None  # of 64 bits, signed or unsigned; default: random
    logit_bias: Mapping[int, float] | None  # token id: added to its logit
    stop: str | Sequence[str] | None  # text that ends the output and is left out of it
    # Sees each piece of the content. To end the reply, as at its cap, it returns how many characters to keep.
    cut_off: Callable[[str], int | None] | None
    ignore_eos: bool | None  # go on past end-of-turn tokens
    # How many of the likeliest tokens to report at each position.
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None
    allowed_tokens: Collection[int] | None  # choose among these ids only
    prompt_logprobs: bool | None  # score the prompt, in `PromptToken` events
    cache_salt: str | None  # only requests with the same salt share cached conversations
    cache_prompt: bool | None  # False takes nothing from the conversation cache, and leaves nothing in it


class Chat(Sampling, total=False):
    """Options of `Engine.chat`."""

    tools: Sequence[Tool | Mapping[str, Any]] | None  # or as OpenAI declares them
    tool_choice: Literal["auto", "none", "required"] | None
    tool_names: Sequence[str] | None  # of the tools to choose from; default: all
    parallel_tool_calls: bool | None  # False ends the reply with its first call
    json_schema: Mapping[str, Any] | type | None  # that the content must match, or a type that has one
    reasoning_effort: Annotated[
        Effort | None,
        Help("how much to think", default="the template's"),
    ]
    reasoning_budget: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Help("end the thinking after N tokens"),
    ]
    reply_start: str | None  # text that the reply goes on from, without thinking further
    reply_reasoning: str | None  # the reply's thinking so far. Without `reply_start`, it goes on from there
    template_variables: Mapping[str, Any] | None


@dataclass(frozen=True, kw_only=True, slots=True)
class Started:
    """The first event: the request is valid and queued. It does not wait for the device."""

    prompt_tokens: int


@dataclass(frozen=True, kw_only=True, slots=True)
class Candidate:
    """One of the likeliest tokens at a position."""

    id: int
    logprob: float


@dataclass(frozen=True, kw_only=True, slots=True)
class PromptToken:
    """A scored token of the prompt. With `prompt_logprobs`, all of them come before the output."""

    id: int
    text: str
    logprob: float | None  # None for the first token, which nothing predicts
    top_logprobs: tuple[Candidate, ...]


@dataclass(frozen=True, kw_only=True, slots=True)
class Token:
    """A generated token. An end-of-turn token that ends the output is reported too, without text.

    `text` is the content that became certain with this token: part of a character, or the possible start of a
    stop string, is held back for a later event. `Engine.token_bytes` gives the token's own bytes.
    """

    id: int
    text: str
    logprob: float  # of the model's own distribution, before penalties and temperature
    top_logprobs: tuple[Candidate, ...]


@dataclass(frozen=True, kw_only=True, slots=True)
class ExpertTraffic:
    """Counts where the chosen experts lay, and what it cost to bring them.

    An expert counts once in a window, however many of its tokens chose it.
    """

    vram: int = 0  # in the device's slots
    ram: int = 0  # in the mirror
    disk: int = 0
    read_ahead: int = 0  # experts that decode read from disk on a prediction
    read_ahead_used: int = 0  # those of them that were then chosen. They count in `disk` too
    link_bytes: int = 0  # of experts, between the host and the device, both ways
    disk_bytes: int = 0
    stalled_seconds: float = 0.0  # while the device waited for the host to bring experts
    cpu: int = 0  # those of `ram` and `disk` that the CPU computed beside a card
    cpu_bytes: int = 0
    disk_seconds: float = 0.0  # the part of decode's `stalled_seconds` in which it waited for the drive


@dataclass(frozen=True, kw_only=True, slots=True)
class Done:
    """The last event of a request that did not fail."""

    finish_reason: Literal["stop", "length", "tool_calls"]
    stop_string: str | None = None  # that ended it
    text: str  # what was still held back
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0  # those of them that were thinking
    prompt_seconds: float  # reading the prompt, which yields the first token; queueing is not counted
    decode_seconds: float  # the other completion_tokens - 1
    traffic: ExpertTraffic = ExpertTraffic()  # of the whole request
    decode_traffic: ExpertTraffic = ExpertTraffic()  # the part of it that came after the prompt
    kv_fetches: int = 0  # with `kv_resident`, the blocks of the KV cache that decode fetched from RAM
    cached_tokens: int = 0  # those of the prompt that the conversation cache spared the device
    drafts_proposed: int = 0
    drafts_accepted: int = 0


Event = Started | PromptToken | Token | ChatEvent | Done


@dataclass(frozen=True, kw_only=True, slots=True)
class Completion:
    """A whole reply, which awaiting a `Generation` gives."""

    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    tokens: tuple[Token, ...]
    scored_prompt: tuple[PromptToken, ...]  # with `prompt_logprobs`
    parsed: Any  # with `json_schema`, the answer decoded. None if there is no whole answer
    done: Done

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message, to append to the conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: each for key, each in more.items() if each}


class Generation(AsyncIterator[Event]):
    """The events of one request, which the first read validates and queues. Await it for the whole reply.

    Leaving an `async for` over it, cancelling a read, `aclose()` and dropping it each end the request.
    To look at an event and go on, use `await anext(generation)`. The constructor is private.
    """

    def __init__(self, events: AsyncGenerator[Event, None], schema: Any = None, /) -> None:
        self._events = events
        self._schema = schema
        self._has_lost_text = False  # to a read before any await

    def __await__(self) -> Generator[Any, None, Completion]:
        return self._whole().__await__()

    async def _whole(self) -> Completion:
        has_lost_text, events = self._has_lost_text, [event async for event in self]
        if has_lost_text or not events or not isinstance(done := events[-1], Done):
            raise RuntimeError("a generation that has been read cannot be awaited; do one or the other")
        tokens = tuple(event for event in events if isinstance(event, Token))
        text = "".join(token.text for token in tokens) + done.text
        is_answered = self._schema is not None and done.finish_reason == "stop" and done.stop_string is None
        return Completion(
            text=text,
            reasoning="".join(event.text for event in events if isinstance(event, Reasoning)),
            tool_calls=tuple(event for event in events if isinstance(event, ToolCall)),
            tokens=tokens,
            scored_prompt=tuple(event for event in events if isinstance(event, PromptToken)),
            parsed=decoded(text, self._schema) if is_answered else None,
            done=done,
        )

    async def __aiter__(self) -> AsyncIterator[Event]:
        # Only the loop refers to this generator, so asyncio closes it after a `break`
        # even if the caller keeps `self` in a variable.
        async with aclosing(self._events):
            async for event in self._events:
                self._has_lost_text = not isinstance(event, Started)
                yield event

    async def __anext__(self) -> Event:
        event = await anext(self._events)
        self._has_lost_text = not isinstance(event, Started)
        return event

    async def aclose(self) -> None:
        """End the request. The device finishes the window that it has begun, and at most one step more."""
        await self._events.aclose()
