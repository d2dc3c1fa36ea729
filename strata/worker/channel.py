"""Carries messages between the engine and a worker over a socket: four bytes of length, then msgpack."""

import asyncio
import os
import socket
import struct
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

import anyio
import msgspec

from strata._deadlines import move_on_after
from strata.worker.messages import FromWorker, Relay, ToWorker

MAX_MESSAGE_BYTES = 64 << 20

_LENGTH = struct.Struct("<I")
_READ_BYTES = 64 << 10
_Incoming = TypeVar("_Incoming")


class ProtocolError(Exception):
    """A message is too large or malformed. The channel is of no further use."""


def _frame(message: ToWorker | FromWorker) -> bytes:
    body = msgspec.msgpack.encode(message)
    _check_size(len(body))
    return _LENGTH.pack(len(body)) + body


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"a message of {size} bytes is over the limit of {MAX_MESSAGE_BYTES}")


def _settle(waiter: asyncio.Future[bool], readable: bool) -> None:
    if not waiter.done():
        waiter.set_result(readable)


class _Channel(Generic[_Incoming]):
    """One end of a blocking socket, which stays the caller's to close."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        self._socket = connection
        self._decoder: msgspec.msgpack.Decoder[_Incoming] = msgspec.msgpack.Decoder(incoming)
        self._buffer = bytearray()
        self._descriptor = connection.fileno()
        self._watching: asyncio.AbstractEventLoop | None = None
        self._waiter: asyncio.Future[bool] | None = None

    async def receive(self, *, deadline: float | None = None, spin: float = 0.0) -> _Incoming:
        """Returns the next message, or raises EOFError once the other side is gone. Cancelling loses nothing.

        Raises TimeoutError at `deadline`, by the loop's clock. It stays awake for the first `spin` seconds.
        """
        return await first_of([self], deadline=deadline, spin=spin)

    def poll(self) -> _Incoming | None:
        """Returns the next message if it has arrived, without waiting. Raises as `receive` does."""
        if (message := self._take()) is None and self._read():
            message = self._take()
        return message

    def detach(self) -> None:
        """Stops the loop from watching the socket. Call it before closing that, if the loop is to go on."""
        if self._watching:
            self._watching.remove_reader(self._descriptor)
            self._watching = None

    def _read(self) -> bool:
        """Adds to the buffer what the socket holds, and says whether that was anything."""
        try:
            data = self._socket.recv(_READ_BYTES, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        except ConnectionResetError:  # it ended with a message of ours unread
            data = b""
        if not data:
            raise EOFError("the other side closed the channel")
        self._buffer += data
        return True

    def _wake(self, waiter: asyncio.Future[bool] | None) -> None:
        """Has data settle `waiter`. The loop goes on watching, which spares each message two system calls."""
        self._waiter = waiter
        if waiter and not self._watching:
            self._watching = waiter.get_loop()
            self._watching.add_reader(self._descriptor, self._on_readable)

    def _on_readable(self) -> None:
        if self._waiter:
            _settle(self._waiter, True)
        else:
            self.detach()

    def _take(self) -> _Incoming | None:
        """Removes the first message from the buffer and returns it, if it is whole."""
        if len(self._buffer) < _LENGTH.size:
            return None
        (size,) = _LENGTH.unpack_from(self._buffer)
        _check_size(size)
        end = _LENGTH.size + size
        if len(self._buffer) < end:
            return None
        body = self._buffer[_LENGTH.size : end]
        del self._buffer[:end]
        try:
            return self._decoder.decode(body)
        except msgspec.DecodeError as error:
            raise ProtocolError(f"malformed message: {error}") from error


async def first_of(
    channels: Sequence[_Channel[_Incoming]], *, deadline: float | None = None, spin: float = 0.0
) -> _Incoming:
    """Returns the next message of any channel, as `receive` does that of one."""
    awake_until = time.monotonic() + spin
    while True:
        for channel in channels:
            if (message := channel._take()) is not None:
                return message
        if not spin or time.monotonic() >= awake_until:
            # Waiting before reading gives other tasks a turn, however fast the other side answers.
            await _readable(channels, deadline)
        if not any(channel._read() for channel in channels):
            os.sched_yield()  # the other side may have been woken on this core


async def _readable(channels: Sequence[_Channel[Any]], deadline: float | None) -> None:
    loop = asyncio.get_running_loop()
    waiter: asyncio.Future[bool] = loop.create_future()
    timer = None if deadline is None else loop.call_at(deadline, _settle, waiter, False)
    try:
        for channel in channels:
            channel._wake(waiter)
        if not await waiter:
            raise TimeoutError
    finally:
        for channel in channels:
            channel._wake(None)
        if timer:
            timer.cancel()


class WorkerChannel(_Channel[ToWorker]):
    """The worker's end: `WorkerChannel(socket.socket(fileno=fd))`."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection, ToWorker)
        self._sending = threading.Lock()

    def send(self, message: FromWorker | Relay) -> None:
        """Write a whole message, from any thread. Raises ConnectionError if the engine is gone."""
        frame = _frame(message)
        with self._sending:
            self._socket.sendall(frame, socket.MSG_NOSIGNAL)


class EngineChannel(_Channel[FromWorker]):
    """The engine's end, which a frozen worker must not be able to block."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection, FromWorker)
        self._unsent = bytearray()  # shared by `send` and `post`, so that their messages never interleave

    async def send(self, message: ToWorker, timeout: float | None = None) -> None:
        """Write a whole message, suspending only if the socket is full.

        Raises ConnectionError if the worker is gone, and TimeoutError if it is deaf for `timeout` seconds.
        """
        self._unsent += _frame(message)
        while not self._flush():
            with move_on_after(timeout) as waiting:
                await anyio.wait_writable(self._socket)
            if waiting.cancelled_caught:
                raise TimeoutError

    def post(self, message: ToWorker) -> None:
        """Write a small message without waiting. If the socket is full, it goes with a `send` or `post`."""
        self._unsent += _frame(message)
        with suppress(OSError):  # whoever reads the channel finds out that the worker is gone
            self._flush()

    def offer(self, message: ToWorker) -> None:
        """Posts a message that may as well be lost, unless others are still waiting for room."""
        if not self._unsent:
            self.post(message)

    def _flush(self) -> bool:
        """Writes as much as the socket takes, and says whether that was all."""
        with suppress(BlockingIOError):
            while self._unsent:
                del self._unsent[: self._socket.send(self._unsent, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)]
        return not self._unsent
