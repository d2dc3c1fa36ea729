"""The `granitemoe` architecture, which is `llama` with routed experts and constant gains.

Its attention's gain is the key `attention.scale`.
"""

from functools import partial

from strata.models.feed_forward import Mixture
from strata.models.reader import ModelReader
from strata.models.transformer import Gains, Transformer


def build(reader: ModelReader) -> Transformer:
    if not reader.flag("rope.scaling.finetuned", True):  # which is how llama.cpp's Granite files say so
        raise reader.refuse("it has no rope")
    gains = Gains(
        embedding=reader.number("embedding_scale", 1.0),
        branch=reader.number("residual_scale", 1.0),
        logits=1 / reader.number("logit_scale", 1.0),
    )
    experts = partial(Mixture, hidden=reader.width("feed_forward_length"))
    return Transformer(reader, experts, adjacent_rope=True, gains=gains)
