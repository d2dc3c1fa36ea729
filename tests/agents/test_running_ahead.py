"""Workers that draft under a lease give the tokens of plain decode, alone and as a split."""

import json

import jsonschema
import pytest

import strata
from strata.engine.scheduling import leasing
from strata.engine.scheduling.drafts import Drafts
from strata.engine.scheduling.step_costs import StepCosts
from strata.engine.workers.pipeline import Pipeline
from strata.worker.draft_policy import MATCH_LENGTHS, Guess
from tests.agents.test_constraints import HI, SCHEMA
from tests.support import chat_models, draft_files
from tests.support.answers import answer
from tests.support.devices import CARDS
from tests.support.engines import collect, ids, text
from tests.support.faulty_engines import Model
from tests.support.reference_files import recorded

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

CARD, FLASH = CARDS[-1], "qwen4exp-merged"
SAMPLING = {"temperature": 1, "seed": 3, "top_logprobs": 5, "frequency_penalty": 0.5}


@pytest.fixture
def sent(monkeypatch):
    """The decode windows that the engine sends. Rows are taken to be cheap, and timing changes nothing."""
    windows, send = [], Pipeline.send

    def note(pipeline, window):
        windows.extend([window] if window and window.kind == "decode" else [])
        return send(pipeline, window)

    monkeypatch.setattr(Pipeline, "send", note)
    monkeypatch.setattr(StepCosts, "note", lambda *_: None)
    monkeypatch.setattr(StepCosts, "row_cost", 0.02)
    return windows


def foresee(monkeypatch, known, wrong_at):
    """Gives each lease the `known` text as its repeat, which is spoilt at the positions `wrong_at`."""

    def repeat(request, end, drafts):
        start = len(request.tokens)
        return [
            Guess(token ^ (at in wrong_at), len(MATCH_LENGTHS) - 1)
            for at, token in enumerate(known[start:end], start)
        ]

    monkeypatch.setattr(leasing, "_repeat", repeat)
    monkeypatch.setattr(leasing, "has_better_terms", lambda step, *_: not step.lease.repeats[0])


@pytest.mark.parametrize(
    ("split", "faults"), [(None, ""), ("3", ""), ("1,4", ""), ("3", "lost@8:1,lost@9:2")], ids=str
)
async def test_right_and_wrong_repeats_leave_no_trace(model, sent, monkeypatch, split, faults):
    prompt, options = recorded(FLASH)[0][1]["prompt"], {"max_context": 256, "prefill": 128}
    async with Model(model(FLASH)).open(device=CARD, spec=0, **options) as engine:
        expected, _ = await answer(engine, prompt, 110, **SAMPLING)
        follow_up = [*prompt, *(token.id for token in expected), 5]
        expected_next, _ = await answer(engine, follow_up, 3, **SAMPLING)
    foresee(monkeypatch, follow_up, {len(prompt) + at for at in (10, 27, 45, 58, 76, 95, 108)})
    sent.clear()
    async with Model(model(FLASH)).open(faults, CARD, spec=4, layer_split=split, **options) as engine:
        tokens, done = await answer(engine, prompt, 110, **SAMPLING)
        assert tokens == expected and 50 < done.drafts_accepted < done.drafts_proposed
        assert faults or (len(sent) < 12 and all(each.lease.overlaps == bool(split) for each in sent[:5]))
        assert (await answer(engine, follow_up, 3, **SAMPLING))[0] == expected_next
        assert engine.status.restarts == faults.count("@")


@pytest.mark.parametrize("options", [{}, {"layer_split": 3}, {"expert_cache": 24, "cpu_share": 0.5}], ids=str)
async def test_a_draft_layer_with_a_reduced_vocabulary_runs_ahead(tmp_path, sent, monkeypatch, options):
    files, prompt = draft_files.write(tmp_path, "qwen4exp"), draft_files.recorded("qwen4exp")["prompt"]
    options = {"device": CARD, "max_context": 256, "prefill": 128} | options
    async with strata.Engine.open(files.model, spec=0, **options) as engine:
        expected, _ = await answer(engine, prompt, 40, **SAMPLING)
    monkeypatch.setattr(Drafts, "depth", lambda *_: 3)
    monkeypatch.setattr(leasing, "has_better_terms", lambda *_: False)
    sent.clear()
    async with strata.Engine.open(
        files.model, mtp=files.draft or True, draft_vocabulary=64, **options
    ) as engine:
        tokens, done = await answer(engine, prompt, 40, **SAMPLING)
    assert tokens == expected and done.drafts_proposed > 25 and len(sent) <= 3


@pytest.mark.parametrize("split", [None, 1])
async def test_a_grammar_holds_while_the_workers_run_ahead(tmp_path, sent, monkeypatch, split):
    async def answers(**options):
        async with Model(path).open(device=CARD, max_context=2048, prefill=512, **options) as engine:
            asked = {"json_schema": SCHEMA, "reasoning_budget": 5, "temperature": 1, "cache_prompt": False}
            return [await collect(engine.chat(HI, seed=seed, **asked)) for seed in range(3)]

    path = chat_models.write(tmp_path, "markup")
    with monkeypatch.context() as patch:
        patch.setattr(leasing, "grant", lambda *_: None)
        plain = await answers(spec=0)
    steps = len(sent)
    # The first answer's tokens, which in the others are right, wrong or forbidden.
    foresee(monkeypatch, [0] * plain[0][0].prompt_tokens + ids(plain[0]), ())
    monkeypatch.setattr(leasing, "has_better_terms", lambda *_: False)
    ahead = await answers(layer_split=split)
    assert list(map(ids, ahead)) == list(map(ids, plain)) and ahead[0][-1].drafts_accepted
    assert len(sent) - steps == 3 and all(window.lease.masked for window in sent[steps:])
    for events in ahead:
        jsonschema.validate(json.loads(text(events)), SCHEMA)
