import os
import pty
import select
import signal
import subprocess
import unicodedata

import pytest

from strata.cli.console import harmless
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


def test_at_a_terminal_ctrl_c_ends_a_reply_and_ctrl_d_the_program(workers, model):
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

    line = [*commands.scripted(workers, "main"), "chat", *map(str, [model, *PLAIN])]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(line, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        try:
            shown(b"\n> ")
            process.send_signal(signal.SIGINT)
            shown(b"\n> ", 2)
            os.write(ours, b"Q1\n")
            shown(b"\r\n\x1b[0mZ")
            assert b"\x1b[2mh" in screen
            process.send_signal(signal.SIGINT)
            shown(b"\n> ", 3)
            workers.release()
            os.write(ours, b"Q2\n")
            shown(b"ZY\r\n\r\n> ")
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    prompt = last_prompt(workers)
    assert (b"Q1" in prompt, b"[hm]Z" in prompt, b"ZY" in prompt) == (True, True, False)
