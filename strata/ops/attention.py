"""Rotary positions, the paged KV cache and attention over it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strata.ops.program import Kind, Region, Storage
from strata.ops.records import PAGE, divide_up
from strata.ops.rowwise import teams_per_row
from strata.ops.step import Rows, Step
from strata.ops.weights import Vector

_TILE_QUERIES = 16
_CPU_DECODE_TEAMS = 16  # fixed, so that results do not depend on the number of threads
_MAX_SPLITS = 32


@dataclass(frozen=True)
class Heads:
    count: int
    kv_count: int
    size: int
    gain: float  # on the scores

    @property
    def group(self) -> int:
        return self.count // self.kv_count


@dataclass(frozen=True)
class Places:
    """Where a window's rows stand."""

    rows: Region  # Row records
    pages: Region  # every sequence's page table


class Rope:
    """Turns the first 2 * len(frequencies) values of a head: neighbours, or else (i, i + half)."""

    def __init__(self, frequencies: Sequence[float], *, adjacent: bool, gain: float = 1.0) -> None:
        self.turned = 2 * len(frequencies)
        self.adjacent = adjacent
        self.gain = gain
        rates = np.array([int(f / math.tau % 1 * 2**64) for f in frequencies], "<u8")
        self.rates = Storage("rope rates", rates.nbytes, Kind.CONSTANT, rates.tobytes())


@dataclass(frozen=True)
class Angles:
    rope: Rope
    table: Region


class Cache:
    """One layer's fp16 keys and values."""

    def __init__(self, layer: int, heads: Heads, pages: int) -> None:
        nbytes = 2 * pages * PAGE * heads.kv_count * heads.size
        self.keys = Storage(f"keys {layer}", nbytes, Kind.STATE)
        self.values = Storage(f"values {layer}", nbytes, Kind.STATE)


def angles(step: Step, places: Places, rope: Rope) -> Angles:
    """The cosines and sines of the window's positions, for all layers to share."""
    table = step.scratch("angles", 4 * step.rows * 2 * rope.turned)
    reads = [rope.rates.at(), places.rows, step.live]
    numbers = rope.turned, int(rope.adjacent), rope.gain
    step.launch(step.target.kernel("rotary", "angles"), [step.rows], [table], reads, *numbers)
    return Angles(rope, table)


def rotate_and_store(
    step: Step,
    places: Places,
    qkv: Sequence[Rows],
    heads: Heads,
    angles: Angles,
    cache: Cache,
    norms: tuple[Vector, Vector] | None = None,
    epsilon: float = 0.0,
) -> Rows:
    """Norms and turns q and k per head, caches k and v, and returns the queries."""
    q, k, v = qkv
    queries = step.new_rows("queries", q.width)
    weights = [norm.storage.at() for norm in norms] if norms else [None, None]
    step.launch(
        step.target.kernel("rotary", "rotate"),
        [step.rows, 1 if step.target.cpu else heads.count + heads.kv_count],
        [queries.floats, cache.keys.at(), cache.values.at()],
        [q.floats, k.floats, v.floats, *weights, angles.table, places.rows, step.live],
        *(q.stride, heads.count, heads.kv_count, heads.size),
        *(angles.rope.turned, int(angles.rope.adjacent), epsilon, heads.gain),
    )
    return queries


def attend(step: Step, places: Places, queries: Rows, heads: Heads, cache: Cache) -> Rows:
    """softmax(q · k) · v over each row's own position and those before it."""
    if step.prompt:
        name, splits = "attend_prompt", 1
        grid = [heads.kv_count, divide_up(step.rows * heads.group, _TILE_QUERIES)]
    else:
        teams = _CPU_DECODE_TEAMS if step.target.cpu else 2 * step.target.units
        name, splits = "attend_decode", min(_MAX_SPLITS, divide_up(teams, heads.kv_count))
        grid = [heads.kv_count * splits, divide_up(heads.group, _TILE_QUERIES), step.rows]
    sums = step.scratch("attention sums", 4 * step.rows * splits * queries.width)
    stats = step.scratch("attention stats", 8 * step.rows * splits * heads.count)
    step.launch(
        step.target.kernel("attention", name, heads.size, heads.group),
        grid,
        [sums, stats],
        [queries.floats, cache.keys.at(), cache.values.at(), places.pages, places.rows, step.live],
        *(heads.kv_count, splits),
    )
    y = step.new_input("attended", queries.width)
    step.launch(
        step.target.kernel("attention", "merge", heads.size, heads.group),
        [step.rows, teams_per_row(step, y.spans)],
        [y.floats, y.rounded],
        [sums, stats, places.rows, step.live],
        *(heads.count, splits),
    )
    return y
