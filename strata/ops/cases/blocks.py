"""Random weights in any storage type, with what `gguf.quants` says that they mean."""

import gguf
import numpy as np

from strata.ops.cases.formulas import Array
from strata.ops.catalogue import FACTORS
from strata.weights.gguf_files.types import BY_NAME


def random_bytes(rng: np.random.Generator, name: str, rows: int, columns: int, gain: float = 1) -> Array:
    """Returns a random matrix of a storage type, as [rows][bytes]. `gain` multiplies its weights."""
    kind = BY_NAME[name]
    if kind.block_weights == 1:
        values = rng.normal(0, gain, (rows, columns)).astype(np.float32)
        return gguf.quants.quantize(values, gguf.GGMLQuantizationType[name]).view(np.uint8)
    blocks = rng.integers(0, 256, (rows * columns // kind.block_weights, kind.block_bytes), np.uint8)
    return with_factors(rng, name, blocks, gain).reshape(rows, -1)


def with_factors(rng: np.random.Generator, name: str, blocks: Array, gain: float = 1) -> Array:
    """Gives each block small factors of either sign. Its other bytes may hold anything."""

    def factors() -> Array:
        return rng.normal(0, 0.01 * gain, len(blocks)).astype("<f2").view("<u2")

    if name == "MXFP4":
        blocks[:, 0] = rng.integers(-2, 3, len(blocks)) + 128 + round(np.log2(0.01 * gain))
        return blocks
    halves = blocks.view("<u2")
    for offset in FACTORS[name]:
        halves[:, offset // 2] = factors()
    if name == "IQ1_M":  # its factor is the top nibbles of the last four halves
        halves[:, -4:] = halves[:, -4:] & 0xFFF | (factors()[:, None] >> np.arange(0, 16, 4) & 15) << 12
    return blocks


def meaning(data: Array, name: str) -> Array:
    """Returns the values that these bytes of a storage type stand for."""
    if name == "Q2_0":
        return _q2_0(data)
    return gguf.quants.dequantize(data, gguf.GGMLQuantizationType[name]).astype(np.float64)


def _q2_0(data: Array) -> Array:
    """Decodes Q2_0, which the released `gguf` lacks. tests/verify checks this against llama.cpp."""
    blocks = data.reshape(-1, 18)
    scales = blocks[:, :2].copy().view("<f2").astype(np.float64)
    codes = blocks[:, 2:, None] >> np.arange(0, 8, 2) & 3
    return (scales * (codes.reshape(-1, 64) - 1)).reshape(len(data), -1)
