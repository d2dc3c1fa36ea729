"""The base class of the draft layers (MTP) of all architectures."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from strata.models.architecture import Architecture
from strata.models.attention import Attention
from strata.models.description import DraftInputSpec, ForwardContext
from strata.models.reader import ModelReader
from strata.ops.builder import Activations, ProgramBuilder, given
from strata.ops.matmul import embed, project
from strata.ops.records import TILE, round_up
from strata.ops.shortlist import Shortlist

AttentionReader = Callable[[Architecture, ModelReader, int], Attention]  # of the layer with that number

_VOCABULARY_KEY = "nextn.draft_vocabulary"
_SHORTLIST = 65_536  # tokens. A guess spends most of its time on the head, which so many serve nearly as well


class DraftLayer(ABC):
    """One more layer after the model's last, which guesses the tokens that the model will choose.

    Its position p takes token p and the model's hidden state at p - 1, and guesses token p + 1. So its cache
    depends on the tokens up to p alone, as the model's own does, and is kept in the same way.
    """

    def __init__(
        self, model: Architecture, reader: ModelReader, hidden_width: int, attention: AttentionReader
    ) -> None:
        width = model.width
        self.number = model.layer_count
        self._name = name = f"blk.{self.number}.nextn."
        self._model = model
        matrix = reader.matrix(f"{name}eh_proj.weight", 2 * width, width)
        norms = (
            reader.vector(f"{name}enorm.weight", width),
            reader.vector(f"{name}hnorm.weight", hidden_width),
        )
        self._input = reader.declare(
            DraftInputSpec(matrix, norms, model.epsilon, reader.settings.draft_norms_apart)
        )
        self._attention = attention(model, reader, self.number)
        self._embedding, self._output = model.embedding, model.output
        if reader.has(own := f"{name}embed_tokens.weight"):
            self._embedding = reader.matrix(own, width, model.vocab_size)
        # The tokens that its logits stand for, if its file fixes those.
        self.vocabulary = reader.integers(_VOCABULARY_KEY, at_least=1, optional=True)
        if len(self.vocabulary) > model.vocab_size or max(self.vocabulary, default=0) >= model.vocab_size:
            raise reader.refuse(
                f"its {_VOCABULARY_KEY} does not lie within the model's {model.vocab_size} tokens"
            )
        if reader.has(own := f"{name}shared_head_head.weight") or self.vocabulary:
            self._output = reader.matrix(own, width, len(self.vocabulary) or model.vocab_size)
        self.ids = given(self.vocabulary, "<u4") if self.vocabulary else None  # the same, on the device
        self.shortlist = None
        if not self.vocabulary and (
            size := _shortlist_size(model.vocab_size, reader.settings.draft_vocabulary)
        ):
            self.shortlist = Shortlist(self._output, size)
            self._output, self.ids = self.shortlist.matrix, self.shortlist.mailbox.device("ids")

    @abstractmethod
    def follow(self, builder: ProgramBuilder, forward: ForwardContext, residual: Activations) -> None:
        """Caches the keys and values of the model's window, from the residual after its last layer."""

    @abstractmethod
    def guess(self, builder: ProgramBuilder, forward: ForwardContext) -> Activations:
        """Returns logits for one row of each sequence.

        The layer's own hidden state stands in for the model's, until `follow` brings that.
        """

    def _enter(
        self, builder: ProgramBuilder, forward: ForwardContext, hidden: Activations | None
    ) -> Activations:
        """Returns the layer's residual, made of the rows' tokens and the hidden states before them."""
        embedded = builder.new_rows("embedded", self._model.width)
        embed(builder, forward.rows, self._embedding, embedded, images=forward.images)
        residual = forward.draft_input(self._input, embedded, hidden)
        if hidden:
            forward.keep_hidden(self._input, hidden)
        return residual

    def _leave(
        self, builder: ProgramBuilder, forward: ForwardContext, hidden: Activations, x: Activations
    ) -> Activations:
        """Keeps `hidden` for the next guess, and returns the logits of `x`."""
        forward.keep_hidden(self._input, hidden)
        (logits,) = project(builder, x, self._output)
        return logits


def _shortlist_size(vocab_size: int, asked: int | None) -> int:
    """Returns the rows of a reduced head, or 0 for none. By default there is one if it halves the whole."""
    if asked is None:
        return _SHORTLIST if vocab_size >= 2 * _SHORTLIST else 0
    size = round_up(asked, TILE)
    return size if size < vocab_size else 0
