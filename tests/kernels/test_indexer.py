from itertools import pairwise

import numpy as np
import pytest

from strata.ops import indexer
from strata.ops.cases.indexer import Indexed
from strata.ops.indexer import IndexShape
from strata.ops.records import PAGE
from tests.support.rig import error

FLASH_NEXT = IndexShape(heads=4, size=128, ratio=4, kept=512)

shapes = pytest.mark.parametrize(
    "shape", [IndexShape(4, 128, 4, 5), IndexShape(5, 96, 8, 3)], ids=["4-128-4", "5-96-8"]
)


class Scene(Indexed):
    async def feed(self, rig, windows, rope=None):
        """Each window is (prompt, rows, q, k), and `rope` has each position's rope position if they differ.

        Returns all pooled keys, and the last window's queries.
        """
        commands = []
        for prompt, rows, q, k in windows:
            builder = rig.builder(len(rows) + 2 if prompt else 8, len(rows), prompt)
            queries = self.pool(builder, rows, q, k, None if rope is None else rope[[at for _, at in rows]])
            commands += builder.commands
        builder.commands = commands
        pooled, queries = await rig.run(builder, (self.index.pooled.at(), "<f2"), (queries, "<f4"))
        return pooled.reshape(-1, self.shape.size), queries.reshape(-1, *q.shape[1:])[: len(rows)]

    def check_pooled(self, pooled, sequence, start, raw):
        assert self.pooled_error(pooled, sequence, start, raw) < 1e-3

    async def check_selection(self, rig, keys, queries, rows, prompt):
        builder = rig.builder(len(rows) + 1, len(rows), prompt)
        selected, expected, gaps = self.select(builder, keys, queries, rows)
        (cells,) = await rig.run(builder, (selected, "<u4"))
        for actual, wanted in zip(cells.reshape(-1, self.shape.kept + 1), expected, strict=False):
            assert actual[: len(wanted)].tolist() == wanted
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
    assert error(queries, scene.queries(q[121:], np.outer(start + np.arange(121, 128), [1, 0, 0]))) < 1e-5


@shapes
@pytest.mark.parametrize("prompt", [True, False])
async def test_a_query_rotates_by_its_rope_position_and_a_block_by_that_of_its_first_row(
    rig, rng, shape, prompt
):
    """Windows end inside blocks, so a first row often lies in an earlier one."""
    scene, rope = Scene(rng, shape, 1), rng.integers(0, [100_000, 3, 40], (48, 3))
    q, k = rng.normal(size=(48, shape.heads, shape.size)), rng.normal(size=(48, shape.size))
    windows = [
        (prompt, [(1, at) for at in range(low, high)], q[low:high], k[low:high])
        for low, high in pairwise([0, 1, 3, 8, 16, 21, 22, 30, 35, 41, 48])
    ]
    pooled, queries = await scene.feed(rig, windows, rope)
    assert scene.pooled_error(pooled, 1, 0, k, rope) < 1e-3
    assert scene.pooled_error(pooled, 1, 0, k) > 0.1
    assert error(queries, scene.queries(q[41:], rope[41:])) < 1e-5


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
