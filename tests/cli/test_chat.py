import itertools
import os
import pty
import select
import signal
import subprocess
import time
import unicodedata

import pytest

from strata.cli.arguments import DEFAULT_MODEL, parse_tools
from strata.cli.console import harmless
from strata.cli.typed_history import history_path, read_typed
from tests.support import chat_models, commands
from tests.support.scripted_worker import Script

PLAIN = ["--spec", 0, "--conversation-cache-mib", 0, "--prefill", 512]


@pytest.fixture
def model(tmp_path):
    return chat_models.write(tmp_path)


def last_prompt(workers):
    """The bytes among the ids of the latest request's prompt."""
    ids = {}
    for window in workers.windows():
        for segment in window.segments if window.prompt else []:
            ids = {at: token for at, token in ids.items() if at < segment.start}
            ids |= dict(enumerate(segment.tokens, segment.start))
    return bytes(token for token in ids.values() if token < 256)


def test_no_control_character_is_left():
    text = harmless("".join(map(chr, range(0x3000))))
    assert {mark for mark in text if unicodedata.category(mark) == "Cc"} == {"\t", "\n"}
    assert harmless("a\x1b]0;b\x07\x9b\u202e\r\n鬱\t") == "a\\x1b]0;b\\x07\\x9b\\u202e\n鬱\t"


def test_piped_lines_are_turns_and_old_ones_give_way(workers, model):
    workers.rewrite(Script(tokens=[*b"hm</think>Z\x1b[2J", chat_models.END]))
    lines = f"\ufeffQ1\r\n\nQ2\nQ3\nQ4\nQ5\n{'Q' * 200}"
    flags = ["--max-context", 128, "--temperature", 0.5, *PLAIN]
    result = commands.run(commands.scripted(workers, "main"), "chat", model, *flags, input=lines)
    assert (result.returncode, result.stdout) == (2, "Z\\x1b[2J\n" * 5), result.stderr
    assert result.stderr.splitlines().count("hm") == 5
    assert "the context is nearly full: forgetting the first" in result.stderr
    assert "exceeds the available context size" in result.stderr.splitlines()[-1]
    assert "\x1b" not in result.stderr
    prompt = last_prompt(workers)
    assert (b"Q1" in prompt, b"Q4" in prompt, b"[hm]Z\x1b[2J" in prompt, b"Q5" in prompt) == (
        False,
        True,
        True,
        True,
    )
    assert workers.windows()[-1].samples[0].sampler.temperature == 0.5


def test_editing_history_commands_and_ctrl_c_at_a_terminal(workers, model):
    workers.rewrite(Script(tokens=[*b"hm</think>ZY", chat_models.END], fault="hold", poison=ord("Z")))
    ours, theirs = pty.openpty()
    screen = bytearray()

    def shown(text, times=1):
        def found():
            while select.select([ours], [], [], 0)[0]:
                screen.extend(os.read(ours, 4096))
            assert screen.count(text) >= times or process.poll() is None, screen
            return screen.count(text) >= times

        commands.wait_until(found)

    line = [*commands.scripted(workers, "main"), "chat", *map(str, [model, *PLAIN, "--system", "BE BRIEF"])]
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    prompts = itertools.count(1)

    def type_in(keys):
        shown(b"\x1b[?2004h", next(prompts))  # with which each prompt asks for pastes to be marked
        os.write(ours, keys)

    with subprocess.Popen(line, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        try:
            type_in(b"HALF\x03")
            type_in(b"Q1\r")
            shown(b"\r\n\x1b[0mZ")
            assert b"\x1b[2mh" in screen
            process.send_signal(signal.SIGINT)
            type_in(b"/help\r")
            workers.release()
            type_in(b"2\x1b[DQ\x05\x1b[200~ A\rB\x1b[201~\r")  # the left arrow, Ctrl-E and a paste
            type_in(b"/clera\r")
            prompt = last_prompt(workers)
            assert all(text in prompt for text in (b"BE BRIEF", b"Q1", b"[hm]Z", b"Q2 A\nB"))
            assert not any(text in prompt for text in (b"ZY", b"HALF", b"/help"))
            type_in(b"/clear\r")
            type_in(b"")
            time.sleep(0.3)  # for its history to load
            os.write(ours, b"\x1b[A" * 3 + b"\r")
            shown(b"ZY", 2)
            type_in(b"/bye\r")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert b"starts a new conversation" in screen and b"there is no command /clera" in screen
    prompt = last_prompt(workers)
    assert (b"Q1" in prompt, b"BE BRIEF" in prompt, b"Q2 A\nB" in prompt) == (False, True, True)
    assert "Q1" in read_typed() and history_path().stat().st_mode & 0o777 == 0o600


def test_a_prompt_takes_piped_input_as_its_attachment(workers, model):
    workers.rewrite(Script(tokens=[*b"</think>Z", chat_models.END]))
    chat = [*commands.scripted(workers, "main"), "chat"]
    result = commands.run(chat, model, *PLAIN, "EXPLAIN THIS", input="\ufeffone\r\n/bye\r\n")
    assert (result.returncode, result.stdout) == (0, "Z\n"), result.stderr
    assert b"one\n/bye\n\nEXPLAIN THIS" in last_prompt(workers)
    lone = parse_tools(["chat", "Why is the sky blue?"])
    assert (lone.model, lone.prompt) == (DEFAULT_MODEL, "Why is the sky blue?")
