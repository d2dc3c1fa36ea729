"""Cases for the sparse indexer: its pooled keys, and the blocks that it selects."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from strata.ops.attention import RotaryEmbedding
from strata.ops.builder import ProgramBuilder, given
from strata.ops.cases.attention import FLOAT16, FLOAT32, ShuffledPages, Where
from strata.ops.cases.case import Case, given_rows, given_vector
from strata.ops.cases.formulas import Array, best_blocks, rms, rotate, three_axes
from strata.ops.cases.verdict import Measure, error, exactly
from strata.ops.indexer import Index, IndexShape, pool_and_rotate, select
from strata.ops.program import Region

_SHAPE = IndexShape(heads=4, size=128, ratio=4, kept=5)
_FREQUENCIES = 1e7 ** (-np.arange(32) / 32)
_GAIN = 1.1
_IMAGE_PAIRS = (11, 10)


class Indexed(ShuffledPages):
    """An index of two sequences. Its state starts as NaN, as if others had used it."""

    def __init__(self, rng: np.random.Generator, shape: IndexShape, entries: int) -> None:
        super().__init__(rng, entries)
        self.shape = shape
        self.index = Index(0, shape, 2, entries, 2 * entries)
        for storage in (self.index.pooled, self.index.recent):
            storage.contents = b"\xff" * storage.nbytes
        self._weights = rng.normal(1, 0.2, (2, shape.size))

    def pool(
        self, builder: ProgramBuilder, rows: Where, q: Array, k: Array, places: Array | None = None
    ) -> Region:
        """Gives the index a window's raw queries and keys, and returns the rotated queries."""
        both, width = given_rows(np.hstack([q.reshape(len(rows), -1), k])), self.shape.heads * self.shape.size
        q_columns, k_columns = both.columns(0, width), both.columns(width, self.shape.size)
        rope = RotaryEmbedding(_FREQUENCIES.tolist(), adjacent=False, gain=_GAIN, image_pairs=_IMAGE_PAIRS)
        norms = given_vector(self._weights[0]), given_vector(self._weights[1])
        return pool_and_rotate(
            builder, self.metadata(rows, places), q_columns, k_columns, self.index, rope, norms, 1e-6
        )

    def queries(self, q: Array, places: Array) -> Array:
        """Returns the queries that `pool` should give."""
        return rotate(rms(q, self._weights[0]), _by_pair(places), _FREQUENCIES, gain=_GAIN)

    def pooled_error(
        self, pooled: Array, sequence: int, start: int, raw: Array, places: Array | None = None
    ) -> float:
        """Returns the error of the pooled keys of the blocks that `raw` fills from position `start` on."""
        ratio = self.shape.ratio
        firsts = start + ratio * np.arange(len(raw) // ratio)
        means = raw[: len(firsts) * ratio].reshape(len(firsts), ratio, -1).mean(axis=1, keepdims=True)
        angles = firsts if places is None else _by_pair(places[firsts - start])
        expected = rotate(rms(means, self._weights[1]), angles, _FREQUENCIES, gain=_GAIN)[:, 0]
        found = pooled.reshape(-1, self.shape.size)[self.cell(sequence, firsts) // ratio]
        return error(found.astype(np.float64), expected)

    def select(
        self, builder: ProgramBuilder, keys: Sequence[Array], queries: Array, rows: Where
    ) -> tuple[Region, list[list[int]], list[float]]:
        """`keys` [sequence][block][size] and the queries are small integers, so scores are exact.

        Returns the selection's cells, what each row of them should start with, and its gap at the cut.
        """
        ratio = self.shape.ratio
        stored = np.full((2 * self.index.blocks, self.shape.size), np.nan, np.float16)
        for sequence in {s for s, _ in rows}:
            count = (max(at for s, at in rows if s == sequence) + 1) // ratio
            stored[self.cell(sequence, ratio * np.arange(count)) // ratio] = keys[sequence][:count]
        self.index.pooled.contents = stored.tobytes()
        expected, gaps = [], []
        for query, (sequence, at) in zip(queries, rows, strict=True):
            finished = (at + 1) // ratio
            best, gap = best_blocks(query, keys[sequence][:finished], self.shape.kept)
            blocks = np.array([*best, *([finished] if (at + 1) % ratio else [])], int)
            expected.append(self.cell(sequence, ratio * blocks).tolist())
            gaps.append(gap)
        return (
            select(builder, self.metadata(rows), given(queries, np.float32), self.index).cells,
            expected,
            gaps,
        )


def _by_pair(places: Array) -> Array:
    return three_axes(places, len(_FREQUENCIES), _IMAGE_PAIRS)


def pooling(case: Case) -> None:
    """Checks queries and pooled keys over windows that end inside blocks."""

    def measure(expected: Array, queries: Array) -> list[Measure]:
        return [Measure(error(queries[: expected.size].reshape(expected.shape), expected), FLOAT32)]

    scene, start = Indexed(case.rng, _SHAPE, 4), 128
    q, k = case.rng.normal(size=(128, _SHAPE.heads, _SHAPE.size)), case.rng.normal(size=(128, _SHAPE.size))
    # Unrelated to the positions, so that none can be derived.
    rope = case.rng.integers(0, [100_000, 3, 40], (128, 3))
    for low, high, prompt in [(0, 50, True), (50, 51, False), (51, 58, False), (58, 128, True)]:
        builder = case.builder(high - low + 1, high - low, prompt)
        queries = scene.pool(
            builder, [(1, start + at) for at in range(low, high)], q[low:high], k[low:high], rope[low:high]
        )
        case.judge(partial(measure, scene.queries(q[low:high], rope[low:high])), (queries, "<f4"))
    case.judge(
        lambda pooled: [Measure(scene.pooled_error(pooled, 1, start, k, rope), FLOAT16)],
        (scene.index.pooled.at(), "<f2"),
    )


def selection(case: Case) -> None:
    """Checks the selections of a decode window and of a prompt, with many ties."""

    def measure(expected: list[list[int]], cells: Array) -> list[Measure]:
        rows = zip(cells.reshape(-1, _SHAPE.kept + 1).tolist(), expected, strict=False)
        return [exactly(found[: len(wanted)] == wanted) for found, wanted in rows]

    decode = [(0, 5118), (0, 5119), (1, 0), (1, 22), (1, 23), (1, 999)]
    for prompt, rows in [(False, decode), (True, [(1, at) for at in range(990, 1011)])]:
        scene = Indexed(case.rng, _SHAPE, 80)
        keys = case.rng.integers(-1, 2, (2, scene.index.blocks, _SHAPE.size))
        queries = case.rng.integers(-1, 2, (len(rows), _SHAPE.heads, _SHAPE.size))
        queries[::3, :, 1:] = 0  # few distinct scores
        cells, expected, _ = scene.select(
            case.builder(len(rows) + 1, len(rows), prompt), [*keys], queries, rows
        )
        case.judge(partial(measure, expected), (cells, "<u4"))
