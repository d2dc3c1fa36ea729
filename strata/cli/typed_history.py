"""Keeps the lines that were typed into `strata chat`, for the up arrow of a later run. All here blocks."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec

from strata.engine.conversations.folder import conversations_dir
from strata.linux.files import whole_file

_MOST_LINES = 500
_MOST_CHARACTERS = 10_000  # of a line that is kept


class _Typed(msgspec.Struct):
    version: Literal[1]
    lines: list[str]  # the oldest first


def history_path() -> Path:
    return conversations_dir() / "typed.json"


def read_typed() -> list[str]:
    try:
        return msgspec.json.decode(history_path().read_bytes(), type=_Typed).lines
    except (OSError, msgspec.DecodeError):
        return []


def add_typed(lines: Sequence[str]) -> None:
    kept = [line for line in (*read_typed(), *lines) if len(line) <= _MOST_CHARACTERS][-_MOST_LINES:]
    with contextlib.suppress(OSError, UnicodeEncodeError):  # a convenience, which must not end a chat
        history_path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with whole_file(history_path(), mode=0o600) as partial:
            partial.write_bytes(msgspec.json.encode(_Typed(1, kept)))
