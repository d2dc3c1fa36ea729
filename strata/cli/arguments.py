"""Parses the command lines. Nothing slow is imported here, so that `--help` is quick."""

import argparse
import difflib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from strata import OptionError
from strata._options import DEVICE_NAMES, SERVERS_MAX_WAITING, SERVING
from strata._upstream import MODEL_FLAG, PACK_FLAG
from strata.cli import flags, habits
from strata.cli.flags import REPLY_OPTIONS, add_engine_flags, add_reply_flags, add_section

DEFAULT_MODEL = "hf:ibm-granite/granite-3.1-1b-a400m-instruct"

_MODEL_HELP = (
    "a GGUF file, hf:OWNER/REPO[:QUANT], flash-next[:SIZE], flash-next-coder or flash-next-swift[:SIZE]"
)
_MODEL_OR_DEFAULT_HELP = f"{_MODEL_HELP} (default: {DEFAULT_MODEL})"
# Flags of one mode, with their defaults. The parser leaves them None, so that we can tell who gave them.
_SERVING: dict[str, object] = {
    "host": "127.0.0.1",
    "port": 8080,
    "serve": True,
    "drain_timeout": 25.0,
    "idle_unload": None,
    "max_waiting": SERVERS_MAX_WAITING,
    "alias": None,
    "api_key": (),
    "allowed_host": (),
    "cors_origin": (),
    **dict.fromkeys(REPLY_OPTIONS),
}
_ONE_SHOT: dict[str, object] = {
    "greedy": True,
    "seed": None,
    "max_new": 16,
    "stats": False,
    "stats_json": None,
}


class _CommandParser(argparse.ArgumentParser):
    """argparse's parser, whose errors are OptionErrors of one line that suggest the flag that was meant."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later flag shares its prefix.
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        """Refuses unknown flags at once. A command's parser would leave them to one that lacks its flags."""
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:
            flag = unknown[0].partition("=")[0]
            meant = difflib.get_close_matches(flag, self._option_string_actions, n=1, cutoff=0.75)
            advice = f"; try {meant[0]}" if meant else ""
            self.error(f"unrecognized arguments: {' '.join(unknown)}{advice}")
        return parsed, []

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message} (see {self.prog} --help)")


class _ShowVersion(argparse.Action):
    """Prints the version and exits. argparse's own action would have every start look the version up."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib.metadata import version

        print("strata-serve", version("strata-serve"))
        parser.exit()


def parse_serve(argv: Sequence[str], key_variable: str | None = None) -> argparse.Namespace:
    """Parses the arguments of `strata-serve`. `key_variable` is STRATA_API_KEY, if that is set."""
    parser = _CommandParser(
        prog="strata-serve",
        usage="%(prog)s [MODEL] [options]",
        description="Serve a model through OpenAI's and Anthropic's HTTP APIs, or run it once on token ids.",
        epilog="llama.cpp's -m, -hf, -c, -t, -np, -a, -ub and --temp work too. "
        "For the other commands, see strata --help.",
    )
    parser.add_argument("model", nargs="?", metavar="MODEL", help=_MODEL_OR_DEFAULT_HELP)
    parser.add_argument(MODEL_FLAG, metavar="MODEL", help="another way to give MODEL")
    parser.add_argument(
        PACK_FLAG, metavar="DIR", help="for upstream's launch lines; the GGUF is read instead"
    )
    parser.add_argument("--plan", action="store_true", help="print the memory plan for these flags and exit")
    _add_version_flag(parser)
    _add_serving_flags(parser)
    add_reply_flags(parser, "defaults for what a request leaves open")
    add_engine_flags(parser)
    _add_one_shot_flags(parser)

    if argv and argv[0] in _COMMANDS:
        raise OptionError(f"{argv[0]} is a command of strata; run `strata {argv[0]}`")
    args = parser.parse_args(habits.translated(argv))
    named = [model for model in (args.model, args.native) if model is not None]
    if len(named) > 1:
        parser.error(f"give either MODEL or {MODEL_FLAG}, not both")
    args.model = named[0] if named else DEFAULT_MODEL
    if args.greedy and args.seed is not None:
        parser.error("give either --greedy or --seed, not both")
    _settle_mode(parser, args)
    if args.serve and not args.api_key and key_variable is not None:
        try:
            args.api_key = flags.keys(key_variable)
        except argparse.ArgumentTypeError as error:
            raise OptionError(f"STRATA_API_KEY: {error}; unset it to serve without a key") from None
    return args


def _add_version_flag(parser: _CommandParser) -> None:
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="print the version and exit")


def _add_serving_flags(parser: _CommandParser) -> None:
    serving = parser.add_argument_group(SERVING)
    add = serving.add_argument
    add("--serve", action="store_true", default=None, help="stay and take requests (the default)")
    add("--host", metavar="ADDRESS", help=f"address to listen on (default: {_SERVING['host']})")
    add(
        "--port",
        type=flags.integer(0, 65535),
        metavar="N",
        help=f"port to listen on; 0 picks one (default: {_SERVING['port']})",
    )
    add(
        "--drain-timeout",
        type=flags.seconds,
        metavar="SECONDS",
        help=f"after SIGTERM, let open requests go on this long (default: {_SERVING['drain_timeout']:g})",
    )
    add_section(serving, SERVING)

    add = parser.add_argument_group(
        "guards", "Each takes several values, with commas or repeated."
    ).add_argument
    for flag, kind, metavar, meaning in [
        (
            "--api-key",
            flags.keys,
            "KEY",
            "require this key (default: STRATA_API_KEY, which `ps` does not show)",
        ),
        ("--allowed-host", flags.hosts, "NAME", "also answer to this name, besides localhost and addresses"),
        (
            "--cors-origin",
            flags.origins,
            "URL",
            "let pages of this origin use /v1/; * is any (default: none)",
        ),
    ]:
        add(flag, type=kind, action="extend", metavar=metavar, help=meaning)


def _add_one_shot_flags(parser: _CommandParser) -> None:
    add = parser.add_argument_group("running once").add_argument
    add("--tokens-file", type=Path, metavar="FILE", help="continue these token ids, print the new ones, exit")
    add(
        "--max-new",
        type=flags.integer(1),
        metavar="N",
        help=f"ids to generate (default: {_ONE_SHOT['max_new']})",
    )
    add("--greedy", action="store_true", default=None, help="take the best token each time (the default)")
    add("--seed", type=flags.integer(0, 2**64 - 1), metavar="N", help="sample instead, with this seed")
    add("--stats", action="store_true", default=None, help="also print times and rates")
    add("--stats-json", type=Path, metavar="FILE", help="write times and rates as one JSON object")


def _settle_mode(parser: _CommandParser, args: argparse.Namespace) -> None:
    """Refuses the flags of the mode that is not in use, serving or one-shot, and fills in the other's."""
    if args.tokens_file is None:
        own, others, complaint = _SERVING, _ONE_SHOT, "applies only to a run with --tokens-file"
    else:
        own, others, complaint = _ONE_SHOT, _SERVING, "is for serving, and --tokens-file opens no port"
    for name in others:
        if getattr(args, name) is not None:
            parser.error(f"--{name.replace('_', '-')} {complaint}")
    for name, default in own.items():
        if getattr(args, name) is None:
            setattr(args, name, default)


def parse_tools(argv: Sequence[str]) -> argparse.Namespace:
    """Parses the arguments of `strata`, for every command but `serve`."""
    parser = _CommandParser(
        prog="strata",
        description="Run mixture-of-experts GGUF models on Intel Arc or the CPU.",
        epilog="strata COMMAND --help lists a command's flags.",
    )
    _add_version_flag(parser)
    commands = parser.add_subparsers(title="commands", dest="command", required=True, metavar="COMMAND")
    commands.add_parser("serve", help="serve a model over HTTP; the same as strata-serve")  # `main` takes it
    for name, command in _COMMANDS.items():
        usage = f"%(prog)s {command.operands} [options]"
        description = f"{command.summary[0].upper()}{command.summary[1:]}."
        own_parser = commands.add_parser(name, help=command.summary, usage=usage, description=description)
        command.add_flags(own_parser)
    runs_engine = bool(argv) and argv[0] in ("chat", "bench")
    return parser.parse_args(habits.translated(argv) if runs_engine else argv or ["--help"])


def _add_chat_flags(parser: _CommandParser) -> None:
    parser.add_argument(
        "model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help=_MODEL_OR_DEFAULT_HELP
    )
    add_reply_flags(parser, "replies")
    add_engine_flags(parser)


def _add_bench_flags(parser: _CommandParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    for flag, least, default, meaning in [
        ("--prompt", 0, 512, "tokens in the prompt test; 0 skips it"),
        ("--generate", 0, 128, "tokens in the decode test; 0 skips it"),
        ("--repeats", 1, 5, "timed runs of each test"),
        ("--seed", 0, 0, "chooses the random token ids"),
    ]:
        text = f"{meaning} (default: {default})"
        parser.add_argument(flag, type=flags.integer(least), default=default, metavar="N", help=text)
    meaning = "tokens in the context before the decode test, which runs for each (default: 0)"
    parser.add_argument("--depth", type=flags.counts, default=[0], metavar="N[,N...]", help=meaning)
    parser.add_argument("--profile", action="store_true", help="also time every kernel, in one more run")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of a table")
    add_engine_flags(parser, own_defaults={"max_context": "what the tests need"})


def _add_doctor_flags(parser: _CommandParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help=f"also load this and check its answers: {_MODEL_HELP}")
    add("--device", default="auto", help=f"{DEVICE_NAMES} (default: auto)")
    add("--folder", type=Path, metavar="DIR", help="try direct reads in this folder (default: the cache)")
    add(
        "--timeout",
        type=flags.seconds,
        default=120.0,
        metavar="SECONDS",
        help="the deadline of each step (default: %(default)g)",
    )
    add("--json", action="store_true", help="write a JSON report to stdout, and the text to stderr")
    meaning = "also time the kernels on noise, all within ten minutes, as text for a bug report"
    add("--report", action="store_true", help=meaning)


def _add_convert_flags(parser: _CommandParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder of safetensors files, or hf:OWNER/REPO")
    add("output", nargs="?", default=".", metavar="OUTPUT", help="file or folder (default: ./NAME-TYPE.gguf)")
    add("--quant", metavar="TYPE", help="F32, F16, BF16, Q8_0, Q5_1, Q5_0, Q4_1 or Q4_0 (default: Q8_0)")


class _Subcommand(NamedTuple):
    """A command of `strata` other than `serve`."""

    operands: str
    summary: str
    add_flags: Callable[[_CommandParser], None]


_COMMANDS = {
    "chat": _Subcommand("[MODEL]", "talk to a model in the terminal", _add_chat_flags),
    "bench": _Subcommand("MODEL", "measure prompt and decode speed", _add_bench_flags),
    "doctor": _Subcommand(
        "[MODEL]", "check this machine, its driver, every kernel and a model", _add_doctor_flags
    ),
    "convert": _Subcommand("SOURCE [OUTPUT]", "write a safetensors checkpoint as GGUF", _add_convert_flags),
}
