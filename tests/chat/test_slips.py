"""Calls as models really write them: the result is the call that was meant, or text, and never another."""

import random
from dataclasses import replace

import pytest

from tests.support import chat_models
from tests.support.replies import READ, WRITE, Tag, calls_in, markup, parse, parse_pieces, written

FIRST, SECOND = ("write", {"path": "a.txt", "text": "hi"}), ("write", {"path": "b.txt", "text": "yo"})
ONE, OTHER = markup(**FIRST[1]), markup(**SECOND[1])
UNCLOSED = ONE.replace("hi\n</parameter>", "hi")
TAGGED = '<tool_call>\n{"name": "write", "arguments": {"path": "a.txt", "text": "hi"}}\n</tool_call>'


@pytest.mark.parametrize(
    "text",
    [
        UNCLOSED,
        ONE.replace("a.txt\n</parameter>", "a.txt"),
        ONE.replace("</parameter>\n", ""),
        ONE.replace("</function>\n", ""),
        ONE.replace("\n</tool_call>", ""),
        ONE.replace("\n</function>\n</tool_call>", ""),
        UNCLOSED.replace("</function>\n", ""),
        ONE.replace("hi\n", "hi\n</parameter>\n"),
        ONE.replace("</parameter>", "</parameter></parameter>"),
        ONE.replace("\n</parameter>", "</parameter>"),
        ONE.replace("</parameter>\n</function>", "</function>\n</parameter>"),
        ONE.replace("<parameter=text>", "</function>\n<parameter=text>"),
        ONE.replace("<parameter=text>", "<parameter=path>\na.txt\n</parameter>\n<parameter=text>"),
        ONE.replace("<parameter=text>", '<parameter="text">'),
        ONE.replace("<parameter=path>", "<parameter=path"),
        ONE.replace("hi\n</parameter>", "hi\n</parameter"),
        ONE.replace("\n", "").replace("</parameter>", ""),
        ONE.replace("\n", "").replace("</parameter>", "</parameter></parameter>"),
        ONE.replace("</function>", "</invoke>"),
        ONE.replace("<parameter=path>", "<parameter=path> "),
        ONE.removeprefix("<tool_call>\n"),
        ONE.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>"),
        TAGGED.replace("}}", "}"),
        TAGGED.replace("}}", "}}}"),
        TAGGED.replace('"arguments": {', "").replace("}}", "}"),
        TAGGED.replace("\n{", "\n{{").replace("}}", "}}}"),
        TAGGED.replace('"hi"', '"hi",'),
        TAGGED.replace('"', "'"),
        TAGGED.replace("\n{", "\n```json\n{").replace("}\n", "}\n```\n"),
        TAGGED.removeprefix("<tool_call>\n"),
    ],
)
def test_a_slip_whose_meaning_is_plain_is_repaired(text):
    assert parse(text) == [FIRST]
    assert parse(f"{text}\n{OTHER}") == [FIRST, SECOND]
    assert parse(f"I will write it. {text}") == [("content", "I will write it."), FIRST]


def test_a_file_keeps_its_last_line_break_when_its_closing_tag_is_dropped():
    assert parse(UNCLOSED.replace("hi", "a\nb\n")) == [("write", {"path": "a.txt", "text": "a\nb\n"})]


QUOTATIONS = [
    "q </parameter> x </tool_call> z",
    "</parameter> x </tool_call>",
    "a\n</parameter>\n</function> b",
    "a\n</parameter>\nb",
    "a\n</function>",
    "ends with </parameter>",
    "Use <tool_call>, <function=write> and <parameter=path> tags.",
    'END = "</parameter></function></tool_call>"\nprint(END)',
    '<parameter name="a">\n1\n</parameter>',
    "<function>\n  <parameter>x</parameter>\n</function>",
    "<parameter=a>1</parameter><parameter=b>2</parameter>",
    f"Example:\n{OTHER}",
    f"Example:\n{OTHER}\n{OTHER}\nThe end.",
    "</parameter>\n</function>\n</tool_call>\ncloses a call.",
]


@pytest.mark.parametrize("quoted", QUOTATIONS)
def test_tags_that_a_value_quotes_stay_in_it(quoted):
    for arguments in {"path": "a", "text": quoted}, {"text": quoted, "path": "a"}:
        assert parse(markup(**arguments)) == [("write", arguments)]
        assert parse(f"{markup(**arguments)}\n{OTHER}") == [("write", arguments), SECOND]


@pytest.mark.parametrize(
    "text",
    [
        ONE[: ONE.index("hi") + 2],
        ONE[: ONE.index("<parameter=text>")],
        ONE.replace("<parameter=text>\n", ""),
        ONE.replace("<parameter=text>", '<parameter name="text">'),
        ONE.replace("<parameter=text>", "<parameter=path>"),
        ONE.replace("a.txt\n</parameter>", "a.txt\n</path>"),
        ONE.replace("</function>", "as you asked\n</function>"),
        ONE.replace("hi\n</parameter>", "hi\n<parameter=mode>\nappend\n</parameter>"),
        ONE.replace("hi\n</parameter>\n</function>\n</tool_call>", f"hi\n{OTHER}"),
        *(UNCLOSED.replace("hi", f"hi{end}") for end in ("\n</invoke>", "\n</ parameter>", "\n</", '"}}')),
        ONE.replace("</parameter>\n<parameter=text>", "</parameter=text>"),
        ONE.replace("</parameter>\n<parameter=text>", '<parameter name="text">'),
        ONE.replace("a.txt\n", "a.txt\n  "),
        ONE.replace("\n", "\r\n"),
        TAGGED.replace('"hi"', '"<p style={{a: \\"c"}}>hi</p>"'),
        TAGGED.replace(', "text"', '}, {"text"'),
        TAGGED.replace('"hi"', "hi"),
        TAGGED.replace('"hi"', '"say "hi""'),
        TAGGED.replace('"text"', '"path"'),
        TAGGED.replace('"a.txt"', '"a.txt"}').replace("}}", "}"),
        TAGGED.replace('"a.txt"', '"a.txt"}}'),
        TAGGED.replace('"a.txt"', '{"name": "a.txt"'),
    ],
)
def test_a_call_whose_meaning_is_open_comes_back_as_text(text):
    assert parse(text) == [("unfinished", "write"), ("content", text)]


def test_a_call_that_a_limit_cuts_is_left_out():
    for end in range(ONE.index("<parameter=path>"), len(ONE)):
        assert parse(f"{OTHER}\n{ONE[:end]}", cut=True) == [SECOND, ("unfinished", "write")]


def test_a_reply_that_repeats_a_slip_without_end_becomes_text():
    parts = parse_pieces([f"{UNCLOSED}\n" * 3000])
    assert parts[-2][2] is False and parts[-1][1].endswith(f"{UNCLOSED}\n" * 100)


ROUNDS = 400
VALUES = [
    "a.txt",
    "two words",
    "12",
    "a\nb\n",
    "  indented\n\nlines",
    "<b>x</b>",
    '{"a": "}"}',
    "鬱🙂",
    "'\\",
]
REQUIRING = [replace(tool, parameters={**tool.parameters, "required": ["path"]}) for tool in (WRITE, READ)]


def drawn_calls(rng, values):
    calls = []
    for name in rng.choices(["write", "read"], k=rng.randint(1, 3)):
        other = ("text", rng.choice(values)) if name == "write" else ("limit", rng.randrange(100))
        members = [("path", rng.choice(VALUES)), other][: rng.choice([1, 2, 2])]
        calls.append((name, dict(rng.sample(members, len(members)))))
    return calls


def slipped(rng, parts, count):
    """`parts` with `count` tags dropped or doubled.

    Two values that lose both tags between them are one value to any reader, so that is not drawn. Nor is a
    value with both of its own tags doubled or dropped, where those have no name.
    """
    tags = [index for index, part in enumerate(parts) if isinstance(part, Tag)]
    times = {index: rng.choice([0, 2]) for index in rng.sample(tags, min(count, len(tags)))}
    for index in times:
        if parts[index].startswith("<parameter=") and times[index] == times.get(index - 1) == 0:
            times[index] = 1
    if len(times) == 2 and {parts[index] for index in times} in ({'<|"|>'}, {"<arg_value>", "</arg_value>"}):
        times.popitem()
    return "".join(part * times.get(index, 1) for index, part in enumerate(parts))


def assert_among(parts, calls, text):
    """The calls that came back are some of those that were meant, in their order."""
    meant = iter(calls)
    assert all(call in meant for call in calls_in(parts)), text


@pytest.mark.parametrize("dialect", chat_models.TEMPLATES)
def test_slips_and_cuts_give_the_intended_calls_or_text(dialect):
    rng, repaired = random.Random(dialect), 0
    for _ in range(ROUNDS):
        calls = drawn_calls(rng, VALUES)
        text = slipped(rng, written(dialect, calls), rng.choice([1, 1, 2]))
        parts = parse(text, dialect=dialect, tools=REQUIRING)
        assert_among(parts, calls, text)
        repaired += parts == calls
        assert calls_in(parts) == calls or any(part[0] == "content" for part in parts), text
        for cut in True, False:  # by a limit, or by the model itself
            start = text[: rng.randrange(len(text))]
            assert_among(parse(start, dialect=dialect, tools=REQUIRING, cut=cut), calls, start)
    assert repaired > ROUNDS / 2


@pytest.mark.parametrize("dialect", chat_models.TEMPLATES)
def test_quoted_tags_survive_in_every_format(dialect):
    rng = random.Random(dialect)
    own = "".join(written(dialect, [SECOND]))
    for _ in range(100):
        calls = drawn_calls(rng, [*QUOTATIONS, own])
        text = "".join(written(dialect, calls))
        parts = parse(text, dialect=dialect)
        # Nothing tells these from a value's end: Gemma's one tag for both ends, and a closing tag twice.
        if (dialect == "gemma" and own in str(calls)) or (
            dialect == "minimax" and "</parameter>" * 2 in text
        ):
            assert_among(parts, calls, text)
        else:
            assert parts == calls, text


def test_a_slip_beside_a_quotation_gives_the_intended_calls_or_text():
    """A tag at a value's very start or end cannot be told from a real one once that is dropped."""
    rng = random.Random(0)
    quotations = [
        quoted
        for quoted in QUOTATIONS
        if not quoted.startswith("</parameter>") and not quoted.endswith(("</parameter>", "</function>"))
    ]
    for _ in range(1500):
        calls = drawn_calls(rng, quotations)
        text = slipped(rng, written("markup", calls), 1)
        assert_among(parse(text, tools=REQUIRING), calls, text)
