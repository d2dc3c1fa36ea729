"""What has broken between clients and other servers. Comments name tests that show more of a case."""

import json
import os
import re
import signal
import socket
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import anyio
import pytest

from strata.server.http import streams
from tests.support import commands
from tests.support.engines import eventually
from tests.support.live_server import (
    CHAT,
    EVERY_WAY,
    MSG,
    RESP,
    ROUTES,
    Answer,
    declared,
    dictated_server,
    markup,
    question,
)
from tests.support.scripted_worker import Script
from tests.ze.spy import Spy

CONTEXT = 4096
KEEP_ALIVES = {CHAT: ": keep-alive", MSG: "event: ping", RESP: "event: response.in_progress"}
ENDINGS = {CHAT: "data: [DONE]", MSG: "event: message_stop", RESP: "event: response.completed"}


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    """A recurrent model that takes one request at a time."""
    folder = tmp_path_factory.mktemp("dictated")
    with dictated_server(folder, max_context=CONTEXT, state_bytes=2048, parallel=1) as server:
        yield server


def with_write(route, **options):
    return question(route, **options) | {"tools": [declared(route)]}


def until(condition):
    anyio.run(eventually, condition)


def unread(live, route, fields):
    """A connection whose answer nobody reads yet."""
    connection = HTTPConnection("127.0.0.1", live.http.base_url.port, timeout=60)
    connection.request("POST", route, json.dumps(fields), {"content-type": "application/json"})
    return closing(connection)


# Recovery, stalls and flat memory: test_device_faults.py and test_flat_memory.py in faults/.
async def test_a_lost_device_ends_each_stream_with_its_protocols_error(serve, monkeypatch):
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.02)
    async with serve(Script(fault="stall"), Script(fault="hold", at="open")) as server:
        requests = [server.http.build_request("POST", r, json=question(r) | {"stream": True}) for r in ROUTES]
        lines = [(await server.http.send(request, stream=True)).aiter_lines() for request in requests]
        await eventually(server.workers.windows)
        os.kill(server.workers.pids()[0], signal.SIGKILL)
        await eventually(lambda: len(server.workers.loads()) == 2)
        assert (await server.http.get("/health")).json()["status"] == "restarting"
        for route, stream in zip(ROUTES, lines, strict=True):
            for _ in range(3):
                while await anext(stream) != KEEP_ALIVES[route]:
                    pass

        server.workers.rewrite(Script(fault="DeviceLostError", at="open"))
        os.kill(server.workers.pids()[1], signal.SIGKILL)
        chat, message, response = [
            json.loads([line async for line in stream if line.startswith("data: {")][-1][6:])
            for stream in lines
        ]
        assert chat["error"]["type"] == "server_error"
        assert (message["type"], message["error"]["type"]) == ("error", "api_error")
        assert (response["type"], response["response"]["error"]["code"]) == (
            "response.failed",
            "server_error",
        )
        assert (await server.http.get("/health")).json()["status"] == "failed"

        server.workers.rewrite(Script(tokens=list(b"ab")))
        server.workers.allow_probe()
        await eventually(lambda: server.engine.status.state == "ready")
        reply = await server.openai.chat.completions.create(**question(CHAT, cap=2))
        assert reply.choices[0].message.content == "ab"


# Each card has a process of its own: engine/test_pipeline.py. Host memory itself can be read only on cards.
def test_a_card_has_its_own_context_and_its_memory_is_allocated_directly():
    spy, counts = Spy(), []

    def create(real, driver, desc, count, *rest):
        counts.append(count)
        return real(driver, desc, count, *rest)

    spy.instead["zeContextCreateEx"] = create
    with closing(spy.open()) as device:
        spy.calls.clear()
        device.alloc(1 << 20, "experts")
        assert [call for call in spy.calls if call.startswith("zeMemAlloc")] == ["zeMemAllocDevice"]
    assert counts == [1]


def test_a_late_system_message_reaches_the_prompt_and_keeps_its_start(live):
    fields = question(MSG, cap=16) | {"system": "A"}
    live.ask(MSG, False, fields)
    earlier = live.prompt().rpartition("assistant")[0]
    fields["messages"].append({"role": "system", "content": "B"})
    live.ask(MSG, False, fields)
    assert earlier == "system\nA\nuser\nhi\n"
    assert live.prompt().startswith(f"{earlier}user\nB\n")

    turns = [("developer", "A"), ("developer", "B"), ("user", "hi"), ("developer", "C")]
    live.ask(
        RESP, False, question(RESP) | {"input": [{"role": role, "content": text} for role, text in turns]}
    )
    assert live.prompt().startswith("system\nA\n\nB\nuser\nhi\nuser\nC\n")


# Here a token is one character. Other ways to cut the text: chat/test_output.py.
@pytest.mark.parametrize(("route", "stream"), EVERY_WAY)
def test_a_call_that_ends_the_thinking_counts_and_a_mention_does_not(live, route, stream):
    fields = with_write(route, think=True)
    live.say(f"plan\n{markup('write', path='a')}")
    assert live.ask(route, stream, fields) == Answer("", "plan", [("write", {"path": "a"})])
    live.say("no <tool_call> now</think>ok")
    assert live.ask(route, stream, fields) == Answer("ok", "no <tool_call> now")


# That the answers equal a cold run's: agents/test_conversations.py.
def test_a_recurrent_model_does_not_read_its_prompt_again(live):
    def usage(*turns):
        messages = [{"role": role, "content": text} for role, text in turns]
        return live.ask(
            CHAT, False, question(CHAT, think=True) | {"messages": messages, "temperature": 0}
        ).raw.usage

    live.say("plan</think>ok")
    opening = [("system", "6" * 3000), ("user", "One?")]
    unchanged = usage(*opening).prompt_tokens - len("\n|assistant\n<think>\n")
    assert unchanged > 3000
    for then in "Two?", "Three?":
        later = usage(*opening, ("assistant", "ok"), ("user", then))
        assert unchanged <= later.prompt_tokens_details.cached_tokens < later.prompt_tokens


def test_a_billing_line_does_not_spoil_the_cache(live):
    for value in 11111, 22222:
        line = f"x-anthropic-billing-header: cc_version=2.1.177.01c; cc_entrypoint=cli; cch={value};"
        system = [{"type": "text", "text": text} for text in (line, "seven " * 300)]
        usage = live.ask(MSG, False, question(MSG) | {"system": system}).raw.usage
    assert live.prompt().startswith("system\nseven")
    assert usage.cache_read_input_tokens > 0.97 * len(live.prompt_ids())


@pytest.mark.parametrize("stream", [False, True])
def test_custom_and_namespaced_tools_are_called_beside_a_hosted_one(live, stream):
    patch = {"type": "custom", "name": "apply_patch"}
    space = {"type": "namespace", "name": "mcp", "description": "More.", "tools": [declared(RESP, "find")]}
    fields = question(RESP) | {"input": "hi", "tools": [{"type": "web_search"}, patch, space, declared(RESP)]}
    live.say(markup("apply_patch", input="+ a\n- b") + markup("mcp.find", path="a") + markup("write"))
    custom, inner, plain = output = live.ask(RESP, stream, fields).raw.output
    assert [tool.name for tool in live.asked[-1][1]["tools"]] == ["apply_patch", "mcp.find", "write"]
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", "+ a\n- b")
    assert (inner.type, inner.namespace, inner.name) == ("function_call", "mcp", "find")
    assert (plain.type, plain.namespace, plain.name) == ("function_call", None, "write")

    parts = [{"type": "input_text", "text": "one"}, {"type": "input_text", "text": "two"}]
    results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": parts} for call in output]
    live.say("ok")
    fields["input"] = [{"role": "user", "content": "hi"}, *(call.to_dict() for call in output), *results]
    assert live.ask(RESP, stream, fields) == Answer("ok")
    calls = markup("apply_patch", input="+ a\n- b") + markup("mcp.find", path="a") + markup("write")
    assert calls + "\ntool\none\ntwo" * 3 in live.prompt()


@pytest.mark.parametrize("stage", ["prompt", "output"])
@pytest.mark.parametrize(("route", "stream"), EVERY_WAY)
def test_work_stops_when_the_client_leaves(live, route, stream, stage):
    live.say("on and ", end=False)
    (live.workers.folder / "windows").write_bytes(b"")
    with live.holding(stage) as reached:
        with unread(live, route, question(route, f"{route} {stream} {stage} " * 50) | {"stream": stream}):
            until(reached)
            with unread(live, route, question(route, "~") | {"stream": stream}):
                until(lambda: live.engine.activity.waiting)
        until(lambda: not live.service.open_requests)
        before = len(live.workers.windows())
        live.say("ok")
    assert live.ask(CHAT, False, question(CHAT, "#")) == Answer("ok")
    held, *later = [window.segments[0].tokens for window in live.workers.windows()[before:]]
    assert (len(held) > 100) == (stage == "prompt")
    assert ord("#") in later[0]
    assert not any(ord("~") in tokens for tokens in later)


# The watchdog: test_beats_keep_a_slow_window_alive in engine/test_supervisor.py.
@pytest.mark.parametrize("route", ROUTES)
def test_a_long_prompt_and_a_request_behind_it_are_not_silent(live, monkeypatch, route):
    assert streams.KEEP_ALIVE_SECONDS <= 15
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.02)
    with ExitStack() as stack:
        with live.holding("prompt") as reached:
            requests = [question(route, text) | {"stream": True} for text in ("running", "queued")]
            both = [
                stack.enter_context(live.http.stream("POST", route, json=f)).iter_lines() for f in requests
            ]
            until(reached)
            for lines in both * 4:
                assert KEEP_ALIVES[route] in lines  # which reads up to the next one
        for lines in both:
            assert ENDINGS[route] in lines


@pytest.mark.parametrize("route", ROUTES)
def test_the_sdks_take_keep_alives_at_any_point(live, monkeypatch, route):
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.0005)
    live.say(f"plan</think>ok{markup('write')}")
    assert live.ask(route, True, with_write(route, think=True)) == Answer("ok", "plan", [("write", {})])


@pytest.mark.parametrize(("route", "stream"), EVERY_WAY)
def test_overflow_is_worded_as_each_client_expects(live, route, stream):
    response = live.http.post(route, json=question(route, "x" * 5000) | {"stream": stream})
    count = len(live.prompt_ids())
    assert response.status_code == 400
    error = response.json()["error"]
    assert f"({count} tokens) exceeds the available context size ({CONTEXT} tokens)" in error["message"]
    if route == MSG:
        assert re.match(rf"prompt is too long: {count} tokens > {CONTEXT - 1} maximum", error["message"])
    else:
        assert error["code"] == "context_length_exceeded"

    live.say("ab", end=False)
    answer = live.ask(route, stream, question(route, "x" * 4040, cap=32000))
    assert (len(answer.text), answer.cut) == (CONTEXT - len(live.prompt_ids()), True)


def test_a_base_address_may_end_in_v1(live):
    reply = live.http.post("/v1/v1/messages?beta=true", json=question(MSG))
    assert reply.json()["content"] == [{"type": "text", "text": "ok"}]
    assert live.http.post("/v1/v1/messages?beta=true", json={}).json()["type"] == "error"
    assert live.http.head("/").status_code == 200


@pytest.mark.parametrize(("route", "stream"), EVERY_WAY)
def test_characters_that_span_tokens_arrive_whole(live, route, stream):
    text = "鬱🙂é"
    live.say(f"{text}</think>{text}{markup('write', text=text)}")
    assert live.ask(route, stream, with_write(route, think=True)) == Answer(
        text, text, [("write", {"text": text})]
    )
    live.say(text)
    assert live.ask(route, stream, question(route, cap=5)) == Answer("鬱\ufffd", cut=True)
    assert live.ask(route, stream, question(route, cap=5, think=True)) == Answer("", "鬱\ufffd", cut=True)


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_stays_out_of_a_json_answer(live, stream):
    live.say('plan</think>\n\n{"queries":["x"]}')
    assert live.ask(CHAT, stream, question(CHAT, think=True)) == Answer('{"queries":["x"]}', "plan")


def test_a_screenshot_in_the_history_becomes_a_note(live, caplog):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}}
    fields = question(MSG)
    fields["messages"] += [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [image]}]},
        {"role": "user", "content": "And?"},
    ]
    assert live.ask(MSG, False, fields) == Answer("ok")
    assert "tool\n[An image was left out here: this model reads only text.]\nuser\nAnd?" in live.prompt()
    assert "left out 1 image" in caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_markup_inside_an_argument_stays_in_it(live, stream):
    arguments = {"text": "</parameter> x </tool_call>", "path": "a"}
    live.say(markup("write", **arguments))
    assert live.ask(CHAT, stream, with_write(CHAT)) == Answer(calls=[("write", arguments)])


# NaN logits: test_18 in faults/test_quiet_faults.py, and damaged weights in models/test_refusals.py.
def test_a_model_that_repeats_one_token_is_stopped(live):
    live.say("\0", end=False)
    assert live.ask(CHAT, False, question(CHAT, cap=32000)) == Answer("\0" * 256, cut=True)


@pytest.mark.parametrize("stream", [False, True])
def test_the_input_counts_sum_to_the_prompt(live, stream):
    first, second = [live.ask(MSG, stream, question(MSG, f"{stream} " * 99)).raw.usage for _ in range(2)]
    for usage in first, second:
        counts = usage.input_tokens, usage.cache_creation_input_tokens, usage.cache_read_input_tokens
        assert (counts[0], min(counts) >= 0, sum(counts)) == (1, True, len(live.prompt_ids()))
    assert second.cache_read_input_tokens > first.cache_read_input_tokens


def test_layer_counts_are_refused_with_the_syntax(tiny_gguf):
    result = commands.run(commands.STRATA_SERVE, tiny_gguf, "--layer-split", "24,12,6,6", "--plan")
    assert result.returncode == 2
    assert "the first layer of each later card, in rising order" in result.stderr


def test_a_slow_reader_holds_up_nobody(live):
    """A response repeats its tools, so the first event is more than the sockets hold."""
    padding = {"type": "web_search", "description": "x" * 6_000_000}
    with unread(live, RESP, question(RESP, "slow") | {"tools": [padding], "stream": True}) as slow:
        assert slow.sock.recv(12, socket.MSG_PEEK | socket.MSG_WAITALL).endswith(b"200")
        assert live.ask(CHAT, True, question(CHAT)) == Answer("ok")
        until(lambda: live.service.open_requests == 1)
        assert b"event: response.completed" in slow.getresponse().read()
