"""The entry points of `strata-serve` and `strata`.

A command is imported only once its arguments have been parsed, so that help and refusals are quick.
"""

import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import strata
from strata._upstream import PACK_NOTE, is_launch_line
from strata.cli.arguments import parse_serve, parse_tools
from strata.cli.console import show_log
from strata.cli.signals import Interrupted, raising_on_signals
from strata.cli.stderr import fill_closed_streams, queued_stderr


def serve_main(argv: Sequence[str] | None = None) -> int:
    """Runs `strata-serve`, and returns its exit status."""

    def command() -> None:
        args = parse_serve(sys.argv[1:] if argv is None else argv, _take_key(), reads_file=True)
        if not args.plan and args.tokens_file is None:
            until_exit.enter_context(queued_stderr())  # the line of a last error must not block either
        if args.pack is not None:
            print(PACK_NOTE, file=sys.stderr)
        if args.plan:
            from strata.cli.plan import run
        elif args.tokens_file is None:
            from strata.cli.serve import run
        else:
            from strata.cli.one_shot import run
        run(args)

    with ExitStack() as until_exit:
        try:
            return _exit_status("strata-serve", command)
        except Exception:
            traceback.print_exc()  # Python would print it after the queue has gone, and might never exit
            return 1


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `strata`, and returns its exit status."""
    words = sys.argv[1:] if argv is None else argv
    if words and words[0] == "serve":
        return serve_main(words[1:])
    if is_launch_line(words):
        return serve_main(words)

    def command() -> None:
        args = parse_tools(words, _take_key(), reads_file=True)
        if args.command == "chat":
            from strata.cli.chat import run
        elif args.command == "launch":
            from strata.cli.launch import run
        elif args.command in ("list", "pull", "show", "rm"):
            from strata.cli.models import run
        elif args.command == "bench":
            from strata.cli.bench import run
        elif args.command == "doctor":
            from strata.cli.doctor import run
        else:
            from strata.cli.convert import run
        run(args)

    return _exit_status("strata", command)


def _take_key() -> str | None:
    """Takes STRATA_API_KEY out of the environment, so that no child process inherits it."""
    return os.environ.pop("STRATA_API_KEY", None)


def _exit_status(program: str, command: Callable[[], None]) -> int:
    """Runs a command, prints any error of Strata's as one line, and returns the exit status."""
    fill_closed_streams()
    show_log()
    try:
        with raising_on_signals():
            command()
            sys.stdout.flush()
    except strata.StrataError as error:
        print(f"{program}: error:", *str(error).splitlines(), file=sys.stderr)
        return 2 if isinstance(error, strata.OptionError | strata.RequestError) else 1
    except Interrupted as interruption:
        return 128 + interruption.signal_number
    except BrokenPipeError:
        # Python flushes stdout again as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0
