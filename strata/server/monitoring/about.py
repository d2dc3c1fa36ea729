"""Serves the GET routes, which describe the server: its health, settings and metrics, and the monitor's page.

/props and /slots have llama.cpp's shapes.
"""

import time
from collections.abc import Mapping
from functools import partial
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import strata
from strata.server.http.failures import Failure
from strata.server.http.streams import json_response
from strata.server.monitoring.timing import Timeline
from strata.server.protocols.openai_replies import error_body
from strata.server.service import Service

# The library supplies these where a template lacks them.
_TEMPLATE_CAPS = ("tools", "tool_calls", "parallel_tool_calls", "system_role")

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}
_UNCACHED = {"cache-control": "no-store"}


def routes(service: Service) -> list[Route]:
    handlers = {
        "/health": _health,
        "/api/health": _health,
        "/props": _props,
        "/slots": _slots,
        "/monitor": _monitor,
        "/metrics": _metrics,
    }
    return [Route(path, partial(handler, service)) for path, handler in handlers.items()] + _page_routes()


async def _health(service: Service, request: Request) -> Response:
    state, reason = service.state()
    status = service.engine.status if service.engine else strata.Status(state="ready")
    counts = {
        "restarts": status.restarts,
        "seconds_without_progress": round(status.seconds_without_progress, 1),
    }
    if state not in ("ready", "unloaded"):
        failure = Failure(503, "service_unavailable", f"{state}: {reason}" if reason else state)
        return json_response(
            {"status": state, "reason": reason, **counts, **error_body(failure)}, failure.status
        )
    info = service.require_engine().info
    word = "ok" if state == "ready" else state
    return json_response({"status": word, "model": info.name, "max_context": info.max_context, **counts})


async def _props(service: Service, request: Request) -> Response:
    engine = service.require_engine()
    info = engine.info
    params = _llama_cpp_names({**service.defaults, **service.sampling()})
    return json_response(
        {
            "default_generation_settings": {"n_ctx": info.max_context, "params": params},
            "sampling_with_thinking": _llama_cpp_names(service.sampling(thinks=True)),
            "sampling_without_thinking": _llama_cpp_names(service.sampling(thinks=False)),
            "total_slots": info.memory.parallel,
            "model_alias": info.name,
            "model_path": info.path.name,  # its folder is no business of a client's
            "modalities": {"vision": info.vision, "video": False, "audio": False},
            "endpoint_slots": True,
            "endpoint_props": False,  # whether they can be changed
            "endpoint_metrics": True,
            "chat_template": info.chat_template,
            "chat_template_caps": {f"supports_{name}": bool(info.chat_template) for name in _TEMPLATE_CAPS},
            "build_info": f"strata-serve {version('strata-serve')}",
            "is_sleeping": engine.status.state == "unloaded",
        }
    )


def _llama_cpp_names(options: dict[str, Any]) -> dict[str, Any]:
    return {name.replace("repetition_", "repeat_"): value for name, value in options.items()}


async def _slots(service: Service, request: Request) -> Response:
    engine = service.require_engine()
    info = engine.info
    slots: list[dict[str, Any]] = [
        {"id": slot, "n_ctx": info.max_context, "is_processing": False}
        for slot in range(info.memory.parallel)
    ]
    for running in engine.activity.running:
        slots[running.slot] |= {
            "is_processing": True,
            "n_prompt_tokens": running.prompt_tokens,
            "n_prompt_tokens_processed": running.read_tokens,
            "next_token": [{"has_next_token": True, "n_decoded": running.completion_tokens}],
        }
    return json_response(slots)


def _page_routes() -> list[Route]:
    # Read now, so that no request names a file to open.
    page = {
        file.name: (file.read_bytes(), media_type)
        for file in (files("strata.server.monitoring") / "page").iterdir()
        if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
    }
    return [
        Route("/", partial(_file, page)),
        Route("/static/{name}", partial(_file, page)),
    ]


async def _file(page: Mapping[str, tuple[bytes, str]], request: Request) -> Response:
    name = request.path_params.get("name", "index.html")
    if name not in page:
        raise HTTPException(404, "the page has no such file")
    content, media_type = page[name]
    return Response(content, 200, _PAGE_HEADERS, media_type)


async def _metrics(service: Service, request: Request) -> Response:
    return Response(service.metrics.text(), 200, _UNCACHED, "text/plain; version=0.0.4")


async def _monitor(service: Service, request: Request) -> Response:
    state, reason = service.state()
    view: dict[str, Any] = {"state": state, "reason": reason, "clock": time.monotonic()}
    if engine := service.engine:
        info = engine.info
        view |= {
            "model": {"name": info.name, "device": info.device, "thinks": info.thinks},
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
