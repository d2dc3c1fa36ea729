"""A KV cache with known contents, to attend over."""

import numpy as np

from strata.ops.attention import Cache, Places, Selection, attend
from strata.ops.records import PAGE, ROW
from tests.support.attention import attention
from tests.support.rig import given, given_rows

ENTRIES = 40  # pages of a sequence


class Scene:
    """Two sequences in shuffled pages. The cells past each one's length hold NaN."""

    def __init__(self, rng, heads, lengths):
        self.heads = heads
        self.tables = rng.permutation(2 * ENTRIES).reshape(2, ENTRIES)
        self.cache = Cache(0, heads, 2 * ENTRIES)
        self.kv = rng.normal(size=(2, 2, ENTRIES * PAGE, heads.kv_count, heads.size)).astype(np.float16)
        for sequence, length in enumerate(lengths):
            self.kv[:, sequence, length:] = np.nan
        for storage, values in zip((self.cache.keys, self.cache.values), self.kv, strict=True):
            pages = values.reshape(2 * ENTRIES, PAGE, heads.kv_count, heads.size).transpose(0, 2, 1, 3)
            storage.contents = pages[np.argsort(self.tables.ravel())].tobytes()

    def places(self, rows):
        records = [(0, at, s * ENTRIES, self.tables[s, at // PAGE] * PAGE + at % PAGE) for s, at in rows]
        return Places(given(np.array(records, ROW)), given(self.tables, np.uint32))

    def expected(self, queries, rows, seen=None, formula=attention):
        """`seen` has each row's positions, if it does not see all."""
        seen = seen or [np.s_[: at + 1] for _, at in rows]
        each = zip(queries, rows, seen, strict=False)
        return np.array([formula(query, *self.kv[:, s, positions]) for query, (s, _), positions in each])

    def selection(self, rng, rows, ratio, kept):
        """Random blocks for each row, and the positions that it then sees."""
        cells, seen = np.full((len(rows), kept + 1), 0xFFFFFFFF), []
        for row, (sequence, at) in zip(cells, rows, strict=True):
            finished = (at + 1) // ratio
            blocks = np.append(np.sort(rng.permutation(finished)[:kept]), finished)
            positions = (ratio * blocks[:, None] + np.arange(ratio)).ravel()
            seen.append(positions[positions <= at])
            firsts = seen[-1][::ratio]
            row[: len(firsts)] = self.tables[sequence, firsts // PAGE] * PAGE + firsts % PAGE
        return Selection(given(cells, np.uint32), ratio, kept), seen

    async def attend(self, rig, queries, rows, prompt=False, xmx=False, **options):
        step = rig.step(len(queries), len(rows), prompt, xmx=xmx)
        y = attend(step, self.places(rows), given_rows(queries), self.heads, self.cache, **options)
        assert ("xmx" in step.commands[0].kernel.module) == xmx
        (y,) = await rig.run(step, y)
        return y[: len(rows)]
