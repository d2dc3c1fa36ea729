"""Sends a generation to its client, whole or as a stream, in the words of a protocol's writer."""

import logging
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import anyio
import anyio.lowlevel
from starlette.requests import Request
from starlette.responses import Response

import strata
from strata.server.http.failures import Failure
from strata.server.http.streams import EventStream, json_response, while_connected
from strata.server.protocols.fields import Json

_log = logging.getLogger(__name__)


class Writer(ABC):
    """Turns the events of one reply into a protocol's JSON."""

    @abstractmethod
    def whole(self, events: Sequence[strata.Event], done: strata.Done) -> Json:
        """Writes an unstreamed reply."""

    @abstractmethod
    def frames(self, event: strata.Event) -> bytes:
        """Writes the frames of a stream for one event. There are none if it tells the client nothing."""

    @abstractmethod
    def failed(self, failure: Failure) -> bytes:
        """Writes the end of a stream that cannot go on."""

    def keep_alive(self) -> bytes:
        """Writes what a silent stream sends so that its client does not time out."""
        return b": keep-alive\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


async def respond(
    request: Request, generation: strata.Generation, writer: Writer, *, stream: bool, count: int = 1
) -> Response:
    """Answers a request with a generation of `count` replies in a row, which ends if the client leaves."""
    if stream:
        return EventStream(_frames(generation, writer, count), writer.keep_alive)
    async with aclosing(generation), while_connected(request.receive):
        events = [event async for event in generation]
    done = events[-1]
    assert isinstance(done, strata.Done)
    return await anyio.to_thread.run_sync(lambda: json_response(writer.whole(events, done)))


async def _frames(generation: strata.Generation, writer: Writer, count: int) -> AsyncGenerator[bytes, None]:
    """Streams a generation.

    The last frames wait until the generation is closed, so that no keep-alive can follow them.
    """
    begun = False
    try:
        async with aclosing(generation):
            while count := count - isinstance(event := await anext(generation), strata.Done):
                yield writer.frames(event)
                begun = True
                await anyio.lowlevel.checkpoint()  # events that have piled up are read without waiting
        last = writer.frames(event)
    except Exception as error:
        if not begun:
            raise
        if not isinstance(error, strata.StrataError):
            _log.exception("a stream failed")
        last = writer.failed(Failure.of(error))
    yield last
