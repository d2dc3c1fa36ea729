"""Awaited replies, tools as dicts, and types as schemas."""

from dataclasses import dataclass
from typing import Literal

import msgspec
import pydantic

from strata import Engine, Tool
from tests.support import chat_models, scripted_worker
from tests.support.live_server import CHAT, declared, markup
from tests.support.scripted_worker import Script

HI = [{"role": "user", "content": "hi"}]


@dataclass
class Plain:
    size: Literal["big", "small"]


class Struct(msgspec.Struct):
    size: Literal["big", "small"]


class Model(pydantic.BaseModel):
    size: Literal["big", "small"]


async def test_a_type_gives_its_schema_and_the_answer_has_that_type(tiny_gguf):
    async with Engine.open(tiny_gguf, device="cpu") as engine:
        for kind in Plain, Struct, Model:
            assert list(Tool(name="t", parameters=kind).parameters["properties"]) == ["size"]
            more_keys = dict.fromkeys(b",", 100)
            reply = await engine.chat(HI, json_schema=kind, seed=1, max_tokens=60, logit_bias=more_keys)
            assert isinstance(reply.parsed, kind), reply.text
        assert (await engine.chat(HI, json_schema=Plain, max_tokens=2)).parsed is None


def test_a_nested_type_takes_no_other_keys_unless_it_keeps_them():
    class Open(pydantic.BaseModel, extra="allow"):
        inner: Model

    schema = Tool(name="t", parameters=Open).parameters
    assert (schema["additionalProperties"], schema["$defs"]["Model"]["additionalProperties"]) == (True, False)


async def test_a_reply_s_message_goes_back_into_the_history(tmp_path, monkeypatch):
    said = f"plan</think>\n\n{markup('write', path='p')}"
    scripted_worker.install(monkeypatch, tmp_path, Script(tokens=[*said.encode(), chat_models.END]))
    tools = [declared(CHAT)]
    async with Engine.open(chat_models.write(tmp_path), max_context=4096, prefill=512) as engine:
        reply = await engine.chat(HI, tools=tools)
        (call,) = reply.tool_calls
        history = [*HI, reply.message, {"role": "tool", "tool_call_id": call.id, "content": "done"}]
        prompt = engine.detokenize(await engine.tokenize_chat(history, tools=tools))
        own = [Tool(**tools[0]["function"])]
        assert await engine.tokenize_chat(history, tools=own) == await engine.tokenize_chat(
            history, tools=tools
        )
    assert (reply.reasoning, call.name, reply.done.finish_reason) == ("plan", "write", "tool_calls")
    assert markup("write", path="p") in prompt and "plan" in prompt
