"""Writes a GGUF with Qwen3-30B-A3B's shapes, filled with noise: a mixture whose attention is dense.

    python -m tools.bench.qwen3_shape OUTPUT

It takes 17 GB in Q4_K, has no tokenizer, and is made for 262,144 tokens, as the 2507 release is.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from strata.weights.gguf_files.types import BY_NAME
from strata.weights.gguf_files.writing import Output, write_gguf
from tools.bench.noise import Noise, constant

_LAYERS, _WIDTH, _VOCABULARY = 48, 2048, 151_936
_HEADS, _KV_HEADS, _HEAD_SIZE = 32, 4, 128
_EXPERTS, _HIDDEN = 128, 768

SETTINGS = {
    "block_count": _LAYERS,
    "context_length": 262_144,
    "embedding_length": _WIDTH,
    "attention.head_count": _HEADS,
    "attention.head_count_kv": _KV_HEADS,
    "attention.key_length": _HEAD_SIZE,
    "attention.value_length": _HEAD_SIZE,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e7,
    "expert_count": _EXPERTS,
    "expert_used_count": 8,
    "expert_feed_forward_length": _HIDDEN,
}


def shapes() -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yields each tensor's name and shape, columns first."""
    outside = {"token_embd": (_WIDTH, _VOCABULARY), "output_norm": (_WIDTH,), "output": (_WIDTH, _VOCABULARY)}
    layer = {
        **dict.fromkeys(["attn_norm", "ffn_norm"], (_WIDTH,)),
        **dict.fromkeys(["attn_q_norm", "attn_k_norm"], (_HEAD_SIZE,)),
        "attn_q": (_WIDTH, _HEADS * _HEAD_SIZE),
        **dict.fromkeys(["attn_k", "attn_v"], (_WIDTH, _KV_HEADS * _HEAD_SIZE)),
        "attn_output": (_HEADS * _HEAD_SIZE, _WIDTH),
        "ffn_gate_inp": (_WIDTH, _EXPERTS),
        **dict.fromkeys(["ffn_gate_exps", "ffn_up_exps"], (_WIDTH, _HIDDEN, _EXPERTS)),
        "ffn_down_exps": (_HIDDEN, _WIDTH, _EXPERTS),
    }
    yield from ((f"{name}.weight", shape) for name, shape in outside.items())
    for number in range(_LAYERS):
        yield from ((f"blk.{number}.{name}.weight", shape) for name, shape in layer.items())


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a GGUF of noise with Qwen3-30B-A3B's shapes.")
    parser.add_argument("output", type=Path)
    noise, outputs = Noise(), []
    for name, shape in shapes():
        if len(shape) == 1:
            outputs.append(Output(name, BY_NAME["F32"], shape, constant(shape, 1.0)))
        else:
            kind, size = BY_NAME["Q4_K"], 1.0 if "token_embd" in name else shape[0] ** -0.5
            outputs.append(Output(name, kind, shape, noise.chunks(kind, shape, size)))
    target = parser.parse_args().output
    write_gguf(
        target, "qwen3moe", SETTINGS, outputs, lambda done, total: None, {"tokenizer.ggml.model": "none"}
    )


if __name__ == "__main__":
    main()
