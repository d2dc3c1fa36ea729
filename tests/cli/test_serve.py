import os
import signal
import socket
from pathlib import Path

import httpx
import openai
import pytest

from strata.cli.main import serve_main
from tests.support import commands
from tests.support.scripted_worker import Script


def test_health_answers_while_the_model_loads(workers, tiny_gguf):
    workers.rewrite(Script(fault="hold", at="load"))
    with commands.start(commands.scripted(workers), tiny_gguf, "--port", 0) as server:
        url = server.wait_for(r"listening on (http://127\.0\.0\.1:\d+) ")[1]
        loading = httpx.get(f"{url}/health", trust_env=False)
        assert (loading.status_code, loading.json()["reason"]) == (503, "kernels 100%")
        workers.release()
        server.wait_for("ready: ")
        assert httpx.get(f"{url}/health", trust_env=False).status_code == 200


def test_the_flags_reach_the_guards_and_the_engine_and_no_key_leaks(workers, tiny_gguf):
    flags = [
        "--port",
        0,
        "--temperature",
        0.25,
        "--top-k",
        3,
        "--reasoning-effort",
        "low",
        "--idle-unload",
        0.3,
    ]
    flags += ["--allowed-host", "box.example", "--cors-origin", "http://page.example"]
    environment = os.environ | {"STRATA_API_KEY": "first-secret,second-secret"}
    workers.rewrite(Script(fault="hold", at="load"))
    with commands.start(commands.scripted(workers), tiny_gguf, *flags, env=environment) as server:
        url = server.wait_for(r"listening on (\S+) ")[1]
        assert b"secret" not in Path(f"/proc/{workers.pids()[0]}/environ").read_bytes()
        workers.release()
        server.wait_for("warning: --reasoning-effort has no effect(?s:.*)ready: ")
        headers = {"x-api-key": "second-secret", "host": "box.example", "origin": "http://page.example"}
        with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as http:
            commands.wait_until(lambda: http.get("/health").json()["status"] == "unloaded")
            assert http.get("/health").status_code == 200
            assert http.get("/props").json()["is_sleeping"]
            assert http.get("/props", headers={"x-api-key": "wrong-secret"}).status_code == 401
            assert http.get("/props", headers={"host": "other.example"}).status_code == 403
            response = http.post("/v1/completions", json={"prompt": [1], "max_tokens": 1, "top_k": 5})
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (
            200,
            headers["origin"],
        )
        sampler = workers.windows()[-1].samples[0].sampler
        assert (sampler.temperature, sampler.top_k) == (0.25, 5)
        assert server.stop(signal.SIGTERM) == 0
        assert "sampling: temperature=0.25 top_k=3 top_p=0.8 min_p=0 " in server.output
        assert "GET /props 401" in server.output
        assert "secret" not in server.output


def test_a_port_in_use_is_found_before_the_model_is_looked_at(refused):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: the port is in use" in refused(serve_main, "missing.gguf", "--port", port)


@pytest.mark.parametrize("damage", ["missing", "truncated", "text"])
def test_a_bad_model_gets_one_line_that_names_it(tiny_gguf, tmp_path, damage):
    path = tmp_path / f"{damage}.gguf"
    if damage != "missing":
        path.write_bytes(
            tiny_gguf.read_bytes()[:-100] if damage == "truncated" else b"<html>Not found</html>"
        )
    result = commands.run(commands.STRATA_SERVE, path, "--port", 0)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert line.startswith("strata-serve: error: ")
    assert str(path) in line


def test_a_signal_while_loading_leaves_nothing_behind(workers, tiny_gguf):
    workers.rewrite(Script(fault="stall", at="load"))
    with commands.start(commands.scripted(workers), tiny_gguf, "--port", 0) as server:
        server.wait_for("building kernels")
        assert server.stop(signal.SIGINT) == 0
        assert "Traceback" not in server.output
    assert not Path(f"/proc/{workers.pids()[0]}").exists()


@pytest.mark.parametrize(
    ("numbers", "seconds"),
    [([signal.SIGINT], 1000), ([signal.SIGTERM], 0.2), ([signal.SIGTERM, signal.SIGTERM], 1000)],
    ids=["SIGINT", "SIGTERM past its timeout", "a second SIGTERM"],
)
def test_a_signal_ends_open_requests_and_frees_the_port(workers, tiny_gguf, numbers, seconds):
    workers.rewrite(Script(fault="stall", at=1))
    flags = ["--port", 0, "--drain-timeout", seconds, "--window-timeout", 1000]
    with commands.start(commands.scripted(workers), tiny_gguf, *flags) as server, server.client() as client:
        address = ("127.0.0.1", client.base_url.port)
        with socket.create_connection(address) as unfinished, socket.create_connection(address):
            unfinished.sendall(
                b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
            )
            stream = client.completions.create(model="m", prompt=[1], stream=True)
            next(stream)
            for number in numbers[:-1]:
                server.process.send_signal(number)
                server.wait_for("stopping once")
            assert server.stop(numbers[-1]) == 0
        with pytest.raises(openai.APIError, match="closed"):
            next(stream)
        draining = f"stopping once the open requests have ended, or in {seconds:g} s"
        said = [line for line in server.output.splitlines() if " POST /v1/completions " not in line]
        assert said[-1].startswith(draining if signal.SIGTERM in numbers else "ready: ")
    assert not Path(f"/proc/{workers.pids()[0]}").exists()
    socket.create_server(address).close()


def test_sigterm_finishes_open_requests_and_refuses_new_ones(workers, tiny_gguf):
    workers.rewrite(Script(tokens=[65, 66, 67], fault="hold", at=1))
    request = {"model": "m", "prompt": [1], "max_tokens": 3}
    with (
        commands.start(commands.scripted(workers), tiny_gguf, "--port", 0, "--drain-timeout", 1000) as server,
        server.client() as client,
    ):
        running, queued = (client.completions.create(**request, stream=True) for _ in range(2))
        server.process.send_signal(signal.SIGTERM)
        server.wait_for("stopping once")
        health = httpx.get(str(client.base_url.join("/health")), trust_env=False)
        assert (health.status_code, health.json()["status"]) == (503, "stopping")
        with pytest.raises(openai.InternalServerError, match="the server is stopping") as caught:
            client.completions.create(**request)
        assert caught.value.status_code == 503

        workers.release()
        for stream in running, queued:
            assert "".join(chunk.choices[0].text for chunk in stream) == "ABC"
        assert server.process.wait(60) == 0
    assert not Path(f"/proc/{workers.pids()[0]}").exists()


def test_strata_with_serve_serves_and_has_nothing_to_drain_when_idle(workers, tiny_gguf):
    flags = ["--serve", "--native", tiny_gguf, "--port", 0, "--drain-timeout", 1000]
    with commands.start(commands.scripted(workers, "main"), *flags) as server, server.client() as client:
        assert client.completions.create(model="m", prompt=[1], max_tokens=2).usage.completion_tokens == 2
        assert server.stop(signal.SIGTERM) == 0
