"""Thinking, tools and formats in the three chat protocols, judged by the official SDKs' types."""

import json

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent, response_create_params

from strata.server.protocols.parts import LEFT_OUT, NOT_INLINE
from tests.support.live_server import (
    CHAT,
    EVERY_WAY,
    MSG,
    RESP,
    ROUTES,
    Answer,
    declared,
    events_of,
    markup,
    question,
)

A, B = {"path": "a", "text": 'say "{x}"\n}'}, {"path": "b"}
BUSY_REPLY = f"plan</think>\n\nOn it.\n\n{markup('write', **A)}\n{markup('write', **B)}"
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def with_tools(route, **options):
    return question(route, **options) | {"tools": [declared(route), declared(route, "read")]}


def given(live, route, fields):
    """The options that reach the engine for a request with these fields."""
    base = {"input": "hi"} if route == RESP else {"messages": [{"role": "user", "content": "hi"}]}
    response = live.http.post(route, json=base | fields)
    assert response.status_code == 200, response.text
    return live.asked[-1][1]


@pytest.mark.parametrize(("route", "stream"), EVERY_WAY)
def test_thinking_text_and_calls_arrive_apart(live, route, stream):
    live.say(BUSY_REPLY)
    answer = live.ask(route, stream, with_tools(route, think=True))
    assert answer == Answer("On it.", "plan", [("write", A), ("write", B)])
    reply, thought = answer.raw, len("plan</think>")
    if route == CHAT:
        assert reply.choices[0].finish_reason == "tool_calls"
        assert reply.usage.completion_tokens_details.reasoning_tokens == thought
    elif route == MSG:
        assert (reply.stop_reason, reply.content[0].signature) == ("tool_use", "")
        assert reply.usage.output_tokens == len(BUSY_REPLY) + 1
    else:
        assert (reply.status, reply.usage.output_tokens_details.reasoning_tokens) == ("completed", thought)


@pytest.mark.parametrize(
    ("route", "whole", "event"),
    [
        (CHAT, ChatCompletion, ChatCompletionChunk),
        (MSG, anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
        (RESP, Response, ResponseStreamEvent),
    ],
)
@pytest.mark.parametrize("cap", [1000, 16, 70])
def test_every_reply_and_event_fits_the_sdk_types(live, route, whole, event, cap):
    live.say(BUSY_REPLY)
    fields = with_tools(route, think=True, cap=cap)
    whole.model_validate(live.http.post(route, json=fields).json())
    response = live.http.post(route, json=fields | {"stream": True})
    events = pydantic.TypeAdapter(list[event]).validate_python(events_of(response))
    if route != CHAT:
        names = [line[7:] for line in response.text.split("\n") if line.startswith("event: ")]
        assert names == [each.type for each in events]
    if route == RESP:
        assert [each.sequence_number for each in events] == list(range(len(events)))


def test_anthropics_events_come_in_order(live):
    live.say(BUSY_REPLY)
    events = events_of(live.http.post(MSG, json=with_tools(MSG, think=True) | {"stream": True}))
    steps = list(dict.fromkeys((event["type"], event.get("index")) for event in events))
    blocks = [(f"content_block_{step}", i) for i in range(4) for step in ("start", "delta", "stop")]
    assert steps == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "unfinished",
    [markup("write", **A)[:-38], '<tool_call>\n{"name": "write", "arguments": {"path": "a"}'],
    ids=["markup", "whole arguments"],
)
def test_an_unfinished_call_is_never_reported_as_finished(live, route, unfinished):
    live.say(f"{markup('write', **B)}\n{unfinished}")
    assert live.ask(route, False, with_tools(route)) == Answer(unfinished, calls=[("write", B)], cut=True)
    events = events_of(live.http.post(route, json=with_tools(route) | {"stream": True}))
    kinds = [event.get("type") for event in events]
    if route == CHAT:
        calls = [call for event in events for call in event["choices"][0]["delta"].get("tool_calls", ())]
        pieces = [call["function"]["arguments"] for call in calls if call["index"] == 1]
        assert events[-1]["choices"][0]["finish_reason"] == "length"
    elif route == MSG:
        pieces = [e["delta"]["partial_json"] for e in events if e.get("index") == 1 and "delta" in e]
        assert [event["index"] for event in events if event["type"] == "content_block_stop"] == [0, 2]
        assert events[-2]["delta"]["stop_reason"] == "max_tokens"
    else:
        pieces = [event["delta"] for event in events if event.get("output_index") == 1 and "delta" in event]
        assert [e["output_index"] for e in events if e["type"] == "response.output_item.done"] == [0, 2]
        assert kinds[-1] == "response.incomplete"
    assert "".join(pieces).startswith('{"path": "a"')
    with pytest.raises(json.JSONDecodeError):
        json.loads("".join(pieces))


def test_a_reply_sent_back_makes_the_same_prompt_in_every_protocol(live):
    prompts = set()
    for route in ROUTES:
        live.say(BUSY_REPLY)
        fields = with_tools(route, think=True)
        if route == RESP:
            fields["include"] = ["reasoning.encrypted_content"]
        elif route == MSG:
            fields["output_config"] = {"effort": "high"}
        reply = live.ask(route, False, fields).raw.to_dict()
        if route == CHAT:
            message = reply["choices"][0]["message"]
            results = [{"role": "tool", "tool_call_id": call["id"]} for call in message["tool_calls"]]
            fields["messages"] += [message, results[1] | {"content": "2"}, results[0] | {"content": "1"}]
        elif route == MSG:
            results = [{"type": "tool_result", "tool_use_id": block["id"]} for block in reply["content"][2:]]
            content = [
                results[1] | {"content": "2"},
                results[0] | {"content": [{"type": "text", "text": "1"}]},
            ]
            blocks = [{"type": "redacted_thinking", "data": "x"}, *reply["content"]]
            fields["messages"] += [
                {"role": "assistant", "content": blocks},
                {"role": "user", "content": content},
            ]
        else:
            del reply["output"][0]["content"]  # so that only the sealed copy is left
            results = [{"type": "function_call_output", "call_id": i["call_id"]} for i in reply["output"][2:]]
            fields["input"] += [*reply["output"], results[1] | {"output": "2"}, results[0] | {"output": "1"}]
        live.ask(route, False, fields)
        prompts.add(live.prompt())
    (prompt,) = prompts
    calls = markup("write", **A) + markup("write", **B)
    assert prompt.endswith(f"assistant\n[plan]On it.{calls}\ntool\n1\ntool\n2\nassistant\n<think>\n")


READ = {"type": "function", "function": {"name": "read"}}
FLAT_READ = {"type": "function", "name": "read"}


@pytest.mark.parametrize(
    ("route", "choice", "mode", "names"),
    [
        (CHAT, "none", "none", None),
        (CHAT, "required", "required", None),
        (CHAT, READ, "required", ["read"]),
        (
            CHAT,
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [READ]}},
            "auto",
            ["read"],
        ),
        (MSG, {"type": "none"}, "none", None),
        (MSG, {"type": "any"}, "required", None),
        (MSG, {"type": "tool", "name": "read"}, "required", ["read"]),
        (RESP, "none", "none", None),
        (RESP, "required", "required", None),
        (RESP, FLAT_READ, "required", ["read"]),
        (RESP, {"type": "allowed_tools", "mode": "auto", "tools": [FLAT_READ]}, "auto", ["read"]),
    ],
)
def test_tool_choice(live, route, choice, mode, names):
    live.say(markup("read", path="b"))
    answer = live.ask(route, False, with_tools(route) | {"tool_choice": choice})
    options = live.asked[-1][1]
    assert (options["tool_choice"], options.get("tool_names")) == (mode, names)
    assert answer.calls == [("read", B)] * (mode != "none")


def test_tools_declared_in_the_input_and_chosen_by_namespace(live):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "regex", "definition": "a+"},
    }
    space = {"type": "namespace", "name": "files"}
    fields = with_tools(RESP) | {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [space]}}
    fields["input"].insert(0, {"type": "additional_tools", "tools": [space | {"tools": [patch]}]})
    options = given(live, RESP, fields)
    assert options["tool_names"] == ["files.patch"]
    assert options["tools"][-1].description.endswith("regex grammar:\na+")


@pytest.mark.parametrize("route", ROUTES)
def test_one_call_at_a_time_and_strict(live, route):
    live.say(f"{markup('write', **B)}\n{markup('write', **A)}")
    one = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
    fields = with_tools(route) | (one if route == MSG else {"parallel_tool_calls": False})
    assert live.ask(route, False, fields) == Answer(calls=[("write", B)])
    live.say("ok")
    fields["tools"][0].get("function", fields["tools"][0])["strict"] = True
    live.ask(route, False, fields)
    assert [tool.strict for tool in live.asked[-1][1]["tools"]] == [True, False]


@pytest.mark.parametrize(
    ("route", "fields", "schema"),
    [
        (CHAT, {"response_format": {"type": "text"}}, None),
        (CHAT, {"response_format": {"type": "json_object"}}, {"type": "object"}),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, SCHEMA),
        (MSG, {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}, SCHEMA),
        (MSG, {"output_format": {"type": "json_schema", "schema": SCHEMA}}, SCHEMA),
        (RESP, {"text": {"format": {"type": "json_object"}}}, {"type": "object"}),
        (RESP, {"text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}}}, SCHEMA),
    ],
)
def test_formats(live, route, fields, schema):
    live.say('{"n": 1}')
    assert given(live, route, question(route) | fields).get("json_schema") == schema


@pytest.mark.parametrize(
    ("route", "fields", "thinks", "effort", "budget"),
    [
        (CHAT, {}, True, None, None),
        (CHAT, {"reasoning_effort": "minimal"}, False, None, None),
        (CHAT, {"reasoning_effort": "low", "reasoning_budget": 90}, True, "low", 90),
        (CHAT, {"reasoning": {"effort": "medium", "max_tokens": 90}}, True, "medium", 90),
        (CHAT, {"reasoning": {"enabled": False}}, False, None, None),
        (CHAT, {"thinking": {"type": "disabled"}}, False, None, None),
        (CHAT, {"thinking": {"type": "enabled", "budget_tokens": 90}}, True, None, 90),
        (CHAT, {"enable_thinking": False}, False, None, None),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}, False, None, None),
        (CHAT, {"think": "high", "thinking_budget": -1}, True, "xhigh", None),
        (CHAT, {"thinking_budget_tokens": 0}, False, None, 0),
        (CHAT, {"thinking_token_budget": 90}, True, None, 90),
        (MSG, {}, False, None, None),
        (MSG, {"output_config": {"effort": "high"}}, False, None, None),
        (MSG, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, True, None, 1024),
        (MSG, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, True, "low", None),
        (RESP, {"reasoning": {"effort": "low", "summary": "auto"}}, True, "low", None),
        (RESP, {"reasoning": {"effort": "none"}}, False, None, None),
    ],
)
def test_ways_to_ask_for_thinking(live, route, fields, thinks, effort, budget):
    assert given(live, route, fields).get("reasoning_budget") == budget
    assert live.prompt().endswith("<think>\n") == thinks
    assert live.prompt().startswith(f"effort {effort}\n" if effort else "user\n")


def test_the_servers_default_effort_yields_to_a_request(live):
    live.service.defaults = {"reasoning_effort": "none"}
    asks = [(CHAT, {}), (CHAT, {"enable_thinking": True}), (MSG, {"thinking": {"type": "adaptive"}})]
    for (route, fields), thinks in zip(asks, [False, True, True], strict=True):
        given(live, route, fields)
        assert live.prompt().endswith("<think>\n") == thinks


def test_timings_are_in_a_whole_reply_and_the_last_chunk(live):
    live.say("four")
    whole = live.http.post(CHAT, json=question(CHAT, "timed")).json()
    *earlier, last = events_of(live.http.post(CHAT, json=question(CHAT, "timed") | {"stream": True}))
    assert not any("timings" in chunk for chunk in earlier)
    for timings in whole["timings"], last["timings"]:
        assert timings["cache_n"] + timings["prompt_n"] == whole["usage"]["prompt_tokens"]
        assert timings["predicted_n"] == 5
        assert timings["predicted_per_second"] == pytest.approx(4000 / timings["predicted_ms"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_final_assistant_message_is_continued_up_to_a_stop_sequence(live, stream):
    live.say(" blue. Or")
    fields = question(MSG, think=True) | {"stop_sequences": ["."]}
    fields["messages"].append({"role": "assistant", "content": "It is"})
    answer = live.ask(MSG, stream, fields)
    assert (answer, answer.raw.stop_reason, answer.raw.stop_sequence) == (
        Answer(" blue"),
        "stop_sequence",
        ".",
    )
    assert live.prompt().endswith("hi\nassistant\n<think>\n\n</think>\n\nIt is")


def test_counting_gives_the_length_of_the_prompt(live):
    fields = with_tools(MSG, think=True) | {"system": [{"type": "text", "text": "Be brief."}]}
    live.ask(MSG, False, fields)
    del fields["max_tokens"]
    assert live.anthropic.messages.count_tokens(**fields).input_tokens == len(live.prompt_ids())


def test_anthropics_deferred_and_hosted_tools(live):
    found = {"type": "tool_result", "tool_use_id": "1", "is_error": True}
    found["content"] = [{"type": "tool_reference", "tool_name": "write"}]
    tools = [declared(MSG) | {"defer_loading": True}, {"type": "web_search_20250305", "name": "web_search"}]
    options = given(live, MSG, question(MSG, [found]) | {"tools": tools})
    assert [tool.name for tool in options["tools"]] == ["write"]
    assert "tool\nError: The tool write can be called.\n" in live.prompt()


@pytest.mark.parametrize(
    ("route", "part"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": "picture.png"}}),
        (CHAT, {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}),
        (MSG, {"type": "document", "source": {"type": "url", "url": "notes.pdf"}}),
        (RESP, {"type": "input_file", "file_url": "notes.pdf"}),
    ],
)
def test_other_parts_become_a_note(live, caplog, route, part):
    live.ask(route, False, question(route, [part, {"type": "text", "text": "What?"}]))
    note = NOT_INLINE if "image_url" in part else LEFT_OUT
    assert live.prompt().startswith(f"user\n{note}\nWhat?\nassistant")
    assert "left out 1 image, audio or document" in caplog.text


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        (CHAT, {"reasoning_effort": "frantic"}, "reasoning_effort"),
        (CHAT, {"tool_choice": READ}, "declared names"),
        (CHAT, {"tools": [{"type": "custom", "function": {"name": "x"}}]}, "tools[0]"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs a `schema`"),
        (MSG, {"messages": []}, "messages"),
        (MSG, {"tool_choice": {"type": "any"}}, "no tool to call"),
        (MSG, {"mcp_servers": [{"name": "x"}]}, "mcp_servers"),
        (MSG, {"messages": [{"role": "assistant", "content": [{"type": "tool_use"}]}]}, "content[0].name"),
        (RESP, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESP, {"conversation": "conv_1"}, "conversation"),
        (RESP, {"background": True}, "background"),
        (RESP, {"input": [{"type": "item_reference", "id": "1"}]}, "does not keep"),
        (RESP, {"input": [{"role": "user", "content": 7}]}, "input[0].content"),
        (RESP, {"input": None}, "`input`"),
        (RESP, {"input": [{"type": "compaction_trigger"}]}, "compaction"),
        (RESP, {"tools": [declared(RESP), declared(RESP, description="Other.")]}, "two different tools"),
        (RESP, {"guided_regex": "a+"}, "guided_regex"),
        (MSG, {"grammar": 'root ::= "a"'}, "grammar"),
        (MSG, {"thread": {"type": "continue", "previous_message_id": "1"}}, "thread"),
        (MSG, {"max_tokens": 0, "cache_prompt": False}, "cache_prompt"),
        (CHAT, {"verbosity": "endless"}, "verbosity"),
    ],
)
def test_refusals_have_each_protocols_shape(live, route, fields, words):
    response = live.http.post(route, json=question(route) | fields | {"stream": True})
    assert response.status_code == 400
    if route == MSG:
        error = anthropic.types.ErrorResponse.model_validate(response.json()).error
    else:
        error = openai.types.ErrorObject.model_validate(response.json()["error"])
    assert error.type == "invalid_request_error"
    assert words in error.message


@pytest.mark.parametrize(
    ("route", "sdk"),
    [
        (MSG, message_create_params.MessageCreateParamsStreaming),
        (f"{MSG}/count_tokens", message_count_tokens_params.MessageCountTokensParams),
        (RESP, response_create_params.ResponseCreateParamsStreaming),
    ],
)
def test_every_field_of_the_sdk_is_known(live, caplog, route, sdk):
    sound = question(route.removesuffix("/count_tokens"), cap=1)
    for name in sdk.__annotations__:
        for value in 1, {}:
            assert live.http.post(route, json=sound | {name: value}).status_code in (200, 400)
    assert "ignoring" not in caplog.text
