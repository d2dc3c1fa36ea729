"""Parses the command lines. Nothing slow is imported here, so that `--help` is quick."""

import argparse
import difflib
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from strata import OptionError
from strata._options import DEVICE_NAMES, OPTION_TYPES, SERVING, checked_option
from strata._upstream import MODEL_FLAG, PACK_FLAG
from strata.cli import flags, habits
from strata.cli.flags import REPLY_OPTIONS, add_engine_flags, add_reply_flags, add_section
from strata.cli.settings import Settings, Values, choose_model, read_settings, unknown_key
from strata.devices import parse_devices
from strata.estimate.machines import PRODUCTS

DEFAULT_MODEL = "hf:ibm-granite/granite-3.1-1b-a400m-instruct"

_MODEL_HELP = (
    "a GGUF file, hf:OWNER/REPO[:QUANT], flash-next[:SIZE], flash-next-coder or flash-next-swift[:SIZE]"
)
_MODEL_OR_DEFAULT_HELP = f"{_MODEL_HELP} (default: {DEFAULT_MODEL})"
_SERVE_HELP = """\
Serve a model through OpenAI's and Anthropic's HTTP APIs, with a chat page.
No flag is needed: the memory is planned for you.

  strata-serve                      try a small model, at http://127.0.0.1:8080
  strata-serve flash-next --plan    will it run here? Downloads no weights
  strata-serve flash-next           download Qwen3.8-Flash-Next and serve it
  strata-serve model.gguf -c 65536 --port 8000

llama.cpp's -m, -hf, -c, -t, -np, -a, -ub and --temp work too.
For chat, list, pull, rm, launch and doctor, see strata --help."""
_TOOLS_HELP = """\
Run mixture-of-experts GGUF models on Intel Arc or the CPU.

  strata chat                       talk to a small model
  strata serve flash-next --plan    will it run here? Downloads no weights
  strata serve flash-next           serve it at http://127.0.0.1:8080
  strata launch claude              start a coding agent against that server"""
_LISTS = ("api_key", "allowed_host", "cors_origin", "layer_split", "device")  # in the settings file
# Flags of one mode, with their defaults. The parser leaves them None, so that we can tell who gave them.
_SERVING: dict[str, Any] = {
    "host": "127.0.0.1",
    "port": 8080,
    "serve": True,
    "drain_timeout": 25.0,
    "idle_unload": None,
    "max_waiting": None,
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
        if strange := [word for word in unknown if re.match(r"--?[^\s-]\S*$", word)]:
            flag = strange[0].partition("=")[0]
            meant = difflib.get_close_matches(flag, self._option_string_actions, n=1, cutoff=0.75)
            advice = f"; try {meant[0]}" if meant else ""
            self.error(f"unrecognized arguments: {' '.join(unknown)}{advice}")
        return parsed, unknown

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message} (see {self.prog} --help)")


class _ShowVersion(argparse.Action):
    """Prints the version and exits. argparse's own action would have every start look the version up."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib.metadata import version

        print("strata-serve", version("strata-serve"))
        parser.exit()


def _serve_parser() -> _CommandParser:
    parser = _CommandParser(
        prog="strata-serve",
        usage="%(prog)s [MODEL] [options]",
        description=_SERVE_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("model", nargs="?", metavar="MODEL", help=_MODEL_OR_DEFAULT_HELP)
    _add_version_flag(parser)
    _add_settings_flags(parser)
    _add_plan_flags(parser)
    _add_serving_flags(parser)
    add_reply_flags(parser, "defaults for what a request leaves open")
    add_engine_flags(parser)
    _add_one_shot_flags(parser)
    add = parser.add_argument_group("for upstream's launch lines").add_argument
    add(MODEL_FLAG, metavar="MODEL", help="another way to give MODEL")
    add(PACK_FLAG, metavar="DIR", help="not needed; the GGUF is read instead")
    return parser


def parse_serve(
    argv: Sequence[str], key_variable: str | None = None, *, reads_file: bool = False
) -> argparse.Namespace:
    """Parses the arguments of `strata-serve`. `key_variable` is STRATA_API_KEY, if that is set.

    If it `reads_file`, the settings fill in what they leave open, and `others` has the other listed models.
    """
    parser = _serve_parser()
    if argv and argv[0] in _COMMANDS:
        raise OptionError(f"{argv[0]} is a command of strata; run `strata {argv[0]}`")
    args = parser.parse_args(habits.translated(argv))
    if args.model is not None and args.native is not None:
        parser.error(f"give either MODEL or {MODEL_FLAG}, not both")
    args.model = args.native if args.model is None else args.model
    if args.greedy and args.seed is not None:
        parser.error("give either --greedy or --seed, not both")
    _check_machine(parser, args)
    if args.tokens_file is None and not args.api_key and key_variable is not None:
        try:
            args.api_key = flags.keys(key_variable)
        except argparse.ArgumentTypeError as error:
            raise OptionError(f"STRATA_API_KEY: {error}; unset it to serve without a key") from None
    if args.tokens_file is not None and args.config:
        parser.error("a run with --tokens-file reads no settings file; leave out --config")
    found = _settings(args) if reads_file and args.tokens_file is None else Settings()
    first = choose_model(args, found, DEFAULT_MODEL)
    _settle_mode(parser, first)
    return first


def _settings(args: argparse.Namespace) -> Settings:
    return (
        Settings() if args.config is False else read_settings(args.config, partial(_setting, _serve_parser()))
    )


def _setting(parser: _CommandParser, key: str, value: Any, is_of_model: bool) -> Values:
    """Reads one key of the settings file as its flag would be read."""
    flag = f"--{key.replace('_', '-')}"
    flag = habits.translated([f"{flag}=1"])[0].partition("=")[0]
    name, known = flag[2:].replace("-", "_"), {*OPTION_TYPES, *_SERVING} - {"serve", "alias"}
    if name not in known:
        raise unknown_key(key.replace("_", "-"), [each.replace("_", "-") for each in known])
    if is_of_model and name not in (*OPTION_TYPES, *REPLY_OPTIONS):
        raise OptionError("it is for the whole server; move it above the first table")
    if isinstance(value, bool) and name in OPTION_TYPES:
        return {name: checked_option(name, value)}
    parts = value if isinstance(value, list) and name in _LISTS else [value]
    if (action := parser._option_string_actions[flag]).nargs == 0:
        raise OptionError("expected true or false, without quotes")
    if any(type(part) not in (str, int, float) for part in parts):
        raise OptionError("expected a number, or text in quotes")
    try:
        read = parser._get_values(action, [",".join(map(str, parts))]) if parts else None
    except argparse.ArgumentError as error:
        raise OptionError(error.message[:300]) from None
    if name == "device" and read:
        parse_devices(read)
    return {name: checked_option(name, read) if name in OPTION_TYPES else read}


def _add_settings_flags(parser: _CommandParser) -> None:
    add = parser.add_argument
    add("--config", metavar="FILE", help="the settings file (default: ~/.config/strata/config.toml, if any)")
    add("--no-config", dest="config", action="store_false", default=None, help="read no settings file")


def _add_plan_flags(parser: _CommandParser) -> None:
    add = parser.add_argument_group("will it run?").add_argument
    add("--plan", action="store_true", help="print the memory plan and an estimate of speed, and exit")
    meaning = f"plan for another PC, with {', '.join(PRODUCTS)}, several with commas, or cpu"
    add("--card", type=flags.cards, metavar="NAME", help=meaning)
    add("--ram", type=flags.gigabytes, metavar="GB", help="that PC's RAM (default: this one's)")
    add(
        "--link", type=flags.gigabytes, metavar="GB/S", help="from RAM to the card (default: a PCIe 4 slot's)"
    )


def _check_machine(parser: _CommandParser, args: argparse.Namespace) -> None:
    for name in ("card", "ram", "link"):
        if getattr(args, name) is not None and not args.plan:
            parser.error(f"--{name} describes a PC for --plan; add that, or leave it out")
    if args.ram and args.card is None:
        parser.error("--ram describes another PC; name its --card too")
    if args.link and args.card == ():
        parser.error("--card cpu has no link; leave out --link")
    if args.card is not None and args.device is not None:
        parser.error("give either --card or --device, not both")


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


def parse_tools(
    argv: Sequence[str], key_variable: str | None = None, *, reads_file: bool = False
) -> argparse.Namespace:
    """Parses the arguments of `strata`, for every command but `serve`. See `parse_serve`."""
    parser = _CommandParser(
        prog="strata",
        description=_TOOLS_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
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
    words, rest = list(argv or ["--help"]), []
    if words[0] == "launch" and "--" in words:
        words, rest = words[: words.index("--")], words[words.index("--") + 1 :]
    if words[0] in ("chat", "bench"):
        words = habits.translated(words)
    if words[0] == "chat":  # its operands may have flags between them
        args = commands.choices["chat"].parse_intermixed_args(words[1:], argparse.Namespace(command="chat"))
        _settle_chat(parser, args)
    else:
        args = parser.parse_args(words)
    if "config" not in args:
        return args
    args.rest, args.settings = rest, _settings(args) if reads_file else Settings()
    if args.command == "launch" or getattr(args, "server", False):
        _find_server(args, key_variable)
    elif args.command in ("chat", "pull", "show"):
        args = choose_model(args, args.settings, DEFAULT_MODEL)
    return args


def _settle_chat(parser: _CommandParser, args: argparse.Namespace) -> None:
    """Tells a lone prompt from a model, and refuses what a server's client cannot do."""
    args.server = args.server or args.url is not None
    is_sentence = (
        args.model and re.search(r"\s", args.model) and not re.match(r"[.~]*/|.*\.gguf$", args.model)
    )
    if args.prompt is None and (args.server or (is_sentence and not os.path.lexists(args.model))):
        args.model, args.prompt = None, args.model
    if args.server and (given := list(flags.engine_options(args))):
        parser.error(
            f"--{given[0].replace('_', '-')} is for a model that chat loads itself; give it to the server"
        )
    if args.server_model is not None:
        if not args.server or args.model is not None:
            parser.error(
                "--server-model chooses among a server's models; give it with --server, in place of MODEL"
            )
        args.model = args.server_model


def _find_server(args: argparse.Namespace, key_variable: str | None) -> None:
    """Fills in `url` and `key`. The settings file's key is only for the server that the file describes."""
    served = _SERVING | args.settings.defaults
    keys = [] if args.url else list(served["api_key"])
    try:
        args.key = next(iter(flags.keys(key_variable) if key_variable else keys), None)
    except argparse.ArgumentTypeError as error:
        raise OptionError(f"STRATA_API_KEY: {error}") from None
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(served["host"], served["host"])
    args.url = args.url or f"http://{f'[{host}]' if ':' in host else host}:{served['port']}"


def _add_url_flag(parser: _CommandParser) -> None:
    meaning = "the server's address (default: http://127.0.0.1:8080, or as in the settings file)"
    parser.add_argument("--url", type=flags.address, metavar="URL", help=meaning)
    _add_settings_flags(parser)


def _add_chat_flags(parser: _CommandParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help=_MODEL_OR_DEFAULT_HELP)
    add("prompt", nargs="?", metavar="PROMPT", help="answer this and exit; piped input goes with it")
    add("--system", metavar="TEXT", help="the system prompt")
    add("--server", action="store_true", help="talk to a running server instead of loading a model")
    add("--server-model", metavar="NAME", help="one of that server's models (default: the loaded one)")
    _add_url_flag(parser)
    add_reply_flags(parser, "replies")
    add_engine_flags(parser)


def _add_launch_flags(parser: _CommandParser) -> None:
    parser.add_argument(
        "client",
        choices=["claude", "codex", "opencode"],
        metavar="CLIENT",
        help="claude, codex or opencode; what follows -- is passed to it",
    )
    parser.add_argument(
        "--model", metavar="NAME", help="one of the server's models (default: the loaded one)"
    )
    _add_url_flag(parser)


def _add_pull_flags(parser: _CommandParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    flags.add_options(parser, "mtp", "mmproj")
    _add_settings_flags(parser)


def _add_rm_flags(parser: _CommandParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help="as `strata list` shows it")
    add("--conversations", action="store_true", help="remove all kept conversations, and chat's history")
    add("--dry-run", action="store_true", help="only say what would be freed")
    _add_settings_flags(parser)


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
    "chat": _Subcommand("[MODEL] [PROMPT]", "talk to a model in the terminal", _add_chat_flags),
    "launch": _Subcommand("CLIENT", "start a coding agent against a running server", _add_launch_flags),
    "list": _Subcommand("", "list the downloaded models and their disk use", _add_settings_flags),
    "pull": _Subcommand("MODEL", "download a model", _add_pull_flags),
    "show": _Subcommand("MODEL", "describe a model, downloaded or not", _add_pull_flags),
    "rm": _Subcommand("MODEL...", "remove downloaded models", _add_rm_flags),
    "bench": _Subcommand("MODEL", "measure prompt and decode speed", _add_bench_flags),
    "doctor": _Subcommand(
        "[MODEL]", "check this machine, its driver, every kernel and a model", _add_doctor_flags
    ),
    "convert": _Subcommand("SOURCE [OUTPUT]", "write a safetensors checkpoint as GGUF", _add_convert_flags),
}
