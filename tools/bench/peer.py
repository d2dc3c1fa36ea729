"""Times Strata's server beside llama.cpp on one machine, on the CPU or on an NVIDIA card.

Strata is timed through HTTP, with its default settings but for drafts, which neither engine makes. Flags
after the models go to strata-serve. On the CPU the engines take turns. On a card each loads once, and has it
alone. offload.py is for a model that does not fit the card.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from strata.models.reader import Settings
from strata.models.registry import describe
from strata.weights.gguf_files.model_file import open_model
from tools.bench.processes import cpu_seconds, family, status_bytes
from tools.bench.served import Server, Times, output_of, serving, time_one_shot

_STEPS = 128
_CARD_BATCHES = (2048, 4096)
_IDLE_CONTEXT = 4096
_IDLE_SECONDS = 10


class _Test(NamedTuple):
    """One of llama-bench's tests: a prompt, or decode steps after `depth` tokens."""

    prompt: int = 0
    steps: int = 0
    depth: int = 0

    def __str__(self) -> str:
        name = f"pp{self.prompt}" if self.prompt else f"tg{self.steps}"
        return f"{name} @ d{self.depth}" if self.depth else name


class _Contest:
    """Both engines' runs on one model."""

    def __init__(self, model: Path, options: argparse.Namespace, flags: Sequence[str]) -> None:
        self._model, self._options = model, options
        self._on_cpu = options.device == "cpu"
        outline = describe(open_model(model), Settings())
        self._vocabulary, self._rng = range(outline.vocab_size), random.Random(0)
        self._prompt = options.prompt or (512 if self._on_cpu else 4096)
        self._tests = [
            _Test(self._prompt),
            *(_Test(0, _STEPS, depth) for depth in sorted({0, options.depth})),
        ]
        self._ours: list[object] = ["--device", options.device, "--spec", 0, *flags]
        self._theirs: list[object] = ["-t", options.threads]
        self._flash = {0, 1} if self._on_cpu else {1}
        if self._on_cpu:
            self._ours += ["--threads", options.threads]
        else:
            self._theirs += ["-ngl", 99, "-b", max(_CARD_BATCHES), "-ub", ",".join(map(str, _CARD_BATCHES))]

    def run(self) -> None:
        rounds = self._options.rounds
        theirs = [] if self._on_cpu else [self._peer_rates(repeats=rounds)] * rounds
        ours, served, once = [], [], []
        prompts = [self._ids(self._prompt) for _ in range(self._options.one_shot)]
        with serving(self._model, *self._ours) as server:
            print(f"{self._model.name} on {server.monitor()['model']['device']}", flush=True)
            server.time(self._ids(self._prompt), _STEPS)  # the warm-up
            for _ in range(rounds):
                if self._on_cpu:
                    theirs.append(self._peer_rates(repeats=1))
                ours.append({test: self._our_rate(server, test) for test in self._tests})
            for test in self._tests:
                _compare(str(test), [rates[test] for rates in ours], [rates[test] for rates in theirs])
            for prompt in prompts:
                served.append(server.time(prompt, _STEPS, temperature=0))
                once += [self._one_shot(prompt)] if self._on_cpu else []
        once = once or [self._one_shot(prompt) for prompt in prompts]
        for name, phase in (
            (("prompt", attrgetter("first_token")), ("decode", attrgetter("decode"))) if prompts else ()
        ):
            ratios = [phase(http) / phase(alone) for http, alone in zip(served, once, strict=True)]
            print(f"  {name} through HTTP takes {_spread(ratios)} the time of a one-shot run")

    def footprint(self) -> None:
        """Measures a second start, for which `run` has built the kernels, and the idle server."""
        with serving(self._model, *self._ours, "--max-context", _IDLE_CONTEXT, "--kv-contexts", 1) as server:
            print(f"  ready after {server.ready_seconds:.1f} s")
            server.time(self._ids(_IDLE_CONTEXT - 17), 16)
            time.sleep(1)
            processes = family(server.pid)[1:]
            before = sum(map(cpu_seconds, processes))
            time.sleep(_IDLE_SECONDS)
            print(f"  idle for {_IDLE_SECONDS} s: {sum(map(cpu_seconds, processes)) - before:.2f} s of CPU")
            peak = sum(status_bytes(process, "VmHWM") for process in processes)
            size, kv = self._model.stat().st_size, server.monitor()["memory"]["kv_bytes"]
        print(
            f"  peak memory: model {size / 1e6:.0f} + KV {kv / 1e6:.0f} + {(peak - size - kv) / 1e6:.0f} MB"
        )

    def _ids(self, count: int) -> list[int]:
        """Draws a prompt that is never the same twice, so that the conversation cache spares nothing."""
        return self._rng.choices(self._vocabulary, k=count)

    def _one_shot(self, prompt: list[int]) -> Times:
        return time_one_shot(self._model, prompt, _STEPS, *self._ours)

    def _peer_rates(self, repeats: int) -> dict[_Test, float]:
        """Times llama.cpp at its best settings for each test. An attention that wins none is dropped."""
        depths = ",".join(str(test.depth) for test in self._tests if test.steps)
        flags = "-p", self._prompt, "-n", _STEPS, "-d", depths, "-fa", ",".join(map(str, self._flash))
        command = self._options.llama_bench, "-m", self._model, *flags, *self._theirs
        runs = json.loads(output_of(*command, "-r", repeats, "-o", "json"))
        runs.sort(key=lambda run: run["avg_ts"])
        best = {_Test(run["n_prompt"], run["n_gen"], run["n_depth"]): run for run in runs}
        self._flash = {int(best[test]["flash_attn"]) for test in self._tests}
        return {test: best[test]["avg_ts"] for test in self._tests}

    def _our_rate(self, server: Server, test: _Test) -> float:
        times = server.time(self._ids(test.prompt or test.depth or 1), test.steps)
        return test.prompt / times.first_token if test.prompt else test.steps / times.decode


@contextlib.contextmanager
def _busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def _spread(ratios: Sequence[float]) -> str:
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def _compare(test: str, ours: Sequence[float], theirs: Sequence[float]) -> None:
    rates = f"Strata {statistics.median(ours):.1f}, llama.cpp {statistics.median(theirs):.1f} tokens/s"
    print(f"  {test}: {rates}: {_spread([a / b for a, b in zip(ours, theirs, strict=True)])}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("llama_bench", type=Path, help="the program, from a native build")
    add("models", type=Path, nargs="*")
    add("--device", default="cpu", help="cpu, or a card such as cuda")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--rounds", type=int, default=3)
    add("--prompt", type=int, help="tokens (default: 512 on the CPU, 4096 on a card)")
    add("--depth", type=int, default=0, help="also decode after this many tokens")
    add("--one-shot", type=int, default=0, metavar="N", help="also compare N requests with one-shot runs")
    add("--footprint", action="store_true", help="also measure a server's start, memory and idle load")
    add("--busy", action="store_true", help="keep another process spinning all the while")
    options, flags = parser.parse_known_args()
    for path in options.llama_bench, *options.models:
        if not path.is_file():
            parser.error(f"{path} is no file; flags for the server go after the models")
    if options.device != "cpu" and options.footprint:
        parser.error("--footprint counts the model as RAM, so it needs --device cpu")
    for model in options.models:
        contest = _Contest(model, options, flags)
        with _busy_process() if options.busy else contextlib.nullcontext():
            contest.run()
        if options.footprint:
            contest.footprint()


if __name__ == "__main__":
    main()
