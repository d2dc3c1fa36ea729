"""What a model tells the worker about itself: the weights to load, and what each layer caches.

A layer declares its cache as a spec, which is plain data, and reaches it through a `ForwardContext`. The
worker's `DeviceCacheManager` gives the specs their memory. A new kind of cache is another spec
here and another case there.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from strata.ops.attention import Heads, RotaryEmbedding, Selection
from strata.ops.builder import Activations
from strata.ops.delta import Decay, DeltaHeads, GatedNorm
from strata.ops.indexer import IndexShape
from strata.ops.ngrams import NgramTable
from strata.ops.program import Region
from strata.ops.routing import Router
from strata.ops.weights import Experts, Matrix, Vector

# Specs compare by identity, since two layers of one shape still have a cache each.


@dataclass(frozen=True, eq=False)
class FullAttentionSpec:
    """A layer caches every position's keys and values, and a token attends to all that came before it."""

    layer: int
    heads: Heads
    rope: RotaryEmbedding


@dataclass(frozen=True, eq=False)
class SlidingAttentionSpec:
    """A token attends to the latest `window` positions, its own included, so a layer caches only those."""

    layer: int
    heads: Heads
    rope: RotaryEmbedding
    window: int


@dataclass(frozen=True, eq=False)
class SparseAttentionSpec:
    """A layer caches keys and values, and also the keys by which an indexer selects some for each token."""

    layer: int
    heads: Heads
    rope: RotaryEmbedding
    index: IndexShape


@dataclass(frozen=True, eq=False)
class ConvolutionSpec:
    """A causal convolution keeps each sequence's latest inputs."""

    weights: Vector  # [tap][width]
    taps: int
    dilation: int


@dataclass(frozen=True, eq=False)
class DeltaNetSpec:
    """A delta net keeps, for each sequence, a matrix for each head and its convolution's latest inputs."""

    heads: DeltaHeads
    convolution: ConvolutionSpec
    decay: Decay
    norm: GatedNorm


@dataclass(frozen=True, eq=False)
class DraftInputSpec:
    """A draft layer's input projection keeps each sequence's latest hidden states."""

    matrix: Matrix
    norms: tuple[Vector, Vector]  # of the embedding, and of the hidden state
    epsilon: float
    norms_apart: bool  # whether each stream of the hidden state is normed by itself


AttentionSpec = FullAttentionSpec | SlidingAttentionSpec | SparseAttentionSpec
RecurrentSpec = ConvolutionSpec | DeltaNetSpec | DraftInputSpec  # these have one size for each sequence
CacheSpec = AttentionSpec | RecurrentSpec


@dataclass
class ModelDescription:
    """The weights and the cache specs of a model, or of the part of it that one stage holds."""

    matrices: list[Matrix] = field(default_factory=list)
    vectors: list[Vector] = field(default_factory=list)
    experts: list[Experts] = field(default_factory=list)  # by layer, so a draft layer's come last
    chosen: int = 0  # the experts that a token takes in each layer
    routers: dict[int, Router] = field(default_factory=dict)  # by layer
    ngrams: NgramTable | None = None
    caches: list[CacheSpec] = field(default_factory=list)


class ForwardContext(Protocol):
    """The operations of one forward pass that touch a cache. Each appends its launches to the program."""

    @property
    def rows(self) -> Region:
        """The window's `Row` records, from which an embedding takes the tokens."""

    @property
    def images(self) -> Region | None:
        """The embeddings of those rows that are an image's, if the model can have any."""

    def store_kv(
        self,
        spec: AttentionSpec,
        qkv: Sequence[Activations],
        norms: tuple[Vector, Vector] | None,
        epsilon: float,
        *,
        norms_values: bool,
    ) -> Activations:
        """Norms and rotates each head of Q and K, caches K and V, and returns the queries."""

    def select_blocks(
        self,
        spec: SparseAttentionSpec,
        q: Activations,
        k: Activations,
        norms: tuple[Vector, Vector],
        epsilon: float,
    ) -> Selection:
        """Caches the indexer's keys `k`, and returns the blocks that score best against its queries `q`."""

    def attend(
        self,
        spec: AttentionSpec,
        queries: Activations,
        selection: Selection | None,
        gates: Activations | None,
        sinks: Vector | None,
    ) -> Activations:
        """Attends over the selection, or else the whole cache. `gates` is Q's projection, if it has gates."""

    def add_convolution(self, spec: ConvolutionSpec, target: Activations, x: Activations) -> None:
        """Adds silu of the convolution of `x` to `target`."""

    def delta_rule(
        self, spec: DeltaNetSpec, qkv: Activations, gate: Activations, beta: Activations, alpha: Activations
    ) -> Activations:
        """Advances the states, and returns their normed and gated outputs. `beta` and `alpha` are logits."""

    def draft_input(
        self, spec: DraftInputSpec, embedded: Activations, hidden: Activations | None
    ) -> Activations:
        """Joins each row's embedding with the hidden state of the position before it.

        `hidden` has the states of the window's own rows. Without it, no two rows may be of one sequence.
        """

    def keep_hidden(self, spec: DraftInputSpec, hidden: Activations) -> None:
        """Caches the hidden states of the window's last rows, for the rows that will follow them."""
