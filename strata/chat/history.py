"""Reshapes what clients send into turns that a model's template takes whole. No I/O.

A message is never moved past another turn, so that a longer conversation begins with the same tokens.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

from strata._types import Tool, ToolCall
from strata.chat.formats.base import ChatFormat
from strata.chat.parsing.calls import Spelling
from strata.chat.parsing.values import from_json, to_json
from strata.chat.shield import Shield
from strata.chat.turns import IMAGE, Call, Fit, Turn, image_text
from strata.chat.validation import is_same

RESULT, RESULT_END = "<tool_response>", "</tool_response>"

_SYSTEM_ROLES = ("system", "developer")
_KNOWN_ROLES = ("system", "user", "assistant", "tool")
_OWN_FIELDS = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id")
_EXAMPLE = Call("", "the_function_name", {"a_parameter": "its value"})
_MAX_SPELLED_CHARACTERS = 1 << 24
_ENTRY_CHARACTERS = 256  # what an entry counts for beyond its text, so that small ones are bounded too


class Spellings:
    """The latest calls, each with how the model wrote its arguments.

    A client sends a call back as decoded JSON, and a template would write that with its own spaces. The
    prompt would then differ from the tokens that the conversation cache holds, and miss it from that call on.

    Keyed by a call's id, which is random, so only the client that was given a call can ask for it.
    """

    def __init__(self) -> None:
        self._calls: OrderedDict[str, tuple[str, Spelling]] = OrderedDict()  # the least recently used first
        self._characters = 0
        self._lock = threading.Lock()  # replies are read on the event loop, and prompts are made on threads

    def remember(self, call: ToolCall, spelling: Spelling) -> None:
        with self._lock:
            self._calls[call.id] = call.arguments, spelling
            self._characters += len(call.arguments) + _ENTRY_CHARACTERS
            while self._characters > _MAX_SPELLED_CHARACTERS:
                _, (arguments, _) = self._calls.popitem(last=False)
                self._characters -= len(arguments) + _ENTRY_CHARACTERS

    def find(self, call_id: str, arguments: Mapping[str, Any]) -> Spelling | None:
        """Returns a call's spelling, or None if it is unknown or the client has changed its arguments."""
        with self._lock:
            if call_id not in self._calls:
                return None
            self._calls.move_to_end(call_id)
            original, spelling = self._calls[call_id]
        return spelling if is_same(from_json(original), arguments) else None


def declarations(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    """Tools as templates expect them, in order of name, since clients shuffle them between turns."""
    functions = [
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        for tool in sorted(tools, key=lambda tool: tool.name)
    ]
    return [{"type": "function", "function": function} for function in functions]


def read_messages(
    messages: Sequence[Mapping[str, Any]], chat_format: ChatFormat, shield: Shield, spellings: Spellings
) -> list[Turn]:
    """A client's messages as shielded turns, with one system turn at most and results in order.

    A content is a string, or a list of texts and of the numbers of images.
    """
    turns = [_turn(message, index, chat_format, shield, spellings) for index, message in enumerate(messages)]
    leading = list(takewhile(lambda turn: turn.role in _SYSTEM_ROLES, turns))
    system = "\n\n".join(turn.content for turn in leading)
    ordered = [replace(leading[0], role="system", content=system)] if leading else []
    unanswered: list[Call] = []
    for are_results, run in groupby(turns[len(leading) :], lambda turn: turn.role == "tool"):
        if are_results:
            ordered += _in_order_of_calls(list(run), unanswered)
            continue
        for turn in run:
            # Most templates refuse a later system turn.
            ordered.append(replace(turn, role="user") if turn.role in _SYSTEM_ROLES else turn)
            if turn.role == "assistant":
                unanswered = list(turn.calls)
    return ordered


def with_schema(turns: Sequence[Turn], schema: str) -> list[Turn]:
    """Adds the schema of the answer to the last question, since a mask alone does not explain it."""
    demand = f"Answer with JSON that matches this schema:\n{schema}"
    at = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=None)
    if at is None:
        return [*turns, Turn("user", demand)]
    return [*turns[:at], replace(turns[at], content=f"{turns[at].content}\n\n{demand}"), *turns[at + 1 :]]


def fitted(
    turns: Sequence[Turn], tools: Sequence[Mapping[str, Any]], chat_format: ChatFormat, fit: Fit
) -> list[Turn]:
    """`turns` with the changes of `fit`. `tools` are shielded declarations."""
    system = turns[0] if turns and turns[0].role == "system" else None
    rest: list[Turn] = []
    called: set[str | None] = set()  # the ids of the calls that only results have followed
    for turn in turns[1:] if system else turns:
        if turn.role != "tool":
            called = {call.id for call in turn.calls}
        is_stray = fit.stray_results_as_text and turn.role == "tool" and turn.call_id not in called
        rest.append(_as_text(turn, chat_format, Fit(results_as_text=True) if is_stray else fit))
    if tools and fit.tools_as_text:
        listed = "\n".join(map(to_json, tools))
        example = chat_format.write_calls([_EXAMPLE])
        how = f"You can call these functions:\n{listed}\nTo call one, write\n{example}"
        system = replace(system, content=_joined(system.content, how)) if system else Turn("system", how)
    if fit.no_empty_replies or fit.alternate:
        rest = [turn for turn in rest if turn.role != "assistant" or turn.content or turn.calls]
    if _lacks_first_question(rest, fit) or (system and fit.system_as_text and _first_role(rest) != "user"):
        rest.insert(0, Turn("user"))
    if system and fit.system_as_text:
        rest[0], system = replace(rest[0], content=_joined(system.content, rest[0].content)), None
    if fit.alternate:
        rest = _alternating(rest)
    return [system, *rest] if system else rest


def as_messages(
    turns: Sequence[Turn], *, image_parts: bool = False, always_parts: bool = False
) -> list[dict[str, Any]]:
    """The turns in the form that templates read. With `image_parts`, one with images has a list of parts."""
    messages = []
    for index, turn in enumerate(turns):
        content: str | list[dict[str, str]] = turn.content
        texts = IMAGE.split(turn.content)[::2] if image_parts else [turn.content]
        if always_parts or len(texts) > 1:
            parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})][
                1:
            ]
            content = [part for part in parts if part.get("text") != ""] or parts
        # Some templates find the last question by comparing messages, so no two may be equal.
        message = {**(turn.others or {}), "role": turn.role, "content": content, "turn_index": index}
        if turn.reasoning is not None:
            message["reasoning_content"] = turn.reasoning
        if turn.call_id is not None:
            message["tool_call_id"] = turn.call_id
        if turn.calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in turn.calls
            ]
        messages.append(message)
    return messages


def texts_of(turn: Turn) -> Iterator[str]:
    """What a prompt must show of a turn. A template may leave out thinking."""
    yield from IMAGE.split(turn.content)[::2]
    for call in turn.calls:
        yield call.name
        yield from (value for value in call.arguments.values() if isinstance(value, str))


def _turn(
    message: Mapping[str, Any], index: int, chat_format: ChatFormat, shield: Shield, spellings: Spellings
) -> Turn:
    role, content, reasoning = message["role"], message.get("content") or "", message.get("reasoning_content")
    if role == "assistant" and isinstance(content, str) and not reasoning and (tags := chat_format.thinking):
        # Some clients keep the thinking in the text. Only a block that opens the text is thinking.
        thought, closed, answer = content.lstrip().partition(tags.closer)
        if closed and thought.startswith(tags.opener):
            content, reasoning = answer.lstrip(), thought.removeprefix(tags.opener).strip()
    calls = []
    for number, call in enumerate(message.get("tool_calls") or ()):
        call_id = str(call.get("id") or f"call_{index}_{number}")
        arguments = _arguments(call["function"].get("arguments"))
        shown = shield.hide(arguments)
        if (spelling := spellings.find(call_id, arguments)) is not None:
            shown = chat_format.call_arguments(shown, shield.hide(spelling))
        calls.append(Call(shield.hide(call_id), shield.hide(call["function"]["name"]), shown))
    parts = [content] if isinstance(content, str) else content
    return Turn(
        role=shield.hide(role),
        content="".join(image_text(part) if isinstance(part, int) else shield.hide(part) for part in parts),
        reasoning=shield.hide(reasoning) if isinstance(reasoning, str) else None,
        calls=calls,
        call_id=shield.hide(str(message.get("tool_call_id") or "")) if role == "tool" else None,
        others=shield.hide({key: value for key, value in message.items() if key not in _OWN_FIELDS}),
    )


def _arguments(given: object) -> Mapping[str, Any]:
    """Decodes a call's arguments. Broken JSON stays as text, or it would spoil every later turn."""
    value = given or {}
    if isinstance(value, str):
        value = from_json(value)
    return value if isinstance(value, Mapping) else {"arguments": given}


def _in_order_of_calls(results: list[Turn], unanswered: list[Call]) -> list[Turn]:
    """Orders results as their calls, by which most templates match them. Removes the answered calls."""
    waiting: dict[str | None, list[int]] = {}  # the places of the calls, by id
    for place in reversed(range(len(unanswered))):
        waiting.setdefault(unanswered[place].id, []).append(place)
    answers: dict[int, Turn] = {}
    unknown = []
    for result in results:
        if places := waiting.get(result.call_id):
            answers[places.pop()] = result
        else:
            unknown.append(result)
    # A result with an unknown id answers the first call that has no other.
    free = [place for place in range(len(unanswered)) if place not in answers]
    answers |= zip(free, unknown, strict=False)
    # A call that was skipped gets an empty result, or it would take the next call's.
    answered = unanswered[: max(answers, default=-1) + 1]
    del unanswered[: len(answered)]
    ordered = [_answering(answers.get(place, Turn("tool")), call) for place, call in enumerate(answered)]
    return ordered + [replace(orphan, call_id=orphan.call_id or "call_0") for orphan in unknown[len(free) :]]


def _answering(result: Turn, call: Call) -> Turn:
    return replace(result, call_id=call.id, others={"name": call.name, **(result.others or {})})


def _as_text(turn: Turn, chat_format: ChatFormat, fit: Fit) -> Turn:
    """Writes into a turn's text what the template would not show."""
    if turn.role == "tool" and fit.results_as_text:
        return Turn("user", f"{RESULT}\n{turn.content}\n{RESULT_END}")
    if fit.known_roles and turn.role not in _KNOWN_ROLES:
        turn = replace(turn, role="user")
    if turn.calls and (
        fit.calls_as_text
        or turn.role != "assistant"
        or (fit.calls_with_text_as_text and turn.content)
        or (fit.several_calls_as_text and len(turn.calls) > 1)
    ):
        content = _joined(turn.content, chat_format.write_calls(turn.calls), chat_format.before_calls)
        return replace(turn, content=content, calls=())
    return turn


def _lacks_first_question(turns: Sequence[Turn], fit: Fit) -> bool:
    """Says whether an empty user turn must stand in at the start, as after compaction."""
    if _first_role(turns) == "user":
        return False
    if fit.user_first or fit.alternate or _first_role(turns) == "tool":
        return True
    return fit.user_before_calls and (all(turn.role != "user" for turn in turns) or bool(turns[0].calls))


def _alternating(turns: Sequence[Turn]) -> list[Turn]:
    """Joins neighbours of one role, and adds an empty turn where calls and results keep two such apart."""
    result: list[Turn] = []
    due = "user"
    for turn in _joined_neighbours(turns):
        if turn.role in ("user", "assistant") and not turn.calls:
            if turn.role != due:
                result.append(Turn(due))
            due = "assistant" if turn.role == "user" else "user"
        result.append(turn)
    return [*result, Turn("user")] if result[-1].role == "assistant" and not result[-1].calls else result


def _joined_neighbours(turns: Sequence[Turn]) -> Iterator[Turn]:
    for role, group in groupby(turns, lambda turn: turn.role):
        run = list(group)
        if role not in ("user", "assistant"):
            yield from run
            continue
        content = "\n\n".join(turn.content for turn in run if turn.content)
        reasoning = "\n\n".join(turn.reasoning for turn in run if turn.reasoning) or None
        calls = [call for turn in run for call in turn.calls]
        yield replace(run[0], content=content, reasoning=reasoning, calls=calls)


def _first_role(turns: Sequence[Turn]) -> str | None:
    return turns[0].role if turns else None


def _joined(first: str, second: str, separator: str = "\n\n") -> str:
    return separator.join(filter(None, [first, second]))
