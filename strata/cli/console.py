"""Writes the commands' own lines, and the library's log, to stderr."""

import logging
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import strata

# C0 without tab and newline, DEL, C1, and the marks that reverse the order of text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """Spells control characters out. Each is judged alone, so it does not matter where a stream is cut."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r", ""))


def say(text: str) -> None:
    """Writes one line to stderr."""
    print(text, file=sys.stderr, flush=True)


class _LogHandler(logging.Handler):
    """Writes log records to whatever sys.stderr is now, since progress bars replace it while they show."""

    with_times = False

    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        stamp = time.strftime("%Y-%m-%d %H:%M:%S ", time.localtime(record.created)) if self.with_times else ""
        try:
            say(stamp + level + self.format(record))
        except OSError:
            self.handleError(record)


def show_log() -> None:
    """Sends the library's log to stderr, from the level INFO up."""
    logging.basicConfig(format="%(message)s", handlers=[_LogHandler()])
    logging.getLogger("strata").setLevel(logging.INFO)


@contextmanager
def times_in_log() -> Iterator[None]:
    """Within the block, each record of the log begins with its time."""
    _LogHandler.with_times = True
    try:
        yield
    finally:
        _LogHandler.with_times = False


def warn_unless_thinking(info: strata.ModelInfo, options: strata.Chat) -> None:
    """Warns of each flag about thinking that was given for a model that cannot think."""
    for name in ("reasoning_effort", "reasoning_budget"):
        if name in options and not info.thinks:
            say(f"warning: --{name.replace('_', '-')} has no effect: this model's template has no thinking")


@contextmanager
def without_warnings() -> Iterator[None]:
    """Silences the log within the block, except for errors."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
