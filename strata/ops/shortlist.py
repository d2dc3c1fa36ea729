"""A head of some of the vocabulary's rows, copied from the whole one. See spirv/matmul/pack.cl."""

from strata.ops.builder import ProgramBuilder
from strata.ops.matmul import pack_shape
from strata.ops.program import Kind, Mailbox
from strata.ops.weights import Matrix


class Shortlist:
    """A matrix of `size` rows of `whole`, a whole number of tiles. The host writes their ids to `mailbox`."""

    def __init__(self, whole: Matrix, size: int) -> None:
        self._whole = whole
        (self._slab,) = whole.slabs
        self.size = size
        self.matrix = Matrix("draft vocabulary", [self._slab.cut(0, size)])
        self.matrix.storage.kind = Kind.STATE  # unlike other weights, it is written after the load
        self.mailbox = Mailbox("ids of the draft vocabulary", ids=4 * size)

    def fill(self, builder: ProgramBuilder) -> None:
        """Copies the rows. No matmul may follow in its submission, since those read weights early."""
        shape = pack_shape(builder.target, self._slab)
        builder.commands.append(self.mailbox.copy())
        builder.launch(
            builder.target.kernel("pack", "pick_rows"),
            [self.matrix.tiles],
            picked=self.matrix.storage.at(),
            matrix=self._whole.storage.at(),
            ids=self.mailbox.device("ids"),
            blocks=shape.blocks,
            block_bytes=shape.block_bytes,
            quirks=shape.quirks,
            moved=2 * self.matrix.storage.nbytes,
        )
