"""Requests that are judged before the engine sees them. With no model loaded, a sound one gets 503."""

import json
import random

import anyio
import pytest
from openai.types import ErrorObject, completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from strata.server.http import body

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
SOUND = {CHAT: {"messages": [{"role": "user", "content": "hi"}]}, TEXT: {"prompt": "hi"}}


def refusal(response, status):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json")
    return ErrorObject.model_validate(response.json()["error"]).message


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


async def test_unsupported_or_ill_typed_fields_are_named(serve_nothing):
    cases = [
        (CHAT, {"tools": [{"type": "function", "function": {}}]}, "tools"),
        (CHAT, {"tool_choice": "sometimes"}, "tool_choice"),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format"),
        (CHAT, {"n": 65}, "`n`"),
        (CHAT, {"reasoning_effort": 3}, "reasoning_effort"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"grammar": 'root ::= "a"'}, "grammar"),
        (CHAT, {"echo": True}, "echo"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, user([{"type": "text"}]), "messages[0].content[0].text"),
        (CHAT, user(7), "messages[0].content"),
        (CHAT, {"messages": [{"role": "robot", "content": "4"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]}, "tool_calls"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"max_tokens": -2}, "max_tokens"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"logit_bias": {"word": 1}}, "logit_bias"),
        (TEXT, {"suffix": "the end", "echo": True}, "suffix"),
        (TEXT, {"best_of": 3}, "best_of"),
        (TEXT, {"prompt": ["one", 2]}, "prompt"),
        (TEXT, {"prompt": [1, "two"]}, "prompt"),
        (TEXT, {"prompt": [True]}, "prompt"),
        (TEXT, {"prompt": [1.5]}, "prompt"),
    ]
    async with serve_nothing() as server:
        for route, fields, name in cases:
            response = await server.http.post(route, json=SOUND[route] | fields | {"stream": True})
            assert name in refusal(response, 400)


async def test_harmless_empty_and_null_fields_pass(serve_nothing, caplog):
    fields = {"user": "u", "metadata": {"a": "b"}, "store": True, "tools": [], "tool_choice": "auto", "n": 1}
    fields |= {"response_format": {"type": "text"}, "suffix": "", "stream": None, "stream_options": None}
    async with serve_nothing() as server:
        for route, sound in SOUND.items():
            assert "loading" in refusal(await server.http.post(route, json=sound | fields), 503)
    assert caplog.messages == []


@pytest.mark.parametrize(("route", "sdk"), [(CHAT, chat_create_params), (TEXT, completion_create_params)])
async def test_every_field_of_the_sdk_is_known(serve_nothing, caplog, route, sdk):
    async with serve_nothing() as server:
        for name in sdk.CompletionCreateParamsStreaming.__annotations__:
            for value in 1, "", {}:
                response = await server.http.post(route, json=SOUND[route] | {name: value})
                assert response.status_code in (400, 503)
    assert caplog.messages == []


async def test_an_unknown_field_is_logged_escaped_and_cut_short(serve_nothing, caplog):
    async with serve_nothing() as server:
        response = await server.http.post(TEXT, json=SOUND[TEXT] | {"odd\n\x1b[2J" + "x" * 5000: 1})
    assert response.status_code == 503
    (message,) = caplog.messages
    assert r"odd\n\x1b[2J" in message
    assert len(message) < 300


async def test_malformed_bodies_are_400s(serve_nothing):
    bodies = [b"", b"{", b"[]", b"null", b"prompt=hi", b'{"prompt": "\xff"}', b'{"\xff": 1}', b"]" * 99]
    bodies += [b'{"prompt": "\\ud83d"}', b'{"prompt": "a", "top_p": NaN}', b'{"prompt": "a", "top_p": 1e999}']
    async with serve_nothing() as server:
        for content in bodies:
            assert "JSON object" in refusal(await server.http.post(TEXT, content=content), 400)


async def test_a_body_saved_on_windows_and_sent_in_chunks_passes(serve_nothing):
    async def chunks():
        yield b'\xef\xbb\xbf{\r\n"prompt":'
        yield b'"hi"}\r\n'

    async with serve_nothing() as server:
        assert "loading" in refusal(await server.http.post(TEXT, content=chunks()), 503)


async def test_nesting_and_the_number_of_values_are_limited(serve_nothing):
    def nested(depth):
        return b'{"prompt": "a", "metadata": %b%b}' % (b"[" * (depth - 1), b"]" * (depth - 1))

    async with serve_nothing() as server:
        assert "loading" in refusal(await server.http.post(TEXT, content=nested(64)), 503)
        for depth in 65, 100_000:
            assert "64 levels" in refusal(await server.http.post(TEXT, content=nested(depth)), 400)
        many = b'{"prompt": [' + b"1," * 2_000_000 + b"1]}"
        assert "2,000,000 values" in refusal(await server.http.post(TEXT, content=many), 413)


async def test_a_client_that_sends_too_much_still_gets_its_answer(serve_nothing):
    async def chunks():
        for _ in range(34):
            yield b" " * 2**20

    async with serve_nothing() as server:
        assert "32 MiB" in refusal(await server.http.post(TEXT, content=chunks()), 413)
        assert "32 MiB" in refusal(await server.http.post(TEXT, content=b" " * (33 << 20)), 413)
        assert "no such route" in refusal(await server.http.post("/elsewhere", content=chunks()), 404)


@pytest.mark.parametrize(("length", "status"), [(10**12, b"413"), (100, b"408")])
async def test_a_body_that_never_comes_is_not_waited_for(serve_nothing, monkeypatch, length, status):
    monkeypatch.setattr(body, "READ_SECONDS", 0.1)
    async with serve_nothing() as server, await anyio.connect_tcp("127.0.0.1", server.port) as connection:
        await connection.send(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % length
        )
        assert (await connection.receive()).split()[1] == status


async def test_unknown_routes_and_methods_have_the_same_shape(serve_nothing):
    async with serve_nothing() as server:
        assert CHAT in refusal(await server.http.post("/api/chat", json={}), 404)
        assert CHAT in refusal(await server.http.get("/v1/embeddings"), 404)
        response = await server.http.get(CHAT)
    assert refusal(response, 405) == "Method Not Allowed"
    assert response.headers["allow"] == "POST"


@pytest.mark.parametrize("block", [13, 2**20])
def test_json_is_measured_whatever_its_strings_hold(block):
    rng = random.Random(1)

    def text():
        return "".join(rng.choices('[]{},:"\\ é', k=rng.randrange(6)))

    def build(room):
        """A value, its depth, and its numbers of values and of structures."""
        if room == 0 or rng.random() < 0.3:
            return rng.choice([text(), 1, None]), 0, 1, 0
        members = [build(room - 1) for _ in range(rng.randint(1, 3))]
        items, depths, counts, structures = zip(*members, strict=True)
        value = rng.choice([items, {f"{i}{text()}": item for i, item in enumerate(items)}])
        keys = len(items) if isinstance(value, dict) else 0
        return value, 1 + max(depths), 1 + sum(counts), 1 + keys + sum(structures)

    for _ in range(500):
        value, *measures = build(6)
        content = json.dumps(value, ensure_ascii=rng.random() < 0.5).encode()
        assert list(body.measure_json(content, block)) == measures
