"""A server whose stderr is full, closed or missing."""

import fcntl
import os
import re
import signal
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress

import httpx
import openai
import pytest

from strata.cli.stderr import QueuedWriter
from tests.support import commands
from tests.support.engines import is_running
from tests.support.scripted_worker import Script

pytestmark = pytest.mark.long


@pytest.mark.parametrize("blocking", [True, False])
def test_every_line_arrives_whole_and_in_order_or_is_counted(blocking):
    reading, writing = os.pipe()
    os.set_blocking(writing, blocking)
    with os.fdopen(reading) as pipe:
        writer = QueuedWriter(writing, most_bytes=10_000)
        for number in range(20_000):
            print("line", number, file=writer)
        lines, expected = [], 0
        while expected < 20_000:
            lines.append(line := pipe.readline())
            if dropped := re.match(r"warning: (\d+) lines of this log were dropped", line):
                expected += int(dropped[1])
            else:
                assert line == f"line {expected}\n"
                expected += 1
        print("the end \udc80", file=writer)
        writer.close()
        os.close(writing)
        assert (expected, pipe.read()) == (20_000, "the end \\udc80\n")
    assert len(lines) < 10_000


def test_lines_that_a_full_disk_refused_are_counted_once_it_has_room(tmp_path):
    with open("/dev/full", "wb") as full, (tmp_path / "log").open("wb") as roomy:  # noqa: PTH123
        before = set(threading.enumerate())
        with QueuedWriter(full.fileno()) as writer:
            (thread,) = set(threading.enumerate()) - before
            for _ in range(100):
                print("early", file=writer)
            thread.join(0.1)
            os.dup2(roomy.fileno(), full.fileno())
            print("late", file=writer)
    text = (tmp_path / "log").read_text()
    assert sum(map(int, re.findall(r"(\d+) lines", text))) + text.count("early") == 100
    assert text.endswith("late\n")


@contextmanager
def server_whose_output_is(kind, command, model):
    """The process, and a client of it once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    reading, writing = os.pipe()
    line = [*command, str(model), "--port", str(port), "--drain-timeout", "1000"]
    if kind == "a full pipe":
        os.write(writing, bytes(fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ)))
    elif kind == "missing":
        line = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *line]
    with (
        os.fdopen(reading) as pipe,
        subprocess.Popen(line, stdout=writing, stderr=writing) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
    ):
        os.close(writing)
        if kind == "a closed pipe":
            pipe.close()

        def is_ready():
            assert process.poll() is None
            with suppress(httpx.ConnectError):
                return http.get("/health").status_code == 200

        try:
            commands.wait_until(is_ready)
            yield process, http
        finally:
            process.kill()


@pytest.mark.parametrize("kind", ["a full pipe", "a closed pipe", "missing"])
def test_it_serves_recovers_drains_and_exits_with_0(workers, tiny_gguf, kind):
    """The first worker prints as it dies, and that is relayed to the log too."""
    workers.rewrite(Script(fault="exit"), Script(tokens=list(b"ABC"), fault="hold", at=1))
    with server_whose_output_is(kind, commands.scripted(workers), tiny_gguf) as (process, http):
        assert {http.get("/v1/models").status_code for _ in range(100)} == {200}
        with http.stream(
            "POST", "/v1/completions", json={"prompt": [1], "max_tokens": 3, "stream": True}
        ) as stream:
            commands.wait_until(lambda: len(workers.windows()) == 3)
            process.send_signal(signal.SIGTERM)
            commands.wait_until(lambda: http.get("/health").json()["status"] == "stopping")
            workers.release()
            assert re.findall(r'"text":"(\w)"', stream.read().decode()) == list("ABC")
        assert process.wait(60) == 0


def dying(workers):
    """`strata-serve` with a bug in its scheduler."""
    *python, source = commands.scripted(workers)
    return [
        *python,
        f"import strata.engine.scheduling.scheduler as s; s.Scheduler.record = lambda *_: 1 / 0\n{source}",
    ]


@pytest.mark.parametrize("kind", ["a full pipe", "a closed pipe"])
def test_a_dead_engine_ends_the_process_though_nobody_takes_its_last_words(workers, tiny_gguf, kind):
    with server_whose_output_is(kind, dying(workers), tiny_gguf) as (process, http):
        assert http.post("/v1/completions", json={"prompt": [1]}).status_code == 503
        assert process.wait(60) == 1


def test_a_dead_engine_answers_the_open_requests_and_exits_with_1(workers, tiny_gguf):
    workers.rewrite(Script(fault="hold"))
    with commands.start(dying(workers), tiny_gguf, "--port", 0) as server, server.client() as client:
        streams = [client.completions.create(model="m", prompt=[1], stream=True) for _ in range(6)]
        workers.release()
        for stream in streams:
            with pytest.raises(openai.APIError, match="the engine stopped on an internal error"):
                list(stream)
        assert server.process.wait(60) == 1
        assert server.output.splitlines()[-1].startswith(
            "strata-serve: error: the engine stopped on an internal"
        )
    assert not is_running(workers.pids()[0])
