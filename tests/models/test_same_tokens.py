"""Where experts lie, and how a prompt is cut, must not change an answer."""

import random

import numpy as np
import pytest

import strata
from tests.support import reference_files, tiny_model
from tests.support.answers import answer, assert_repeats_agree, greedy, prompt_logprobs
from tests.support.devices import DEVICES, slow_on_sims
from tools.references.reference_models import RECIPES

PROMPT = random.Random(3).choices(range(tiny_model.VOCABULARY), k=75)
EXPERTS = tiny_model.LAYERS * tiny_model.EXPERTS


@pytest.mark.parametrize("device", DEVICES)
async def test_a_small_cache_gives_the_bits_of_a_full_one(tmp_path, device):
    path = tiny_model.write(tmp_path / "model.gguf", "granitemoe", quant="Q8_0")
    answers = {}
    for slots in (EXPERTS, EXPERTS // 4, 1):
        async with strata.Engine.open(path, device=device, expert_cache=slots) as engine:
            assert engine.info.memory.expert_slots == slots
            answers[slots], done = await answer(engine, PROMPT, 40, temperature=1, seed=5)
            assert (done.traffic.ram + done.traffic.disk > 0) == (slots < EXPERTS)
    assert answers[EXPERTS] == answers[EXPERTS // 4] == answers[1]
    assert len({token.id for token in answers[1]}) > 10


@pytest.mark.parametrize("device", slow_on_sims())
@pytest.mark.parametrize("architecture", ["llama", "qwen3moe"])
async def test_chunks_and_decode_differ_only_by_rounding(tmp_path, device, architecture):
    path = tiny_model.write(tmp_path / "model.gguf", architecture)
    async with strata.Engine.open(path, device=device) as engine:
        tokens, _ = await greedy(engine, PROMPT[:50], 25)
        text = PROMPT[:50] + [token.id for token in tokens]
        whole = await prompt_logprobs(engine, text)
        assert (await greedy(engine, PROMPT[:50], 25, cache_prompt=False))[0] == tokens
    async with strata.Engine.open(path, device=device, prefill=13) as engine:
        chunked = await prompt_logprobs(engine, text)
    assert np.allclose(whole, chunked, rtol=0, atol=0.01)
    assert np.allclose(whole[49:], [token.logprob for token in tokens], rtol=0, atol=0.01)


@pytest.mark.verify
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("device", [name for name in DEVICES if not name.startswith("sim:")])
async def test_a_hundred_repeats_have_the_same_bits(tmp_path, device):
    path = reference_files.write(tmp_path, RECIPES["qwen4exp-real-heads"])
    async with strata.Engine.open(path, device=device) as engine:
        await assert_repeats_agree(engine, [token % engine.info.vocab_size for token in PROMPT * 4], 8)
