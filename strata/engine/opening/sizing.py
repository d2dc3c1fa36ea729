"""Chooses the size of the model where the user has named `flash-next` without one."""

import dataclasses
import logging
import os

from strata._options import EngineOptions
from strata._tasks import in_thread
from strata.engine.workers.launcher import survey
from strata.engine.workers.split import cards_for
from strata.estimate.machines import NamedMachine
from strata.weights.hub.published import SIZED_MODEL, WEIGHT_BYTES, WORKING_BYTES, best_size, fits

logger = logging.getLogger(__name__)


async def with_size(options: EngineOptions, named: NamedMachine | None = None) -> EngineOptions:
    """Returns the same options, in which a bare `flash-next` has become `flash-next:SIZE`."""
    model = options.model
    if not isinstance(model, str) or model.lower() != SIZED_MODEL:
        return options
    if await in_thread(lambda: os.path.isfile(model)):  # noqa: PTH113 (Path's own can raise)
        return options
    size, reason = await _choose([] if named else await in_thread(_downloaded), options, named)
    logger.info("using %s:%s, %s; name a size for another", SIZED_MODEL, size, reason)
    return dataclasses.replace(options, model=f"{SIZED_MODEL}:{size}")


def _downloaded() -> list[str]:
    from strata.weights.hub.resolve import downloaded_sizes

    return downloaded_sizes(SIZED_MODEL)


async def _choose(
    downloaded: list[str], options: EngineOptions, named: NamedMachine | None
) -> tuple[str, str]:
    """Returns the size to use, preferring those `downloaded`, and the reason for the log."""
    comparable = [size for size in downloaded if size in WEIGHT_BYTES]
    if downloaded and len(comparable) < 2:
        return (comparable or downloaded)[0], "which is already downloaded"
    machine, split = await survey(options, named), options.split
    used = cards_for(split, machine.cards, listed="," in options.device) if split else [0]
    vram, ram = sum(machine.cards[place].free_bytes for place in set(used)), machine.ram_bytes
    size = best_size(comparable or WEIGHT_BYTES, vram + ram)
    kind = "downloaded size" if downloaded else "size"
    weights = (
        f"{WEIGHT_BYTES[size] / 1e9:.1f} GB of weights and {WORKING_BYTES / 1e9:.0f} GB of working memory"
    )
    memory = f"{ram / 1e9:.1f} GB of RAM"
    if vram:
        memory = f"{vram / 1e9:.1f} GB of VRAM and {memory}"
    if fits(size, vram + ram):
        return size, f"the best {kind} whose {weights} fit in the usable {memory}"
    return size, f"the smallest {kind}, as even its {weights} exceed the usable {memory}"
