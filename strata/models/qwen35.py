"""The `qwen35` and `qwen35moe` architectures, which have delta nets between layers of gated attention."""

from functools import partial

from strata.models.delta_net import gated_attention, hybrid_mixer
from strata.models.feed_forward import FeedForward, Mixture
from strata.models.reader import ModelReader
from strata.models.transformer import BlockReader, Transformer


def hybrid(reader: ModelReader, block: BlockReader, *, grouped: bool = False) -> Transformer:
    return Transformer(
        reader,
        block,
        partial(hybrid_mixer, gate="silu", grouped=grouped),
        adjacent_rope=False,
        second_norm="post_attention_norm",
        draft_attention=gated_attention,
    )


def build_dense(reader: ModelReader) -> Transformer:
    return hybrid(reader, partial(FeedForward, hidden=reader.width("feed_forward_length")))


def build_routed(reader: ModelReader) -> Transformer:
    return hybrid(reader, partial(Mixture, hidden=reader.width("expert_feed_forward_length"), shared="gated"))
