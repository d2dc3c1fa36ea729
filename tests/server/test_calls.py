"""Slips in calls, and faults of one reply, as each protocol's client sees them."""

import pytest

from strata.chat.grammars.masker import TokenMasker
from strata.chat.parsing.reply import ReplyParser
from tests.support.live_server import (
    CHAT,
    EVERY_WAY,
    ROUTES,
    Answer,
    declared,
    dictated_server,
    question,
)
from tests.support.replies import after_text, markup

FIRST, SECOND = {"path": "a.txt", "text": "hi"}, {"path": "b.txt", "text": "yo"}


def with_write(route, text="hi", **options):
    return question(route, text, **options) | {"tools": [declared(route)]}


@pytest.mark.parametrize(("route", "stream"), EVERY_WAY)
def test_a_dropped_tag_does_not_merge_two_calls(live, route, stream):
    live.say(markup(**FIRST).replace("hi\n</parameter>", "hi") + "\n" + markup(**SECOND))
    assert live.ask(route, stream, with_write(route)) == Answer(calls=[("write", FIRST), ("write", SECOND)])


@pytest.mark.parametrize(("route", "stream"), EVERY_WAY)
def test_a_call_without_its_opening_tag_follows_a_sentence(live, route, stream):
    live.say("I will write it.\n" + markup(**FIRST).removeprefix("<tool_call>\n"))
    assert live.ask(route, stream, with_write(route)) == Answer("I will write it.", calls=[("write", FIRST)])


@pytest.mark.parametrize("route", ROUTES)
def test_an_argument_nested_969_deep_comes_back_as_text_and_the_server_lives(live, route):
    live.say(text := markup(path="a", deep="[ " * 969 + "] " * 968 + "]"))
    assert live.ask(route, False, with_write(route, cap=5000)) == Answer(text, cut=True)
    assert live.http.get("/health").status_code == 200


def test_a_call_that_the_model_wrote_compactly_is_shown_so_in_the_next_prompt(live):
    live.say(markup(path="a", lines='{"from":[1,2],"to":[3,4]}', text="long " * 100))
    fields = with_write(CHAT, "compact")
    reply = live.ask(CHAT, False, fields).raw
    message = reply.choices[0].message
    fields["messages"] += [message.to_dict(), {"role": "tool", "tool_call_id": message.tool_calls[0].id}]
    live.ask(CHAT, False, fields)
    assert '{"from":[1,2],"to":[3,4]}' in live.prompt()


@pytest.mark.parametrize(
    ("kind", "method"), [(ReplyParser, "push"), (TokenMasker, "masks"), (TokenMasker, "advance")]
)
def test_a_fault_in_a_parser_or_a_grammar_fails_that_request_alone(live, monkeypatch, kind, method):
    def fail(*arguments, **options):
        raise RecursionError("a bug")

    live.say("{}")
    fields = question(CHAT) | {"response_format": {"type": "json_object"}}
    with monkeypatch.context() as patch:
        patch.setattr(kind, method, fail)
        response = live.http.post(CHAT, json=fields)
    assert (response.status_code, response.json()["error"]["code"]) == (500, "internal_error")
    assert live.ask(CHAT, False, fields) == Answer("{}")
    assert (live.engine.status.state, live.engine.status.restarts) == ("ready", 0)


THOUGHTS = {  # as each model writes them once the prompt has opened its thinking
    "harmony": "Plan.<|end|><|start|>assistant",
    "gemma": "Plan.<channel|>",
    "glm": "Plan.</think>",
    "minimax": "Plan.\n</think>\n\n",
}


@pytest.mark.parametrize("dialect", THOUGHTS)
def test_each_family_thinks_speaks_and_calls_in_every_protocol(tmp_path, dialect):
    with dictated_server(tmp_path, dialect) as server:
        for route, stream in EVERY_WAY:
            server.say(THOUGHTS[dialect] + after_text(dialect, "On it.", [("write", FIRST)]))
            answer = server.ask(route, stream, with_write(route, think=True))
            assert answer == Answer("On it.", "Plan.", [("write", FIRST)]), (route, stream)
