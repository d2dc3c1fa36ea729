"""The pre-norm transformer with one residual stream, which several architectures are variants of."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from strata.models.attention import Attention, read_heads, read_rope
from strata.models.source import Source
from strata.ops.attention import Places, angles
from strata.ops.products import embed, project
from strata.ops.program import Mark
from strata.ops.rowwise import Branch, add, norm
from strata.ops.step import Rows, Step
from strata.ops.weights import Vector

FeedForwardBlock = Callable[[Step, Rows], Branch]


@dataclass(frozen=True)
class Gains:
    embedding: float = 1.0
    branch: float = 1.0
    logits: float = 1.0


@dataclass(frozen=True)
class _Layer:
    attention_norm: Vector
    attention: Attention
    feed_forward_norm: Vector
    feed_forward: FeedForwardBlock


class Transformer:
    def __init__(
        self,
        source: Source,
        feed_forward: Callable[[int, int], FeedForwardBlock],  # from the layer's number and the width
        *,
        adjacent_rope: bool,
        normed_heads: bool = False,
        gains: Gains = Gains(),
    ) -> None:
        self.source = source
        self.vocab_size = source.rows_of("token_embd.weight")
        self.context_length = source.integer("context_length")
        self.layer_count = source.integer("block_count")
        self.residual_width = width = source.width("embedding_length")
        self.logit_gain = gains.logits
        self._gains = gains
        self._epsilon = source.number("attention.layer_norm_rms_epsilon")
        self._heads = read_heads(source, width)
        self._rope = read_rope(source, self._heads, adjacent=adjacent_rope)
        self._embedding = source.matrix("token_embd.weight", width, self.vocab_size)
        self._layers = [
            _Layer(
                source.vector(f"blk.{layer}.attn_norm.weight", width),
                Attention(source, layer, width, self._heads, normed=normed_heads),
                source.vector(f"blk.{layer}.ffn_norm.weight", width),
                feed_forward(layer, width),
            )
            for layer in range(self.layer_count)
        ]
        self._output_norm = source.vector("output_norm.weight", width)
        tied = not source.has("output.weight")
        self._output = self._embedding if tied else source.matrix("output.weight", width, self.vocab_size)

    def embed(self, step: Step, places: Places, residual: Rows) -> None:
        embed(step, places.rows, self._embedding, residual, self._gains.embedding)

    def run(self, step: Step, places: Places, residual: Rows, layers: range) -> None:
        turns = angles(step, places, self._rope)
        branch = None  # each is added by the norm that follows it
        for number in layers:
            layer = self._layers[number]
            x = norm(step, residual, layer.attention_norm, self._epsilon, branch)
            branch = replace(layer.attention(step, x, places, turns), gain=self._gains.branch)
            x = norm(step, residual, layer.feed_forward_norm, self._epsilon, branch)
            branch = replace(layer.feed_forward(step, x), gain=self._gains.branch)
            step.commands.append(Mark(number))
        if branch:
            add(step, residual, branch)

    def logits(self, step: Step, residual: Rows) -> Rows:
        (logits,) = project(step, norm(step, residual, self._output_norm, self._epsilon), self._output)
        return logits
