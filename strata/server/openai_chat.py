"""`POST /v1/chat/completions`."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response

import strata
from strata.server.body import read_object
from strata.server.openai_fields import SharedFields, parse_fields
from strata.server.openai_replies import Json, envelope, finish_reason, finite, reply, text_of
from strata.server.service import Service


class _Part(msgspec.Struct):
    type: str
    text: str | None = None


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Any = None
    function_call: Any = None
    audio: Any = None


class _Fields(SharedFields, kw_only=True):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    logprobs: bool = False
    top_logprobs: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None


async def chat_completions(service: Service, request: Request) -> Response:
    fields = parse_fields(await read_object(request), _Fields)
    if fields.top_logprobs and not fields.logprobs:
        raise strata.RequestError("`top_logprobs` needs `logprobs` to be true")
    messages = [_for_template(message, f"messages[{i}]") for i, message in enumerate(fields.messages)]
    sampling = fields.sampling()
    sampling["top_logprobs"] = fields.top_logprobs

    engine = service.require_engine()
    generation = engine.chat(messages, template_variables=fields.chat_template_kwargs, **sampling)
    head = envelope("chatcmpl", "chat.completion.chunk" if fields.stream else "chat.completion", engine)
    return await reply(request, fields, generation, head, partial(_choice, engine, fields))


def _for_template(message: _Message, place: str) -> dict[str, str]:
    if message.role in ("tool", "function"):
        raise strata.RequestError(f"`{place}.role` is `{message.role}`, but tools are not supported")
    for name in ("tool_calls", "function_call", "audio"):
        if getattr(message, name):
            raise strata.RequestError(f"`{place}.{name}` is not supported; leave it out")
    if message.content is None and message.role != "assistant":
        raise strata.RequestError(f"`{place}.content` is missing")
    turn = {
        "role": "system" if message.role == "developer" else message.role,
        "content": _text(message.content or "", f"{place}.content"),
        "name": message.name,
        "reasoning_content": message.reasoning_content,
    }
    return {key: value for key, value in turn.items() if value is not None}


def _text(content: str | list[_Part], place: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for i, part in enumerate(content):
        if part.type != "text":
            raise strata.RequestError(f"`{place}[{i}]` is of type {part.type[:40]!r}; only text is supported")
        if part.text is None:
            raise strata.RequestError(f"`{place}[{i}].text` is missing")
        texts.append(part.text)
    return "\n".join(texts)


def _choice(engine: strata.Engine, fields: _Fields, events: Sequence[strata.Event]) -> Json:
    message = {"role": "assistant"} if isinstance(events[0], strata.Started) else {}
    message["content"] = text_of(events)
    tokens = [event for event in events if isinstance(event, strata.Token)] if fields.logprobs else []
    scores = [
        _score(engine, token) | {"top_logprobs": [_score(engine, other) for other in token.top_logprobs]}
        for token in tokens
    ]
    return {
        "index": 0,
        "delta" if fields.stream else "message": message,
        "logprobs": {"content": scores, "refusal": None} if scores else None,
        "finish_reason": finish_reason(events),
    }


def _score(engine: strata.Engine, token: strata.Token | strata.Candidate) -> Json:
    data = engine.token_bytes(token.id)
    return {"token": data.decode(errors="replace"), "logprob": finite(token.logprob), "bytes": list(data)}
