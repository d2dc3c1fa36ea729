"""`qwen35` and `qwen35moe`: delta nets between layers of gated attention."""

from functools import partial

from strata.models.delta_net import hybrid_mixer
from strata.models.feed_forward import FeedForward, Mixture
from strata.models.source import Source
from strata.models.transformer import Transformer

_hybrid = partial(
    Transformer,
    mixer=partial(hybrid_mixer, gate="silu"),
    adjacent_rope=False,
    second_norm="post_attention_norm",
)


def build_dense(source: Source) -> Transformer:
    return _hybrid(source, partial(FeedForward, source, hidden=source.width("feed_forward_length")))


def build_routed(source: Source) -> Transformer:
    hidden = source.width("expert_feed_forward_length")
    return _hybrid(source, partial(Mixture, source, hidden=hidden, shared=True))
