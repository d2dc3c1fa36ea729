"""Measures a model under memory caps, through HTTP: its streaming beside the disk's rate, and its memory.

python -m tools.bench.tiers MODEL [--prompt N] [--generate N] [--beside CHECKOUT] [flags of strata-serve]
"""

import argparse
import ctypes
import mmap
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from strata.linux.memory import map_pages
from tools.bench.processes import family, status_bytes
from tools.bench.served import AT_RANDOM, Server, Times, serving

_MIB = 1 << 20
_TRIAL_BYTES = 3 << 30
_STRIPE_BYTES = 64 * _MIB
_TRIALS = [(4, 8 * _MIB), (8, _MIB), (16, _MIB)]  # threads, and bytes in a read


def _disk_rate(path: Path, threads: int, size: int, trial: int) -> float:
    """Measures the disk by plain O_DIRECT reads, without Strata's reader. No two runs share a stripe."""
    end = path.stat().st_size
    stripes = range(0, end, _STRIPE_BYTES)[trial :: max(len(_TRIALS), end // _TRIAL_BYTES)]
    offsets = [offset for start in stripes for offset in range(start, start + _STRIPE_BYTES, size)]
    file = os.open(path, os.O_RDONLY | os.O_DIRECT)

    def read(thread: int) -> int:
        _, pages = map_pages(size)
        return sum(os.preadv(file, [pages], offset) for offset in offsets[thread::threads])

    began = time.monotonic()
    with ThreadPoolExecutor(threads) as pool:
        nbytes = sum(pool.map(read, range(threads)))
    os.close(file)
    return nbytes / (time.monotonic() - began)


def _cached_bytes(path: Path) -> int:
    with path.open("rb") as file:
        pages = np.memmap(file, mode="r")
    resident = np.zeros(-(-pages.nbytes // mmap.PAGESIZE), np.uint8)
    ctypes.CDLL(None).mincore(pages.ctypes, ctypes.c_size_t(pages.nbytes), resident.ctypes)
    return int(np.count_nonzero(resident & 1)) * mmap.PAGESIZE


def _measure(server: Server, prompt: int, steps: int, disk: float) -> Times:
    """Times one request, and reports the server's memory and its use of the drive."""
    before = [server.traffic]
    ids = random.Random(0).choices(range(server.vocabulary), k=prompt)
    times = server.time(ids, steps, lambda: before.append(server.traffic), seed=0, **AT_RANDOM)
    memory, peak = server.monitor()["memory"], sum(status_bytes(each, "VmHWM") for each in family(server.pid))
    print(
        f"  {memory['experts_on_disk']:,} experts on disk only, with a context of {memory['max_context']:,}"
    )
    print(f"  peak RAM {peak >> 20:,} MiB; {_cached_bytes(server.model) >> 20:,} MiB of the file is cached")
    for name, tokens, seconds, traffic, waits in (
        ("prompt", prompt, times.first_token, before[1] - before[0], "stalled_seconds"),
        ("decode", steps, times.decode, server.traffic - before[1], "disk_seconds"),
    ):
        rate, chosen = traffic["disk_bytes"] / seconds, traffic["vram"] + traffic["ram"] + traffic["disk"]
        print(
            f"  {name}: {tokens / seconds:.1f} tokens/s, with {traffic['disk'] / max(chosen, 1):.0%} of the "
            f"chosen experts on disk. The drive gives {rate / 1e9:.2f} GB/s, {rate / disk:.0%} of its rate, "
            f"and is waited for during {traffic[waits] / seconds:.0%} of the time"
        )
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--prompt", type=int, default=4096)
    parser.add_argument("--generate", type=int, default=256)
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="another version, to time likewise")
    arguments, flags = parser.parse_known_args()
    path = arguments.model
    with path.open("rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    rates = [_disk_rate(path, *trial, index) for index, trial in enumerate(_TRIALS)]
    for (threads, size), rate in zip(_TRIALS, rates, strict=True):
        print(f"O_DIRECT, {threads} reads of {size // _MIB} MiB at once: {rate / 1e9:.2f} GB/s")
    runs = []
    for checkout in dict.fromkeys([None, arguments.beside]):
        with serving(path, *flags, checkout=checkout) as server:
            print(f"{checkout or 'This version'}, ready after {server.ready_seconds:.0f} s", flush=True)
            runs.append(_measure(server, arguments.prompt, arguments.generate, max(rates)))
    ours, *others = runs
    for other in others:
        print(f"prompt {other.first_token / ours.first_token:.2f}x, decode {other.decode / ours.decode:.2f}x")


if __name__ == "__main__":
    main()
