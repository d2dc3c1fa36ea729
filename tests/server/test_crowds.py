"""Many clients at once, on loopback. Memory is that of a server in its own process."""

import json
import random
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

from strata._tasks import alongside
from strata.server.http import body
from tests.support import commands, scripted_worker
from tests.support.engines import eventually
from tests.support.scripted_worker import Script


def head(length):
    headers = b"Host: localhost\r\nConnection: close\r\nContent-Length: %d" % length
    return b"POST /v1/completions HTTP/1.1\r\n%b\r\n\r\n" % headers


async def answer(connection):
    """The status and the rest."""
    text = b"".join([chunk async for chunk in connection])
    return int(text.split()[1]), text


async def post(port, content):
    """The status. Like curl, it stops sending once it has one."""

    async def upload():
        await connection.send(head(len(content)))
        with suppress(anyio.BrokenResourceError):
            for start in range(0, len(content), 2**18):
                await connection.send(content[start : start + 2**18])

    async with await anyio.connect_tcp("127.0.0.1", port) as connection, alongside(upload):
        return int((await connection.receive()).split()[1])


async def test_200_connections_of_which_a_third_drop(serve, caplog):
    rng, outcomes = random.Random(8), Counter()
    stages = ["in the head", "in the body", "waiting", "later"]
    drops = [rng.choice(stages) if number % 3 == 0 else None for number in range(200)]
    released = anyio.Event()

    async def client(drop, stream, pause):
        content = json.dumps({"prompt": [1], "max_tokens": 3, "stream": stream}).encode()
        request = head(len(content)) + content
        async with await anyio.connect_tcp("127.0.0.1", server.port) as connection:
            await connection.send(request[: {"in the head": 30, "in the body": -5}.get(drop)])
            if drop:
                if drop == "later":
                    await released.wait()
                await anyio.sleep(pause)
                outcomes["dropped"] += 1
                return
            status, text = await answer(connection)
        if status == 200:
            assert b"".join(re.findall(rb'"text":"(\w*)"', text)) == b"ABC"
        outcomes[status] += 1

    async with serve(Script(tokens=list(b"ABC"), fault="hold")) as server:
        with anyio.fail_after(120):
            async with anyio.create_task_group() as tasks:
                for drop in drops:
                    tasks.start_soon(client, drop, rng.random() < 0.5, rng.random() * 0.3)
                while outcomes.total() < len(drops):
                    assert (await server.http.get("/health")).status_code == 200
                    if outcomes[429]:  # the queue has been full
                        server.workers.release()
                        released.set()
                    await anyio.sleep(0.02)
        await eventually(lambda: server.service.open_requests == 0 and not server.engine._supervisor._replies)
    assert outcomes.keys() == {200, 429, "dropped"}
    assert outcomes[200] + outcomes[429] == drops.count(None)
    assert caplog.messages == []


async def test_large_bodies_share_a_room_that_small_ones_do_not_need(serve_nothing, monkeypatch):
    monkeypatch.setattr(body, "ROOM_BYTES", 2**20)
    room = body.BodyMemory(reads_images=lambda: False)
    monkeypatch.setattr(body, "BodyMemory", lambda reads_images: room)
    large = b'{"prompt": "%b"}' % (b"a" * 600_000)
    async with serve_nothing() as server:
        async with await anyio.connect_tcp("127.0.0.1", server.port) as slow:
            await slow.send(head(2**21) + b" " * 2**20)
            await eventually(lambda: room.taken == 2**20)
            assert await post(server.port, large) == 429
            assert await post(server.port, b'{"prompt": "a"}') == 503
        await eventually(lambda: server.service.open_requests == 0)
        assert [await post(server.port, large) for _ in range(3)] == [503] * 3
        assert await post(server.port, b'{"prompt": [%b1]}' % (b"1," * 20_000)) == 429


@pytest.mark.parametrize("clients", [1, pytest.param(64, marks=pytest.mark.verify)])
async def test_bad_bodies_are_refused_in_bounded_memory(tiny_gguf, tmp_path, clients):
    def peak_mib():
        return (
            int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) >> 10
        )

    async def send(content):
        statuses[await post(port, content)] += 1

    workers = scripted_worker.Workers(tmp_path)
    with commands.start(commands.scripted(workers), tiny_gguf, "--port", 0) as server:
        port = int(server.wait_for(r"ready: .*:(\d+)/v1")[1])
        before = peak_mib()
        for unit, size, status in [
            (b" ", body.MAX_BYTES + 1, 413),
            (b"[", body.MAX_BYTES, 400),
            (b"[],", body.MAX_BYTES, 413),  # decoded, this would take 700 MiB
        ]:
            content, statuses = unit * (size // len(unit)), Counter()
            async with anyio.create_task_group() as tasks:
                for _ in range(clients):
                    tasks.start_soon(send, content)
            print(
                f"{clients} bodies of {unit}: {dict(statuses)}, the peak is up by {peak_mib() - before} MiB"
            )
            assert statuses.keys() - {429} == {status}
        assert peak_mib() - before < min(clients * 32, body.ROOM_BYTES >> 20) + 200
        assert await post(port, b'{"prompt": [1], "max_tokens": 1}') == 200
