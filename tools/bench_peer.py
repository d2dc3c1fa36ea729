"""Strata beside llama.cpp on one machine, taking turns; then a server's start, memory and idle load."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from strata.models.registry import describe
from strata.models.settings import Settings
from strata.weights.model_file import open_model

_SCRIPTS = Path(sys.executable).parent
_TIMEOUT = 1800  # seconds for one command
_TESTS = ("pp512", "tg128")
_CONTEXT = 4096
_IDLE_SECONDS = 10


def _output(*command: object) -> str:
    words = list(map(str, command))
    return subprocess.run(words, check=True, capture_output=True, text=True, timeout=_TIMEOUT).stdout


def _peer_rates(bench: Path, model: Path, threads: int, flash: list[int]) -> list[float]:
    """With the better of the `flash` attention settings for each test. One that wins neither is removed."""
    flags = "-t", threads, "-r", 1, "-fa", ",".join(map(str, flash)), "-o", "json"
    runs = json.loads(_output(bench, "-m", model, *flags))
    best = [
        max((run for run in runs if run[key]), key=lambda run: run["avg_ts"]) for key in ("n_prompt", "n_gen")
    ]
    flash[:] = sorted({int(run["flash_attn"]) for run in best})
    return [run["avg_ts"] for run in best]


def _our_rates(model: Path, threads: int) -> list[float]:
    flags = "--device", "cpu", "--threads", threads, "--repeats", 1, "--json"
    report = json.loads(_output(_SCRIPTS / "strata", "bench", model, *flags))
    return [test["tokens_per_second"] for test in report["tests"]]


def _compare(bench: Path, model: Path, threads: int, rounds: int) -> None:
    flash = [0, 1]
    turns = [(_peer_rates(bench, model, threads, flash), _our_rates(model, threads)) for _ in range(rounds)]
    for index, test in enumerate(_TESTS):
        peer, ours = (statistics.median(turn[side][index] for turn in turns) for side in (0, 1))
        ratios = sorted(turn[1][index] / turn[0][index] for turn in turns)
        print(
            f"  {test}: Strata {ours:.1f}, llama.cpp {peer:.1f} tokens/s: "
            f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


def _family(pid: int) -> list[Path]:
    children = (path.read_text().split() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return [
        Path(f"/proc/{pid}"),
        *(member for some in children for child in some for member in _family(int(child))),
    ]


def _peak_bytes(process: Path) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", (process / "status").read_text())[0])


def _cpu_seconds(process: Path) -> float:
    user, system = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _fill_context(url: str) -> None:
    body = {"prompt": [index % 1000 + 100 for index in range(_CONTEXT - 16)], "max_tokens": 16}
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=_TIMEOUT).read()


def _serve(model: Path, threads: int) -> None:
    """The benchmark before it has built the kernels, so this is a second start."""
    flags = f"--device cpu --port 0 --threads {threads} --max-context {_CONTEXT}".split()
    command = ["timeout", str(_TIMEOUT), str(_SCRIPTS / "strata-serve"), str(model), *flags]
    started = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            assert server.stdout
            url = next(
                found[1] for line in server.stdout if (found := re.search(r"ready:.*(http://[\d.:]+)", line))
            )
            print(f"  ready after {time.monotonic() - started:.1f} s")
            _fill_context(url)
            time.sleep(1)
            processes = _family(server.pid)[1:]
            before = sum(map(_cpu_seconds, processes))
            time.sleep(_IDLE_SECONDS)
            print(f"  idle for {_IDLE_SECONDS} s: {sum(map(_cpu_seconds, processes)) - before:.2f} s of CPU")
            peak = sum(map(_peak_bytes, processes))
        finally:
            server.terminate()
    kept = describe(open_model(model), Settings(_CONTEXT)).source.kv
    size, kv = model.stat().st_size, sum(storage.nbytes for storage in kept)
    print(f"  peak memory: model {size / 1e6:.0f} + KV {kv / 1e6:.0f} + {(peak - size - kv) / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=Path, help="the program, from a native build")
    parser.add_argument("models", type=Path, nargs="*")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--speed-only", action="store_true")
    options = parser.parse_args()
    for model in options.models:
        print(f"{model.name}, {options.threads} threads", flush=True)
        _compare(options.llama_bench, model, options.threads, options.rounds)
        if not options.speed_only:
            _serve(model, options.threads)


if __name__ == "__main__":
    main()
