"""Answers a request for several completions: `n` of a prompt, or a list of prompts."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from typing import Any, TypeVar, cast

from starlette.requests import Request
from starlette.responses import Response

import strata
from strata.server.http.failures import Failure
from strata.server.protocols.fields import Json
from strata.server.protocols.openai_fields import ChoiceFields
from strata.server.protocols.openai_replies import ChoiceWriter
from strata.server.protocols.replies import Writer, respond

MAX_CHOICES = 64

_SUMMED = ("completion_tokens", "reasoning_tokens", "decode_seconds", "drafts_proposed", "drafts_accepted")
_OF_PROMPTS = ("prompt_tokens", "cached_tokens", "prompt_seconds")  # which count once for each prompt

_Options = TypeVar("_Options", bound=strata.Sampling)


def each_choice(fields: ChoiceFields, options: _Options, prompts: int = 1) -> list[_Options]:
    """Returns the options for each of a prompt's `n` choices. Given a seed, each has the next."""
    if not 1 <= fields.n * prompts <= MAX_CHOICES:
        raise strata.RequestError(
            f"`n` times the number of prompts must be from 1 to {MAX_CHOICES}; send fewer"
        )
    seed = cast(int | None, options.get("seed"))
    if seed is None:
        return [options] * fields.n
    return [options, *(cast(_Options, {**options, "seed": (seed + i) % 2**64}) for i in range(1, fields.n))]


async def respond_with_choices(
    request: Request, fields: ChoiceFields, choices: Sequence[tuple[strata.Generation, ChoiceWriter]]
) -> Response:
    generations, writers = zip(*choices, strict=True)
    if len(choices) == 1:
        return await respond(request, generations[0], writers[0], stream=fields.stream)
    joined = strata.Generation(_in_turn(generations))
    return await respond(
        request, joined, _Choices(writers, fields.n), stream=fields.stream, count=len(choices)
    )


async def _in_turn(generations: Sequence[strata.Generation]) -> AsyncGenerator[strata.Event, None]:
    """Queues all, so that they run together and any refusal comes first. Then yields each one's events."""
    async with AsyncExitStack() as stack:
        starts = [await anext(await stack.enter_async_context(aclosing(each))) for each in generations]
        for event, generation in zip(starts, generations, strict=True):
            while not isinstance(event, strata.Done):
                yield event
                event = await anext(generation)
            yield event


class _Choices(Writer):
    """Writes the events of one choice after another's, in the first one's envelope."""

    def __init__(self, writers: Sequence[ChoiceWriter], per_prompt: int) -> None:
        self._writers, self._envelope = writers, writers[0]
        self._per_prompt = per_prompt
        self._ended: list[strata.Done] = []

    def whole(self, events: Sequence[strata.Event], done: strata.Done) -> Json:
        choices, first = [], 0
        for at, event in enumerate(events):
            if isinstance(event, strata.Done):
                choices.append(self._choice(events[first : at + 1]))
                first = at + 1
        return self._envelope.enclosed(choices, self._total())

    def frames(self, event: strata.Event) -> bytes:
        choice = self._choice([event])
        return self._envelope.chunks(
            choice, self._total() if len(self._ended) == len(self._writers) else None
        )

    def failed(self, failure: Failure) -> bytes:
        return self._envelope.failed(failure)

    def _choice(self, events: Sequence[strata.Event]) -> Json | None:
        index = len(self._ended)
        choice = self._writers[index].choice(events)
        if isinstance(events[-1], strata.Done):
            self._ended.append(events[-1])
        return choice and choice | {"index": index}

    def _total(self) -> strata.Done:
        parts = dict.fromkeys(_SUMMED, self._ended) | dict.fromkeys(
            _OF_PROMPTS, self._ended[:: self._per_prompt]
        )
        sums: dict[str, Any] = {name: sum(getattr(each, name) for each in parts[name]) for name in parts}
        return replace(self._ended[0], **sums)
