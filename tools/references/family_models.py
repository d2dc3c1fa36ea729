"""Tiny random checkpoints of the other families, with the GGUF tensors that each weight becomes.

`make_family_references` records llama.cpp's conversion of each, so a test can write that very file without
it. As in `reference_models`, weights are a hash of their names.
"""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from tools.references.reference_models import END_OF_TEXT, VOCABULARY, noise

_Array = npt.NDArray[Any]
_Config = dict[str, Any]


class Weight(NamedTuple):
    """Values as a checkpoint has them and as a GGUF does, each under its names."""

    saved: dict[str, _Array]
    converted: dict[str, _Array]


def _config(
    name: str, kind: str, width: int, layers: int, heads: tuple[int, int, int], **more: Any
) -> _Config:
    return {
        "architectures": [f"{name}ForCausalLM"],
        "model_type": kind,
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "num_hidden_layers": layers,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0},
        "tie_word_embeddings": False,
        "bos_token_id": END_OF_TEXT,
        "eos_token_id": END_OF_TEXT,
    } | more


_SLIDING, _FULL, _DELTA = "sliding_attention", "full_attention", "linear_attention"
_GLM = {
    "n_routed_experts": 10,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "intermediate_size": 160,
}
_GLM |= {"n_group": 1, "topk_group": 1}
_GEMMA = {
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 10.0,
    "intermediate_size": 96,
    "tie_word_embeddings": True,
    "rope_parameters": {
        _SLIDING: {"rope_type": "default", "rope_theta": 10000.0},
        _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}

# Each is transformers' config.json.
FAMILIES: dict[str, _Config] = {
    "qwen2": _config("Qwen2", "qwen2", 448, 2, (7, 1, 64), intermediate_size=96),
    "qwen3next": _config("Qwen3Next", "qwen3_next", 96, 4, (4, 2, 256), intermediate_size=64)
    | {"layer_types": [_DELTA, _DELTA, _DELTA, _FULL], "linear_conv_kernel_dim": 4}
    | {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    | {"num_experts": 12, "num_experts_per_tok": 4, "moe_intermediate_size": 32, "norm_topk_prob": True}
    | {"shared_expert_intermediate_size": 64}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.25}},
    "gpt-oss": _config("GptOss", "gpt_oss", 160, 4, (16, 2, 64), intermediate_size=96, sliding_window=40)
    | {"layer_types": [_SLIDING, _FULL] * 2, "num_local_experts": 12, "num_experts_per_tok": 4}
    | {
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 150000.0, "factor": 32.0, "truncate": False}
        | {"original_max_position_embeddings": 128, "beta_fast": 32.0, "beta_slow": 1.0}
    },
    # As GLM-4.5-Air, with its draft layer; and as the larger ones, but with every other choice turned too.
    "glm4moe": _config("Glm4Moe", "glm4_moe", 128, 3, (12, 1, 128), **_GLM)
    | {"attention_bias": True, "first_k_dense_replace": 1, "n_shared_experts": 1, "norm_topk_prob": True}
    | {"routed_scaling_factor": 1.0, "partial_rotary_factor": 0.5, "num_nextn_predict_layers": 1},
    "glm4moe-normed": _config("Glm4Moe", "glm4_moe", 96, 4, (6, 2, 128), **_GLM)
    | {"use_qk_norm": True, "first_k_dense_replace": 2, "n_shared_experts": 2, "norm_topk_prob": False}
    | {"routed_scaling_factor": 0.75, "partial_rotary_factor": 0.5},
    "minimax-m2": _config("MiniMaxM2", "minimax_m2", 96, 3, (6, 2, 128), intermediate_size=64, rotary_dim=64)
    | {"num_local_experts": 12, "num_experts_per_tok": 4, "scoring_func": "sigmoid"},
    "gemma4": _config("Gemma4", "gemma4_text", 96, 4, (8, 4, 256), sliding_window=70, **_GEMMA)
    | {"layer_types": [_SLIDING, _FULL, _SLIDING, _FULL], "global_head_dim": 512}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 10, "top_k_experts": 3, "moe_intermediate_size": 64},
    "gemma4-dense": _config("Gemma4", "gemma4_text", 64, 3, (3, 1, 64), sliding_window=17, **_GEMMA)
    | {"layer_types": [_SLIDING, _SLIDING, _FULL], "global_head_dim": 384},
    "mistral": _config("Mistral", "mistral", 128, 2, (2, 1, 64), intermediate_size=96, sliding_window=50),
}


def checkpoint(name: str) -> dict[str, _Array]:
    """The tensors, as the family's checkpoints have them."""
    return {key: values for weight in _weights(FAMILIES[name]) for key, values in weight.saved.items()}


def converted(name: str) -> dict[str, _Array]:
    """The tensors, as llama.cpp's converter writes them."""
    return {key: values for weight in _weights(FAMILIES[name]) for key, values in weight.converted.items()}


def digest(values: _Array) -> str:
    """Tells tensors apart, to bfloat16's precision, so that two libraries' exponentials agree."""
    return hashlib.sha256((values.astype("<f4").ravel().view("<u4") >> 16).tobytes()).hexdigest()[:8]


class _Layer:
    """Makes the weights under one prefix of the checkpoint, and one of the GGUF."""

    def __init__(self, config: _Config, saved: str, converted: str) -> None:
        self.config, self.kind, self.width = config, config["model_type"], config["hidden_size"]
        self.saved, self.converted = saved, converted

    def values(self, name: str, *shape: int, mean: float = 0.0, deviation: float | None = None) -> _Array:
        """By default, a matrix gives results a little larger than its input."""
        return noise(self.saved + name, shape, mean, deviation or 1.5 * shape[-1] ** -0.5)

    def weight(self, saved: dict[str, _Array], converted: dict[str, _Array]) -> Weight:
        return Weight(
            {self.saved + name: values for name, values in saved.items()},
            {self.converted + name: values for name, values in converted.items()},
        )

    def plain(self, saved: str, converted: str, *shape: int, **spread: float) -> Weight:
        values = self.values(saved, *shape, **spread)
        return self.weight({saved: values}, {converted: values})

    def linear(
        self, saved: str, converted: str, rows: int, columns: int, *, bias: bool = False
    ) -> Iterator[Weight]:
        yield self.plain(f"{saved}.weight", f"{converted}.weight", rows, columns)
        if bias:
            yield self.plain(f"{saved}.bias", f"{converted}.bias", rows, deviation=0.5)

    def norm(self, saved: str, converted: str, size: int | None = None, mean: float = 1.0) -> Weight:
        implied = self.kind == "qwen3_next" and "linear_attn" not in saved  # which adds 1 itself
        values = self.values(saved, size or self.width, mean=mean - implied, deviation=0.2 * mean)
        return self.weight({f"{saved}.weight": values}, {f"{converted}.weight": values + implied})


def _weights(config: _Config) -> Iterator[Weight]:
    top, layers = _Layer(config, "", ""), config["num_hidden_layers"]
    table = {"deviation": 4 * top.width**-0.5}
    yield top.plain("model.embed_tokens.weight", "token_embd.weight", VOCABULARY, top.width, **table)
    if not config["tie_word_embeddings"]:
        yield top.plain("lm_head.weight", "output.weight", VOCABULARY, top.width, **table)
    yield top.norm("model.norm", "output_norm")
    if top.kind == "gemma4_text":
        pairs = config["global_head_dim"] // 2
        yield Weight(
            {}, {"rope_freqs.weight": np.where(np.arange(pairs) < pairs // 4, 1, 1e30).astype("<f4")}
        )
    for number in range(layers + config.get("num_nextn_predict_layers", 0)):
        layer = _Layer(config, f"model.layers.{number}.", f"blk.{number}.")
        kind = config["layer_types"][number] if "layer_types" in config else _FULL
        yield layer.norm("input_layernorm", "attn_norm")
        is_llama = layer.kind in ("qwen2", "minimax_m2", "mistral")
        yield layer.norm("post_attention_layernorm", "ffn_norm" if is_llama else "post_attention_norm")
        yield from _delta_net(layer) if kind == _DELTA else _attention(layer, kind)
        yield from _feed_forward(layer, number)
        if number >= layers:
            yield from (layer.norm(name, f"nextn.{name}") for name in ("enorm", "hnorm"))
            yield layer.norm("shared_head.norm", "nextn.shared_head_norm")
            yield from layer.linear("eh_proj", "nextn.eh_proj", top.width, 2 * top.width)
            for saved in "embed_tokens", "shared_head.head":
                name = f"nextn.{saved.replace('.', '_')}.weight"
                yield layer.plain(f"{saved}.weight", name, VOCABULARY, top.width, **table)


def _attention(layer: _Layer, kind: str) -> Iterator[Weight]:
    config = layer.config
    heads, kv_heads, size = config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]
    is_global = layer.kind == "gemma4_text" and kind == _FULL
    if is_global:
        size, kv_heads = config["global_head_dim"], config.get("num_global_key_value_heads", kv_heads)
    rows = {"q": heads * size * (2 if layer.kind == "qwen3_next" else 1), "k": kv_heads * size}
    if not (is_global and config.get("attention_k_eq_v")):
        rows["v"] = rows["k"]
    has_bias = layer.kind in ("qwen2", "gpt_oss") or config.get("attention_bias", False)
    for part, count in rows.items():
        name = f"self_attn.{part}_proj"
        # Sharper attention would make much of the cache's rounding to fp16.
        values = layer.values(f"{name}.weight", count, layer.width, deviation=layer.width**-0.5)
        rotates_neighbours = layer.kind == "mistral" and part != "v"
        order = np.arange(count).reshape(-1, 2, size // 2).swapaxes(1, 2).ravel()
        yield layer.weight(
            {f"{name}.weight": values},
            {f"attn_{part}.weight": values[order] if rotates_neighbours else values},
        )
        if has_bias:
            yield layer.plain(f"{name}.bias", f"attn_{part}.bias", count, deviation=0.5)
    yield from layer.linear(
        "self_attn.o_proj", "attn_output", layer.width, heads * size, bias=layer.kind == "gpt_oss"
    )
    if layer.kind == "gpt_oss":
        yield layer.plain("self_attn.sinks", "attn_sinks.weight", heads, mean=4.0, deviation=1.0)
    if layer.kind in ("qwen3_next", "minimax_m2", "gemma4_text") or config.get("use_qk_norm"):
        sharpness = 1.5 * (
            size**-0.5 if layer.kind == "gemma4_text" else 1
        )  # Gemma does not scale its scores
        for part, mean in ("q", sharpness), ("k", 1.0):
            length = rows[part] if layer.kind == "minimax_m2" else size
            yield layer.norm(f"self_attn.{part}_norm", f"attn_{part}_norm", length, mean)


def _delta_net(layer: _Layer) -> Iterator[Weight]:
    config, width = layer.config, layer.width
    keys, heads, size = (
        config[f"linear_{key}"] for key in ("num_key_heads", "num_value_heads", "key_head_dim")
    )
    fused = layer.values("linear_attn.in_proj_qkvz.weight", 2 * (keys + heads) * size, width)
    *qkv, gate = np.split(
        fused.reshape(keys, -1, width), np.cumsum([size, size, heads // keys * size]), axis=1
    )
    parts = {
        "attn_qkv.weight": np.vstack([part.reshape(-1, width) for part in qkv]),
        "attn_gate.weight": np.vstack([*gate]),
    }
    yield layer.weight({"linear_attn.in_proj_qkvz.weight": fused}, parts)
    yield from layer.linear("linear_attn.in_proj_ba", "ssm_ba", 2 * heads, width)
    taps = layer.values("linear_attn.conv1d.weight", (2 * keys + heads) * size, 1, 4)
    yield layer.weight({"linear_attn.conv1d.weight": taps}, {"ssm_conv1d.weight": taps[:, 0]})
    rates = layer.values("linear_attn.A_log", heads, mean=-1.0, deviation=1.0)
    yield layer.weight({"linear_attn.A_log": rates}, {"ssm_a": -np.exp(rates)})
    yield layer.plain("linear_attn.dt_bias", "ssm_dt.bias", heads, mean=-1.0, deviation=1.0)
    yield layer.norm("linear_attn.norm", "ssm_norm", size)
    yield from layer.linear("linear_attn.out_proj", "ssm_out", width, heads * size)


def _feed_forward(layer: _Layer, number: int) -> Iterator[Weight]:
    config, width = layer.config, layer.width
    count = config.get("num_experts") or config.get("num_local_experts") or config.get("n_routed_experts", 0)
    hidden = config.get("moe_intermediate_size") or config["intermediate_size"]
    if layer.kind == "gemma4_text":
        yield from _gemmas(layer, count, hidden)
    elif not count or number < config.get("first_k_dense_replace", 0):
        yield from _dense(layer, "mlp", "", config["intermediate_size"])
    elif layer.kind == "gpt_oss":
        yield from _with_biases(layer, count, hidden)
    elif layer.kind == "minimax_m2":
        yield from layer.linear("block_sparse_moe.gate", "ffn_gate_inp", count, width)
        yield layer.plain(
            "block_sparse_moe.e_score_correction_bias", "exp_probs_b.bias", count, deviation=0.2
        )
        yield from _experts(layer, "block_sparse_moe", ("w1", "w3", "w2"), count, hidden)
    else:
        yield from layer.linear("mlp.gate", "ffn_gate_inp", count, width)
        yield from _experts(layer, "mlp", ("gate_proj", "up_proj", "down_proj"), count, hidden)
        if layer.kind == "glm4_moe":
            yield layer.plain("mlp.gate.e_score_correction_bias", "exp_probs_b.bias", count, deviation=0.2)
            yield from _dense(layer, "mlp.shared_experts", "_shexp", hidden * config["n_shared_experts"])
        else:
            yield from layer.linear("mlp.shared_expert_gate", "ffn_gate_inp_shexp", 1, width)
            yield from _dense(layer, "mlp.shared_expert", "_shexp", config["shared_expert_intermediate_size"])


def _shapes(width: int, hidden: int) -> dict[str, tuple[int, int]]:
    return {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}


def _dense(layer: _Layer, module: str, suffix: str, hidden: int) -> Iterator[Weight]:
    for part, shape in _shapes(layer.width, hidden).items():
        yield from layer.linear(f"{module}.{part}_proj", f"ffn_{part}{suffix}", *shape)


def _experts(layer: _Layer, module: str, names: tuple[str, ...], count: int, hidden: int) -> Iterator[Weight]:
    for name, (part, shape) in zip(names, _shapes(layer.width, hidden).items(), strict=True):
        values = layer.values(f"{module}.{name}", count, *shape)
        apart = {f"{module}.experts.{expert}.{name}.weight": own for expert, own in enumerate(values)}
        yield layer.weight(apart, {f"ffn_{part}_exps.weight": values})


def _with_biases(layer: _Layer, count: int, hidden: int) -> Iterator[Weight]:
    """gpt-oss's experts, whose gate and up alternate. Their values are large enough to be clamped."""
    width, name = layer.width, "mlp.experts.gate_up_proj"
    yield from layer.linear("mlp.router", "ffn_gate_inp", count, width, bias=True)
    both = layer.values(name, count, 2 * hidden, width, deviation=4 * width**-0.5)
    biases = layer.values(f"{name}_bias", count, 2 * hidden, deviation=1.0)
    parts = {
        f"ffn_{part}_exps.{kind}": values[:, at::2]
        for at, part in enumerate(("gate", "up"))
        for kind, values in (("weight", both), ("bias", biases))
    }
    yield layer.weight({name: both.swapaxes(1, 2), f"{name}_bias": biases}, parts)
    down = layer.values("mlp.experts.down_proj", count, width, hidden, deviation=0.3 * hidden**-0.5)
    yield layer.weight({"mlp.experts.down_proj": down.swapaxes(1, 2)}, {"ffn_down_exps.weight": down})
    yield layer.plain("mlp.experts.down_proj_bias", "ffn_down_exps.bias", count, width, deviation=0.5)


def _gemmas(layer: _Layer, count: int, hidden: int) -> Iterator[Weight]:
    """Its dense block with its norms, and any experts beside that."""
    width = layer.width
    yield from _dense(layer, "mlp", "", layer.config["intermediate_size"])
    yield layer.norm("pre_feedforward_layernorm", "ffn_norm")
    yield layer.norm("post_feedforward_layernorm", "post_ffw_norm", mean=3.0)
    yield layer.plain("layer_scalar", "layer_output_scale.weight", 1, mean=0.4, deviation=0.1)
    if not count:
        return
    for name in "post_{}_1", "pre_{}_2", "post_{}_2":
        yield layer.norm(name.format("feedforward_layernorm"), name.format("ffw_norm"))
    yield layer.plain("router.proj.weight", "ffn_gate_inp.weight", count, width, deviation=1.5)
    yield layer.plain("router.scale", "ffn_gate_inp.scale", width, mean=1.0, deviation=0.3)
    yield layer.plain("router.per_expert_scale", "ffn_down_exps.scale", count, mean=1.0, deviation=0.4)
    yield layer.plain("experts.gate_up_proj", "ffn_gate_up_exps.weight", count, 2 * hidden, width)
    yield layer.plain("experts.down_proj", "ffn_down_exps.weight", count, width, hidden)
