"""Reads a request's body as JSON, within limits on each body and on all of them together.

The work is done on a thread. That alone would not keep other streams going, since a decoder in C holds the
GIL until it returns, so the limits also bound the longest such call.
"""

import codecs
import mmap
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import anyio
import msgspec
import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from strata import ContextLengthError, RequestError
from strata._deadlines import move_on_after

MAX_BYTES = 32 * 2**20
MAX_BYTES_WITH_IMAGES = 256 * 2**20  # for a model that reads them, since a history resends every screenshot
MAX_DEPTH = 64
MAX_VALUES = 2_000_000
MAX_STRUCTURES = 400_000  # objects, arrays and keys, which take ten times as long to build as other values
ROOM_BYTES = 256 * 2**20  # for the bodies of all open requests, and twice that with images
READ_SECONDS = 120.0

_VALUE_BYTES = 64  # decoded, two bytes of JSON can take as much memory
_SMALL_BYTES = 2**18  # always let in, since the connection's own buffers take more
_BLOCK_BYTES = 2**20
_SHARE = "strata.body_share"
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))

_Result = TypeVar("_Result")

_DRAIN_SECONDS = 5.0


class Measures(NamedTuple):
    """The size of a JSON text, by which it is refused before it is decoded."""

    depth: int
    values: int
    structures: int


@dataclass
class BodyMemory:
    """The memory that the bodies of all open requests take together."""

    reads_images: Callable[[], bool]
    taken: int = 0
    turn: anyio.Lock = field(default_factory=anyio.Lock)  # large bodies are decoded one at a time

    @property
    def most_bytes(self) -> int:
        """The limit on one body."""
        return MAX_BYTES_WITH_IMAGES if self.reads_images() else MAX_BYTES

    @property
    def room_bytes(self) -> int:
        return 2 * ROOM_BYTES if self.reads_images() else ROOM_BYTES


@dataclass
class _Share:
    """One request's part of the memory for bodies."""

    room: BodyMemory
    size: int = 0

    def resize(self, size: int) -> None:
        """Sets this request's bytes. Raises a 429 if all bodies together would take too much."""
        taken = self.room.taken + size - self.size
        if size > _SMALL_BYTES and taken > self.room.room_bytes:
            message = "too many large requests are open; try again shortly"
            raise HTTPException(429, message, {"retry-after": "1"})
        self.room.taken, self.size = taken, size


class BodyMemoryLimit:
    """Middleware that bounds what `read_object` reads for all open requests together."""

    def __init__(self, app: ASGIApp, reads_images: Callable[[], bool]) -> None:
        self._app = app
        self._room = BodyMemory(reads_images)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        share = scope[_SHARE] = _Share(self._room)
        try:
            await self._app(scope, receive, send)
        finally:
            share.resize(0)


async def read_object(request: Request, use: Callable[[dict[str, Any]], _Result]) -> _Result:
    """Calls `use` on a thread with the body's JSON object, without its null fields, and gives its result."""
    share: _Share = request.scope[_SHARE]
    if int(request.headers.get("content-length", 0)) > (most := share.room.most_bytes):
        raise _too_large(most)
    try:
        # Pages are taken as they fill, and all go back. Growing buffers would fragment the heap.
        with mmap.mmap(-1, most) as body:
            await _read(request, body, share)
            async with share.room.turn if body.tell() > _SMALL_BYTES else nullcontext():
                measures = await anyio.to_thread.run_sync(lambda: measure_json(body[: body.tell()]))
                _check(measures)
                share.resize(body.tell() + measures.values * _VALUE_BYTES)
                return await anyio.to_thread.run_sync(lambda: use(_decode(body)))
    except (HTTPException, RequestError):
        share.resize(0)  # now, since draining the rest takes a while
        raise


async def _read(request: Request, body: mmap.mmap, share: _Share) -> None:
    with move_on_after(READ_SECONDS):
        async for chunk in request.stream():
            if (size := body.tell() + len(chunk)) > len(body):
                raise _too_large(len(body))
            share.resize(size)
            body.write(chunk)
        return
    raise HTTPException(408, f"the request body did not arrive within {READ_SECONDS:g} seconds")


def _too_large(most: int) -> HTTPException:
    return HTTPException(413, f"the request body is over the limit of {most >> 20} MiB")


def _check(measures: Measures) -> None:
    if measures.depth > MAX_DEPTH:
        raise RequestError(f"the request body is nested more than {MAX_DEPTH} levels deep")
    if measures.values > MAX_VALUES:
        raise HTTPException(413, f"the request body holds more than {MAX_VALUES:,} values")
    if measures.structures > MAX_STRUCTURES:  # this is the error on which a client compacts its history
        raise ContextLengthError(
            f"the request holds more than {MAX_STRUCTURES:,} objects, arrays and keys; "
            "send fewer messages or tools"
        )


def _decode(body: mmap.mmap) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(body[: body.tell()].removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"the request body must be a JSON object in UTF-8: {error}") from None
    return {name: value for name, value in fields.items() if value is not None}


def measure_json(text: bytes, block_bytes: int = _BLOCK_BYTES) -> Measures:
    """Finds a text's depth and its numbers of values and structures, without building any of them.

    An empty array or object counts as two values. Counting stops soon after they or the depth pass the limit.
    """
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    deepest, depth, values, structures, in_string = 0, 0, 1, 0, False
    for start in range(0, len(text), block_bytes):
        if deepest > MAX_DEPTH or values > MAX_VALUES:
            break
        marks = np.frombuffer(text[start : start + block_bytes].translate(None, _NOT_STRUCTURE), np.uint8)
        quotes = marks == ord('"')
        quoted = np.logical_xor.accumulate(quotes) ^ in_string
        marks, in_string = marks[~(quotes | quoted)], in_string ^ bool(np.count_nonzero(quotes) % 2)
        opens = (marks == ord("[")) | (marks == ord("{"))
        commas, colons = marks == ord(","), marks == ord(":")
        steps = np.where(opens[~(commas | colons)], np.int8(1), np.int8(-1))
        deepest = max(deepest, depth + int(steps.cumsum(dtype=np.int32).max(initial=0)))
        depth += int(steps.sum())
        values += int(np.count_nonzero(opens | commas))
        structures += int(np.count_nonzero(opens | colons))
    return Measures(deepest, values, structures)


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
                with move_on_after(_DRAIN_SECONDS):
                    await all_read.wait()
                await send({"type": "http.response.body"})

        await self._app(scope, receive_noting_end, send_then_drain)
