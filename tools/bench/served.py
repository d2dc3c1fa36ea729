"""Starts `strata-serve` as a user does, and times it from the client's side."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from strata.models.reader import Settings
from strata.models.registry import describe
from strata.weights.gguf_files.model_file import open_model

_PROGRAM = (sys.executable, "-c", "import sys, strata.cli.main as cli; sys.exit(cli.serve_main())")
_TIMEOUT = 7200  # seconds for a command, or for a server's whole life
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))

# Every token is about as likely as any other, so the output does not settle on a few experts.
AT_RANDOM = {"temperature": 100, "top_k": 0, "top_p": 1}


class Times(NamedTuple):
    """The seconds that the two phases of a request took."""

    first_token: float
    decode: float  # from the first token to the last
    output: Sequence[int] = ()


@dataclass(frozen=True)
class Server:
    """A running `strata-serve`."""

    model: Path
    url: str
    pid: int
    ready_seconds: float
    log: str  # up to then

    @cached_property
    def vocabulary(self) -> int:
        return describe(open_model(self.model), Settings()).vocab_size

    @property
    def expert_cache_mib(self) -> int:
        """The VRAM of the experts' slots, with those that lie in a prompt's buffers."""
        layers, memory = (
            describe(open_model(self.model), Settings()).description.experts,
            self.monitor()["memory"],
        )
        all_bytes = sum(layer.count * layer.slot_bytes for layer in layers)
        return int(all_bytes * memory["expert_slots"] // memory["experts"]) >> 20

    @property
    def traffic(self) -> Counter[str]:
        """The totals of `ExpertTraffic` so far."""
        return Counter(self.monitor()["activity"]["traffic"])

    def monitor(self) -> Any:
        with _OPENER.open(f"{self.url}/monitor", timeout=_TIMEOUT) as response:
            return json.load(response)

    def time(
        self,
        prompt: Sequence[int],
        steps: int,
        at_first_token: Callable[[], object] = lambda: None,
        /,
        **sampling: object,
    ) -> Times:
        """Streams the prompt's own token and `steps` more."""
        body = {"prompt": prompt, "max_tokens": 1 + steps, "stream": True, **sampling}
        request = urllib.request.Request(
            f"{self.url}/v1/completions",
            json.dumps(body | {"ignore_eos": True, "return_token_ids": True}).encode(),
            {"Content-Type": "application/json"},
        )
        began, lines, arrivals, output = time.perf_counter(), [], [], []
        with _OPENER.open(request, timeout=_TIMEOUT) as response:
            for line in response:
                lines.append(line)
                if found := re.search(rb'"token_ids":\[(\d+)', line):
                    arrivals.append(time.perf_counter())
                    output.append(int(found[1]))
                    if len(arrivals) == 1:
                        at_first_token()
        if len(arrivals) != 1 + steps:
            sys.exit(f"the stream ended after {len(arrivals)} tokens: {lines[-4:]}")
        return Times(arrivals[0] - began, arrivals[-1] - arrivals[0], output)


def output_of(*command: object, **environment: str) -> str:
    """Runs a command, and returns what it printed. Ends the benchmark if it fails."""
    words = list(map(str, command))
    done = subprocess.run(
        words, capture_output=True, text=True, timeout=_TIMEOUT, env=os.environ | environment
    )
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    return done.stdout


@contextmanager
def serving(model: Path, *flags: object, checkout: Path | None = None, **variables: str) -> Iterator[Server]:
    """Runs a server for the length of the block. What it learns and keeps stays out of the user's cache.

    It runs the code of another `checkout`, if one is given.
    """
    command = ["timeout", str(_TIMEOUT), *_PROGRAM, str(model.absolute()), "--port", "0", *map(str, flags)]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as sink:
        began = time.monotonic()
        environment = os.environ | {"STRATA_PROFILES": folder, "STRATA_CONVERSATIONS": folder} | variables
        with subprocess.Popen(command, stdout=sink, stderr=sink, env=environment, cwd=checkout) as process:
            try:
                while not (found := re.search(r"ready:.*(http://[\d.:]+)/", log.read_text())):
                    if process.poll() is not None:
                        sys.exit(f"the server did not start:\n{log.read_text()[-2000:]}")
                    time.sleep(0.05)
                yield Server(model, found[1], process.pid, time.monotonic() - began, log.read_text())
            finally:
                process.terminate()


def time_one_shot(model: Path, prompt: Sequence[int], steps: int, *flags: object) -> Times:
    """Times a greedy one-shot run by the engine's own clock."""
    with tempfile.TemporaryDirectory() as folder:
        tokens, stats = Path(folder, "tokens"), Path(folder, "stats")
        tokens.write_text(" ".join(map(str, prompt)))
        once = "--tokens-file", tokens, "--max-new", 1 + steps, "--stats-json", stats
        output_of(*_PROGRAM, model, *once, *flags, STRATA_PROFILES=folder, STRATA_CONVERSATIONS=folder)
        report = json.loads(stats.read_text())
    return Times(report["prompt_seconds"], report["decode_seconds"])
