"""The `llama` architecture: Llama, SmolLM2 and Mistral, or Mixtral where there are experts."""

from functools import partial

from strata.models.feed_forward import FeedForward, Mixture
from strata.models.reader import ModelReader
from strata.models.transformer import Transformer, uniform_attention


def build(reader: ModelReader) -> Transformer:
    block = Mixture if reader.integer("expert_count", 0, least=0) else FeedForward
    sized = partial(block, hidden=reader.width("feed_forward_length"))
    # The converter reorders the rows of Q and K so that neighbours turn together.
    return Transformer(reader, sized, uniform_attention, adjacent_rope=True)
