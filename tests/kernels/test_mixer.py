"""The gated residual's mixer against float64. A card fuses it in decode."""

import numpy as np
import pytest

from strata.ops.mixer import Mixer
from strata.ops.rowwise import Branch
from tests.support.blocks import meaning
from tests.support.devices import DEVICES
from tests.support.rig import error, given, given_rows, given_vector, unoptimised_rig

FLOAT32 = 2e-5
FAN_IN = 11

rig = unoptimised_rig(DEVICES)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


class Case:
    def __init__(self, rig, rng, names, width, streams, rank):
        self.streams, wide = streams, streams * width
        shapes = [(rank, wide), (streams, wide), (wide, rank)]
        made = [rig.slab(rng, name, *shape) for name, shape in zip(names, shapes, strict=True)]
        self.down, self.inject, self.up = (
            meaning(data, name) for (_, data), name in zip(made, names, strict=True)
        )
        down, inject, up = (slab for slab, _ in made)
        # Small, so that the gates are not all at their limits.
        self.weights = rng.normal(1, 0.2, wide) / np.sqrt(wide) / self.down.std()
        self.mixer = Mixer(
            streams, given_vector(self.weights), 1e-6, rig.matrix(down, inject), rig.matrix(up)
        )
        self.residual = rng.normal(size=(8, streams, width)) * rng.uniform(0.1, 5, (8, streams, 1))
        self.terms, self.shares = rng.normal(size=(8, FAN_IN, width)), rng.uniform(size=(8, FAN_IN))
        self.shared, self.gates = rng.normal(size=(8, width)), rng.normal(size=(8, 16))

    async def run(self, rig, rows, live, *, pending=True):
        step, gates = rig.step(len(self.residual[rows]), live), given_rows(self.gates[rows])
        residual = given_rows(self.residual[rows].reshape(step.rows, -1))
        branch = Branch(
            given_rows(self.terms[rows], FAN_IN),
            given(self.shares[rows], np.float32),
            shared=given_rows(self.shared[rows]),
            shared_gate=gates.columns(15, 1),
            inject=gates.columns(0, self.streams),
        )
        results = await rig.run(step, *self.mixer(step, residual, branch if pending else None), residual)
        return [result[:live] for result in results]

    def expected(self, *, pending=True):
        y = np.einsum("rtw,rt->rw", self.terms, self.shares) + sigmoid(self.gates[:, 15:]) * self.shared
        gains = 2 * sigmoid(self.gates[:, : self.streams, None] / self.streams)
        residual = self.residual + pending * gains * y[:, None]
        n = (residual / np.sqrt(np.mean(residual**2, axis=2, keepdims=True) + 1e-6)).reshape(
            8, -1
        ) * self.weights
        low = n @ self.down.T / self.streams
        x = (sigmoid(low * sigmoid(low) @ self.up.T) * n).reshape(residual.shape).mean(axis=1)
        return x, n @ self.inject.T, residual.reshape(8, -1)


@pytest.mark.parametrize("pending", [True, False])
@pytest.mark.parametrize(("width", "streams", "rank"), [(2560, 4, 320), (544, 3, 32), (64, 8, 96)])
async def test_against_float64(rig, rng, width, streams, rank, pending):
    case = Case(rig, rng, ["BF16"] * 3, width, streams, rank)
    found = await case.run(rig, slice(8), 7, pending=pending)
    for actual, expected in zip(found, case.expected(pending=pending), strict=True):
        assert error(actual, expected[:7]) < FLOAT32


async def test_a_row_has_the_same_bits_alone_and_in_company(rig, rng):
    case = Case(rig, rng, ["BF16"] * 3, 1088, 4, 64)
    together, alone = await case.run(rig, slice(8), 8), await case.run(rig, slice(5, 6), 1)
    assert all(np.array_equal(many[5], one[0]) for many, one in zip(together, alone, strict=True))


@pytest.mark.parametrize(
    "names", [("Q8_0", "F32", "Q8_0"), pytest.param(("Q4_K", "IQ3_S", "Q2_0"), marks=pytest.mark.verify)]
)
async def test_quantised_weights_do_not_round_the_fused_input(rig, rng, names):
    if rig.target.cpu:
        pytest.skip("the CPU has no fused mixer")
    case = Case(rig, rng, names, 576, 4, 64)
    for actual, expected in zip(await case.run(rig, slice(1), 1), case.expected(), strict=True):
        assert error(actual, expected[:1]) < FLOAT32
