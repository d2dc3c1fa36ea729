"""The manual's command lines and flags, against the real parsers."""

import io
import re
import shlex
from contextlib import redirect_stdout
from functools import cache

import pytest

from strata.cli.arguments import parse_serve, parse_tools
from tests.docs.manual import PAGES, ROOT, blocks, commands, every, spans

FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*[a-z0-9](?![\w-])")
PAGE_OF = dict.fromkeys(
    ["serve", "chat", "launch", "list", "pull", "show", "rm", "bench", "convert"], "docs/cli.md"
) | {"doctor": "docs/doctor.md"}


def parse(program, *words):
    """Raises OptionError if they are refused. Gives what --help or --version prints."""
    with redirect_stdout(io.StringIO()) as printed:
        try:
            if program == "strata-serve" or words[0].startswith("--"):
                parse_serve(words)
            elif words[0] == "serve":
                parse_serve(words[1:])
            else:
                parse_tools(words)
        except SystemExit as end:
            assert not end.code
    return printed.getvalue()


@cache
def flags_of(command):
    listed = re.findall(r"^  (-\S.*?)(?:  |$)", parse("strata", command, "--help"), re.MULTILINE)
    return set(FLAG.findall(" ".join(listed)))


@pytest.mark.parametrize("words", every(commands, "strata|strata-serve"))
def test_a_command_line_is_accepted(words):
    only_named = len(words) <= (2 if words[0] == "strata" else 1)  # as in "see `strata bench`"
    parse(*words, *["--help"] * only_named)


@pytest.mark.parametrize("words", every(commands, "make"))
def test_make_has_the_target_and_the_variables(words):
    makefile = (ROOT / "Makefile").read_text()
    variables = dict(word.split("=", 1) for word in words if "=" in word)
    assert {word for word in words[1:] if "=" not in word} <= set(re.findall(r"(?m)^([\w-]+):", makefile))
    assert variables.keys() <= set(re.findall(r"(\w+) \?=", makefile))
    parse("strata-serve", *shlex.split(variables.get("FLAGS", "")))


@pytest.mark.parametrize("page", PAGES)
def test_the_scripts_exist_and_know_their_flags(page):
    """By their text, since some import torch. Several hand further flags on to Strata."""
    for words in commands(page, r"python3?|\$LLAMA_CPP_PYTHON"):
        if script := re.match(r"(?:-m )?((?:tools|tests)[\w./]+?)(?:\.py)?(?: |$)", " ".join(words[1:])):
            source = (ROOT / f"{script[1].replace('.', '/')}.py").read_text()
            assert set(FLAG.findall(" ".join(words))) <= {*FLAG.findall(source), *flags_of("serve")}, words


@pytest.mark.parametrize("command", PAGE_OF)
def test_every_flag_is_documented(command):
    documented = FLAG.findall(" ".join(spans(PAGE_OF[command])))
    assert flags_of(command) - {"--help", *documented} == set()


@pytest.mark.parametrize("page", PAGES)
def test_every_documented_flag_exists(page):
    """In Strata, in a tool that the page names, or in another program that the page shows with it."""
    known = {flag for command in PAGE_OF for flag in flags_of(command)}
    for tool in set(re.findall(r"tools[./](\w+(?:[./]\w+)?)", PAGES[page])):
        known |= {
            flag
            for path in ROOT.glob(f"tools/{tool.replace('.', '/')}.py")
            for flag in FLAG.findall(path.read_text())
        }
    known |= {*FLAG.findall(" ".join(blocks(page, "sh"))), "--entrypoint"}  # the last is Docker's
    known |= set(FLAG.findall((ROOT / "strata/cli/habits.py").read_text()))
    named = FLAG.findall(" ".join(span for span in spans(page) if span.startswith("--")))
    assert set(named) - known == set()
