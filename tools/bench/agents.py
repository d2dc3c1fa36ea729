"""Measures what drafts from repeated text and batching gain, and what a turn waits for.

python -m tools.bench.agents drafts|streams|turns|steps MODEL [--repeats N] [flags of strata-serve]

drafts   a real model rewrites a pasted source file, and writes prose
streams  eight requests at once
turns    the first token after new ones on 8,192 cached, by which a table of n-grams on disk is judged
steps    how long the card waits for the host in a decode step, or with --mtp in a round of rigged drafts
"""

import argparse
import asyncio
import colorsys
import inspect
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

import strata
from strata.cli.arguments import parse_serve
from strata.cli.bench import step_line, step_times
from strata.cli.flags import engine_options

_Open = Callable[..., AbstractAsyncContextManager[strata.Engine]]

_SOURCE = inspect.getsource(colorsys).partition("# HLS:")[0].partition("# Some floating")[2]
_TASKS = {
    "rewrite": f"```python\n#{_SOURCE}```\n"
    "Write this file out again in full, with ONE_THIRD renamed to THIRD.",
    "prose": "Write an essay on how the printing press changed the way that Europe argued about science.",
}
_TOKENS = 256
_STREAMS = 8
_CACHED, _PROMPTS = 8192, (32, 300, 1500, 4096)
# As in `strata bench`: random output uses the experts evenly.
_AT_RANDOM: dict[str, Any] = {"temperature": 100, "top_k": 0, "top_p": 1, "ignore_eos": True}


async def _finish(events: strata.Generation) -> tuple[list[int], strata.Done]:
    *others, done = [event async for event in events]
    assert isinstance(done, strata.Done)
    return [event.id for event in others if isinstance(event, strata.Token)], done


def _random_ids(engine: strata.Engine, count: int) -> list[int]:
    return random.choices(range(256, engine.info.vocab_size * 3 // 4), k=count)


async def _in_turns(repeats: int, *trials: Callable[[], Awaitable[float]]) -> list[float]:
    """Returns the median of each after a round to warm up. They alternate, since a machine's speed drifts."""
    rounds = [[await trial() for trial in trials] for _ in range(1 + repeats)]
    return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]


async def _explain(name: str, engine: strata.Engine, streams: int) -> None:
    """Prints where a step's time goes, half-way through the requests."""
    asked = [engine.profile(_random_ids(engine, 8), max_tokens=_TOKENS, **_AT_RANDOM) for _ in range(streams)]
    windows, *_ = await asyncio.gather(*asked)
    print(step_line(name, step_times(windows[len(windows) // 4 : -len(windows) // 4])))


async def _drafts(opened: _Open, repeats: int) -> None:
    answers: dict[strata.Engine, tuple[list[int], strata.Done]] = {}

    async def rate(engine: strata.Engine, task: str) -> float:
        events = engine.chat([{"role": "user", "content": task}], max_tokens=_TOKENS, temperature=0)
        _, done = answers[engine] = await _finish(events)
        return (done.completion_tokens - 1) / done.decode_seconds

    fixed = {"max_context": 2048, "conversation_cache_mib": 0}
    async with opened(**fixed, spec=0) as plain, opened(**fixed) as drafting:
        for name, task in _TASKS.items():
            before, after = await _in_turns(
                repeats, partial(rate, plain, task), partial(rate, drafting, task)
            )
            ids, done = answers[drafting]
            assert ids == answers[plain][0]
            print(
                f"{name}: {after:.1f} tokens/s against {before:.1f}, {after / before:.2f}x; "
                f"{len(ids)} tokens, {done.drafts_accepted} of {done.drafts_proposed} drafts accepted"
            )


async def _streams(opened: _Open, repeats: int) -> None:
    async def rate(engine: strata.Engine, streams: int) -> float:
        asked = [
            engine.generate(_random_ids(engine, 8), max_tokens=_TOKENS, **_AT_RANDOM) for _ in range(streams)
        ]
        began = time.perf_counter()
        await asyncio.gather(*map(_finish, asked))
        return streams * _TOKENS / (time.perf_counter() - began)

    async with opened(max_context=4096, parallel=_STREAMS, spec=0) as engine:
        one, all_ = await _in_turns(repeats, partial(rate, engine, 1), partial(rate, engine, _STREAMS))
        print(f"{_STREAMS} streams: {all_:.1f} tokens/s against {one:.1f}, {all_ / one:.2f}x, with prompts")
        await _explain(f"{_STREAMS} streams", engine, _STREAMS)


async def _turns(opened: _Open, repeats: int) -> None:
    async def first_token(count: int) -> float:
        await asyncio.sleep(0.2)  # a tool runs, and the last turn is saved
        text.extend(_random_ids(engine, count))
        began = time.perf_counter()
        ids, done = await _finish(engine.generate(text, max_tokens=1))
        seconds = time.perf_counter() - began
        assert done.cached_tokens >= len(text) - count - 1
        text.extend(ids)
        return seconds

    async with opened(spec=0) as engine:
        text = _random_ids(engine, _CACHED)
        text += (await _finish(engine.generate(text, max_tokens=_TOKENS // 4, **_AT_RANDOM)))[0]
        for count in _PROMPTS:
            (seconds,) = await _in_turns(repeats, partial(first_token, count))
            print(f"{count} tokens: the first token after {seconds * 1e3:.1f} ms", flush=True)


async def _steps(opened: _Open, repeats: int) -> None:
    async with opened() as engine:
        await _finish(engine.generate(_random_ids(engine, 8), max_tokens=_TOKENS, **_AT_RANDOM))
        for _ in range(repeats):
            await _explain(f"decode on {engine.info.device}", engine, 1)


_TESTS = {"drafts": _drafts, "streams": _streams, "turns": _turns, "steps": _steps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("test", choices=_TESTS)
    parser.add_argument("model")
    parser.add_argument("--repeats", type=int, default=5)
    arguments, flags = parser.parse_known_args()
    given: dict[str, Any] = {"expert_profile_save": False, "conversation_disk_mib": 0} | engine_options(
        parse_serve(flags)
    )

    def opened(**options: Any) -> AbstractAsyncContextManager[strata.Engine]:
        return strata.Engine.open(arguments.model, **given | options)

    random.seed(0)
    asyncio.run(_TESTS[arguments.test](opened, arguments.repeats))


if __name__ == "__main__":
    main()
