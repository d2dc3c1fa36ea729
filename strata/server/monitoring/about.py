"""Serves the GET routes, which describe the server: its health, settings and metrics.

/props and /slots have llama.cpp's shapes.
"""

from functools import partial
from importlib.metadata import version
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import strata
from strata.server.http.failures import Failure
from strata.server.http.streams import json_response
from strata.server.protocols.openai_replies import error_body
from strata.server.service import Service

# The library supplies these where a template lacks them.
_TEMPLATE_CAPS = ("tools", "tool_calls", "parallel_tool_calls", "system_role")

_UNCACHED = {"cache-control": "no-store"}


def routes(service: Service) -> list[Route]:
    handlers = {
        "/health": _health,
        "/api/health": _health,
        "/props": _props,
        "/slots": _slots,
        "/metrics": _metrics,
    }
    return [Route(path, partial(handler, service)) for path, handler in handlers.items()]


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


async def _metrics(service: Service, request: Request) -> Response:
    return Response(service.metrics.text(), 200, _UNCACHED, "text/plain; version=0.0.4")
