"""Logs how the reading of a long prompt is getting on."""

import logging
from typing import NoReturn

import anyio

import strata

_log = logging.getLogger(__name__)

EVERY_SECONDS = 5.0


async def log_long_prompts(engine: strata.Engine) -> NoReturn:
    """Writes a line for each prompt that has got further since the last look, and is not yet read."""
    before = engine.activity
    while True:
        await anyio.sleep(EVERY_SECONDS)
        now = engine.activity
        # Tokens count a chunk at a time, so the rate goes by the time that those chunks took.
        fresh = now.prompt_tokens - now.cached_tokens - (before.prompt_tokens - before.cached_tokens)
        seconds, earlier, before = now.prompt_seconds - before.prompt_seconds, before.running, now
        for each in now.running:
            read, total = each.read_tokens, each.prompt_tokens
            if fresh > 0 and seconds > 0 and 0 < read < total and each not in earlier:
                _log.info(
                    "slot %d has read %d of %d prompt tokens (%d%%), at %.0f a second; about %.0f s to go",
                    *(
                        each.slot,
                        read,
                        total,
                        100 * read // total,
                        fresh / seconds,
                        (total - read) * seconds / fresh,
                    ),
                )
