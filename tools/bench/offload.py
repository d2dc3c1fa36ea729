"""Times a model whose experts do not fit the card, beside llama.cpp with its own expert cache.

    python -m tools.bench.offload LLAMA_TIMER MODEL [--setup="OPTIONS"]... [flags of strata-serve]

Strata is timed through HTTP, without drafts, on an NVIDIA card. The peer then gets as much VRAM for experts
as Strata's slots had, pinned memory, and whichever of the CPU shares is best for each test. Both read a
prompt and decode for a while before they are timed. Each set-up has a server of its own, and may have
further flags of strata-serve and these options:

    --threads N         of both engines
    --link GB/S         holds Strata's link to this rate, but not the peer's
    --peer-shares S...  of its misses that the peer's CPU takes
"""

import argparse
import os
import random
import re
import shlex
import statistics
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tools.bench.llama_timer import LlamaTimer, PeerSettings, llama_timer
from tools.bench.served import AT_RANDOM, Server, serving

_PROMPT_TOKENS = 4096
_WARM_UP_STEPS = 192  # which fill the caches of experts
_TIMED_STEPS = 128
_PEER_CONTEXT = 16384


class _Speed(NamedTuple):
    """Tokens a second."""

    prompt: float
    decode: float


def _time_strata(server: Server, rounds: int) -> _Speed:
    """Returns the medians of some rounds, and reports how they used each path."""
    rng, speeds, used, seconds = random.Random(0), [], Counter[str](), 0.0
    vocabulary = server.vocabulary
    before: list[Counter[str]] = []  # the traffic so far, when a round's first token came
    server.time(rng.choices(range(vocabulary), k=_PROMPT_TOKENS), _WARM_UP_STEPS, **AT_RANDOM)
    for _ in range(rounds):
        prompt, at_start = rng.choices(range(vocabulary), k=_PROMPT_TOKENS), server.traffic
        times = server.time(prompt, _TIMED_STEPS, lambda: before.append(server.traffic), **AT_RANDOM)
        speeds.append(_Speed(_PROMPT_TOKENS / times.first_token, _TIMED_STEPS / times.decode))
        sent = before[-1] - at_start
        used += server.traffic - before.pop()
        seconds += times.decode
    sent_gb, waited = sent["link_bytes"] / 1e9, sent["stalled_seconds"] / times.first_token
    print(
        f"  the last prompt sent {sent_gb:.1f} GB at {sent_gb / times.first_token:.1f} GB/s, "
        f"and waited for them during {waited:.0%} of its time"
    )
    print(f"  decode has {used['vram'] / (used['vram'] + used['ram'] + used['disk']):.1%} hits")
    if measured := re.search(r"link at ([\d.]+) GB/s while the CPU computes ([\d.]+)", server.log):
        for path, ceiling in zip(("link", "cpu"), map(float, measured.groups()), strict=True):
            rate = used[f"{path}_bytes"] / seconds / 1e9
            print(f"  {path}: {rate:.1f} GB/s, {rate / ceiling:.0%} of the {ceiling} measured at load")
    return _Speed(*map(statistics.median, zip(*speeds, strict=True)))


def _time_peer(peer: LlamaTimer, settings: PeerSettings) -> _Speed:
    peer.new_context(settings)
    peer.feed(_PROMPT_TOKENS)
    peer.decode(_WARM_UP_STEPS)
    peer.clear()
    speed = _Speed(_PROMPT_TOKENS / peer.feed(_PROMPT_TOKENS), _TIMED_STEPS / peer.decode(_TIMED_STEPS))
    print(f"  llama.cpp with {settings}: prompt {speed.prompt:.0f}, decode {speed.decode:.1f}", flush=True)
    return speed


def _compare(peer: LlamaTimer, model: Path, words: list[str], rounds: int) -> None:
    """Times both engines in one set-up, and prints the ratios."""
    parser = argparse.ArgumentParser(prog="--setup", allow_abbrev=False)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--link", type=float)
    parser.add_argument("--peer-shares", type=float, nargs="+", default=[0, 0.25, 0.5, 0.9])
    setup, flags = parser.parse_known_args(words)
    cap = {"STRATA_CUDA_LINK_GBS": str(setup.link)} if setup.link else {}
    with serving(
        model, "--device", "cuda", "--spec", 0, "--threads", setup.threads, *flags, checkout=None, **cap
    ) as server:
        print(f"{model.name} on {server.monitor()['model']['device']}, with {shlex.join(words)}")
        peer.await_loaded()
        ours = _time_strata(server, rounds)
        cache_mib = server.expert_cache_mib
    print(f"  Strata: prompt {ours.prompt:.0f}, decode {ours.decode:.1f} tokens/s", flush=True)
    runs = [
        _time_peer(peer, PeerSettings(_PEER_CONTEXT, 1, _PROMPT_TOKENS, setup.threads, cache_mib, share))
        for share in setup.peer_shares
    ]
    for test, our_rate, their_rates in zip(_Speed._fields, ours, zip(*runs, strict=True), strict=True):
        best = max(their_rates)
        print(f"  {test}: Strata {our_rate:.1f}, llama.cpp {best:.1f} tokens/s: {our_rate / best:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("llama_timer", type=Path, help="the program that is built from tools/bench/llama_timer.cpp")
    add("model", type=Path)
    add("--setup", action="append", help="may be given several times")
    add("--rounds", type=int, default=3, help="of Strata's")
    options, flags = parser.parse_known_args()
    for path in options.llama_timer, options.model:
        if not path.is_file():
            parser.error(f"{path} is no file; flags for the server go after the model")
    with llama_timer(options.llama_timer, options.model, experts_in_ram=True) as peer:
        for setup in options.setup or [""]:
            _compare(peer, options.model, [*flags, *shlex.split(setup)], options.rounds)


if __name__ == "__main__":
    main()
