"""Tiny Hugging Face checkpoints with random weights, named as transformers saves them."""

import json

import numpy as np

from tests.support.vocabulary import CHAT_TEMPLATE, CONTROL_TOKENS, vocabulary

VOCAB, WIDTH, INNER, HEAD, HEADS, KV_HEADS, EXPERTS, LAYERS = 320, 128, 96, 32, 4, 2, 3, 2

_CONFIGS = {
    "llama": {"architectures": ["LlamaForCausalLM"]},
    "mixtral": {"architectures": ["MixtralForCausalLM"], "num_local_experts": EXPERTS},
    "granitemoe": {
        "architectures": ["GraniteMoeForCausalLM"],
        "num_local_experts": EXPERTS,
        "attention_multiplier": 0.125,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.25,
        "logits_scaling": 6.0,
    },
    "qwen3moe": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_experts": EXPERTS,
        "intermediate_size": 160,
        "moe_intermediate_size": INNER,
        "norm_topk_prob": True,
    },
}
KINDS = tuple(_CONFIGS)


def write_checkpoint(folder, kind, **settings):
    """Write config.json, the tokenizer and the weights, and return the weights."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": kind.replace("qwen3moe", "qwen3_moe"),
        "vocab_size": VOCAB,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-5,
        "rope_theta": 50000.0,
        **({} if kind == "llama" else {"num_experts_per_tok": 2}),
    }
    write_json(folder / "config.json", config | _CONFIGS[kind] | settings)
    write_json(folder / "tokenizer.json", tokenizer_json())
    write_json(folder / "tokenizer_config.json", {"eos_token": "<|im_end|>", "chat_template": CHAT_TEMPLATE})
    random = np.random.default_rng(0)
    shapes = _shapes(kind, settings.get("vocab_size", VOCAB))
    weights = {f"{name}.weight": random.standard_normal(shape, np.float32) for name, shape in shapes}
    write_safetensors(folder / "model.safetensors", weights)
    return weights


def write_json(path, value):
    path.write_text(json.dumps(value))


def write_safetensors(path, weights, dtype="F32"):
    """BF16 keeps the upper half of each value. Integers stay as they are."""
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in weights.items():
        start = len(data)
        stored = "I64" if values.dtype == np.int64 else dtype
        if stored == "I64":
            data += values.tobytes()
        elif dtype == "BF16":
            data += (values.view("<u4") >> 16).astype("<u2").tobytes()
        else:
            data += values.astype("<f2" if dtype == "F16" else "<f4").tobytes()
        header[name] = {"dtype": stored, "shape": values.shape, "data_offsets": [start, len(data)]}
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)


def tokenizer_json():
    """Eight tokens short of the model's vocabulary, as real ones often are."""
    tokens, merges = vocabulary(VOCAB - 8)
    ids = {token: index for index, token in enumerate(tokens)}
    added = [{"id": ids.pop(token), "content": token, "special": True} for token in CONTROL_TOKENS]
    return {
        "model": {"type": "BPE", "vocab": ids, "merges": merges},
        "added_tokens": added,
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
    }


def _shapes(kind, vocab):
    yield "model.embed_tokens", (vocab, WIDTH)
    for layer in range(LAYERS):
        yield from ((f"model.layers.{layer}.{name}", shape) for name, shape in _layer_shapes(kind))
    yield "model.norm", (WIDTH,)
    yield "lm_head", (vocab, WIDTH)


def _layer_shapes(kind):
    yield "input_layernorm", (WIDTH,)
    yield "post_attention_layernorm", (WIDTH,)
    yield "self_attn.q_proj", (HEADS * HEAD, WIDTH)
    yield "self_attn.k_proj", (KV_HEADS * HEAD, WIDTH)
    yield "self_attn.v_proj", (KV_HEADS * HEAD, WIDTH)
    yield "self_attn.o_proj", (WIDTH, HEADS * HEAD)
    if kind == "llama":
        yield from _feed_forward("mlp", "gate_proj", "up_proj", "down_proj")
    elif kind == "granitemoe":
        yield "block_sparse_moe.router.layer", (EXPERTS, WIDTH)
        yield "block_sparse_moe.input_linear", (EXPERTS, 2 * INNER, WIDTH)
        yield "block_sparse_moe.output_linear", (EXPERTS, WIDTH, INNER)
    elif kind == "mixtral":
        yield "block_sparse_moe.gate", (EXPERTS, WIDTH)
        for expert in range(EXPERTS):
            yield from _feed_forward(f"block_sparse_moe.experts.{expert}", "w1", "w3", "w2")
    else:
        yield "self_attn.q_norm", (HEAD,)
        yield "self_attn.k_norm", (HEAD,)
        yield "mlp.gate", (EXPERTS, WIDTH)
        for expert in range(EXPERTS):
            yield from _feed_forward(f"mlp.experts.{expert}", "gate_proj", "up_proj", "down_proj")


def _feed_forward(block, gate, up, down):
    yield f"{block}.{gate}", (INNER, WIDTH)
    yield f"{block}.{up}", (INNER, WIDTH)
    yield f"{block}.{down}", (WIDTH, INNER)
