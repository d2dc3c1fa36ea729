"""The `qwen3` and `qwen3moe` architectures, which have a norm on each head of Q and K."""

from functools import partial

from strata.models.feed_forward import FeedForward, Mixture
from strata.models.reader import ModelReader
from strata.models.transformer import Transformer, full_attention, uniform_attention


def build_dense(reader: ModelReader) -> Transformer:
    block = partial(FeedForward, hidden=reader.width("feed_forward_length"))
    return Transformer(reader, block, partial(full_attention, norms="head"), adjacent_rope=False)


def build_routed(reader: ModelReader) -> Transformer:
    block = partial(Mixture, hidden=reader.width("expert_feed_forward_length"))
    return Transformer(reader, block, partial(uniform_attention, norms="head"), adjacent_rope=False)
