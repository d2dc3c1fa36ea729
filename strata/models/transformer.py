"""The pre-norm transformer with one residual stream, which several architectures are variants of."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from strata.models.architecture import Architecture, TokenMixer
from strata.models.attention import Attention, Norms
from strata.models.description import ForwardContext
from strata.models.draft_layer import AttentionReader, DraftLayer
from strata.models.reader import ModelReader
from strata.ops.builder import Activations, ProgramBuilder
from strata.ops.matmul import embed, project
from strata.ops.program import Mark
from strata.ops.rowwise import Branch, add, norm
from strata.ops.weights import Vector

FeedForwardBlock = Callable[[ProgramBuilder, Activations], Branch]
BlockReader = Callable[
    [ModelReader, int, int], FeedForwardBlock
]  # from a layer's number and the model's width


@dataclass(frozen=True)
class Gains:
    """The constant factors on the embeddings, on each block's result and on the logits."""

    embedding: float = 1.0
    branch: float = 1.0
    logits: float = 1.0


@dataclass(frozen=True)
class _TransformerLayer:
    mixer_norm: Vector
    mixer: TokenMixer
    feed_forward_norm: Vector
    feed_forward: FeedForwardBlock


def full_attention(
    model: Architecture, reader: ModelReader, layer: int, *, norms: Norms = None
) -> TokenMixer:
    """Reads a layer's attention, with the heads and the rope that the file's keys give."""
    return Attention(reader, layer, model.width, model.heads, model.rope, norms=norms)


def uniform_attention(
    model: Architecture, reader: ModelReader, layer: int, *, norms: Norms = None
) -> TokenMixer:
    """The same for a model whose file may give every layer one sliding window, as Mistral's does."""
    window = reader.integer("attention.sliding_window", 0, least=0)
    return Attention(reader, layer, model.width, model.heads, model.rope, norms=norms, window=window)


class Transformer(Architecture):
    """A stack of layers that each add a token mixer and then a feed-forward block to the residual.

    `feed_forward` and `mixer` read a layer's two blocks, and `second_norm` names the tensor of the norm
    between them. A model that may have a draft layer gives the `draft_attention` of that.
    """

    def __init__(
        self,
        reader: ModelReader,
        feed_forward: BlockReader,
        mixer: Callable[[Architecture, ModelReader, int], TokenMixer] = full_attention,
        *,
        adjacent_rope: bool,
        second_norm: str = "ffn_norm",
        gains: Gains = Gains(),
        draft_attention: AttentionReader | None = None,
    ) -> None:
        super().__init__(reader, adjacent_rope=adjacent_rope)
        self.residual_width = width = self.width
        self.logit_gain = gains.logits
        self._gains = gains
        self._layers = self._read_layers(
            lambda reader, layer: _TransformerLayer(
                reader.vector(f"blk.{layer}.attn_norm.weight", width),
                mixer(self, reader, layer),
                reader.vector(f"blk.{layer}.{second_norm}.weight", width),
                feed_forward(reader, layer, width),
            )
        )
        self.output_norm = self._reader_for(held=self.answers).vector("output_norm.weight", width)
        if draft_attention:
            self.draft = self._read_draft(partial(_Draft, self, draft_attention, feed_forward, second_norm))

    def embed(self, builder: ProgramBuilder, forward: ForwardContext, residual: Activations) -> None:
        embed(builder, forward.rows, self.embedding, residual, self._gains.embedding, images=forward.images)

    def run(self, builder: ProgramBuilder, forward: ForwardContext, residual: Activations) -> None:
        branch = None  # each is added by the norm that follows it
        for number, layer in self._layers.items():
            x = norm(builder, residual, layer.mixer_norm, self.epsilon, branch)
            branch = replace(layer.mixer(builder, x, forward), gain=self._gains.branch)
            x = norm(builder, residual, layer.feed_forward_norm, self.epsilon, branch)
            branch = replace(layer.feed_forward(builder, x), gain=self._gains.branch)
            builder.commands.append(Mark(number))
        if branch:
            add(builder, residual, branch)

    def logits(self, builder: ProgramBuilder, residual: Activations) -> Activations:
        (logits,) = project(builder, norm(builder, residual, self.output_norm, self.epsilon), self.output)
        return logits


class _Draft(DraftLayer):
    """A transformer's draft layer. Its hidden state is the normed residual, which the output matrix reads."""

    def __init__(
        self,
        model: Transformer,
        attention: AttentionReader,
        block: BlockReader,
        second_norm: str,
        reader: ModelReader,
    ) -> None:
        super().__init__(model, reader, model.width, attention)
        self._mixer_norm, self._feed_forward_norm = (
            reader.vector(f"blk.{self.number}.{name}.weight", model.width)
            for name in ("attn_norm", second_norm)
        )
        self._feed_forward = block(reader, self.number, model.width)
        self._model_norm = model.output_norm
        self._head_norm = reader.optional_vector(f"{self._name}shared_head_norm.weight", model.width)

    def follow(self, builder: ProgramBuilder, forward: ForwardContext, residual: Activations) -> None:
        epsilon = self._model.epsilon
        hidden = norm(builder, residual, self._model_norm, epsilon)
        x = norm(builder, self._enter(builder, forward, hidden), self._mixer_norm, epsilon)
        self._attention.store(builder, x, forward)

    def guess(self, builder: ProgramBuilder, forward: ForwardContext) -> Activations:
        residual, epsilon = self._enter(builder, forward, None), self._model.epsilon
        branch = self._attention(builder, norm(builder, residual, self._mixer_norm, epsilon), forward)
        x = norm(builder, residual, self._feed_forward_norm, epsilon, branch)
        branch = self._feed_forward(builder, x)
        hidden = norm(builder, residual, self._head_norm or self._model_norm, epsilon, branch)
        return self._leave(builder, forward, hidden, hidden)
