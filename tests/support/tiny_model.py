"""Writes small random models, with the names and settings that llama.cpp's converter uses."""

import gguf
import numpy as np

from tests.support import vocabulary

VOCABULARY = 320
WIDTH, LAYERS, HEADS, KV_HEADS, HEAD_SIZE, HIDDEN, EXPERTS, CHOSEN = 64, 2, 4, 2, 64, 96, 8, 2


def tensors(architecture):
    """Names and shapes, rows first."""
    yield "token_embd.weight", (VOCABULARY, WIDTH)
    yield "output_norm.weight", (WIDTH,)
    if architecture != "granitemoe":
        yield "output.weight", (VOCABULARY, WIDTH)
    for layer in range(LAYERS):
        shapes = {
            "attn_norm": (WIDTH,),
            "attn_q": (HEADS * HEAD_SIZE, WIDTH),
            "attn_k": (KV_HEADS * HEAD_SIZE, WIDTH),
            "attn_v": (KV_HEADS * HEAD_SIZE, WIDTH),
            "attn_output": (WIDTH, HEADS * HEAD_SIZE),
            "ffn_norm": (WIDTH,),
        }
        if architecture == "qwen3moe":
            shapes |= {"attn_q_norm": (HEAD_SIZE,), "attn_k_norm": (HEAD_SIZE,)}
        dense = {"ffn_gate": (HIDDEN, WIDTH), "ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
        if architecture == "llama":
            shapes |= dense
        else:
            shapes |= {f"{name}_exps": (EXPERTS, *shape) for name, shape in dense.items()}
            shapes["ffn_gate_inp"] = (EXPERTS, WIDTH)
        yield from ((f"blk.{layer}.{name}.weight", shape) for name, shape in shapes.items())


def write(path, architecture="qwen3moe", *, tokenizer=True, seed=0, quant="F16", edit=None):
    """`edit(writer, weights)` may change the settings and the dict of tensors before they are written."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name("tiny")
    writer.add_context_length(512)
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(10000.0)
    if architecture != "llama":
        writer.add_expert_count(EXPERTS)
        writer.add_expert_used_count(CHOSEN)
        writer.add_expert_feed_forward_length(HIDDEN)
    if tokenizer:
        vocabulary.add_tokenizer(writer, VOCABULARY)
    else:
        writer.add_tokenizer_model("none")

    rng = np.random.default_rng(seed)
    weights = {
        name: rng.normal(1, 0.1, shape) if len(shape) == 1 else rng.normal(0, 2 * shape[-1] ** -0.5, shape)
        for name, shape in tensors(architecture)
    }
    if edit:
        edit(writer, weights)
    for name, values in weights.items():
        kind = gguf.GGMLQuantizationType["F32" if values.ndim == 1 or "gate_inp" in name else quant]
        writer.add_tensor(name, gguf.quants.quantize(values.astype(np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
