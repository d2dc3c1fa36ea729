"""Request bodies: read within limits, and never left half read."""

import codecs
from typing import Any

import anyio
import msgspec
import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from strata import RequestError

MAX_BYTES = 32 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 2_000_000  # decoded, two bytes of JSON can take sixty of memory
READ_SECONDS = 120.0
DRAIN_SECONDS = 5.0

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


async def read_object(request: Request) -> dict[str, Any]:
    """The JSON object in the body, without its null fields."""
    body = (await _read(request)).removeprefix(codecs.BOM_UTF8)
    depth, values = await anyio.to_thread.run_sync(measure_json, body)
    if depth > MAX_DEPTH:
        raise RequestError(f"the request body is nested more than {MAX_DEPTH} levels deep")
    if values > MAX_VALUES:
        raise HTTPException(413, f"the request body holds more than {MAX_VALUES:,} values")
    try:
        fields = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"the request body must be a JSON object in UTF-8: {error}") from None
    return {name: value for name, value in fields.items() if value is not None}


async def _read(request: Request) -> bytes:
    too_large = HTTPException(413, f"the request body is over the limit of {MAX_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise too_large
    body = bytearray()
    with anyio.move_on_after(READ_SECONDS):
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BYTES:
                raise too_large
        return bytes(body)
    raise HTTPException(408, f"the request body did not arrive within {READ_SECONDS:g} seconds")


def measure_json(text: bytes) -> tuple[int, int]:
    """The depth of nesting and the number of values, found without building any of them.

    An empty array or object counts as two values.
    """
    without_escapes = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(without_escapes.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(quotes | np.logical_xor.accumulate(quotes))]
    opens = (marks == ord("[")) | (marks == ord("{"))
    commas = marks == ord(",")
    steps = np.where(opens[~commas], np.int8(1), np.int8(-1))
    depth = steps.cumsum(dtype=np.int32).max(initial=0)
    return int(depth), int(1 + np.count_nonzero(opens | commas))


class DrainBody:
    """Middleware that discards what a route left unread before it ends the response.

    Otherwise a client that is still sending sees a reset instead of our refusal, and hypercorn
    waits for ever for room in its queue of unread chunks.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        all_read = anyio.Event()

        async def receive_noting_end() -> Message:
            message = await receive()
            if not message.get("more_body"):
                all_read.set()
            return message

        async def discard() -> None:
            while not all_read.is_set():
                await receive_noting_end()

        async def send_then_drain(message: Message) -> None:
            if all_read.is_set() or message["type"] != "http.response.body" or message.get("more_body"):
                return await send(message)
            await send({**message, "more_body": True})
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(discard)
                with anyio.move_on_after(DRAIN_SECONDS):
                    await all_read.wait()
                await send({"type": "http.response.body"})

        await self._app(scope, receive_noting_end, send_then_drain)
