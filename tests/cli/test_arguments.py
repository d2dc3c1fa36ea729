"""What the command lines accept, what they refuse, and what `--help` says."""

import re
import sys
import tomllib
from pathlib import Path
from typing import get_args

import pytest

import strata
from strata._options import EngineOptions
from strata._types import Effort
from strata.cli.arguments import DEFAULT_MODEL, parse_serve, parse_tools
from strata.cli.flags import engine_options, reply_options
from strata.cli.main import main, serve_main
from strata.engine.workers.launcher import launch_for
from strata.weights.conversion.convert import QUANTS
from tests.support import commands


def test_the_defaults_serve_granite_on_loopback():
    args = parse_serve([])
    assert (args.model, args.host, args.port) == (DEFAULT_MODEL, "127.0.0.1", 8080)
    assert engine_options(args) == {}


def test_the_model_may_stand_anywhere_or_follow_native():
    for line in "m.gguf --port 0", "--port 0 m.gguf", "--port 0 --native m.gguf":
        assert parse_serve(line.split()).model == "m.gguf"


def test_keys_come_from_the_flag_or_else_the_variable():
    assert not parse_serve([]).api_key
    assert parse_serve([], "a, b").api_key == ["a", "b"]
    assert parse_serve(["--api-key", "c,d", "--api-key", "e"], "a").api_key == ["c", "d", "e"]
    for bad in "", "secret,", "secret word", "secreté":
        for given in ([], bad), (["--api-key", bad], None):
            with pytest.raises(strata.OptionError, match="printable ASCII") as caught:
                parse_serve(*given)
            assert "secret" not in str(caught.value)


def test_hosts_and_origins_are_spelled_as_a_browser_does():
    args = parse_serve(
        ["--allowed-host", "Box.LAN.", "--cors-origin", "HTTPS://A.example:443/,http://b:8080"]
    )
    assert (args.allowed_host, args.cors_origin) == (["box.lan"], ["https://a.example", "http://b:8080"])


def test_the_flags_for_replies_have_the_engines_ranges():
    for flag, least, most in (
        ("--temperature", 0, 100),
        ("--top-p", 0, 1),
        ("--repetition-penalty", 0.01, 100),
    ):
        with pytest.raises(strata.OptionError, match=f"expected a number from {least} to {most}, not '101'"):
            parse_serve([flag, "101"])
    for effort in get_args(Effort):
        assert reply_options(parse_serve(["--reasoning-effort", effort])) == {"reasoning_effort": effort}
    args = parse_serve(["--temperature", "0", "--presence-penalty", "-1.5", "--reasoning-budget", "0"])
    assert reply_options(args) == {"temperature": 0, "presence_penalty": -1.5, "reasoning_budget": 0}


def test_the_last_word_on_the_draft_layer_counts():
    assert engine_options(parse_serve(["--mtp", "d.gguf", "--no-mtp"])) == {"mtp": False}
    assert engine_options(parse_serve(["--no-mtp", "--mtp", "d.gguf"])) == {"mtp": "d.gguf"}


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("a.gguf --native b.gguf", "not both"),
        ("doctor --json", "run `strata doctor`"),
        ("--max-con 5", "unrecognized arguments: --max-con"),
        ("--port 65536", "--port: expected a whole number from 0 to 65535"),
        ("--port", "--port: expected one argument"),
        ("--threads 0", "--threads"),
        ("--max-context 32k", "--max-context"),
        ("--kv q8_0", "--kv: invalid choice"),
        ("--rope-scaling ntk", "--rope-scaling: invalid choice"),
        ("--rope-scale 0.5", "--rope-scale: expected a number from 1 to 1024"),
        ("--rope-scale nan", "--rope-scale"),
        ("--prefill 0", "--prefill: expected auto or"),
        ("--expert-cache all", "--expert-cache"),
        ("--vram-mib 0", "--vram-mib"),
        ("--ram-mib 16G", "--ram-mib: expected a whole number"),
        ("--vram-reserve-mib -1", "--vram-reserve-mib"),
        ("--adapt-every often", "--adapt-every"),
        ("--spec 9", "--spec: expected a whole number from 0 to 8"),
        ("--spec-min-p 1.5", "--spec-min-p: expected a number from 0 to 1"),
        ("--spec-min-p nan", "--spec-min-p"),
        ("--mtp", "--mtp: expected one argument"),
        ("--conversation-cache-mib 8G", "--conversation-cache-mib: expected a whole number"),
        ("--conversation-cache-slots -1", "--conversation-cache-slots"),
        ("--parallel 0", "--parallel: expected a whole number from 1 to 8"),
        ("--window-timeout nan", "--window-timeout"),
        ("--window-timeout soon", "--window-timeout"),
        ("--tokens-file f --max-new 0", "--max-new"),
        ("--greedy", "--greedy applies only to a run with --tokens-file"),
        ("--max-new 16", "--max-new applies only"),
        ("--stats", "--stats applies only"),
        ("--stats-json f", "--stats-json applies only"),
        ("--seed 1", "--seed applies only"),
        ("--tokens-file f --greedy --seed 0", "either --greedy or --seed"),
        ("--tokens-file f --seed 18446744073709551616", "--seed: expected a whole number from 0 to"),
        ("--drain-timeout -1", "--drain-timeout: expected a number of seconds"),
        ("--tokens-file f --drain-timeout 5", "--drain-timeout is for serving"),
        ("--idle-unload 0", "--idle-unload: expected a number from 0.001 to 86400"),
        ("--tokens-file f --idle-unload 5", "--idle-unload is for serving"),
        ("--tokens-file f --temperature 0", "--temperature is for serving"),
        ("--tokens-file f --api-key k", "--api-key is for serving"),
        ("--reasoning-effort some", "--reasoning-effort: invalid choice"),
        ("--reasoning-budget -1", "--reasoning-budget"),
        ("--top-k 0.5", "--top-k"),
        ("--presence-penalty -2.5", "--presence-penalty: expected a number from -2 to 2"),
        ("--allowed-host box:8080", "without a port"),
        ("--cors-origin localhost:3000", "an origin such as"),
        ("--cors-origin http://localhost:3000/chat", "an origin such as"),
        ("--cors-origin null", "an origin such as"),
        ("--tokens-file f --serve", "--serve is for serving"),
        ("--tokens-file f --port 0", "--port is for serving"),
        ("--tokens-file f --host 127.0.0.1", "--host is for serving"),
    ],
)
def test_misuse_of_strata_serve_is_refused_by_flag(line, complaint):
    with pytest.raises(strata.OptionError, match=complaint):
        parse_serve(line.split())


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("m.gguf", "invalid choice"),
        ("serve --prot 1", "unrecognized arguments: --prot; try --port (see strata-serve --help)"),
        ("chat --max_context=9", "; try --max-context (see strata chat --help)"),
        ("chat m --idle-unload 5", "unrecognized arguments"),
        ("bench", "required: MODEL"),
        ("bench m --rep 2", "unrecognized arguments: --rep"),
        ("bench m --repeats 0", "--repeats"),
        ("bench m --prompt 0 --generate 0", "both 0"),
        ("bench m --generate 0 --depth 8", "--depth applies"),
        ("bench m --max-context 512", "need a context of 513"),
        ("convert m --device cpu", "unrecognized arguments"),
        ("doctor m n", "unrecognized arguments: n (see"),
        ("doctor --timeout 0", "--timeout: expected a number of seconds"),
        ("doctor --folder absent", "--folder absent is not a folder"),
        (
            "--serve --port 0 --conversation-cache-slots 1025",
            "-slots: expected a whole number from 0 to 1024",
        ),
        ("--serve --port http", "strata-serve: error: argument --port"),
        ("--serve --port 0 --layer-split 24,12", "in rising order"),
    ],
)
def test_misuse_of_strata_is_refused_in_one_line(refused, line, complaint):
    assert complaint in refused(main, *line.split())


def test_chat_has_the_servers_model():
    assert parse_tools(["chat"]).model == DEFAULT_MODEL


def test_a_bare_strata_lists_the_commands(capsys):
    with pytest.raises(SystemExit, match="0"):
        main([])
    assert re.findall(r"(?m)^    (\w+) ", capsys.readouterr().out) == [
        "serve",
        "chat",
        *("launch", "list", "pull", "show", "rm"),
        "bench",
        "doctor",
        "convert",
    ]


def test_the_package_runs_as_a_module_and_knows_its_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    result = commands.run([sys.executable, "-m", "strata"], "--version")
    assert (result.returncode, result.stdout) == (0, f"strata-serve {project['version']}\n")


def test_help_agrees_with_the_library(capsys):
    def help_text(entry, *words):
        with pytest.raises(SystemExit, match="0"):
            entry([*words, "--help"])
        return " ".join(capsys.readouterr().out.split())

    launch = launch_for(options := EngineOptions("m.gguf"))
    for words, default in [
        ("0: none", options.spec),
        ("less likely than P", options.spec_min_p),
        ("conversations to park", options.conversation_cache_slots),
        ("requests to run at once", options.parallel),
    ]:
        assert f"{words} (default: {default:g})" in help_text(serve_main)
    assert launch.auto_timeout
    assert f"long (default: {launch.window_timeout:g}, and less for quick decode)" in help_text(serve_main)
    assert set(re.findall(r"B?F\d\d|Q\d_\d", help_text(main, "convert"))) == set(QUANTS)


@pytest.mark.parametrize("command", [commands.STRATA, commands.STRATA_SERVE])
def test_help_imports_nothing_slow(command):
    result = commands.run([sys.executable, "-X", "importtime", *command], "--help")
    assert (result.returncode, result.stdout[:13]) == (0, "usage: strata")
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"numpy", "rich", "starlette", "hypercorn", "tokenizers", "huggingface_hub"}
