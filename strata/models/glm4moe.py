"""The `glm4moe` architecture: GLM-4.5, GLM-4.5-Air, GLM-4.6 and GLM-4.7.

Its first layers are dense. In the others, experts are chosen by their sigmoids plus a bias, weighted by the
sigmoids alone, and joined by a shared one. The larger models norm each head of Q and K.
"""

from functools import partial

from strata.models.architecture import Architecture
from strata.models.attention import Attention
from strata.models.feed_forward import FeedForward, Mixture, sigmoid_scoring
from strata.models.reader import ModelReader
from strata.models.transformer import FeedForwardBlock, Transformer


def build(reader: ModelReader) -> Transformer:
    return Transformer(
        reader,
        _feed_forward,
        _attention,
        adjacent_rope=False,
        second_norm="post_attention_norm",
        draft_attention=_attention,
    )


def _attention(model: Architecture, reader: ModelReader, layer: int) -> Attention:
    is_normed = reader.has(f"blk.{layer}.attn_q_norm.weight")
    return Attention(reader, layer, model.width, model.heads, model.rope, norms="head" if is_normed else None)


def _feed_forward(reader: ModelReader, layer: int, width: int) -> FeedForwardBlock:
    if layer < reader.integer("leading_dense_block_count", 0, least=0):
        return FeedForward(reader, layer, width, reader.width("feed_forward_length"))
    hidden, scoring = reader.width("expert_feed_forward_length"), partial(sigmoid_scoring, normalised=False)
    has_shared = reader.integer("expert_shared_count", least=0) > 0
    return Mixture(reader, layer, width, hidden, scoring=scoring, shared="ungated" if has_shared else None)
