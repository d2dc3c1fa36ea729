"""Rotary position embedding, the paged KV cache and attention over it. See spirv/attention/."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from strata.ops.builder import Activations, ProgramBuilder
from strata.ops.manifest import exported
from strata.ops.program import Band, Kind, Region, Storage
from strata.ops.records import PAGE, divide_up
from strata.ops.rowwise import work_groups_per_row
from strata.ops.weights import Vector

KV_BITS = {"fp16": (16, 16), "int8": (8, 8), "q4_0": (4, 4), "k8v4": (8, 4)}  # of a key and a value
MOST_BANDS = 8  # of a chunk's rows. Each may need a command list in every layer

NARROW_HEAD = exported("attention", "MAX_SIZE")  # the most values of a head, but for the sources called wide
WIDE_HEAD = exported("attention_wide", "MAX_SIZE")

_TILE_QUERIES = exported("attention", "TILE_QUERIES")
_XMX_WEIGHT_GAIN = exported("attention_xmx", "WEIGHT_GAIN")
_MAX_WIDE_SPLITS = exported("attention", "MAX_SPLITS")  # that merge_wide takes
_CPU_DECODE_WORK_GROUPS = 16  # fixed, so that results do not depend on the number of threads
_MAX_SPLITS = 32
_NO_BORDER = 0xFFFFFFFF


@dataclass(frozen=True)
class Heads:
    """The shape of a layer's attention heads."""

    count: int
    kv_count: int
    size: int
    gain: float  # on the scores

    @property
    def group(self) -> int:
        """The query heads that share one KV head."""
        return self.count // self.kv_count

    @property
    def source(self) -> str:
        """That of its plain kernels. The one for matrix engines adds `_xmx`."""
        return "attention" if self.size <= NARROW_HEAD else "attention_wide"


@dataclass(frozen=True)
class AttentionMetadata:
    """The buffers that tell kernels each row's token, sequence, position and cell in the KV cache."""

    rows: Region  # Row records
    pages: Region  # every sequence's page table
    drafted: Region | None = None  # uint32, with a bit for each row that may be taken back
    images: Region | None = None  # float32 [rows][width], filled where a row is an image's


class RotaryEmbedding:
    """RoPE over the first `rotary_dim` values of a head. A pair is two neighbours, or else (i, i + half)."""

    def __init__(
        self,
        frequencies: Sequence[float],
        *,
        adjacent: bool,
        gain: float = 1.0,
        image_pairs: Sequence[int] = (0, 0),
    ) -> None:
        """`frequencies` has each pair's inverse frequency, in radians per position.

        `image_pairs` counts those that also turn by a row's line in its image, and by its column (M-RoPE).
        """
        self.axes = dict(zip(("line_pairs", "column_pairs"), image_pairs, strict=True))  # kernel arguments
        self.rotary_dim = 2 * len(frequencies)
        self.adjacent = adjacent
        self.gain = gain
        # In 2^-64 turns, so that integer overflow reduces an angle exactly.
        turns = np.array([int(f / math.tau % 1 * 2**64) for f in frequencies], "<u8")
        self.inverse_frequencies = Storage(
            "rope inverse frequencies", turns.nbytes, Kind.CONSTANT, turns.tobytes()
        )


@dataclass(frozen=True)
class Angles:
    """The cosines and sines of a window's rope positions."""

    rope: RotaryEmbedding
    table: Region  # float32 [rows][cosine, sine][rotary_dim]


@dataclass(frozen=True)
class Selection:
    """What each row attends to: its `kept` best blocks of `ratio` positions, and its open block."""

    cells: Region  # uint32 [rows][kept + 1]: the first of each block
    ratio: int
    kept: int


@dataclass(frozen=True)
class _Tiling:
    """How many queries a work-group of `source` takes, and how many cells at a time (a stretch)."""

    source: str
    shared_queries: int  # in attend_prompt
    shared_stretch: int
    queries: int  # in attend_rows
    stretch: int


class Cache:
    """One layer's keys and values, laid out as in spirv/attention/cache.h."""

    def __init__(
        self, layer: int, heads: Heads, pages: int, kv_type: str = "fp16", kind: Kind = Kind.STATE
    ) -> None:
        self.pages = pages
        self.bits = KV_BITS[kv_type]
        self.token_bytes = heads.kv_count * sum(_entry_bytes(heads.size, bits) for bits in self.bits)
        self.keys, self.values = (
            Storage(f"{name} {layer}", pages * PAGE * heads.kv_count * _entry_bytes(heads.size, bits), kind)
            for name, bits in zip(("keys", "values"), self.bits, strict=True)
        )

    @property
    def constants(self) -> dict[str, int]:
        """The specialisation constants of the kernels that read or write it."""
        return {"KEY_BITS": self.bits[0], "VALUE_BITS": self.bits[1]}


def _entry_bytes(size: int, bits: int) -> int:
    """Returns the bytes of one head's key or value, with the fp16 scales of a quantised one."""
    return size * bits // 8 + (0 if bits == 16 else 2 * size // scale_run(size, bits))


def scale_run(size: int, bits: int) -> int:
    """Returns how many of a quantised head's values share a scale."""
    return 64 if (bits == 8 or size > NARROW_HEAD) and size % 64 == 0 else 32


def angles(builder: ProgramBuilder, metadata: AttentionMetadata, rope: RotaryEmbedding) -> Angles:
    """Computes the cosines and sines of the window's rope positions, for all layers to share."""
    table = builder.scratch("angles", 4 * builder.rows * 2 * rope.rotary_dim)
    builder.launch(
        builder.target.kernel("rotary", "angles", KEY_BITS=16, VALUE_BITS=16),  # it touches no cache
        [builder.rows],
        output=table,
        inv_freqs=rope.inverse_frequencies.at(),
        rows=metadata.rows,
        live=builder.live,
        rotary_dim=rope.rotary_dim,
        adjacent=rope.adjacent,
        **rope.axes,
        gain=rope.gain,
    )
    return Angles(rope, table)


def rotate_and_store(
    builder: ProgramBuilder,
    metadata: AttentionMetadata,
    qkv: Sequence[Activations],
    heads: Heads,
    angles: Angles,
    cache: Cache,
    norms: tuple[Vector, Vector] | None = None,
    epsilon: float = 0.0,
    *,
    norms_values: bool = False,
) -> Activations:
    """Norms and rotates q and k per head, caches k and v, and returns the queries.

    A head of q may be followed by its gate. `norms_values` norms each head of v too, without weights.
    """
    q, k, v = qkv
    queries = builder.new_rows("queries", heads.count * heads.size)
    builder.launch(
        builder.target.kernel(
            "rotary" if heads.size <= NARROW_HEAD else "rotary_wide", "rotate", **cache.constants
        ),
        [builder.rows, 1 if builder.target.cpu else heads.count + heads.kv_count],
        queries=queries.floats,
        keys=cache.keys.at(),
        values=cache.values.at(),
        q=q.floats,
        k=k.floats,
        v=v.floats,
        q_weights=norms[0].storage.at() if norms else None,
        k_weights=norms[1].storage.at() if norms else None,
        angles=angles.table,
        rows=metadata.rows,
        live=builder.live,
        stride=q.stride,
        q_step=q.width // heads.count,
        heads=heads.count,
        kv_heads=heads.kv_count,
        size=heads.size,
        rotary_dim=angles.rope.rotary_dim,
        adjacent=angles.rope.adjacent,
        norms_values=norms_values,
        epsilon=epsilon,
        query_gain=heads.gain,
        moved=builder.rows * (8 * queries.width + 4 * (k.width + v.width) + cache.token_bytes),
    )
    return queries


def attend(
    builder: ProgramBuilder,
    metadata: AttentionMetadata,
    queries: Activations,
    heads: Heads,
    cache: Cache,
    selection: Selection | None = None,
    gated: Activations | None = None,
    *,
    context: int = 1,
    window: int = 0,
    sinks: Vector | None = None,
) -> Activations:
    """Computes softmax(q · k) · v over each row's selection, or else its own position and all before it.

    A row's cells are split among work-groups, and a last launch merges their sums, as in flash decoding.
    `gated` is the projection of q, if each head is followed there by a gate for its result. A prompt's rows
    go in bands, none of which is more than a submission's work at the end of the `context`.

    With a `window`, a row sees only so many positions. `sinks` has one more score for each head's softmax.
    """
    ratio = selection.ratio if selection else 0
    kept = selection.kept if selection else 0
    constants = {
        "SIZE": heads.size,
        "GROUP": heads.group,
        "RATIO": ratio,
        "WINDOW": window,
        **cache.constants,
    }
    border = _border(builder, selection)
    tiling = _tiling(builder, heads)
    wide = not (builder.target.cpu or builder.prompt)
    splits = _wide_splits(builder, heads) if wide else _splits(builder, heads, tiling)
    if window or (wide and selection):  # more would have no cells. A window starts within a page
        splits = min(splits, divide_up(window + PAGE if window else (kept + 1) * ratio, tiling.stretch))
    sums = builder.scratch("attention sums", 4 * builder.rows * splits * queries.width)
    stats = builder.scratch("attention stats", 8 * builder.rows * splits * heads.count)
    most_seen = kept * ratio if selection else window or _NO_BORDER

    def launch(name: str, *grid: int, **first: int) -> None:
        builder.launch(
            builder.target.kernel(tiling.source, name, **constants),
            [heads.kv_count * splits, *grid],
            sums=sums,
            stats=stats,
            queries=queries.floats,
            keys=cache.keys.at(),
            values=cache.values.at(),
            pages=metadata.pages,
            selection=selection.cells if selection else None,
            rows=metadata.rows,
            live=builder.live,
            kv_heads=heads.kv_count,
            splits=splits,
            kept=kept,
            border=border,
            **first,
            moved=partial(_cache_traffic, builder, cache, border, name == "attend_prompt", most_seen),
        )

    if border:
        groups = divide_up(min(builder.rows, border) * heads.group, tiling.shared_queries)
        group_work = 2 * tiling.shared_queries * heads.kv_count * heads.size  # for each position
        band = max(
            1, builder.target.submission_work // (group_work * min(context, border, window or context))
        )
        # The plan keeps chunks so short that what the last band has beyond its share is never in use.
        for first, end in pairwise([*range(0, groups, band)[:MOST_BANDS], groups]):
            if not (selection or window):
                builder.commands.append(Band(min(band, end - first) * group_work))
            launch("attend_prompt", end - first, first_group=first)
    if border != _NO_BORDER:
        launch("attend_rows", divide_up(heads.group, tiling.queries), builder.rows)
    y = builder.with_interleaved(builder.new_input("attended", queries.width))
    forms = y.forms if wide else y.forms | {"interleaved": y.interleaved_groups}
    builder.launch(
        builder.target.kernel(heads.source, "merge_wide" if wide else "merge", **constants),
        [builder.rows, y.subblocks if wide else work_groups_per_row(builder, y.subblocks)],
        **forms,
        sums=sums,
        stats=stats,
        gates=gated.floats.skip(4 * heads.size) if gated else None,
        sinks=sinks.storage.at() if sinks else None,
        rows=metadata.rows,
        live=builder.live,
        heads=heads.count,
        splits=splits,
        kept=kept,
        border=border,
        shared_stretch=tiling.shared_stretch,
        stretch=tiling.stretch,
        gate_stride=gated.stride if gated else 0,
        weight_gain=1 if tiling.source == heads.source else _XMX_WEIGHT_GAIN,
    )
    return y


def _border(builder: ProgramBuilder, selection: Selection | None) -> int:
    """Returns the position from which rows are taken singly.

    Until there are more blocks than are kept, a prompt's rows see everything and share its reading.
    """
    if not builder.prompt:
        return 0
    return (selection.kept + 1) * selection.ratio - 1 if selection else _NO_BORDER


def _tiling(builder: ProgramBuilder, heads: Heads) -> _Tiling:
    """Chooses the source. A stretch depends on the head size, as STRETCH does in each source."""
    plain, fast = heads.source, f"{heads.source}_xmx"
    if builder.target.cpu:
        return _Tiling(plain, _TILE_QUERIES, PAGE, _TILE_QUERIES, PAGE)
    padded = max(64, 1 << (heads.size - 1).bit_length())
    if not (builder.prompt and builder.target.trusts(fast)):
        return _Tiling(plain, _TILE_QUERIES, PAGE, exported(plain, "MOST_QUERIES"), 8192 // padded)
    stretch = min(64, 8192 // padded)  # and a work-group has as many queries
    return _Tiling(fast, stretch, stretch, _TILE_QUERIES, stretch)


def _cache_traffic(
    builder: ProgramBuilder, cache: Cache, border: int, shared: bool, most_seen: int, tokens: int
) -> int:
    """Returns the bytes of cache that a launch reads in a context of `tokens`, for the profile.

    A prompt's rows read the same cells again and again, which counts once.
    """
    if not builder.prompt:
        return builder.rows * min(tokens, most_seen) * cache.token_bytes
    if shared:
        return min(tokens, border) * cache.token_bytes if tokens - builder.rows < border else 0
    return tokens * cache.token_bytes if tokens > border else 0


def _splits(builder: ProgramBuilder, heads: Heads, tiling: _Tiling) -> int:
    """Returns how many work-groups share a row's pages, on the CPU or in a prompt.

    Splits fix the order of a sum, so in decode their number must not depend on the window's rows.
    """
    cpu_work_groups = 1 if builder.prompt else _CPU_DECODE_WORK_GROUPS
    wanted = cpu_work_groups if builder.target.cpu else 2 * builder.target.units
    tiles = divide_up(builder.rows * heads.group, tiling.shared_queries) if builder.prompt else 1
    return min(_MAX_SPLITS, divide_up(wanted, heads.kv_count * tiles))


def _wide_splits(builder: ProgramBuilder, heads: Heads) -> int:
    """Returns how many work-groups share a row's cells in a GPU's decode.

    Each compute unit gets two, so that one computes while the other waits for memory.
    """
    return min(_MAX_WIDE_SPLITS, max(1, 2 * builder.target.units // heads.kv_count))
