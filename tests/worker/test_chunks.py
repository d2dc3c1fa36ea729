"""The lengths of a prompt's chunks, for plans of real shapes."""

import random

import pytest
from msgspec.structs import replace

from strata.models.registry import describe
from strata.ops.catalogue import Target
from strata.worker.chunks import ChunkCosts
from strata.worker.planning.context_length import memory_plan
from strata.worker.planning.plan import MemoryBudget, make_plan
from tests.support.hollow_files import flash_next_header, qwen3_30b_header
from tests.support.launches import launch_of

GIB = 1 << 30
B580 = Target("gpu", 20, 16)


def costs_of(header, vram, ram=99 * GIB, target=B580, **choices):
    budget = MemoryBudget("card", vram, 4 * GIB, ram)
    plan = make_plan(describe(header), launch_of("", "gpu", 131_072, kv="int8", **choices), target, budget)
    return plan.chunk_costs(target)


def lengths(costs, tokens, start=0):
    found = []
    while sum(found) < tokens:
        found.append(costs.next_length(start + sum(found), start + tokens, first=not found))
    return found


def test_a_model_that_does_not_fit_keeps_long_chunks_at_any_depth():
    costs = costs_of(qwen3_30b_header(), 18 * GIB, prefill=8192)
    assert 0.4 < costs.link * 13e9 / (costs.experts * 450e9) < 0.6  # about half the experts are in RAM
    assert [len(lengths(costs, tokens)) for tokens in (10_000, 50_000, 100_000)] == [2, 7, 13]


def test_with_nothing_to_send_chunks_shrink_so_that_others_wait_only_seconds():
    costs = costs_of(qwen3_30b_header(), 99 * GIB, target=Target("cpu", 2))
    assert costs.next_length(0, 100_000, first=True) == 512
    assert 1 < costs.next_length(99_000, 100_000, first=False) < 32


@pytest.mark.parametrize(
    ("vram", "ram", "wanted", "is_cached"),
    [(999, 48, True, True), (999, 48, False, False), (999, 24, True, True), (16, 32, True, False)],
)
def test_the_ngram_table_gets_only_ram_that_nothing_else_needs(vram, ram, wanted, is_cached):
    budget = MemoryBudget("card", vram * GIB, 4 * GIB, ram * GIB)
    launch, model = launch_of("", "gpu", 4096, prefill=2048, ple_cache=wanted), describe(flash_next_header())
    planned = memory_plan(make_plan(model, launch, B580, budget), launch, budget)
    spare = ram * GIB - planned.mirror_bytes - planned.host_buffer_bytes
    assert planned.page_cache_bytes == is_cached * min(spare, model.description.ngrams.rows.nbytes)
    assert ("page cache" in str(planned)) == is_cached


def test_a_lead_in_hides_the_first_reads_of_ngrams_unless_a_further_chunk_costs_more():
    resident = costs_of(flash_next_header(), 999 * GIB, target=Target("gpu", 64, 16))
    lead_in, *rest = lengths(resident, 4096)
    assert lead_in <= 1400 and resident.seconds(0, [lead_in, *rest]) < 0.93 * resident.seconds(0, [4096])
    assert lengths(resident, 300) == [300]
    assert lengths(costs_of(flash_next_header(), 40 * GIB, prefill=4096), 4096) == [4096]


def test_what_the_longest_chunks_leave_over_goes_first_if_that_hides_reads():
    costs = ChunkCosts(4096, per_row=1e-4, chosen_share=0.02, link=1.9, ngram_table=14)
    assert lengths(costs, 4700) == [4096, 604]
    assert lengths(replace(costs, ngram_row=8e-5), 4700) == [604, 4096]


def test_a_chunk_is_taken_to_wait_for_its_experts_unless_they_are_sent_ahead():
    costs = costs_of(qwen3_30b_header(), 18 * GIB, prefill=8192)
    assert costs.short_rows == 159  # each row chooses 8 of 128, and 160 make 10 choices for each


def test_chunks_are_evened_out_where_a_small_last_one_would_wait_for_the_link_or_the_disk():
    costs = ChunkCosts(8192, per_row=3e-4, chosen_share=0.02)
    assert lengths(costs, 9000) == [8192, 808]
    assert lengths(replace(costs, link=1.4), 9000) == lengths(replace(costs, disk=1.4), 9000) == [4500, 4500]


@pytest.mark.parametrize("seed", range(30))
def test_chunks_cover_a_prompt_and_are_the_same_from_any_of_their_ends(seed):
    rng = random.Random(seed)
    fields = ("per_row", "dense", "experts", "link", "disk", "ngram_row", "ngram_table")
    times = {name: rng.choice([0, 10 ** rng.uniform(-5, 0)]) for name in fields}
    costs = ChunkCosts(rng.choice([1, 7, 512, 4096]), 64, per_pair=10 ** rng.uniform(-9, -6), **times)
    tokens = rng.randint(1, 9 * costs.most_rows)
    found = lengths(costs, tokens, start=100)
    assert sum(found) == tokens and 1 <= min(found) <= max(found) <= costs.most_rows
    for done in range(1, len(found)):
        assert costs.next_length(100 + sum(found[:done]), 100 + tokens, first=False) == found[done]
