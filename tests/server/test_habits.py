"""What clients of llama.cpp's server and of OpenAI expect besides a plain chat."""

import json
import logging
import random
import re
from itertools import pairwise

import openai
import pytest

import strata
from strata._tasks import alongside
from strata.server.monitoring import prompt_log
from strata.server.protocols.infill_limits import InfillLimits
from strata.server.stored_responses import StoredResponses
from tests.support import chat_models
from tests.support.engines import eventually
from tests.support.live_server import CHAT, RESP, ROUTES, declared, events_of, markup, question
from tests.support.scripted_worker import Script


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_needs_no_v1(live, route):
    assert live.http.post(route.removeprefix("/v1"), json=question(route)).status_code == 200


def test_apply_template_gives_the_prompt_that_a_chat_reads(live):
    fields = question(CHAT) | {"tools": [declared(CHAT)]}
    usage = live.http.post(CHAT, json=fields).json()["usage"]
    shown = live.http.post("/apply-template", json=fields).json()
    ids = live.http.post("/tokenize", json={"content": shown["prompt"]}).json()["tokens"]
    assert (ids, shown["n_tokens"]) == (live.prompt_ids(), usage["prompt_tokens"])


@pytest.mark.parametrize("stream", [False, True])
def test_n_gives_as_many_choices_each_with_its_own_seed(live, stream):
    reply = live.ask(CHAT, stream, question(CHAT) | {"n": 3, "seed": 5}).raw
    assert [(each.index, each.message.content, each.finish_reason) for each in reply.choices] == [
        (index, "ok", "stop") for index in range(3)
    ]
    assert [options["seed"] for _, options in live.asked[-3:]] == [5, 6, 7]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(live.prompt_ids()), 9)


def test_a_list_of_prompts_and_n_predict(live):
    fields = {"model": "m", "prompt": ["A", [66, 67]], "n": 2, "echo": True, "extra_body": {"n_predict": 1}}
    reply = live.openai.completions.create(**fields)
    assert [(each.index, each.text) for each in reply.choices] == list(enumerate(["Ao", "Ao", "BCo", "BCo"]))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 4)
    for more in {"n": 0}, {"n": 33}, {"prompt": ["A", "B" * 9000], "stream": True}:
        with pytest.raises(openai.BadRequestError):
            live.openai.completions.create(**fields | more)
    assert live.engine.activity.waiting == 0


async def test_infill_and_suffix_lay_the_prompt_out_as_llama_cpp_does(serve, tmp_path):
    marks = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
    model = chat_models.write(tmp_path, "plain", user_defined=marks)
    async with serve(
        Script(tokens=[*b"mid", chat_models.END]), model=model, prefill=256, conversation_cache_mib=0
    ) as server:

        def prompt():
            (segment,) = [window for window in server.workers.windows() if window.prompt][-1].segments
            return server.engine.detokenize(segment.tokens, special=True), segment.tokens

        fields = {
            "input_prefix": "a",
            "prompt": "b",
            "input_suffix": "<|fim_middle|>",
            "samplers": ["infill"],
        }
        fields["input_extra"] = [{"filename": "x.py", "text": "X"}]
        reply = (await server.http.post("/infill", json=fields)).json()
        assert (reply["content"], reply["stop_type"], reply["tokens_predicted"]) == ("mid", "eos", 4)
        text, ids = prompt()
        assert text == (
            "<|repo_name|>myproject\n<|file_sep|>x.py\nX<|file_sep|>filename\n"
            "<|fim_prefix|>ab<|fim_suffix|><|fim_middle|><|fim_middle|>"
        )
        assert ids.count(ids[-1]) == 1
        events = events_of(await server.http.post("/infill", json=fields | {"stream": True, "n_predict": 2}))
        assert [(each["content"], each["stop"]) for each in events] == [
            ("m", False),
            ("i", False),
            ("", True),
        ]
        assert (await server.openai.completions.create(model="m", prompt="p", suffix="s")).choices[
            0
        ].text == "mid"
        assert prompt()[0].endswith("<|fim_prefix|>p<|fim_suffix|>s<|fim_middle|>")


async def test_an_editors_limits_end_its_suggestion(serve, tmp_path):
    marks = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    model = chat_models.write(tmp_path, "plain", user_defined=marks)
    async with serve(Script(tokens=[*b"a\n  b\n c\n  d", chat_models.END]), model=model) as server:

        async def filled(**fields):
            wanted = ["content", "stop_type", "timings/predicted_n", "timings/none", "content/x"]
            fields |= {"input_prefix": "p", "input_suffix": "s", "response_fields": wanted}
            reply = (await server.http.post("/infill", json=fields)).json()
            assert list(reply) == wanted[:3]
            return tuple(reply.values())

        assert await filled(n_indent=1) == ("a\n  b\n c\n  d", "eos", 13)
        assert await filled(n_indent=2) == ("a\n  b\n ", "limit", 8)
        assert await filled(n_indent=2, stop=["cx"]) == ("a\n  b\n ", "limit", 9)
        assert await filled(t_max_predict_ms=1e-9) == ("a\n", "limit", 2)
        with pytest.raises(strata.RequestError, match="cut_off must be a function"):
            await server.engine.generate("p", cut_off=3)


def test_where_a_suggestion_ends_does_not_depend_on_its_pieces():
    rng = random.Random(0)
    for _ in range(500):
        text, least = "".join(rng.choices("x \t\n", [2, 6, 1, 2], k=30)), rng.randrange(4)
        outdented = re.search(rf"\n[ \t]{{0,{least - 1}}}(?=[x\n])", text) if least else None
        limits, kept = InfillLimits(least, 0), ""
        for start, end in pairwise([0, *sorted(rng.sample(range(1, 30), 8)), 30]):
            count = limits.cut(text[start:end], now=start)
            kept += text[start:end][:count]
            if count is not None:
                break
        assert kept == (text[: outdented.end()] if outdented else text)


def test_a_model_without_such_tokens_refuses_to_fill_in(live):
    response = live.http.post("/infill", json={"input_prefix": "a", "input_suffix": "b"})
    assert response.status_code == 400 and "no tokens for filling in" in response.text


def test_a_response_goes_on_from_its_id_or_from_references_to_its_items(live):
    fields = question(RESP, "first") | {"tools": [declared(RESP)]}
    live.say(markup("write", path="p"))
    first = live.openai.responses.create(**fields)
    (call,) = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "done"}
    live.say("ok")
    prompts = []
    for more in (
        {"input": [*fields["input"], call.model_dump(exclude_none=True), result]},
        {"input": [*fields["input"], {"type": "item_reference", "id": call.id}, result]},
        {"input": [result], "previous_response_id": first.id, "store": False},
    ):
        last = live.openai.responses.create(**fields | more)
        prompts.append(live.prompt())
    assert len(set(prompts)) == 1 and "first" in prompts[0] and "done" in prompts[0]
    with pytest.raises(openai.BadRequestError, match="does not keep"):
        live.openai.responses.create(**fields, previous_response_id=last.id)


def test_the_store_is_bounded_private_and_gives_no_part_of_a_conversation():
    store, previous = StoredResponses(most_bytes=4000), None
    for turn in range(3):
        store.keep("me", previous, json.dumps([{"n": turn}]).encode(), previous := f"resp_{turn}", [])
    assert store.conversation("me", previous) == [{"n": 0}, {"n": 1}, {"n": 2}]
    with pytest.raises(strata.RequestError):
        store.conversation("you", previous)
    store.keep("you", None, json.dumps([{"text": "x" * 2400}]).encode(), "resp_big", [])
    with pytest.raises(strata.RequestError):
        store.conversation("me", previous)


@pytest.mark.parametrize(
    "more",
    [
        {"messages": [{"role": "SECRET's", "content": "SECRET"}]},
        {"messages": [{"role": "user", "content": "SECRET" * 2000}]},
        {"reasoning_effort": 'SECRET"\nSECRET'},
        {"tools": [declared(CHAT)], "tool_choice": {"type": "function", "function": {"name": "SECRET"}}},
        {"response_format": {"type": "json_schema", "schema": {"type": "SECRET"}}},
        {"response_format": {"type": "json_schema", "schema": {"type": "string", "pattern": "(SECRET"}}},
        {"messages": [{"role": "user", "content": [{"type": "SECRET"}]}], "stop": ["SECRET"] * 5000},
    ],
)
def test_the_log_gives_a_refusal_s_reason_without_the_request_s_text(live, caplog, more):
    caplog.set_level(logging.INFO, "strata.server.monitoring.request_log")
    assert live.http.post(CHAT, json=question(CHAT) | more).status_code == 400
    live.http.get("/health")  # on the same connection, so that the line has been written
    (line,) = [message for message in caplog.messages if " 400 " in message]
    assert " reason=" in line and "SECRET" not in line and "\n" not in line


async def test_a_long_prompt_s_progress_is_logged(serve, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "strata")
    monkeypatch.setattr(prompt_log, "EVERY_SECONDS", 0.05)
    async with (
        serve(Script(delay=0.03), prefill=4) as server,
        alongside(lambda: prompt_log.log_long_prompts(server.engine)),
    ):
        reply = server.engine.generate([1] * 200, max_tokens=1)
        await anext(reply)
        await eventually(lambda: "of 200 prompt tokens" in caplog.text)


async def test_an_alias_and_a_template_of_one_s_own(serve, tmp_path):
    (template := tmp_path / "t.jinja").write_text(
        "\ufeff{% for m in messages %}<{{ m.content }}>{% endfor %}"
    )
    async with serve(alias="mine", chat_template_file=template) as server:
        assert (await server.openai.models.list()).data[0].id == "mine"
        assert (await server.http.post("/apply-template", json=question(CHAT))).json()["prompt"] == "<hi>"
    with pytest.raises(strata.OptionError, match="cannot read the chat template"):
        await strata.Engine.plan("m.gguf", chat_template_file=tmp_path / "none")
