"""Reads the `input` items of OpenAI's Responses protocol. No I/O."""

from typing import Any, Literal

import msgspec

import strata
from strata.server.protocols.conversation import Conversation
from strata.server.protocols.fields import Json, converted, required
from strata.server.protocols.openai_fields import Format, custom_arguments
from strata.server.protocols.parts import LEFT_OUT, string_field
from strata.server.protocols.responses_replies import unseal
from strata.server.protocols.responses_tools import Declaration, Toolbox, ToolUpdate, full_name

# The fields of a built-in tool's item that are no part of its arguments, and those that hold its result.
_ENVELOPE = ("type", "id", "call_id", "caller", "status", "name")
_RESULTS = ("output", "outputs", "result", "results", "error")


class _MessageItem(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any = None


class _ReasoningItem(msgspec.Struct):
    content: Any = None
    summary: Any = None
    encrypted_content: str | None = None


class _CallItem(msgspec.Struct):
    name: str
    call_id: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None  # of a custom tool


class _Effort(msgspec.Struct):
    effort: str | None = None


class _TextUpdate(msgspec.Struct):
    format: Format | None = None


class _Update(msgspec.Struct):
    reasoning: _Effort | None = None
    text: _TextUpdate | None = None
    tools: ToolUpdate | None = None


class ItemReader:
    """Gathers the conversation, and the settings that are in force at its end."""

    def __init__(self, effort: str | None, format: Format | None) -> None:
        self.conversation = Conversation()
        self.toolbox = Toolbox()
        self.effort = effort
        self.format = format

    def add(self, item: Json, place: str) -> None:
        """Reads one item of `input`."""
        conversation, kind = self.conversation, string_field(item, "type", place)
        match kind:
            case "message" | "":
                required(item.get("role"), f"{place}.role")
                message: _MessageItem = converted(item, _MessageItem, place)
                if message.role == "assistant":
                    conversation.add_reply(message.content, f"{place}.content")
                else:
                    conversation.add_message(message.role, message.content, f"{place}.content")
            case "reasoning":
                reasoning: _ReasoningItem = converted(item, _ReasoningItem, place)
                shown = conversation.parts.text(reasoning.content or reasoning.summary, f"{place}.content")
                conversation.extend_reply("reasoning_content", unseal(reasoning.encrypted_content) or shown)
            case "function_call" | "custom_tool_call":
                call: _CallItem = converted(item, _CallItem, place)
                arguments = call.arguments if kind == "function_call" else custom_arguments(call.input)
                conversation.add_call(call.call_id, full_name(call.namespace, call.name), arguments)
            case "additional_tools" | "tool_search_output":
                self._add_tools(item, place)
            case "configuration_update":
                self._update(converted(item, _Update, place))
            case "current_time_reminder":
                conversation.add("system", f"The time is {string_field(item, 'current_time', place)}.")
            case "compaction":
                raise strata.RequestError(
                    f"`{place}` refers to state that this server does not keep; send it in full"
                )
            case "compaction_trigger":
                raise strata.RequestError(f"`{place}` asks for a compaction; ask the model for a summary")
            case _ if kind.endswith("_call") or kind == "program":
                self._add_built_in_call(kind, item, place)
            case _ if kind.endswith("_output"):
                result = item.get("output", _result_of(item))
                conversation.add_result(_call_id(item, place), result, f"{place}.output")
            case _ if item.get("content"):  # a newer kind of message
                conversation.add("user", conversation.parts.result_text(item["content"], f"{place}.content"))

    def _add_tools(self, item: Json, place: str) -> None:
        declarations: list[Declaration] = converted(item.get("tools"), list[Declaration], f"{place}.tools")
        self.toolbox.declare(declarations)
        if item["type"] == "tool_search_output" and item.get("call_id"):
            found = ", ".join(each.name or each.type for each in declarations) or "none"
            self.conversation.add_result(_call_id(item, place), f"Tools found: {found}", place)

    def _update(self, update: _Update) -> None:
        if update.reasoning and update.reasoning.effort:
            self.effort = update.reasoning.effort
        if update.text and update.text.format:
            self.format = update.text.format
        if update.tools:
            self.toolbox.update(update.tools)

    def _add_built_in_call(self, kind: str, item: Json, place: str) -> None:
        """Shows the use of a tool such as `shell` or `web_search` as the call of a function."""
        conversation, call_id = self.conversation, _call_id(item, place)
        name = string_field(item, "name", place) or kind.removesuffix("_call")
        arguments = {key: value for key, value in item.items() if key not in _ENVELOPE + _RESULTS}
        conversation.add_call(call_id, name, conversation.parts.readable(arguments))
        if not item.get("call_id"):  # OpenAI ran it, so no item with its output follows
            result = LEFT_OUT if kind == "image_generation_call" else _result_of(item)
            conversation.add_result(call_id, result, place)


def _call_id(item: Json, place: str) -> str:
    return string_field(item, "call_id", place) or string_field(item, "id", place)


def _result_of(item: Json) -> object:
    return next((item[key] for key in _RESULTS if item.get(key)), item.get("status"))
