"""A server with several listed models, and the commands that are its clients."""

import json
import os
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from tests.support import chat_models, commands, tiny_model
from tests.support.real_models import real_model
from tests.support.scripted_worker import Script

pytestmark = pytest.mark.long


@contextmanager
def serving(command, folder, models, top=""):
    tables = "".join(f'[models.{name}]\nmodel = "{path}"\n{more}\n' for name, (path, more) in models.items())
    (config := folder / "config.toml").write_text(f"port = 0\n{top}\n{tables}")
    with commands.start(command, "--config", config) as server:
        server.url = server.wait_for(r"ready: .* at (\S+)/v1\n")[1]
        with httpx.Client(base_url=server.url, timeout=280, trust_env=False) as server.http:
            yield server
        assert server.stop(signal.SIGTERM) == 0
        assert "Traceback" not in server.output


@pytest.fixture
def server(workers, tmp_path):
    workers.rewrite(Script(tokens=[*b"hm</think>Z", chat_models.END]))
    models = {
        "a": (chat_models.write(tmp_path), "max-context = 512\ntemperature = 0.25"),
        "b": (tiny_model.write(tmp_path / "b.gguf"), "max-context = 300"),
        "gone": ("gone.gguf", ""),
    }
    with serving(commands.scripted(workers), tmp_path, models) as server:
        yield server


def test_a_name_switches_and_the_routes_load_and_unload(server, workers):
    http, hi = server.http, [{"role": "user", "content": "hi"}]

    def answering(name, route="/v1/chat/completions"):
        return http.post(route, json={"model": name, "messages": hi, "input": "hi", "max_tokens": 2}).json()[
            "model"
        ]

    def states():
        return [(each["id"], each["status"]["value"]) for each in http.get("/v1/models").json()["data"]]

    assert states() == [("a", "loaded"), ("b", "unloaded"), ("gone", "unloaded")]
    assert answering("gpt-4") == "a" and workers.windows()[-1].samples[0].sampler.temperature == 0.25
    assert [answering("B", "/v1/messages"), answering("gpt-4")] == ["b", "b"]
    assert workers.windows()[-1].samples[0].sampler.temperature != 0.25
    assert (states()[:2], http.get("/health").json()["max_context"]) == (
        [("b", "loaded"), ("a", "unloaded")],
        300,
    )

    failed = http.post("/v1/completions", json={"model": "gone", "prompt": "x"})
    assert failed.status_code == 503 and "gone.gguf does not exist" in failed.text
    assert answering(None, "/v1/responses") == "b"
    assert http.post("/models/load", json={"model": "nope"}).status_code == 404
    assert http.post("/models/unload", json={"model": "b"}).json() == {"success": True}
    assert not any(os.path.exists(f"/proc/{pid}") for pid in workers.pids())  # noqa: PTH110
    assert http.get("/health").json()["status"] == "unloaded" and dict(states())["b"] == "unloaded"
    assert all(http.get(path).status_code == 200 for path in ("/props", "/slots", "/monitor"))
    assert http.post("/models/load", json={"model": "a"}).json()["success"] and states()[0] == ("a", "loaded")
    ended = re.findall(
        r'request_success_total\{.*"length",model_name="(\w)"\} (\d)', http.get("/metrics").text
    )
    assert ended == [("a", "1"), ("b", "2")]
    assert re.search(
        r"(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d POST /models/load 404 \S+ reason='no such model", server.output
    )


def test_chat_and_launch_use_the_running_server(server, tmp_path):
    asked = commands.run(
        commands.STRATA, "chat", "--url", server.url, "Sum up", "--system", "S", input="a\nb\n"
    )
    assert (asked.returncode, asked.stdout, asked.stderr) == (0, "Z\n", "hm\n")
    lines = commands.run(commands.STRATA, "chat", "--url", server.url, input=f"Q1\nQ2\n{'Q' * 900}")
    assert (lines.returncode, lines.stdout) == (
        2,
        "Z\nZ\n",
    ) and "exceeds the available context" in lines.stderr

    (tmp_path / "home").mkdir()
    shows = f"#!{sys.executable}\nimport json, os, sys\n"
    shows += "print(json.dumps([sys.argv[1:], dict(os.environ)]))\nexit(7)"
    environment = {
        "PATH": str(tmp_path),
        "HOME": str(tmp_path / "home"),
        "ANTHROPIC_API_KEY": "real",
        "STRATA_API_KEY": "k",
    }
    seen = {}
    for client in "claude", "codex", "opencode":
        (tmp_path / client).write_text(shows)
        (tmp_path / client).chmod(0o755)
        flags = ["--url", server.url, "--model", "b", "--", "-c", "own"]
        result = commands.run(commands.STRATA, "launch", client, *flags, env=environment)
        assert result.returncode == 7, result.stderr
        seen[client] = json.loads(result.stdout)
        assert seen[client][0][-2:] == ["-c", "own"]
    variables = seen["claude"][1]
    assert (variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"], variables["ANTHROPIC_AUTH_TOKEN"]) == ("300", "k")
    assert "ANTHROPIC_API_KEY" not in variables
    assert {"model_context_window=300", 'model="b"'} <= set(seen["codex"][0])
    config = json.loads(seen["opencode"][1]["OPENCODE_CONFIG_CONTENT"])
    assert config["provider"]["strata"]["models"]["b"]["limit"]["context"] == 300
    assert not list((tmp_path / "home").iterdir())


def test_without_a_server_or_the_client_there_is_one_line(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = commands.run(
            commands.STRATA, "chat", "--url", f"127.0.0.1:{closed.getsockname()[1]}", input=""
        )
    assert result.returncode == 1 and re.fullmatch(
        r".*no server answers at .*; start strata-serve.*\n", result.stderr
    )
    result = commands.run(commands.STRATA, "launch", "codex", env={"PATH": str(tmp_path)})
    assert result.returncode == 2 and "npm install -g @openai/codex" in result.stderr


def switch_under_load(folder, first, second):
    """Each model's answers are those that it gave alone, and its long conversation is found again."""
    models = {"a": (first, ""), "b": (second, "")}
    with serving(commands.STRATA_SERVE, folder, models, 'device = "cpu"\nmax-context = 2048') as server:

        def ask(name, prompt):
            fields = {"model": name, "prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
            reply = server.http.post("/v1/completions", json=fields | {"return_token_ids": True}).json()
            assert reply["model"] == name
            return reply["choices"][0]["token_ids"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        long, short = [token % 200 + 5 for token in range(1200)], [9, 8, 7]
        alone = {name: (ask(name, short)[0], ask(name, long)[0]) for name in "ab"}
        assert alone["a"] != alone["b"]
        with ThreadPoolExecutor(6) as pool:
            names = "abbaabab" * 3
            assert list(pool.map(lambda name: ask(name, short)[0], names)) == [
                alone[name][0] for name in names
            ]
        for name in "ab":
            assert ask(name, long + alone[name][1] + [5])[1] >= len(long)
        assert server.output.count("unloading ") >= 4


def test_two_tiny_models_switch_under_load(tmp_path, tiny_gguf):
    switch_under_load(tmp_path, tiny_gguf, tiny_model.write(tmp_path / "dense.gguf", "llama"))


@pytest.mark.verify
@pytest.mark.timeout(900)
def test_granite_and_smollm2_switch_under_load(tmp_path):
    switch_under_load(tmp_path, real_model("granite", "Q8_0"), real_model("smollm2", "Q8_0"))
