"""A case for the rings in which layers with a sliding window keep their keys and values."""

import numpy as np

from strata.ops.attention import (
    AttentionMetadata,
    Cache,
    Heads,
    RotaryEmbedding,
    angles,
    attend,
    rotate_and_store,
)
from strata.ops.builder import given
from strata.ops.cases.attention import FLOAT32
from strata.ops.cases.case import Case, given_rows, row_records, side_by_side
from strata.ops.cases.formulas import attention, halved
from strata.ops.program import Kind
from strata.ops.sliding import Rings

_HEADS, _WINDOW, _ENTRIES, _LENGTH = Heads(2, 1, 64, 1 / 8), 65, 8, 460
# Whether each is a prompt, and its segments: a sequence, its first position and its count. Chunks are shorter
# and longer than a ring. One decode step writes drafts into the next page, and the chunk after it takes them
# back.
_STEPS = [
    (True, [(1, 0, 30)]),
    (True, [(0, 0, 200)]),
    (False, [(1, 30, 3), (0, 200, 5)]),
    (True, [(0, 205, 49)]),
    (False, [(0, 254, 8)]),
    (True, [(0, 255, 193)]),
    (True, [(1, 33, 95)]),
    (False, [(0, 448, 2), (1, 128, 1)]),
]


def rings(case: Case) -> None:
    """Checks attention over two sequences, whose prompts and decode steps take turns."""
    heads, placing = _HEADS, Rings(_WINDOW, 2, _ENTRIES)
    widths = [heads.count * heads.size, heads.size, heads.size]
    qkv, kept = halved(case.rng.normal(size=(2, _LENGTH, sum(widths)))), Cache(0, heads, placing.pages)
    q, k, v = np.split(qkv[:, :, None], np.cumsum(widths[:2]), axis=3)
    for storage in kept.keys, kept.values:
        storage.contents = b"\xff" * storage.nbytes
    for prompt, segments in _STEPS:
        rows = [(sequence, at) for sequence, first, count in segments for at in range(first, first + count)]
        sequences, positions = np.array(rows).T
        builder = case.builder(len(rows), prompt=prompt)
        records = row_records(positions, tables=sequences * _ENTRIES)
        metadata = AttentionMetadata(given(records), given([0], "<u4"))
        table = angles(builder, metadata, RotaryEmbedding([0] * 16, adjacent=False))
        placed, chunk = placing.place(builder, metadata)
        cache = Cache(0, heads, chunk.count, kind=Kind.SCRATCH) if chunk else kept
        if chunk:
            chunk.load(builder, cache, kept)
        parts = side_by_side(given_rows(qkv[sequences, positions]), widths)
        queries = rotate_and_store(builder, placed, parts, heads, table, cache)
        if chunk:
            chunk.store(builder, cache, kept)
        seen = [np.s_[sequence, max(at + 1 - _WINDOW, 0) : at + 1] for sequence, at in rows]
        expected = [
            attention(heads.gain * q[row], k[own], v[own]) for row, own in zip(rows, seen, strict=True)
        ]
        case.expect(
            attend(builder, placed, queries, heads, cache, window=_WINDOW), np.array(expected), FLOAT32
        )
