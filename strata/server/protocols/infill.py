"""Serves llama.cpp's `POST /infill`, which writes the code between a prefix and a suffix."""

import time
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

import strata
from strata.server.http.access import OWNER
from strata.server.http.failures import Failure
from strata.server.http.streams import data_frame
from strata.server.protocols.fields import Json, read_fields
from strata.server.protocols.infill_limits import InfillLimits
from strata.server.protocols.openai_fields import HARMLESS, SharedFields
from strata.server.protocols.openai_replies import error_body, timings
from strata.server.protocols.replies import Writer, respond
from strata.server.service import Service

# Editors' plugins always send these, so they cannot be refused. docs/server.md says that they have no effect.
_OF_EDITORS = {"id_slot", "samplers", "t_max_prompt_ms"}


class _Chunk(msgspec.Struct):
    text: str
    filename: str = "tmp"


class _InfillFields(SharedFields, kw_only=True):
    harmless = HARMLESS | _OF_EDITORS

    input_prefix: str
    input_suffix: str
    input_extra: list[_Chunk] = msgspec.field(default_factory=list)
    prompt: str = ""  # the start of the line, which follows the prefix
    n_indent: int = 0
    t_max_predict_ms: float = 0
    response_fields: Annotated[list[str], msgspec.Meta(max_length=256)] = msgspec.field(default_factory=list)


async def infill(service: Service, request: Request) -> Response:
    fields, _ = await read_fields(request, _InfillFields, lambda fields: None)
    sampling = fields.sampling(fields.cap)
    if fields.n_predict == 0:
        sampling |= fields.only_filling_the_cache()
    limits = InfillLimits(fields.n_indent, fields.t_max_predict_ms / 1000)
    sampling["cut_off"] = lambda piece: limits.cut(piece, time.monotonic())
    engine = await service.take_turn(request, fields.model)
    files = [(chunk.filename, chunk.text) for chunk in fields.input_extra]
    prompt = await engine.tokenize_infill(fields.input_prefix + fields.prompt, fields.input_suffix, files)
    generation = service.generate(prompt, sampling, owner=request.scope[OWNER])
    writer = _InfillWriter(engine.info.name, fields.response_fields)
    return await respond(request, generation, writer, stream=fields.stream)


class _InfillWriter(Writer):
    """Writes a reply as llama.cpp's own completions are."""

    def __init__(self, model: str, wanted: Sequence[str]) -> None:
        self._model = model
        self._wanted = wanted

    def whole(self, events: Sequence[strata.Event], done: strata.Done) -> Json:
        reason = "limit" if done.finish_reason == "length" else "word" if done.stop_string else "eos"
        reply = {
            "content": "".join(event.text for event in events if isinstance(event, strata.Token)) + done.text,
            "model": self._model,
            "stop": True,
            "stop_type": reason,
            "stopping_word": done.stop_string or "",
            "truncated": False,
            "tokens_predicted": done.completion_tokens,
            "tokens_evaluated": done.prompt_tokens,
            "tokens_cached": done.cached_tokens,
            "timings": timings(done),
        }
        return _selected(reply, self._wanted) if self._wanted else reply

    def frames(self, event: strata.Event) -> bytes:
        if isinstance(event, strata.Done):
            return data_frame(self.whole([], event))
        has_text = isinstance(event, strata.Token) and event.text
        return data_frame({"content": has_text, "stop": False}) if has_text else b""

    def failed(self, failure: Failure) -> bytes:
        return data_frame(error_body(failure))


def _selected(reply: Json, paths: Sequence[str]) -> Json:
    """Returns the values that exist at paths such as `timings/prompt_n`, each under its whole path."""
    selected = {}
    for path in paths:
        value: Any = reply
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected
