"""Gives short names to the published files of Qwen3.8-Flash-Next. No I/O."""

from collections.abc import Collection

from strata._errors import ModelError

_STEM = "Qwen3.8-Flash-Next-GSQ-RCO"
_SIZES = ("Q2_0", "IQ2_XS", "IQ3_XXS", "IQ3_S")
_FIRST = "00001-of-00002.gguf"

# The hub name of each size. The first is the default.
MODELS = {
    "flash-next": {
        **{size: f"hf:ISTA-DASLab/{_STEM}-GGUF:{size}/{_STEM}-{size}-{_FIRST}" for size in _SIZES},
        # These have as many shards as their last upload needed, so they are found by quantisation.
        **{
            size: f"hf:unsloth/Qwen3.8-Flash-Next-GGUF:{size}"
            for size in ("UD-IQ1_S", "UD-IQ4_XS", "UD-Q4_K_XL")
        },
    },
    "flash-next-coder": {"IQ1_M": f"hf:ISTA-DASLab/{_STEM}-Coder-GGUF:IQ1_M/{_STEM}-IQ1_M-{_FIRST}"},
    "flash-next-swift": {
        size: f"hf:ukisai/Swift-1.5-{_STEM}-GGUF:Swift-{_STEM}-{size}-{_FIRST}" for size in _SIZES
    },
}

# No model's file holds the draft layer. This one, a repository and a file in it, serves them all.
DRAFT = "unsloth/Qwen3.8-Flash-Next-GGUF", "MTP/mtp-Qwen3.8-Flash-Next-shared-Q8_0.gguf"

# The model whose size is chosen for the machine, and the bytes of its sizes without the n-gram table,
# which stays on disk. Quality rises with them.
SIZED_MODEL = "flash-next"
WEIGHT_BYTES = {"Q2_0": 37.62e9, "IQ2_XS": 39.23e9, "IQ3_XXS": 47.04e9, "IQ3_S": 54.82e9}
# What a plan needs beside them before no expert is on disk: the draft layer, a short context's KV cache and
# one saved copy of it, and a prompt's buffers.
WORKING_BYTES = 10e9


def sizes_of(name: str) -> list[str]:
    """Lists the quantisations of a short name, the default first."""
    return list(MODELS[name])


def fits(size: str, memory_bytes: int) -> bool:
    """Says whether a size would run in so much VRAM and RAM with no expert on disk."""
    return WEIGHT_BYTES[size] + WORKING_BYTES <= memory_bytes


def best_size(sizes: Collection[str], memory_bytes: int) -> str:
    """Returns the best of `sizes` that fits, or else the smallest. Each is a key of WEIGHT_BYTES."""
    rising = sorted(sizes, key=WEIGHT_BYTES.__getitem__)
    return next((size for size in reversed(rising) if fits(size, memory_bytes)), rising[0])


def has_draft(model: str) -> bool:
    """Returns whether `model` is a short name, all of which the published draft layer serves."""
    return model.partition(":")[0].lower() in MODELS


def hub_name(model: str) -> str | None:
    """Returns what `NAME[:SIZE]` stands for, in any case of letters. None if NAME is not one of ours."""
    name, colon, size = model.partition(":")
    sizes = MODELS.get(name.lower())
    if sizes is None:
        return None
    if not colon:
        return next(iter(sizes.values()))
    if size.upper() not in sizes:
        raise ModelError(f"{name} has no size {size!r}; choose with {name}:SIZE from {', '.join(sizes)}")
    return sizes[size.upper()]
