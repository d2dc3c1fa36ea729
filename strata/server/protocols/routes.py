"""The routes of the protocols that generate text, and each one's shape of errors."""

from functools import partial

from starlette.responses import Response
from starlette.routing import Route

from strata.server.http.failures import Failure
from strata.server.http.streams import json_response
from strata.server.monitoring.request_log import note_refusal
from strata.server.protocols import anthropic_messages, anthropic_replies, openai_replies
from strata.server.protocols.infill import infill
from strata.server.protocols.openai_chat import apply_template, chat_completions
from strata.server.protocols.openai_completions import completions
from strata.server.protocols.responses_route import responses
from strata.server.service import Service


def routes(service: Service) -> list[Route]:
    handlers = {
        "/v1/chat/completions": chat_completions,
        "/v1/completions": completions,
        "/v1/messages": anthropic_messages.messages,
        "/v1/messages/count_tokens": anthropic_messages.count_tokens,
        "/v1/responses": responses,
        "/infill": infill,
        "/apply-template": apply_template,
    }
    return [Route(path, partial(handler, service), methods=["POST"]) for path, handler in handlers.items()]


def error_response(path: str, failure: Failure) -> Response:
    """Writes an error in the protocol that `path` belongs to.

    `path` need not be a route's: a client with a wrong base address gets its own protocol's 404.
    """
    note_refusal(failure)
    error_body = anthropic_replies.error_body if "/v1/messages" in path else openai_replies.error_body
    return json_response(error_body(failure), failure.status, failure.headers)
