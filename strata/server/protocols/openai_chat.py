"""Serves OpenAI's `POST /v1/chat/completions`."""

from typing import Annotated, Any, Literal

import anyio
import msgspec
from starlette.requests import Request
from starlette.responses import Response

import strata
from strata.server.http.access import OWNER
from strata.server.http.streams import json_response
from strata.server.protocols.choices import each_choice, respond_with_choices
from strata.server.protocols.conversation import ChatRequest, Conversation, Verbosity, binds_answer
from strata.server.protocols.fields import Cap, Json, first_given, read_fields, required, thinking, tool
from strata.server.protocols.openai_chat_replies import ChatWriter
from strata.server.protocols.openai_fields import ChoiceFields, Format, Grammar, custom_arguments, custom_tool
from strata.server.service import Service


class _Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _CustomFormat(msgspec.Struct):
    grammar: Grammar | None = None


class _Custom(msgspec.Struct):
    name: str
    description: str | None = None
    format: _CustomFormat | None = None


class _ChatTool(msgspec.Struct):
    """A declaration, or one of those to choose from. Some clients leave its `type` out."""

    type: Literal["function", "custom"] = "function"
    function: _Function | None = None
    custom: _Custom | None = None


class _Allowed(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[_ChatTool]


class _ChatToolChoice(msgspec.Struct):
    type: Literal["function", "custom", "allowed_tools"] = "function"
    function: _Function | None = None
    custom: _Custom | None = None
    allowed_tools: _Allowed | None = None


class _Called(msgspec.Struct):
    name: str
    arguments: Any = None


class _CustomCalled(msgspec.Struct):
    name: str
    input: str | None = None


class _ChatCall(msgspec.Struct):
    id: str | None = None
    function: _Called | None = None
    custom: _CustomCalled | None = None


class _ChatMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Any = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's and OpenRouter's name for it
    tool_calls: list[_ChatCall] | None = None
    tool_call_id: str | None = None
    function_call: _Called | None = None  # the older form of one call, which the role `function` answers


class _ReasoningSwitch(msgspec.Struct):
    """OpenRouter's `reasoning` field."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Cap | None = None


class _ThinkingSwitch(msgspec.Struct):
    """Anthropic's and DeepSeek's `thinking` field."""

    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: Cap | None = None


class _ChatFields(ChoiceFields, kw_only=True):
    messages: Annotated[list[_ChatMessage], msgspec.Meta(min_length=1)]
    tools: list[_ChatTool] = msgspec.field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _ChatToolChoice = "auto"
    parallel_tool_calls: bool | None = None
    response_format: Format | None = None
    verbosity: Verbosity | None = None
    continue_final_message: bool | Literal["content"] | None = None  # vLLM's and llama.cpp's
    add_generation_prompt: bool | None = None  # likewise
    logprobs: bool = False
    top_logprobs: int | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    reasoning: _ReasoningSwitch = msgspec.field(default_factory=_ReasoningSwitch)
    thinking: _ThinkingSwitch = msgspec.field(default_factory=_ThinkingSwitch)
    enable_thinking: bool | None = None  # Qwen's
    think: bool | str | None = None  # Ollama's
    reasoning_budget: Cap | None = None
    thinking_budget: Cap | None = None  # Qwen's
    thinking_budget_tokens: Cap | None = None  # llama.cpp's
    thinking_token_budget: Cap | None = None  # vLLM's


async def chat_completions(service: Service, request: Request) -> Response:
    fields, chat = await read_fields(request, _ChatFields, _translate)
    custom_tools = {each.custom.name for each in fields.tools if each.type == "custom" and each.custom}
    options = each_choice(fields, chat.options)
    engine = await service.take_turn(request, fields.model)
    choices = [
        (
            service.chat(chat.messages, each, owner=request.scope[OWNER]),
            ChatWriter(engine, fields, logprobs=fields.logprobs, custom_tools=custom_tools),
        )
        for each in options
    ]
    return await respond_with_choices(request, fields, choices)


async def apply_template(service: Service, request: Request) -> Response:
    """Serves llama.cpp's route that gives the prompt of a chat, here with its length too."""
    fields, chat = await read_fields(request, _ChatFields, _translate)
    engine = await service.take_turn(request, fields.model, generates=False)
    ids = await service.tokenize_chat(chat.messages, chat.options, owner=request.scope[OWNER])
    prompt = await anyio.to_thread.run_sync(lambda: engine.detokenize(ids, special=True))
    return json_response({"prompt": prompt, "n_tokens": len(ids)})


def _translate(fields: _ChatFields) -> ChatRequest:
    if fields.top_logprobs and not fields.logprobs:
        raise strata.RequestError("`top_logprobs` needs `logprobs` to be true")
    options: strata.Chat = {
        **fields.sampling(fields.cap),
        **_thinking(fields),
        **_tools(fields),
        "top_logprobs": fields.top_logprobs,
        "json_schema": fields.response_format.enforced() if fields.response_format else None,
    }
    conversation = _conversation(fields.messages)
    conversation.ask_for_verbosity(fields.verbosity)
    return conversation.finish(options, continues=_continues(fields, conversation, options))


def _conversation(messages: list[_ChatMessage]) -> Conversation:
    conversation = Conversation()
    older_call_id = None  # that we gave the latest `function_call`
    for i, message in enumerate(messages):
        place = f"messages[{i}]"
        if message.role == "assistant":
            _add_reply(conversation, message, place)
            if call := message.function_call:
                older_call_id = f"call_{i}"
                conversation.add_call(older_call_id, call.name, call.arguments)
        elif message.tool_calls or message.function_call:
            raise strata.RequestError(f"`{place}` has calls, so its role must be `assistant`")
        elif message.role in ("tool", "function"):
            call_id = message.tool_call_id if message.role == "tool" else older_call_id
            conversation.add_result(call_id, message.content, f"{place}.content", message.name)
        else:
            conversation.add_message(message.role, message.content, f"{place}.content", message.name)
    return conversation


def _add_reply(conversation: Conversation, message: _ChatMessage, place: str) -> None:
    conversation.add("assistant", "", name=message.name)
    if reasoning := message.reasoning_content or message.reasoning:
        conversation.extend_reply("reasoning_content", reasoning)
    conversation.add_reply(message.content, f"{place}.content")
    if message.refusal:
        conversation.extend_reply("content", message.refusal)
    for i, call in enumerate(message.tool_calls or ()):
        if call.custom:
            conversation.add_call(call.id, call.custom.name, custom_arguments(call.custom.input))
        else:
            function = required(call.function, f"{place}.tool_calls[{i}].function")
            conversation.add_call(call.id, function.name, function.arguments)


def _continues(fields: _ChatFields, conversation: Conversation, options: strata.Chat) -> bool:
    """Whether a final assistant message is the start of the reply, rather than a turn that has ended."""
    if fields.continue_final_message and fields.add_generation_prompt:
        raise strata.RequestError("`continue_final_message` and `add_generation_prompt` cannot both be true")
    if fields.continue_final_message or fields.add_generation_prompt is False:
        if not conversation.ends_with_open_reply:
            asked = "continue_final_message" if fields.continue_final_message else "add_generation_prompt"
            raise strata.RequestError(
                f"only a final assistant message without calls can be continued; leave `{asked}` out"
            )
        return True
    if fields.continue_final_message is False or fields.add_generation_prompt:
        return False
    return not binds_answer(options)


def _thinking(fields: _ChatFields) -> strata.Chat:
    think, kind = fields.think, fields.thinking.type
    on = first_given(
        fields.enable_thinking,
        fields.reasoning.enabled,
        None if kind is None else kind != "disabled",
        think if isinstance(think, bool) else None,
    )
    effort = first_given(
        fields.reasoning_effort, fields.reasoning.effort, think if isinstance(think, str) else None
    )
    budget = first_given(
        fields.reasoning_budget,
        fields.thinking_budget,
        fields.thinking_budget_tokens,
        fields.thinking_token_budget,
        fields.reasoning.max_tokens,
        fields.thinking.budget_tokens,
    )
    return thinking(on, effort, None if budget == -1 else budget, fields.chat_template_kwargs)


def _tools(fields: _ChatFields) -> strata.Chat:
    options = strata.Chat(
        tools=[_tool(each, f"tools[{i}]") for i, each in enumerate(fields.tools)],
        parallel_tool_calls=fields.parallel_tool_calls,
    )
    choice = fields.tool_choice
    if isinstance(choice, str):
        return {**options, "tool_choice": choice}
    if choice.type == "allowed_tools":
        allowed = required(choice.allowed_tools, "tool_choice.allowed_tools")
    else:
        allowed = _Allowed("required", [_ChatTool(choice.type, choice.function, choice.custom)])
    names = [_tool(each, "tool_choice").name for each in allowed.tools]
    return {**options, "tool_choice": allowed.mode, "tool_names": names}


def _tool(entry: _ChatTool, place: str) -> strata.Tool:
    if entry.type == "custom":
        custom = required(entry.custom, f"{place}.custom")
        return custom_tool(custom.name, custom.description, custom.format.grammar if custom.format else None)
    function = required(entry.function, f"{place}.function")
    return tool(function.name, function.description, function.parameters, function.strict)
