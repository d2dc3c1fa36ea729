"""Writes the checkpoints of `tools.references.reference_models` as llama.cpp's converter would."""

import json
import re

import gguf
import numpy as np
import pytest

from tests.support import vocabulary
from tests.support.answers import greedy
from tools.references.reference_models import (
    ANSWERS,
    DELTA,
    VOCABULARY,
    checkpoint,
    draft_checkpoint,
    ngram_constants,
)

# The logits' deviation is 2 to 4. The weights are exact, so what is left is the KV cache's fp16.
TOLERANCE = 0.02

_MIXER = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
_PARTS = ("gate", "up", "down")
# Without `model.` or a layer's prefix, and without `.weight`.
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"hyper_connection_mixer.{theirs}": f"output_hc_{ours}" for theirs, ours in _MIXER.items()},
    **{
        f"{module}_hyper_connection.{theirs}": f"hc_{block}_{ours}"
        for module, block in [("attn", "attn"), ("mlp", "ffn")]
        for theirs, ours in (_MIXER | {"block_inject_weight": "inject"}).items()
    },
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"self_attn.indexer.{part}_layernorm": f"indexer.{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in _PARTS},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in _PARTS},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.down_proj": "ffn_down_exps",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.output_linear": "ffn_down_exps",
    **{f"ple.{part}_proj": f"ple_{part}" for part in ("key", "value")},
    **{f"ple.{part}": f"ple_{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
    "mtp.embed_tokens": "nextn.embed_tokens",
    "mtp.lm_head": "nextn.shared_head_head",
    **{f"mtp.fc_{part}": f"nextn.fc_{part}" for part in ("embedding", "hidden")},
    **{f"mtp.hyper_connection_mixer.{theirs}": f"nextn.hc_head_{ours}" for theirs, ours in _MIXER.items()},
}
_MERGED = {
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_FUSED = {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"), "attn_qkv": ("attn_q", "attn_k", "attn_v")}
_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention.scale",
    "logits_scaling": "logit_scale",
    "full_attention_interval": "full_attention_interval",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_key_head_dim": "ssm.state_size",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "mtp_num_hidden_layers": "nextn_predict_layers",
    "hc_count": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
}


def recorded(name):
    """Transformers' cases for a recipe, and its answers to the last one's prompt under each mutation."""
    cases = json.loads((ANSWERS / f"{name}.json").read_text())["cases"]
    mutated = {case["mutation"]: case for case in cases if case["mutation"]}
    return [case for case in cases if not case["mutation"]], mutated


def log_softmax(case):
    return np.array(case["last_logits"]) - np.logaddexp.reduce(case["last_logits"])


def distance(token, case):
    """Between the first new token's best log-probabilities and the recorded ones."""
    return max(abs(top.logprob - log_softmax(case)[top.id]) for top in token.top_logprobs)


async def assert_same_answer(engine, case):
    tokens, _ = await greedy(engine, case["prompt"], len(case["greedy"]), top_logprobs=20)
    label = f"a prompt of {len(case['prompt'])}"
    assert distance(tokens[0], case) < TOLERANCE, label
    assert [token.id for token in tokens] == case["greedy"], label
    assert [token.logprob for token in tokens] == pytest.approx(case["logprobs"], abs=TOLERANCE), label


def write(folder, recipe, edit=None, matrices=np.float16, **tokenizer):
    """Returns the first file. `edit(keys, tensors)` may change both dicts before they are written."""
    keys, tensors = _keys(recipe), _tensors(recipe, checkpoint(recipe))
    if edit:
        edit(keys, tensors)
    folder.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(
        folder / "model.gguf", recipe.architecture, split_max_tensors=recipe.tensors_per_shard
    )
    add_keys(writer, keys)
    vocabulary.add_tokenizer(writer, VOCABULARY, **tokenizer)
    for name, values in tensors.items():
        exact = values.ndim == 1 or "gate_inp" in name or "ssm_conv1d" in name
        writer.add_tensor(name, np.ascontiguousarray(values, np.float32 if exact else matrices))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(folder.glob("model*.gguf"))


def draft_layer(recipe):
    """The keys and tensors of a file that holds the draft layer alone."""
    keys = _keys(recipe.but(ple_layer_ids=[]))
    if "mtp_num_experts" in recipe.config:
        keys["expert_count"] = recipe.config["mtp_num_experts"]
    return keys, _tensors(recipe, draft_checkpoint(recipe))


def add_keys(writer, keys):
    """Under the architecture's prefix. Arrays are numpy's, and keep their type."""
    for key, value in keys.items():
        name, types = f"{writer.arch}.{key}", gguf.GGUFValueType
        if isinstance(value, np.ndarray):
            writer.add_key_value(name, value.tolist(), types.ARRAY, types[value.dtype.name.upper()])
        else:
            writer.add_key_value(name, value, types.UINT32 if type(value) is int else types.get_type(value))


def _keys(recipe):
    config, rope = recipe.config, recipe.config["rope_parameters"]
    keys = {ours: config[theirs] for theirs, ours in _KEYS.items() if theirs in config}
    drafts = config.get("mtp_num_hidden_layers", 0)
    keys["block_count"] = config["num_hidden_layers"] + drafts
    if recipe.architecture != "granitemoe":
        keys["attention.key_length"] = keys["attention.value_length"] = config["head_dim"]
    keys["rope.freq_base"] = rope["rope_theta"]
    if rope["rope_type"] != "default":
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if not recipe.hybrid:
        return keys

    recurrent = np.array([kind == DELTA for kind in config["layer_types"]] + [False] * drafts)
    # Published files differ on whether they list the layers, so we do only where it matters.
    if drafts or any(recurrent != (np.arange(1, len(recurrent) + 1) % config["full_attention_interval"] > 0)):
        keys["attention.recurrent_layers"] = recurrent
    keys["rope.dimension_count"] = int(config["head_dim"] * rope["partial_rotary_factor"])
    keys["rope.dimension_sections"] = np.int32([*rope["mrope_section"], 0])
    keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    if recipe.architecture == "qwen4exp":
        keys["attention.compress_ratios"] = np.int32(~recurrent * config["indexer_compress_ratio"])
        keys["attention.compress_ratios"][config["num_hidden_layers"] :] = 0  # as in the published draft
    if config.get("ple_layer_ids"):
        constants = ngram_constants(config)
        keys |= {
            "ple.layers": np.int32(config["ple_layer_ids"]) - 1,
            "ple.ngram_size": config["ngram_size"],
            "ple.heads_per_ngram": config["heads_per_ngram"],
            "ple.conv_kernel": config["ple_conv_kernel_size"],
            "ple.eos_token_id": config["eos_token_id"],
            "ple.layer_multipliers": np.uint64(constants["layer_multipliers"]),
            "ple.head_vocab_sizes": np.uint64(constants["ngram_heads_vocab_sizes"]),
            "ple.head_offsets": np.uint64(constants["ngram_heads_offsets"]),
            "embedding_length_per_layer_input": config["hidden_size"] // (2 * config["heads_per_ngram"]),
        }
    return keys


def _tensors(recipe, weights):
    layers = recipe.config["num_hidden_layers"]
    blocks = {}  # by prefix
    for name, values in weights.items():
        if ".ple_embedding." in name:
            continue
        layer, part = re.fullmatch(r"(?:\w+\.layers\.(\d+)\.|model\.)?(.*?)(?:\.weight)?", name).groups()
        prefix = f"blk.{layers}." if name.startswith("mtp.") else f"blk.{layer}." if layer else ""
        blocks.setdefault(prefix, {}).update(_convert(recipe, part, values))
    if shards := [values for name, values in weights.items() if ".ngram_embedding." in name]:
        blocks[""]["per_layer_token_embd"] = np.concatenate(shards)

    joins = (_MERGED if recipe.merged else {}) | (_FUSED if recipe.fused else {})
    for block in blocks.values():
        if "nextn.fc_hidden" in block:
            block["nextn.eh_proj"] = np.hstack(
                [block.pop("nextn.fc_embedding"), block.pop("nextn.fc_hidden")]
            )
        for whole, parts in joins.items():
            if all(part in block for part in parts):
                block[whole] = np.concatenate([block.pop(part) for part in parts], axis=-2)
    return {
        prefix + name + ("" if name in ("ssm_a", "ssm_dt.bias") else ".weight"): values
        for prefix, block in blocks.items()
        for name, values in block.items()
    }


def _convert(recipe, part, values):
    """The GGUF tensors that one of the checkpoint's becomes."""
    config = recipe.config
    if part.endswith(("gate_up_proj", "input_linear")):
        return dict(zip(("ffn_gate_exps", "ffn_up_exps"), np.split(values, 2, axis=1), strict=True))
    if part.endswith("index_qk_proj"):
        queries, key = np.split(values, [-config["indexer_head_dim"]])
        return {"indexer.q_proj": queries, "indexer.k_proj": key}

    name = _NAMES[part]
    if "conv1d" in name:
        values = values[:, 0]
    if name == "ssm_a":
        values = -np.exp(values)
    if part.startswith("linear_attn.") and name != "ssm_norm":
        values = _reorder_value_heads(config, name, values)
    elif recipe.hybrid and "norm" in name and name != "ssm_norm":
        values = values + 1
    elif recipe.architecture in ("llama", "granitemoe") and name in ("attn_q", "attn_k"):
        values = _transposed(values, 2, config["head_dim"] // 2, 1)
    return {"post_attention_norm" if recipe.hybrid and name == "ffn_norm" else name: values}


def _reorder_value_heads(config, name, values):
    """Head r of key head g's group moves to r * (key heads) + g."""
    groups, size = config["linear_num_key_heads"], config["linear_key_head_dim"]
    members = config["linear_num_value_heads"] // groups
    if name == "ssm_out":
        return _transposed(values.T, groups, members, size).T
    if name in ("attn_qkv", "ssm_conv1d"):
        queries_and_keys, rest = np.split(values, [2 * groups * size])
        return np.concatenate([queries_and_keys, _transposed(rest, groups, members, size)])
    return _transposed(values, groups, members, size if name == "attn_gate" else 1)


def _transposed(values, outer, inner, run):
    """Rows in the order [..., outer, inner, run] go to [..., inner, outer, run]."""
    return values[np.arange(len(values)).reshape(-1, outer, inner, run).swapaxes(1, 2).ravel()]
