"""The sparse indexer, which chooses the blocks of positions that each row attends to."""

from dataclasses import dataclass

from strata.ops.attention import AttentionMetadata, RotaryEmbedding, Selection
from strata.ops.builder import Activations, ProgramBuilder
from strata.ops.manifest import exported
from strata.ops.program import Band, Kind, Region, Storage, Traffic
from strata.ops.records import JOB_ROWS, PAGE, divide_up, round_up
from strata.ops.weights import Vector

MAX_RATIO = PAGE  # a compress ratio must divide this, so that no block lies in two pages
SCORE_BYTES = 64 << 20  # rows are scored in batches that fit here, however long the context
# The words after a raw key, of which the first two are its place for rope.
_RECENT_TAIL = exported("indexer", "RECENT_TAIL")
_CPU_WORK_GROUPS = 16


@dataclass(frozen=True)
class IndexShape:
    """The shape of an indexer's heads, and of the selection that it makes."""

    heads: int
    size: int
    ratio: int  # positions in a block; it divides PAGE
    kept: int  # blocks that a row attends to, besides its open one

    @property
    def pair_work(self) -> int:
        """The multiply-adds that a token's scoring costs for each position before it."""
        return divide_up(self.heads * self.size, self.ratio)


class Index:
    """One layer's pooled keys, paged like its KV cache, and each sequence's last raw keys."""

    def __init__(self, layer: int, shape: IndexShape, sequences: int, table_entries: int, pages: int) -> None:
        self.shape = shape
        self.table_entries = table_entries
        self.blocks = table_entries * PAGE // shape.ratio  # of one sequence
        self.recent_rows = shape.ratio + JOB_ROWS
        self.pooled = Storage(
            f"pooled keys {layer}", 2 * pages * PAGE // shape.ratio * shape.size, Kind.STATE
        )
        recent_bytes = 4 * sequences * self.recent_rows * (shape.size + _RECENT_TAIL)
        self.recent = Storage(f"raw keys {layer}", recent_bytes, Kind.STATE)

    @property
    def constants(self) -> dict[str, int]:
        """The specialisation constants of its kernels."""
        return {"SIZE": self.shape.size, "HEADS": self.shape.heads, "RATIO": self.shape.ratio}


def pool_and_rotate(
    builder: ProgramBuilder,
    metadata: AttentionMetadata,
    q: Activations,
    k: Activations,
    index: Index,
    rope: RotaryEmbedding,
    norms: tuple[Vector, Vector],
    epsilon: float,
) -> Region:
    """Stores the keys of the blocks that the window finishes, and returns the queries."""
    queries = builder.scratch("indexer queries", 4 * builder.rows * q.width)
    builder.launch(
        builder.target.kernel("indexer", "prepare", **index.constants),
        [builder.rows, 1 if builder.target.cpu else index.shape.heads + 1],
        queries=queries,
        pooled=index.pooled.at(),
        q=q.floats,
        k=k.floats,
        recent=index.recent.at(),
        q_weights=norms[0].storage.at(),
        k_weights=norms[1].storage.at(),
        inv_freqs=rope.inverse_frequencies.at(),
        rows=metadata.rows,
        live=builder.live,
        stride=q.stride,
        table_entries=index.table_entries,
        kept=index.shape.kept,
        rotary_dim=rope.rotary_dim,
        adjacent=rope.adjacent,
        **rope.axes,
        gain=rope.gain,
        epsilon=epsilon,
        moved=4 * builder.rows * (2 * q.width + k.width),
    )
    builder.launch(
        builder.target.kernel("indexer", "remember", **index.constants),
        [min(builder.rows, index.recent_rows)],
        recent=index.recent.at(),
        k=k.floats,
        rows=metadata.rows,
        live=builder.live,
        stride=k.stride,
        table_entries=index.table_entries,
        moved=8 * min(builder.rows, index.recent_rows) * k.width,
    )
    return queries


def select(builder: ProgramBuilder, metadata: AttentionMetadata, queries: Region, index: Index) -> Selection:
    """Selects each row's best blocks, by the sum over heads of max(0, query · key)."""
    stretch = builder.target.exported("indexer", "STRETCH")  # blocks that a work-group scores at a time
    tile = builder.target.exported("indexer", "TILE_ROWS") if builder.prompt else 1  # rows that share them
    kept, stride = index.shape.kept, round_up(index.blocks, stretch)
    batch = min(builder.rows, max(1, SCORE_BYTES // (4 * stride * tile)) * tile)
    gpu_work_groups = divide_up((32 if builder.prompt else 4) * builder.target.units, divide_up(batch, tile))
    work_groups = min(stride // stretch, _CPU_WORK_GROUPS if builder.target.cpu else gpu_work_groups)
    scores = builder.scratch("block scores", 4 * batch * stride)
    cells = builder.scratch("selection", 4 * builder.rows * (kept + 1))

    def traffic(fixed: int, block_bytes: int) -> Traffic:
        ratio = index.shape.ratio
        return lambda tokens: fixed + (tokens // ratio * block_bytes if tokens // ratio > kept else 0)

    for first in range(0, builder.rows, batch):
        rows = min(batch, builder.rows - first)
        if builder.prompt:
            builder.commands.append(Band(rows * index.shape.pair_work))
        builder.launch(
            builder.target.kernel("indexer", "score_tiles" if builder.prompt else "score", **index.constants),
            [work_groups, divide_up(rows, tile)],
            scores=scores,
            queries=queries,
            pooled=index.pooled.at(),
            pages=metadata.pages,
            rows=metadata.rows,
            live=builder.live,
            first=first,
            stride=stride,
            kept=kept,
            moved=traffic(0, 2 * index.shape.size * (1 if builder.prompt else rows) + 4 * rows),
        )
        builder.launch(
            builder.target.kernel("indexer", "choose", **index.constants),
            [rows],
            selection=cells,
            scores=scores,
            pages=metadata.pages,
            rows=metadata.rows,
            live=builder.live,
            first=first,
            stride=stride,
            kept=kept,
            moved=traffic(4 * rows * kept, 4 * rows),
        )
    return Selection(cells, index.shape.ratio, kept)
