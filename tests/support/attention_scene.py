"""A KV cache with known contents, to attend over with a rig."""

from strata.ops.attention import attend
from strata.ops.cases import attention
from strata.ops.cases.case import given_rows
from strata.ops.program import kernels_of

ENTRIES = 40  # pages of a sequence


class Scene(attention.Scene):
    def __init__(self, rng, heads, lengths):
        super().__init__(rng, heads, lengths, ENTRIES)

    async def attend(self, rig, queries, rows, prompt=False, xmx=False, **options):
        builder = rig.builder(len(queries), len(rows), prompt, xmx=xmx)
        y = attend(builder, self.metadata(rows), given_rows(queries), self.heads, self.cache, **options)
        assert ("xmx" in next(kernels_of(builder.commands)).module) == xmx
        (y,) = await rig.run(builder, y)
        return y[: len(rows)]
