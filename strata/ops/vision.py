"""The operations of a vision tower, on rows of any width. See spirv/vision/."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from strata.ops.attention import AttentionMetadata, Cache, Heads, attend
from strata.ops.builder import Activations, ProgramBuilder
from strata.ops.manifest import Arguments, exported
from strata.ops.program import Kind, Mailbox, Region, Storage
from strata.ops.records import PAGE, ROW, SUBBLOCK, divide_up, round_up
from strata.ops.weights import Vector

MAX_HEAD_SIZE = exported("vision", "MAX_SIZE")

Function = Literal["IDENTITY", "GELU_TANH", "GELU_EXACT"]

_GROUP_PATCHES = exported("vision", "GROUP_PATCHES")
_ROW_WORK_GROUPS = 4  # that share the heads of a group of patches on a card
_XMX_QUERIES = exported("vision_xmx", "QUERIES")
_XMX_SIDE = exported("vision_xmx", "SIDE")


@dataclass(frozen=True)
class Patching:
    """How a tile of pixels becomes rows."""

    side: int  # pixels of a patch
    merge: int  # patches along the side of a square, which becomes one token

    @property
    def token_patches(self) -> int:
        return self.merge**2

    def mailbox(self, tokens: int) -> Mailbox:
        """Returns what the host fills for a tile of at most so many tokens.

        `grid` is its lines and columns of patches, `scales` each channel's factor and then each one's offset,
        and `pixels` 8-bit RGB.
        """
        pixels = 3 * self.side**2 * self.token_patches * tokens
        return Mailbox("image tile", patches=4, tokens=4, grid=8, scales=24, pixels=pixels)


class Biased(NamedTuple):
    """A matmul's results, and the bias that whatever reads them is to add."""

    rows: Activations
    bias: Region | None


class Norm(NamedTuple):
    """A layer norm's parameters."""

    weights: Vector
    biases: Vector
    epsilon: float


class PatchPlaces(NamedTuple):
    """What attention needs to know of a tile's patches, in every layer."""

    angles: Region | None  # float32 [patches][pairs][cosine, sine], if heads are rotated
    everywhere: AttentionMetadata  # by which a causal kernel lets every patch see all


def cut_patches(builder: ProgramBuilder, tile: Mailbox, patching: Patching) -> Activations:
    """Returns the normalised pixels of each patch."""
    y = _new_input(builder, "patches", 3 * patching.side**2)
    builder.launch(
        builder.target.kernel("vision", "cut_patches"),
        [builder.rows],
        **_forms(y),
        pixels=tile.device("pixels"),
        scales=tile.device("scales"),
        grid=tile.device("grid"),
        live=builder.live,
        side=patching.side,
        merge=patching.merge,
    )
    return y


def embed_patches(
    builder: ProgramBuilder,
    frames: Sequence[Activations],
    bias: Vector,
    table: tuple[Vector, int],
    grid: Region,
    merge: int,
    rotary_pairs: int,
) -> tuple[Activations, PatchPlaces]:
    """Returns the residual: the sum of one or two frames' embeddings, the bias and the position's.

    `table` is the square table of positions, with its side. Without `rotary_pairs`, heads are not rotated.
    """
    first, *second = frames
    residual = builder.new_rows("patch residual", round_up(first.width, SUBBLOCK)).columns(0, first.width)
    angles = builder.scratch("patch angles", 8 * builder.rows * rotary_pairs) if rotary_pairs else None
    rows, pages = (
        Storage("places of patches", nbytes, Kind.SCRATCH, optional=True).at()
        for nbytes in (builder.rows * ROW.itemsize, 4 * divide_up(builder.rows, PAGE))
    )
    builder.launch(
        builder.target.kernel("vision", "embed_patches"),
        [builder.rows],
        residual=residual.floats,
        angles=angles,
        rows=rows,
        pages=pages,
        first=first.floats,
        second=second[0].floats if second else None,
        bias=bias.storage.at(),
        table=table[0].storage.at(),
        grid=grid,
        live=builder.live,
        width=first.width,
        stride=first.stride,
        residual_stride=residual.stride,
        table_side=table[1],
        merge=merge,
        pairs=rotary_pairs,
    )
    return residual, PatchPlaces(angles, AttentionMetadata(rows, pages))


def layer_norm(
    builder: ProgramBuilder, residual: Activations, norm: Norm, branch: Biased | None = None
) -> Activations:
    """Returns the layer norm of the residual, to which a branch is first added."""
    y = _new_input(builder, "normed patches", residual.width)
    builder.launch(
        builder.target.kernel("vision", "layer_norm"),
        [builder.rows],
        **_forms(y),
        residual=residual.floats,
        terms=branch.rows.floats if branch else None,
        term_bias=branch.bias if branch else None,
        weights=norm.weights.storage.at(),
        biases=norm.biases.storage.at(),
        live=builder.live,
        width=residual.width,
        term_stride=branch.rows.stride if branch else 0,
        epsilon=norm.epsilon,
    )
    return y


def attend_to_all(
    builder: ProgramBuilder, qkv: Sequence[Biased], heads: Heads, places: PatchPlaces
) -> Activations:
    """Computes attention without a mask. Heads are filled up with zeros to a size that its kernel takes."""
    on_engines = builder.target.trusts("vision_xmx")
    padded = replace(heads, size=round_up(heads.size, _XMX_SIDE if on_engines else SUBBLOCK))
    queries = builder.new_rows("patch queries", heads.count * padded.size)
    cache = Cache(0, padded, divide_up(builder.rows, PAGE), kind=Kind.SCRATCH)
    inputs: Arguments = {}
    for name, (rows, bias) in zip("qkv", qkv, strict=True):
        floats = None if rows.halves else rows.floats
        inputs |= {name: floats, f"{name}_halves": rows.halves, f"{name}_bias": bias}
    builder.launch(
        builder.target.kernel("vision", "split_heads"),
        [round_up(builder.rows, PAGE) // _GROUP_PATCHES, 1 if builder.target.cpu else _ROW_WORK_GROUPS],
        queries=queries.floats,
        keys=cache.keys.at(),
        values=cache.values.at(),
        **inputs,
        angles=places.angles,
        live=builder.live,
        stride=qkv[0].rows.stride,
        heads=heads.count,
        size=heads.size,
        padded_size=padded.size,
        across=on_engines,
        gain=heads.gain,
    )
    if on_engines:
        results = builder.new_rows("attended patches", queries.width)
        builder.launch(
            builder.target.kernel("vision_xmx", "attend", SIZE=padded.size),
            [divide_up(builder.rows, _XMX_QUERIES), heads.count],
            results=results.floats,
            queries=queries.floats,
            keys=cache.keys.at(),
            values=cache.values.at(),
            live=builder.live,
        )
    else:
        # The language model's kernel on matrix engines takes a chunk's rows to be at consecutive positions.
        plain = ProgramBuilder(
            builder.target.without("attention_xmx"), builder.rows, builder.live, prompt=True
        )
        plain.commands = builder.commands
        results = attend(plain, places.everywhere, queries, padded, cache)
    return join(builder, results, heads.count, heads.size, padded.size)


def join(builder: ProgramBuilder, x: Activations, runs: int, run: int, step: int) -> Activations:
    """Returns rows that each join so many runs of `run` values of x, which lie `step` apart."""
    y = _new_input(builder, "joined", runs * run)
    builder.launch(
        builder.target.kernel("vision", "join"),
        [builder.rows],
        **_forms(y),
        input=x.floats,
        live=builder.live,
        runs=runs,
        run=run,
        step=step,
    )
    return y


def activate(
    builder: ProgramBuilder, x: Biased, function: Function, into: Activations | None = None
) -> Activations:
    """Returns a function of a matmul's results with their bias: as the next one's input, or else `into`."""
    y = into or _new_input(builder, "hidden patches", x.rows.width)
    builder.launch(
        builder.target.kernel("vision", "activate"),
        [builder.rows],
        **_forms(y),
        input=None if x.rows.halves else x.rows.floats,
        input_halves=x.rows.halves,
        bias=x.bias,
        live=builder.live,
        width=x.rows.width,
        stride=x.rows.stride,
        function=exported("vision", function),
    )
    return y


def _new_input(builder: ProgramBuilder, name: str, width: int) -> Activations:
    return builder.with_interleaved(builder.new_input(name, round_up(width, SUBBLOCK)))


def _forms(y: Activations) -> Arguments:
    return {**y.forms, "interleaved": y.interleaved_groups}
