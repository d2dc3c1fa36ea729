"""Strata against the answers that `tools.references.make_vision_references` recorded from transformers."""

import asyncio
import functools

import pytest

from strata.engine.scheduling.prompt import PromptImage
from tests.support import vision_files
from tests.support.devices import CARDS, DEVICES, slow_on_sims
from tests.support.reference_files import TOLERANCE, distance
from tests.support.stand_ins import use_program
from tests.support.vision_files import cases, seen, user
from tools.references.vision_models import VISION_RECIPES

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("no_fast_kernel_is_set_aside")]

EVERY_DEVICE = list(dict.fromkeys([*DEVICES, *CARDS]))
# Each turns one part off in the worker.
WORKER_MUTATIONS = {
    "the tower's rope": "wrap(vision, 'embed_patches', 6, lambda pairs: 0)",
    "the second frame": "wrap(vision, 'embed_patches', 1, lambda frames: frames[:1])",
    "the table's resampling": "wrap(vision, 'embed_patches', 3, lambda table: (table[0], 2))",
    "attention's three axes": "wrap(caches, 'angles', 2, flat)",
    "the indexer's three axes": "wrap(caches, 'pool_and_rotate', 5, flat)",
}
MUTANT = """
import copy
from strata.ops import vision
from strata.worker.__main__ import main
from strata.worker.planning import cache_manager as caches

def wrap(module, name, at, change):
    real = getattr(module, name)
    setattr(module, name, lambda *given: real(*given[:at], change(given[at]), *given[at + 1 :]))

def flat(rope):
    rope = copy.copy(rope)
    rope.axes = dict.fromkeys(rope.axes, 0)
    return rope

{}
main()
"""


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return functools.cache(lambda name: vision_files.write(tmp_path_factory.mktemp(name), name))


async def answer(engine, case):
    return await seen(engine, [user(*case["parts"])], len(case["greedy"]))


async def assert_same_answer(engine, case):
    tokens, done = await answer(engine, case)
    assert done.prompt_tokens == len(case["prompt"])
    assert distance(tokens[0], case) < TOLERANCE
    assert [token.id for token in tokens] == case["greedy"]
    assert [token.logprob for token in tokens] == pytest.approx(case["logprobs"], abs=TOLERANCE)


@pytest.mark.parametrize("device", slow_on_sims(EVERY_DEVICE))
@pytest.mark.parametrize("name", VISION_RECIPES)
async def test_greedy_ids_and_logits(model, name, device):
    async with model(name).open(device=device) as engine:
        for case in cases(name):
            await assert_same_answer(engine, case)
        assert ("vision_xmx" in " ".join(engine.info.kernels)) == (device != "cpu")


@pytest.mark.parametrize(("device", "prefill"), [(DEVICES[0], 3), (DEVICES[0], 18), (DEVICES[-1], 7)])
async def test_in_a_batch_of_chunks_that_end_inside_images(model, device, prefill):
    async with model("qwen4exp").open(device=device, prefill=prefill, expert_cache=9) as engine:
        await asyncio.gather(*(assert_same_answer(engine, case) for case in cases("qwen4exp")))


@pytest.mark.parametrize("device", DEVICES)
async def test_on_a_split(model, device):
    async with model("qwen4exp").open(device=f"{device},{device}", layer_split=3, prefill=7) as engine:
        await asyncio.gather(*(assert_same_answer(engine, case) for case in cases("qwen4exp")))


@pytest.mark.parametrize("part", [*WORKER_MUTATIONS, "the positions that an image saves"])
async def test_a_part_turned_off_fails_the_cases(model, monkeypatch, part):
    if part in WORKER_MUTATIONS:
        use_program(monkeypatch, ("-c", MUTANT.format(WORKER_MUTATIONS[part])))
    else:
        monkeypatch.setattr(PromptImage, "saved_positions", 0)
    async with model("qwen4exp").open(device=DEVICES[0]) as engine:
        distances = [distance((await answer(engine, case))[0][0], case) for case in cases("qwen4exp")]
    assert max(distances) > 5 * TOLERANCE
