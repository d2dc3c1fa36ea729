"""Faults at random points of a stream of random requests."""

import asyncio
import gc
import random
import re
from collections import Counter
from itertools import cycle
from pathlib import Path

import pytest

import strata
from tests.support import tiny_model
from tests.support.engines import children, eventually, open_descriptors
from tests.support.faulty_engines import SMALL_CACHE, sample_until_error
from tools.bench.processes import status_bytes

pytestmark = pytest.mark.long

# Each ends the worker that meets it, which brings on the next.
AT_ONCE = ["lost", "crash", "unknown", "no-memory", "nan", "bad-route", "eio"]
AFTER_A_WAIT = ["stall", "hang", "leak", "linger"]
WHILE_LOADING = ["lost", "crash", "no-alloc", "bad-build"]
CLIENTS = 3
MOST_GROWTH = 8 << 20


def schedule(rng, count, kinds, stages):
    faults = []
    for number, kind in enumerate(rng.sample(kinds * -(-count // len(kinds)), count)):
        window, stage = rng.randint(1, rng.choice([4, 20, 60])), rng.randint(1, stages)
        if number and kinds != AT_ONCE and rng.random() < 0.1:
            kind, window = rng.choice(WHILE_LOADING), 0
        faults.append(f"{kind}@{window}:{stages if kind == 'nan' else stage}")
    return ",".join(faults)


def random_request(rng):
    prompt = rng.choices(range(tiny_model.VOCABULARY), k=rng.randint(1, 80))
    return {"prompt": prompt, "count": rng.randint(1, 24), "seed": rng.randrange(1 << 32)}


def own_rss():
    gc.collect()
    return status_bytes(Path("/proc/self"), "RssAnon")


def soak(*arguments):
    return pytest.param(*arguments, marks=[pytest.mark.verify, pytest.mark.timeout(3600)])


@pytest.mark.parametrize(
    ("count", "kinds", "device", "timeout"),
    [
        (7, AT_ONCE, "cpu", None),
        soak(200, AT_ONCE + AFTER_A_WAIT, "cpu", 2),
        soak(30, AT_ONCE + AFTER_A_WAIT, "sim:b70,sim:b70", 3),
    ],
    ids=["7", "200", "30 on two cards"],
)
async def test_each_request_gets_its_tokens_or_a_named_error_and_nothing_leaks(
    moe, monkeypatch, caplog, count, kinds, device, timeout
):
    monkeypatch.setattr("strata.engine.scheduling.retries.RESTART_DELAYS", (0.0, 0.01, 0.01, 0.01))
    monkeypatch.setattr("strata.engine.scheduling.retries.PROBE_DELAYS", (0.01,))
    rng, cards, endings, sizes = random.Random(count), device.split(","), Counter(), []
    requests = [random_request(rng) for _ in range(min(count, 40))]
    async with moe.open(device=cards[0]) as engine:
        cases = cycle([(request, (await sample_until_error(engine, **request))[0]) for request in requests])
    descriptors, others = open_descriptors(), children()

    async def client(engine):
        while engine.status.restarts < count:
            request, expected = next(cases)
            # Requests repeat, and an answer from another's cache entry would differ by rounding.
            tokens, error = await sample_until_error(engine, **request, cache_salt=str(rng.random()))
            assert isinstance(error, strata.DeviceError | strata.ModelError | None)
            assert "internal error" not in str(error)
            assert len(expected) == request["count"]
            assert tokens == (expected[: len(tokens)] if error else expected)
            endings[type(error).__name__ if error else "whole"] += 1
            await eventually(lambda: engine.status.state != "failed")
            if not sizes and engine.status.restarts >= count // 10:
                sizes.append(own_rss())

    faults = schedule(rng, count, kinds, len(cards))
    async with moe.open(
        faults, device, window_timeout=timeout, stream_experts=False, **SMALL_CACHE
    ) as engine:
        serving = open_descriptors()
        await asyncio.gather(*(client(engine) for _ in range(CLIENTS)))
        await eventually(lambda: engine.status.state == "ready")
        assert await sample_until_error(engine, **(case := next(cases))[0]) == (case[1], None)
        assert (open_descriptors(), len(children() - others)) == (serving, len(cards))
        growth = own_rss() - sizes[0]
    met = Counter(re.findall(r"injecting the fault ([a-z-]+)@", caplog.text))
    print(f"\n{met.total()} faults {dict(met)}, requests {dict(endings)}, the engine grew {growth >> 10} KiB")
    assert met.total() == count
    assert endings["whole"] > endings.total() / 2
    assert open_descriptors() == descriptors
    assert growth < MOST_GROWTH
