"""The reference formulas of the kernel cases, in float64."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def swish(x: Array) -> Array:
    return np.asarray(x * sigmoid(x))


def rms(x: Array, weights: Array | float = 1.0, epsilon: float = 1e-6) -> Array:
    """Returns the RMS norm along the last axis."""
    return np.asarray(weights * x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + epsilon))


def branched(terms: Array, shares: Array, shared: Array, shared_gate: Array, inject: Array) -> Array:
    """Returns what a `Branch` adds to the residual, as [rows][streams][width]."""
    y = np.einsum("rt,rtw->rw", shares, terms) + sigmoid(shared_gate) * shared
    return np.asarray(2 * sigmoid(inject[:, :, None] / inject.shape[1]) * y[:, None])


def mixed_streams(x: Array, gates: Array) -> Array:
    """Returns the mean over streams of sigmoid(gates) * x. Both are [rows][streams][width]."""
    return np.asarray(np.mean(sigmoid(gates) * x, axis=1))


def halved(values: Array) -> Array:
    """Returns the values rounded to fp16."""
    return values.astype(np.float16).astype(np.float64)


def hadamard(x: Array, run: int) -> Array:
    """Returns the orthonormal Hadamard transform of each `run` values."""
    matrix = np.ones((1, 1))
    while len(matrix) < run:
        matrix = np.kron([[1, 1], [1, -1]], matrix) / np.sqrt(2)
    return (x.reshape(-1, run) @ matrix).reshape(x.shape)


def rotate(
    x: Array, positions: Sequence[int] | Array, frequencies: Array, adjacent: bool = False, gain: float = 1.0
) -> Array:
    """Applies RoPE to [rows][heads][size], as complex numbers times gain * e^(i position frequency).

    `positions` has one for each row, or one for each of its pairs.
    """
    half, y = len(frequencies), x.copy()
    real, imaginary = (
        (np.s_[0 : 2 * half : 2], np.s_[1 : 2 * half : 2])
        if adjacent
        else (np.s_[:half], np.s_[half : 2 * half])
    )
    rotated = (x[..., real] + 1j * x[..., imaginary]) * np.exp(
        1j * np.reshape(positions, (len(x), 1, -1)) * frequencies
    )
    y[..., real], y[..., imaginary] = gain * rotated.real, gain * rotated.imag
    return y


def three_axes(places: Array, pairs: int, image_pairs: Sequence[int]) -> Array:
    """Returns the position of each pair under interleaved M-RoPE, for rows of (position, line, column)."""
    positions = places[:, :1].repeat(pairs, axis=1)
    for axis, count in enumerate(image_pairs, 1):
        positions[:, axis : 3 * count : 3] += places[:, axis, None]
    return positions


def attention(query: Array, keys: Array, values: Array) -> Array:
    """Attends with a query [heads][size] over [cells][KV heads][size], and returns the heads joined."""
    keys, values = keys.astype(np.float64), values.astype(np.float64)
    scores = query.reshape(keys.shape[1], -1, keys.shape[2]) @ keys.transpose(1, 2, 0)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.ravel(weights / weights.sum(axis=-1, keepdims=True) @ values.transpose(1, 0, 2))


def best_blocks(query: Array, pooled: Array, kept: int) -> tuple[Array, float]:
    """Scores [blocks][size] by [heads][size]. Returns the best in order, and the gap in score at the cut."""
    scores = np.maximum(pooled.astype(np.float64) @ query.T, 0).sum(axis=1)
    order = np.argsort(-scores, kind="stable")
    gap = scores[order[kept - 1]] - scores[order[kept]] if len(order) > kept else np.inf
    return np.sort(order[:kept]), gap


def with_sinks(
    formula: Callable[..., Array], sinks: Array | None, query: Array, keys: Array, values: Array
) -> Array:
    """Applies `attention` or `fp16_bound`. A sink is the score of one more cell, whose value is zero."""
    if sinks is None:
        return formula(query, keys, values)
    keys, values = (np.pad(x, [(0, 1), (0, 0), (0, 1)]) for x in (keys, values))
    keys[-1, :, -1] = 1
    longer = formula(np.column_stack([query.reshape(len(sinks), -1), sinks]), keys, values)
    return longer.reshape(len(sinks), -1)[:, :-1].ravel()


def gated_unit(gate: Array, up: Array, activation: str) -> Array:
    """Joins a feed-forward block's gate and up."""
    if activation == "GELU":
        return np.asarray(gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up)
    if activation == "CLAMPED_SILU":
        return np.asarray(swish(1.702 * np.minimum(gate, 7)) / 1.702 * (np.clip(up, -7, 7) + 1))
    return np.asarray(swish(gate) * up)


def fp16_bound(query: Array, keys: Array, values: Array, *, rounded_cache: bool = False) -> Array:
    """How far each value of `attention` can move if queries and weights, and maybe the cache, become fp16.

    Scores that move by at most d scale a weight by at most e^d before normalising. The result then moves
    by the weighted mean of (e^d - 1) * |value - result|, over the least that the total can become.
    """
    unit, float32 = 2.0**-11, 1e-5
    keys, values = (x.astype(np.float64).swapaxes(0, 1) for x in (keys, values))
    query = query.reshape(len(keys), -1, keys.shape[2])
    scores = query @ keys.swapaxes(1, 2)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    cache_error = unit if rounded_cache else 0.0
    slack = abs(query.astype(np.float16) - query) + cache_error * abs(query)
    moves = slack @ abs(keys).swapaxes(1, 2)
    scaled = weights * np.expm1(moves)
    from_scores = scaled @ abs(values) + scaled.sum(axis=-1, keepdims=True) * abs(weights @ values)
    from_weights = (unit + cache_error + float32) * ((weights + scaled) @ abs(values))
    return np.ravel((from_scores + from_weights) / (weights * np.exp(-moves)).sum(axis=-1, keepdims=True))
