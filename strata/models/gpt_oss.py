"""The `gpt-oss` architecture.

Every other layer has a sliding window, and each head a sink. Every projection has a bias, as has the router.
An expert is down · (g sigmoid(1.702 g) (u + 1)), with its gate g below 7 and its up u within ±7.
"""

from functools import partial

from strata.models.architecture import Architecture
from strata.models.attention import Attention, read_windows
from strata.models.feed_forward import Mixture
from strata.models.reader import ModelReader
from strata.models.transformer import Transformer


def build(reader: ModelReader) -> Transformer:
    block = partial(Mixture, hidden=reader.width("expert_feed_forward_length"), activation="CLAMPED_SILU")
    return _GptOss(reader, block, _attention, adjacent_rope=False, second_norm="post_attention_norm")


class _GptOss(Transformer):
    rounds_yarn_ramp = False  # its first files have no key that says so


def _attention(model: Architecture, reader: ModelReader, layer: int) -> Attention:
    window = read_windows(reader, model.layer_count, period=2)[layer]
    return Attention(reader, layer, model.width, model.heads, model.rope, window=window, sinks=True)
