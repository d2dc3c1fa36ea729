"""Sampled speculation keeps the model's distribution."""

import asyncio
import math
from collections import Counter

import numpy as np
import pytest

import strata
from tests.support.answers import answer
from tests.support.devices import DEVICES
from tests.support.oracle import choose_drafts_by
from tests.support.reference_files import recorded

pytestmark = pytest.mark.long

SAMPLES = 1200
CHI_SQUARED = 37.7  # which 15 degrees of freedom pass once in a thousand times


async def test_two_tokens_after_a_draft_follow_the_model(model, monkeypatch):
    """Each window drafts the likeliest token: a sampler that favoured or shunned drafts would show."""
    case = recorded("llama")[0][1]
    allowed = np.argsort(case["last_logits"])[-4:].tolist()
    sampling = {"temperature": 4, "top_k": 0, "top_p": 1, "allowed_tokens": allowed}

    async def chances(text):
        """From the prompt's scores, which neither the sampler nor a decode step has a part in."""
        weights = []
        for token in allowed:
            events = [e async for e in engine.generate([*text, token], max_tokens=0, prompt_logprobs=True)]
            weights.append(math.exp(events[-2].logprob / sampling["temperature"]))
        return {token: weight / sum(weights) for token, weight in zip(allowed, weights, strict=True)}

    async with strata.Engine.open(model("llama"), device=DEVICES[0], max_context=256) as engine:
        expected = Counter()
        for first, p in (await chances(case["prompt"])).items():
            for second, q in (await chances([*case["prompt"], first])).items():
                for third, r in (await chances([*case["prompt"], first, second])).items():
                    expected[second, third] += SAMPLES * p * q * r
        (likeliest, _), *_ = expected.most_common(1)
        drafts = lambda _, jobs, limits, *rows: [[likeliest[0]][:limit] for limit in limits]  # noqa: E731
        choose_drafts_by(monkeypatch, drafts)
        runs = []
        for seeds in np.arange(SAMPLES).reshape(-1, 100).tolist():
            runs += await asyncio.gather(
                *(answer(engine, case["prompt"], 3, seed=s, **sampling) for s in seeds)
            )

    seen = Counter((second.id, third.id) for (_, second, third), _ in runs)
    assert min(expected.values()) > 5
    assert sum((seen[pair] - count) ** 2 / count for pair, count in expected.items()) < CHI_SQUARED
    assert all(done.drafts_proposed == 1 for _, done in runs)
    assert all(done.drafts_accepted == (tokens[1].id == likeliest[0]) for tokens, done in runs)
