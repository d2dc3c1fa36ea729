"""The draft layer (MTP), against llama.cpp's guesses and inside an engine."""

import dataclasses
import functools
import math
import os
import sys

import numpy as np
import pytest
from msgspec.structs import replace

import strata
from strata.engine.scheduling.drafts import Drafts
from strata.ops.guesses import greedy_picks
from strata.ops.records import CHOICE
from strata.weights.gguf_files.model_file import open_model
from strata.worker.execution.drafting import Drafter
from strata.worker.messages import (
    PAGE_TOKENS,
    ImageRow,
    ImageRows,
    SampledToken,
    Sampler,
    SampleRequest,
    Segment,
    Window,
)
from tests.support import draft_files, vision_files
from tests.support.answers import answer, greedy
from tests.support.devices import DEVICES, slow_on_sims
from tests.support.local_runner import CONTEXT, local_runner
from tests.support.oracle import choose_drafts_by
from tools.references.reference_models import DRAFT_RECIPES, VOCABULARY, checkpoint
from tools.references.vision_models import VISION_RECIPES

pytestmark = pytest.mark.long

TOLERANCE = 0.02  # as for the models' own logits
PAGES = list(range(CONTEXT // PAGE_TOKENS))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return functools.cache(lambda name: draft_files.write(tmp_path_factory.mktemp(name), name))


async def guesses(
    files, recorded, device, monkeypatch, *, norms_apart=True, queued=False, edit=None, images=None, **more
):
    """For each recorded step, the draft layer's choices. Every decode window has a wrong draft too.

    `edit` returns each segment as it is to be run.
    """
    seen, picks, read = [], greedy_picks(), Drafter._read
    picks["top_count"] = 20
    monkeypatch.setattr("strata.ops.guesses.greedy_picks", lambda: picks)

    def note(drafter, *given):
        (choice,) = np.frombuffer(drafter._view(drafter._programs.chains.choices), CHOICE, 1)
        seen.append(SampledToken(*choice["chosen"].tolist(), choice["top"].tolist()))
        read(drafter, *given)

    monkeypatch.setattr(Drafter, "_read", note)
    settings = {"draft": open_model(files.draft or files.model), "draft_norms_apart": norms_apart, **more}
    text, start, chains = recorded["prompt"] + recorded["greedy"], 0, []
    async with local_runner(files.model, device, settings=settings, spec=8, images=images) as local:
        local.runner._drafter.queues_ahead = queued  # otherwise each round's choice can be looked at
        for step in recorded["steps"]:
            end, wrong = step["known"] - 1, [(text[step["known"] - 1] + 1) % VOCABULARY] * bool(start)
            segment = Segment(
                0,
                start,
                text[start:end] + wrong,
                0,
                PAGES,
                text[max(start - 7, 0) : start],
                drafted=len(wrong),
                ahead=len(step["chain"]),
            )
            picks = [SampleRequest(row, Sampler()) for row in range(end - start - 1, len(segment.tokens))]
            seen.clear()
            segment = edit(segment) if edit else segment
            outcome = await local.runner.run(Window(not start, [segment], picks), lambda: None)
            assert outcome.sampled[0].token == text[end]
            chains.append(outcome.guesses if queued else seen.copy())
            start = end
    return chains


def distance(choice, theirs):
    ours = dict(choice.top)
    return max(abs(ours.get(token, -100) - logprob) for token, logprob in theirs["top"])


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("device", slow_on_sims())
@pytest.mark.parametrize("name", draft_files.RECORDED)
async def test_the_guesses_are_llama_cpp_s(files, name, device, monkeypatch, tmp_path):
    """It had the directory's values as floats. A quantised product also rounds its inputs to 8 bits."""
    recorded = draft_files.recorded(name)
    chains = await guesses(files(name), recorded, device, monkeypatch)
    if files(name).directory:
        ids = [[choice.token for choice in chain] for chain in chains]
        assert ids == [[guess["id"] for guess in step["chain"]] for step in recorded["steps"]]
        floats = draft_files.Files(files(name).model, draft_files.write_for_peer(tmp_path, name).draft)
        chains = await guesses(floats, recorded, device, monkeypatch)
    pairs = [
        pair
        for chain, step in zip(chains, recorded["steps"], strict=True)
        for pair in zip(chain, step["chain"], strict=True)
    ]
    print(f"\n{len(pairs)} guesses within {max(distance(*pair) for pair in pairs):.4f}")
    assert [ours.token for ours, _ in pairs] == [theirs["id"] for _, theirs in pairs]
    assert max(distance(*pair) for pair in pairs) < TOLERANCE


@pytest.mark.parametrize("device", slow_on_sims())
async def test_rounds_that_are_queued_behind_the_window_guess_the_same(files, device, monkeypatch):
    recorded = draft_files.recorded("qwen4exp")
    chains = await guesses(files("qwen4exp"), recorded, device, monkeypatch, queued=True)
    wanted = [[guess["id"] for guess in step["chain"]] for step in recorded["steps"]]
    assert [[token for token, _ in chain] for (chain,) in chains] == wanted


@pytest.mark.parametrize("queued", [False, True])
async def test_it_reads_an_images_rows_and_keeps_its_rope_offset(files, tmp_path, monkeypatch, queued):
    """The prompt is made an image whose rows are its tokens' embeddings. Rope is blind to a shift of all."""
    recorded, shift, own = draft_files.recorded("qwen35"), 1000, files("qwen35")
    mmproj = open_model(
        vision_files.write_mmproj(
            tmp_path, dataclasses.replace(VISION_RECIPES["qwen35"], text=DRAFT_RECIPES["qwen35"])
        )
    )
    embeddings = checkpoint(DRAFT_RECIPES["qwen35"])["model.embed_tokens.weight"].astype("<f4")

    def edit(segment):
        if segment.start:
            return replace(segment, rope_lag=-shift)
        rows = [ImageRow(row, 0, 0, token) for row, token in enumerate(segment.tokens)]
        return replace(segment, tokens=[0] * len(rows), images=ImageRows([shift + r.row for r in rows], rows))

    with (tmp_path / "rows").open("w+b", buffering=0) as file:
        file.write(embeddings.tobytes())
        options = {"queued": queued, "edit": edit, "images": file.fileno(), "mmproj": mmproj}
        chains = await guesses(own, recorded, DEVICES[0], monkeypatch, **options)
    for chain, step in zip(chains, recorded["steps"], strict=True):
        if queued:
            assert [token for token, _ in chain[0]] == [guess["id"] for guess in step["chain"]]
        else:
            assert max(map(distance, chain, step["chain"])) < TOLERANCE


@pytest.mark.parametrize("device", slow_on_sims())
async def test_a_reduced_vocabulary_guesses_llama_cpp_s_best_token_within_it(files, device, monkeypatch):
    recorded, size = draft_files.recorded("qwen4exp"), VOCABULARY // 32 * 16
    ids = np.random.default_rng(0).permutation(VOCABULARY)[:size].astype("<u4")
    monkeypatch.setattr(sys.modules[__name__], "Window", functools.partial(Window, vocabulary=ids.tobytes()))
    chains = await guesses(
        files("qwen4exp"), recorded, device, monkeypatch, queued=True, draft_vocabulary=size
    )
    wanted = [
        next(token for token, _ in step["chain"][0]["top"] if token in ids) for step in recorded["steps"]
    ]
    assert (
        [chain[0][0] for (chain,) in chains]
        == wanted
        != [step["chain"][0]["id"] for step in recorded["steps"]]
    )


async def test_one_norm_over_all_streams_is_a_difference_that_would_show(files, monkeypatch):
    recorded = draft_files.recorded("qwen4exp")
    chains = await guesses(files("qwen4exp"), recorded, DEVICES[0], monkeypatch, norms_apart=False)
    firsts = zip(chains, recorded["steps"], strict=True)
    assert max(distance(chain[0], step["chain"][0]) for chain, step in firsts) > TOLERANCE


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen35moe", {}),
        ("qwen4exp-shared", {"expert_cache": 24}),
        ("qwen4exp-directory", {"layer_split": 3}),
    ],
    ids=["the model's own", "a GGUF whose experts are streamed", "upstream's directory on a split"],
)
async def test_an_engine_drafts_from_it_and_answers_the_same(files, name, options, monkeypatch):
    """Random weights guess badly, so every guess is given a row."""
    monkeypatch.setattr(Drafts, "depth", lambda *_: 3)
    choose_drafts_by(monkeypatch, all_of_the_layer_s)
    files, prompt = files(name), draft_files.recorded(name)["prompt"]
    options = {"device": DEVICES[0], "max_context": 256} | options
    async with strata.Engine.open(files.model, mtp=False, **options) as engine:
        expected, done = await answer(engine, prompt, 70, seed=1)
        experts = engine.info.memory.experts
    assert done.drafts_proposed == 0
    async with strata.Engine.open(
        files.model, mtp=files.directory or files.draft or True, **options
    ) as engine:
        tokens, done = await answer(engine, prompt, 70, seed=1)
        assert engine.info.memory.experts > experts
    assert tokens == expected
    assert done.drafts_proposed > 150


async def test_a_chain_ends_at_a_guess_that_is_too_unlikely(files, monkeypatch):
    monkeypatch.setattr(Drafts, "depth", lambda *_: 3)
    choose_drafts_by(monkeypatch, all_of_the_layer_s)
    prompt, proposed = draft_files.recorded("qwen35")["prompt"], []
    for least in (0, 0.3, 1):
        async with strata.Engine.open(files("qwen35").model, device=DEVICES[0], spec_min_p=least) as engine:
            proposed.append((await greedy(engine, prompt, 30))[1].drafts_proposed)
    assert proposed[0] > proposed[1] > proposed[2] == 0


@pytest.mark.parametrize("options", [{}, {"expert_cache": 24}], ids=["resident", "streamed"])
@pytest.mark.parametrize("spoiled", ["eh_proj", "attn_v", "ffn_gate_inp.", "ffn_down_exps"])
async def test_a_draft_layer_that_gives_nan_is_set_aside_and_changes_no_answer(
    tmp_path, monkeypatch, caplog, spoiled, options
):
    def spoil(keys, tensors):
        (name,) = (name for name in tensors if spoiled in name)
        tensors[name] = tensors[name] * math.nan

    monkeypatch.setattr(Drafts, "depth", deep_while_there_is_a_layer)
    files, prompt = draft_files.write_shared(tmp_path, edit=spoil), draft_files.recorded("qwen4exp")["prompt"]
    options = {"device": DEVICES[0], "max_context": 256} | options
    async with strata.Engine.open(files.model, mtp=False, **options) as engine:
        expected, _ = await answer(engine, prompt, 30, seed=1)
    async with strata.Engine.open(files.model, mtp=files.draft, **options) as engine:
        for _ in range(2):
            tokens, _ = await answer(engine, prompt, 30, seed=1)
            assert [token.id for token in tokens] == [token.id for token in expected]
        assert engine.status.restarts == 0
    assert caplog.text.count("the draft layer is set aside") == 1


async def test_a_draft_file_that_can_no_longer_be_read_fails_no_request(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Drafts, "depth", deep_while_there_is_a_layer)
    files, prompt = draft_files.write_shared(tmp_path), draft_files.recorded("qwen4exp")["prompt"]
    options = {"device": "cpu", "max_context": 256, "expert_cache": 24, "conversation_cache_mib": 0}
    async with strata.Engine.open(files.model, mtp=files.draft, **options) as engine:
        expected, _ = await answer(engine, prompt, 30, seed=1)
        os.truncate(files.draft, 4096)
        tokens, _ = await answer(engine, prompt, 30, seed=1)
        assert (tokens, engine.status.restarts) == (expected, 0)
    (warning,) = (message for message in caplog.messages if "the draft layer is set aside" in message)
    assert str(files.draft) in warning


def deep_while_there_is_a_layer(drafts, *arguments, depth=Drafts.depth):
    """Random weights guess so badly that the layer would soon be asked only now and then."""
    return 3 if drafts._has_layer else depth(drafts, *arguments)


def all_of_the_layer_s(_, requests, limits, rows, spare):
    chains = [request.chains[1] if request.chains else [] for request in requests]
    return [[guess.token for guess in chain[:limit]] for chain, limit in zip(chains, limits, strict=True)]
