"""Cases for the quantised KV caches: what the kernels store, and attention over just that."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from strata.ops.attention import (
    AttentionMetadata,
    Cache,
    Heads,
    RotaryEmbedding,
    Selection,
    angles,
    attend,
    rotate_and_store,
    scale_run,
)
from strata.ops.builder import Activations, ProgramBuilder, given
from strata.ops.cases.attention import FLASH_NEXT, FLOAT32
from strata.ops.cases.blocks import meaning
from strata.ops.cases.case import Case, given_rows, row_records, side_by_side
from strata.ops.cases.formulas import Array, attention, fp16_bound, hadamard, rotate
from strata.ops.cases.verdict import Measure, error, exactly, within
from strata.ops.records import PAGE

COUNT = 131
# Whether each is a prompt, and its positions. The chunk crosses into selecting.
WINDOWS = [(True, range(65, 73)), (False, range(COUNT - 2, COUNT))]
_FREQUENCIES = 1e4 ** (-np.arange(16) / 16)
_TABLE = np.array([2, 0, 1])


class Stored:
    """A cache of COUNT rows, which `builder` stores.

    A selecting row sees the first 64 positions and its open block.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        builder: ProgramBuilder,
        kv: str,
        heads: Heads,
        ratio: int,
        window: int = 0,
    ) -> None:
        self._window = window
        self._heads, self._ratio, counts = heads, ratio, [heads.count, heads.kv_count, heads.kv_count]
        qkv = rng.normal(size=(COUNT, sum(counts), heads.size)) * rng.choice([1, 1, 1, 3], heads.size)
        qkv[5] = 0
        self._cells = (_TABLE[:, None] * PAGE + np.arange(PAGE)).ravel()
        self.cache = cache = Cache(0, heads, len(_TABLE), kv)
        for storage in (cache.keys, cache.values):
            storage.contents = b"\xff" * storage.nbytes
        parts = side_by_side(given_rows(qkv.reshape(COUNT, -1)), [count * heads.size for count in counts])
        metadata = self._metadata(range(COUNT))
        table = angles(builder, metadata, RotaryEmbedding(_FREQUENCIES.tolist(), adjacent=False))
        self._queries = rotate_and_store(builder, metadata, parts, heads, table, cache)

        q, k, v = np.split(qkv, np.cumsum(counts[:2]), axis=1)
        q, k = (rotate(x, np.arange(COUNT), _FREQUENCIES) for x in (q, k))
        self._q, self._exact = heads.gain * q, (k, v)
        self._mixes = heads.size & -heads.size if cache.bits[0] == 4 else 1, 32 if cache.bits[1] == 4 else 1

    def attend(self, builder: ProgramBuilder, positions: range) -> Activations:
        selection, queries, ratio = None, self._queries, self._ratio
        if ratio:
            firsts = [np.resize(self._cells[self._seen(at)[::ratio]], 64 // ratio + 1) for at in positions]
            selection = Selection(given(firsts, np.uint32), ratio, 64 // ratio)
        own = replace(queries, floats=queries.floats.skip(4 * positions[0] * queries.width))
        return attend(
            builder, self._metadata(positions), own, self._heads, self.cache, selection, window=self._window
        )

    def well_rounded(self, part: int, raw: Array) -> bool:
        """Whether the bytes of keys (0) or values (1) are as near to the exact ones as their type allows.

        A run's extreme sets its step, and only the top of 4 bits may be off by more than half of one.
        """
        (stored, steps), bits = self._decoded(part, raw), self.cache.bits[part]
        exact, run = (
            hadamard(self._exact[part], self._mixes[part]),
            scale_run(self._heads.size, bits),
        )
        wanted = abs(exact).reshape(-1, run).max(axis=1) / (127 if bits == 8 else 8)
        clipped = (bits == 4) & np.isclose(abs(stored), 7 * steps)
        near = np.all(abs(stored - exact) <= np.where(clipped, 1.01, 0.501) * steps)
        return bool(near) and np.allclose(steps.reshape(-1, run)[:, 0], wanted, rtol=1e-3, atol=1e-12)

    def expected(self, raw: list[Array], positions: range) -> tuple[Array, Array]:
        """Returns the results over these bytes, and how far matrix engines may move each row."""
        mixes = self._mixes
        keys, values = (hadamard(self._decoded(part, raw[part])[0], mixes[part]) for part in range(2))
        operands = [(self._q[at], keys[self._seen(at)], values[self._seen(at)]) for at in positions]
        # The rounding takes place between the transforms, which keep a row's length.
        mixed = [map(hadamard, each, (mixes[0], *mixes)) for each in operands]
        bounds = np.linalg.norm([fp16_bound(*each, rounded_cache=True) for each in mixed], axis=1)
        return np.array([attention(*each) for each in operands]), bounds

    def _metadata(self, positions: range) -> AttentionMetadata:
        return AttentionMetadata(
            given(row_records(positions, cells=self._cells[positions])), given(_TABLE, np.uint32)
        )

    def _seen(self, at: int) -> Array:
        if not self._ratio or at < 64:
            return np.arange(at + 1)[-self._window :]
        return np.append(np.arange(64), np.arange((at + 1) // self._ratio * self._ratio, at + 1))

    def _decoded(self, part: int, raw: Array) -> Array:
        """Returns the values and the steps between their levels, each [position][KV head][size]."""
        heads, bits = self._heads, self.cache.bits[part]
        blocks = raw.reshape(len(_TABLE), heads.kv_count, -1)[_TABLE]
        codes, scales = np.split(blocks, [PAGE * heads.size * bits // 8], axis=2)
        scales = scales.copy().view("<f2").reshape(-1, 1)
        codes = codes.reshape(len(scales), -1)
        if bits == 8:
            values = codes.view(np.int8) * scales.astype(np.float64)
        else:
            each = scales.repeat(codes.shape[1] // 16, axis=0).view(
                np.uint8
            )  # a run may be two of its blocks
            values = meaning(np.hstack([each, codes.reshape(-1, 16)]), "Q4_0").reshape(len(scales), -1)
        both = np.array([values, np.broadcast_to(abs(scales), values.shape)], np.float64)
        by_page = both.reshape(2, len(_TABLE), heads.kv_count, PAGE, heads.size).swapaxes(2, 3)
        return by_page.reshape(2, -1, heads.kv_count, heads.size)[:, :COUNT]


def quantised(case: Case, kv: str, heads: Heads = FLASH_NEXT, ratio: int = 4, window: int = 0) -> None:
    """Checks the rounding of a cache, and then a prompt and a decode window over it."""

    def measure(keys: Array, values: Array, *results: Array) -> Iterator[Measure]:
        if not (stored.well_rounded(0, keys) and stored.well_rounded(1, values)):
            yield exactly(False)
            return  # what is expected of attention follows from these bytes
        for found, (prompt, positions) in zip(results, windows, strict=True):
            expected, bounds = stored.expected([keys, values], positions)
            if prompt and case.target.trusts(f"{heads.source}_xmx"):
                yield within(np.linalg.norm(found - expected, axis=1)[:, None], bounds[:, None], expected)
            else:
                yield Measure(error(found, expected), FLOAT32)

    # The prompt crosses into selecting, which begins at position 63 + ratio.
    windows = [(True, range(61 + ratio, min(69 + ratio, COUNT))), WINDOWS[1]]
    stored = Stored(case.rng, case.builder(COUNT, prompt=True), kv, heads, ratio, window)
    results = [stored.attend(case.builder(len(where), prompt=prompt), where) for prompt, where in windows]
    case.judge(measure, (stored.cache.keys.at(), "u1"), (stored.cache.values.at(), "u1"), *results)
