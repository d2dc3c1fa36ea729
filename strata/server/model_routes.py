"""Serves the routes that list, load and unload models. The last two have the shapes of llama.cpp's router."""

from datetime import UTC, datetime
from functools import partial
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from strata.server.http.body import read_object
from strata.server.http.streams import json_response, while_connected
from strata.server.protocols.fields import converted
from strata.server.service import Service
from strata.server.turns import Special


class _Named(msgspec.Struct):
    model: str


def routes(service: Service) -> list[Route]:
    return [
        Route("/v1/models", partial(_models, service)),
        Route("/v1/models/{name:path}", partial(_model, service)),
        Route("/models", partial(_models, service)),
        Route("/models/load", partial(_load, service), methods=["POST"]),
        Route("/models/unload", partial(_unload, service), methods=["POST"]),
    ]


async def _models(service: Service, request: Request) -> Response:
    models = [_description(service, name) for name in service.model_names()]
    page = {"has_more": False, "first_id": models[0]["id"], "last_id": models[-1]["id"]}  # Anthropic's
    return json_response({"object": "list", "data": models, **page})


async def _model(service: Service, request: Request) -> Response:
    """A name that is not listed means the loaded model, as it does in a request for text."""
    name = _listed(service, request.path_params["name"]) or service.model_names()[0]
    return json_response(_description(service, name))


async def _load(service: Service, request: Request) -> Response:
    name = await _named_in(service, request)
    engine = await service.take_turn(request, name)
    if engine.status.state == "unloaded":  # for being idle, which only a request ends
        async with while_connected(request.receive):
            await engine.generate([0], max_tokens=1, cache_prompt=False)
    return json_response({"success": True, "model": _description(service, name)})


async def _unload(service: Service, request: Request) -> Response:
    name, switcher = await _named_in(service, request), service.switcher
    if switcher is None:
        raise HTTPException(400, "this server's model is loaded by its owner, and cannot be unloaded")
    if switcher.listed(name) in (switcher.loaded, switcher.loading):
        async with while_connected(request.receive), switcher.turn(Special.NONE):
            pass
    return json_response({"success": True})


async def _named_in(service: Service, request: Request) -> str:
    fields: _Named = await read_object(request, partial(converted, kind=_Named))
    if (name := _listed(service, fields.model)) is None:
        raise HTTPException(404, f"no such model; this server has {', '.join(service.model_names())}")
    return name


def _listed(service: Service, name: str) -> str | None:
    return next((each for each in service.model_names() if each.lower() == name.lower()), None)


def _description(service: Service, name: str) -> dict[str, Any]:
    """Describes a model. Its sizes and abilities are known only once it has been loaded."""
    engine, switcher, status = service.require_engine(), service.switcher, "unloaded"
    info = engine.info if name == engine.info.name else None
    if info and engine.status.state not in ("unloaded", "closed"):
        status = "loaded"
    if switcher and (key := switcher.listed(name)):
        info, status = switcher.infos.get(key, info), "loading" if key == switcher.loading else status
    openai = {"object": "model", "created": service.started_at, "owned_by": "strata"}
    anthropic = {
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(service.started_at, UTC),
        "lifecycle": "active",
    }
    description: dict[str, Any] = {"id": name, **openai, **anthropic, "status": {"value": status}}
    if info is None:
        return description
    inputs = ["text", "image"] if info.vision else ["text"]
    return description | {
        "max_input_tokens": info.max_context,
        "meta": {"n_ctx": info.max_context, "n_vocab": info.vocab_size},
        "architecture": {"input_modalities": inputs, "output_modalities": ["text"]},
    }
