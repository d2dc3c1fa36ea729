"""Strata beside llama.cpp on one machine, on the CPU or on an NVIDIA card.

On the CPU they take turns, and a server's start, memory and idle load follow. On a card each loads once.
"""

import argparse
import asyncio
import json
import os
import re
import statistics
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

from strata.bridge.select import open_device
from strata.cli.profile import step_line
from strata.cli.traffic import traffic_line
from strata.models.registry import describe
from strata.models.settings import Settings
from strata.ops.stopwatch import link_rate
from strata.weights.model_file import open_model
from tools.processes import family, status_bytes

_SCRIPTS = Path(sys.executable).parent
_TIMEOUT = 1800  # seconds for one command
_TESTS = ("pp512", "tg128")
_CONTEXT = 4096
_IDLE_SECONDS = 10
_STRATA = (sys.executable, "-c", "import sys, strata.cli.main as cli; sys.exit(cli.main())")
_CARD_GENERATE = 128
_CARD_BATCHES = (2048, 4096)


def _output(*command: object) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, timeout=_TIMEOUT)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    return done.stdout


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
    report = json.loads(_output(*_STRATA, "bench", model, *flags))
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


def _compare_on_card(model: Path, options: argparse.Namespace) -> None:
    depths = ",".join(map(str, dict.fromkeys([0, options.depth])))
    peer_flags, our_flags = _sharing(model, options.share) if options.share < 1 else ([], [])
    runs = json.loads(
        _output(
            *(options.llama_bench, "-m", model, "-ngl", 99, "-fa", 1, "-r", options.rounds, "-o", "json"),
            *("-p", options.prompt, "-n", _CARD_GENERATE, "-d", depths),
            *("-b", max(_CARD_BATCHES), "-ub", ",".join(map(str, _CARD_BATCHES))),
            *peer_flags,
        )
    )
    report = json.loads(
        _output(
            *(*_STRATA, "bench", model, "--device", options.device, "--repeats", options.rounds, "--json"),
            *("--prompt", options.prompt, "--generate", _CARD_GENERATE, "--depth", depths),
            *("--prefill", options.prefill),
            *our_flags,
        )
    )
    print(f"{model.name}: Strata on {report['device']}, llama.cpp on {runs[0]['gpu_info'] or 'the CPU'}")
    if report["expert_slots"] < report["experts"]:
        print(f"  only {report['expert_slots']} of {report['experts']} experts are on the card")
        link = asyncio.run(link_rate(open_device(options.device)))
        for test in report["tests"]:
            share = test["link_bytes_per_second"] / link
            print(f"  {traffic_line(test['test'], test)}; {share:.0%} of the link's {link / 1e9:.1f} GB/s")
    for test in report["tests"]:
        peer = max((run for run in runs if _name_of(run) == test["test"]), key=lambda run: run["avg_ts"])
        ours = test["tokens_per_second"]
        print(
            f"  {test['test']}: Strata {ours:.1f}, llama.cpp {peer['avg_ts']:.1f} tokens/s "
            f"(-ub {peer['n_ubatch']}): {ours / peer['avg_ts']:.2f}x"
        )
    for test in report["tests"]:
        if test["step"]:
            print(f"  {step_line(test['test'], test['step'])}")


def _sharing(model: Path, share: float) -> tuple[list[object], list[object]]:
    """Each engine's flags for keeping that share of the experts in VRAM, and the rest in RAM."""
    layers = describe(open_model(model), Settings()).source.experts
    in_ram, slots = round((1 - share) * len(layers)), round(share * sum(layer.count for layer in layers))
    return ["-ncmoe", in_ram, "-t", len(os.sched_getaffinity(0))], ["--expert-cache", slots]


def _name_of(run: dict[str, Any]) -> str:
    """A test of llama-bench, as `strata bench` names it."""
    name = f"pp{run['n_prompt']}" if run["n_prompt"] else f"tg{run['n_gen']}"
    return f"{name} @ d{run['n_depth']}" if run["n_depth"] else name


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
            processes = family(server.pid)[1:]
            before = sum(map(_cpu_seconds, processes))
            time.sleep(_IDLE_SECONDS)
            print(f"  idle for {_IDLE_SECONDS} s: {sum(map(_cpu_seconds, processes)) - before:.2f} s of CPU")
            peak = sum(status_bytes(process, "VmHWM") for process in processes)
        finally:
            server.terminate()
    kept = describe(open_model(model), Settings(_CONTEXT)).source.kv
    size, kv = model.stat().st_size, sum(storage.nbytes for storage in kept)
    print(f"  peak memory: model {size / 1e6:.0f} + KV {kv / 1e6:.0f} + {(peak - size - kv) / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=Path, help="the program, from a native build")
    parser.add_argument("models", type=Path, nargs="*")
    parser.add_argument("--device", default="cpu", help="cpu, or a card such as cuda")
    parser.add_argument("--rounds", type=int, default=3)
    on_cpu, on_card = parser.add_argument_group("on the CPU"), parser.add_argument_group("on a card")
    own = {
        True: [
            on_cpu.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0))),
            on_cpu.add_argument("--speed-only", action="store_true"),
        ],
        False: [
            on_card.add_argument("--prompt", type=int, default=4096),
            on_card.add_argument(
                "--depth", type=int, default=32768, help="of the second decode test; 0 skips it"
            ),
            on_card.add_argument("--share", type=float, default=1.0, help="of the experts that are in VRAM"),
            on_card.add_argument("--prefill", default="auto", help="Strata's tokens per chunk"),
        ],
    }
    options = parser.parse_args()
    for flag in own[options.device != "cpu"]:
        if getattr(options, flag.dest) != flag.default:
            parser.error(f"{flag.option_strings[0]} does not apply to --device {options.device}")
    for model in options.models:
        if options.device != "cpu":
            _compare_on_card(model, options)
            continue
        print(f"{model.name}, {options.threads} threads", flush=True)
        _compare(options.llama_bench, model, options.threads, options.rounds)
        if not options.speed_only:
            _serve(model, options.threads)


if __name__ == "__main__":
    main()
