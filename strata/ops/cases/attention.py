"""Cases for RoPE, and for attention over an fp16 cache."""

from collections.abc import Callable, Sequence
from functools import partial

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
)
from strata.ops.builder import given
from strata.ops.cases.case import Case, given_rows, given_vector, row_records, side_by_side
from strata.ops.cases.formulas import (
    Array,
    attention,
    fp16_bound,
    rms,
    rotate,
    sigmoid,
    three_axes,
    with_sinks,
)
from strata.ops.cases.verdict import Measure, error, within
from strata.ops.records import PAGE

FLOAT32 = 1e-5
FLOAT16 = 1e-3
FLASH_NEXT = Heads(24, 2, 256, 1 / 16)
_QWEN3 = Heads(16, 2, 128, 128**-0.5)
GEMMA = Heads(8, 1, 512, 1.0)
GPT_OSS = Heads(16, 2, 64, 1 / 8)

_SPARE_ROWS = 16
_MOST_WINDOW = 4096  # that a self-test passes

Where = Sequence[tuple[int, int]]  # each row's sequence and position


class ShuffledPages:
    """The page tables of two sequences, whose pages are shuffled."""

    def __init__(self, rng: np.random.Generator, entries: int) -> None:
        self.entries = entries
        self.tables = rng.permutation(2 * entries).reshape(2, entries)

    def cell(self, sequence: int, at: int | Array) -> Array:
        return np.asarray(self.tables[sequence, at // PAGE] * PAGE + at % PAGE)

    def metadata(self, rows: Where, places: Array | None = None) -> AttentionMetadata:
        """`places` has each row's position for rope, and its line and column in an image."""
        records = row_records(
            [at for _, at in rows],
            tables=[sequence * self.entries for sequence, _ in rows],
            cells=[int(self.cell(sequence, at)) for sequence, at in rows],
            rope_positions=None if places is None else places[:, 0],
            in_images=None if places is None else places[:, 1:],
        )
        # As in a window, rows that are not in use have records too, which a compiler may load early.
        padded = np.concatenate([records, np.zeros(_SPARE_ROWS, records.dtype)])
        return AttentionMetadata(given(padded), given(self.tables, np.uint32))

    def selection(
        self, rng: np.random.Generator, rows: Where, ratio: int, kept: int
    ) -> tuple[Selection, list[Array]]:
        """Returns a selection of random blocks for each row, and the positions that each then sees."""
        cells, seen = np.full((len(rows), kept + 1), 0xFFFFFFFF), []
        for row, (sequence, at) in zip(cells, rows, strict=True):
            finished = (at + 1) // ratio
            blocks = np.append(np.sort(rng.permutation(finished)[:kept]), finished)
            positions = (ratio * blocks[:, None] + np.arange(ratio)).ravel()
            seen.append(positions[positions <= at])
            firsts = seen[-1][::ratio]
            row[: len(firsts)] = self.cell(sequence, firsts)
        return Selection(given(cells, np.uint32), ratio, kept), seen


class Scene(ShuffledPages):
    """A cache with known contents. The cells past each sequence's length hold NaN."""

    def __init__(self, rng: np.random.Generator, heads: Heads, lengths: Sequence[int], entries: int) -> None:
        super().__init__(rng, entries)
        self.heads = heads
        self.cache = Cache(0, heads, 2 * entries)
        self.kv = rng.normal(size=(2, 2, entries * PAGE, heads.kv_count, heads.size)).astype(np.float16)
        for sequence, length in enumerate(lengths):
            self.kv[:, sequence, length:] = np.nan
        for storage, values in zip((self.cache.keys, self.cache.values), self.kv, strict=True):
            pages = values.reshape(2 * entries, PAGE, heads.kv_count, heads.size).transpose(0, 2, 1, 3)
            storage.contents = pages[np.argsort(self.tables.ravel())].tobytes()

    def expected(
        self,
        queries: Array,
        rows: Where,
        seen: Sequence[Array] | None = None,
        formula: Callable[..., Array] = attention,
    ) -> Array:
        """Returns each row's result. `seen` has each row's positions, if it does not see all."""
        each = zip(queries, rows, seen or [np.arange(at + 1) for _, at in rows], strict=False)
        return np.array([formula(query, *self.kv[:, s, positions]) for query, (s, _), positions in each])


def by_cell(cache: Array, heads: Heads) -> Array:
    """Returns the keys or the values of an fp16 cache, as [cell][KV head][size]."""
    pages = cache.reshape(-1, heads.kv_count, PAGE, heads.size).swapaxes(1, 2)
    return pages.reshape(-1, heads.kv_count, heads.size).astype(np.float64)


def rotary(case: Case, heads: Heads = _QWEN3, *, norms_values: bool = False) -> None:
    """Checks the queries and the cached keys and values, with rope positions that are not the rows' own."""

    def measure(expected: Array, stored: Array) -> list[Measure]:
        return [Measure(error(by_cell(stored, heads)[cells], expected), FLOAT16)]

    cells = [70, 3, 127, 64]
    places = np.array([[0, 0, 0], [1, 0, 0], [777, 9, 301], [524_287, 0, 0]])
    counts = [heads.count, heads.kv_count, heads.kv_count]
    records = row_records([6, 3, 63, 0], cells=cells, rope_positions=places[:, 0], in_images=places[:, 1:])
    for adjacent, rotary_dim, axes in [(True, heads.size, (0, 0)), (False, 32, (5, 3))]:
        positions = three_axes(places, rotary_dim // 2, axes)
        frequencies = 1e6 ** (-np.arange(0, rotary_dim, 2) / rotary_dim)
        qkv, weights = (
            case.rng.normal(size=(4, sum(counts), heads.size)),
            case.rng.normal(1, 0.2, (2, heads.size)),
        )
        builder, cache, metadata = (
            case.builder(4),
            Cache(0, heads, 2),
            AttentionMetadata(given(records), given([0], "<u4")),
        )
        parts = side_by_side(given_rows(qkv.reshape(4, -1)), [count * heads.size for count in counts])
        table = angles(
            builder, metadata, RotaryEmbedding(frequencies.tolist(), adjacent=adjacent, image_pairs=axes)
        )
        norms = given_vector(weights[0]), given_vector(weights[1])
        queries = rotate_and_store(
            builder, metadata, parts, heads, table, cache, norms, 1e-6, norms_values=norms_values
        )

        q, k, v = np.split(qkv, np.cumsum(counts[:2]), axis=1)
        q, k = (
            rotate(rms(x, w), positions, frequencies, adjacent) for x, w in zip((q, k), weights, strict=True)
        )
        case.expect(queries, heads.gain * q.reshape(4, -1), FLOAT32)
        for storage, expected in ((cache.keys, k), (cache.values, rms(v) if norms_values else v)):
            case.judge(partial(measure, expected), (storage.at(), "<f2"))


def dense(case: Case, heads: Heads = _QWEN3, window: int = 0) -> None:
    """Checks decode rows of two sequences, and a prompt. With a sliding `window`, heads have sinks too."""
    scene = Scene(case.rng, heads, [500, 224], 8)
    _attend(case, scene, [(0, 499), (1, 64), (1, 0), (1, 63), (0, 256), (0, 16)], prompt=False, window=window)
    _attend(case, scene, [(1, at) for at in range(187, 224)], prompt=True, window=window)


def sparse(case: Case) -> None:
    """Checks attention over selections. The prompt's rows go from seeing everything to selecting."""
    scene = Scene(case.rng, FLASH_NEXT, [500, 141], 8)
    _attend(case, scene, [(0, 498), (0, 499), (1, 0), (1, 130), (1, 131), (1, 135)], prompt=False, ratio=4)
    _attend(case, scene, [(1, at) for at in range(125, 137)], prompt=True, ratio=4)


def prompt_of_shape(case: Case, heads: Heads, ratio: int, window: int = 0) -> None:
    """Checks a prompt with a model's own heads. With a `ratio`, its rows go from seeing all to selecting."""
    border = 127 + ratio + min(window, _MOST_WINDOW)
    scene = Scene(case.rng, heads, [0, border + 6], border // PAGE + 3)
    rows = [(1, at) for at in range(border - 6, border + 6)]
    _attend(case, scene, rows, prompt=True, ratio=ratio, window=window)


def _attend(case: Case, scene: Scene, rows: Where, *, prompt: bool, ratio: int = 0, window: int = 0) -> None:
    """Attends for these rows. With a `ratio`, they have selections and also gates."""
    heads, builder, count = scene.heads, case.builder(len(rows) + 2, len(rows), prompt), len(rows)
    queries = case.rng.normal(0, 2 / np.sqrt(heads.size), (builder.rows, heads.count * heads.size))
    selection, seen, gated, gates = None, None, None, np.ones(1)
    if ratio:
        selection, seen = scene.selection(case.rng, rows, ratio, 128 // ratio)
        projected = case.rng.normal(0, 2, (count, heads.count, 2, heads.size))
        gated, gates = (
            given_rows(projected.reshape(count, -1)),
            sigmoid(projected[:, :, 1].reshape(count, -1)),
        )
    sinks = case.rng.normal(4, 2, heads.count) if window else None
    if window:
        seen = [np.arange(max(at + 1 - window, 0), at + 1) for _, at in rows]
    operands = scene.metadata(rows), given_rows(queries), heads, scene.cache, selection, gated
    y = attend(builder, *operands, window=window, sinks=None if sinks is None else given_vector(sinks))
    expected = scene.expected(queries, rows, seen, partial(with_sinks, attention, sinks)) * gates
    if prompt and case.target.trusts(f"{heads.source}_xmx"):
        bounds = scene.expected(queries, rows, seen, partial(with_sinks, fp16_bound, sinks)) * gates
        case.judge(lambda found: [within(abs(found[:count] - expected), bounds, expected)], y)
    else:
        case.expect(y, expected, FLOAT32)
