"""Schemas, forced calls and thinking budgets hold a model of random weights, drafts and all."""

import json

import jsonschema
import pytest

import strata
from tests.support import chat_models
from tests.support.devices import DEVICES
from tests.support.engines import collect, ids, text
from tests.support.faulty_engines import Model
from tests.support.oracle import choose_drafts_by

pytestmark = pytest.mark.long

HI = [{"role": "user", "content": "hi"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "colour": {"enum": ["red", "grün"]},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "maxItems": 3},
        "on": {"type": "boolean"},
    },
    "required": ["colour", "sizes"],
    "additionalProperties": False,
    "$defs": {"size": {"type": "integer", "minimum": -5, "maximum": 500}},
}
TOOLS = [strata.Tool(name=name, parameters=SCHEMA, strict=True) for name in ("paint", "print")]


def opened(tmp_path, dialect, faults="", **options):
    path = chat_models.write(tmp_path, dialect)
    return Model(path).open(faults, DEVICES[0], max_context=2048, prefill=512, **options)


def of_kind(events, kind):
    return [event for event in events if isinstance(event, kind)]


async def test_answers_match_a_schema_and_neither_drafts_nor_a_fault_change_them(tmp_path, monkeypatch):
    async def answers(engine):
        options = {"json_schema": SCHEMA, "reasoning_budget": 5, "temperature": 1}
        return [await collect(engine.chat(HI, seed=seed, **options)) for seed in range(8)]

    def choose(_, jobs, limits, *rows):
        """The first answer's tokens, which in the others are right, wrong or forbidden."""
        return [
            ids(plain[0])[len(job.output) :][: min(7, limit)] for job, limit in zip(jobs, limits, strict=True)
        ]

    async with opened(tmp_path, "markup", spec=0, conversation_cache_mib=0) as engine:
        plain = await answers(engine)
    for events in plain:
        jsonschema.validate(json.loads(text(events)), SCHEMA)
        assert events[-1].finish_reason == "stop"
        assert 5 < events[-1].reasoning_tokens <= 5 + len("\n</think>")
    assert len({text(events) for events in plain}) > 4
    choose_drafts_by(monkeypatch, choose)
    async with opened(tmp_path, "markup", "lost@30", conversation_cache_mib=0) as engine:
        drafted = await answers(engine)
        assert engine.status.restarts == 1
    assert [*map(ids, drafted)] == [*map(ids, plain)]
    assert all(events[-1].drafts_accepted > 0 for events in drafted)
    assert any(events[-1].drafts_accepted < events[-1].drafts_proposed for events in drafted)


@pytest.mark.parametrize("dialect", chat_models.TEMPLATES)
async def test_a_call_that_is_required_is_made_and_valid(tmp_path, dialect):
    options = {"tools": TOOLS, "tool_choice": "required", "reasoning_effort": "none", "temperature": 1}
    options["logit_bias"] = {chat_models.END: 3}  # or a model of noise may call until the context is full
    if dialect == "minimax":  # whose block must end first
        options["logit_bias"][ord("/")] = 3
    async with opened(tmp_path, dialect) as engine:
        for seed in range(4):
            named = {"tool_names": ["print"], "parallel_tool_calls": False} if seed % 2 else {}
            events = await collect(engine.chat(HI, seed=seed, **options, **named))
            calls = of_kind(events, strata.ToolCall)
            assert (events[-1].finish_reason, text(events).strip()) == ("tool_calls", "")
            assert not named or [call.name for call in calls] == ["print"]
            for call in calls:
                jsonschema.validate(json.loads(call.arguments), SCHEMA)


async def test_a_strict_tool_binds_a_call_only_once_the_model_opens_it(tmp_path):
    opener, options = chat_models.END - 2, {"tools": TOOLS, "parallel_tool_calls": False, "seed": 1}
    async with opened(tmp_path, "list") as engine:
        free = await collect(engine.chat(HI, **options, max_tokens=9, logit_bias={opener: -100}))
        call = await collect(engine.chat(HI, **options, logit_bias={opener: 100}))
        never = await collect(
            engine.chat(HI, **options, tool_choice="none", max_tokens=200, temperature=50, top_k=0)
        )
    assert text(free) and not of_kind(free, strata.ToolCallStarted)
    jsonschema.validate(json.loads(of_kind(call, strata.ToolCall)[0].arguments), SCHEMA)
    assert opener not in ids(never)


async def test_a_budget_closes_the_thinking_and_the_answer_follows(tmp_path):
    async with opened(tmp_path, "json") as engine:
        events = await collect(engine.chat(HI, reasoning_budget=6, max_tokens=30, ignore_eos=True, seed=1))
        thought = "".join(event.text for event in of_kind(events, strata.Reasoning))
        assert thought == engine.detokenize(ids(events)[:6]).strip()
        assert text(events) == engine.detokenize(ids(events)).partition("\n</think>")[2].lstrip() != ""


async def test_a_schema_that_cannot_be_enforced_is_refused_before_the_start(tmp_path):
    schemas = [
        {"type": "wish"},
        {"$ref": "file:///a.json"},
        {"type": "array", "uniqueItems": True},
        {"enum": []},
    ]
    async with opened(tmp_path, "plain") as engine:
        for schema in schemas:
            with pytest.raises(
                strata.RequestError, match=r"^the schema cannot be enforced: .*; simplify it$"
            ):
                await anext(engine.chat(HI, json_schema=schema))
