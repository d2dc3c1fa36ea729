"""Strata against the answers that `tools.references.make_references` recorded from transformers."""

import functools

import numpy as np
import pytest

import strata
from tests.support import reference_files
from tests.support.answers import greedy
from tests.support.devices import CARDS, DEVICES, slow_on_sims
from tests.support.reference_files import TOLERANCE, assert_same_answer, log_softmax, recorded
from tests.support.stand_ins import use_program
from tools.references.reference_models import MUTATED, MUTATIONS, RECIPES

pytestmark = pytest.mark.usefixtures("no_fast_kernel_is_set_aside")

LONG = "qwen4exp-real-heads"
FLASH = [name for name, recipe in RECIPES.items() if recipe.architecture == "qwen4exp"]
SILU_WORKER = """
from strata.models import qwen4exp
from strata.worker.__main__ import main
qwen4exp.DELTA_GATE = "silu"
main()
"""
# The references' weights are F16. This rounds their results in a prompt as a quantised model's are rounded.
FP16_RESULTS_WORKER = """
from strata.ops import matmul
from strata.worker.__main__ import main
matmul.FLOAT32_RESULTS = ()
main()
"""


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return functools.cache(lambda name: reference_files.write(tmp_path_factory.mktemp(name), RECIPES[name]))


@pytest.mark.parametrize("device", slow_on_sims())
@pytest.mark.parametrize("name", [name for name in RECIPES if name != LONG])
async def test_greedy_ids_and_logits(model, name, device):
    async with strata.Engine.open(model(name), device=device, max_context=128) as engine:
        for case in recorded(name)[0]:
            await assert_same_answer(engine, case)


@pytest.mark.parametrize("prefill", [7, 18])
@pytest.mark.parametrize("device", DEVICES)
async def test_in_small_chunks_with_streamed_experts(model, device, prefill):
    options = {"max_context": 128, "prefill": prefill, "expert_cache": 9}
    async with strata.Engine.open(model("qwen4exp-separate"), device=device, **options) as engine:
        await assert_same_answer(engine, recorded("qwen4exp-separate")[0][-1])


@pytest.mark.parametrize("device", slow_on_sims())
async def test_the_real_heads_past_the_indexer_s_budget(model, device):
    short, long = recorded(LONG)[0]
    async with strata.Engine.open(model(LONG), device=device, prefill=501) as engine:
        await assert_same_answer(engine, short)
        if not device.startswith("sim:"):  # which would take minutes
            await assert_same_answer(engine, long)


@pytest.mark.parametrize("device", slow_on_sims(CARDS))
@pytest.mark.parametrize("name", [*FLASH, "qwen35moe"])
async def test_with_fp16_between_a_prompt_s_kernels(model, monkeypatch, name, device):
    use_program(monkeypatch, ("-c", FP16_RESULTS_WORKER))
    async with strata.Engine.open(model(name), device=device, max_context=128) as engine:
        for case in recorded(name)[0]:
            if len(case["prompt"]) < 128:
                await assert_same_answer(engine, case)
        assert "delta_tiled" in " ".join(engine.info.kernels)


@pytest.mark.parametrize("mutation", MUTATIONS)
@pytest.mark.parametrize("name", FLASH)
def test_the_cases_would_expose_a_part_turned_off(name, mutation):
    (*_, case), mutated = recorded(name)
    compared = np.argsort(mutated[mutation]["last_logits"])[-20:]
    assert np.abs(log_softmax(mutated[mutation]) - log_softmax(case))[compared].max() > 5 * TOLERANCE
    if (name, mutation) != (LONG, "no indexer"):  # which keeps most of the prompt, and moves only the logits
        assert mutated[mutation]["greedy"] != case["greedy"]


@pytest.mark.parametrize("mutation", MUTATIONS)
async def test_a_part_turned_off_changes_our_answer_as_it_does_theirs(tmp_path, monkeypatch, mutation):
    (*_, case), mutated = recorded(MUTATED)
    path = reference_files.write(tmp_path, RECIPES[MUTATED].but(**MUTATIONS[mutation]))
    if mutation == "silu gate":  # which no key of a file can ask for
        use_program(monkeypatch, ("-c", SILU_WORKER))

    async with strata.Engine.open(path, device=DEVICES[0], max_context=128) as engine:
        tokens, _ = await greedy(engine, case["prompt"], len(case["greedy"]))
        assert [token.id for token in tokens] != case["greedy"]
        await assert_same_answer(engine, mutated[mutation]["own"])
