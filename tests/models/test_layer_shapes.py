"""One model whose layers have different heads and ropes."""

from dataclasses import replace

import numpy as np
import pytest

from strata.models.attention import Attention
from strata.models.feed_forward import FeedForward
from strata.models.transformer import Transformer
from strata.ops.attention import RotaryEmbedding
from tests.support import reference_files
from tests.support.devices import slow_on_sims
from tests.support.local_runner import local_runner
from tools.references.reference_models import RECIPES

# The reference has 3 layers, each with 4 heads and 2 KV heads of 64, and a linear rope scaling of 2.
SIZE, WIDER = 64, 96
FREQUENCIES = [10_000 ** (-2 * pair / SIZE) / 2 for pair in range(SIZE // 2)]


def by_head(rows):
    return rows.reshape(-1, SIZE, rows.shape[-1])


def as_rows(heads):
    return np.ascontiguousarray(heads.reshape(-1, heads.shape[-1]))


def reshape_layers(_, tensors):
    """Rewrites two layers in ways that leave the model's function as it was.

    Layer 1 gets a KV head for each head, and all are padded with zeros. In layer 2, the values that rotate
    together are no longer neighbours, but half a head apart.
    """
    for part in "qkv":
        heads = by_head(tensors[f"blk.1.attn_{part}.weight"]).repeat(1 if part == "q" else 2, axis=0)
        tensors[f"blk.1.attn_{part}.weight"] = as_rows(np.pad(heads, [(0, 0), (0, WIDER - SIZE), (0, 0)]))
    output = np.pad(by_head(tensors["blk.1.attn_output.weight"].T), [(0, 0), (0, WIDER - SIZE), (0, 0)])
    tensors["blk.1.attn_output.weight"] = np.ascontiguousarray(as_rows(output).T)
    for part in "qk":
        heads = by_head(tensors[f"blk.2.attn_{part}.weight"])
        tensors[f"blk.2.attn_{part}.weight"] = as_rows(np.hstack([heads[:, 0::2], heads[:, 1::2]]))


def builders(*, own_rope):
    def attention(model, reader, layer):
        heads, rope = model.heads, model.rope
        if layer == 1:
            heads = replace(heads, kv_count=heads.count, size=WIDER)
        if layer == 2 and own_rope:
            rope = RotaryEmbedding(FREQUENCIES, adjacent=False)
        return Attention(reader, layer, model.width, heads, rope)

    def feed_forward(reader, layer, width):
        return FeedForward(reader, layer, width, reader.width("feed_forward_length"))

    return {"llama": lambda reader: Transformer(reader, feed_forward, attention, adjacent_rope=True)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return reference_files.write(tmp_path_factory.mktemp("shapes"), RECIPES["llama"], reshape_layers)


@pytest.mark.parametrize("device", slow_on_sims())
async def test_layers_with_their_own_heads_and_rope_answer_as_transformers_does(path, device):
    case = reference_files.recorded("llama")[0][1]
    async with local_runner(path, device, builders=builders(own_rope=True), prefill=64) as local:
        choices = await local.answer(case["prompt"], len(case["greedy"]))
    caches = local.plan.programs.caches.kv.values()
    assert [cache.token_bytes for cache in caches] == [4 * 2 * SIZE, 4 * 4 * WIDER, 4 * 2 * SIZE]
    assert [choice.token for choice in choices] == case["greedy"]
    assert [choice.logprob for choice in choices] == pytest.approx(case["logprobs"], abs=0.02)


async def test_that_answer_needs_the_layers_own_rope(path):
    case = reference_files.recorded("llama")[0][1]
    async with local_runner(path, "cpu", builders=builders(own_rope=False), prefill=64) as local:
        choices = await local.answer(case["prompt"], len(case["greedy"]))
    assert [choice.logprob for choice in choices] != pytest.approx(case["logprobs"], abs=0.02)
