"""What every model can do, with sliding windows, experts' biases and leading dense layers."""

import asyncio
import functools
import random

import numpy as np
import pytest

import strata
from strata.experts.sizing import PromptBuffers
from strata.models.registry import describe
from strata.weights.gguf_files.model_file import open_model
from strata.worker.planning import plan
from tests.support import family_files
from tests.support.answers import answer, greedy
from tests.support.devices import DEVICES
from tests.support.local_runner import local_runner
from tests.support.oracle import Oracle
from tests.support.reference_files import TOLERANCE, assert_same_answer, recorded
from tools.references.reference_models import VOCABULARY

MIXTURES = ["gpt-oss", "gemma4", "glm4moe", "minimax-m2", "qwen3next"]
SAMPLING = {"temperature": 1, "seed": 2, "top_logprobs": 3}
TEXT = random.Random(4).choices(range(300), k=400)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def written(name):
        types = family_files.experts_in("MXFP4") if name.endswith("-mxfp4") else None
        return family_files.write(tmp_path_factory.mktemp(name), name.removesuffix("-mxfp4"), types=types)

    return lambda name, **options: strata.Engine.open(
        written(name), **{"device": DEVICES[0], "max_context": 512, "kv": "fp16"} | options
    )


async def sampled(engine, prompt=TEXT[:150], count=70, **options):
    """Long enough to wrap round a ring."""
    return (await answer(engine, prompt, count, **SAMPLING | options))[0]


@pytest.mark.long
@pytest.mark.parametrize("name", [*MIXTURES, "mistral"])
async def test_a_split_in_a_batch_with_drafts_and_experts_on_disk(model, name):
    """GLM's first stage has no experts."""
    options = {"layer_split": 1, "prefill": 48} | ({} if name == "mistral" else {"expert_cache": 12})
    async with model(name, device=f"{DEVICES[0]},{DEVICES[0]}", **options) as engine:
        await asyncio.gather(*(assert_same_answer(engine, case) for case in recorded(name)[0]))


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "name", ["gpt-oss-mxfp4", *(pytest.param(name, marks=pytest.mark.verify) for name in MIXTURES)]
)
async def test_the_three_tiers_and_the_cpu_change_no_bit(model, monkeypatch, name):
    options = {"device": DEVICES[-1], "prefill": 32, "spec": 0}
    async with model(name, **options) as engine:
        expected = await sampled(engine, TEXT[:70], 12)
        slot_bytes = engine.info.memory.slot_bytes // engine.info.memory.expert_slots
    monkeypatch.setenv("STRATA_MIRROR_MIB", str(-(-8 * slot_bytes >> 20)))
    async with model(name, **options, expert_cache=5, cpu_share=0.5) as engine:
        tokens, done = await answer(engine, TEXT[:70], 12, **SAMPLING)
    assert tokens == expected
    assert done.traffic.vram and done.traffic.ram and done.traffic.cpu


@pytest.mark.long
async def test_one_area_for_streamed_experts_changes_no_bit(tmp_path, monkeypatch):
    path, answers = family_files.write(tmp_path, "glm4moe"), []
    for areas in 2, 1:
        monkeypatch.setattr(
            plan, "PromptBuffers", lambda *given, areas=areas: PromptBuffers(*given[:2], areas)
        )
        async with local_runner(path, DEVICES[0], prefill=100, expert_cache=4) as local:
            answers.append(await local.answer(TEXT[:150], 3))
    assert answers[0] == answers[1]


@pytest.mark.long
@pytest.mark.parametrize("name", ["gpt-oss", "gemma4", "mistral"])
async def test_wrong_drafts_leave_no_trace_in_a_ring(model, monkeypatch, name):
    async with model(name, spec=0) as engine:
        expected = await sampled(engine)
    Oracle(monkeypatch, VOCABULARY).texts.append([*TEXT[:150], *(token.id for token in expected)])
    async with model(name) as engine:
        tokens, done = await answer(engine, TEXT[:150], 70, **SAMPLING)
    assert tokens == expected and done.drafts_proposed > done.drafts_accepted > 20


@pytest.mark.parametrize("name", ["gpt-oss", pytest.param("gemma4", marks=pytest.mark.long), "mistral"])
async def test_a_ring_is_restored_where_it_was_saved_and_never_wound_back(model, name):
    async with model(name, parallel=1) as engine:
        first = await sampled(engine, TEXT[:200], 5)
        await sampled(engine, TEXT[::-1], 5)  # which overwrites the ring
        turn, edited = (
            [*TEXT[:200], *(token.id for token in first), *TEXT[200:230]],
            [*TEXT[:170], *TEXT[:30]],
        )
        for prompt, cached in (turn, 204), (edited, 0):
            tokens, done = await greedy(engine, prompt, 1, top_logprobs=1)
            (fresh,), _ = await greedy(engine, prompt, 1, top_logprobs=1, cache_prompt=False)
            assert (done.cached_tokens, tokens[0].id) == (cached, fresh.id)
            assert tokens[0].logprob == pytest.approx(fresh.logprob, abs=TOLERANCE / 10)


@pytest.mark.long
@pytest.mark.parametrize("name", MIXTURES)
async def test_a_stream_survives_a_lost_device_to_the_bit(model, monkeypatch, name):
    async with model(name, prefill=64, spec=0) as engine:
        expected = await sampled(engine)
    monkeypatch.setenv("STRATA_SIM_FAULT", "lost@50")
    async with model(name, prefill=64, spec=0) as engine:
        assert await sampled(engine) == expected and engine.status.restarts == 1


async def test_a_sliding_layer_takes_no_more_memory_in_a_longer_context(tmp_path):
    path = family_files.write(tmp_path, "mistral")
    plans = [await strata.Engine.plan(path, device="cpu", max_context=tokens) for tokens in (512, 4096)]
    assert plans[0].kv_bytes == pytest.approx(plans[1].kv_bytes, abs=4 * 4 * 4096)  # but for the tokens


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen2", "attention.sliding_window", 64),
        ("qwen2", "attn_logit_softcapping", 50.0),
        ("qwen2", "final_logit_softcapping", 30.0),
        ("qwen2", "attention.causal", False),
        ("mistral", "embedding_scale", 12.0),
        ("mistral", "attention.clamp_kqv", 8.0),
        ("gpt-oss", "expert_weights_scale", 2.5),
        ("gpt-oss", "expert_gating_func", 2),
        ("gpt-oss", "swiglu_clamp_exp", np.float32([5, 5, 5, 5])),
        ("qwen3next", "expert_weights_norm", False),
        ("minimax-m2", "leading_dense_block_count", 1),
        ("minimax-m2", "expert_gating_func", 1),
        ("glm4moe", "an_idea_of_next_year", 1),
        ("gemma4", "attention.shared_kv_layers", 2),
        ("gemma4", "embedding_length_per_layer_input", 256),
    ],
)
def test_a_key_that_would_change_the_answers_is_refused_by_name(tmp_path, name, key, value):
    path = family_files.write(tmp_path, name, lambda keys, _: keys.update({key: value}))
    with pytest.raises(strata.ModelError, match=key):
        describe(open_model(path))


def test_a_key_that_asks_for_nothing_is_not(tmp_path):
    idle = {"attn_logit_softcapping": 0.0, "attention.causal": True, "expert_count": 0, "vocab_size": 328}
    assert describe(open_model(family_files.write(tmp_path, "qwen2", lambda keys, _: keys.update(idle))))


def test_routers_with_groups_are_refused(tmp_path):
    path = family_files.write(tmp_path, "glm4moe", lambda keys, _: keys.update(expert_group_count=2))
    with pytest.raises(strata.ModelError, match="groups of experts"):
        describe(open_model(path))
