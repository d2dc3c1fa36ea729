"""Real agent clients from npm, each with an empty home and environment, and aimed only at the local server.

STRATA_VERIFY_CLIENTS may name a folder in which `npm install` has put them already.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.support import commands
from tests.support.live_server import dictated_server, live_server, markup

pytestmark = [pytest.mark.verify, pytest.mark.timeout(900)]

PACKAGES = ["@openai/codex@0.177.3", "opencode-ai@1.19.5", "@anthropic-ai/claude-code@2.1.358"]
PACKAGES += ["ai@7.1.5", "@ai-sdk/openai@4.0.133", "zod@4.6.7"]
ROOT = Path(__file__).parents[2]
SHORT_SYSTEM_PROMPT = "When a tool is required, respond with <|tool_call|> and a JSON list of calls."
CONTEXT = 200_000  # the tiny model has a token for each byte


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    if not (folder := os.environ.get("STRATA_VERIFY_CLIENTS")):
        folder = tmp_path_factory.mktemp("clients")
        install = ["npm", "install", "--ignore-scripts", "--no-audit", "--prefix", folder, *PACKAGES]
        subprocess.run(install, check=True, capture_output=True, timeout=600)
    return Path(folder, "node_modules")


@pytest.fixture
def run(tmp_path):
    (home := tmp_path / "home").mkdir()
    (project := tmp_path / "project").mkdir()

    def run(*command, **variables):
        environment = {"HOME": str(home), "PATH": os.defpath, **variables}
        return subprocess.run(
            command,
            cwd=project,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )

    return run


QUIET_CODEX = [
    *("check_for_update_on_startup=false", "analytics.enabled=false", "feedback.enabled=false"),
    *('otel.metrics_exporter="none"', "features.plugins=false", "features.apps=false"),
]
QUIET_OPENCODE = {
    **{
        f"OPENCODE_DISABLE_{name}": "1"
        for name in ("MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "AUTOUPDATE")
    },
    "npm_config_offline": "true",
}
VERCEL = """
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const model = createOpenAI({ baseURL: process.argv[2], apiKey: "unused" })("any");
const tools = { read: tool({ inputSchema: z.object({ path: z.string() }), execute: () => "marmalade" }) };
const messages = [{ role: "user", content: "Read it." }];
const first = await generateText({ model, tools, messages, stopWhen: stepCountIs(3) });
messages.push(...first.steps.flatMap((step) => step.response.messages), { role: "user", content: "Again." });
const second = streamText({ model, tools, messages, stopWhen: stepCountIs(3) });
console.log(JSON.stringify([first.text, await second.text]));
"""


def codex(run, modules, url, context, prompt, *more):
    settings = [
        'model="strata"',
        'model_provider="strata"',
        f'model_providers.strata={{name="Strata", base_url="{url}/v1", wire_api="responses"}}',
        f"model_context_window={context}",
        'web_search="disabled"',
        *QUIET_CODEX,
        *more,
    ]
    flags = [word for setting in settings for word in ("-c", setting)]
    program = [shutil.which("node"), modules / "@openai/codex/bin/codex.js"]
    return run(*program, "exec", "--skip-git-repo-check", *flags, prompt)


def claude_code(run, modules, url, context, prompt, *more):
    return run(
        modules / "@anthropic-ai/claude-code-linux-x64/claude",
        *more,
        *("--allowedTools", "Read", "--print", prompt),
        ANTHROPIC_BASE_URL=url,
        ANTHROPIC_AUTH_TOKEN="unused",
        ANTHROPIC_MODEL="strata",
        CLAUDE_CODE_MAX_CONTEXT_TOKENS=str(context),
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        DISABLE_AUTOUPDATER="1",
    )


def opencode(run, modules, url, context, prompt):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1"},
        "models": {"strata": {"limit": {"context": context, "output": 8192}}},
    }
    settings = {"provider": {"strata": provider}, "model": "strata/strata", "enabled_providers": ["strata"]}
    return run(
        modules / "opencode-linux-x64-baseline/bin/opencode",
        *("run", "--pure", prompt),
        OPENCODE_CONFIG_CONTENT=json.dumps(settings | {"autoupdate": False, "share": "disabled"}),
        **QUIET_OPENCODE,
    )


@pytest.mark.parametrize(
    ("client", "tool", "parameter", "value"),
    [
        (codex, "exec_command", "cmd", "cat {}"),
        (claude_code, "Read", "file_path", "{}"),
        (opencode, "read", "filePath", "{}"),
    ],
    ids=["codex", "claude code", "opencode"],
)
def test_a_client_runs_a_dictated_call_and_ends_its_turn(
    run, modules, tmp_path, caplog, client, tool, parameter, value
):
    (note := tmp_path / "project" / "note.txt").write_text("marmalade\n")
    with dictated_server(tmp_path, max_context=CONTEXT) as server:

        def dictate(messages):
            results = [message["content"] for message in messages if message["role"] == "tool"]
            if not server.asked[-1][1]["tools"]:  # for a title, perhaps while the turn runs
                return
            reply = "It is read." if results else markup(tool, **{parameter: value.format(note)})
            server.say("plan</think>\n\n" * server.prompt().endswith("<think>\n") + reply)

        server.before_chat = dictate
        result = client(run, modules, server.url, CONTEXT, "Read note.txt.")
        assert result.returncode == 0, result.stdout + result.stderr
    assert "It is read." in result.stdout, result.stdout + result.stderr
    *_, (messages, _) = (asked for asked in server.asked if asked[1]["tools"])
    (call,) = [message for message in messages if message.get("tool_calls")]
    (answer,) = [message for message in messages if message["role"] == "tool"]
    assert (call["reasoning_content"], call["tool_calls"][0]["id"]) == ("plan", answer["tool_call_id"])
    assert "marmalade" in answer["content"]
    assert "ignoring request fields" not in caplog.text
    print([(turn.done.prompt_tokens, turn.done.cached_tokens) for turn in server.service.recent if turn.done])


@pytest.mark.parametrize("client", ["claude", "codex", "opencode"])
def test_a_launched_agent_completes_a_turn(run, modules, tmp_path, client):
    program, words, variables = {
        "claude": ("@anthropic-ai/claude-code-linux-x64/claude", ["--print"], {"DISABLE_AUTOUPDATER": "1"}),
        "codex": (
            "@openai/codex/bin/codex.js",
            [*(f"--config={each}" for each in QUIET_CODEX), "exec", "--skip-git-repo-check"],
            {},
        ),
        "opencode": ("opencode-linux-x64-baseline/bin/opencode", ["run", "--pure"], QUIET_OPENCODE),
    }[client]
    (folder := tmp_path / "bin").mkdir()
    (folder / client).symlink_to(modules / program)
    (folder / "node").symlink_to(shutil.which("node"))
    with dictated_server(
        tmp_path, "plain", max_context=CONTEXT, keys=("secret",), alias="o/m:Q8_0"
    ) as server:
        server.say("It is done.")
        line = [*commands.STRATA, "launch", client, "--url", server.url, "--", *words, "Hello."]
        result = run(*line, PATH=f"{folder}:{os.defpath}", STRATA_API_KEY="secret", **variables)
    assert result.returncode == 0 and "It is done." in result.stdout, result.stdout + result.stderr


def test_the_vercel_ai_sdk_holds_two_turns_with_a_tool(run, modules, tmp_path):
    (tmp_path / "node_modules").symlink_to(modules)
    (program := tmp_path / "turns.mjs").write_text(VERCEL)
    with dictated_server(tmp_path) as server:

        def dictate(messages):
            reply = "It is read." if messages[-1]["role"] == "tool" else markup("read", path="p")
            server.say("plan</think>\n\n" * server.prompt().endswith("<think>\n") + reply)

        server.before_chat = dictate
        result = run(shutil.which("node"), program, f"{server.url}/v1")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == ["It is read."] * 2
    messages, _ = server.asked[-1]
    assert [each["role"] for each in messages] == [
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
        "assistant",
        "tool",
    ]
    assert messages[3]["content"] == "It is read."


@pytest.mark.parametrize(
    ("client", "words"),
    [(codex, "ran out of room"), (claude_code, "Prompt is too long")],
    ids=["codex", "claude code"],
)
def test_a_client_recognises_an_overflow(run, modules, tmp_path, client, words):
    with dictated_server(tmp_path, max_context=512) as server:
        result = client(run, modules, server.url, CONTEXT, "Hello.")
    assert words in result.stdout + result.stderr


def test_codex_gets_an_answer_from_granite(run, modules, tmp_path, real_model):
    """Its own settings shorten its prompt, which two cores would need minutes for."""
    (instructions := tmp_path / "instructions.md").write_text("Answer in one short sentence.")
    features = ["shell_tool", "unified_exec", "multi_agent", "goals", "view_image"]
    shorter = [f'model_instructions_file="{instructions}"', *(f"features.{name}=false" for name in features)]
    shorter += ["skills.include_instructions=false", "include_permissions_instructions=false"]
    shorter += ["tools.experimental_request_user_input.enabled=false", "include_environment_context=false"]
    with live_server(real_model("granite", "Q8_0"), max_context=8192) as server:
        server.service.defaults = {"temperature": 0, "max_tokens": 100}
        result = codex(run, modules, server.url, 8192, "What is the capital of France?", *shorter)
    assert result.returncode == 0, result.stderr
    assert "Paris" in result.stdout
    print(result.stdout, [turn.prompt_tokens for turn in server.service.recent])


def test_make_serve_gives_claude_code_a_tool_turn_with_granite(run, modules, tmp_path):
    """The README's command, with nothing dictated. The client's own flags shorten its prompt."""
    (tmp_path / "project" / "note.txt").write_text("The password is marmalade.\n")
    flags = "FLAGS=--port 0 --max-context 65536 --temperature 0"
    with (log := tmp_path / "log").open("w") as sink:
        server = subprocess.Popen(["make", "serve", flags], cwd=ROOT, stderr=sink, start_new_session=True)
    try:
        while "ready:" not in log.read_text():  # until the test's own timeout
            assert server.poll() is None, log.read_text()
            time.sleep(0.5)
        url = re.search(r"ready:.*(http://[\d.:]+)/", log.read_text())[1]
        shorter = ["--bare", "--tools", "Read", "--system-prompt", SHORT_SYSTEM_PROMPT]
        prompt = "Call the Read tool with the file_path note.txt."
        result = claude_code(
            run, modules, url, 65536, prompt, *shorter, "--verbose", "--output-format", "json"
        )
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait(60)
    assert result.returncode == 0, result.stdout + result.stderr
    events = json.loads(result.stdout)
    blocks = [block for event in events if "message" in event for block in event["message"]["content"]]
    call = next(block for block in blocks if block["type"] == "tool_use")
    answer = next(block for block in blocks if block["type"] == "tool_result")
    assert call["name"] == "Read" and call["input"]["file_path"].endswith("note.txt")
    assert answer["tool_use_id"] == call["id"] and "marmalade" in answer["content"]
    print(events[-1]["result"])
