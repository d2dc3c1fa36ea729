"""The settings and tensor shapes of Qwen3.8-Flash-Next's published files, for planning without weights."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

Shapes = dict[str, tuple[int, ...]]  # in GGUF order: the length of a row comes first

VOCABULARY = 248_320
_WIDTH, _STREAMS = 2560, 4 * 2560
_NGRAM_ROWS = [20_000_000 + n for n in (3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171)]


def settings(
    layers: int = 48, experts: int = 512, ngram_rows: Sequence[int] = _NGRAM_ROWS
) -> dict[str, object]:
    """The GGUF keys, without their prefix `qwen4exp.`. `ngram_rows` are those of each head of the table."""
    return {
        "block_count": layers,
        "embedding_length": _WIDTH,
        "context_length": 262_144,
        "embedding_length_per_layer_input": 160,
        "full_attention_interval": 4,
        "attention.head_count": 24,
        "attention.head_count_kv": 2,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.indexer.head_count": 4,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 2048,
        "attention.compress_ratios": np.resize(np.array([0, 0, 0, 4], np.int32), layers),
        "rope.dimension_count": 64,
        "rope.dimension_sections": np.array([11, 11, 10, 0], np.int32),
        "rope.freq_base": 1e7,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 48,
        "ssm.state_size": 128,
        "ssm.inner_size": 6144,
        "ssm.conv_kernel": 4,
        "expert_count": experts,
        "expert_used_count": 10,
        "expert_feed_forward_length": 640,
        "expert_shared_feed_forward_length": 640,
        "hyper_connection.count": 4,
        "hyper_connection.low_rank": 320,
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 8,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": 248_044,
        "ple.layers": np.array([1], np.int32),
        "ple.layer_multipliers": np.array([23703573157769, 20109073645365, 8052911324071], np.uint64),
        "ple.head_vocab_sizes": np.array(ngram_rows, np.uint64),
        "ple.head_offsets": np.array([0, *accumulate(ngram_rows[:-1])], np.uint64),
    }


def shapes(layers: int = 48, experts: int = 512) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The name and shape of each tensor."""
    outside: Shapes = {"token_embd": (_WIDTH, VOCABULARY), "output": (_WIDTH, VOCABULARY)}
    outside |= {"per_layer_token_embd": (160, 320_001_536), **_hyper_connection("output_hc")}
    yield from ((f"{name}.weight", shape) for name, shape in outside.items())
    for layer in range(layers):
        for name, shape in _layer(layer, experts).items():
            yield f"blk.{layer}.{name}" + ("" if name in ("ssm_a", "ssm_dt.bias") else ".weight"), shape


def _hyper_connection(name: str) -> Shapes:
    return {f"{name}_norm": (_STREAMS,), f"{name}_down": (_STREAMS, 320), f"{name}_up": (320, _STREAMS)}


def _layer(layer: int, experts: int) -> Shapes:
    found: Shapes = {"ffn_gate_inp": (_WIDTH, experts), "ffn_gate_inp_shexp": (_WIDTH,)}
    for name in ("hc_attn", "hc_ffn"):
        found |= {**_hyper_connection(name), f"{name}_inject": (_STREAMS, 4)}
    for name, shape in (("gate", (_WIDTH, 640)), ("up", (_WIDTH, 640)), ("down", (640, _WIDTH))):
        found |= {f"ffn_{name}_exps": (*shape, experts), f"ffn_{name}_shexp": shape}
    if layer % 4 == 3:
        rows = {"attn_q": 12288, "attn_k": 512, "attn_v": 512, "indexer.q_proj": 512, "indexer.k_proj": 128}
        found |= {"attn_output": (6144, _WIDTH), "attn_q_norm": (256,), "attn_k_norm": (256,)}
        found |= {"indexer.q_norm": (128,), "indexer.k_norm": (128,)}
    else:
        rows = {"attn_qkv": 10240, "attn_gate": 6144, "ssm_alpha": 48, "ssm_beta": 48}
        found |= {"ssm_out": (6144, _WIDTH), "ssm_conv1d": (4, 10240), "ssm_norm": (128,)}
        found |= {"ssm_a": (48,), "ssm_dt.bias": (48,)}
    if layer == 1:
        rows |= {"ple_key": _STREAMS, "ple_value": _WIDTH}
        found |= {f"ple_norm_{name}": (_STREAMS,) for name in ("key", "query", "conv")}
        found["ple_conv1d"] = (4, _STREAMS)
    return found | {name: (_WIDTH, count) for name, count in rows.items()}
