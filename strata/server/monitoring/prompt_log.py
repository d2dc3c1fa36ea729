"""Logs how the reading of a long prompt is getting on."""

import logging
import time
from typing import NoReturn

import anyio

import strata

_log = logging.getLogger(__name__)

EVERY_SECONDS = 5.0


async def log_long_prompts(engine: strata.Engine) -> NoReturn:
    """Writes a line for each prompt that is being read at two looks in a row, and has got further."""
    seen: dict[tuple[int, int], tuple[float, int]] = {}  # by slot and length: a time, and the tokens read
    while True:
        await anyio.sleep(EVERY_SECONDS)
        now, before, seen = time.monotonic(), seen, {}
        for each in engine.activity.running:
            key, read, total = (each.slot, each.prompt_tokens), each.read_tokens, each.prompt_tokens
            then, earlier = seen[key] = before.get(key, (now, read))
            if earlier < read < total:
                rate, seen[key] = (read - earlier) / (now - then), (now, read)
                _log.info(
                    "slot %d has read %d of %d prompt tokens (%d%%), at %.0f a second; about %.0f s to go",
                    *(each.slot, read, total, 100 * read // total, rate, (total - read) / rate),
                )
            if read == total:
                del seen[key]
