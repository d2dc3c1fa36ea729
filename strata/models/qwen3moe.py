"""`qwen3moe`: routed experts, and a norm on each head of Q and K."""

from functools import partial

from strata.models.feed_forward import Mixture
from strata.models.source import Source
from strata.models.transformer import Transformer


def build(source: Source) -> Transformer:
    experts = partial(Mixture, source, hidden=source.width("expert_feed_forward_length"))
    return Transformer(source, experts, adjacent_rope=False, normed_heads=True)
