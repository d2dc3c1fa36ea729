"""The convolution and the delta rule, over several windows, against the recurrence in float64."""

import numpy as np
import pytest

from strata.ops.attention import Places
from strata.ops.convolution import Convolution
from strata.ops.delta import Decay, DeltaHeads, DeltaRule, GatedNorm
from strata.ops.ngrams import admit
from strata.ops.records import ROW
from tests.support.rig import error, given, given_rows, given_vector

FLOAT32 = 2e-5
ENTRIES = 5
LENGTH = 90
# Each window: its shape's rows, whether it is a prompt, and its (sequence, start, count) spans.
WINDOWS = [
    (40, True, [(1, 0, 37)]),
    (1, False, [(0, 0, 1)]),
    (40, True, [(1, 37, 2)]),
    (8, False, [(0, 1, 3), (1, 39, 4)]),
    (40, True, [(1, 43, 40)]),
    (8, False, [(1, 83, 7), (0, 4, 1)]),
]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def rms(x):
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-6)


def convolved(x, weights, dilation):
    """x is [sequence][position][channel], and weights [tap][channel]."""
    padded = np.pad(x, [(0, 0), ((len(weights) - 1) * dilation, 0), (0, 0)])
    y = sum(tap * padded[:, index * dilation :][:, : x.shape[1]] for index, tap in enumerate(weights))
    return y * sigmoid(y)


async def run_windows(rig, windows, inputs, operation):
    """Each window's results in its live rows, with their (sequence, position)."""
    first, steps, results, where = rig.step(1), [], [], []
    for rows, prompt, spans in windows:
        live = [(sequence, at) for sequence, start, count in spans for at in range(start, start + count)]
        records = np.array([(0, at, sequence * ENTRIES, 0) for sequence, at in live], ROW)
        values = np.full((rows, inputs.shape[-1]), np.nan)
        values[: len(live)] = inputs[*zip(*live, strict=True)]
        steps.append(rig.step(rows, len(live), prompt))
        results.append(operation(steps[-1], Places(given(records), None), given_rows(values)))
        first.commands += steps[-1].commands
        where.append(live)
    flat = await rig.run(first, *((rows.floats, "<f4") for rows in results))
    found = [
        y.reshape(-1, rows.stride)[: len(live), : rows.width]
        for y, rows, live in zip(flat, results, where, strict=True)
    ]
    return np.concatenate(found), tuple(zip(*(place for live in where for place in live), strict=True))


def poisoned(storage):
    storage.contents = b"\xff" * storage.nbytes


class Net:
    def __init__(self, rng, heads, silu):
        self.heads, self.silu = heads, silu
        self.widths = [heads.qkv_width, heads.width, heads.count, heads.count]
        self.inputs = rng.normal(0, 1.5, (2, LENGTH, sum(self.widths) + -sum(self.widths) % 16))
        self.taps, self.weights = rng.normal(0, 0.5, (4, heads.qkv_width)), rng.normal(1, 0.2, heads.size)
        # From heads that forget nothing to heads that forget everything.
        self.rates, self.biases = (
            -np.geomspace(1e-3, 60, heads.count),
            rng.permutation(np.linspace(-9, 3, heads.count)),
        )

    async def run(self, rig, windows):
        heads, convolution = self.heads, Convolution(given_vector(self.taps), 4, 1, 2, ENTRIES)
        decay = Decay(given_vector(self.rates), given_vector(self.biases))
        rule = DeltaRule(heads, convolution, decay, GatedNorm(given_vector(self.weights), 1e-6, self.silu), 2)
        poisoned(convolution.ring)
        poisoned(rule.state)

        def operation(step, places, x):
            return rule(
                step, places, *(x.columns(sum(self.widths[:i]), n) for i, n in enumerate(self.widths))
            )

        return await run_windows(rig, windows, self.inputs, operation)

    def expected(self):
        heads = self.heads
        qkv, gate, beta, alpha, _ = np.split(self.inputs, np.cumsum(self.widths), axis=2)
        by_head = convolved(qkv, self.taps, 1).reshape(2, LENGTH, -1, heads.size)
        q, k, v = np.split(by_head, [heads.key_count, 2 * heads.key_count], axis=2)
        shared = np.arange(heads.count) % heads.key_count
        q, k = ((x / np.sqrt(np.sum(x**2, axis=3, keepdims=True) + 1e-6))[:, :, shared] for x in (q, k))
        decay, state, read = np.exp(self.rates * np.logaddexp(0, alpha + self.biases)), 0, np.zeros_like(v)
        for at in range(LENGTH):
            state = decay[:, at, :, None, None] * state + np.zeros((heads.size, heads.size))
            change = sigmoid(beta[:, at, :, None]) * (v[:, at] - np.einsum("shkv,shk->shv", state, k[:, at]))
            state = state + k[:, at, :, :, None] * change[:, :, None]
            read[:, at] = np.einsum("shkv,shk->shv", state, q[:, at]) / np.sqrt(heads.size)
        return (rms(read) * self.weights).reshape(gate.shape) * sigmoid(gate) * (gate if self.silu else 1)


@pytest.mark.parametrize(
    ("heads", "silu"), [(DeltaHeads(2, 6, 128), False), (DeltaHeads(3, 3, 32), True)], ids=["128", "32"]
)
async def test_prompt_chunks_and_decode_windows_share_a_state(rig, rng, heads, silu):
    net = Net(rng, heads, silu)
    found, where = await net.run(rig, WINDOWS)
    assert error(found, net.expected()[where]) < FLOAT32


async def test_a_decode_row_has_the_same_bits_alone_and_in_company(rig, rng):
    net = Net(rng, DeltaHeads(2, 6, 128), False)
    together, _ = await net.run(rig, [(8, False, [(0, 0, 3), (1, 0, 5)])])
    alone, _ = await net.run(rig, [(1, False, [(1, at, 1)]) for at in range(5)])
    assert np.array_equal(together[3:], alone)


@pytest.mark.parametrize(("width", "streams", "taps", "dilation"), [(96, 4, 4, 3), (320, 3, 2, 5)])
async def test_the_ngram_gate_and_its_dilated_convolution(rig, rng, width, streams, taps, dilation):
    wide = streams * width
    inputs, norms = rng.normal(size=(2, LENGTH, 2 * wide + width)), rng.normal(1, 0.2, (3, wide))
    weights = rng.normal(0, 0.5, (taps, wide))
    convolution = Convolution(given_vector(weights), taps, dilation, 2, ENTRIES)
    poisoned(convolution.ring)

    def operation(step, places, x):
        values = np.frombuffer(x.floats.storage.contents, np.float32).reshape(step.rows, -1)
        residual, key, value = given_rows(values[:, :wide]), x.columns(wide, wide), x.columns(2 * wide, width)
        admitted = admit(step, residual, key, value, [*map(given_vector, norms)], 1e-6)
        convolution.add(step, places, residual, admitted)
        return residual

    found, where = await run_windows(rig, WINDOWS, inputs, operation)
    residual, key, value = (
        x.reshape(2, LENGTH, -1, width) for x in np.split(inputs, [wide, 2 * wide], axis=2)
    )
    key_norm, query_norm, output_norm = norms.reshape(3, streams, width)
    agreement = np.sum(rms(key) * key_norm * rms(residual) * query_norm, axis=3, keepdims=True) / np.sqrt(
        width
    )
    taken = sigmoid(np.sign(agreement) * np.sqrt(np.maximum(np.abs(agreement), 1e-6))) * value
    history = convolved((rms(taken) * output_norm).reshape(2, LENGTH, wide), weights, dilation)
    assert error(found, ((residual + taken).reshape(history.shape) + history)[where]) < FLOAT32
