"""Strata against the answers that `tools.references.make_family_references` recorded from transformers."""

import functools
import re
from dataclasses import replace

import gguf
import numpy as np
import pytest

import strata
from strata.models import feed_forward
from strata.weights.gguf_files.model_file import open_model, read_floats
from strata.worker.planning import cache_manager
from tests.support import family_files
from tests.support.answers import greedy
from tests.support.devices import CARDS, DEVICES, slow_on_sims
from tests.support.local_runner import local_runner
from tests.support.reference_files import TOLERANCE, assert_same_answer, log_softmax, recorded
from tools.references.family_models import FAMILIES, checkpoint, digest

pytestmark = pytest.mark.usefixtures("no_fast_kernel_is_set_aside")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return functools.cache(lambda name: family_files.write(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_file_is_the_one_that_llama_cpp_wrote(model, name):
    tensors = open_model(model(name)).tensors
    found = {name: [each.type.name, digest(read_floats(each))] for name, each in tensors.items()}
    assert found == family_files.conversion(name)["tensors"]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("device", slow_on_sims(list(dict.fromkeys([*DEVICES, *CARDS]))))
@pytest.mark.parametrize("name", FAMILIES)
async def test_greedy_ids_and_logits(model, name, device):
    """The last prompt is longer than any sliding window. Its chunks are whole, and then of other sizes."""
    for prefill in (256, 100, 23, 7) if device == DEVICES[0] else (256, 23):
        async with local_runner(model(name), device, prefill=prefill) as local:
            for case in recorded(name)[0]:
                choices = await local.answer(case["prompt"], len(case["greedy"]), top_logprobs=20)
                assert distance(choices[0], case) < TOLERANCE, prefill
                assert [each.token for each in choices] == case["greedy"], prefill
                assert [each.logprob for each in choices] == pytest.approx(case["logprobs"], abs=TOLERANCE)


def distance(choice, case):
    return max(abs(logprob - log_softmax(case)[token]) for token, logprob in choice.top)


def filled(pattern, value):
    """An edit that gives each tensor whose name matches one value throughout."""
    return lambda _, tensors: tensors.update(
        {name: np.full_like(values, value) for name, values in tensors.items() if re.search(pattern, name)}
    )


def with_keys(**changes):
    return lambda keys, _: keys.update({key.replace("__", "."): value for key, value in changes.items()})


# Each turns one part off: by an edit of the file, or by giving a function another value for a keyword.
MUTATIONS = {
    ("qwen2", "biases"): filled(r"attn_.\.bias", 0),
    ("mistral", "window"): with_keys(attention__sliding_window=51),
    ("gpt-oss", "window"): with_keys(attention__sliding_window=41),
    ("gpt-oss", "layers that slide"): with_keys(attention__sliding_window_pattern=4),
    ("gpt-oss", "sinks"): filled("sinks", -99),
    ("gpt-oss", "YaRN's ramp"): with_keys(rope__scaling__yarn_truncate=True),
    **{("gpt-oss", f"{part} bias"): filled(f"{part}.bias", 0) for part in ("gate_inp", "attn_output")},
    **{("gpt-oss", f"{part} bias"): filled(f"{part}_exps.bias", 0) for part in ("gate", "up", "down")},
    ("gpt-oss", "activation"): (feed_forward.Mixture, "__init__", "activation", "SILU"),
    ("glm4moe", "router's bias"): filled("exp_probs_b", 0),
    ("glm4moe", "shared expert"): filled("down_shexp", 0),
    ("glm4moe", "normalised shares"): with_keys(expert_weights_norm=False),
    ("glm4moe", "partial rope"): with_keys(rope__dimension_count=128),
    ("glm4moe-normed", "shares' scale"): with_keys(expert_weights_scale=1.0),
    ("minimax-m2", "router's bias"): filled("exp_probs_b", 0),
    ("minimax-m2", "sigmoids"): (feed_forward, "Scoring", "sigmoids", False),
    ("minimax-m2", "norms of all heads"): filled(r"attn_[qk]_norm", 1),
    ("qwen3next", "order of heads"): (cache_manager, "DeltaRule", "grouped", False),
    ("gemma4", "window"): with_keys(attention__sliding_window=71),
    ("gemma4", "soft cap"): with_keys(final_logit_softcapping=0.0),
    ("gemma4", "sliding rope"): with_keys(rope__freq_base_swa=1e6),
    ("gemma4", "pairs that stand still"): filled("rope_freqs", 1),
    ("gemma4", "router's scale"): filled("gate_inp.scale", 1),
    ("gemma4", "experts' scales"): filled("exps.scale", 1),
    ("gemma4", "layers' scales"): filled("output_scale", 1),
    ("gemma4", "norm of V"): (cache_manager, "rotate_and_store", "norms_values", False),
    ("gemma4", "experts' GELU"): (feed_forward.Mixture, "__init__", "activation", "SILU"),
    ("gemma4-dense", "GELU"): (feed_forward.FeedForward, "__init__", "activation", "SILU"),
}


@pytest.mark.long
@pytest.mark.parametrize(("name", "part"), MUTATIONS)
async def test_a_part_turned_off_fails_the_cases(tmp_path, monkeypatch, name, part):
    edit = MUTATIONS[name, part]
    if not callable(edit):
        owner, attribute, keyword, value = edit
        real, edit = getattr(owner, attribute), None

        def changed(*arguments, **keywords):
            if keyword == "grouped":
                return real(replace(arguments[0], grouped=False), *arguments[1:])
            return real(*arguments, **keywords | {keyword: value})

        monkeypatch.setattr(owner, attribute, changed)
    async with local_runner(family_files.write(tmp_path, name, edit), DEVICES[0]) as local:
        distances = [distance((await local.answer(case["prompt"], 1))[0], case) for case in recorded(name)[0]]
    assert max(distances) > 2 * TOLERANCE


def as_qwen3_nexts_first_files(keys, tensors):
    for name, values in checkpoint("qwen3next").items():
        if layer := re.fullmatch(r"model\.layers\.(\d)\..*in_proj_qkvz.weight", name):
            del tensors[f"blk.{layer[1]}.attn_qkv.weight"], tensors[f"blk.{layer[1]}.attn_gate.weight"]
            tensors[f"blk.{layer[1]}.ssm_in.weight"] = values
    del keys["attention.recurrent_layers"], keys["full_attention_interval"]


def as_gpt_osss_first_files(keys, _):
    for key in "yarn_truncate", "yarn_beta_fast", "yarn_beta_slow":
        del keys[f"rope.scaling.{key}"]


def with_qkv_fused(_, tensors):
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("_q.", f"_{part}.")) for part in "qkv"]
        tensors[name.replace("_q.", "_qkv.")] = np.concatenate(parts)


def with_a_damaged_draft_layer(_, tensors):
    del tensors["blk.3.nextn.hnorm.weight"]


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("qwen3next", as_qwen3_nexts_first_files),
        ("gpt-oss", as_gpt_osss_first_files),
        ("qwen2", with_qkv_fused),
        ("glm4moe", with_a_damaged_draft_layer),
    ],
)
async def test_other_layouts_of_a_file(tmp_path, name, edit):
    path = family_files.write(tmp_path, name, edit)
    async with strata.Engine.open(path, device=DEVICES[0], max_context=256) as engine:
        await assert_same_answer(engine, recorded(name)[0][-1])


@pytest.mark.parametrize("device", slow_on_sims())
async def test_mxfp4_experts_give_what_their_values_do(tmp_path, device):
    """F16 holds them exactly. A quantised product also rounds its inputs to 8 bits."""

    def rounded(_, tensors):
        kind = gguf.GGMLQuantizationType.MXFP4
        for name in [name for name in tensors if name.endswith("_exps.weight")]:
            tensors[name] = gguf.quants.dequantize(gguf.quants.quantize(tensors[name].copy(), kind), kind)

    answers, prompt = [], recorded("gpt-oss")[0][1]["prompt"]
    for kind in "MXFP4", "F16":
        path = family_files.write(tmp_path / kind, "gpt-oss", rounded, family_files.experts_in(kind))
        async with strata.Engine.open(path, device=device, max_context=256, expert_cache=20) as engine:
            answers.append((await greedy(engine, prompt, 1, top_logprobs=1))[0][0])
    assert answers[0].id == answers[1].id
    assert answers[0].logprob == pytest.approx(answers[1].logprob, abs=0.1)
