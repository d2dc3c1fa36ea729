"""Products on matrix engines, against float64 on the same operands: in fp16, but for F16 and F32."""

import numpy as np
import pytest

from strata.ops.cases.blocks import meaning
from strata.ops.cases.case import Case
from strata.ops.cases.formulas import halved, swish
from strata.ops.cases.matmul import FLOAT32, mixing, width_of, xmx_matmul
from strata.ops.cases.running import measure
from strata.ops.catalogue import WEIGHT_TYPES
from strata.ops.matmul import project, project_gated, project_routed
from strata.ops.routing import route
from strata.ops.rowwise import as_input
from strata.ops.weights import Experts
from tests.support.devices import CARDS
from tests.support.rig import DEADLINE, error, given_rows, unoptimised_rig

QUICK = ("F16", "Q4_K")


rig = unoptimised_rig(CARDS)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.verify) for name in WEIGHT_TYPES]
)
async def test_dense_at_awkward_sizes(rig, rng, name):
    for outputs, blocks, rows, live in [
        (37, 1, 21, 1),
        (20, 19, 80, 70),
        (16, 2, 64, 50),
        (149, 3, 300, 243),
    ]:
        slab, data = rig.slab(rng, name, outputs, width_of(name, blocks))
        values = rng.standard_normal((rows, slab.columns), np.float32)
        builder = rig.builder(rows, live, prompt=True)
        (y,) = await rig.run(
            builder, *project(builder, as_input(builder, given_rows(values)), rig.matrix(slab))
        )
        assert any("xmx" in launch.kernel.module for launch in builder.commands)
        assert error(y[:live], xmx_matmul(values[:live], meaning(data, name), name)) < FLOAT32


@pytest.mark.parametrize(("rows", "live"), [(150, 141), (1, 1)])
async def test_grouped_experts(rig, rng, rows, live):
    count, chosen = 7, 2
    slab, data = rig.slab(rng, "Q4_K", 40, 256, count)
    experts = Experts(0, count, slab, slab, slab)
    # Expert 0 gets every row, which may be more than one job holds, and expert 1 none.
    logits = rng.normal(size=(rows, count)) + np.array([9, -9, *[0] * (count - 2)])
    values = rng.standard_normal((rows, 256), np.float32)

    builder = rig.builder(rows, live, prompt=True)
    jobs = route(builder, given_rows(logits), experts, chosen).jobs
    (output,) = project_routed(builder, as_input(builder, given_rows(values)), experts.down, jobs)
    (y,) = await rig.run(builder, output, others=[rig.place(experts, rng.permutation(count).tolist())])

    weights = halved(meaning(data, "Q4_K")).reshape(count, 40, 256)[np.argsort(-logits)[:live, :chosen]]
    expected = np.einsum("rcok,rk->rco", weights, halved(values[:live])).reshape(-1, 40)
    assert error(y[: live * chosen], expected) < FLOAT32


async def test_jobs_of_every_length_through_gate_up_and_down(rig, rng):
    """Gate and up are one launch, whose results `down` reads in the order of the jobs."""
    lengths = [1, 8, 9, 23, 31, 33, 47, 56, 63, 65, 80, 88, 96, 97, 110, 120, 121, 130]
    count, rows, width = len(lengths), sum(lengths), 32
    made = [rig.slab(rng, "Q8_0", outputs, width, count) for outputs in (width, width, 20)]
    experts = Experts(0, count, *(slab for slab, _ in made))
    best = rng.permutation(np.repeat(np.arange(count), lengths))
    gate, up, down = (halved(meaning(data, "Q8_0")).reshape(count, -1, width)[best] for _, data in made)
    values = (rng.standard_normal((rows, width)) / (gate.std() * width**0.5)).astype(np.float32)

    builder = rig.builder(rows, prompt=True)
    jobs = route(builder, given_rows(np.eye(count)[best]), experts, 1).jobs
    hidden = project_gated(builder, as_input(builder, given_rows(values)), experts.gate_up, jobs)
    (output,) = project_routed(builder, hidden, experts.down, jobs)
    assert [launch.kernel.name for launch in builder.commands[-2:]] == ["matmul", "matmul"]
    found, y = await rig.run(builder, hidden, output, others=[rig.place(experts, list(range(count)))])

    gates, ups = (np.einsum("rok,rk->ro", weights, halved(values)) for weights in (gate, up))
    assert error(found, swish(gates) * ups) < FLOAT32
    assert error(y, np.einsum("rok,rk->ro", down, halved(found))) < FLOAT32


async def test_inputs_beyond_fp16_saturate(rig, rng):
    slab, data = rig.slab(rng, "Q4_K", 16, 256)
    values = rng.standard_normal((5, 256), np.float32) * 1e5
    builder = rig.builder(5, prompt=True)
    (y,) = await rig.run(builder, *project(builder, as_input(builder, given_rows(values)), rig.matrix(slab)))
    assert error(y, halved(values.clip(-65504, 65504)) @ halved(meaning(data, "Q4_K")).T) < FLOAT32


async def test_results_in_fp16_are_the_floats_rounded_and_saturate(rig, rng):
    slabs = [rig.slab(rng, "Q4_K", rows, 256)[0] for rows in (37, 20)]
    values = rng.standard_normal((21, 256), np.float32) * np.logspace(-3, 5, 21, dtype=np.float32)[:, None]
    builder = rig.builder(21, prompt=True)
    _, y = project(builder, as_input(builder, given_rows(values)), rig.matrix(*slabs), halves=True)
    floats, halves = await rig.run(builder, y, (y.halves, np.float16))
    found = halves[np.arange(21)[:, None] * y.stride + np.arange(y.width)]
    assert abs(floats).max() > 65504
    assert np.array_equal(found, floats.clip(-65504, 65504).astype(np.float16))


@pytest.mark.parametrize(("streams", "width"), [(4, 96), (2, 160)])
async def test_a_hyper_connections_streams_are_mixed_by_the_matmul_of_their_gates(rig, streams, width):
    case = Case(rig.target)
    mixing(case, "Q4_K", streams, width)
    assert "mix_streams" not in [kernel.name for kernel in case.kernels]
    ((found, tolerance),) = await measure(rig.device, rig.kernels, case, "mixing", DEADLINE)
    assert found < tolerance
