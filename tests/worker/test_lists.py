"""Command lists count in the plan, and no submission has much work."""

import math

import pytest

from strata.models import flash_next
from strata.models.registry import describe
from strata.ops.catalogue import Target
from strata.ops.program import Band
from strata.worker.messages import PAGE_TOKENS, Sampler, SampleRequest, Segment, Window
from strata.worker.planning.cache_manager import pair_work
from strata.worker.planning.plan import MAX_PREFILL, MemoryBudget, make_plan
from strata.worker.planning.programs import Shape
from tests.support import reference_files, tiny_model
from tests.support.hollow_files import flash_next_header, qwen3_30b_header
from tests.support.launches import launch_of
from tests.support.local_runner import CONTEXT, local_runner
from tests.ze.spy import Spy
from tools.references.reference_models import RECIPES

pytestmark = pytest.mark.long

GIB = 1 << 30
A770 = Target("gpu", 32, 8)
DEVICES = ["cpu", pytest.param("sim:b70", marks=pytest.mark.long)]
PROMPT = list(range(3, 43))


def flash_next_plan(target, prefill, free_bytes=1000 * GIB, list_bytes=0):
    budget = MemoryBudget("card", free_bytes, 4 * GIB, 8 * GIB, list_bytes=list_bytes)
    return make_plan(
        describe(flash_next_header()), launch_of("", "gpu", 65_536, prefill=prefill), target, budget
    )


def test_a_usual_chunk_takes_few_submissions_and_a_short_one_needs_no_wait():
    plan = flash_next_plan(A770, 4096).lists
    works = [part.work for part in plan.parts[Shape("prompt", 4096)]]
    # A token meets every dense weight of the layers, and 10 of 512 experts. Sparse attention adds a little.
    shapes = [shape for name, shape in flash_next.shapes() if name.startswith("blk.")]
    weights = sum(math.prod(shape) * (10 / 512 if len(shape) == 3 else 1) for shape in shapes)
    assert weights < sum(work.per_row for work in works) < 1.1 * weights
    assert plan.chunk_rows == 4096 and len(works) <= 5
    assert plan.fits(works, 1000, 1000) and not plan.fits(works, 4096, 4096)


@pytest.mark.parametrize(
    ("target", "whole"), [(A770, True), (A770.without("matmul_xmx"), False), (Target("gpu", 2), False)]
)
def test_the_longest_prefill_is_divided_into_lists_that_fit_any_card(target, whole):
    plan = flash_next_plan(target, MAX_PREFILL).lists
    assert (plan.chunk_rows == MAX_PREFILL) == whole
    for part in plan.parts[Shape("prompt", MAX_PREFILL)]:
        work = plan.chunk_rows * part.work.per_row + 65_536 * part.work.per_position
        assert work <= 2 * target.submission_work


def test_command_lists_take_the_place_of_expert_slots():
    plain, counted = (flash_next_plan(A770, 512, 12 * GIB, list_bytes) for list_bytes in (0, 1 << 20))
    assert counted.on_disk and 400 << 20 < counted.list_bytes < 500 << 20
    assert counted.scratch_bytes - plain.scratch_bytes == counted.list_bytes
    assert plain.slot_bytes - counted.slot_bytes == pytest.approx(counted.list_bytes, rel=0.02)


def live(spy, kind):
    return spy.calls.count(f"ze{kind}Create") - spy.calls.count(f"ze{kind}Destroy")


@pytest.mark.parametrize("tiers", [{}, {"expert_cache": 4, "mirror": 16}, {"expert_cache": 4}])
@pytest.mark.parametrize("name", DEVICES)
async def test_the_plan_counts_every_list_however_windows_are_timed(tmp_path, name, tiers):
    path, spy = (
        tiny_model.write(tmp_path / "model.gguf", "granitemoe", quant="Q8_0"),
        Spy(name.removeprefix("sim:")),
    )
    pages, samples = list(range(CONTEXT // PAGE_TOKENS)), [SampleRequest(0, Sampler())]
    async with local_runner(path, name, device=spy.open(), list_bytes=1, **tiers) as local:
        untimed, pools = live(spy, "CommandList"), live(spy, "EventPool")
        assert local.plan.list_bytes - 12 <= untimed
        for timing in "window", None:
            for prompt, start, tokens in (True, 0, PROMPT), (False, 40, [5]), (False, 41, [6, 7]):
                window = Window(prompt, [Segment(0, start, tokens, 0, pages)], samples, timing=timing)
                assert bool((await local.pick(window)).timing) == bool(timing)
                assert live(spy, "CommandList") <= local.plan.list_bytes
        assert (live(spy, "CommandList"), live(spy, "EventPool")) == (untimed, pools)


@pytest.mark.parametrize("name", DEVICES)
async def test_a_prompt_submitted_a_layer_at_a_time_gives_the_same_bits(tmp_path, monkeypatch, name):
    path = reference_files.write(tmp_path, RECIPES["qwen4exp-merged"])
    async with local_runner(path, name, prefill=40) as whole:
        expected = await whole.answer(PROMPT, 2)
        layers = whole.plan.programs.model.layer_count
        works = [part.work for part in whole.plan.lists.parts[Shape("prompt", 40)]]
    # Room for about a layer and a half.
    mean = sum(40 * work.per_row + CONTEXT * work.per_position for work in works) / layers
    monkeypatch.setattr(Target, "submission_work", int(1.5 * mean))

    spy, in_flight = Spy(name.removeprefix("sim:")), []
    device = spy.open()
    async with local_runner(path, name, device=device, prefill=40) as divided:
        submit = device.compute.submit
        device.compute.submit = lambda lists: in_flight.append(not device.compute.idle()) or submit(lists)
        assert divided.runner.ready.chunks.most_rows == 40
        assert await divided.answer(PROMPT, 2) == expected
    decode_submissions = 2  # one up to the n-gram rows, and one after them
    assert len(in_flight) - decode_submissions >= layers
    assert sum(in_flight) <= 2  # only the look-ups are not waited for


@pytest.mark.parametrize("name", DEVICES)
async def test_attention_in_bands_gives_the_same_bits(tmp_path, monkeypatch, name):
    path, text = tiny_model.write(tmp_path / "model.gguf"), [3 + at % 50 for at in range(500)]
    async with local_runner(path, name, prefill=128) as whole:
        expected = await whole.answer(text, 2)
        layer = pair_work(whole.plan.programs.model.trunk_attention[0]) * 128 * CONTEXT
    monkeypatch.setattr(Target, "submission_work", layer // 2)

    async with local_runner(path, name, prefill=128) as banded:
        bands = [
            each for each in banded.plan.programs.by_shape[Shape("prompt", 128)] if isinstance(each, Band)
        ]
        assert len(bands) == 2 * tiny_model.LAYERS and banded.runner.ready.chunks.most_rows == 128
        assert await banded.answer(text, 2) == expected


@pytest.mark.parametrize("target", [A770, A770.without("attention_xmx"), Target("cpu", 2)])
def test_no_list_of_a_dense_model_has_much_work_at_the_end_of_its_context(target):
    launch, budget = launch_of("", "gpu", 262_144, prefill=8192), MemoryBudget("card", 99 * GIB, 4 * GIB)
    plan = make_plan(describe(qwen3_30b_header()), launch, target, budget).lists
    assert plan.chunk_rows == (2048 if target.cpu else 8192)
    for part in plan.parts[Shape("prompt", 8192)]:
        assert (
            plan.chunk_rows * part.work.per_row + 262_144 * part.work.per_position
            <= 2 * target.submission_work
        )
