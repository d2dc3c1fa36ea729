"""The attention block, with its heads and its rotary positions."""

import math

from strata.models.source import Source
from strata.ops.attention import Angles, Cache, Heads, Places, Rope, attend, rotate_and_store
from strata.ops.products import project
from strata.ops.records import MAX_HEAD_SIZE
from strata.ops.rowwise import Branch, add_bias
from strata.ops.step import Rows, Step


def read_heads(source: Source, width: int) -> Heads:
    count = source.integer("attention.head_count")
    kv_count = source.integer("attention.head_count_kv", count)
    size = source.width("attention.key_length", width // count)
    if count % kv_count:
        raise source.refuse(f"its {count} heads cannot share {kv_count} KV heads")
    if size > MAX_HEAD_SIZE or source.integer("attention.value_length", size) != size:
        raise source.refuse(f"Strata needs keys and values of one size, {MAX_HEAD_SIZE} at most")
    if source.integer("attention.sliding_window", 0, least=0) not in (0, source.integer("context_length")):
        raise source.refuse("Strata has no sliding-window attention")
    return Heads(count, kv_count, size, source.number("attention.scale", size**-0.5))


def read_rope(source: Source, heads: Heads, *, adjacent: bool) -> Rope:
    turned = source.width("rope.dimension_count", heads.size)
    if turned > heads.size:
        raise source.refuse(f"it rotates {turned} values of a head of {heads.size}")
    base = source.number("rope.freq_base", 10000.0)
    frequencies = [base ** (-2 * pair / turned) for pair in range(turned // 2)]
    if source.has("rope_freqs.weight"):
        divisors = source.values("rope_freqs.weight", turned // 2).tolist()
        if not all(0 < divisor < math.inf for divisor in divisors):
            raise source.refuse("rope_freqs.weight is damaged")
        frequencies = [frequency / divisor for frequency, divisor in zip(frequencies, divisors, strict=True)]

    scaling, factor = source.text("rope.scaling.type", "linear"), source.number("rope.scaling.factor", 1.0)
    if scaling == "linear":
        frequencies = [frequency / factor for frequency in frequencies]
    elif scaling != "none":
        raise source.refuse(f"Strata has no {scaling!r} rope scaling")
    return Rope(frequencies, adjacent=adjacent)


class Attention:
    def __init__(self, source: Source, layer: int, width: int, heads: Heads, *, normed: bool) -> None:
        name, inner, kv = f"blk.{layer}.attn_", heads.count * heads.size, heads.kv_count * heads.size
        rows = {"q": inner, "k": kv, "v": kv}
        parts = {f"{name}{part}.weight": count for part, count in rows.items()}
        self._heads = heads
        self._epsilon = source.number("attention.layer_norm_rms_epsilon")
        self._qkv = source.stack(f"{name}qkv", source.slabs(f"{name}qkv.weight", parts, width))
        self._biases = [source.optional_vector(f"{name}{part}.bias", count) for part, count in rows.items()]
        self._output = source.matrix(f"{name}output.weight", inner, width)
        self._output_bias = source.optional_vector(f"{name}output.bias", width)
        self._cache = Cache(layer, heads, source.settings.pages)
        source.kv += [self._cache.keys, self._cache.values]
        self._norms = None
        if normed:
            q_norm, k_norm = (source.vector(f"{name}{part}_norm.weight", heads.size) for part in "qk")
            self._norms = q_norm, k_norm

    def __call__(self, step: Step, x: Rows, places: Places, angles: Angles) -> Branch:
        qkv = project(step, x, self._qkv)
        for part, bias in zip(qkv, self._biases, strict=True):
            add_bias(step, part, bias)
        queries = rotate_and_store(
            step, places, qkv, self._heads, angles, self._cache, self._norms, self._epsilon
        )
        (y,) = project(step, attend(step, places, queries, self._heads, self._cache), self._output)
        add_bias(step, y, self._output_bias)
        return Branch(y)
