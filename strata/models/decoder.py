"""What every architecture here has around its layers."""

from collections.abc import Callable

from strata.models.attention import read_heads, read_rope
from strata.models.source import Source
from strata.ops.attention import Angles, Places
from strata.ops.rowwise import Branch
from strata.ops.step import Rows, Step

TokenMixer = Callable[[Step, Rows, Places, Angles], Branch]


class Decoder:
    def __init__(self, source: Source, *, adjacent_rope: bool) -> None:
        self.source = source
        self.vocab_size = source.rows_of("token_embd.weight")
        self.context_length = source.integer("context_length")
        self.layer_count = _trunk_layers(source)
        self.width = source.width("embedding_length")
        self.heads = read_heads(source, self.width)
        self._epsilon = source.number("attention.layer_norm_rms_epsilon")
        self._rope = read_rope(source, self.heads, adjacent=adjacent_rope)
        self._embedding = source.matrix("token_embd.weight", self.width, self.vocab_size)
        tied = not source.has("output.weight")
        self._output = (
            self._embedding if tied else source.matrix("output.weight", self.width, self.vocab_size)
        )


def _trunk_layers(source: Source) -> int:
    """The file's last blocks may be draft layers, which play no part in the model's own answer."""
    blocks, drafts = source.integer("block_count"), source.integer("nextn_predict_layers", 0, least=0)
    if drafts >= blocks or (drafts and not any(name.startswith("blk.0.") for name in source.file.tensors)):
        raise source.refuse("it holds only draft layers")
    source.pass_over_layers(blocks - drafts, blocks)
    return blocks - drafts
