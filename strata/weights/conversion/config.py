"""Turns a checkpoint's config.json and generation_config.json into GGUF keys, or refuses to convert it."""

import logging
import math
from pathlib import Path
from typing import Annotated, Any

import gguf
import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from strata._errors import ModelError
from strata.weights.conversion.checkpoint import read_json

CONFIG_FILE = "config.json"

_WITH_TOWER = "Idefics3ForConditionalGeneration"
_ARCHITECTURES = {
    "GraniteMoeForCausalLM": "granitemoe",
    _WITH_TOWER: "llama",
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "llama",
    "MixtralForCausalLM": "llama",
    "Qwen3MoeForCausalLM": "qwen3moe",
}
_DEFAULT_WINDOWS = {"MistralForCausalLM": 4096, "Qwen3MoeForCausalLM": 4096}  # as in transformers
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")

_Count = Annotated[int, msgspec.Meta(ge=1, lt=1 << 31)]
_Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e38)]

GENERATION_FILE = "generation_config.json"

_log = logging.getLogger(__name__)

_Int32 = Annotated[int, msgspec.Meta(ge=-(1 << 31), lt=1 << 31)]
_Float32 = Annotated[float, msgspec.Meta(gt=-1e38, lt=1e38)]

# Each field of the file, with its key under `general.sampling.` and its type. Of two fields with the same
# key, the later one wins.
_FIELDS: dict[str, tuple[str, Any]] = {
    "sequence": ("sequence", str),
    "top_k": ("top_k", _Int32),
    "top_p": ("top_p", _Float32),
    "min_p": ("min_p", _Float32),
    "xtc_probability": ("xtc_probability", _Float32),
    "xtc_threshold": ("xtc_threshold", _Float32),
    "temperature": ("temp", _Float32),
    "penalty_last_n": ("penalty_last_n", _Int32),
    "repetition_penalty": ("penalty_repeat", _Float32),
    "penalty_repeat": ("penalty_repeat", _Float32),
    "mirostat": ("mirostat", _Int32),
    "mirostat_tau": ("mirostat_tau", _Float32),
    "mirostat_eta": ("mirostat_eta", _Float32),
}


class _Identity(msgspec.Struct):
    architectures: list[str] | None = None
    quantization_config: Any = None


class RopeConfig(msgspec.Struct):
    """The settings of the rotary embedding and its scaling, by transformers' names."""

    rope_type: str | None = None
    type: str | None = None  # the older name of rope_type
    rope_theta: _Positive | None = None
    factor: _Positive = 1.0
    original_max_position_embeddings: _Count | None = None
    low_freq_factor: _Positive = 1.0
    high_freq_factor: _Positive = 4.0
    attention_factor: _Positive | None = None
    beta_fast: _Positive | None = None
    beta_slow: _Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"


class Config(msgspec.Struct, kw_only=True):
    """The model's settings.

    Fields have transformers' names, and properties settle their alternatives and defaults.
    """

    architectures: list[str] | None = None  # `language_config` gives the checkpoint's own
    vocab_size: Annotated[int, msgspec.Meta(ge=1, le=1 << 23)]
    hidden_size: _Count
    intermediate_size: _Count
    num_hidden_layers: _Count
    num_attention_heads: _Count
    max_position_embeddings: _Count
    num_key_value_heads: _Count | None = None
    head_dim: _Count | None = None
    rms_norm_eps: _Positive = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    sliding_window: Annotated[int, msgspec.Meta(lt=1 << 32)] | msgspec.UnsetType | None = msgspec.UNSET
    use_sliding_window: bool | None = None
    rope_theta: _Positive = 10000.0
    rope_scaling: RopeConfig | None = None
    rope_parameters: RopeConfig | None = None
    num_local_experts: _Count | None = None
    num_experts: _Count | None = None
    num_experts_per_tok: _Count = 2
    moe_intermediate_size: _Count | None = None
    norm_topk_prob: bool = True
    attention_multiplier: _Positive = 1.0
    embedding_multiplier: _Positive = 1.0
    residual_multiplier: _Positive = 1.0
    logits_scaling: _Positive = 1.0
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    @property
    def architecture(self) -> str:
        return _ARCHITECTURES[self._name]

    @property
    def _name(self) -> str:
        return self.architectures[0] if self.architectures else ""

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def experts(self) -> int:
        return self.num_local_experts or self.num_experts or 0

    @property
    def attention_window(self) -> int | None:
        """How many positions a token attends to, if not to all."""
        name = self._name
        # In transformers, Qwen's window is off unless this switch is on, and Mistral's ignores the switch.
        if name == "Qwen3MoeForCausalLM" and not self.use_sliding_window:
            return None
        if self.use_sliding_window is False and name not in ("MistralForCausalLM", "MixtralForCausalLM"):
            return None
        if self.sliding_window is msgspec.UNSET:
            return _DEFAULT_WINDOWS.get(name)
        return self.sliding_window if self.sliding_window and self.sliding_window > 0 else None

    @property
    def rope(self) -> RopeConfig:
        return self.rope_parameters or self.rope_scaling or RopeConfig()

    @property
    def rope_base(self) -> float:
        return self.rope.rope_theta or self.rope_theta

    @property
    def original_context(self) -> int:
        return self.rope.original_max_position_embeddings or self.max_position_embeddings


class _Multimodal(msgspec.Struct):
    text_config: Config
    tie_word_embeddings: bool = False


def has_tower(folder: Path) -> bool:
    """Says whether a checkpoint has a vision tower beside its language model."""
    return (read_json(folder / CONFIG_FILE, _Identity).architectures or [])[:1] == [_WITH_TOWER]


def language_config(folder: Path) -> Config:
    """Reads the settings of a checkpoint's language model."""
    if not has_tower(folder):
        return read_json(folder / CONFIG_FILE, Config)
    whole = read_json(folder / CONFIG_FILE, _Multimodal)
    return replace(
        whole.text_config, architectures=[_WITH_TOWER], tie_word_embeddings=whole.tie_word_embeddings
    )


def read_config(folder: Path, label: str) -> Config:
    """Read config.json and refuse what we cannot convert. `label` names the model in messages."""
    identity = read_json(folder / CONFIG_FILE, _Identity)
    name = identity.architectures[0] if identity.architectures else "unnamed"
    if name not in _ARCHITECTURES:
        raise ModelError(
            f"{label} has the architecture {name!r}; Strata converts {', '.join(_ARCHITECTURES)}"
        )
    if identity.quantization_config:
        raise ModelError(f"{label} is already quantised; use the original checkpoint, or a GGUF of it")

    config = language_config(folder)
    if feature := _unsupported_feature(config):
        raise ModelError(f"{label} uses {feature}, which Strata cannot convert; use another model")
    return config


def _unsupported_feature(config: Config) -> str | None:
    if config.hidden_act != "silu":
        return f"the activation {config.hidden_act!r}"
    if config.rope.kind not in _ROPE_TYPES:
        return f"the RoPE scaling {config.rope.kind!r}"
    if config.rope.kind == "llama3" and config.rope.high_freq_factor <= config.rope.low_freq_factor:
        return "a high_freq_factor that is not above its low_freq_factor"
    if config.rope.kind == "yarn" and not config.rope.truncate:
        return "YaRN with a ramp that is not rounded to whole pairs (truncate)"
    if config.rope.kind == "yarn" and config.rope.mscale and config.rope.mscale_all_dim:
        return "YaRN with mscale and mscale_all_dim"
    if config.head_size == 0 or config.head_size % 2:
        return f"attention heads of size {config.head_size}"
    if not config.norm_topk_prob:
        return "routing weights that are not normalised (norm_topk_prob)"
    return None


def add_hyperparameters(writer: gguf.GGUFWriter, config: Config) -> None:
    """Adds the keys that give the model's sizes and settings."""
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    _add_rope(writer, config)
    if config.experts:
        writer.add_expert_count(config.experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if config.moe_intermediate_size:
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if config.architecture == "granitemoe":
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    if config.attention_window:
        writer.add_sliding_window(config.attention_window)


def _add_rope(writer: gguf.GGUFWriter, config: Config) -> None:
    rope = config.rope
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.rope_base)
    if rope.kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope.kind))
        writer.add_rope_scaling_factor(rope.factor)
    if rope.kind == "yarn":
        writer.add_rope_scaling_orig_ctx_len(config.original_context)
        if rope.attention_factor:
            writer.add_rope_scaling_yarn_attn_factor(rope.attention_factor)
        if rope.beta_fast:
            writer.add_rope_scaling_yarn_beta_fast(rope.beta_fast)
        if rope.beta_slow:
            writer.add_rope_scaling_yarn_beta_slow(rope.beta_slow)


def llama3_rope_divisors(config: Config) -> NDArray[np.float32]:
    """Returns what divides each frequency: 1 for fast pairs, `factor` for slow ones, and a blend between."""
    rope = config.rope
    frequencies = config.rope_base ** -(np.arange(0, config.head_size, 2) / config.head_size)
    turns = config.original_context * frequencies / (2 * math.pi)
    kept = np.clip((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / rope.factor), np.float32)


def sampling_keys(folder: Path) -> dict[str, int | float | str]:
    """Returns the sampling that the checkpoint recommends, by GGUF key.

    Some published checkpoints have a broken file. What cannot be read recommends nothing, as in llama.cpp.
    """
    path = folder / GENERATION_FILE
    if not path.exists():
        return {}
    try:
        fields = read_json(path, dict[str, Any])
    except ModelError as error:
        _log.warning("the checkpoint recommends no sampling: %s", error)
        return {}
    keys = {}
    for field, (key, kind) in _FIELDS.items():
        if fields.get(field) is None:
            continue
        try:
            keys[f"general.sampling.{key}"] = msgspec.convert(fields[field], kind, strict=False)
        except msgspec.ValidationError as error:
            _log.warning("%s has no usable %s: %s", path, field, error)
    return keys
