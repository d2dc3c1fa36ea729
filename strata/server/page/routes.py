"""Serves the page's files, and the two routes that exist only for it."""

import time
from collections.abc import Mapping
from functools import partial
from importlib.resources import files
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from strata.server.http.body import read_object
from strata.server.http.streams import json_response
from strata.server.monitoring.timing import Timeline
from strata.server.protocols.fields import converted
from strata.server.service import Service

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}
_UNCACHED = {"cache-control": "no-store"}


class _Texts(msgspec.Struct):
    texts: list[str]


def routes(service: Service) -> list[Route]:
    # Read now, so that no request names a file to open.
    page = {
        file.name: (file.read_bytes(), media_type)
        for file in (files("strata.server.page") / "files").iterdir()
        if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
    }
    return [
        Route("/", partial(_file, page)),
        Route("/static/{name}", partial(_file, page)),
        Route("/monitor", partial(_monitor, service)),
        Route("/markdown", partial(_markdown, service), methods=["POST"]),
    ]


async def _file(page: Mapping[str, tuple[bytes, str]], request: Request) -> Response:
    name = request.path_params.get("name", "index.html")
    if name not in page:
        raise HTTPException(404, "the page has no such file")
    content, media_type = page[name]
    return Response(content, 200, _PAGE_HEADERS, media_type)


async def _markdown(service: Service, request: Request) -> Response:
    fields: _Texts = await read_object(request, partial(converted, kind=_Texts))
    return Response(await service.renderer.documents(fields.texts), 200, _UNCACHED, "application/json")


async def _monitor(service: Service, request: Request) -> Response:
    state, reason = service.state()
    view: dict[str, Any] = {"state": state, "reason": reason, "clock": time.monotonic()}
    if engine := service.engine:
        info = engine.info
        view |= {
            "model": {"name": info.name, "device": info.device, "thinks": info.thinks, "vision": info.vision},
            "models": service.model_names(),
            "sampling": service.sampling(),
            "memory": info.memory,
            "restarts": engine.status.restarts,
            "activity": engine.activity,
            "recent": [_summary(timeline) for timeline in service.recent],
        }
    return json_response(view, 200, _UNCACHED)


def _summary(timeline: Timeline) -> dict[str, Any]:
    return {
        "prompt_tokens": timeline.prompt_tokens,
        "cached_tokens": timeline.done.cached_tokens if timeline.done else None,
        "output_tokens": timeline.output_tokens,
        "first_token_seconds": timeline.first_token_seconds,
        "tokens_per_second": timeline.tokens_per_second,
        "ending": timeline.ending,
    }
