"""Refuses a file with a key that its architecture has not read, since that could change the answers."""

import numpy as np

from strata.models.reader import ModelReader

# These change nothing in text, or say what the tensors' shapes, which are checked, say too. One that ends in
# a dot stands for all that begin so.
_HARMLESS = (
    "vocab_size",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "expert_shared_count",
    "embedding_length_per_layer_input",
    "full_attention_interval",
    "tensor_data_layout",
    "pooling_type",
    "rope.dimension_sections",
    "rope.scaling.finetuned",
    "attention.layer_norm_epsilon",
    "attention.compress_ratios",
    "attention.indexer.",
    "classifier.",
    "nextn.",
    "ple.",
    "ssm.",
)
# The values at which these ask for nothing. As in llama.cpp, 0 often stands for the default.
_NEUTRAL: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale", "expert_weights_scale"), (0, 1)),
    **dict.fromkeys(("expert_group_count", "expert_group_used_count", "expert_gating_func"), (0, 1)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "router_logit_softcapping"), (0,)),
    **dict.fromkeys(("expert_count", "expert_used_count", "leading_dense_block_count"), (0,)),
    **dict.fromkeys(("attention.sliding_window", "attention.clamp_kqv", "attention.max_alibi_bias"), (0,)),
    **dict.fromkeys(("n_deepstack_layers", "use_parallel_residual", "attention.shared_kv_layers"), (0,)),
    **dict.fromkeys(("attention.causal", "expert_weights_norm"), (1,)),
}


def check_all_read(reader: ModelReader) -> None:
    """Raises a ModelError that names the first such key."""
    for key, value in reader.unread_keys().items():
        if any(key == name or (name.endswith(".") and key.startswith(name)) for name in _HARMLESS):
            continue
        if key not in _NEUTRAL or not np.isin(value, _NEUTRAL[key]).all():
            name = f"{reader.file.architecture}.{key}"
            raise reader.refuse(f"Strata does not apply its key {name!r}, which may change the answers")
