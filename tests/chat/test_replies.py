"""Replies without slips, in every format. Each is fed whole, by character, and in random pieces."""

import itertools
import random

import pytest

from strata import Tool, ToolArguments
from strata.chat.parsing.feed import Feed
from strata.chat.parsing.values import MAX_DEPTH
from tests.support import chat_models
from tests.support.replies import TEXT, after_text, markup, parse, parse_pieces, parser_for, written

CALL = ("write", {"path": "a"})
OBJECT = '{"name": "write", "arguments": {"path": "a"}}'


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (" a\n<b> \n", [("content", " a\n<b> \n")]),
        (f"So:\n\n{markup(path='a')}\n{markup(path='a')}\n", [("content", "So:"), CALL, CALL]),
        (f"a\n{markup(path='a')}\nb", [("content", "a"), CALL, ("content", "\nb")]),
        (markup(), [("write", {})]),
        (markup(path="a").removesuffix("call>"), [CALL]),
        (markup(path="a").replace("\n", ""), [CALL]),
        (markup(path='\n"鬱🙂"\\\n', text=""), [("write", {"path": '\n"鬱🙂"\\\n', "text": ""})]),
        (markup("erase", path="a"), [("content", markup("erase", path="a"))]),
        (markup("erase", path="a") + markup(path="a"), [("content", markup("erase", path="a")), CALL]),
        (markup("erase", text=markup(path="a")), [("content", markup("erase", text=markup(path="a")))]),
        (
            f"`<tool_call><function=write>`:\n{markup(path='a')}",
            [("content", "`<tool_call><function=write>`:"), CALL],
        ),
        (f"So:\n```\nx\n{markup(path='a')}", [("content", "So:\n```\nx"), CALL]),
        (f'<tool_call>{OBJECT}</tool_call>\n"a" is next.', [CALL, ("content", '"a" is next.')]),
        ("Use <tool_call> tags", [("content", "Use <tool_call> tags")]),
        (f"<tool_call>\n{OBJECT}\n</tool_call>", [CALL]),
        ('<tool_call>{"arguments": {"path": "a"}, "id": [1], "name": "write"}', [CALL]),
        ('<tool_call>{"name": "write", "parameters": "{\\"path\\": \\"a\\"}"}</tool_call>', [CALL]),
        (f'<tool_call>{{"type": "function", "function": {OBJECT}}}</tool_call>', [CALL]),
        ('<tool_call>{"name": "write"}</tool_call>', [("write", {})]),
        (
            '<tool_call>{"name":"write","arguments":{"text":"}\\"\n</tool_call>"}}',
            [("write", {"text": '}"\n</tool_call>'})],
        ),
        (
            '<tool_call>{"name": "erase"}</tool_call>',
            [("content", '<tool_call>{"name": "erase"}</tool_call>')],
        ),
        (f"<|tool_call|>[{OBJECT}, {OBJECT}]", [CALL, CALL]),
        (f"<tool_call>[{OBJECT}]", [CALL]),
        (f'<|tool_call|>[{OBJECT}, {{"name": "x"}}]', [CALL, ("content", '{"name": "x"}]')]),
    ],
)
def test_content_and_calls(text, parts):
    assert parse(text) == parts


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        ("llama3", '{"name": "write", "parameters": {"path": "a"}}'),
        ("llama3", '\n{"type": "function", "name": "write", "parameters": {"path": "a"}}\n'),
        ("llama3", '<function=write>{"path": "a"}</function>'),
        ("mistral-list", '[TOOL_CALLS] [{"name": "write", "arguments": {"path": "a"}, "id": "a1b2c3d4e"}]'),
        ("mistral-list", '[TOOL_CALLS]write[ARGS]{"path": "a"}'),
        ("mistral-named", '[TOOL_CALLS]write[CALL_ID]a1b2c3d4e[ARGS]{"path": "a"}'),
        ("deepseek", '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>write<｜tool▁sep｜>{"path": "a"}'),
    ],
)
def test_each_family_s_other_forms(dialect, text):
    assert parse(text, dialect=dialect) == [CALL]


@pytest.mark.parametrize("dialect", chat_models.TEMPLATES)
def test_each_family_s_calls_after_a_sentence(dialect):
    calls = [("write", {"path": "a", "text": '{"b": [1]}\n'}), ("read", {"limit": 3})]
    text = after_text(dialect, "On it.", calls)
    assert parse(text, dialect=dialect) == [("content", "On it."), *calls]


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        ("markup", "Write `<function=write>` and then the parameters."),
        ("markup", "Like so:\n```\n<function=write>\n<parameter=path>\na\n</parameter>\n</function>\n```"),
        ("markup", f"Like so:\n```xml\n{markup(path='a')}\n```"),
        ("markup", f"<tool_call>\n<function name='write'>\n<parameter=text>\n{markup(path='a')}"),
        ("json", f"Write `<tool_call>{OBJECT}</tool_call>` for that."),
        ("json", f"It would be {OBJECT}"),
        ("json", f"{OBJECT} is how it looks."),
        ("llama3", '{"name": "Ada", "parameters": {"age": 36}}'),
        ("llama3", '{"name": "write", "year": 1843}'),
        ("llama3", f"```json\n{OBJECT}\n```"),
        ("llama3", f"Like so:\n{OBJECT}\nShall I?"),
        ("mistral-named", 'rewrite[ARGS]{"path": "a"}'),
    ],
)
def test_what_only_looks_like_a_call_is_content(dialect, text):
    assert parse(text, dialect=dialect) == [("content", text)]


def test_a_json_answer_may_quote_a_call():
    answer = '{"example": "<tool_call><function=write></function></tool_call>"}'
    assert parse(answer, constrained=True) == [("content", answer)]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "integer"}, "123456789012345678901234567890", 123456789012345678901234567890),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        ({"type": "array"}, "['x', 'y']", ["x", "y"]),
        ({"type": "array"}, """['it\\'s', "a 'b'", 'c "d"',]""", ["it's", "a 'b'", 'c "d"']),
        ({"type": "array"}, "['x' 'y']", "['x' 'y']"),
        ({"type": "object"}, "{'on': True, 'off': None}", {"on": True, "off": None}),
        ({"type": "object"}, '{"a": 1, "a": 2}', '{"a": 1, "a": 2}'),
        ({"anyOf": [TEXT, {"type": "null"}]}, "None", None),
        ({"anyOf": [TEXT, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [TEXT, {"type": "null"}]}, '"a"', '"a"'),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": ["string", "number"]}, "1.5", 1.5),
        ({"type": ["string", "number"]}, "null", "null"),
        ({"type": ["string", "integer"]}, "3.10", "3.10"),
        ({"type": ["string", "array"]}, "123", "123"),
        ({"anyOf": [TEXT, {"type": "array", "items": TEXT}]}, "[1, 2]", "[1, 2]"),
        ({"anyOf": [TEXT, {"type": "object", "required": ["k"]}]}, '{"a": 1}', '{"a": 1}'),
        ({"anyOf": [TEXT, {"type": "integer", "minimum": 10}]}, "5", "5"),
        ({"type": "integer", "minimum": 10}, "5", 5),
        ({"type": ["string", "null"], "enum": ["x"]}, "null", None),
        ({"type": "STRING"}, "1", "1"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"pattern": "^[0-9]+$"}, "12", "12"),
        ({"allOf": [{"type": ["string", "integer"]}, {"$ref": "#/$defs/a~1b"}]}, "12", "12"),
        ({"$ref": "#/$defs/choices/anyOf/1"}, "12", "12"),
        ({"$ref": "#word"}, "12", "12"),
        ({"$ref": "#/properties/x"}, "1", 1),
        ({}, '{"a": 1}', {"a": 1}),
    ],
)
def test_markup_takes_a_value_s_type_from_its_schema(schema, text, value):
    definitions = {"a/b": TEXT, "choices": {"anyOf": [{}, TEXT]}, "named": TEXT | {"$anchor": "word"}}
    tool = Tool(name="f", parameters={"properties": {"x": schema}, "$defs": definitions})
    assert parse(markup("f", x=text), tools=[tool]) == [("f", {"x": value})]


BY_NAME = {"properties": {"x": TEXT, "by": {"const": "name"}}}
BY_NUMBER = {"properties": {"x": {"type": "integer"}, "by": {"const": "number"}}}


@pytest.mark.parametrize(
    ("parameters", "others", "value"),
    [
        ({"oneOf": [{"properties": {"x": TEXT}}, {"properties": {"y": TEXT}}]}, {}, "12345"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"allOf": [{}, {"properties": {"x": TEXT}}]}}}, {}, "12345"),
        ({"additionalProperties": TEXT}, {}, "12345"),
        ({"patternProperties": {"^x": TEXT, "^n": {"type": "integer"}}}, {}, "12345"),
        ({"if": {"required": ["y"]}, "else": {"properties": {"x": TEXT}}}, {}, "12345"),
        ({"anyOf": [BY_NAME, BY_NUMBER]}, {"by": "name"}, "12345"),
        ({"anyOf": [BY_NAME, BY_NUMBER]}, {"by": "number"}, 12345),
    ],
)
def test_markup_takes_types_from_the_whole_schema(parameters, others, value):
    tools = [Tool(name="f", parameters=parameters)]
    assert parse(markup("f", x="12345", **others), tools=tools) == [("f", {"x": value, **others})]


@pytest.mark.parametrize("dialect", ["markup", "json", "mistral-named"])
@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 969, 5000])
def test_an_argument_that_is_too_deep_to_send_back_makes_its_call_text(dialect, depth):
    text = "".join(written(dialect, [("read", {"limit": 7})])).replace("7", "[" * depth + "]" * depth)
    assert parse(text, dialect=dialect) == [("unfinished", "read"), ("content", text)]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ('plan</think>\n\n{"q":["x"]}', [("thought", "plan"), ("content", '{"q":["x"]}')]),
        ("\n\n</think>\n\na</think>", [("content", "a</think>")]),
        ("<think>a</think>\n</think>b", [("thought", "a"), ("content", "b")]),
        ("cut </thi", [("thought", "cut </thi")]),
        (f"plan\n{markup(path='a')}", [("thought", "plan"), CALL]),
        (
            f"plan{markup(path='a')}{markup(path='a')}\n</think>ok",
            [("thought", "plan"), CALL, CALL, ("content", "ok")],
        ),
        (
            "plan\n" + markup(path="a").replace("</parameter>\n", "") + "</think>",
            [("thought", "plan"), CALL],
        ),
        (
            f"{markup(path='b')}</think>So: {markup(path='a')}",
            [("thought", markup(path="b")), ("content", "So:"), CALL],
        ),
        ("a <tool_call> tag</think>b", [("thought", "a <tool_call> tag"), ("content", "b")]),
        (
            f"say {markup(path='a')}? No</think>b",
            [("thought", f"say {markup(path='a')}? No"), ("content", "b")],
        ),
        (f"maybe {OBJECT}</think>b", [("thought", f"maybe {OBJECT}"), ("content", "b")]),
        (
            "<tool_call><function=write>x</think>b",
            [("thought", "<tool_call><function=write>x"), ("content", "b")],
        ),
    ],
)
def test_thinking_that_the_prompt_opened(text, parts):
    assert parse(text, in_thinking=True, may_think=True) == parts


def test_only_a_model_that_thinks_can_open_its_thinking_and_only_at_the_start():
    assert parse("\n<think>a</think>b", may_think=True) == [("thought", "a"), ("content", "b")]
    assert parse("b<think>a", may_think=True) == [("content", "b<think>a")]
    assert parse("<think>a", may_think=True, dialect="list") == [("content", "<think>a")]
    assert parse(markup(), tools=[]) == [("content", markup())]


def test_mistral_thinks_in_tags_of_its_own():
    text = '[THINK]plan[/THINK]So.[TOOL_CALLS]write[ARGS]{"path": "a"}'
    assert parse(text, dialect="mistral-named", may_think=True) == [
        ("thought", "plan"),
        ("content", "So."),
        CALL,
    ]


def test_a_name_comes_before_its_arguments_and_a_string_as_it_is_written():
    parser = parser_for()
    (started,) = parser.push("<tool_call>\n<function=write>")
    assert started.name == "write"
    assert parser.push("\n<parameter=text>\nab") == [ToolArguments(text='{"text": "ab')]
    assert parser.push("c\n</para") == [ToolArguments(text="c")]


@pytest.mark.parametrize("scrap", ["[", "[ ", "<tool_call>\n", f"{OBJECT}, "])
def test_a_reply_that_repeats_a_trigger_is_not_read_again_from_each(scrap, monkeypatch):
    looks, take = itertools.count(), Feed.take
    monkeypatch.setattr(Feed, "take", lambda *arguments: (next(looks), take(*arguments))[1])
    text = f"So: {scrap * 3000} and on."
    assert parse_pieces([text]) == [("content", text)]
    assert next(looks) < 500_000


@pytest.mark.parametrize("dialect", chat_models.TEMPLATES)
def test_any_jumble_of_tags_gives_one_result(dialect):
    rng = random.Random(dialect)
    scraps = [markup(path="a"), OBJECT, "<think>", "</think>", '{"name":"write"', '"arguments":', "`"]
    scraps += [*written("markup", [CALL]), *written(dialect, [CALL]), *"{}[],:\"'\\ \n\n<aé"]
    for _ in range(300):
        text = "".join(rng.choices(scraps, k=rng.randrange(14)))
        parse(text, dialect=dialect, in_thinking=rng.random() < 0.5, may_think=True, cut=rng.random() < 0.5)
