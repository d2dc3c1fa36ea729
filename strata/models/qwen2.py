"""The `qwen2` architecture: Qwen2 and Qwen2.5, which are `llama` with biases on Q, K and V."""

from functools import partial

from strata.models.feed_forward import FeedForward
from strata.models.reader import ModelReader
from strata.models.transformer import Transformer


def build(reader: ModelReader) -> Transformer:
    block = partial(FeedForward, hidden=reader.width("feed_forward_length"))
    return Transformer(reader, block, adjacent_rope=False)
