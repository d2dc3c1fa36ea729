"""Serves OpenAI's `POST /v1/completions`."""

import codecs
from collections.abc import Sequence
from typing import cast

import anyio
from starlette.requests import Request
from starlette.responses import Response

import strata
from strata.server.http.access import OWNER
from strata.server.protocols.choices import each_choice, respond_with_choices
from strata.server.protocols.fields import Json, encoded, read_fields
from strata.server.protocols.openai_fields import ChoiceFields
from strata.server.protocols.openai_replies import ChoiceWriter, finish_reason, finite
from strata.server.service import Service


class _CompletionFields(ChoiceFields, kw_only=True):
    prompt: str | list[int | str | list[int]]
    suffix: str = ""
    echo: bool = False
    logprobs: int | None = None  # how many alternatives to report
    return_token_ids: bool = False

    @property
    def scores_prompt(self) -> bool:
        return self.echo and (self.logprobs is not None or self.cap == 0)


async def completions(service: Service, request: Request) -> Response:
    fields, prompts = await read_fields(request, _CompletionFields, _prompts)
    sampling = fields.sampling(fields.cap)
    sampling["top_logprobs"] = fields.logprobs
    sampling["prompt_logprobs"] = fields.scores_prompt
    if fields.echo and fields.cap == 0:
        sampling["max_tokens"] = 0

    options = each_choice(fields, sampling, len(prompts))
    engine, choices = await service.take_turn(request, fields.model), []
    for prompt in prompts:
        echo = await _plain_echo(engine, fields, prompt)
        read = await engine.tokenize_infill(cast(str, prompt), fields.suffix) if fields.suffix else prompt
        for each in options:
            generation = service.generate(read, each, owner=request.scope[OWNER])
            choices.append((generation, _CompletionWriter(engine, fields, echo)))
    return await respond_with_choices(request, fields, choices)


async def _plain_echo(engine: strata.Engine, fields: _CompletionFields, prompt: str | list[int]) -> str:
    """The prompt's text, unless it is going to arrive token by token with its scores."""
    if not fields.echo or fields.scores_prompt:
        return ""
    if isinstance(prompt, str):
        return prompt
    fitting = prompt[: engine.info.max_context]  # a longer one is about to be refused
    return await anyio.to_thread.run_sync(engine.detokenize, fitting)


def _prompts(fields: _CompletionFields) -> list[str | list[int]]:
    given = fields.prompt
    is_one = isinstance(given, str) or set(map(type, given)) <= {int}
    prompts = cast(list[str | list[int]], [given] if is_one else given)
    if any(isinstance(prompt, int) for prompt in prompts):
        raise strata.RequestError("`prompt` must be a text, a list of ids, or a list of those")
    if fields.suffix and (fields.echo or not all(isinstance(prompt, str) for prompt in prompts)):
        raise strata.RequestError("`suffix` needs a `prompt` of text, and no `echo`")
    return prompts


class _CompletionWriter(ChoiceWriter):
    """Writes one text completion.

    Keeps count of the characters so far, because `text_offset` runs on through a stream.
    """

    def __init__(self, engine: strata.Engine, fields: _CompletionFields, echo: str) -> None:
        super().__init__("cmpl", "text_completion", engine, fields)
        self._engine = engine
        self._fields = fields
        self._echo = echo
        self._gives_ids = fields.return_token_ids or not engine.info.has_tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._characters = 0

    def choice(self, events: Sequence[strata.Event]) -> Json | None:
        echo = self._echo if isinstance(events[0], strata.Started) else ""
        if isinstance(events[-1], strata.Started) and not echo:
            return None
        spoken = (strata.PromptToken, strata.Token, strata.Done)
        choice = {
            "index": 0,
            "text": echo + "".join(event.text for event in events if isinstance(event, spoken)),
            "logprobs": None if self._fields.logprobs is None else self._logprobs(events),
            "finish_reason": finish_reason(events),
        }
        if self._gives_ids:
            choice["token_ids"] = [event.id for event in events if isinstance(event, strata.Token)]
        return choice

    def _logprobs(self, events: Sequence[strata.Event]) -> Json:
        tokens = [event for event in events if isinstance(event, strata.PromptToken | strata.Token)]
        return {
            "tokens": [self._name(token.id) for token in tokens],
            "token_logprobs": [None if token.logprob is None else finite(token.logprob) for token in tokens],
            "top_logprobs": [encoded(self._alternatives(token)) for token in tokens],
            "text_offset": [self._advance(token.id) for token in tokens],
        }

    def _alternatives(self, token: strata.PromptToken | strata.Token) -> dict[str, float] | None:
        """The likeliest tokens and, as OpenAI has it, the one that was taken."""
        if token.logprob is None:
            return None
        scores = {other.id: other.logprob for other in token.top_logprobs} | {token.id: token.logprob}
        return {self._name(id): finite(logprob) for id, logprob in scores.items()}

    def _name(self, id: int) -> str:
        """Names a token for `top_logprobs`.

        Names are the keys of an object, so parts of characters must not all become U+FFFD.
        """
        data = self._engine.token_bytes(id)
        try:
            return data.decode() or f"token_id:{id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _advance(self, id: int) -> int:
        offset = self._characters
        self._characters += len(self._decoder.decode(self._engine.token_bytes(id)))
        return offset
