"""The attention block, which every architecture uses, with the indexer that makes a layer of it sparse."""

from collections.abc import Sequence
from typing import Literal

from strata.models.description import (
    AttentionSpec,
    ForwardContext,
    FullAttentionSpec,
    SlidingAttentionSpec,
    SparseAttentionSpec,
)
from strata.models.reader import ModelReader
from strata.ops.attention import NARROW_HEAD, WIDE_HEAD, Heads, RotaryEmbedding, Selection
from strata.ops.builder import Activations, ProgramBuilder
from strata.ops.indexer import MAX_RATIO, IndexShape
from strata.ops.matmul import project
from strata.ops.records import MAX_HEAD_SIZE
from strata.ops.rowwise import Branch, add_bias, set_normed
from strata.ops.weights import Vector

Norms = Literal["head", "whole"] | None  # what an RMS norm of Q and of K spans

_RATIOS = "attention.compress_ratios"
_TENSORS = ("q_proj", "k_proj", "q_norm", "k_norm")

# Some converters write zeros for the ratios, and no tensor's shape shows what they should be. These settings
# are Qwen3.8-Flash-Next's, whose ratio is known.
_FLASH_NEXT = {
    "embedding_length": 2560,
    "attention.head_count": 24,
    "attention.indexer.head_count": 4,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 2048,
}
_FLASH_NEXT_RATIO = 4


class Indexer:
    """A small attention of its own, which scores blocks of positions and selects each token's best ones."""

    def __init__(self, reader: ModelReader, width: int, cache: SparseAttentionSpec) -> None:
        self.cache = cache
        shape = cache.index
        q, k, q_norm, k_norm = _names(cache.layer)
        slabs = [reader.slab(q, width, shape.heads * shape.size), reader.slab(k, width, shape.size)]
        self.input = reader.stack(f"blk.{cache.layer}.indexer", slabs)
        self._norms = reader.vector(q_norm, shape.size), reader.vector(k_norm, shape.size)
        self._epsilon = reader.number("attention.layer_norm_rms_epsilon")

    def __call__(self, projected: Sequence[Activations], forward: ForwardContext) -> Selection:
        """Selects blocks for each row. `projected` is the result of multiplying the rows by `input`."""
        q, k = projected
        return forward.select_blocks(self.cache, q, k, self._norms, self._epsilon)


def read_indexer(
    reader: ModelReader, layer: int, width: int, heads: Heads, rope: RotaryEmbedding
) -> Indexer | None:
    """Reads a layer's indexer, or returns None if the layer attends to every position."""
    ratios = reader.integers(_RATIOS, optional=True)
    if ratios and len(ratios) <= layer:
        raise reader.refuse(f"{_RATIOS} has no entry for layer {layer}")
    ratio = ratios[layer] if ratios else 0
    if ratio == 0 and not any(map(reader.has, _names(layer))):
        return None
    ratio = ratio or _lost_ratio(reader, layer, ratios)

    head_count = reader.integer("attention.indexer.head_count")
    size = reader.width("attention.indexer.key_length")
    top_k = reader.integer("attention.indexer.top_k")
    if MAX_RATIO % ratio or top_k % ratio:
        raise reader.refuse(
            f"Strata needs a compress ratio that divides {MAX_RATIO} and {top_k}, not {ratio}"
        )
    if not rope.rotary_dim <= size <= MAX_HEAD_SIZE:
        raise reader.refuse(
            f"Strata needs indexer keys of {rope.rotary_dim} to {MAX_HEAD_SIZE} values, not {size}"
        )
    if heads.size > NARROW_HEAD:
        raise reader.refuse(f"Strata's sparse attention takes heads of {NARROW_HEAD} values at most")
    shape = IndexShape(head_count, size, ratio, top_k // ratio)
    return Indexer(reader, width, SparseAttentionSpec(layer, heads, rope, shape))


def _names(layer: int) -> list[str]:
    """Returns the names of the tensors of a layer's indexer."""
    return [f"blk.{layer}.indexer.{part}.weight" for part in _TENSORS]


def _lost_ratio(reader: ModelReader, layer: int, ratios: list[int]) -> int:
    """Returns the ratio of a layer that has an indexer's tensors although the file gives it none.

    Dense attention in its place would change the answers to long prompts.
    """
    is_flash_next = all(reader.integer(key, 0, least=0) == value for key, value in _FLASH_NEXT.items())
    if is_flash_next and set(ratios) <= {0, _FLASH_NEXT_RATIO}:
        return _FLASH_NEXT_RATIO
    raise reader.refuse(
        f"layer {layer} has an indexer's tensors, but {_RATIOS} gives it no ratio",
        "use a file in which that key has the checkpoint's indexer_compress_ratio for each such layer",
    )


def read_heads(
    reader: ModelReader, width: int, layer: int | None = None, suffix: str = "", gain: float | None = None
) -> Heads:
    """Reads the number and the size of the attention heads, of all layers or of one.

    `suffix` ends the keys of their size. `gain` is the scores' if the file has none, and 1 / sqrt(size) is
    not.
    """
    count = reader.integer("attention.head_count", layer=layer)
    kv_count = reader.integer("attention.head_count_kv", count, layer=layer)
    size = reader.width(f"attention.key_length{suffix}", width // count)
    if count % kv_count:
        raise reader.refuse(f"its {count} heads cannot share {kv_count} KV heads")
    if size > WIDE_HEAD or reader.integer(f"attention.value_length{suffix}", size) != size:
        raise reader.refuse(f"Strata needs keys and values of one size, {WIDE_HEAD} at most")
    if size > NARROW_HEAD and size % 64:
        raise reader.refuse(f"Strata needs a head of over {NARROW_HEAD} values to have a multiple of 64")
    return Heads(count, kv_count, size, reader.number("attention.scale", gain or size**-0.5))


def read_windows(reader: ModelReader, layers: int, period: int | None = None) -> list[int]:
    """Returns each layer's sliding window, or 0. Of each `period` layers, all but the last have one."""
    window, key = reader.integer("attention.sliding_window"), "attention.sliding_window_pattern"
    if reader.is_list(key):
        return [window if slides else 0 for slides in reader.integers(key, at_least=layers)]
    period = reader.integer(key, period, least=0)
    return [0 if period and layer % period == period - 1 else window for layer in range(layers)]


class Attention:
    """One layer's grouped-query attention, with biases wherever the file has them.

    If `gated`, each head of Q is followed by a gate for its result. If `indexed`, the file may give the layer
    an indexer, which makes it sparse. With `norms_values`, each head of V has an RMS norm without weights,
    and a file without V's projection uses K's. With `sinks`, each head has a score that takes weight from
    all.
    """

    def __init__(
        self,
        reader: ModelReader,
        layer: int,
        width: int,
        heads: Heads,
        rope: RotaryEmbedding,
        *,
        norms: Norms = None,
        norms_values: bool = False,
        gated: bool = False,
        indexed: bool = False,
        window: int = 0,
        sinks: bool = False,
    ) -> None:
        name = f"blk.{layer}.attn_"
        inner, kv = heads.count * heads.size, heads.kv_count * heads.size
        rows = {"q": 2 * inner if gated else inner, "k": kv, "v": kv}
        if norms_values and not (reader.has(f"{name}v.weight") or reader.has(f"{name}qkv.weight")):
            del rows["v"]
        weights, biases = (
            {f"{name}{part}.{kind}": count for part, count in rows.items()} for kind in ("weight", "bias")
        )
        self._epsilon = reader.number("attention.layer_norm_rms_epsilon")
        self._gated = gated
        self._indexer = read_indexer(reader, layer, width, heads, rope) if indexed else None
        self._input = reader.stack(f"{name}qkv", reader.slabs(f"{name}qkv.weight", weights, width))
        self._bias = reader.optional_vectors(f"{name}qkv.bias", biases)
        self._output = reader.matrix(f"{name}output.weight", inner, width)
        self._output_bias = reader.optional_vector(f"{name}output.bias", width)
        self._sinks = reader.vector(f"{name}sinks.weight", heads.count) if sinks else None

        self._norms_values = norms_values
        self._head_norms: tuple[Vector, Vector] | None = None
        self._whole_norms: list[Vector] = []
        if norms == "head":
            q_norm, k_norm = (reader.vector(f"{name}{part}_norm.weight", heads.size) for part in "qk")
            self._head_norms = q_norm, k_norm
        elif norms == "whole":
            self._whole_norms = [reader.vector(f"{name}{part}_norm.weight", rows[part]) for part in "qk"]

        cache: AttentionSpec = FullAttentionSpec(layer, heads, rope)
        if window:
            cache = SlidingAttentionSpec(layer, heads, rope, window)
        self._cache = reader.declare(self._indexer.cache if self._indexer else cache)

    def store(
        self, builder: ProgramBuilder, x: Activations, forward: ForwardContext
    ) -> tuple[Activations, Activations]:
        """Caches the rows' keys and values. Returns their queries, and Q's projection with its gates."""
        q, k, *own_v = parts = project(builder, x, self._input)
        add_bias(builder, q.columns(0, sum(part.width for part in parts)), self._bias)
        for part, weights in zip(parts, self._whole_norms, strict=False):
            set_normed(builder, part, Branch(part), weights, self._epsilon)
        qkv = q, k, own_v[0] if own_v else k
        norms, epsilon = self._head_norms, self._epsilon
        return forward.store_kv(self._cache, qkv, norms, epsilon, norms_values=self._norms_values), q

    def __call__(self, builder: ProgramBuilder, x: Activations, forward: ForwardContext) -> Branch:
        # The indexer's matmul comes first, so that it runs beside the one for Q, K and V.
        for_indexer = project(builder, x, self._indexer.input) if self._indexer else []
        queries, q = self.store(builder, x, forward)
        selection = self._indexer(for_indexer, forward) if self._indexer else None
        attended = forward.attend(self._cache, queries, selection, q if self._gated else None, self._sinks)
        (y,) = project(builder, attended, self._output)
        add_bias(builder, y, self._output_bias)
        return Branch(y)
