"""The KV cache of layers with a sliding window. See spirv/attention/sliding.cl."""

from dataclasses import dataclass

import numpy as np

from strata.ops.attention import AttentionMetadata, Cache
from strata.ops.builder import ProgramBuilder, given
from strata.ops.manifest import Arguments
from strata.ops.parking import Side, copy_parts
from strata.ops.program import Region
from strata.ops.records import PAGE, ROW, divide_up


@dataclass(frozen=True)
class ChunkPages:
    """The pages in which a prompt's chunk works, and the copies between them and its sequence's ring."""

    count: int
    ring_pages: int
    in_order: Region  # uint32 from 0 up. The others are as `in_order` in sliding.cl leaves them
    loaded: Region
    kept: Region
    stored: Region
    counts: Region

    def load(self, builder: ProgramBuilder, own: Cache, rings: Cache) -> None:
        """Starts a layer's pages with what the chunk's first row sees."""
        self._copy(builder, self.counts, (own, self.in_order), (rings, self.loaded))

    def store(self, builder: ProgramBuilder, own: Cache, rings: Cache) -> None:
        """Leaves the last of a layer's pages in the ring."""
        self._copy(builder, self.counts.skip(4), (rings, self.stored), (own, self.kept))

    def _copy(
        self, builder: ProgramBuilder, count: Region, into: tuple[Cache, Region], out_of: tuple[Cache, Region]
    ) -> None:
        pages = ProgramBuilder(builder.target, self.ring_pages, count)
        pages.commands = builder.commands
        (target, target_pages), (source, source_pages) = into, out_of
        for to, of in (target.keys, source.keys), (target.values, source.values):
            nbytes = to.nbytes // target.pages
            copy_parts(pages, nbytes, Side(to.at(), target_pages), Side(of.at(), source_pages))


class Rings:
    """Where each sequence's latest positions lie, in every layer whose rows see so many."""

    def __init__(self, window: int, sequences: int, table_entries: int) -> None:
        # The page beyond those that a window needs also keeps rejected drafts from overwriting any of it.
        self.ring_pages = divide_up(max(window - 1, 1), PAGE) + 1
        self.pages = sequences * self.ring_pages
        self._table = given(np.tile(np.arange(self.pages).reshape(sequences, -1), 2), "<u4")
        self._sizes: Arguments = {"window": window, "ring_pages": self.ring_pages, "entries": table_entries}

    def place(
        self, builder: ProgramBuilder, metadata: AttentionMetadata
    ) -> tuple[AttentionMetadata, ChunkPages | None]:
        """Returns the window's rows as such layers' kernels take them, and for a prompt its own pages."""
        placed = builder.scratch("rows in a sliding window", builder.rows * ROW.itemsize)
        arguments: Arguments = {"placed": placed, "rows": metadata.rows, "live": builder.live, **self._sizes}
        if not builder.prompt:
            builder.launch(builder.target.kernel("sliding", "in_rings"), [1], **arguments)
            return AttentionMetadata(placed, self._table), None
        loaded, kept, stored, counts = (
            builder.scratch("pages of a ring", 4 * self.ring_pages) for _ in range(4)
        )
        arguments |= {"loaded": loaded, "kept": kept, "stored": stored, "counts": counts}
        builder.launch(builder.target.kernel("sliding", "in_order"), [1], **arguments)
        count = self.ring_pages + divide_up(builder.rows, PAGE)
        in_order = given(np.arange(count), "<u4")
        return AttentionMetadata(placed, in_order), ChunkPages(
            count, self.ring_pages, in_order, loaded, kept, stored, counts
        )
