"""Where plans put the KV cache of Flash-Next at the longest context, and what that costs."""

import numpy as np
import pytest

import strata
from strata.models.registry import describe
from strata.ops.catalogue import Target
from strata.ops.indexer import SCORE_BYTES
from strata.ops.program import Kind, Launch, transfers
from strata.worker.planning.cache_manager import CacheConfig, DeviceCacheManager
from strata.worker.planning.plan import MemoryBudget, make_plan
from tests.support.hollow_files import flash_next_header
from tests.support.launches import launch_of

pytestmark = pytest.mark.long

LONGEST = 524_288


def plan(context, **options):
    """Plans the published model for a large card."""
    launch, budget = launch_of(max_context=context, **options), MemoryBudget("card", 30 << 30, 4 << 30)
    return make_plan(describe(flash_next_header()), launch, Target("gpu", 32), budget)


@pytest.mark.parametrize(("kv", "nbytes"), [("fp16", 2048), ("int8", 1056), ("k8v4", 816), ("q4_0", 576)])
def test_flash_next_is_planned_at_the_longest_context(kv, nbytes):
    planned = plan(LONGEST, kv=kv)
    # Pooled keys add 64 bytes a token to each of 12 layers. The recurrent state does not grow.
    assert 0 < planned.kv_bytes - 12 * LONGEST * (nbytes + 64) < 140 << 20
    for program in planned.programs.by_shape.values():
        for launch in (command for command in transfers(program) if isinstance(command, Launch)):
            assert max(launch.grid[1:]) < 1 << 16
            assert all(number < 1 << 32 for number in launch.numbers)


def test_the_context_adds_a_bounded_amount_of_scratch():
    short, long = (plan(context).layout.nbytes(Kind.SCRATCH) for context in (8192, LONGEST))
    assert long <= short + SCORE_BYTES


@pytest.mark.parametrize(
    ("ratios", "context", "least"),
    [([4], LONGEST, 16_416), ([4] * 7 + [16], LONGEST, 16_512), ([4], 900, 900)],
)
def test_too_few_resident_positions_are_refused_with_the_least(ratios, context, least):
    model = describe(flash_next_header(**{"attention.compress_ratios": np.resize(ratios, 48)}))

    def caches(positions):
        return DeviceCacheManager(
            model, CacheConfig.of(launch_of(max_context=context, kv_resident=positions))
        )

    for positions in (1, least - 1):
        with pytest.raises(strata.OptionError, match=f"use at least {least}$"):
            caches(positions)
    assert (caches(least).fetch_counter is None) == (least == 900)


def test_flash_next_at_the_longest_context_leaves_its_cache_on_the_host():
    whole, limited = (plan(LONGEST, kv_resident=n) for n in (0, 32_768))
    layer_bytes = LONGEST * 2048
    assert limited.layout.nbytes(Kind.HOST) - whole.layout.nbytes(Kind.HOST) == 12 * layer_bytes + 256
    # A layer's tables have 4 bytes for each block and 8 for each slot.
    assert whole.kv_bytes - limited.kv_bytes == 12 * (layer_bytes - 32_768 * 2048 - LONGEST - 65_536 - 4)
    assert limited.scratch_bytes <= whole.scratch_bytes + layer_bytes


def test_nothing_changes_when_the_context_is_resident():
    plain, roomy = (plan(32_768, kv_resident=n) for n in (0, 32_768))
    assert [vars(part) for part in roomy.layout.allocations] == [vars(p) for p in plain.layout.allocations]
