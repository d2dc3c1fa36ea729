import numpy as np
import pytest

from strata.ops.attention import Cache, Heads, Places, Rope, angles, attend, rotate_and_store
from strata.ops.records import PAGE, ROW
from tests.support.rig import error, given, given_rows, given_vector

FLOAT32 = 1e-5
FLOAT16 = 1e-3
ENTRIES = 40  # pages of a sequence

shapes = pytest.mark.parametrize(
    "heads",
    [Heads(3, 3, 32, 0.2), Heads(9, 3, 64, 0.125), Heads(18, 1, 96, 0.1), Heads(4, 2, 256, 0.06)],
    ids=lambda heads: f"{heads.count}-{heads.kv_count}-{heads.size}",
)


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

    def expected(self, queries, rows):
        results = []
        for query, (sequence, at) in zip(queries, rows, strict=False):
            keys, values = self.kv[:, sequence, : at + 1].astype(np.float64).repeat(self.heads.group, axis=2)
            scores = np.einsum("hd,phd->hp", query.reshape(self.heads.count, -1), keys)
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            results.append(
                np.einsum("hp,phd->hd", weights / weights.sum(axis=1, keepdims=True), values).ravel()
            )
        return np.array(results)

    async def attend(self, rig, queries, rows, prompt=False):
        step = rig.step(len(queries), len(rows), prompt)
        (y,) = await rig.run(
            step, attend(step, self.places(rows), given_rows(queries), self.heads, self.cache)
        )
        return y[: len(rows)]


@shapes
async def test_decode_rows_of_several_sequences(rig, rng, heads):
    scene = Scene(rng, heads, [2500, 65])
    rows = [(0, 2499), (1, 64), (1, 0), (1, 63), (0, 1024), (0, 16)]
    queries = rng.normal(0, 0.3, (8, heads.count * heads.size))
    together = await scene.attend(rig, queries, rows)
    assert error(together, scene.expected(queries, rows)) < FLOAT32
    assert np.array_equal(await scene.attend(rig, queries[4:5], rows[4:5]), together[4:5])


@shapes
@pytest.mark.parametrize(("start", "count"), [(0, 1), (0, 70), (187, 37)])
async def test_a_prompt_chunk(rig, rng, heads, start, count):
    scene = Scene(rng, heads, [0, start + count])
    rows = [(1, start + index) for index in range(count)]
    queries = rng.normal(0, 0.3, (count + 3, heads.count * heads.size))
    assert error(await scene.attend(rig, queries, rows, prompt=True), scene.expected(queries, rows)) < FLOAT32


def turn(x, positions, frequencies, adjacent):
    """[rows][heads][size], as complex numbers times e^(i position frequency)."""
    half, y = len(frequencies), x.copy()
    real, imaginary = (
        (np.s_[0 : 2 * half : 2], np.s_[1 : 2 * half : 2])
        if adjacent
        else (np.s_[:half], np.s_[half : 2 * half])
    )
    turned = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * np.outer(positions, frequencies))[:, None]
    y[..., real], y[..., imaginary] = turned.real, turned.imag
    return y


@shapes
@pytest.mark.parametrize(
    ("adjacent", "normed", "whole"), [(True, False, True), (False, True, True), (False, False, False)]
)
async def test_rotating_and_storing(rig, rng, heads, adjacent, normed, whole):
    turned = heads.size if whole else 32
    frequencies = 1e6 ** (-np.arange(0, turned, 2) / turned)
    positions, cells = [0, 1, 777, 524_287], [70, 3, 127, 64]
    records = np.array([(0, at, 0, cell) for at, cell in zip(positions, cells, strict=True)], ROW)
    counts = [heads.count, heads.kv_count, heads.kv_count]
    qkv = rng.normal(size=(4, sum(counts), heads.size))
    weights = rng.normal(1, 0.2, (2, heads.size))

    step, cache, places = rig.step(4), Cache(0, heads, 2), Places(given(records), given([0], np.uint32))
    rows = given_rows(qkv.reshape(4, -1))
    parts = [rows.columns(sum(counts[:i]) * heads.size, count * heads.size) for i, count in enumerate(counts)]
    table = angles(step, places, Rope(frequencies, adjacent=adjacent))
    norms = tuple(map(given_vector, weights)) if normed else None
    queries = rotate_and_store(step, places, parts, heads, table, cache, norms, 1e-6)
    queries, *stored = await rig.run(step, queries, (cache.keys.at(), "<f2"), (cache.values.at(), "<f2"))

    q, k, v = np.split(qkv, np.cumsum(counts[:2]), axis=1)
    if normed:
        q, k = (
            w * x / np.sqrt(np.mean(x**2, axis=2, keepdims=True) + 1e-6)
            for x, w in zip((q, k), weights, strict=True)
        )
    q, k = (turn(x, positions, frequencies, adjacent) for x in (q, k))
    assert error(queries, heads.gain * q.reshape(4, -1)) < FLOAT32
    for actual, expected in zip(stored, (k, v), strict=True):
        by_cell = (
            actual.reshape(2, heads.kv_count, PAGE, -1)
            .transpose(0, 2, 1, 3)
            .reshape(2 * PAGE, heads.kv_count, -1)
        )
        assert error(by_cell[cells].astype(np.float64), expected) < FLOAT16
