"""Runs a format's parser over a reply, and writes calls as the models of each family do."""

import json
import random

from strata import Reasoning, Tool, ToolArguments, ToolCall, ToolCallStarted
from strata.chat.formats.registry import format_of
from strata.chat.parsing.calls import CallContext
from strata.chat.parsing.reply import Expectations, ReplyParser
from tests.support import chat_models

TEXT = {"type": "string"}
WRITE = Tool(name="write", parameters={"properties": {"path": TEXT, "text": TEXT}})
READ = Tool(name="read", parameters={"properties": {"path": TEXT, "limit": {"type": "integer"}}})


def parser_for(dialect="markup", tools=(WRITE, READ), **expectations):
    source = chat_models.TEMPLATES[dialect]
    chat_format = format_of(
        source, "".join(written(dialect, [("f", {"a": 1})])) if dialect != "plain" else ""
    )
    expectations.setdefault("may_think", dialect == "harmony")  # or the prompt has begun its answer
    context = CallContext({tool.name: tool for tool in tools})
    return ReplyParser(chat_format.read_reply, context, Expectations(**expectations))


def parse_pieces(texts, cut=False, **options):
    """Runs of one kind are joined: (kind, text) for thoughts and content, and [name, JSON, finished]."""
    parser, parts = parser_for(**options), []
    pieces = [piece for text in texts for piece in parser.push(text)]
    for piece in pieces + parser.push("", final=True, cut=cut):
        match piece:
            case ToolCallStarted():
                parts.append([piece.name, "", False])
            case ToolArguments():
                parts[-1][1] += piece.text
            case ToolCall():
                assert [piece.name, piece.arguments, False] == parts[-1]
                parts[-1][2] = True
            case _:
                kind, text = ("thought", piece.text) if isinstance(piece, Reasoning) else ("content", piece)
                before = parts.pop()[1] if parts and parts[-1][0] == kind else ""
                parts.append((kind, before + text))
    assert parser.unfinished == any(part[2:] == [False] for part in parts)
    return parts


def parse(text, **options):
    """The parts of a reply, which are the same whole, by character and in random pieces.

    A finished call is (name, arguments), and one that was only started is ("unfinished", name).
    """
    whole, rng = parse_pieces([text], **options), random.Random(text)
    assert parse_pieces(text, **options) == whole
    cuts = sorted(rng.choices(range(len(text) + 1), k=len(text) // 5))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert parse_pieces(pieces, **options) == whole
    return [_simplified(part) if isinstance(part, list) else part for part in whole]


def calls_in(parts):
    return [part for part in parts if isinstance(part[1], dict)]


def _simplified(call):
    name, arguments, finished = call
    return (name, json.loads(arguments)) if finished else ("unfinished", name)


class Tag(str):
    """A part of a written call that a model may drop or double."""


def written(dialect, calls):
    """The parts of the text of `calls`, each a (name, arguments)."""
    parts = []
    for index, (name, arguments) in enumerate(calls):
        first, last = index == 0, index == len(calls) - 1
        parts += _WRITERS[dialect](name, arguments, first, last)
    return parts


def after_text(dialect, text, calls):
    """A reply that says `text` and then calls."""
    said = (
        f"<|channel|>commentary<|message|>{text}<|end|><|start|>assistant"
        if dialect == "harmony"
        else f"{text}\n"
    )
    return said + "".join(written(dialect, calls))


def markup(name="write", **arguments):
    return "".join(written("markup", [(name, arguments)]))


def _to_json(value):
    return json.dumps(value, ensure_ascii=False)


def _object(name, arguments, key="arguments"):
    return [f'{{"name": "{name}", "{key}": {_to_json(arguments)}', Tag("}")]


def _markup(name, arguments, first, last):
    parts = [Tag("<tool_call>\n"), Tag(f"<function={name}>\n")]
    for key, value in arguments.items():
        parts += [Tag(f"<parameter={key}>\n"), f"{_bare(value)}\n", Tag("</parameter>\n")]
    return [*parts, Tag("</function>\n"), Tag("</tool_call>"), "" if last else "\n"]


def _tagged_json(name, arguments, first, last):
    return [Tag("<tool_call>\n"), *_object(name, arguments), "\n", Tag("</tool_call>"), "" if last else "\n"]


def _listed(opener):
    def write(name, arguments, first, last):
        before = [Tag(opener), Tag("[")] if first else []
        return [*before, *_object(name, arguments), Tag("]") if last else ", "]

    return write


def _llama3(name, arguments, first, last):
    return [Tag("<|python_tag|>") if first else "; ", *_object(name, arguments, "parameters")]


def _mistral_named(name, arguments, first, last):
    return [Tag("[TOOL_CALLS]"), name, Tag("[ARGS]"), _to_json(arguments)]


def _deepseek(name, arguments, first, last):
    head = [Tag("<｜tool▁calls▁begin｜>") if first else "\n", Tag("<｜tool▁call▁begin｜>"), Tag("function")]
    body = [Tag("<｜tool▁sep｜>"), f"{name}\n", Tag("```json\n"), _to_json(arguments), Tag("\n```")]
    return [*head, *body, Tag("<｜tool▁call▁end｜>"), Tag("<｜tool▁calls▁end｜>") if last else ""]


def _bare(value):
    return value if isinstance(value, str) else _to_json(value)


def _glm(between):
    def write(name, arguments, first, last):
        parts = [Tag("<tool_call>"), name + between]
        for key, value in arguments.items():
            parts += [Tag("<arg_key>"), key, Tag("</arg_key>"), between]
            parts += [Tag("<arg_value>"), _bare(value), Tag("</arg_value>"), between]
        return [*parts, Tag("</tool_call>"), "" if last else between]

    return write


def _minimax(name, arguments, first, last):
    parts = [Tag("<minimax:tool_call>\n") if first else "", Tag(f'<invoke name="{name}">\n')]
    for key, value in arguments.items():
        parts += [Tag(f'<parameter name="{key}">'), _bare(value), Tag("</parameter>"), "\n"]
    return [*parts, Tag("</invoke>\n"), Tag("</minimax:tool_call>") if last else ""]


def _harmony(name, arguments, first, last):
    start = [] if first else [Tag("<|end|>"), Tag("<|start|>"), "assistant"]
    header = [Tag("<|channel|>"), f"commentary to=functions.{name} ", Tag("<|constrain|>"), "json"]
    return [*start, *header, Tag("<|message|>"), _to_json(arguments)]


def _gemma_value(value):
    if isinstance(value, str):
        return [Tag('<|"|>'), value, Tag('<|"|>')]
    if isinstance(value, dict):
        members = [part for key, item in value.items() for part in (",", f"{key}:", *_gemma_value(item))]
        return ["{", *members[1:], Tag("}")]
    if isinstance(value, list):
        return ["[", *[part for item in value for part in (",", *_gemma_value(item))][1:], "]"]
    return [_to_json(value)]


def _gemma(name, arguments, first, last):
    return [Tag("<|tool_call>"), Tag("call:"), name, *_gemma_value(arguments), Tag("<tool_call|>")]


_WRITERS = {
    "glm-lines": _glm("\n"),
    "glm": _glm(""),
    "minimax": _minimax,
    "harmony": _harmony,
    "gemma": _gemma,
    "markup": _markup,
    "json": _tagged_json,
    "plain": _tagged_json,
    "list": _listed("<|tool_call|>"),
    "llama3": _llama3,
    "mistral-list": _listed("[TOOL_CALLS]"),
    "mistral-named": _mistral_named,
    "deepseek": _deepseek,
}
