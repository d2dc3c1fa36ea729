"""Tiny random checkpoints, from which `make_references` records answers and the tests write GGUF files.

Weights are a hash of their names, so they are the same under every version of every library.
"""

import hashlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

ANSWERS = Path(__file__).parents[2] / "tests/references/answers"
VOCABULARY = 328
END_OF_TEXT = VOCABULARY - 3  # cuts n-grams; the end of a turn is another token
DELTA, ATTENTION = "linear_attention", "full_attention"

_Shapes = Iterator[tuple[str, tuple[int, ...]]]


@dataclass(frozen=True)
class Recipe:
    """The configuration and seed of one tiny model."""

    architecture: str  # GGUF's name
    config: dict[str, Any]  # transformers' config.json
    prompts: tuple[int, ...] = (1, 19, 71)  # their lengths
    merged: bool = False  # as the converter now joins projections of one input
    fused: bool = False  # as with its --fuse-gate-up-exps and --fuse-qkv
    tensors_per_shard: int = 0  # 0: one file

    def but(self, **config: Any) -> "Recipe":
        """Returns a copy with some keys of its configuration changed."""
        return replace(self, config=self.config | config)

    @property
    def hybrid(self) -> bool:
        return "layer_types" in self.config


def _config(name: str, kind: str, width: int, layers: int, heads: tuple[int, int, int]) -> dict[str, Any]:
    return {
        "architectures": [f"{name}ForCausalLM"],
        "model_type": kind,
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "num_hidden_layers": layers,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0},
        "tie_word_embeddings": False,
        "eos_token_id": END_OF_TEXT,
    }


def _hybrid(
    name: str, kind: str, width: int, layers: str, heads: tuple[int, int], delta: tuple[int, int], **rope: Any
) -> dict[str, Any]:
    """Makes the configuration of a hybrid model.

    `layers` has a D for each delta net and an A for each attention.
    """
    rotary = {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
    return _config(name, kind, width, len(layers), (*heads, 256)) | {
        "layer_types": [{"D": DELTA, "A": ATTENTION}[letter] for letter in layers],
        "full_attention_interval": layers.index("A") + 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, **rotary, **rope},
        "linear_num_key_heads": delta[0],
        "linear_num_value_heads": delta[1],
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }


def _experts(count: int, chosen: int, hidden: int, shared: int = 0) -> dict[str, Any]:
    routed = {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": hidden}
    return routed | ({"shared_expert_intermediate_size": shared} if shared else {"norm_topk_prob": True})


def _flash(rank: int, top_k: int, heads_per_ngram: int) -> dict[str, Any]:
    return {
        "output_gate_type": "sigmoid",
        "hc_count": 4,
        "hc_lowrank": rank,
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_compress_ratio": 4,
        "indexer_budget": top_k,
        "ple_layer_ids": [2],  # counted from 1
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": heads_per_ngram,
        "ngram_vocab_size_base": 200,
        "make_ngram_vocab_size_divisible_by": 128,
        "split_ngram_parts": 2,
    }


_FLASH, _QWEN35 = ("Qwen4Exp", "qwen4_exp_text"), ("Qwen3_5", "qwen3_5_text")
_YARN: dict[str, Any] = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
_TIED = {"tie_word_embeddings": True}

RECIPES = {
    "qwen4exp-merged": Recipe(
        "qwen4exp",
        _hybrid(*_FLASH, 192, "DDADDA", (6, 2), (2, 6)) | _experts(12, 4, 96, 32) | _flash(64, 32, 3),
        merged=True,
        fused=True,
    ),
    # No interval gives these layers.
    "qwen4exp-separate": Recipe(
        "qwen4exp",
        _hybrid(*_FLASH, 64, "DDAAD", (3, 1), (1, 3), **_YARN)
        | _experts(6, 2, 32, 96)
        | _flash(96, 40, 1)
        | _TIED,
        tensors_per_shard=50,
    ),
    # Just past 2,051 tokens the cut falls among the scores that are exactly 0. With attention last,
    # what those positions select reaches no answer.
    "qwen4exp-real-heads": Recipe(
        "qwen4exp",
        _hybrid(*_FLASH, 512, "DDA", (24, 2), (16, 48)) | _experts(16, 10, 32, 32) | _flash(320, 2048, 8),
        prompts=(19, 2901),
    ),
    "qwen35moe": Recipe(
        "qwen35moe",
        _hybrid("Qwen3_5Moe", "qwen3_5_moe_text", 96, "DADA", (6, 2), (2, 6)) | _experts(12, 4, 32, 96),
    ),
    "qwen35": Recipe(
        "qwen35",
        _hybrid(*_QWEN35, 96, "DDDA", (3, 1), (2, 2)) | {"intermediate_size": 160} | _TIED,
        merged=True,
    ),
    "qwen35-mtp": Recipe(
        "qwen35",
        _hybrid(*_QWEN35, 64, "DAD", (3, 1), (1, 3)) | {"intermediate_size": 96, "mtp_num_hidden_layers": 1},
    ),
    "qwen3": Recipe(
        "qwen3", _config("Qwen3", "qwen3", 96, 3, (6, 2, 128)) | {"intermediate_size": 160} | _TIED
    ),
    "qwen3moe": Recipe(
        "qwen3moe",
        _config("Qwen3Moe", "qwen3_moe", 160, 2, (6, 2, 128))
        | _experts(12, 4, 96)
        | {"intermediate_size": 64},
    ),
    "granitemoe": Recipe(
        "granitemoe",
        _config("GraniteMoe", "granitemoe", 256, 3, (4, 2, 64))
        | {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 96}
        | {"embedding_multiplier": 0.75, "residual_multiplier": 1.5}
        | {"attention_multiplier": 0.09375, "logits_scaling": 1.25}
        | _TIED,
    ),
    "llama": Recipe(
        "llama",
        _config("Llama", "llama", 160, 3, (4, 2, 64))
        | {"intermediate_size": 96}
        | {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.0}},
    ),
}

_DRAFTING = RECIPES["qwen4exp-merged"].but(mtp_num_hidden_layers=1)
# Models with a draft layer, which transformers lacks. The other `mtp_` keys are ours.
DRAFT_RECIPES = {
    "qwen4exp": _DRAFTING,
    "qwen4exp-shared": _DRAFTING.but(mtp_num_experts=20),
    # The directory's experts are Q2_0, whose rows are multiples of 64.
    "qwen4exp-directory": _DRAFTING.but(mtp_num_experts=20, moe_intermediate_size=128),
    "qwen35": RECIPES["qwen35-mtp"],
    "qwen35-own-head": RECIPES["qwen35-mtp"].but(mtp_own_head=True),
    "qwen35moe": RECIPES["qwen35moe"].but(mtp_num_hidden_layers=1),
}

MUTATED = "qwen4exp-merged"  # the recipe whose mutants have clear cases of their own
# Changes to a `qwen4exp` config, each of which turns one part off and leaves the other weights alone.
MUTATIONS: dict[str, dict[str, Any]] = {
    "no indexer": {"indexer_budget": 4096},
    "no n-grams": {"ple_layer_ids": []},
    "silu gate": {"output_gate_type": "silu"},
}


def checkpoint(recipe: Recipe) -> dict[str, npt.NDArray[Any]]:
    """The tensors, as transformers saves them. Floats are float32, and exact in fp16."""
    tensors = {name: _values(name, shape, recipe) for name, shape in _shapes(recipe)}
    for layer in recipe.config.get("ple_layer_ids", []):
        constants = ngram_constants(recipe.config).items()
        tensors |= {f"model.layers.{layer - 1}.ple.ple_embedding.{k}": np.array(v) for k, v in constants}
    return tensors


def draft_checkpoint(recipe: Recipe) -> dict[str, npt.NDArray[Any]]:
    """The draft layer's part of `checkpoint`."""
    return {name: _values(name, shape, recipe) for name, shape in _within("mtp", _draft(recipe))}


def ngram_constants(config: dict[str, Any]) -> dict[str, list[int]]:
    """Returns the n-gram table's constants.

    Each head has the next prime for its size. The multipliers are too long for a float64.
    """
    numbers = itertools.count(config["ngram_vocab_size_base"])
    primes = (n for n in numbers if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
    sizes = list(itertools.islice(primes, 2 * config["heads_per_ngram"]))
    return {
        "layer_multipliers": [23_456_789_012_345_677, 9_876_543_210_987_653, 17_320_508_075_688_773],
        "ngram_heads_vocab_sizes": sizes,
        "ngram_heads_offsets": [0, *itertools.accumulate(sizes[:-1])],
    }


def _values(name: str, shape: tuple[int, ...], recipe: Recipe) -> npt.NDArray[Any]:
    return noise(name, shape, *_spread(name, shape, recipe))


def noise(name: str, shape: tuple[int, ...], mean: float, deviation: float) -> npt.NDArray[Any]:
    """Returns a tensor's values, as float32 that is exact in fp16."""
    data = hashlib.shake_128(f"{name} {shape}".encode()).digest(2 * math.prod(shape))
    uniform = np.frombuffer(data, "<i2") * (math.sqrt(3) / 32768)  # of deviation 1
    return np.asarray(mean + deviation * uniform, np.float16).astype(np.float32).reshape(shape)


def _spread(name: str, shape: tuple[int, ...], recipe: Recipe) -> tuple[float, float]:
    """The mean and the deviation, chosen so that every part of a model moves its answers."""
    unit = shape[-1] ** -0.5
    if name.endswith(("A_log", "dt_bias")):
        return -1.0, 1.0  # some heads forget within a token, and some after a hundred
    if len(shape) == 1:
        implied = recipe.hybrid and not name.endswith("linear_attn.norm.weight")  # these add 1 themselves
        # Flat attention would average a long prompt away, whichever part of it was selected.
        return (2.5 if name.endswith("q_norm.weight") else 1.0) - implied, 0.2
    if "ngram_embedding" in name:
        return 0.0, 1.0
    if any(part in name for part in ("embed_tokens", "lm_head", "input_mix", "block_inject")):
        return 0.0, 4 * unit
    # A mixer averages four gated streams, which leaves the blocks of `qwen4exp` a smaller input.
    return 0.0, (2 if recipe.architecture == "qwen4exp" else 1.5) * unit


def _shapes(recipe: Recipe) -> _Shapes:
    config = recipe.config
    width = config["hidden_size"]
    yield "model.embed_tokens.weight", (VOCABULARY, width)
    for layer in range(config["num_hidden_layers"]):
        delta = recipe.hybrid and config["layer_types"][layer] == DELTA
        yield from _within(f"model.layers.{layer}", _layer(recipe, delta))
        if layer + 1 in config.get("ple_layer_ids", []):
            yield from _within(f"model.layers.{layer}.ple", _ngrams(config))
    if recipe.architecture == "qwen4exp":
        yield from _within("model.hyper_connection_mixer", _mixer(config))
    else:
        yield "model.norm.weight", (width,)
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", (VOCABULARY, width)
    if "mtp_num_hidden_layers" in config:
        yield from _within("mtp", _draft(recipe))


def _draft(recipe: Recipe) -> _Shapes:
    config = recipe.config
    width = config["hidden_size"]
    own = recipe.but(num_experts=config["mtp_num_experts"]) if "mtp_num_experts" in config else recipe
    yield from _within("layers.0", _layer(own, delta=False))
    yield "pre_fc_norm_embedding.weight", (width,)
    if recipe.architecture == "qwen4exp":
        yield "pre_fc_norm_hidden.weight", (4 * width,)
        yield from ((f"fc_{part}.weight", (width, width)) for part in ("embedding", "hidden"))
        yield from _within("hyper_connection_mixer", _mixer(config))
        return
    yield "pre_fc_norm_hidden.weight", (width,)
    yield "fc.weight", (width, 2 * width)
    if config.get("mtp_own_head"):  # each optional tensor the other way round from the published files
        yield from ((f"{part}.weight", (VOCABULARY, width)) for part in ("embed_tokens", "lm_head"))
    else:
        yield "norm.weight", (width,)


def _within(module: str, shapes: _Shapes) -> _Shapes:
    return ((f"{module}.{name}", shape) for name, shape in shapes)


def _layer(recipe: Recipe, delta: bool) -> _Shapes:
    config = recipe.config
    width = config["hidden_size"]
    if recipe.architecture == "qwen4exp":
        for module in ("attn_hyper_connection", "mlp_hyper_connection"):
            yield from _within(module, _mixer(config))
            yield f"{module}.block_inject_weight.weight", (4, 4 * width)
    else:
        yield "input_layernorm.weight", (width,)
        yield "post_attention_layernorm.weight", (width,)
    yield from _within("linear_attn", _delta(config)) if delta else _within("self_attn", _attention(recipe))

    if recipe.architecture == "granitemoe":
        count, hidden = config["num_local_experts"], config["intermediate_size"]
        yield "block_sparse_moe.router.layer.weight", (count, width)
        yield "block_sparse_moe.input_linear.weight", (count, 2 * hidden, width)
        yield "block_sparse_moe.output_linear.weight", (count, width, hidden)
    elif "num_experts" in config:
        yield from _within("mlp", _mixture(config))
    else:
        yield from _within("mlp", _feed_forward(width, config["intermediate_size"]))


def _mixer(config: dict[str, Any]) -> _Shapes:
    streams, rank = 4 * config["hidden_size"], config["hc_lowrank"]
    yield "hc_norm.weight", (streams,)
    yield "input_mix_weight_down.weight", (rank, streams)
    yield "input_mix_weight_up.weight", (streams, rank)


def _delta(config: dict[str, Any]) -> _Shapes:
    width, heads, size = (
        config["hidden_size"],
        config["linear_num_value_heads"],
        config["linear_key_head_dim"],
    )
    channels = (2 * config["linear_num_key_heads"] + heads) * size
    for part, rows in {"qkv": channels, "z": heads * size, "a": heads, "b": heads}.items():
        yield f"in_proj_{part}.weight", (rows, width)
    yield "conv1d.weight", (channels, 1, 4)
    yield "A_log", (heads,)
    yield "dt_bias", (heads,)
    yield "norm.weight", (size,)
    yield "out_proj.weight", (width, heads * size)


def _attention(recipe: Recipe) -> _Shapes:
    config = recipe.config
    width, size = config["hidden_size"], config["head_dim"]
    inner = config["num_attention_heads"] * size
    yield "q_proj.weight", (2 * inner if recipe.hybrid else inner, width)
    for part in "kv":
        yield f"{part}_proj.weight", (config["num_key_value_heads"] * size, width)
    yield "o_proj.weight", (width, inner)
    if recipe.architecture.startswith("qwen"):
        yield from ((f"{part}_norm.weight", (size,)) for part in "qk")
    if "indexer_n_heads" in config:
        size = config["indexer_head_dim"]
        yield "indexer.index_qk_proj.weight", ((config["indexer_n_heads"] + 1) * size, width)
        yield from ((f"indexer.{part}_layernorm.weight", (size,)) for part in "qk")


def _feed_forward(width: int, hidden: int) -> _Shapes:
    yield "gate_proj.weight", (hidden, width)
    yield "up_proj.weight", (hidden, width)
    yield "down_proj.weight", (width, hidden)


def _mixture(config: dict[str, Any]) -> _Shapes:
    width, count, hidden = config["hidden_size"], config["num_experts"], config["moe_intermediate_size"]
    yield "gate.weight", (count, width)
    yield "experts.gate_up_proj", (count, 2 * hidden, width)
    yield "experts.down_proj", (count, width, hidden)
    if shared := config.get("shared_expert_intermediate_size"):
        yield from _within("shared_expert", _feed_forward(width, shared))
        yield "shared_expert_gate.weight", (1, width)


def _ngrams(config: dict[str, Any]) -> _Shapes:
    width, sizes = config["hidden_size"], ngram_constants(config)["ngram_heads_vocab_sizes"]
    padded = sum(sizes) + -sum(sizes) % config["make_ngram_vocab_size_divisible_by"]
    for shard in range(2):
        yield f"ple_embedding.ngram_embedding.shard_{shard}.weight", (padded // 2, width // len(sizes))
    yield "key_proj.weight", (4 * width, width)
    yield "value_proj.weight", (width, width)
    yield from ((f"norm_{part}.weight", (4 * width,)) for part in ("key", "query", "conv"))
    yield "conv1d.weight", (4 * width, 1, 4)
