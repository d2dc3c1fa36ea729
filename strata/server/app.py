"""Assembles the ASGI application: every route, inside the middleware that guards, bounds and logs it."""

from contextlib import AsyncExitStack

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

import strata
from strata.server import model_routes
from strata.server.http.access import OWNER, Access, is_shared, routed_path
from strata.server.http.body import BodyMemoryLimit, DrainBody
from strata.server.http.connections import OVER_LIMIT
from strata.server.http.failures import Failure
from strata.server.monitoring import about
from strata.server.monitoring.request_log import CLIENT_LEFT, RequestLog
from strata.server.page import routes as page_routes
from strata.server.protocols import routes, tokens
from strata.server.service import HOLDS, Service


def create_app(service: Service, access: Access) -> ASGIApp:
    """Builds the application that serves `service` to the clients that `access` lets in."""
    app = Starlette(
        routes=[
            *routes.routes(service),
            *model_routes.routes(service),
            *about.routes(service),
            *tokens.routes(service),
            *page_routes.routes(service),
        ],
        exception_handlers={
            404: _no_such_route,
            ClientDisconnect: _nobody_to_answer,
            HTTPException: _refuse,
            strata.StrataError: _refuse,
            Exception: _refuse,  # Starlette raises these again afterwards, so they reach the log
        },
    )
    app.router.redirect_slashes = False  # the redirect would copy the request's Host into a header

    async def counted(scope: Scope, receive: Receive, send: Send) -> None:
        # Health checks and the like take no time, and are answered on any connection.
        is_refused = OVER_LIMIT in scope and scope["method"] not in ("GET", "HEAD")
        answer = _too_many_connections(scope) if is_refused else app
        with service.answering():
            async with AsyncExitStack() as scope[HOLDS]:
                await answer(scope, receive, send)

    return _with_routed_paths(
        RequestLog(DrainBody(_guarded(BodyMemoryLimit(counted, service.reads_images), access)), service)
    )


def _too_many_connections(scope: Scope) -> Response:
    message = f"all {scope[OVER_LIMIT]} connections of this server are in use; try again shortly"
    failure = Failure(429, "too_many_connections", message, {"retry-after": "1"})
    return routes.error_response(scope["path"], failure)


async def _refuse(request: Request, error: Exception) -> Response:
    return routes.error_response(request.scope["path"], Failure.of(error))


async def _no_such_route(request: Request, error: Exception) -> Response:
    if "endpoint" in request.scope:  # a route has not found what it was asked for
        return await _refuse(request, error)
    paths = ", ".join(route.path for route in request.app.routes)
    return await _refuse(request, HTTPException(404, f"no such route; this server has {paths}"))


async def _nobody_to_answer(request: Request, error: Exception) -> Response:
    return Response(status_code=CLIENT_LEFT)


def _guarded(app: ASGIApp, access: Access) -> ASGIApp:
    """Wraps `app` so that it sees only the requests that `access` lets in, and answers CORS preflights."""

    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        failure = access.refusal(scope["method"], scope["path"], headers)
        scope[OWNER] = access.owner(headers)
        answer = routes.error_response(scope["path"], failure) if failure else app
        await answer(scope, receive, send)

    # Outside the checks: a preflight has no key, and a page should be able to read why it was refused.
    shared = CORSMiddleware(checked, access.cors_origins, ["GET", "POST"], allow_headers=["*"])

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif access.cors_origins and is_shared(scope["path"]):
            await shared(scope, receive, send)
        else:
            await checked(scope, receive, send)

    return dispatch


def _with_routed_paths(app: ASGIApp) -> ASGIApp:
    """Wraps `app` so that the guards, the log and the router all see one spelling of a path."""

    async def rewrite(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope = {**scope, "path": routed_path(scope["path"])}
        await app(scope, receive, send)

    return rewrite
