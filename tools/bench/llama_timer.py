"""Drives the program that is built from llama_timer.cpp."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

_TIMEOUT = 7200  # seconds for its whole life


class PeerSettings(NamedTuple):
    """The settings of a llama.cpp context."""

    tokens: int  # for each sequence
    sequences: int
    chunk: int  # its -ub
    threads: int
    cache_mib: int = 0  # of VRAM for experts that lie in RAM
    cpu_share: float = 0.0  # of that cache's misses

    def __str__(self) -> str:
        cache = f", {self.cache_mib} MiB of cache, CPU share {self.cpu_share:g}" if self.cache_mib else ""
        return f"-ub {self.chunk}, {self.threads} threads{cache}"


class LlamaTimer:
    """llama.cpp with a model. Its methods return the seconds that it took, by its own clock."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process
        self._loaded = False

    def await_loaded(self) -> None:
        if not self._loaded:
            self._answer()
            self._loaded = True

    def new_context(self, settings: PeerSettings) -> float:
        return self._ask("context", *settings)

    def feed(self, tokens: int, sequence: int = 0) -> float:
        """Appends random tokens to a sequence, as a prompt."""
        return self._ask("feed", sequence, tokens)

    def decode(self, steps: int, sequence: int = 0) -> float:
        return self._ask("decode", sequence, steps)

    def clear(self, sequence: int = 0) -> float:
        return self._ask("clear", sequence)

    def _ask(self, *words: object) -> float:
        self.await_loaded()
        print(*words, file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> float:
        assert self._process.stdout
        return float(self._process.stdout.readline() or sys.exit("llama.cpp has ended early"))


@contextmanager
def llama_timer(program: Path, model: Path, *, experts_in_ram: bool) -> Iterator[LlamaTimer]:
    """Runs the program for the length of the block. It loads while the caller goes on."""
    command = [
        "timeout",
        str(_TIMEOUT),
        str(program.resolve()),
        str(model),
        "ram" if experts_in_ram else "vram",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield LlamaTimer(process)
        finally:
            process.terminate()
