"""The `minimax-m2` architecture: MiniMax-M2 and its successors up to M2.7.

Q and K are each normed over all their heads together. Experts are chosen by their sigmoids plus a bias, and
weighted by the sigmoids alone.
"""

from functools import partial

from strata.models.feed_forward import Mixture, sigmoid_scoring
from strata.models.reader import ModelReader
from strata.models.transformer import Transformer, full_attention


def build(reader: ModelReader) -> Transformer:
    scoring = partial(sigmoid_scoring, normalised=True)
    block = partial(Mixture, hidden=reader.width("feed_forward_length"), scoring=scoring)
    return Transformer(reader, block, partial(full_attention, norms="whole"), adjacent_rope=False)
