"""Serves Anthropic's `POST /v1/messages` and `/v1/messages/count_tokens`."""

import re
from typing import Annotated, Any, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response

import strata
from strata.server.http.access import OWNER
from strata.server.http.streams import json_response
from strata.server.protocols.anthropic_replies import MessageWriter
from strata.server.protocols.conversation import ChatRequest, Conversation
from strata.server.protocols.fields import (
    PEERS_FIELDS,
    Cap,
    Fields,
    Json,
    converted,
    read_fields,
    required,
    thinking,
    tool,
)
from strata.server.protocols.parts import parts_of
from strata.server.protocols.replies import respond
from strata.server.service import Service

# Claude Code begins its system prompt with this line. It differs between requests, which spoils the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")

_HARMLESS = frozenset({
    "cache_control", "context_management", "diagnostics", "inference_geo", "metadata",
    "service_tier", "speed", "user_profile_id", "workspace_id",
})  # fmt: skip
_UNSUPPORTED: dict[str, list[Any]] = {
    **PEERS_FIELDS,
    "compaction": [],
    "container": [],
    "mcp_servers": [],
    "thread": [],
}
_MODES: dict[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}


class _ToolDefinition(msgspec.Struct):
    name: str | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class _ChangedTool(msgspec.Struct):
    """What a `tool_addition` or `tool_removal` block names or defines."""

    name: str | None = None
    definition: _ToolDefinition | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingConfig(msgspec.Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: int | None = None


class _Format(msgspec.Struct, tag="json_schema"):
    schema: Json


class _OutputConfig(msgspec.Struct):
    effort: str | None = None
    format: _Format | None = None


class _InputMessage(msgspec.Struct):
    role: Literal["system", "user", "assistant"]
    content: Any = None
    # Of a system message:
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: _OutputConfig | None = None


class _MessagesFields(Fields, kw_only=True):
    harmless = _HARMLESS
    unsupported = _UNSUPPORTED

    messages: Annotated[list[_InputMessage], msgspec.Meta(min_length=1)]
    system: Any = None
    max_tokens: Cap | None = None
    stop_sequences: list[str] | None = None
    tools: list[_ToolDefinition] = msgspec.field(default_factory=list)
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _ThinkingConfig = msgspec.field(default_factory=_ThinkingConfig)
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    output_format: _Format | None = None  # the older place of `output_config.format`
    chat_template_kwargs: Json | None = None


async def messages(service: Service, request: Request) -> Response:
    fields, chat = await read_fields(request, _MessagesFields, _translate)
    options = chat.options
    if fields.max_tokens == 0:
        options = {**options, **fields.only_filling_the_cache()}
    engine = await service.take_turn(request, fields.model)
    writer = MessageWriter(engine.info, options.get("max_tokens"))
    generation = service.chat(chat.messages, options, owner=request.scope[OWNER])
    return await respond(request, generation, writer, stream=fields.stream)


async def count_tokens(service: Service, request: Request) -> Response:
    fields, chat = await read_fields(request, _MessagesFields, _translate)
    await service.take_turn(request, fields.model, generates=False)
    ids = await service.tokenize_chat(chat.messages, chat.options, owner=request.scope[OWNER])
    return json_response({"input_tokens": len(ids)})


class _Tools:
    """The request's tools, which its system messages may add to and withdraw."""

    def __init__(self, declared: list[_ToolDefinition]) -> None:
        self._declared = list(declared)
        self._redefined: dict[str | None, _ToolDefinition] = {}
        self._withdrawn: set[str | None] = set()

    def change(self, block: Json, place: str) -> None:
        changed: _ChangedTool = converted(block.get("tool"), _ChangedTool, f"{place}.tool")
        name = changed.definition.name if changed.definition else changed.name
        if block["type"] == "tool_removal":
            self._withdrawn.add(name)
            return
        self._withdrawn.discard(name)
        if changed.definition:
            self._redefined[name] = changed.definition

    def offered(self) -> list[_ToolDefinition]:
        unchanged = [each for each in self._declared if each.name not in self._redefined]
        return [each for each in (*unchanged, *self._redefined.values()) if each.name not in self._withdrawn]


def _translate(fields: _MessagesFields) -> ChatRequest:
    tools = _Tools(fields.tools)
    conversation = _conversation(fields, tools)
    callable, anthropics_own = [], []  # the second come without a schema
    for i, each in enumerate(tools.offered()):
        if each.type is None or each.type == "custom":
            name = required(each.name, f"tools[{i}].name")
            callable.append(tool(name, each.description, each.input_schema, each.strict))
        else:
            anthropics_own.append(each.name or each.type)
    conversation.note_missing_tools(anthropics_own)

    choice, format = fields.tool_choice, fields.output_config.format or fields.output_format
    thinks = fields.thinking.type != "disabled"
    options: strata.Chat = {
        **fields.sampling(fields.max_tokens),
        **thinking(thinks, _effort(fields), fields.thinking.budget_tokens, fields.chat_template_kwargs),
        "stop": fields.stop_sequences or fields.stop or None,
        "tools": callable,
        "tool_choice": _MODES[choice.type],
        "tool_names": [required(choice.name, "tool_choice.name")] if choice.type == "tool" else None,
        "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
        "json_schema": format.schema if format else None,
    }
    # Under a schema the library refuses, as it should: the client would join a whole answer to its own start.
    return conversation.finish(options, continues=options["tool_choice"] != "required")


def _conversation(fields: _MessagesFields, tools: _Tools) -> Conversation:
    conversation = Conversation()
    if system := _BILLING_LINE.sub("", conversation.parts.text(fields.system, "system")):
        conversation.add("system", system)
    last_question = max((i for i, each in enumerate(fields.messages) if each.role == "user"), default=0)
    for i, message in enumerate(fields.messages):
        place = f"messages[{i}].content"
        if message.role == "assistant":
            conversation.add_reply(message.content, place)
        elif message.role == "user":
            conversation.add_message("user", message.content, place)
        else:
            blocks = []
            for block, where in parts_of(message.content, place):
                if block["type"] in ("tool_addition", "tool_removal"):
                    tools.change(block, where)
                else:
                    blocks.append(block)
            is_cleared = message.clear_at == "next_user_message" and i < last_question
            if blocks and not is_cleared:
                conversation.add_message("system", blocks, place)
    return conversation


def _effort(fields: _MessagesFields) -> str | None:
    """Returns the latest effort that the request or one of its system messages has set."""
    configs = [fields.output_config, *(message.output_config for message in fields.messages)]
    return next((config.effort for config in reversed(configs) if config and config.effort), None)
