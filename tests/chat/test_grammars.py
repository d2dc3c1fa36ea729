"""What the masks let a model write. jsonschema is the judge of what is valid."""

import itertools
import json

import jsonschema
import pytest

from strata import RequestError, Tool
from strata.chat.grammars.limits import MAX_ALTERNATIVES, MAX_MEMBERS
from tests.support import chat_models
from tests.support.replies import TEXT, after_text, markup, written
from tests.support.scripted_chat import ForbiddenError, ScriptedChat

INTEGER = {"type": "integer"}
REQUIRED = {"tool_choice": "required", "reasoning_effort": "none"}
LOOKAROUND = {"type": "string", "pattern": "^(?!-)[a-z]+$"}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grammars")
    return {dialect: ScriptedChat.of(folder, dialect) for dialect in chat_models.TEMPLATES}


def object_of(properties, *required, **more):
    return {"type": "object", "properties": properties, "required": list(required), **more}


def call(chats, dialect, schema, arguments, *, strict=False, others=()):
    """The arguments that come back when the model must call, and wants to write these."""
    tools = [Tool(name="f", parameters=schema, strict=strict), *others]
    outcome = chats[dialect].say("".join(written(dialect, [("f", arguments)])), tools=tools, **REQUIRED)
    assert (outcome.finish_reason, outcome.text) == ("tool_calls", "")
    ((_, returned),) = outcome.calls
    return returned


@pytest.mark.parametrize("dialect", chat_models.TEMPLATES)
@pytest.mark.parametrize("strict", [False, True])
def test_arguments_come_in_any_order_at_any_depth(chats, dialect, strict):
    edit = object_of({"old": TEXT, "new": TEXT, "all": {"type": "boolean"}}, "old")
    edits = {"type": "array", "items": {"$ref": "#/$defs/edit"}}
    schema = object_of({"path": TEXT, "offset": INTEGER, "limit": INTEGER, "edits": edits}, "path")
    schema["$defs"] = {"edit": edit}
    members = {"path": "a", "offset": 1, "limit": 2, "edits": [{"all": True, "new": "y", "old": "x"}]}
    for order in list(itertools.permutations(members.items()))[::5]:
        assert call(chats, dialect, schema, dict(order), strict=strict) == members


@pytest.mark.parametrize("dialect", ["markup", "json"])
@pytest.mark.parametrize(
    "arguments", [{}, {"limit": 1}, {"path": "a", "limit": "many"}, {"path": "a", "other": 1}]
)
def test_invalid_arguments_cannot_be_written(chats, dialect, arguments):
    schema = object_of({"limit": INTEGER, "path": {"enum": ["a"]}}, "path")
    with pytest.raises(ForbiddenError):
        call(chats, dialect, schema, arguments)


def test_a_required_string_cannot_be_skipped_and_an_argument_cannot_come_twice(chats):
    tools = [Tool(name="write", parameters=object_of({"path": TEXT, "text": TEXT}, "path", "text"))]
    for text in markup(path="a"), markup(path="a", text="b").replace("=text", "=path"):
        with pytest.raises(ForbiddenError):
            chats["markup"].say(text, tools=tools, **REQUIRED)


@pytest.mark.parametrize(
    "text", ["", "q </parameter> x </tool_call> z", "a\n</parameter>\nb", "<a>\n</parameter>\n</a>\n"]
)
def test_a_string_in_markup_may_quote_tags(chats, text):
    schema = object_of({"path": TEXT, "text": TEXT}, "path", "text")
    arguments = {"path": "a", "text": text}
    assert call(chats, "markup", schema, arguments, strict=True) == arguments


def test_a_length_too_great_for_the_masks_to_count_is_checked_afterwards(chats):
    schema = object_of({"text": TEXT | {"maxLength": 9000}}, "text")
    assert call(chats, "markup", schema, {"text": "the " * 2250}, strict=True)
    tools = [Tool(name="f", parameters=schema, strict=True)]
    assert not chats["markup"].say(markup("f", text="the " * 2251), tools=tools, **REQUIRED).calls


@pytest.mark.parametrize(
    ("tag", "slip"),
    [
        ("a\n</parameter>", "a"),
        ("a\n</parameter>", "a</parameter>"),
        ("b\n</parameter>", "b"),
        ("</function>\n", ""),
    ],
)
def test_a_slip_does_not_trap_a_model_in_the_grammar(chats, tag, slip):
    tools = [
        Tool(name="write", parameters=object_of({"path": TEXT, "text": TEXT}, "path", "text"), strict=True)
    ]
    outcome = chats["markup"].say(markup(path="a", text="b").replace(tag, slip), tools=tools, **REQUIRED)
    assert outcome.calls == [("write", {"path": "a", "text": "b"})]


def test_a_repair_does_not_make_a_strict_call_invalid(chats):
    tools = [Tool(name="f", parameters=object_of({"a": TEXT, "b": INTEGER}), strict=True)]
    text = markup("f", a="x", b="many").replace("</parameter>\n<p", "</parameter>\n\n <p")
    outcome = chats["markup"].say(text, tools=tools, **REQUIRED)
    assert (outcome.calls, outcome.text) == ([], text)


@pytest.mark.parametrize("dialect", ["markup", "json", "list"])
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        (object_of({"x": LOOKAROUND, "n": INTEGER}, "x"), {"n": 1, "x": "ab"}),
        (object_of({"x": {"type": "array", "items": LOOKAROUND}}), {"x": ["ab"]}),
        (object_of({"state": {"enum": [1, 2]}, "x": {"$ref": "#/properties/state"}}), {"x": 2}),
        (object_of({"x": {"$ref": "https://example.com/a.json"}, "y": {"$ref": "#/no"}}), {"x": 1, "y": "b"}),
        (object_of({"x": {"type": "int"}, "y": {"type": "wish"}, "z": 7}), {"x": 1, "y": "b", "z": "c"}),
        (object_of({"x": {"type": "integer", "minimum": 3, "maximum": 1}}, "x"), {"x": 2}),
        (object_of({"x": False}, "x"), {"x": "a"}),
        (object_of({"x": {"type": "array", "uniqueItems": True}}), {"x": [1]}),
        (object_of({"x": {"$ref": "#"}, "n": INTEGER}), {"x": {"n": 1, "x": {}}}),
        ({"oneOf": [object_of({"id": TEXT}, "id"), object_of({"n": INTEGER}, "n")]}, {"id": "12345"}),
        ({"allOf": [object_of({"a": INTEGER}), object_of({"b": INTEGER})]}, {"b": 1, "a": 2}),
        (object_of({"a": INTEGER}, additionalProperties=TEXT), {"b": "1", "a": 2}),
        ({"type": "object", "patternProperties": {"^s": TEXT}}, {"size": "1"}),
        (object_of({str(n): INTEGER for n in range(MAX_MEMBERS + 1)}), {"7": 1}),
        (object_of({"x": {"enum": list(map(str, range(50_000)))}}), {"x": "49999"}),
        (object_of({"x": {"type": "object", "properties": {}}}), {"x": {"a": 1}}),
        (object_of({"x": INTEGER | {"nullable": True}}), {"x": None}),
        (object_of({"x": {"type": "array", "items": TEXT, "enum": ["a"]}}), {"x": ["a"]}),
        (object_of({"x": INTEGER | {"enum": ["1", "2"]}}), {"x": 1}),
        ({"type": "string"}, {}),
        ({}, {"anything": [1]}),
    ],
)
def test_a_tool_that_is_not_strict_never_costs_the_request(chats, dialect, schema, arguments):
    strict = Tool(name="g", parameters=object_of({}), strict=True)
    assert call(chats, dialect, schema, arguments, others=[strict]) == arguments


def test_a_loosened_tool_keeps_the_rest_of_its_schema(chats):
    with pytest.raises(ForbiddenError):
        call(chats, "json", object_of({"x": LOOKAROUND, "n": INTEGER}), {"x": "a", "n": "one"})


def large_schemas():
    names = [f"property_{number}" for number in range(MAX_MEMBERS)]
    words = [f"{number * 7919 % 100_003:x} street" for number in range(MAX_ALTERNATIVES)]
    optional = object_of(dict.fromkeys(names, INTEGER), additionalProperties=False)
    yield optional, {names[519]: 1, names[-1]: 2}
    yield object_of(dict.fromkeys(names[:300], INTEGER), *names[:300]), dict.fromkeys(names[:300], 1)
    yield object_of({"x": {"enum": words}}), {"x": words[-1]}
    yield object_of({"x": {"anyOf": [{"const": word} for word in words[:5000]]}}), {"x": words[4999]}
    yield object_of({"x": {"type": "array", "items": INTEGER}}), {"x": [1] * 3000}


@pytest.mark.parametrize(("schema", "value"), list(large_schemas()), ids=lambda _: "")
def test_a_schema_within_the_limits_works_to_its_end(chats, schema, value):
    for dialect in "markup", "json":
        assert call(chats, dialect, schema, value, strict=True) == value
    assert json.loads(chats["plain"].say(json.dumps(value), json_schema=schema).text) == value


STRINGS = {
    "code": {"type": "string", "pattern": "^[A-Z]{2}-\\d{2}$"},
    "word": {"type": "string", "pattern": "a|b", "minLength": 2, "maxLength": 4},
    "day": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
    "host": {"type": "string", "format": "ipv6"},
    "id": {"type": "string", "format": "uuid"},
    "points": {
        "type": "array",
        "items": object_of({"x": {"enum": [1]}, "y": {"const": "2"}}, "y"),
        "maxItems": 2,
    },
}


@pytest.mark.parametrize("dialect", chat_models.TEMPLATES)
def test_whatever_a_model_writes_for_a_strict_tool_is_valid(chats, dialect):
    schema = object_of(STRINGS, "code", "word", "day", additionalProperties=False)
    tools = [Tool(name=name, parameters=schema, strict=True) for name in ("paint", "paint_all")]
    for seed in range(6):
        outcome = chats[dialect].babble(seed, tools=tools, **REQUIRED)
        assert outcome.finish_reason == "tool_calls" and not outcome.text.strip()
        for _, arguments in outcome.calls:
            jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("dialect", chat_models.TEMPLATES)
def test_a_strict_call_is_enforced_once_the_model_opens_it(chats, dialect):
    options = {"tools": [Tool(name="f", parameters=object_of({"n": INTEGER}, "n"), strict=True)]}
    options["reasoning_effort"] = "none"
    outcome = chats[dialect].say(after_text(dialect, "So.", [("f", {"n": 1})]), **options)
    assert (outcome.text, outcome.calls) == ("So.", [("f", {"n": 1})])
    with pytest.raises(ForbiddenError):
        chats[dialect].say("".join(written(dialect, [("f", {"n": "x"})])), **options)


def test_a_dropped_tag_does_not_get_a_strict_call_past_its_schema(chats):
    options = {"tools": [Tool(name="f", parameters=object_of({"n": INTEGER}), strict=True)]}
    options["reasoning_effort"] = "none"
    assert chats["markup"].say(markup("f", n=1).removeprefix("<tool_call>\n"), **options).calls == [
        ("f", {"n": 1})
    ]
    with pytest.raises(ForbiddenError):
        chats["markup"].say(markup("f", n="x").removeprefix("<tool_call>\n"), **options)
    bare = '{"name": "f", "arguments": {"n": "x"}}\n</tool_call>'
    outcome = chats["json"].say(bare, **options)
    assert (outcome.calls, outcome.text) == ([], bare)


@pytest.mark.parametrize("dialect", ["markup", "mistral-named"])
def test_a_budget_closes_the_thinking_in_the_format_s_own_tags(chats, dialect):
    outcome = chats[dialect].babble(0, reasoning_budget=5, json_schema={"const": "done"})
    assert outcome.text.strip() == '"done"'


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (object_of({"tags": {"type": "array", "uniqueItems": True}}), ["property 'tags'", "uniqueItems"]),
        (
            object_of({"a": object_of({"slug": LOOKAROUND})}),
            ["property 'slug'", "look-around", "#/properties/a/properties/slug"],
        ),
        (object_of({"x": {"$ref": "#/$defs/gone"}}), ["property 'x'", "#/$defs/gone"]),
        (object_of({"x": {"oneOf": [INTEGER, {"type": "number"}]}}), ["property 'x'", "oneOf"]),
        (object_of({"x": {"enum": []}}, "x"), ["'x'"]),
        (object_of({"x": {"enum": list(range(50_000))}}), ["50,000 entries"]),
    ],
)
def test_a_refusal_names_the_tool_and_the_property(chats, schema, words):
    with pytest.raises(RequestError, match=r"^the schema cannot be enforced: ") as of_answer:
        chats["markup"].prepare(json_schema=schema)
    with pytest.raises(RequestError, match=r"^the schema of the strict tool 'f' cannot") as of_tool:
        chats["markup"].prepare(tools=[Tool(name="g"), Tool(name="f", parameters=schema, strict=True)])
    for word in words:
        assert word in str(of_answer.value) and word in str(of_tool.value)


def test_a_rejected_draft_leaves_no_trace_in_later_masks(chats):
    """Both reach the same lexeme after as many others, which is all that llguidance's cache looks at."""
    schema = object_of({"on": {"type": "boolean"}, "sizes": {"type": "array"}})
    chat, head = chats["llama3"], b'{"name": "f", "parameters": {"'
    drafting, plain = (
        chat.prepare(tools=[Tool(name="f", parameters=schema)], **REQUIRED).request for _ in range(2)
    )
    for job in drafting, plain:
        job.advance_grammar(list(head))
    assert len(drafting.masks(list(b'on":'))) == 5
    for job in drafting, plain:
        job.advance_grammar(list(b'sizes":'))
    assert drafting.masks() == plain.masks()
