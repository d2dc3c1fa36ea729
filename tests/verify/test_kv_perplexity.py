import math
import statistics
from pydoc_data.topics import topics

import pytest

import strata
from tests.support.answers import prompt_logprobs

pytestmark = [pytest.mark.verify, pytest.mark.timeout(3600)]

CONTEXT, CHUNKS = 1024, 4
TEXT = "\n".join(topics[name] for name in ("objects", "execmodel", "types", "compound"))[:40_000].strip()


async def perplexity(model, kv):
    """Of the second half of each chunk. F16 weights round no activations, which would add their own noise."""
    logprobs = []
    async with strata.Engine.open(model, max_context=CONTEXT, kv=kv) as engine:
        ids = await engine.tokenize(TEXT)
        for start in range(0, CHUNKS * CONTEXT, CONTEXT):
            logprobs += (await prompt_logprobs(engine, ids[start : start + CONTEXT]))[CONTEXT // 2 :]
    return math.exp(-statistics.mean(logprobs))


async def test_a_smaller_kv_cache_barely_moves_the_perplexity(real_model):
    model = real_model("granite", "F16")
    exact = await perplexity(model, "fp16")
    print(f"\nfp16: perplexity {exact:.4f}")
    moves = {}
    for kv in ("int8", "k8v4", "q4_0"):
        moves[kv] = await perplexity(model, kv) / exact - 1
        print(f"{kv}: perplexity {exact * (1 + moves[kv]):.4f}, {moves[kv]:+.2%}")
    assert 0 < abs(moves["int8"]) < 0.005
