"""Random weights in any storage type, with what `gguf.quants` says that they mean."""

import gguf
import numpy as np

# Byte offsets of each block's fp16 factors. All other bytes may hold anything.
_FACTORS = {
    **{"Q8_0": [0], "Q4_0": [0], "Q5_0": [0], "Q4_1": [0, 2], "Q5_1": [0, 2]},
    **{"Q2_K": [80, 82], "Q3_K": [108], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]},
}


def random_bytes(rng, name, rows, columns):
    kind = gguf.GGMLQuantizationType[name]
    if name not in _FACTORS:
        return gguf.quants.quantize(rng.normal(size=(rows, columns)).astype(np.float32), kind).view(np.uint8)
    weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (rows * columns // weights, nbytes), np.uint8)
    for offset in _FACTORS[name]:
        blocks[:, offset : offset + 2] = rng.normal(0, 0.01, (len(blocks), 1)).astype("<f2").view(np.uint8)
    return blocks.reshape(rows, -1)


def meaning(data, name):
    return gguf.quants.dequantize(data, gguf.GGMLQuantizationType[name]).astype(np.float64)
