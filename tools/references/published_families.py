"""The keys, tensors and types of one published GGUF file of each family, with no weights behind them.

Keys, and how many tensors have each type, are from llama.cpp's logs of loading those files, in public bug
reports. The logs do not say which tensor has which type: that follows the quantiser's rules, and gives the
logs' counts and sizes.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from strata.weights.gguf_files.model_file import ModelFile, header_only

Shapes = dict[str, tuple[int, ...]]  # in GGUF order. A name without a suffix is a weight's


@dataclass(frozen=True)
class Layout:
    """One published model."""

    architecture: str
    keys: Mapping[str, Any]
    outside: Shapes
    layer: Callable[[int], Shapes]
    types: Mapping[str, str]  # a matrix has the type of the first pattern that is found in its name
    shards: int

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...], str]]:
        """Yields each tensor's name, shape and type."""
        shapes = dict(self.outside)
        for layer in range(self.keys["block_count"]):
            shapes |= {f"blk.{layer}.{name}": shape for name, shape in self.layer(layer).items()}
        for stem, shape in shapes.items():
            name = stem if stem.endswith((".bias", ".scale", "ssm_a")) else f"{stem}.weight"
            kind = next(kind for pattern, kind in self.types.items() if re.search(pattern, name))
            is_exact = len(shape) == 1 or re.search(r"\.bias|gate_inp\.|conv1d", name)
            yield name, shape, "F32" if is_exact else kind

    def header(self, layers: int) -> ModelFile:
        """The first layers, without a draft layer or the rope's factors, whose values a plan would read."""
        keys = {
            key: each[:layers] if isinstance(each, np.ndarray) else each for key, each in self.keys.items()
        }
        keys.pop("nextn_predict_layers", None)
        short = replace(self, keys=keys | {"block_count": layers})
        tensors = (each for each in short.tensors() if each[0] != "rope_freqs.weight")
        return header_only(self.architecture, short.keys, tensors)


def _keys(
    layers: int, context: int, width: int, heads: tuple[int, Any, int], **others: Any
) -> dict[str, Any]:
    """`heads` has their count, that of K and V, and their size. Two underscores in a name are a dot."""
    return {
        "block_count": layers,
        "context_length": context,
        "embedding_length": width,
        "attention.head_count": heads[0],
        "attention.head_count_kv": heads[1],
        "attention.key_length": heads[2],
        "attention.value_length": heads[2],
        "attention.layer_norm_rms_epsilon": 1e-6,
    } | {name.replace("__", "."): value for name, value in others.items()}


def _vectors(size: int, *names: str) -> Shapes:
    return dict.fromkeys(names, (size,))


def _ends(width: int, vocabulary: int) -> Shapes:
    return {"token_embd": (width, vocabulary), "output_norm": (width,), "output": (width, vocabulary)}


def _attention(width: int, queries: int, keys: int, *, biased: bool = False) -> Shapes:
    outputs = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
    biases: Shapes = {f"{name}.bias": (size,) for name, size in outputs.items() if biased}
    return {
        **{name: (width, size) for name, size in outputs.items()},
        "attn_output": (queries, width),
        **biases,
    }


def _feed_forward(width: int, hidden: int, suffix: str = "", *count: int) -> Shapes:
    return {
        f"ffn_gate{suffix}": (width, hidden, *count),
        f"ffn_up{suffix}": (width, hidden, *count),
        f"ffn_down{suffix}": (hidden, width, *count),
    }


def _mixture(width: int, hidden: int, count: int) -> Shapes:
    return {"ffn_gate_inp": (width, count), **_feed_forward(width, hidden, "_exps", count)}


def _gpt_oss_layer(layer: int) -> Shapes:
    return {
        **_vectors(2880, "attn_norm", "post_attention_norm", "attn_output.bias"),
        **_attention(2880, 4096, 512, biased=True),
        **_mixture(2880, 2880, 128),
        **{f"ffn_{part}_exps.bias": (2880, 128) for part in ("gate", "up", "down")},
        "attn_sinks": (64,),
        "ffn_gate_inp.bias": (128,),
    }


def _glm_layer(layer: int) -> Shapes:
    shapes = _vectors(4096, "attn_norm", "post_attention_norm") | _attention(4096, 12_288, 1024, biased=True)
    if layer == 0:
        return shapes | _feed_forward(4096, 10_944)
    shapes |= _mixture(4096, 1408, 128) | _feed_forward(4096, 1408, "_shexp") | {"exp_probs_b.bias": (128,)}
    if layer == 46:  # the draft layer
        shapes |= _vectors(4096, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
        shapes |= dict.fromkeys(["nextn.embed_tokens", "nextn.shared_head_head"], (4096, 151_552))
        shapes["nextn.eh_proj"] = (8192, 4096)
    return shapes


def _minimax_layer(layer: int) -> Shapes:
    return {
        **_vectors(3072, "attn_norm", "ffn_norm"),
        **_attention(3072, 6144, 1024),
        **_mixture(3072, 1536, 256),
        "attn_q_norm": (6144,),
        "attn_k_norm": (1024,),
        "exp_probs_b.bias": (256,),
    }


def _qwen3_next_layer(layer: int) -> Shapes:
    shapes = {
        **_vectors(2048, "attn_norm", "post_attention_norm"),
        **_mixture(2048, 512, 512),
        **_feed_forward(2048, 512, "_shexp"),
        "ffn_gate_inp_shexp": (2048, 1),
    }
    if layer % 4 == 3:  # Q has a gate beside each head
        norms = _vectors(256, "attn_q_norm", "attn_k_norm")
        return shapes | norms | _attention(2048, 4096, 512) | {"attn_q": (2048, 8192)}
    return {
        **shapes,
        **_vectors(32, "ssm_a", "ssm_dt.bias"),
        "ssm_in": (2048, 12_288),
        "ssm_ba": (2048, 64),
        "ssm_conv1d": (4, 8192),
        "ssm_norm": (128,),
        "ssm_out": (4096, 2048),
    }


_GEMMA_SLIDES = np.arange(30) % 6 != 5


def _gemma_layer(layer: int) -> Shapes:
    size, kv_heads = (256, 8) if _GEMMA_SLIDES[layer] else (512, 2)
    shapes = {
        **_vectors(2816, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"),
        **_vectors(2816, "post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2", "ffn_gate_inp.scale"),
        **_vectors(size, "attn_q_norm", "attn_k_norm"),
        **_attention(2816, 16 * size, kv_heads * size),
        **_feed_forward(2816, 2112),
        "ffn_gate_inp": (2816, 128),
        "ffn_gate_up_exps": (2816, 2 * 704, 128),
        "ffn_down_exps": (704, 2816, 128),
        "ffn_down_exps.scale": (128,),
        "layer_output_scale": (1,),
    }
    if not _GEMMA_SLIDES[layer]:
        del shapes["attn_v"]
    return shapes


# Q4_K_M gives more bits to the first and last eighth of the layers, and to every third between them.
_FAVOURED = "|".join(str(layer) for layer in range(48) if not 6 <= layer < 42 or layer % 3 == 2)

# fmt: off
LAYOUTS = {
    # ggml-org/llama.cpp#15253
    "gpt-oss-120b": Layout(
        "gpt-oss",
        _keys(
            36, 131_072, 2880, (64, 8, 64), feed_forward_length=2880, expert_feed_forward_length=2880,
            expert_count=128, expert_used_count=4, attention__sliding_window=128,
            attention__layer_norm_rms_epsilon=1e-5, rope__freq_base=150_000.0, rope__scaling__type="yarn",
            rope__scaling__factor=32.0, rope__scaling__original_context_length=4096,
        ),
        _ends(2880, 201_088), _gpt_oss_layer, {"_exps": "MXFP4", "": "Q8_0"}, shards=2,
    ),
    # ggml-org/llama.cpp#14939, with the types of ggml-org's Q4_K_M, from ggml-org/convert#24
    "GLM-4.5-Air": Layout(
        "glm4moe",
        _keys(
            47, 131_072, 4096, (96, 8, 128), feed_forward_length=10_944, expert_feed_forward_length=1408,
            expert_count=128, expert_used_count=8, expert_shared_count=1, leading_dense_block_count=1,
            expert_gating_func=2, expert_weights_scale=1.0, expert_weights_norm=True, nextn_predict_layers=1,
            attention__layer_norm_rms_epsilon=1e-5, rope__freq_base=1e6, rope__dimension_count=64,
        ),
        _ends(4096, 151_552), _glm_layer,
        {"^output": "Q6_K", "down_exps": "Q4_0", "token_embd|shexp|attn_|down": "Q8_0", "": "Q4_K"}, shards=2,
    ),
    # Unsloth's UD-IQ3_S
    "MiniMax-M2.7": Layout(
        "minimax-m2",
        _keys(
            62, 196_608, 3072, (48, 8, 128), feed_forward_length=1536, expert_feed_forward_length=1536,
            expert_count=256, expert_used_count=8, expert_gating_func=2, rope__freq_base=5e6,
            rope__dimension_count=64,
        ),
        _ends(3072, 200_064), _minimax_layer, {"down_exps": "IQ3_S", "_exps": "IQ2_S", "": "Q6_K"}, shards=3,
    ),
    # The types are those of Qwen3-Next's Q4_K_M, which has the same tensors: lmstudio-bug-tracker#1266
    "Qwen3-Coder-Next": Layout(
        "qwen3next",
        _keys(
            48, 262_144, 2048, (16, 2, 256), feed_forward_length=5120, expert_feed_forward_length=512,
            expert_shared_feed_forward_length=512, expert_count=512, expert_used_count=10,
            rope__freq_base=5e6, rope__dimension_count=64, ssm__conv_kernel=4, ssm__state_size=128,
            ssm__group_count=16, ssm__time_step_rank=32, ssm__inner_size=4096,
        ),
        _ends(2048, 151_936), _qwen3_next_layer,
        {rf"^output|\.({_FAVOURED})\.(ffn_down|attn_v)": "Q6_K", "inp_shexp": "F16", "": "Q4_K"}, shards=4,
    ),
    # Unsloth's UD-Q5_K_M
    "gemma-4-26B-A4B": Layout(
        "gemma4",
        _keys(
            30, 262_144, 2816, (16, np.where(_GEMMA_SLIDES, 8, 2).astype(np.int32), 512),
            feed_forward_length=2112, expert_feed_forward_length=704, expert_count=128, expert_used_count=8,
            final_logit_softcapping=30.0, embedding_length_per_layer_input=0, attention__shared_kv_layers=0,
            attention__sliding_window=1024, attention__sliding_window_pattern=_GEMMA_SLIDES,
            attention__key_length_swa=256, attention__value_length_swa=256, rope__freq_base=1e6,
            rope__freq_base_swa=1e4, rope__dimension_count=512, rope__dimension_count_swa=256,
        ),
        {"token_embd": (2816, 262_144), "output_norm": (2816,), "rope_freqs": (256,)}, _gemma_layer,
        {"gate_up_exps": "Q5_K", "": "Q8_0"}, shards=1,
    ),
}
# fmt: on
