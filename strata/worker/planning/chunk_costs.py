"""Works out what a plan's chunks would cost a typical PC. No I/O."""

from collections.abc import Mapping

from strata.experts.prompt_stream import least_choices_ahead
from strata.experts.sizing import Pool
from strata.ops.catalogue import Target
from strata.worker.chunks import ChunkCosts
from strata.worker.planning.cache_manager import pair_work
from strata.worker.planning.lists import ListPlan
from strata.worker.planning.programs import Programs

# Nominal rates, of which only the ratios matter. An Xe-core's are what docs/arc-estimates.md expects of a
# whole prompt. The CPU's do not count its threads, since their number changes no result.
_MULTIPLY_ADDS = {"xmx": 1e12, "plain": 2.5e11, "cpu": 1e11}  # a second
_MEMORY_RATES = {"gpu": 450e9, "cpu": 20e9}  # bytes a second, as are the next two
_LINK_RATE = 13e9
_DISK_RATE = 2e9
_SMALL_READS = 120e3  # a second
_NEW_NGRAMS = 0.6  # the share of a text's rows that are neither cached nor repeated


def chunk_costs(programs: Programs, lists: ListPlan, pools: Mapping[int, Pool], target: Target) -> ChunkCosts:
    """Returns the costs of one stage, whose experts lie in these `pools`."""
    description = programs.model.description
    if target.cpu:
        rate = _MULTIPLY_ADDS["cpu"]
    else:
        rate = target.units * _MULTIPLY_ADDS["xmx" if target.trusts("matmul_xmx") else "plain"]
    memory, ngrams = _MEMORY_RATES[target.shape], description.ngrams
    absent = sum(size * (pool.experts - pool.own) for size, pool in pools.items())
    waiting = [shape.rows for shape in programs.short]  # the most rows of chunks that wait for their experts
    if description.experts:
        waiting.append((least_choices_ahead(description.experts[0].count) - 1) // programs.most_chosen)
    return ChunkCosts(
        most_rows=lists.chunk_rows,
        short_rows=max(waiting, default=0),
        per_row=sum(lists.row_work.values()) / rate,
        per_pair=sum(map(pair_work, programs.model.trunk_attention)) / rate,
        dense=sum(matrix.storage.nbytes for matrix in description.matrices) / memory,
        chosen_share=programs.most_chosen / description.experts[0].count if description.experts else 1.0,
        experts=sum(size * pool.experts for size, pool in pools.items()) / memory,
        link=absent / (memory if target.cpu else _LINK_RATE),
        disk=sum(size * pool.on_disk for size, pool in pools.items()) / _DISK_RATE,
        ngram_row=_NEW_NGRAMS * len(ngrams.sizes) / _SMALL_READS if ngrams else 0.0,
        ngram_table=ngrams.rows.nbytes / _DISK_RATE if ngrams else 0.0,
    )
