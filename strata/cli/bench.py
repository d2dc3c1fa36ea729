"""`strata bench` runs llama-bench's two tests, of prompt and of decode speed, through the library."""

import argparse
import json
import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import strata
from strata.cli.flags import text_engine_options
from strata.cli.progress import open_engine
from strata.cli.signals import run_until_signal
from strata.cli.traffic import traffic_line, traffic_stats

# llama-bench feeds a random id at every step. A model left to itself soon repeats a few tokens, whose
# experts stay in the caches. At this temperature every token is about as likely as any other.
_AT_RANDOM = strata.Sampling(
    temperature=100, top_k=0, top_p=1, min_p=0, repetition_penalty=1, ignore_eos=True
)

# Random ids teach nothing about real text, offer nothing to draft from, and are never asked about again.
_PLAIN: dict[str, Any] = {"expert_profile_save": False, "spec": 0, "conversation_cache_mib": 0, "parallel": 1}


@dataclass(frozen=True)
class _Test:
    """One test, which is one request. Its prompt is timed, or else `generate` decode steps if positive."""

    name: str
    prompt: int
    generate: int

    @property
    def context(self) -> int:
        return self.prompt + 1 + self.generate  # reading the prompt yields a token too


def run(args: argparse.Namespace) -> None:
    tests = _tests(args)
    options = _PLAIN | text_engine_options(args)
    needed = max(test.context for test in tests)
    if options.setdefault("max_context", needed) < needed:
        raise strata.OptionError(f"these tests need a context of {needed} tokens; raise --max-context")
    report = run_until_signal(partial(_measure_all, args, options, tests))
    print(json.dumps(report, indent=2) if args.json else _table(report))


def _tests(args: argparse.Namespace) -> list[_Test]:
    """Returns the tests that the flags ask for."""
    tests = []
    if args.prompt:
        tests.append(_Test(f"pp{args.prompt}", args.prompt, 0))
    if args.generate:
        for depth in args.depth:
            name = f"tg{args.generate} @ d{depth}" if depth else f"tg{args.generate}"
            tests.append(_Test(name, max(depth, 1), args.generate))
    elif any(args.depth):
        raise strata.OptionError("--depth applies to the decode test, which --generate 0 skips")
    if not tests:
        raise strata.OptionError("--prompt and --generate are both 0; give one of them a length")
    return tests


async def _measure_all(
    args: argparse.Namespace, options: dict[str, Any], tests: list[_Test]
) -> dict[str, Any]:
    """Opens the model, runs every test, and returns the report that `--json` prints."""
    async with open_engine(args.model, options) as engine:
        info = engine.info
        return {
            "model": info.name,
            "path": str(info.path),
            "device": info.device,
            "max_context": info.max_context,
            "kv": info.memory.kv,
            "prefill": info.memory.prefill,
            "experts": info.memory.experts,
            "expert_slots": info.memory.expert_slots,
            "seed": args.seed,
            "tests": [await _measure(engine, test, args) for test in tests],
        }


async def _measure(engine: strata.Engine, test: _Test, args: argparse.Namespace) -> dict[str, Any]:
    """Runs one test `--repeats` times after a warm-up, and returns its part of the report."""
    repeats, rng = args.repeats, random.Random(args.seed)
    await _request(engine, test, rng)  # the warm-up
    runs = [await _request(engine, test, rng) for _ in range(repeats)]
    tokens = test.generate or test.prompt
    times = [done.decode_seconds if test.generate else done.prompt_seconds for done in runs]
    rates = [tokens / seconds for seconds in times]
    traffic = [done.decode_traffic if test.generate else done.traffic for done in runs]
    step = step_times(await _windows(engine, test, rng, by_kernel=False)) if test.generate else None
    profile = kernel_profile(await _windows(engine, test, rng, by_kernel=True)) if args.profile else None
    return {
        "test": test.name,
        "tokens": tokens,
        "tokens_per_second": statistics.mean(rates),
        "deviation": statistics.stdev(rates) if repeats > 1 else None,
        "samples": rates,
        "expert_loads": sum(done.traffic.disk for done in runs),
        **traffic_stats(traffic, sum(times)),
        "step": step,
        "profile": profile,
    }


def _draw(engine: strata.Engine, test: _Test, rng: random.Random) -> tuple[list[int], strata.Sampling]:
    """Returns a random prompt for the test, and the sampling that continues it at random."""
    prompt = rng.choices(range(engine.info.vocab_size), k=test.prompt)
    return prompt, _AT_RANDOM | {"max_tokens": test.generate + 1, "seed": rng.getrandbits(63)}


async def _windows(
    engine: strata.Engine, test: _Test, rng: random.Random, by_kernel: bool
) -> list[strata.WindowTiming]:
    """Returns the timings of the test's windows. Timestamps cost a little, so they get their own run."""
    prompt, sampling = _draw(engine, test, rng)
    windows = await engine.profile(prompt, by_kernel=by_kernel, **sampling)
    times_prompt = test.generate == 0
    return [window for window in windows if window.prompt == times_prompt]


async def _request(engine: strata.Engine, test: _Test, rng: random.Random) -> strata.Done:
    prompt, sampling = _draw(engine, test, rng)
    *_, done = [event async for event in engine.generate(prompt, **sampling)]
    assert isinstance(done, strata.Done)
    return done


def _table(report: dict[str, Any]) -> str:
    """Returns the report as text for people."""
    lines = ["{model} on {device}".format(**report), f"{'test':<20}{'tokens/s':>10}"]
    for test in report["tests"]:
        deviation = "" if test["deviation"] is None else f" +- {test['deviation']:.2f}"
        lines.append(f"{test['test']:<20}{test['tokens_per_second']:>10.2f}{deviation}")
    lines += [traffic_line(test["test"], test) for test in report["tests"] if test["hit_rate"] is not None]
    lines += [step_line(test["test"], test["step"]) for test in report["tests"] if test["step"]]
    for test in report["tests"]:
        if test["profile"]:
            lines += ["", *kernel_table(test["test"], test["profile"])]
    return "\n".join(lines)


def step_times(windows: Sequence[strata.WindowTiming]) -> dict[str, Any]:
    """Returns the mean times of decode steps. The gap between a prompt and the first is left out."""
    gaps = [window.host_seconds for window in windows[1:] if window.host_seconds is not None]
    device = statistics.mean(window.device_seconds for window in windows)
    stalled = statistics.mean(window.stalled_seconds for window in windows)
    host = statistics.mean(gaps) if gaps else None
    return {
        "launches": statistics.mean(window.launches for window in windows),
        "device_seconds": device,
        "stalled_seconds": stalled,
        "host_seconds": host,
        "host_share": None if host is None else host / (host + device + stalled),
    }


def kernel_profile(windows: Sequence[strata.WindowTiming]) -> dict[str, Any]:
    """Returns each kernel's mean time and bytes per window, with the slowest kernel first."""
    alike = defaultdict(list)
    for window in windows:
        # Bytes may grow with the position, so launches are told apart by their rank in size.
        ranks: defaultdict[object, int] = defaultdict(int)
        for kernel in sorted(window.kernels, key=lambda kernel: kernel.bytes / kernel.launches):
            key = kernel.name, kernel.grid, kernel.team
            alike[*key, ranks[key]].append(kernel)
            ranks[key] += 1
    ceiling, count = windows[0].copy_bytes_per_second, len(windows)
    rows = []
    for (name, grid, team, _), kernels in alike.items():
        seconds, nbytes = sum(kernel.seconds for kernel in kernels), sum(kernel.bytes for kernel in kernels)
        rate = nbytes / seconds if seconds else None  # a coarse clock may see no time pass
        rows.append(
            {
                "name": name,
                "grid": list(grid),
                "team": team,
                "launches": sum(kernel.launches for kernel in kernels) / count,
                "seconds": seconds / count,
                "bytes": nbytes / count,
                "bytes_per_second": rate,
                "of_ceiling": rate / ceiling if rate is not None and ceiling else None,
            }
        )
    return {
        "windows": count,
        "copy_bytes_per_second": ceiling,
        "device_seconds": statistics.mean(window.device_seconds for window in windows),
        "kernels": sorted(rows, key=lambda row: row["seconds"], reverse=True),
    }


def step_line(test: str, step: dict[str, Any]) -> str:
    """Returns the result of `step_times` as one line for people."""
    line = (
        f"{test}, per step: {step['launches']:.0f} launches, {step['device_seconds'] * 1e6:,.0f} us on the "
        f"device, {step['stalled_seconds'] * 1e6:,.0f} us stalled within it"
    )
    if step["host_seconds"] is None:
        return line
    return f"{line}, {step['host_seconds'] * 1e6:,.0f} us between steps ({step['host_share']:.1%})"


def kernel_table(test: str, profile: dict[str, Any]) -> list[str]:
    """Returns the result of `kernel_profile` as the lines of a table."""
    kernels = profile["kernels"]
    total, width = sum(row["seconds"] for row in kernels), max(len(row["name"]) for row in kernels)
    lines = [
        f"{test}, per window (of {profile['windows']}): {total * 1e6:,.0f} us in kernels, "
        f"{sum(row['bytes'] for row in kernels) / 1e6:,.1f} MB; "
        f"a copy moves {profile['copy_bytes_per_second'] / 1e9:,.1f} GB/s",
        f"{'kernel':<{width}}{'grid x team':>20}{'launches':>9}{'us':>11}{'share':>7}"
        f"{'us each':>10}{'MB each':>9}{'GB/s':>8}{'of copy':>8}",
    ]
    for row in kernels:
        x, y, z = row["grid"]
        grid = ",".join(map(str, [x, y, z] if z > 1 else [x, y] if y > 1 else [x])) + f" x {row['team']}"
        rate = (
            ""
            if row["of_ceiling"] is None
            else f"{row['bytes_per_second'] / 1e9:>8.1f}{row['of_ceiling']:>8.0%}"
        )
        lines.append(
            f"{row['name']:<{width}}{grid:>20}{row['launches']:>9.4g}{row['seconds'] * 1e6:>11.1f}"
            f"{row['seconds'] / total:>7.1%}{row['seconds'] / row['launches'] * 1e6:>10.1f}"
            f"{row['bytes'] / row['launches'] / 1e6:>9.2f}{rate}"
        )
    return lines
