from dataclasses import replace

import gguf
import numpy as np
import pytest

from strata.ops.attention import (
    KV_BITS,
    Cache,
    Heads,
    Places,
    Rope,
    Selection,
    angles,
    attend,
    rotate_and_store,
)
from strata.ops.records import PAGE, ROW
from strata.worker.messages import KV_TYPES
from tests.support.attention import attention, fp16_bound, hadamard, turn
from tests.support.devices import SLOW_TO_BUILD
from tests.support.rig import error, given, given_rows

FLASH_NEXT = Heads(24, 2, 256, 1 / 16)
FREQUENCIES = 1e4 ** (-np.arange(16) / 16)
TABLE = np.array([2, 0, 1])


def test_the_bytes_of_a_token_in_a_layer():
    caches = {name: Cache(0, FLASH_NEXT, 1, name) for name in KV_TYPES}
    sizes = {name: (cache.keys.nbytes + cache.values.nbytes) / PAGE for name, cache in caches.items()}
    assert sizes == {"fp16": 2048, "int8": 1056, "k8v4": 816, "q4_0": 576}
    assert KV_BITS.keys() == sizes.keys()


def decoded(data, bits, heads):
    """A cache's values and the steps between their levels, [position][KV head][size]."""
    blocks = data.reshape(len(TABLE), heads.kv_count, -1)[TABLE]
    codes, scales = np.split(blocks, [PAGE * heads.size * bits // 8], axis=2)
    scales = scales.copy().view("<f2").reshape(-1, 1)
    codes = codes.reshape(len(scales), -1)
    if bits == 8:
        values = codes.view(np.int8) * scales.astype(np.float64)
    else:
        values = gguf.quants.dequantize(
            np.hstack([scales.view(np.uint8), codes]), gguf.GGMLQuantizationType.Q4_0
        )
    both = np.array([values, np.broadcast_to(abs(scales), values.shape)], np.float64)
    both = both.reshape(2, len(TABLE), heads.kv_count, PAGE, heads.size).swapaxes(2, 3)
    return both.reshape(2, -1, heads.kv_count, heads.size)


def check_rounding(stored, steps, exact, bits, run):
    """A run's extreme sets its step. Only the top of 4 bits may be off by more than half of one."""
    extremes = abs(exact).reshape(-1, run).max(axis=1)
    assert steps.reshape(-1, run)[:, 0] == pytest.approx(extremes / (127 if bits == 8 else 8), rel=1e-3)
    clipped = (bits == 4) & np.isclose(abs(stored), 7 * steps)
    assert np.all(abs(stored - exact) <= np.where(clipped, 1.01, 0.501) * steps)


@pytest.mark.parametrize(
    ("kv", "heads", "ratio"),
    [("int8", Heads(4, 2, 96, 0.1), 0), ("q4_0", Heads(18, 1, 192, 0.1), 8), ("k8v4", FLASH_NEXT, 4)],
    ids=["int8", "q4_0", "k8v4"],
)
@pytest.mark.parametrize("xmx", [False, pytest.param(True, marks=SLOW_TO_BUILD)], ids=["plain", "xmx"])
async def test_storing_and_attending(rig, rng, kv, heads, ratio, xmx):
    if xmx and not rig.target.xmx:
        pytest.skip("it has no matrix engines")
    count, counts = 131, [heads.count, heads.kv_count, heads.kv_count]
    qkv = rng.normal(size=(count, sum(counts), heads.size)) * rng.choice([1, 1, 1, 3], heads.size)
    qkv[5] = 0
    cells = (TABLE[:, None] * PAGE + np.arange(PAGE)).ravel()
    records = np.array([(0, at, 0, cells[at]) for at in range(count)], ROW)
    places, cache = Places(given(records), given(TABLE, np.uint32)), Cache(0, heads, len(TABLE), kv)
    for storage in (cache.keys, cache.values):
        storage.contents = b"\xff" * storage.nbytes

    step = rig.step(count, prompt=True)
    rows = given_rows(qkv.reshape(count, -1))
    parts = [rows.columns(sum(counts[:i]) * heads.size, n * heads.size) for i, n in enumerate(counts)]
    table = angles(step, places, Rope(FREQUENCIES, adjacent=False))
    queries = rotate_and_store(step, places, parts, heads, table, cache)

    # A selecting row sees the first 64 positions and its open block. The chunk crosses into selecting.
    seen = [np.r_[: at + 1] for at in range(count)]
    if ratio:
        seen[64:] = [np.r_[:64, (at + 1) // ratio * ratio : at + 1] for at in range(64, count)]
    windows, results = [(True, range(65, 73)), (False, range(count - 2, count))], []
    for prompt, positions in windows:
        window, selection = rig.step(len(positions), prompt=prompt, xmx=xmx), None
        if ratio:
            firsts = [np.resize(cells[seen[at][::ratio]], 64 // ratio + 1) for at in positions]
            selection = Selection(given(firsts, np.uint32), ratio, 64 // ratio)
        own = replace(queries, floats=queries.floats.skip(4 * positions[0] * queries.width))
        y = attend(window, Places(given(records[positions]), places.pages), own, heads, cache, selection)
        results.append((y.floats, "<f4"))
        step.commands += window.commands
    *results, raw_keys, raw_values = await rig.run(
        step, *results, (cache.keys.at(), "u1"), (cache.values.at(), "u1")
    )

    q, k, v = np.split(qkv, np.cumsum(counts[:2]), axis=1)
    q, k = (turn(x, np.arange(count), FREQUENCIES) for x in (q, k))
    key_bits, value_bits = KV_BITS[kv]
    mixes = heads.size & -heads.size if key_bits == 4 else 1, 32 if value_bits == 4 else 1
    unmixed = []
    for raw, exact, bits, mix in zip((raw_keys, raw_values), (k, v), KV_BITS[kv], mixes, strict=True):
        stored, steps = decoded(raw, bits, heads)[:, :count]
        check_rounding(
            stored, steps, hadamard(exact, mix), bits, 64 if (bits, heads.size % 64) == (8, 0) else 32
        )
        unmixed.append(hadamard(stored, mix))
    keys, values = unmixed
    for actual, (prompt, positions) in zip(results, windows, strict=True):
        operands = [(heads.gain * q[at], keys[seen[at]], values[seen[at]]) for at in positions]
        expected = np.array([attention(*each) for each in operands])
        if not (xmx and prompt):
            assert error(actual.reshape(expected.shape), expected) < 1e-5
            continue
        # The rounding takes place between the transforms, which keep a row's length.
        mixed = [map(hadamard, each, (mixes[0], *mixes)) for each in operands]
        bounds = np.linalg.norm([fp16_bound(*each, rounded_cache=True) for each in mixed], axis=1)
        assert np.all(np.linalg.norm(actual.reshape(expected.shape) - expected, axis=1) < bounds)
