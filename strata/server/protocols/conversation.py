"""Gathers a protocol's messages in the form that `Engine.chat` takes."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple

import strata
from strata.server.protocols.fields import Json, required
from strata.server.protocols.parts import PartReader, parts_of, string_field

_log = logging.getLogger(__name__)

Verbosity = Literal["low", "medium", "high"]

_SYSTEM_ROLES = ("system", "developer")
_VERBOSITY = {
    "low": "Keep your answers brief. Leave out explanations that were not asked for.",
    "high": "Give thorough answers, with the details and explanations that a reader could want.",
}


class ChatRequest(NamedTuple):
    """The arguments of `Engine.chat`."""

    messages: list[Json]
    options: strata.Chat


class Conversation:
    """The messages of one request, as a protocol's translator adds them."""

    def __init__(self) -> None:
        self.parts = PartReader()
        self._messages: list[Json] = []
        self._pieces = defaultdict[tuple[int, str], list[str]](list)  # by message and key, until joined
        self._instructions: list[str] = []

    def add(self, role: str, content: str, **more: str | None) -> None:
        given = {name: value for name, value in more.items() if value is not None}
        self._messages.append({"role": role, "content": content, **given})

    def add_message(self, role: str, content: object, place: str, name: str | None = None) -> None:
        """Adds a user's or a system message. Results in it come first, right after their calls."""
        texts = []
        for part, where in parts_of(content, place):
            if part["type"].endswith("tool_result"):
                self._add_result_part(part, where)
            else:
                texts.append(self.parts.part_text(part, where))
        if texts or not content:
            self.add(role, "\n".join(texts), name=name)

    def add_reply(self, content: object, place: str) -> None:
        """Adds to the assistant's turn, or begins one. Its parts may be thinking, calls and their results."""
        self._reply()
        for part, where in parts_of(content, place):
            kind = part["type"]
            if kind in ("thinking", "reasoning"):
                key = kind if kind in part else "text"
                self.extend_reply("reasoning_content", self.parts.text(part.get(key), f"{where}.{key}"))
            elif kind.endswith("tool_use"):
                name = required(string_field(part, "name", where) or None, f"{where}.name")
                self.add_call(string_field(part, "id", where), name, part.get("input"))
            elif kind.endswith("tool_result"):  # of a tool that another server ran
                self._add_result_part(part, where)
            elif kind not in ("redacted_thinking", "mcp_tool_listing", "fallback"):  # these have no text
                self.extend_reply("content", self.parts.part_text(part, where))

    def extend_reply(self, key: Literal["content", "reasoning_content"], text: str) -> None:
        self._reply()
        text = text if key == "content" else self.parts.without_images(text)
        self._pieces[len(self._messages) - 1, key].append(text)

    def add_call(self, id: str | None, name: str, arguments: object) -> None:
        call = {"id": id or "", "function": {"name": name, "arguments": arguments}}
        self._reply().setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str | None, result: object, place: str, name: str | None = None) -> None:
        self.add("tool", self.parts.result_text(result, place), tool_call_id=call_id, name=name)

    def ask_for_verbosity(self, verbosity: Verbosity | None) -> None:
        """Asks in the system prompt for shorter or longer answers, since open models have no such setting."""
        if verbosity in _VERBOSITY:
            self._instructions.append(_VERBOSITY[verbosity])

    def note_missing_tools(self, names: Iterable[str]) -> None:
        """Tells the model of tools that only their maker can run, or it would make up their results."""
        if listed := ", ".join(sorted(set(names))):
            self._instructions.append(
                f"These tools are not available here: {listed}. "
                "If a request needs one, say so, and do not make up its results."
            )

    def forget_earlier_thinking(self) -> None:
        """Removes the thinking that came before the last user message."""
        self._join()
        questions = [index for index, message in enumerate(self._messages) if message["role"] == "user"]
        for message in self._messages[: max(questions, default=0)]:
            message.pop("reasoning_content", None)

    @property
    def ends_with_open_reply(self) -> bool:
        """Whether the last turn is one that can be continued: the assistant's, without calls."""
        last = self._messages[-1] if self._messages else {}
        return last.get("role") == "assistant" and "tool_calls" not in last

    def finish(self, options: strata.Chat, *, continues: bool) -> ChatRequest:
        """Returns the request for the library.

        With `continues`, a final assistant turn without calls becomes the start of the reply.
        """
        self._join()
        if continues and self.ends_with_open_reply:
            options = self._continued(options)
        if not self._messages:
            self.add("user", "")
        # They join the system prompt, where they stay put as the conversation grows.
        roles = (message["role"] for message in self._messages)
        at = next((i for i, role in enumerate(roles) if role not in _SYSTEM_ROLES), len(self._messages))
        self._messages[at:at] = [{"role": "system", "content": text} for text in self._instructions]
        for message in self._messages:
            message["content"] = self.parts.content(message["content"])
        if self.parts.left_out:
            _log.warning("left out %d image, audio or document part(s) of a request", self.parts.left_out)
        return ChatRequest(self._messages, options)

    def _continued(self, options: strata.Chat) -> strata.Chat:
        last = self._messages.pop()
        options = {**options, "reply_reasoning": last.get("reasoning_content")}
        if not last["content"]:
            return options
        # The time for thinking has passed, whatever the request's switch says.
        variables = dict(options.get("template_variables") or {})
        variables.pop("enable_thinking", None)
        return {
            **options,
            "reply_start": self.parts.without_images(last["content"]),
            "template_variables": variables or None,
        }

    def _add_result_part(self, part: Json, place: str) -> None:
        text = self.parts.result_text(part.get("content"), f"{place}.content")
        if part.get("is_error") or part.get("status") == "failed":
            text = f"Error: {text}"
        self.add("tool", text, tool_call_id=string_field(part, "tool_use_id", place))

    def _join(self) -> None:
        while self._pieces:
            (index, key), pieces = self._pieces.popitem()
            self._messages[index][key] = "\n".join(filter(None, pieces))

    def _reply(self) -> Json:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self.add("assistant", "")
        return self._messages[-1]


def binds_answer(options: strata.Chat) -> bool:
    """Whether the reply is held to a schema or to a call from its first token, so that it cannot be begun."""
    return options.get("json_schema") is not None or options.get("tool_choice") == "required"
