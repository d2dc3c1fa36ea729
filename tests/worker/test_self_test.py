"""The self-test of fast kernels. A faulty compiler is played by a module built for other work."""

import logging

import pytest

import strata
from strata.ops.attention import KV_BITS
from strata.ops.binding import Recorder
from strata.ops.builder import ProgramBuilder
from strata.ops.cases.listing import prepare_for
from strata.ops.catalogue import WEIGHT_TYPES, Target
from strata.ops.kernels import Kernels, read_built
from strata.ops.manifest import MANIFEST
from strata.worker.execution import self_test
from tests.support import reference_files
from tests.support.answers import greedy
from tests.support.devices import DEVICES, slow_on_sims
from tests.support.rig import DEADLINE, Rig
from tests.support.stand_ins import use_program
from tools.kernels.arc_workloads import launched_kernels
from tools.references.reference_models import RECIPES

pytestmark = pytest.mark.long

CARD = next((name for name in DEVICES if name != "cpu"), None)
needs_card = pytest.mark.skipif(CARD is None, reason="the CPU has no fast kernels")
# F16 weights reach a kernel that reads them as BF16, or one that does not build.
FAULTY_WORKER = """
from strata.ops import kernels
def faulty(module):
    if module.startswith("matmul_xmx"):
        return b"junk" * 9
    return kernels.read_built(module.replace("matmul_fused.f16", "matmul_fused.bf16"))
class Faulty(kernels.Kernels):
    def __init__(self, device, **options):
        super().__init__(device, read_module=faulty, **options)
kernels.Kernels = Faulty
from strata.worker.__main__ import main
main()
"""


@pytest.fixture
def rig(tmp_path, monkeypatch):
    """With a cache in which nothing has passed yet."""
    monkeypatch.setenv("STRATA_CACHE", str(tmp_path))
    monkeypatch.setenv("STRATA_SIM_OPTIMISE", "0")
    rig = Rig(CARD, tmp_path)
    yield rig
    rig.close()


async def passes(rig, needed, kernels=None):
    return await self_test.build_and_test(
        rig.device, kernels or rig.kernels, needed, DEADLINE, lambda *_: None
    )


async def assert_room_to_spare(rig, needed):
    for kernel in needed:
        fault = await self_test.find_fault(
            rig.device, rig.kernels, kernel, DEADLINE, self_test.HARMLESS_ERROR / 10
        )
        assert fault is None, kernel


def attention_kernel(target, size, group, ratio, kv):
    key_bits, value_bits = KV_BITS[kv]
    return target.kernel(
        "attention_xmx",
        "attend_prompt",
        SIZE=size,
        GROUP=group,
        RATIO=ratio,
        KEY_BITS=key_bits,
        VALUE_BITS=value_bits,
        WINDOW=0,
    )


def hyper_connection_kernel(target, weights, rows, subblocks, rank):
    return target.kernel(
        "hyper_connection_fused",
        "lower",
        weights,
        ROWS=rows,
        STREAMS=4,
        SUBBLOCKS=subblocks,
        RANK=rank,
        UP_SLICES=2,
        UP_SUBBLOCKS=rank // 64,
    )


@pytest.mark.skipif("cpu" not in DEVICES, reason="the impersonated cards need the CPU runtime")
@pytest.mark.parametrize(("card", "xmx"), [("a770", 8), ("b70", 16)])
def test_each_fast_kernel_of_real_models_runs_in_its_case_and_no_other_fast_source_does(card, xmx):
    target = Target("gpu", 32, xmx)
    fast = {kernel for kernel, _ in launched_kernels(card) if kernel.fast}
    assert {kernel.source for kernel in fast} == {
        name for name, each in MANIFEST.sources.items() if each.fallback
    }

    for kernel in fast:
        launched = prepare_for(target, kernel).kernels
        # A hyper-connection's type may fit only one of its matrices.
        assert kernel.variant in {other.variant for other in launched}
        assert kernel.source == "hyper_connection_fused" or kernel in launched
        assert {other.source for other in launched if other.fast} == {kernel.source}
        assert not any(other.fast for other in prepare_for(target.without(kernel.source), kernel).kernels)


@needs_card
async def test_a_kernel_is_tested_once(rig, monkeypatch):
    kernel = rig.target.kernel("matmul_fused", "gated", "Q8_0", ROWS=1)
    assert await passes(rig, [kernel])
    monkeypatch.delattr(self_test, "find_fault")
    again = Rig(CARD, None)
    assert await passes(again, [kernel])
    again.close()


@needs_card
async def test_a_wrong_kernel_is_set_aside_and_never_noted_as_passed(rig, caplog):
    kernels = Kernels(rig.device, read_module=lambda name: read_built(name.replace("d.q4_0", "d.iq4_nl")))
    kernel = rig.target.kernel("matmul_fused", "gated", "Q4_0", ROWS=1)
    assert not await passes(rig, [kernel], kernels)
    assert kernels.target.distrusted == {"matmul_fused"}
    assert not kernels.passed(kernel)
    assert "matmul_fused.q4_0/gated gives wrong results" in caplog.text


@needs_card
async def test_a_wrong_kernel_is_compiled_afresh_at_the_next_start(rig, tmp_path):
    kernels = Kernels(rig.device, read_module=lambda name: read_built(name.replace("d.q4_0", "d.iq4_nl")))
    kernel = rig.target.kernel("matmul_fused", "gated", "Q4_0", ROWS=1)
    await kernels.build([kernel])
    (binary,) = tmp_path.glob("modules/*/*")
    assert not await passes(rig, [kernel], kernels)
    assert not binary.exists()


@needs_card
async def test_plain_kernels_that_give_nonsense_too_end_the_start(rig, monkeypatch, tmp_path):
    monkeypatch.setattr(Recorder, "launch_bound", lambda *_: None)
    with pytest.raises(strata.DeviceUnusableError, match="and so do the plain kernels"):
        await passes(rig, [rig.target.kernel("delta_fused", "advance", SIZE=32, KEY_RUN=0)])
    assert not list(tmp_path.glob("modules/*/*"))


@needs_card
@pytest.mark.parametrize("size", [32, 96, 256])
async def test_the_delta_kernel_builds_and_passes_for_other_head_sizes(rig, size):
    assert await passes(rig, [rig.target.kernel("delta_fused", "advance", SIZE=size, KEY_RUN=0)])


@needs_card
async def test_a_delta_kernel_that_loses_its_notes_of_drafts_is_set_aside(rig, monkeypatch):
    launch = ProgramBuilder.launch

    def astray(builder, kernel, grid, **arguments):
        if kernel.fast and arguments["journal"]:
            arguments["journal"] = builder.scratch("elsewhere", arguments["journal"].nbytes)
        launch(builder, kernel, grid, **arguments)

    kernel = rig.target.kernel("delta_fused", "advance", SIZE=128, KEY_RUN=0)
    assert await self_test.find_fault(rig.device, rig.kernels, kernel, DEADLINE) is None
    monkeypatch.setattr(ProgramBuilder, "launch", astray)
    assert not await passes(rig, [kernel])


@needs_card
async def test_an_attention_kernel_that_takes_keys_for_values_is_set_aside(rig, monkeypatch, caplog):
    launch = ProgramBuilder.launch

    def astray(builder, kernel, grid, **arguments):
        if kernel.fast and "values" in arguments:
            arguments["values"] = arguments["keys"]
        launch(builder, kernel, grid, **arguments)

    kernel = attention_kernel(rig.target, 64, 2, 0, "fp16")
    assert await self_test.find_fault(rig.device, rig.kernels, kernel, DEADLINE) is None
    monkeypatch.setattr(ProgramBuilder, "launch", astray)
    assert not await passes(rig, [kernel])
    assert rig.kernels.target.distrusted == {"attention_xmx"}
    assert not rig.kernels.passed(kernel)
    assert f"{kernel.label} gives wrong results" in caplog.text


@needs_card
@pytest.mark.verify
@pytest.mark.parametrize("weights", WEIGHT_TYPES)
async def test_sound_kernels_pass_with_room_to_spare(rig, weights):
    await assert_room_to_spare(
        rig,
        [
            rig.target.kernel("matmul_xmx", "matmul", weights),
            rig.target.kernel("matmul_fused", "gated", weights, ROWS=8),
            hyper_connection_kernel(rig.target, weights, 8, 16, 256),
        ],
    )


@needs_card
@pytest.mark.verify
@pytest.mark.parametrize("weights", ["BF16", "Q4_K"])
async def test_a_hyper_connection_of_flash_nexts_sizes_passes_with_room_to_spare(rig, weights):
    await assert_room_to_spare(
        rig, [hyper_connection_kernel(rig.target, weights, rows, 80, 320) for rows in (1, 8)]
    )


@needs_card
@pytest.mark.verify
@pytest.mark.parametrize("kv", KV_BITS)
async def test_sound_attention_and_delta_kernels_pass_with_room_to_spare(rig, kv):
    await assert_room_to_spare(
        rig,
        [
            attention_kernel(rig.target, 256, 12, 4, kv),
            attention_kernel(rig.target, 64, 2, 0, kv),
            attention_kernel(rig.target, 96, 3, 64, kv),
            rig.target.kernel("delta_fused", "advance", SIZE=128, KEY_RUN=0),
            *(
                rig.target.kernel("delta_tiled", "scan", SIZE=128, KEY_RUN=0, HALVES=halves)
                for halves in (0, 1)
            ),
        ],
    )


@needs_card
@pytest.mark.parametrize("device", slow_on_sims([CARD] if CARD else []))
async def test_a_model_gives_its_answer_on_the_plain_kernels_and_says_why(
    tmp_path, monkeypatch, caplog, device
):
    monkeypatch.setenv("STRATA_CACHE", str(tmp_path))
    use_program(monkeypatch, ("-c", FAULTY_WORKER))
    (*_, case), _ = reference_files.recorded("llama")
    with caplog.at_level(logging.WARNING):
        path = reference_files.write(tmp_path, RECIPES["llama"])
        async with strata.Engine.open(path, device=device, max_context=128) as engine:
            tokens, _ = await greedy(engine, case["prompt"], len(case["greedy"]))
    assert [token.id for token in tokens] == case["greedy"]
    assert "matmul_fused.f16/gated gives wrong results" in caplog.text
    assert "does not build" in caplog.text
