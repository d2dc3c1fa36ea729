"""Turns a caller's messages and chat options into a prompt and the readers of its reply."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Self

from msgspec import Meta

from strata._checks import Checks
from strata._errors import RequestError
from strata._schemas import schema_of
from strata._types import Chat, Sampling, Tool
from strata.chat.grammars.compiler import compile_matcher
from strata.chat.grammars.masker import Constraint, TokenMasker
from strata.chat.grammars.token_table import TokenTable
from strata.chat.parsing.calls import MAX_NAME, CallContext
from strata.chat.parsing.reply import Expectations, ReplyParser, Thinking
from strata.chat.template import ChatTemplate
from strata.chat.turns import image_numbers
from strata.engine.requests.validation import given_options

MAX_TOOLS = 1024
OPTIONS = Chat.__annotations__.keys() - Sampling.__annotations__.keys()  # those that only a chat has

_BUDGETS = {"low": 2048, "medium": 8192}  # tokens, where a template has no levels of its own
_NO_EFFORT = ("none", "minimal")

_PARTS = '{"type": "text", "text": a string} or {"type": "image", "image": the bytes of a file}'

_Tools = Annotated[list[Any], Meta(max_length=MAX_TOOLS)]

_check = Checks(RequestError)


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """The checked options of one chat request, other than those of sampling."""

    variables: Mapping[str, Any]  # for the template
    tools: Sequence[Tool]  # all that the prompt declares
    callable: Sequence[Tool]  # those of them that this reply may call
    must_call: bool
    many_calls: bool
    schema: Mapping[str, Any] | None  # that the answer must match
    effort: str | None
    budget: int | None  # tokens of thinking
    reply_start: str
    reply_reasoning: str
    characters: int  # of the declarations and the schema

    @classmethod
    def checked(cls, options: Mapping[str, Any]) -> Self:
        """Reads the keywords of `Engine.chat`, or raises a RequestError that names the wrong one."""
        given = given_options(options, OPTIONS)
        variables, schema = given.get("template_variables", {}), schema_of(given.get("json_schema"))
        variables = _check.value(
            "template_variables", variables, dict[str, Any], "a mapping from names to values"
        )
        start, reasoning = given.get("reply_start", ""), given.get("reply_reasoning", "")
        tools = _tools(given.get("tools", ()))
        choice = given.get("tool_choice", "auto")
        names = given.get("tool_names", list(tools))
        if not isinstance(names, list | tuple) or not all(
            isinstance(name, str) and name in tools for name in names
        ):
            raise _check.refusal("the tools to choose from", "a list of declared names", names)
        chosen = set() if choice == "none" else set(names)
        if choice == "required" and not names:
            raise RequestError("a tool call is required, but there is no tool to call; declare one")
        if start and (schema is not None or choice == "required"):
            raise RequestError("a reply that has been begun cannot be held to a schema or to a tool call")
        characters = sum(
            len(tool.description) + _size("parameters", tool.parameters) for tool in tools.values()
        )
        if schema is not None:
            characters += _size("json_schema", schema)
        return cls(
            variables=variables,
            tools=list(tools.values()),
            callable=[tool for tool in tools.values() if tool.name in chosen],
            must_call=choice == "required",
            many_calls=given.get("parallel_tool_calls", True),
            schema=schema,
            effort=given.get("reasoning_effort"),
            budget=given.get("reasoning_budget"),
            reply_start=start,
            reply_reasoning=reasoning,
            characters=characters,
        )

    @property
    def binds_answer(self) -> bool:
        """Whether the whole answer is held to a grammar, from its first token."""
        return self.must_call or self.schema is not None

    @property
    def binds_calls(self) -> bool:
        """Whether a call, once the model opens one, is held to a grammar."""
        return any(tool.strict for tool in self.callable) or 0 < len(self.callable) < len(self.tools)


class ChatPrompt:
    """Renders the prompt of one chat request, and makes the parser and the masker for its reply."""

    def __init__(
        self, template: ChatTemplate, messages: Sequence[Mapping[str, Any]], options: ChatOptions
    ) -> None:
        """The messages are as `ImageReader.read` returns them."""
        self._template, self._options = template, options
        tags = template.format.thinking
        # Where no token opens a call, so that none can be banned, the answer's header rules calls out.
        forbids_calls = options.tools and not (
            options.callable or options.binds_answer or options.reply_start
        )
        self._forced_opening = template.format.answer_opening if forbids_calls else ""
        self._budget = options.budget or (None if template.top_effort else _BUDGETS.get(options.effort or ""))
        variables = {**self._thinking_variables(), **options.variables}
        self._text = template.render(messages, variables, options.tools, options.schema)
        self._in_thinking = False  # whether the prompt ends there
        self.thinks = False  # whether the reply is expected to begin by thinking, which decides its sampling
        if tags:
            self._steer_thinking(tags, variables.get("enable_thinking"))
            if options.reply_reasoning:
                self._resume_thinking(tags, template.quoted(options.reply_reasoning))
        if options.reply_start:
            self._text += template.format.answer_opening
        self.characters = len(self._text)

    @cached_property
    def ids(self) -> list[int]:
        """The prompt's token ids. They are computed late, so that a huge prompt can be refused first."""
        return self._template.tokenize(self._text, self._options.reply_start)

    @property
    def image_numbers(self) -> list[int]:
        """The images behind the placeholders in `ids`, in order."""
        return image_numbers(self._text)

    def parser(self) -> ReplyParser:
        """Returns the parser that splits the reply into thinking, content and tool calls."""
        template, options = self._template, self._options
        context = CallContext({tool.name: tool for tool in options.callable}, template.spellings.remember)
        expectations = Expectations(
            in_thinking=self._in_thinking, may_think=not options.reply_start, constrained=options.binds_answer
        )
        return ReplyParser(template.format.read_reply, context, expectations)

    def masker(self, token_table: TokenTable) -> TokenMasker | None:
        """Returns what enforces the reply's grammar and thinking budget, or None if it has neither.

        Raises RequestError for a schema that cannot be enforced.
        """
        chat_format, options, constraint = self._template.format, self._options, None
        if options.binds_answer or options.binds_calls:
            schema = None if options.must_call else options.schema
            names = [tool.name for tool in options.callable]
            constraint = Constraint(
                compile_matcher(
                    token_table, chat_format, schema, options.callable, many_calls=options.many_calls
                ),
                triggers=None if options.binds_answer else chat_format.grammar_triggers(names),
                binding=schema is not None or any(tool.strict for tool in options.callable),
            )
        thinking = chat_format.thinking if self._in_thinking else None
        opening = self._forced_opening
        if constraint is None and not opening and not (thinking and self._budget):
            return None
        return TokenMasker(token_table, self._template.spell, constraint, thinking, self._budget, opening)

    def _thinking_variables(self) -> dict[str, Any]:
        """Returns the template's variables that say whether to think, and how hard."""
        template, options = self._template, self._options
        variables: dict[str, Any] = {}
        off = options.effort in _NO_EFFORT or options.budget == 0 or bool(options.reply_start)
        if template.format.thinking and (off or options.effort or options.budget):
            variables["enable_thinking"] = not off
        if template.top_effort and options.effort and not off:
            variables["reasoning_effort"] = (
                options.effort if options.effort in _BUDGETS else template.top_effort
            )
        return variables

    def _steer_thinking(self, tags: Thinking, enabled: object) -> None:
        """Opens or closes the thinking where the template has not. `enabled` is None if nobody has said."""
        template, ending = self._template, self._text[-64:].rstrip()
        disabled = enabled is not None and not enabled
        is_bound = self._options.binds_answer or self._options.binds_calls or self._forced_opening
        is_due = enabled or (is_bound and template.format.thinks_before_grammar)
        if template.format.closes_thinking(self._text):
            return
        if ending.endswith(tags.opener):
            if disabled:  # a template without a switch
                self._text = self._text.rstrip() + tags.padding + tags.closing
            self._in_thinking = self.thinks = not disabled
        elif disabled or (enabled is None and template.closes_thinking):
            if template.format.thinks_unasked and not template.has_thinking_switch:
                self._text += tags.opening + tags.closing
        elif template.has_thinking_switch or (is_due and template.format.thinks_unasked):
            self._text += tags.opening  # as the model would, but now a budget or a grammar can know of it
            self._in_thinking = self.thinks = True
        else:
            self.thinks = template.format.thinks_unasked

    def _resume_thinking(self, tags: Thinking, reasoning: str) -> None:
        """Puts the thinking of a reply that has been begun in place of the prompt's open or empty block."""
        before, opened, block = self._text.rpartition(tags.opener)
        has_block = bool(opened) and block.strip() in ("", tags.closer)
        self._text = (
            (before.removesuffix(tags.before) if has_block else self._text) + tags.opening + reasoning
        )
        if not self._in_thinking:
            self._text += tags.closing


def checked_contents(messages: object) -> list[str]:
    """Returns the texts in `messages`, after refusing what a template would render wrongly in silence."""
    if not isinstance(messages, list | tuple) or not messages:
        raise _check.refusal("messages", "a list of at least one message", messages)
    contents = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise _check.refusal(f"messages[{index}]", 'a mapping with a "role"', message)
        content, calls = message.get("content"), message.get("tool_calls") or []
        if not isinstance(calls, list | tuple) or not all(map(_is_call, calls)):
            raise _check.refusal(f'the "tool_calls" of messages[{index}]', "a list of named functions", calls)
        may_be_empty = "content" in message or message["role"] in ("assistant", "tool")
        parts = content if isinstance(content, list | tuple) else ()
        if not isinstance(content, str | list | tuple) and not (content is None and may_be_empty):
            raise _check.refusal(
                f'the "content" of messages[{index}]', "a string or a list of parts", content
            )
        if wrong := [part for part in parts if not _is_part(part)]:
            raise _check.refusal(f"a part of messages[{index}]", _PARTS, wrong[0])
        texts = [
            content,
            *(part.get("text") for part in parts),
            message.get("reasoning_content"),
            *(call["function"].get("arguments") for call in calls),
        ]
        contents += [text for text in texts if isinstance(text, str)]
    return contents


def _is_part(part: object) -> bool:
    kind = part.get("type") if isinstance(part, Mapping) else None
    wanted = str if kind == "text" else bytes | bytearray | memoryview
    return isinstance(part, Mapping) and kind in ("text", "image") and isinstance(part.get(kind), wanted)


def _is_call(call: object) -> bool:
    function = call.get("function") if isinstance(call, Mapping) else None
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)


def _tools(tools: object) -> dict[str, Tool]:
    """Returns the checked tools by name. One that is declared twice alike counts once."""
    by_name: dict[str, Tool] = {}
    for given in _check.value("tools", tools, _Tools, f"a list of up to {MAX_TOOLS}"):
        tool = _openai_tool(given) if isinstance(given, Mapping) else given
        if not isinstance(tool, Tool) or not isinstance(tool.description, str):
            raise _check.refusal("a tool", "a strata.Tool, or a function as OpenAI declares one", given)
        name = tool.name
        if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME and name.isprintable()) or ">" in name:
            raise _check.refusal("a tool's name", f"1 to {MAX_NAME} printable characters other than >", name)
        if by_name.setdefault(name, tool) != tool:
            raise RequestError(f"two different tools are named {name!r}; rename one")
    return by_name


def _openai_tool(declared: Mapping[str, Any]) -> Tool | None:
    """Reads the form of chat completions, or the flat one of Responses."""
    function = declared.get("function", declared)
    if declared.get("type") != "function" or not isinstance(function, Mapping):
        return None
    return Tool(
        name=function.get("name", ""),
        description=function.get("description") or "",
        parameters=function.get("parameters") or {},
        strict=bool(function.get("strict")),
    )


def _size(name: str, schema: object) -> int:
    """Returns the length of a schema as JSON, and refuses one that is not JSON."""
    try:
        if isinstance(schema, Mapping):
            return len(json.dumps(schema, default=dict, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        pass
    raise _check.refusal(name, "a JSON schema", schema)
