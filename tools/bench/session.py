"""Times what a coding agent does, beside llama.cpp: short turns on a long conversation.

    python -m tools.bench.session LLAMA_TIMER STANDIN [options] [flags of strata-serve]

follow-ups  the first token after 32, 300 and 1,500 new ones on 8,192 cached
session     a system prompt of 12,000 tokens, then 30 turns that add 30 to 3,000 and get 50 to 400,
            with a side request now and then
drafts      with --mtp, decode with a draft layer whose guesses are rigged to be accepted at given rates

Strata is timed through HTTP, and but for the last test without drafts. llama.cpp is timed in its own process.
It keeps its cache, has a second sequence for side requests, and samples and saves nothing. If Strata's card
lacks experts, llama.cpp gets as much VRAM for its cache of them. Each test takes its best settings.
"""

import argparse
import math
import os
import random
import statistics
import time
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import NamedTuple

from tools.bench.llama_timer import LlamaTimer, PeerSettings, llama_timer
from tools.bench.served import AT_RANDOM, Server, Times, serving
from tools.bench.standin import END_OF_TURN

_CACHED, _FOLLOW_UPS, _ROUNDS = 8192, (32, 300, 1500), 3
_SYSTEM_TOKENS = 12_000
_OPENING = [END_OF_TURN, 1, 2, 3, 4]  # a template ends the turn, and then opens the reply
_TOOL_SECONDS = 0.1  # between two requests, which no figure counts
_WARM_UP_STEPS, _TIMED_STEPS = 192, 128
_DRAFTED_TOKENS = 384


class Turn(NamedTuple):
    """One request of the session."""

    added: int  # tokens
    answered: int
    is_side: bool = False  # it has nothing in common with the conversation


class _Trial(NamedTuple):
    """An engine's seconds for each follow-up, and for a decode step."""

    follow_ups: list[float]
    step: float


def session(turns: int = 30, seed: int = 0) -> list[Turn]:
    """Returns the requests. Short ones are the commoner: lengths are even in their logarithm."""
    rng = random.Random(seed)

    def between(least: int, most: int) -> int:
        return round(least * math.pow(most / least, rng.random()))

    requests = [Turn(_SYSTEM_TOKENS, between(50, 400))]
    for _ in range(turns):
        if rng.random() < 1 / 6:
            requests.append(Turn(between(300, 1000), between(10, 40), is_side=True))
        requests.append(Turn(between(30, 3000), between(50, 400)))
    return requests


def _ids(count: int) -> list[int]:
    return random.choices(range(END_OF_TURN), k=count)


def _ask(server: Server, prompt: list[int], steps: int, **sampling: float) -> Times:
    time.sleep(_TOOL_SECONDS)
    return server.time(prompt, steps, **AT_RANDOM, **sampling)


def _try_strata(server: Server) -> _Trial:
    text = _ids(_CACHED)
    text += _ask(server, text, _WARM_UP_STEPS).output
    times = _ask(server, text, _TIMED_STEPS)
    text += times.output
    follow_ups = []
    for count in _FOLLOW_UPS:
        seconds = []
        for _ in range(_ROUNDS):
            text += _ids(count)
            seconds.append(_ask(server, text, 0).first_token)
        follow_ups.append(statistics.median(seconds))
    return _Trial(follow_ups, times.decode / _TIMED_STEPS)


def _try_peer(peer: LlamaTimer, settings: PeerSettings) -> _Trial:
    peer.new_context(settings)
    peer.feed(_CACHED)
    peer.decode(_WARM_UP_STEPS)
    step = peer.decode(_TIMED_STEPS) / _TIMED_STEPS
    return _Trial(
        [statistics.median(peer.feed(count) for _ in range(_ROUNDS)) for count in _FOLLOW_UPS], step
    )


def _strata_session(server: Server, turns: list[Turn]) -> list[Times]:
    conversation: list[int] = []
    runs = []
    for turn in turns:
        prompt = [*(() if turn.is_side else conversation), *_ids(turn.added - len(_OPENING)), *_OPENING]
        runs.append(_ask(server, prompt, turn.answered - 1))
        if not turn.is_side:
            conversation = [*prompt, *runs[-1].output]
    return runs


def _peer_session(peer: LlamaTimer, settings: PeerSettings, turns: list[Turn]) -> list[Times]:
    peer.new_context(settings)
    peer.feed(settings.chunk, 1)  # to warm up, as Strata has
    peer.decode(_WARM_UP_STEPS, 1)
    runs = []
    for turn in turns:
        peer.clear(1)
        sequence = int(turn.is_side)
        runs.append(Times(peer.feed(turn.added, sequence), peer.decode(turn.answered - 1, sequence)))
    return runs


def _report_trial(name: str, trial: _Trial) -> None:
    follow_ups = ", ".join(f"{seconds * 1e3:.0f}" for seconds in trial.follow_ups)
    print(f"  {name}: follow-ups {follow_ups} ms; decode {1 / trial.step:.1f} tokens/s", flush=True)


def _report_session(name: str, turns: list[Turn], runs: list[Times]) -> float:
    """Prints a session's times, and returns their total."""
    total = sum(run.first_token + run.decode for run in runs)
    waits = [run.first_token for turn, run in zip(turns[1:], runs[1:], strict=True) if not turn.is_side]
    print(
        f"  {name}: session {total:.1f} s, of which {sum(run.decode for run in runs):.1f} in decode. "
        f"First token after {runs[0].first_token:.2f} s, and then a median of "
        f"{statistics.median(waits) * 1e3:.0f} ms and at most {max(waits) * 1e3:.0f}",
        flush=True,
    )
    return total


def _time_drafts(server: Server, rates: list[float], step: float) -> None:
    """Reports decode at each rigged rate, beside the seconds of a plain `step`."""
    text = _ids(_CACHED)
    for seed, rate in enumerate(rates):
        text += _ask(server, text, _WARM_UP_STEPS, seed=seed).output  # in which the width adapts
        before = server.monitor()["activity"]
        times = _ask(server, text, _DRAFTED_TOKENS, seed=seed)
        text += times.output
        after = server.monitor()["activity"]
        proposed, accepted = (after[key] - before[key] for key in ("drafts_proposed", "drafts_accepted"))
        rounds = _DRAFTED_TOKENS - accepted
        print(
            f"  drafts rigged to {rate:g}: {_DRAFTED_TOKENS / times.decode:.1f} tokens/s, "
            f"{_DRAFTED_TOKENS * step / times.decode:.2f}x plain decode. "
            f"A round has {proposed / rounds:.1f} drafts, "
            f"and takes {times.decode / rounds / step:.2f}x a plain step",
            flush=True,
        )


def _compare(stack: ExitStack, options: argparse.Namespace, flags: list[str]) -> float:
    """Runs the tests without drafts, and returns the seconds of Strata's decode step."""
    turns, in_ram = session(options.turns), bool(options.peer_shares)
    timer = llama_timer(options.llama_timer, options.model, experts_in_ram=in_ram)
    # It loads beside Strata, unless the card would then have to hold the model twice.
    peer = stack.enter_context(timer) if in_ram else None
    with serving(options.model, *flags, "--spec", 0) as server:
        print(f"{options.model.name} on {server.monitor()['model']['device']}, with {' '.join(flags)}")
        if peer:
            peer.await_loaded()
        cache_mib = server.expert_cache_mib if options.peer_shares else 0
        _report_trial("Strata", ours := _try_strata(server))
        our_seconds = _report_session("Strata", turns, _strata_session(server, turns))

    peer = peer or stack.enter_context(timer)
    tokens, trials = max(2 * _CACHED, sum(turn.added + turn.answered for turn in turns)), {}
    for chunk, share in product(options.peer_chunks, options.peer_shares or [0]):
        settings = PeerSettings(tokens, 2, chunk, options.threads, cache_mib, share)
        trials[settings] = _try_peer(peer, settings)
        _report_trial(f"llama.cpp with {settings}", trials[settings])
    steps = sum(turn.answered for turn in turns)
    best = min(
        trials,
        key=lambda each: steps * trials[each].step + len(turns) * statistics.mean(trials[each].follow_ups),
    )
    their_seconds = _report_session(f"llama.cpp with {best}", turns, _peer_session(peer, best, turns))

    for index, count in enumerate(_FOLLOW_UPS):
        theirs = min(trial.follow_ups[index] for trial in trials.values())
        print(f"  first token after {count}: {theirs / ours.follow_ups[index]:.2f}x")
    print(f"  decode: {min(trial.step for trial in trials.values()) / ours.step:.2f}x")
    print(f"  session: {their_seconds / our_seconds:.2f}x", flush=True)
    return ours.step


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("llama_timer", type=Path, help="the program that is built from tools/bench/llama_timer.cpp")
    add("model", type=Path)
    add("--turns", type=int, default=30)
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="of both engines")
    add("--peer-chunks", type=int, nargs="+", default=[2048, 4096], help="its -ub")
    add("--peer-shares", type=float, nargs="+", help="of misses for its CPU; without any, all lies in VRAM")
    add("--mtp", type=Path, help="a draft layer from tools.bench.standin_draft")
    add("--accept", type=float, nargs="+", default=[0.6, 0.8, 1], help="the rates to rig")
    options, flags = parser.parse_known_args()
    for path in options.llama_timer, options.model, options.mtp or options.model:
        if not path.is_file():
            parser.error(f"{path} is no file; flags for the server go after the model")
    flags += ["--threads", str(options.threads)]
    random.seed(0)
    with ExitStack() as stack:
        step = _compare(stack, options, flags)
    if options.mtp:
        rates, drafting = ",".join(map(str, options.accept)), ["--mtp", options.mtp.absolute(), "--spec", 4]
        with serving(options.model, *flags, *drafting, STRATA_BENCH_ACCEPT=rates) as server:
            _time_drafts(server, options.accept, step)


if __name__ == "__main__":
    main()
