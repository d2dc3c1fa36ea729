from itertools import pairwise

import numpy as np
import pytest

from strata.ops import indexer
from strata.ops.attention import Places, Rope
from strata.ops.indexer import Index, IndexShape, pool_and_turn, select
from strata.ops.records import PAGE, ROW
from tests.support.attention import best_blocks, rms, turn
from tests.support.rig import error, given, given_rows, given_vector

FLASH_NEXT = IndexShape(heads=4, size=128, ratio=4, kept=512)
FREQUENCIES = 1e7 ** (-np.arange(32) / 32)
GAIN = 1.1

shapes = pytest.mark.parametrize(
    "shape", [IndexShape(4, 128, 4, 5), IndexShape(5, 96, 8, 3)], ids=["4-128-4", "5-96-8"]
)


class Scene:
    """Two sequences in shuffled pages. The state starts as NaN, as if others had used it."""

    def __init__(self, rng, shape, entries):
        self.shape, self.entries = shape, entries
        self.tables = rng.permutation(2 * entries).reshape(2, entries)
        self.index = Index(0, shape, 2, entries)
        for storage in (self.index.pooled, self.index.recent):
            storage.contents = b"\xff" * storage.nbytes
        self.weights = rng.normal(1, 0.2, (2, shape.size))

    def cell(self, sequence, at):
        return self.tables[sequence, at // PAGE] * PAGE + at % PAGE

    def places(self, rows):
        records = [(0, at, s * self.entries, self.cell(s, at)) for s, at in rows]
        return Places(given(np.array(records, ROW)), given(self.tables, np.uint32))

    async def feed(self, rig, windows):
        """Each window is (prompt, rows, q, k). Returns all pooled keys, and the last window's queries."""
        commands, rope = [], Rope(FREQUENCIES, adjacent=False, gain=GAIN)
        norms = tuple(map(given_vector, self.weights))
        for prompt, rows, q, k in windows:
            step = rig.step(len(rows) + 2 if prompt else 8, len(rows), prompt)
            both = given_rows(np.hstack([q.reshape(len(rows), -1), k]))
            width = self.shape.heads * self.shape.size
            parts = both.columns(0, width), both.columns(width, self.shape.size)
            queries = pool_and_turn(step, self.places(rows), *parts, self.index, rope, norms, 1e-6)
            commands += step.commands
        step.commands = commands
        pooled, queries = await rig.run(step, (self.index.pooled.at(), "<f2"), (queries, "<f4"))
        return pooled.reshape(-1, self.shape.size), queries.reshape(-1, *q.shape[1:])[: len(rows)]

    def check_pooled(self, pooled, sequence, start, raw):
        ratio = self.shape.ratio
        firsts = start + ratio * np.arange(len(raw) // ratio)
        means = raw[: len(firsts) * ratio].reshape(len(firsts), ratio, -1).mean(axis=1, keepdims=True)
        expected = turn(rms(means, self.weights[1]), firsts, FREQUENCIES, gain=GAIN)[:, 0]
        assert error(pooled[self.cell(sequence, firsts) // ratio].astype(np.float64), expected) < 1e-3

    async def check_selection(self, rig, keys, queries, rows, prompt):
        """`keys` [sequence][block][size] and the queries are small integers, so scores are exact."""
        ratio, kept = self.shape.ratio, self.shape.kept
        stored = np.full((2 * self.index.blocks, self.shape.size), np.nan, np.float16)
        for sequence in {s for s, _ in rows}:
            count = (max(at for s, at in rows if s == sequence) + 1) // ratio
            stored[self.cell(sequence, ratio * np.arange(count)) // ratio] = keys[sequence][:count]
        self.index.pooled.contents = stored.tobytes()
        step = rig.step(len(rows) + 1, len(rows), prompt)
        selection = select(step, self.places(rows), given(queries, np.float32), self.index)
        (cells,) = await rig.run(step, (selection.cells, "<u4"))

        gaps = []
        for actual, query, (sequence, at) in zip(cells.reshape(-1, kept + 1), queries, rows, strict=False):
            finished = (at + 1) // ratio
            blocks, gap = best_blocks(query, keys[sequence][:finished], kept)
            blocks = np.array([*blocks, *([finished] if (at + 1) % ratio else [])], int)
            assert actual[: len(blocks)].tolist() == self.cell(sequence, ratio * blocks).tolist()
            gaps.append(gap)
        return gaps


@shapes
@pytest.mark.parametrize("start", [0, 524_288 - 128])
async def test_blocks_are_pooled_across_chunks_of_any_size(rig, rng, shape, start):
    scene = Scene(rng, shape, start // PAGE + 2)
    q, k = rng.normal(size=(128, shape.heads, shape.size)), rng.normal(size=(128, shape.size))
    edges = [0, 1, 2, 3, 4, 5, 11, 13, 50, 51, 121, 128]
    windows = [
        (True, [(1, start + at) for at in range(low, high)], q[low:high], k[low:high])
        for low, high in pairwise(edges)
    ]
    pooled, queries = await scene.feed(rig, windows)
    scene.check_pooled(pooled, 1, start, k)
    expected = turn(rms(q[121:], scene.weights[0]), start + np.arange(121, 128), FREQUENCIES, gain=GAIN)
    assert error(queries, expected) < 1e-5


@shapes
async def test_rejected_rows_and_companions_leave_no_trace(rig, rng, shape):
    scene = Scene(rng, shape, 1)
    k = rng.normal(size=(2, 48, shape.size))

    def window(rows, raw):
        return False, rows, np.ones((len(rows), shape.heads, shape.size)), np.array(raw)

    def accepted(rows):
        return window(rows, [k[row] for row in rows])

    plain, _ = await scene.feed(rig, [accepted([(s, at)]) for s in range(2) for at in range(48)])
    windows = []
    for at in range(0, 48, 3):
        windows.append(window([(0, at + i) for i in range(8)], rng.normal(size=(8, shape.size))))
        windows.append(accepted([(s, at + i) for s in (1, 0) for i in range(3)]))
    mixed, _ = await scene.feed(rig, windows)
    for sequence in range(2):
        scene.check_pooled(mixed, sequence, 0, k[sequence])
        blocks = scene.cell(sequence, np.arange(0, 48, shape.ratio)) // shape.ratio
        assert np.array_equal(mixed[blocks], plain[blocks])


@shapes
@pytest.mark.parametrize("prompt", [True, False])
async def test_each_row_selects_its_best_blocks_and_ties_go_to_the_lower(
    rig, rng, shape, prompt, monkeypatch
):
    monkeypatch.setattr(indexer, "SCORE_BYTES", 1)  # batches of one tile
    scene = Scene(rng, shape, 80)
    keys = rng.integers(-1, 2, (2, scene.index.blocks, shape.size))
    rows = (
        [(1, at) for at in range(70)]
        if prompt
        else [(0, 5118), (0, 5119), (1, 0), (1, 22), (1, 23), (1, 999)]
    )
    queries = rng.integers(-1, 2, (len(rows), shape.heads, shape.size))
    queries[::3, :, 1:] = 0  # few distinct scores
    queries[-1] = 0
    gaps = await scene.check_selection(rig, keys, queries, rows, prompt)
    assert 0 in gaps
    assert any(0 < gap < np.inf for gap in gaps)


@pytest.mark.parametrize("prompt", [True, False])
async def test_selecting_at_the_end_of_the_longest_context(rig, rng, prompt):
    scene = Scene(rng, FLASH_NEXT, 524_288 // PAGE)
    keys = [None, rng.integers(-8, 9, (scene.index.blocks, 128), np.int8)]
    rows = [(1, at) for at in range(524_285, 524_288)]
    await scene.check_selection(rig, keys, rng.integers(-8, 9, (3, 4, 128)), rows, prompt)


async def test_ties_and_near_ties_across_a_long_context(rig, rng):
    """The scores of one row differ only in their last bits, and those of the other hardly at all."""
    scene = Scene(rng, FLASH_NEXT, 1100)
    keys = np.zeros((1, scene.index.blocks, 128), np.int16)
    keys[0, :, 0], keys[0, :, 1] = 2048, rng.integers(0, 900, scene.index.blocks)
    keys[0, :, 2] = rng.choice(3, scene.index.blocks, p=[0.94, 0.05, 0.01])
    queries = np.zeros((2, 4, 128), int)
    queries[0, 0, :2], queries[1, 3, 2] = (4096, 1), 1
    assert await scene.check_selection(rig, keys, queries, [(0, 70_001), (0, 66_007)], False) == [0, 0]
