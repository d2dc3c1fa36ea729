"""Cases for a vision tower's kernels, with widths that are no multiple of anything."""

import math

import numpy as np

from strata.ops import vision
from strata.ops.attention import AttentionMetadata, Heads
from strata.ops.builder import Activations, given
from strata.ops.cases.case import Case, given_rows, given_vector, row_records
from strata.ops.cases.formulas import Array, attention, halved, rms
from strata.ops.program import Copy
from strata.ops.records import PAGE, SUBBLOCK, TILE, divide_up, round_up
from strata.ops.vision import Biased, Norm, Patching, PatchPlaces

FLOAT32 = 1e-5
# Of keys and values that are fp16 in the reference too: so of the rounding of queries and weights.
FLOAT16 = 1e-3


def embedding(case: Case) -> None:
    """Checks the patches of a tile, their place in the position table, and their angles."""
    rng, patching, lines, columns, width, side, pairs = case.rng, Patching(7, 2), 4, 6, 45, 5, 10
    count, tile = lines * columns, patching.mailbox(8)
    builder = case.builder(32, count, prompt=True)
    pixels, scales = rng.integers(0, 256, (7 * lines, 7 * columns, 3), np.uint8), rng.normal(size=(2, 3))
    fields = {"pixels": pixels, "scales": scales.astype("<f4"), "grid": np.array([lines, columns], "<u4")}
    case.commands += [Copy(tile.device(name), given(values)) for name, values in fields.items()]
    squares = np.mgrid[:lines, :columns].reshape(2, lines // 2, 2, columns // 2, 2).swapaxes(2, 3)
    line, column = squares.reshape(2, count)
    patches = (pixels * scales[0] + scales[1]).reshape(lines, 7, columns, 7, 3)[line, :, column]
    case.expect(vision.cut_patches(builder, tile, patching), _padded(patches.transpose(0, 3, 1, 2)), FLOAT32)

    frames, bias, table = (
        rng.normal(size=(2, count, width)),
        rng.normal(size=width),
        rng.normal(size=(side, side, width)),
    )
    residual, places = vision.embed_patches(
        builder,
        [_results(each) for each in frames],
        given_vector(bias),
        (given_vector(table), side),
        tile.device("grid"),
        2,
        pairs,
    )
    # Bilinear interpolation is a sum of tents.
    down, across = (
        np.maximum(1 - abs(at[:, None] * (side - 1) / (most - 1) - np.arange(side)), 0)
        for at, most in ((line, lines), (column, columns))
    )
    case.expect(
        residual, frames.sum(axis=0) + bias + np.einsum("pa,pb,abw->pw", down, across, table), FLOAT32
    )
    frequencies = 1e4 ** (-np.arange(pairs // 2) / (pairs // 2))
    turned = np.exp(1j * np.hstack([np.outer(line, frequencies), np.outer(column, frequencies)]))
    assert places.angles
    case.expect(Activations(places.angles, 2 * pairs, 2 * pairs), turned.view(np.float64), FLOAT32)
    case.expect_exactly(places.everywhere.rows, row_records(np.full(count, count - 1), rope_positions=0))


def rows(case: Case) -> None:
    """Checks the layer norm with its branch, the joining of rows, and each activation."""
    rng, builder, width = case.rng, case.builder(5, 4, prompt=True), 1099
    x, terms = rng.normal(2, 3, (2, 4, width))
    weights, biases, term_bias = rng.normal(1, 0.3, (3, width))
    residual = _results(x, SUBBLOCK)
    norm = Norm(given_vector(weights), given_vector(biases), 1e-6)
    normed = vision.layer_norm(builder, residual, norm, Biased(_results(terms), given(term_bias, "<f4")))
    total = x + terms + term_bias
    case.expect(residual, total, FLOAT32)
    case.expect(normed, _padded(rms(total - total.mean(axis=1, keepdims=True), weights) + biases), FLOAT32)

    joined = vision.join(case.builder(2, prompt=True), _results(x, SUBBLOCK), 2, width, residual.stride)
    case.expect(joined, _padded(x.reshape(2, -1)), FLOAT32)
    y = halved(terms) + term_bias
    expected: dict[vision.Function, Array] = {
        "IDENTITY": y,
        "GELU_TANH": y / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))),
        "GELU_EXACT": y / 2 * (1 + np.vectorize(math.erf)(y / math.sqrt(2))),
    }
    for at, (function, values) in enumerate(expected.items()):
        biased = Biased(_results(halved(terms), halves=at == 1), given(term_bias, "<f4"))
        case.expect(vision.activate(builder, biased, function), _padded(values), FLOAT32 / 10)


def unmasked(case: Case, size: int = 72) -> None:
    """Checks attention over patches that end within a page, with rotated heads and with plain ones."""
    rng, heads, count = case.rng, Heads(3, 3, size, size**-0.5), 150
    builder, width = case.builder(count + 70, count, prompt=True), heads.count * size
    everywhere = AttentionMetadata(
        given(row_records(np.full(builder.rows, count - 1))),
        given(np.arange(divide_up(builder.rows, PAGE)), "<u4"),
    )
    for rotates in (True, False):
        # Keys grow along the patches, so that the largest score keeps rising.
        qkv, biases = rng.normal(size=(3, count, width)), rng.normal(0, 0.3, (3, 1, width))
        qkv = halved(qkv * np.array([np.ones(count), np.linspace(0.2, 3, count), np.ones(count)])[..., None])
        turns = np.exp(1j * rng.uniform(0, math.tau, (count, size // 2)))
        places = PatchPlaces(given(turns.astype(np.complex64)) if rotates else None, everywhere)
        inputs = [
            Biased(_results(x, halves=rotates), given(b, "<f4")) for x, b in zip(qkv, biases, strict=True)
        ]
        found = vision.attend_to_all(builder, inputs, heads, places)

        q, k, v = (qkv + biases).reshape(3, count, heads.count, size)
        if rotates:
            pairs = [(x[..., : size // 2] + 1j * x[..., size // 2 :]) * turns[:, None] for x in (q, k)]
            q, k = (np.concatenate([each.real, each.imag], axis=-1) for each in pairs)
        expected = np.array([attention(heads.gain * query, halved(k), halved(v)) for query in q])
        case.expect(found, _padded(expected), 2 * FLOAT16)


def _results(values: Array, unit: int = TILE, *, halves: bool = False) -> Activations:
    """Returns rows as a matmul leaves them, in whole tiles, but with NaN where it would leave zeros."""
    width = values.shape[1]
    whole = np.pad(values, [(0, 0), (0, round_up(width, unit) - width)], constant_values=np.nan)
    return Activations(
        given_rows(whole).floats, width, whole.shape[1], halves=given(whole, "<f2") if halves else None
    )


def _padded(values: Array) -> Array:
    """Returns rows as a matmul reads them, filled up with zeros."""
    flat = values.reshape(len(values), -1)
    return np.pad(flat, [(0, 0), (0, -flat.shape[1] % SUBBLOCK)])
