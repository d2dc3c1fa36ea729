"""A server on a thread of its own, with the official SDKs, and one way to ask it in all three protocols."""

import json
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial

import anthropic
import httpx
import openai
import pytest
from anyio.from_thread import start_blocking_portal
from openai.lib.streaming.chat import ChatCompletionStreamState

import strata
from strata.server.http.access import Access
from strata.server.http.listen import listening
from strata.server.service import Service
from tests.support import chat_models, dictated_worker
from tests.support.scripted_worker import Script, Workers
from tests.support.stand_ins import use_program

CHAT, MSG, RESP = ROUTES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
EVERY_WAY = [(route, stream) for route in ROUTES for stream in (False, True)]

WRITE = {"type": "object", "properties": {"path": {"type": "string"}, "text": {"type": "string"}}}


def markup(name, **arguments):
    """A call as Flash-Next writes it."""
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def declared(route, name="write", schema=WRITE, description="Writes a file."):
    named = {"name": name, "description": description}
    return {
        CHAT: {"type": "function", "function": named | {"parameters": schema}},
        MSG: named | {"input_schema": schema},
        RESP: named | {"type": "function", "parameters": schema, "strict": False},
    }[route]


def question(route, text="hi", *, cap=1000, think=False):
    """A request's fields."""
    messages, effort = [{"role": "user", "content": text}], "high" if think else "none"
    return {"model": "any"} | {
        CHAT: {"messages": messages, "max_tokens": cap, "reasoning_effort": effort},
        MSG: {"messages": messages, "max_tokens": cap}
        | ({"thinking": {"type": "adaptive"}} if think else {}),
        RESP: {"input": messages, "max_output_tokens": cap, "reasoning": {"effort": effort}},
    }[route]


def events_of(response):
    lines = response.text.split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: ") and line != "data: [DONE]"]


@dataclass
class Answer:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # (name, arguments)
    cut: bool = False
    raw: object = field(default=None, compare=False, repr=False)  # the SDK's own


class LiveServer:
    def __init__(self, stack, service, url):
        self.service, self.engine, self.url = service, service.engine, url
        self.http = stack.enter_context(httpx.Client(base_url=url, timeout=600, trust_env=False))
        settings = {"api_key": "unused", "max_retries": 0, "timeout": 600}
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.openai = stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", http_client=direct, **settings))
        direct = anthropic.DefaultHttpxClient(trust_env=False)
        self.anthropic = stack.enter_context(
            anthropic.Anthropic(base_url=url, http_client=direct, **settings)
        )

    def ask(self, route, stream, fields):
        """Through the SDK, and its accumulator if streamed."""
        return {CHAT: self._chat, MSG: self._message, RESP: self._response}[route](stream, fields)

    def _chat(self, stream, fields):
        if stream:
            state = ChatCompletionStreamState()
            usage = {"include_usage": True}
            for chunk in self.openai.chat.completions.create(**fields, stream=True, stream_options=usage):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = self.openai.chat.completions.create(**fields)
        message = reply.choices[0].message
        calls = [
            (call.function.name, json.loads(call.function.arguments))
            for call in message.tool_calls or ()
            if call.type == "function"
        ]
        reasoning = getattr(message, "reasoning_content", "")
        return Answer(
            message.content or "", reasoning, calls, reply.choices[0].finish_reason == "length", reply
        )

    def _message(self, stream, fields):
        if stream:
            with self.anthropic.messages.stream(**fields) as events:
                reply = events.get_final_message()
        else:
            reply = self.anthropic.messages.create(**fields)
        return Answer(
            "".join(block.text for block in reply.content if block.type == "text"),
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            [(block.name, block.input) for block in reply.content if block.type == "tool_use"],
            reply.stop_reason in ("max_tokens", "model_context_window_exceeded"),
            reply,
        )

    def _response(self, stream, fields):
        if stream:
            with self.openai.responses.stream(**fields) as opened:
                events = list(opened)
            reply = events[-1].response
            deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
            assert "".join(deltas) == reply.output_text
        else:
            reply = self.openai.responses.create(**fields)
        return Answer(
            reply.output_text,
            "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            [
                (item.name, json.loads(item.arguments))
                for item in reply.output
                if item.type == "function_call"
            ],
            reply.status == "incomplete",
            reply,
        )


@contextmanager
def live_server(model, keys=(), **options):
    @asynccontextmanager
    async def serving():
        service = Service()
        async with (
            listening(service, "127.0.0.1", 0, Access(keys=keys)) as url,
            strata.Engine.open(model, **options) as service.engine,
        ):
            yield service, url

    with ExitStack() as stack:
        portal = stack.enter_context(start_blocking_portal())
        yield LiveServer(stack, *stack.enter_context(portal.wrap_async_context_manager(serving())))


@contextmanager
def dictated_server(folder, dialect="markup", max_context=8192, state_bytes=0, **options):
    """`say(text)` sets the model's next replies. `asked` has what the engine was given, and `prompt()` is the
    text of the last of those. `before_chat` may be set to a function of the messages.
    """
    workers = Workers(folder, Script(state_bytes=state_bytes, prefill=512))
    model = chat_models.write(folder, dialect)
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            use_program(patch, (dictated_worker.__file__, str(folder)))
            server = stack.enter_context(live_server(model, max_context=max_context, **options))
        chat, engine = server.engine.chat, server.engine

        def noting_chat(messages, **options):
            server.asked.append((messages, options))
            server.before_chat(messages)
            return chat(messages, **options)

        def say(text, end=True):
            dictated_worker.dictate(folder, [*text.encode(), *[chat_models.END] * end])

        engine.chat, server.asked, server.before_chat = noting_chat, [], lambda messages: None
        server.workers, server.say = workers, say
        server.holding = partial(dictated_worker.holding, folder)
        server.prompt_ids = lambda: engine._text.encode_chat(*server.asked[-1], engine.info.max_context)
        server.prompt = lambda: engine.detokenize(server.prompt_ids())
        say("ok")
        yield server
