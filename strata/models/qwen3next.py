"""The `qwen3next` architecture: Qwen3-Next and Qwen3-Coder-Next.

It is `qwen35moe`, but that its files keep the delta nets' value heads in the checkpoint's order.
"""

from functools import partial

from strata.models.feed_forward import Mixture
from strata.models.qwen35 import hybrid
from strata.models.reader import ModelReader
from strata.models.transformer import Transformer


def build(reader: ModelReader) -> Transformer:
    block = partial(Mixture, hidden=reader.width("expert_feed_forward_length"), shared="gated")
    return hybrid(reader, block, grouped=True)
