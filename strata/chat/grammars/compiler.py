"""Compiles what a request demands of its reply into one matcher, before anything is generated.

The schema of an answer or of a strict tool is enforced whole, or refused. Any other tool gets as much of its
schema as compiles, and never costs the request.
"""

import reprlib
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from llguidance import LLMatcher

from strata._errors import RequestError
from strata._types import Tool
from strata.chat.formats.base import ChatFormat
from strata.chat.grammars.builder import ANSWER_LAYOUT, BREAK, Builder, Fidelity, complaint, json_expression
from strata.chat.grammars.limits import UnenforceableError, check_size
from strata.chat.grammars.token_table import TokenTable
from strata.chat.schemas import Schema, walk, with_children

_name = reprlib.Repr()
_name.maxstring = 200


def compile_matcher(
    token_table: TokenTable,
    chat_format: ChatFormat,
    answer: Mapping[str, Any] | None,
    tools: Sequence[Tool],
    *,
    many_calls: bool,
) -> LLMatcher:
    """A matcher for JSON that fits `answer`, or for calls of `tools`. Raises RequestError."""
    if not token_table.tokenizer.stop_ids:
        raise RequestError("this model has no end-of-turn token, so its answers cannot be constrained")
    if answer is not None:
        _check_exact(answer, "the schema")
    fidelity = {tool.name: _first_fidelity(tool) for tool in tools}

    def attempt(schema: Mapping[str, Any] | None, chosen: Sequence[Tool]) -> LLMatcher:
        builder = Builder(token_table.tokenizer.controls, fidelity)
        forms = (
            []
            if schema is None
            else [chat_format.answer_grammar(builder, builder.json(schema, ANSWER_LAYOUT))]
        )
        try:
            if chosen:
                forms.append(chat_format.calls_grammar(builder, chosen, many=many_calls))
        except RecursionError:
            raise UnenforceableError("it is nested too deeply") from None
        return token_table.matcher(builder.text(f"{BREAK} {builder.rule(*forms)}"))

    def settle(tool: Tool) -> None:
        """Finds the closest grammar that compiles for one tool."""
        last = Fidelity.BY_PART if tool.strict else Fidelity.ANY_ARGUMENTS
        while True:
            try:
                attempt(None, [tool])
                return
            except UnenforceableError as error:
                if fidelity[tool.name] == last:
                    raise _refusal(_subject(tool), str(error)) from None
                fidelity[tool.name] = Fidelity(fidelity[tool.name] + 1)

    try:
        return attempt(answer, tools)
    except UnenforceableError:
        for tool in tools:
            settle(tool)
    try:
        return attempt(answer, tools)
    except UnenforceableError:  # each compiles alone, but together they are too large
        fidelity |= {tool.name: Fidelity.ANY_ARGUMENTS for tool in tools if not tool.strict}
    try:
        return attempt(answer, tools)
    except UnenforceableError as error:
        raise _refusal("the schemas together" if tools else "the schema", str(error)) from None


def _first_fidelity(tool: Tool) -> Fidelity:
    if tool.strict:
        _check_exact(tool.parameters, _subject(tool))
        return Fidelity.WHOLE
    try:
        check_size(tool.parameters)
    except UnenforceableError:
        return Fidelity.ANY_ARGUMENTS
    return Fidelity.WHOLE


def _check_exact(schema: Mapping[str, Any], subject: str) -> None:
    """Refuses a schema that cannot be enforced whole, and says which part is the cause."""
    try:
        check_size(schema)
    except UnenforceableError as error:
        raise _refusal(subject, str(error)) from None
    if reason := _complaint_about(schema):
        raise _refusal(subject, _locate(schema) or reason)


def _locate(root: Mapping[str, Any]) -> str | None:
    """The place of the first part that llguidance refuses even without the parts inside it, and why."""
    schema, unions = Schema(root), []
    for path, part in walk(root):
        alone = with_children(part, lambda child: True)
        reference = alone.pop("$ref", None)
        if isinstance(reference, str) and schema.resolve(reference) is None:
            return f"{_place(path)} refers to {_name.repr(reference)}, which is not in the schema"
        if alone.pop("oneOf", None):
            unions.append((path, part))
        if reason := _complaint_about(alone):
            return f"{_place(path)}: {reason}"
    # A `oneOf` is refused if its branches may overlap, which takes all of it to see. The innermost first.
    for path, part in reversed(unions[:100]):
        if reason := _complaint_about(schema.standalone(part)):
            return f"{_place(path)}: {reason.partition('. ')[0]} where their branches may overlap"
    return None


def _place(path: Sequence[str]) -> str:
    properties = [name for keyword, name in pairwise(path) if keyword == "properties"]
    pointer = _name.repr("/".join(["#", *path]))
    return f"at the property {_name.repr(properties[-1])} ({pointer})" if properties else f"at {pointer}"


def _complaint_about(schema: Mapping[str, Any]) -> str:
    return complaint(f"start: {json_expression(schema, ANSWER_LAYOUT)}")


def _subject(tool: Tool) -> str:
    return f"the schema of the strict tool {_name.repr(tool.name)}"


def _refusal(subject: str, reason: str) -> RequestError:
    return RequestError(f"{subject} cannot be enforced: {reason}; simplify it")
