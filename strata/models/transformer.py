"""The pre-norm transformer with one residual stream, which several architectures are variants of."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from strata.models.architecture import Architecture, TokenMixer
from strata.models.attention import Attention
from strata.models.description import ForwardContext
from strata.models.draft_layer import DraftLayer
from strata.models.reader import ModelReader
from strata.ops.builder import Activations, ProgramBuilder
from strata.ops.matmul import embed, project
from strata.ops.program import Mark
from strata.ops.rowwise import Branch, add, norm
from strata.ops.weights import Vector

FeedForwardBlock = Callable[[ProgramBuilder, Activations], Branch]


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
    model: Architecture, reader: ModelReader, layer: int, *, normed: bool = False
) -> TokenMixer:
    """Reads a layer's attention, with the heads and the rope that the file's keys give."""
    return Attention(reader, layer, model.width, model.heads, model.rope, normed=normed)


class Transformer(Architecture):
    """A stack of layers that each add a token mixer and then a feed-forward block to the residual.

    `feed_forward` reads a layer's block from its number and the model's width, and `mixer` from its number.
    `second_norm` names the tensor of the norm between the two. `draft` reads the draft layer.
    """

    def __init__(
        self,
        reader: ModelReader,
        feed_forward: Callable[[ModelReader, int, int], FeedForwardBlock],
        mixer: Callable[[Architecture, ModelReader, int], TokenMixer] = full_attention,
        *,
        adjacent_rope: bool,
        second_norm: str = "ffn_norm",
        gains: Gains = Gains(),
        draft: Callable[["Transformer", ModelReader], DraftLayer] | None = None,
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
        self.draft = self._read_draft(partial(draft, self)) if draft else None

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
