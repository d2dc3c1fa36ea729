"""Speculation, the conversation cache and batching change no answer."""

import asyncio
import itertools
import json
from pathlib import Path

import pytest

import strata
from tests.support.answers import answer, greedy
from tests.support.devices import DEVICES, slow_on_sims
from tests.support.oracle import Oracle
from tests.support.reference_files import recorded
from tools.references.reference_models import RECIPES, VOCABULARY

pytestmark = pytest.mark.long

REFERENCES = Path(__file__).parents[3] / "shared/references"
FLASH = "qwen4exp-merged"
PLAIN = {"spec": 0, "conversation_cache_mib": 0, "parallel": 1}
SWITCHES = [dict(zip(PLAIN, values, strict=True)) for values in itertools.product((0, 8), (0, 64), (1, 4))]


def switches(quick):
    return [
        pytest.param(
            each, id="-".join(map(str, each.values())), marks=[pytest.mark.verify] * (not quick(each))
        )
        for each in SWITCHES
    ]


async def assert_recorded_ids(path, cases, device, options, monkeypatch):
    """All cases at once, and then each again from its middle, which the cache can serve."""
    async with strata.Engine.open(path, device=device, **options) as engine:
        if options["spec"]:
            Oracle(monkeypatch, engine.info.vocab_size).texts += [c["prompt"] + c["greedy"] for c in cases]
        dones = []
        for given in (0, 3):
            asked = [
                greedy(engine, c["prompt"] + c["greedy"][:given], len(c["greedy"]) - given) for c in cases
            ]
            for case, (tokens, done) in zip(cases, await asyncio.gather(*asked), strict=True):
                assert [token.id for token in tokens] == case["greedy"][given:]
                dones.append(done)
        assert engine.status.restarts == 0
    assert any(done.cached_tokens for done in dones) == bool(options["conversation_cache_mib"])
    assert any(done.drafts_accepted for done in dones) == bool(options["spec"])
    assert any(done.drafts_accepted < done.drafts_proposed for done in dones) == bool(options["spec"])


@pytest.mark.parametrize("options", switches(lambda each: True))
async def test_transformers_ids_with_each_switch_on_and_off(model, options, monkeypatch):
    options = options | {"max_context": 256}
    await assert_recorded_ids(model(FLASH), recorded(FLASH)[0], DEVICES[0], options, monkeypatch)


@pytest.mark.parametrize("device", slow_on_sims())
@pytest.mark.parametrize("name", [name for name in RECIPES if name != "qwen4exp-real-heads"])
async def test_every_architecture_with_all_on(model, name, device, monkeypatch):
    options = SWITCHES[-1] | {"max_context": 256}
    await assert_recorded_ids(model(name), recorded(name)[0], device, options, monkeypatch)


@pytest.mark.skipif(not REFERENCES.exists(), reason="the reference models are not here")
@pytest.mark.parametrize("options", switches(lambda each: each == SWITCHES[-1]))
@pytest.mark.parametrize("name", ["qwen3moe", "qwen35moe", "qwen4exp", "qwen4exp-shards"])
async def test_the_converted_reference_models(name, options, monkeypatch):
    """An extra: `test_every_architecture_with_all_on` shows the same on files that the tests write."""
    cases = json.loads((REFERENCES / name / "cases.json").read_text())
    await assert_recorded_ids(
        min((REFERENCES / name).glob("*.gguf")), cases, DEVICES[0], options, monkeypatch
    )


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("device", slow_on_sims())
@pytest.mark.parametrize(
    ("name", "options"),
    [
        (FLASH, {}),
        ("qwen4exp-separate", {"expert_cache": 9, "kv": "int8", "cpu_share": 0.5}),
        ("qwen35moe", {}),
        ("granitemoe", {}),
    ],
)
async def test_a_draft_rejected_at_any_place_leaves_no_trace(model, name, options, device, monkeypatch):
    """To the bit, across pages and the indexer's blocks, and with penalties that look at the output."""
    prompt, sampling = recorded(name)[0][1]["prompt"], {"temperature": 1, "seed": 3, "top_logprobs": 5}
    sampling |= {"repetition_penalty": 1.3, "frequency_penalty": 0.5}
    options = {"device": device, "max_context": 256} | options
    async with strata.Engine.open(model(name), **options, **PLAIN) as engine:
        expected, _ = await answer(engine, prompt, 140, **sampling)
    (oracle := Oracle(monkeypatch, VOCABULARY)).texts.append(prompt + [token.id for token in expected])
    async with strata.Engine.open(model(name), **options) as engine:
        tokens, done = await answer(engine, prompt, 140, **sampling)
    assert tokens == expected
    assert oracle.given >= {(7, right) for right in range(8)}
    assert 70 < done.drafts_accepted < done.drafts_proposed
