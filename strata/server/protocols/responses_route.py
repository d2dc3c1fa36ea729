"""Serves OpenAI's `POST /v1/responses`."""

from functools import partial
from typing import Any, Literal, NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import Response

import strata
from strata.server.http.access import OWNER
from strata.server.protocols.conversation import ChatRequest, Verbosity, binds_answer
from strata.server.protocols.fields import PEERS_FIELDS, Cap, Fields, Json, encoded, read_fields, thinking
from strata.server.protocols.openai_fields import HARMLESS, Format
from strata.server.protocols.replies import respond
from strata.server.protocols.responses_items import ItemReader
from strata.server.protocols.responses_replies import ResponseWriter
from strata.server.protocols.responses_tools import Declaration, Origin
from strata.server.service import Service
from strata.server.stored_responses import StoredResponses

_HARMLESS = HARMLESS | {
    "access_programs", "background_options", "client_metadata", "image", "max_tool_calls",
    "storage_routing", "stream_options",
}  # fmt: skip
_UNSUPPORTED: dict[str, list[Any]] = {
    **PEERS_FIELDS,
    "background": [False],
    "context_management": [],
    "conversation": [],
    "moderation": [],
    "prompt": [],
    "response_format": [{"type": "text"}],
    "top_logprobs": [0],
    "truncation": ["disabled"],
}
_ECHOED = (
    "instructions", "max_output_tokens", "temperature", "top_p", "parallel_tool_calls", "tools",
    "tool_choice", "previous_response_id", "store",
)  # fmt: skip
_KEEP_THINKING = {"preserve_thinking": True}  # the switch of Qwen's templates, from Qwen3.6 on


class _ReasoningConfig(msgspec.Struct):
    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class _TextConfig(msgspec.Struct):
    format: Format | None = None
    verbosity: Verbosity | None = None


class _CacheOptions(msgspec.Struct):
    prewarm: bool | None = None


class _ResponsesFields(Fields, kw_only=True):
    harmless = _HARMLESS
    unsupported = _UNSUPPORTED

    input: str | list[Json] | None = None
    previous_response_id: str | None = None
    store: bool = True
    instructions: str | None = None
    max_output_tokens: Cap | None = None
    tools: list[Declaration] = msgspec.field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Declaration = "auto"
    parallel_tool_calls: bool = True
    reasoning: _ReasoningConfig = msgspec.field(default_factory=_ReasoningConfig)
    text: _TextConfig = msgspec.field(default_factory=_TextConfig)
    include: list[str] = msgspec.field(default_factory=list)
    prompt_cache_options: _CacheOptions = msgspec.field(default_factory=_CacheOptions)
    chat_template_kwargs: Json | None = None


class _Translation(NamedTuple):
    chat: ChatRequest
    origins: dict[str, Origin]
    settings: Json  # that the response repeats
    seals: bool
    given: bytes  # the JSON of the items that the request adds, if the response is to be stored


async def responses(service: Service, request: Request) -> Response:
    stored, owner = service.stored_responses, request.scope[OWNER]
    fields, translation = await read_fields(request, _ResponsesFields, partial(_translate, stored, owner))
    messages, options = translation.chat
    engine = await service.take_turn(request, fields.model)
    context = await _effective_context(engine, fields.reasoning.context)
    reasoning = {"effort": options.get("reasoning_effort"), "context": context}
    settings = translation.settings | {"model": engine.info.name, "reasoning": reasoning}
    keep = (
        partial(stored.keep, owner, fields.previous_response_id, translation.given) if fields.store else None
    )
    writer = ResponseWriter(settings, translation.origins, seals=translation.seals, keep=keep)
    generation = service.chat(messages, options, owner=owner)
    return await respond(request, generation, writer, stream=fields.stream)


def _translate(stored: StoredResponses, owner: str, fields: _ResponsesFields) -> _Translation:
    if "message.output_text.logprobs" in fields.include:
        raise strata.RequestError("logprobs are not supported on this route; use /v1/chat/completions")
    earlier = stored.conversation(owner, fields.previous_response_id) if fields.previous_response_id else []
    given = (
        [{"role": "user", "content": fields.input}] if isinstance(fields.input, str) else fields.input or []
    )
    given = stored.resolved(owner, given)
    items = _read_items(fields, earlier, given)
    conversation, variables = items.conversation, fields.chat_template_kwargs
    conversation.note_missing_tools(items.toolbox.hosted)
    conversation.ask_for_verbosity(fields.text.verbosity)
    if fields.reasoning.context == "current_turn":
        conversation.forget_earlier_thinking()
    elif fields.reasoning.context == "all_turns":
        variables = _KEEP_THINKING | (variables or {})
    options: strata.Chat = {
        **fields.sampling(fields.max_output_tokens),
        **thinking(None, items.effort, None, variables),
        **items.toolbox.options(fields.tool_choice),
        "parallel_tool_calls": fields.parallel_tool_calls,
        "json_schema": items.format.enforced() if items.format else None,
    }
    if fields.prompt_cache_options.prewarm:
        options = {**options, **fields.only_filling_the_cache()}
    return _Translation(
        chat=conversation.finish(options, continues=not binds_answer(options)),
        origins=items.toolbox.origins,
        settings={name: encoded(getattr(fields, name)) for name in _ECHOED},
        seals="reasoning.encrypted_content" in fields.include,
        given=msgspec.json.encode(given) if fields.store else b"",
    )


def _read_items(fields: _ResponsesFields, earlier: list[Json], given: list[Json]) -> ItemReader:
    if not (earlier or given or fields.instructions):
        raise strata.RequestError("`input` is missing or empty; send it, or `instructions`")
    items = ItemReader(fields.reasoning.effort, fields.text.format)
    items.toolbox.declare(fields.tools, replacing=False)
    if fields.instructions:
        items.conversation.add("system", fields.instructions)
    for name, listed in ("previous_response_id", earlier), ("input", given):
        for i, item in enumerate(listed):
            items.add(item, f"{name}[{i}]")
    return items


async def _effective_context(engine: strata.Engine, asked: str | None) -> str | None:
    """The `reasoning.context` that applies. Some templates drop old thinking whatever they are asked."""
    if asked != "all_turns":
        return asked
    question, answer = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
    lengths = {
        await engine.count_tokens([question, reply, question], template_variables=_KEEP_THINKING)
        for reply in (answer, answer | {"reasoning_content": "This is a greeting."})
    }
    return "all_turns" if len(lengths) == 2 else "current_turn"
