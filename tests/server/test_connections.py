"""Connections that are closed, stuck or too many, on loopback."""

import asyncio
import errno
import json
import os
import socket
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import anyio
import h2.connection
import h2.events
import pytest
from starlette.responses import Response

import strata
from strata._tasks import alongside
from strata.server.http.connection import Patience
from strata.server.http.connections import MOST_CONNECTIONS, Connections, connection_limit
from strata.server.http.listen import listening
from strata.server.http.streams import EventStream
from strata.server.service import Service
from tests.support import scripted_worker
from tests.support.engines import eventually, open_descriptors
from tests.support.scripted_worker import Script

pytestmark = pytest.mark.long

NEVER = 1e6  # seconds
ENDLESS = {name: NEVER for name in Patience.__annotations__}
LARGE = 16 << 20  # more than the kernel buffers


def get(path, *headers):
    return "\r\n".join([f"GET {path} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode()


def post(**fields):
    body = json.dumps({"prompt": [1], "max_tokens": 2} | fields).encode()
    return b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (
        len(body),
        body,
    )


class Site:
    """An application with a short reply, a large one, an endless stream and a wait for a disconnect."""

    def __init__(self):
        self.open_requests = 0

    async def __call__(self, scope, receive, send):
        self.open_requests += 1
        try:
            if scope["path"] == "/wait":
                while (await receive())["type"] != "http.disconnect":
                    pass
            elif scope["path"] == "/stream":
                await EventStream(self._frames(), bytes)(scope, receive, send)
            else:
                await Response(bytes(LARGE) if scope["path"] == "/large" else b"ok")(scope, receive, send)
        finally:
            self.open_requests -= 1

    async def _frames(self):
        while True:
            yield bytes(1 << 16)
            await asyncio.sleep(0)

    async def connect(self, request=b""):
        client = await self.stack.enter_async_context(await anyio.connect_tcp(*self.address))
        await client.send(request)
        return client

    def sockets(self):
        """How many connections the server has a descriptor for."""
        rows = [line.split() for line in Path("/proc/self/net/tcp").read_text().splitlines()[1:]]
        ours = [row for row in rows if int(row[1].split(":")[1], 16) == self.address[1]]
        return sum(inode != "0" and state != "0A" for _, _, _, state, _, _, _, _, _, inode, *_ in ours)


@asynccontextmanager
async def site(limit=100, listener=None, **patience):
    """No deadline passes but those that are given."""
    listener, app = listener or socket.create_server(("127.0.0.1", 0)), Site()
    app.address = listener.getsockname()
    connections = Connections(listener, app, limit, Patience(**ENDLESS | patience))
    async with connections.serving(), AsyncExitStack() as app.stack:
        with anyio.fail_after(60):
            yield app


async def read_all(client):
    data = bytearray()
    with suppress(anyio.BrokenResourceError):
        async for chunk in client:
            data += chunk
    return bytes(data)


@pytest.mark.parametrize(
    "request_",
    [
        b"",
        b"GET /",
        get("/"),
        get("/", "Connection: close"),
        get("/") * 3,
        b"nonsense\r\n\r\n",
        get("/large"),
        get("/stream"),
        get("/wait"),
        get("/wait") + b"\r\n",
        get("/wait", "Content-Length: 9"),
    ],
)
@pytest.mark.parametrize("pause", [0, 0.05])
async def test_a_closed_connection_gives_back_its_descriptor_and_its_task(request_, pause, caplog):
    async with site() as server:
        await anyio.wait_all_tasks_blocked()
        before = open_descriptors(), len(asyncio.all_tasks())
        for _ in range(3):
            client = await server.connect(request_)
            await anyio.sleep(pause)
            await client.aclose()
        await anyio.sleep(0.05)
        await eventually(lambda: (open_descriptors(), len(asyncio.all_tasks())) == before, 30)
        assert server.open_requests == 0
    assert caplog.messages == []


@pytest.mark.parametrize(("path", "size"), [("/", 2), ("/large", LARGE)])
async def test_a_client_that_half_closes_gets_its_reply_and_then_the_end(path, size):
    async with site() as server:
        client = await server.connect(get(path))
        await client.send_eof()
        head, _, body = (await read_all(client)).partition(b"\r\n\r\n")
        assert (head.split()[1], len(body)) == (b"200", size)
        await eventually(lambda: server.sockets() == 0)


@pytest.mark.parametrize("path", ["/large", "/stream"])
async def test_a_client_that_stops_reading_loses_its_socket(path, caplog):
    async with site(unread=0.5) as server:
        client = await server.connect(get(path))
        await client.receive()
        await eventually(lambda: server.sockets() == server.open_requests == 0)
    assert caplog.messages == []


async def test_a_client_that_reads_slowly_keeps_its_socket():
    async with site(unread=1) as server:
        client = await server.connect(get("/large", "Connection: close"))
        received = 0
        for _ in range(40):
            received += len(await client.receive())
            await anyio.sleep(0.05)
        assert received + len(await read_all(client)) > LARGE


async def test_headers_that_trickle_in_gain_no_time():
    async def trickle():
        with suppress(anyio.BrokenResourceError):
            while True:
                await client.send(b"a")
                await anyio.sleep(0.05)

    async with site(headers=0.5) as server:
        client = await server.connect(b"GET / HTTP/1.1\r\nX: ")
        async with alongside(trickle):
            assert await read_all(client) == b""


async def test_an_idle_connection_is_closed_and_one_that_we_keep_waiting_is_not():
    async with site(idle=0.5, headers=0.25, unread=0.25) as server:
        await server.connect(get("/wait"))
        silent, used = await server.connect(), await server.connect(get("/"))
        assert await read_all(silent) == b""
        assert (await read_all(used)).endswith(b"ok")
        assert (server.sockets(), server.open_requests) == (1, 1)


@pytest.mark.parametrize("stuck", [b"", b"GET /", get("/"), get("/large"), get("/wait", "Content-Length: 9")])
async def test_at_the_limit_stuck_clients_make_room(stuck, caplog):
    async with site(limit=3, crowded_idle=0.25, crowded_request=0.25) as server:
        for _ in range(3):
            await server.connect(stuck)
        await eventually(lambda: server.sockets() == 3)
        assert (await read_all(await server.connect(get("/", "Connection: close")))).endswith(b"ok")
        assert server.sockets() < 3


async def test_a_burst_beyond_the_limit_waits_its_turn():
    async def ask():
        client = await server.connect(get("/", "Connection: close"))
        answers.append(await read_all(client))
        await client.aclose()

    answers = []
    async with site(limit=2) as server, anyio.create_task_group() as tasks:
        for _ in range(50):
            tasks.start_soon(ask)
    assert [answer[-2:] for answer in answers] == [b"ok"] * 50


async def test_beyond_the_limit_health_is_answered_and_work_is_refused(
    tiny_gguf, monkeypatch, tmp_path, caplog
):
    workers = scripted_worker.install(monkeypatch, tmp_path, Script(tokens=[65], fault="hold"))
    service = Service()
    async with (
        listening(service, "127.0.0.1", 0, limit=2) as url,
        strata.Engine.open(tiny_gguf) as service.engine,
        AsyncExitStack() as stack,
    ):
        server = Site()
        server.address, server.stack = ("127.0.0.1", int(url.rpartition(":")[2])), stack
        working = [await server.connect(post()) for _ in range(2)]
        await eventually(lambda: service.open_requests == 2)
        refused = [await server.connect(post()) for _ in range(40)]
        assert (await read_all(await server.connect(get("/health")))).startswith(b"HTTP/1.1 200")
        for client in refused:
            head, _, body = (await read_all(client)).partition(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 429") and b"retry-after: 1" in head
            assert json.loads(body)["error"]["code"] == "too_many_connections"
        workers.release()
        for client in working:
            assert (await client.receive()).startswith(b"HTTP/1.1 200")
    (warning,) = caplog.messages
    assert "all 2 connections are in use" in warning


async def test_a_machine_out_of_descriptors_gets_one_warning_and_a_pause_between_tries(caplog):
    class Starved(socket.socket):
        tries = 0

        def accept(self):
            self.tries += 1
            if self.tries <= 3:
                asyncio.get_running_loop().call_later(0.05, paused.append, self.tries)
                assert len(paused) == self.tries - 1
                raise OSError(errno.ENFILE, os.strerror(errno.ENFILE))
            return super().accept()

    paused = []
    async with site(listener=Starved(fileno=socket.create_server(("127.0.0.1", 0)).detach())) as server:
        assert (await read_all(await server.connect(get("/", "Connection: close")))).endswith(b"ok")
    assert caplog.messages == [f"cannot accept a connection just now: {os.strerror(errno.ENFILE)}"]


async def test_http_2_is_served_and_a_client_that_opens_no_window_is_dropped():
    async with site(unread=0.5) as server:
        speaker = h2.connection.H2Connection()
        speaker.initiate_connection()
        for stream, path in (1, "/"), (3, "/large"):
            headers = {":method": "GET", ":path": path, ":scheme": "http", ":authority": "localhost"}
            speaker.send_headers(stream, list(headers.items()), end_stream=True)
        events = speaker.receive_data(await read_all(await server.connect(speaker.data_to_send())))
        assert [event.stream_id for event in events if isinstance(event, h2.events.StreamEnded)] == [1]
        await eventually(lambda: server.sockets() == server.open_requests == 0)


@pytest.mark.parametrize(
    ("descriptors", "limit"), [(64, 16), (256, 144), (1024, 912), (1 << 20, MOST_CONNECTIONS)]
)
def test_the_limit_follows_from_the_descriptors(descriptors, limit):
    assert connection_limit(descriptors) == limit
