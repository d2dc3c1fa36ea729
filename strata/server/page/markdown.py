"""Parses a reply's Markdown into a tree, from which the page builds elements. No HTML is ever made.

A node is a text, or a list of a tag, one detail and its children. The detail is a link's address, a list's
first number, a cell's alignment, a code block's language or a token's colour.

Run as a program, it answers each line from its parent, a JSON list of texts, with a line of their trees.
"""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from pygments import token  # type: ignore[import-untyped]
from pygments.lexers import get_lexer_by_name  # type: ignore[import-untyped]
from pygments.util import ClassNotFound  # type: ignore[import-untyped]

from strata.linux.child import connect_to_parent

Node = str | list[Any]

_MOST_HIGHLIGHTED = 50_000  # characters of one block
_MOST_DEPTH = 60  # below which all is text. The parser bounds blocks, but not emphasis
_FOLLOWABLE = re.compile(r"https?://|mailto:", re.IGNORECASE)
_COLOURS = {  # the first match counts
    token.Comment: "comment",
    token.Keyword: "keyword",
    token.Operator.Word: "keyword",
    token.Name.Tag: "keyword",
    token.String: "string",
    token.Generic.Inserted: "string",
    token.Generic.Deleted: "removed",
    token.Number: "number",
    token.Name.Function: "name",
    token.Name.Class: "name",
    token.Name.Builtin: "name",
}
_PARSER = MarkdownIt("js-default")  # CommonMark with tables and strikethrough, in which HTML is text


def document(text: str) -> dict[str, Any]:
    """Returns a text's `blocks`, and the line at which the last `starts`: only that changes as it grows."""
    try:
        blocks = SyntaxTreeNode(_PARSER.parse(text)).children
    except RecursionError:
        return {"blocks": [["p", "", text]], "starts": 0}
    starts = blocks[-1].map[0] if blocks and blocks[-1].map else 0
    return {"blocks": [node for block in blocks for node in _nodes(block, 0)], "starts": starts}


def _nodes(node: SyntaxTreeNode, depth: int) -> Iterator[Node]:
    if depth > _MOST_DEPTH:
        yield "".join(each.content for each in node.to_tokens() if not each.nesting)
        return
    children = [each for child in node.children for each in _nodes(child, depth + 1)]
    address = str(node.attrs.get("href", ""))
    if node.type in ("fence", "code_block"):
        language = next(iter(node.info.split()), "")[:40]
        yield ["figure", language, *_highlighted(node.content.removesuffix("\n"), language)]
    elif node.type == "code_inline":
        yield ["code", "", node.content]
    elif node.type in ("softbreak", "hardbreak"):
        yield ["br", ""]
    elif node.type == "image":
        yield f"[image: {node.content}] ({node.attrs['src']})"
    elif node.type == "link" and not _FOLLOWABLE.match(address):
        yield from (*children, f" ({address})")
    elif node.type == "inline" or node.hidden:  # the second is a paragraph in a tight list
        yield from children
    elif node.tag:
        alignment = str(node.attrs.get("style", "")).removeprefix("text-align:")
        yield [node.tag, address or alignment or str(node.attrs.get("start", "")), *children]
    elif node.content:
        yield node.content


def _highlighted(code: str, language: str) -> Iterator[Node]:
    try:
        lexer = get_lexer_by_name(language if len(code) <= _MOST_HIGHLIGHTED else "", stripnl=False)
    except ClassNotFound:
        yield code
        return
    coloured = [(_colour(kind), text) for kind, text in lexer.get_tokens(code + "\n")]
    runs = [
        (colour, "".join(text for _, text in run)) for colour, run in groupby(coloured, lambda each: each[0])
    ]
    if (
        "".join(text for _, text in runs) != code + "\n"
    ):  # a lexer has dropped something, which would be copied
        yield code
        return
    runs[-1] = runs[-1][0], runs[-1][1][:-1]
    yield from (["span", colour, text] if colour else text for colour, text in runs if text)


def _colour(kind: Any) -> str:
    return next((colour for family, colour in _COLOURS.items() if kind in family), "")


def _main() -> None:
    parent = connect_to_parent()
    for line in parent.makefile("rb"):
        parent.sendall(json.dumps([document(text) for text in json.loads(line)]).encode() + b"\n")


if __name__ == "__main__":
    _main()
