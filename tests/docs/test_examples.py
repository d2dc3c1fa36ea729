"""Runs the examples as the pages have them, with only the server's address changed."""

import json
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.docs.manual import ADDRESS, blocks, commands, every
from tests.support.live_server import dictated_server, question

ANSWER = "Air scatters blue light."
PROGRAMS = [case for case in every(blocks, "python") if "Engine.open(" in case.values[0]]
SNIPPETS = [case for case in every(blocks, "python") if ADDRESS in case.values[0]]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with dictated_server(tmp_path_factory.mktemp("dictated"), "plain") as server:
        server.say(ANSWER)
        yield server


def redirected(text, server):
    """Fails on any other address, so that no example can reach beyond the test's own server."""
    assert set(re.findall(r"\w+://([^/\s\"']+)", text)) == {ADDRESS}
    return text.replace(f"http://{ADDRESS}", server.url)


def test_no_python_example_is_left_out():
    """tests/models/test_extending.py runs that page's."""
    run = {case.id for case in PROGRAMS + SNIPPETS}
    assert {case.id for case in every(blocks, "python") if not case.id.startswith("extending")} == run


@pytest.mark.parametrize("code", PROGRAMS)
def test_a_library_program_answers(code, tiny_gguf):
    assert "sys.argv[1]" in code
    run = subprocess.run([sys.executable, "-c", code, tiny_gguf], capture_output=True, text=True, timeout=200)
    assert (run.returncode, run.stderr) == (0, "")
    assert re.search(
        r"\n\[(stop|length) after \d+ tokens\]\n$|^Advice\(wear='\w+', umbrella=\w+\)\n$", run.stdout
    )


@pytest.mark.parametrize("code", SNIPPETS)
def test_an_sdk_snippet_prints_the_answer(code, server, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    names = {}
    exec(redirected(code, server), names)
    names["client"].close()
    assert capsys.readouterr().out.strip() == ANSWER


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("words", [case for case in every(commands, "curl") if case.values[0][1:]])
def test_curl_gets_its_answer(words, server):
    arguments = redirected("\n".join(words[1:]), server).split("\n")
    line = ["curl", "--disable", "--noproxy", "*", "--silent", "--fail-with-body", *arguments]
    run = subprocess.run(line, capture_output=True, text=True, timeout=60)
    assert run.returncode == 0, run.stdout
    assert (ANSWER if "-d" in words else '"status":"ok"') in run.stdout


def test_each_client_is_pointed_at_its_protocol(server):
    page = "docs/clients.md"
    claude = dict(words[1].split("=", 1) for words in commands(page, "export"))
    (codex,) = map(tomllib.loads, blocks(page, "toml"))
    (opencode,) = map(json.loads, blocks(page, "json"))
    provider, model = opencode["model"].split("/")
    assert model in opencode["provider"][provider]["models"]
    codex = codex["model_providers"][codex["model_provider"]]
    for route, url in {  # with the path that the client adds
        "/v1/messages": claude["ANTHROPIC_BASE_URL"] + "/v1/messages",
        "/v1/responses": f"{codex['base_url']}/{codex['wire_api']}",
        "/v1/chat/completions": opencode["provider"][provider]["options"]["baseURL"] + "/chat/completions",
    }.items():
        assert ANSWER in server.http.post(redirected(url, server), json=question(route)).text
