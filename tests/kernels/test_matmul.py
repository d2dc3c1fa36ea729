import numpy as np
import pytest

from strata.bridge.cpu.processor import Isa
from strata.ops.cases.blocks import meaning, with_factors
from strata.ops.cases.experts import routed, through
from strata.ops.cases.formulas import swish
from strata.ops.cases.matmul import DECODED, EIGHT_BITS, FLOAT32, exact_in_8_bits, width_of
from strata.ops.catalogue import WEIGHT_TYPES, Target
from strata.ops.matmul import embed, project, project_gated
from strata.ops.records import ROW
from strata.ops.routing import route, run_experts
from strata.ops.weights import Experts
from strata.weights.gguf_files.types import BY_NAME
from tests.support.devices import DEVICES
from tests.support.rig import Rig, error, given, given_rows, unoptimised_rig

rig = unoptimised_rig(DEVICES)


@pytest.mark.parametrize("name", WEIGHT_TYPES)
async def test_matmuls_at_awkward_sizes(rig, rng, name):
    for outputs, blocks, rows, live, prompt in [
        (37, 1, 1, 1, False),
        (83, 19, 1, 1, False),
        (277, 3, 8, 5, False),
        (45, 5, 21, 19, True),
        (20, 19, 80, 70, True),
    ]:
        slab, data = rig.slab(rng, name, outputs, width_of(name, blocks))
        builder = rig.builder(rows, live, prompt, xmx=False)
        x, values = rig.as_input(builder, exact_in_8_bits(rng, rows, slab.columns))
        (y,) = await rig.run(builder, *project(builder, x, rig.matrix(slab)))
        assert error(y[:live], values[:live] @ meaning(data, name).T) < FLOAT32


@pytest.mark.long
@pytest.mark.skipif("cpu" not in DEVICES, reason="the CPU is not among the devices")
@pytest.mark.parametrize("name", WEIGHT_TYPES)
async def test_the_cpu_reads_weights_that_were_packed_for_a_card(tmp_path, rng, name):
    rig = Rig("cpu", tmp_path, card=Target("gpu", 32))
    assert rig.target.packing_quirks(name) == Target("gpu", 32).packing_quirks(name)
    for outputs, blocks, rows, live in [(83, 19, 1, 1), (277, 3, 8, 5)]:
        slab, data = rig.slab(rng, name, outputs, width_of(name, blocks))
        builder = rig.builder(rows, live)
        x, values = rig.as_input(builder, exact_in_8_bits(rng, rows, slab.columns))
        (y,) = await rig.run(builder, *project(builder, x, rig.matrix(slab)))
        assert error(y[:live], values[:live] @ meaning(data, name).T) < FLOAT32
    rig.close()


@pytest.mark.parametrize("name", [name for name in WEIGHT_TYPES if BY_NAME[name].block_weights > 1])
async def test_the_largest_codes_times_the_largest_inputs(rig, rng, name):
    """Random values never fill the 16 bits that some processors add in. Row n repeats byte n."""
    slab, data = rig.slab(rng, name, 256, width_of(name, 1))
    data = with_factors(rng, name, np.repeat(np.arange(256, dtype=np.uint8)[:, None], data.shape[1], 1))
    slab.path.write_bytes(bytes(slab.offset) + data.tobytes())
    for signs in ([1], [1, -1]):
        builder = rig.builder(len(signs))
        x, values = rig.as_input(builder, np.outer(signs, np.ones(slab.columns)))
        (y,) = await rig.run(builder, *project(builder, x, rig.matrix(slab)))
        assert error(y, values @ meaning(data, name).T) < FLOAT32


@pytest.mark.parametrize("name", ["F16", "Q8_0", "Q4_K"])
async def test_only_quantised_weights_round_their_input(rig, rng, name):
    slab, data = rig.slab(rng, name, 200, 1024)
    builder = rig.builder(8)
    x, values = rig.as_input(builder, rng.normal(size=(8, 1024)))
    (y,) = await rig.run(builder, *project(builder, x, rig.matrix(slab)))
    assert error(y, values @ meaning(data, name).T) < (FLOAT32 if name == "F16" else EIGHT_BITS)


@pytest.mark.parametrize("name", ["F16", "Q8_0", "Q4_0", "Q4_K", "Q6_K", "Q2_0", "IQ2_S", "IQ4_NL"])
async def test_a_row_has_the_same_bits_alone_and_in_company(rig, rng, name):
    slab, _ = rig.slab(rng, name, 50, 2304)
    values, results = rng.normal(size=(8, 2304)), []
    for rows in (values, values[5:6]):
        builder = rig.builder(len(rows))
        results += await rig.run(builder, *project(builder, rig.as_input(builder, rows)[0], rig.matrix(slab)))
    assert np.array_equal(results[0][5], results[1][0])


@pytest.mark.parametrize(("name", "width"), [("F16", 2304), ("Q4_K", 2560), ("Q4_K", 6144), ("Q2_0", 20_544)])
async def test_a_large_matrix_takes_any_number_of_rows_of_any_length(rig, rng, name, width):
    """Its jobs have several rows, which fit in local memory together, alone or not at all."""
    slab, data = rig.slab(rng, name, 48 * rig.target.units + 21, width)
    matrix, inputs, results = rig.matrix(slab), exact_in_8_bits(rng, 8, width), []
    for rows, live in [(1, 1), (8, 1), (8, 2), (8, 3), (8, 8)]:
        builder = rig.builder(rows, live)
        x, values = rig.as_input(builder, inputs[:rows])
        (y,) = await rig.run(builder, *project(builder, x, matrix))
        results.append(y[:live])
    assert error(results[-1], values @ meaning(data, name).T) < FLOAT32
    assert all(np.array_equal(y, results[-1][: len(y)]) for y in results)


@pytest.mark.parametrize("name", ["F16", "Q4_K"])
async def test_a_gated_matmul_and_its_bits_alone_and_in_company(rig, rng, name):
    slabs, data = zip(*(rig.slab(rng, name, 96, 2304) for _ in range(2)), strict=True)
    matrix, inputs, results = rig.matrix(*slabs), exact_in_8_bits(rng, 8, 2304), []
    for rows in (inputs[5:6], inputs):
        builder = rig.builder(len(rows))
        x, values = rig.as_input(builder, rows)
        results += await rig.run(builder, project_gated(builder, x, matrix, matrix.storage.at()))
    gate, up = (values @ meaning(weights, name).T for weights in data)
    assert error(results[1], swish(gate) * up) < FLOAT32
    assert np.array_equal(results[0][0], results[1][5])


async def test_a_stack_may_mix_types(rig, rng):
    parts = [("Q4_K", 48), ("Q4_K", 21), ("Q6_K", 33), ("IQ3_S", 5), ("Q2_0", 17), ("F16", 7)]
    slabs, data = zip(*(rig.slab(rng, name, rows, 512) for name, rows in parts), strict=True)
    builder = rig.builder(8, 3)
    x, values = rig.as_input(builder, exact_in_8_bits(rng, 8, 512))
    results = await rig.run(builder, *project(builder, x, rig.matrix(*slabs)))
    for y, weights, (name, _) in zip(results, data, parts, strict=True):
        assert error(y[:3], values[:3] @ meaning(weights, name).T) < FLOAT32


async def test_a_matrix_larger_than_an_upload_lane(rig, rng):
    slab, data = rig.slab(rng, "Q8_0", 9001, 1024)
    builder = rig.builder(1)
    x, values = rig.as_input(builder, exact_in_8_bits(rng, 1, 1024))
    (y,) = await rig.run(builder, *project(builder, x, rig.matrix(slab)))
    assert error(y, values @ meaning(data, "Q8_0").T) < FLOAT32


@pytest.mark.parametrize("name", WEIGHT_TYPES)
async def test_embedding(rig, rng, name):
    slab, data = rig.slab(rng, name, 37, width_of(name, 9))
    records = np.zeros(6, ROW)
    records["token"] = tokens = [36, 0, 17, 16, 15, 36]
    builder = rig.builder(6)
    output = builder.new_rows("embedded", slab.columns)
    embed(builder, given(records), rig.matrix(slab), output, 12.0)
    (y,) = await rig.run(builder, output)
    assert error(y, 12 * meaning(data, name)[tokens]) < DECODED


@pytest.mark.parametrize(
    ("rows", "live", "prompt", "count"),
    [(1, 1, False, 11), (8, 7, False, 11), (8, 3, False, 96), (90, 83, True, 11)],
)
@pytest.mark.parametrize(
    "names", [("F16", "F16", "F32"), ("Q4_K", "Q4_K", "Q8_0"), ("IQ2_S", "IQ3_S", "Q2_0")], ids="-".join
)
async def test_routed_experts(rig, rng, names, rows, live, prompt, count):
    chosen, width, hidden = 3, 256, 192 if names[2] == "Q2_0" else 96
    shapes = [(hidden, width), (hidden, width), (width, hidden)]
    made = [rig.slab(rng, name, *shape, count) for name, shape in zip(names, shapes, strict=True)]
    gate, up, down = (
        meaning(data, name).reshape(count, slab.rows, -1)
        for (slab, data), name in zip(made, names, strict=True)
    )
    experts = Experts(0, count, *(slab for slab, _ in made))
    # Expert 0 gets every row and expert 1 none.
    logits = rng.normal(size=(rows, count)) + np.array([9, -9, *[0] * (count - 2)])

    builder = rig.builder(rows, live, prompt, xmx=False)
    x, values = rig.as_input(builder, exact_in_8_bits(rng, rows, width))
    output = run_experts(builder, x, experts, route(builder, given_rows(logits), experts, chosen))
    (y,) = await rig.run(builder, output, others=[rig.place(experts, rng.permutation(count).tolist())])

    expected = through(values, routed(logits[:live], chosen)[0], gate, up, down)
    # Gated values have long tails, so 8 bits cost them more than they cost normal ones.
    assert error(y[: live * chosen], expected) < (FLOAT32 if names[0] == "F16" else 2 * EIGHT_BITS)


@pytest.mark.long
@pytest.mark.skipif("cpu" not in DEVICES, reason="only the CPU has instruction sets")
@pytest.mark.parametrize("name", WEIGHT_TYPES)
async def test_every_instruction_set_gives_the_same_results(name, tmp_path, monkeypatch):
    """Those that this processor lacks fall back on a lesser one, whose modules are then cached."""
    results = []
    for isa in Isa if name in ("Q8_0", "Q4_K", "IQ2_S", "IQ3_S", "IQ4_NL") else (Isa.AVX2, max(Isa)):
        monkeypatch.setenv("STRATA_CPU_ISA", isa.name)
        rig, rng = Rig("cpu", tmp_path), np.random.default_rng(7)
        matrix = rig.matrix(rig.slab(rng, name, 40, 512)[0])
        for live in (1, 7):
            builder = rig.builder(8, live)
            x, _ = rig.as_input(builder, np.random.default_rng(8).normal(size=(8, 512)))
            (y,) = await rig.run(builder, *project(builder, x, matrix))
            results.append(y[:live].tobytes())
        rig.close()
    assert len(set(results)) == 2
