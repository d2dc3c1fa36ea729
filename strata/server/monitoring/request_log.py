"""Writes one line to the log for each request. The line holds no header, query or body."""

import logging
import re
import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from strata.server.http.failures import Failure
from strata.server.monitoring.timing import Timeline, request_timelines
from strata.server.service import Service

_log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's status, for a request that got none

_POLLS = ("/health", "/metrics", "/markdown", "/monitor", "/slots")
_MOST_CHARACTERS = 100  # of a method or a path
_MOST_REASON = 240
# From the first quotation mark to the last, or to the end if it is not closed. An apostrophe opens none.
_QUOTATION = re.compile(r"""(?<!\w)['"{](?:.*['"}]|.*)""", re.DOTALL)


@dataclass
class _Exchange:
    began: float = field(default_factory=time.perf_counter)
    status: int | None = None
    answered: bool = False
    client_left: bool = False
    timelines: list[Timeline] = field(default_factory=list)
    refusal: Failure | None = None


_current: ContextVar[_Exchange | None] = ContextVar("exchange", default=None)


def note_refusal(failure: Failure) -> None:
    """Adds a reason to the line of the request that is being answered."""
    if exchange := _current.get():
        exchange.refusal = failure


class RequestLog:
    """Middleware that logs and counts each request when it ends."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        exchange = _Exchange()

        async def watched_receive() -> Message:
            message = await receive()
            exchange.client_left |= message["type"] == "http.disconnect" and not exchange.answered
            return message

        async def watched_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
            else:
                exchange.answered = not message.get("more_body")
            await send(message)

        token, own_token = request_timelines.set(exchange.timelines), _current.set(exchange)
        try:
            await self._app(scope, watched_receive, watched_send)
        except Exception:
            exchange.status = exchange.status or 500
            raise
        finally:
            request_timelines.reset(token)
            _current.reset(own_token)
            self._note(scope, exchange)

    def _note(self, scope: Scope, exchange: _Exchange) -> None:
        status = exchange.status or CLIENT_LEFT
        self._service.metrics.responded(status)
        level = logging.DEBUG if status < 400 and scope["path"] in _POLLS else logging.INFO
        if _log.isEnabledFor(level):
            seconds = time.perf_counter() - exchange.began
            words = [_safe(scope["method"]), _safe(scope["path"]), str(status), f"{seconds:.3f}s"]
            for timeline in exchange.timelines:
                words += _describe(timeline, exchange.client_left)
            if exchange.refusal:
                words.append(f"reason={_reason(exchange.refusal)}")
            _log.log(level, "%s", " ".join(words))


def _safe(text: str) -> str:
    escaped = quote(text[: _MOST_CHARACTERS + 1], errors="replace")
    return escaped[:_MOST_CHARACTERS] + "..." * (len(escaped) > _MOST_CHARACTERS)


def _reason(failure: Failure) -> str:
    """Quotes a refusal's message, without what that quotes of the request."""
    message = failure.message
    if failure.status == 400 and not message.startswith("invalid "):  # a template or a library goes on
        message = re.sub(r"(?s)(?<=: ).*", "...", message)
    return ascii(_QUOTATION.sub("...", message[:_MOST_REASON]))


def _describe(timeline: Timeline, client_left: bool) -> list[str]:
    done, first, speed = timeline.done, timeline.first_token_seconds, timeline.tokens_per_second
    queued = timeline.queued_at is not None
    figures = {
        "prompt": timeline.prompt_tokens if queued else None,
        "cached": done.cached_tokens if done else None,
        "output": timeline.output_tokens if queued else None,
        "ttft": None if first is None else f"{first:.3f}s",
        "tok/s": None if speed is None else f"{speed:.1f}",
        "drafts": f"{done.drafts_accepted}/{done.drafts_proposed}" if done else None,
        "end": "disconnect" if client_left and timeline.ending == "cancelled" else timeline.ending,
    }
    return [f"{name}={value}" for name, value in figures.items() if value is not None]
