"""Random weights in ggml's storage types, for models that are only timed or planned."""

import math
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from strata.weights.gguf_files.types import QuantType

# The standard deviation of a block of random codes whose scale is 1.
_DEVIATIONS = {
    "Q2_0": 1.22,
    "Q4_0": 4.6,
    "Q8_0": 73.9,
    "IQ4_NL": 68,
    "IQ2_S": 56,
    "IQ3_XXS": 142,
    "IQ3_S": 141,
    "IQ4_XS": 1249,
    "Q6_K": 1366,
    "MXFP4": 2.93,
}
_K_QUANT_LEVELS = {"Q4_K": 16, "Q5_K": 32}
_MAX_SUB_SCALE = 63  # six bits
_POOL_BYTES = 32 << 20


class Noise:
    """A seeded source of tensors. Each is cut from a pool of random blocks, so 38 GB take only seconds."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._pools: dict[tuple[str, float], npt.NDArray[np.uint8]] = {}  # [blocks, bytes of one]

    def chunks(self, kind: QuantType, shape: tuple[int, ...], deviation: float) -> Iterator[bytes]:
        """The stored bytes of a tensor whose weights have a mean of 0 and about this standard deviation."""
        if (kind.name, deviation) not in self._pools:
            self._pools[kind.name, deviation] = self._random_blocks(kind, deviation)
        pool, blocks_left = self._pools[kind.name, deviation], math.prod(shape) // kind.block_weights
        while blocks_left:
            piece = pool[self._rng.integers(len(pool) // 2) :][:blocks_left]
            blocks_left -= len(piece)
            yield piece.tobytes()

    def _random_blocks(self, kind: QuantType, deviation: float) -> npt.NDArray[np.uint8]:
        count = _POOL_BYTES // kind.block_bytes
        if kind.name in ("F32", "BF16"):  # a BF16 value is the upper half of an F32 one
            values = self._rng.standard_normal(count, np.float32) * np.float32(deviation)
            return values.view(np.uint8).reshape(count, 4)[:, 4 - kind.block_bytes :].copy()
        if kind.name == "F16":
            halves = (self._rng.standard_normal((count, 1), np.float32) * deviation).astype(np.float16)
            return halves.view(np.uint8)
        blocks = self._rng.integers(0, 256, (count, kind.block_bytes), np.uint8)
        if kind.name == "MXFP4":  # its scale is a power of two
            blocks[:, 0] = 127 + round(math.log2(deviation / _DEVIATIONS[kind.name]))
            return blocks
        factors = blocks.view(np.float16)  # a block begins with its fp16 scale, but Q6_K's ends with it
        if levels := _K_QUANT_LEVELS.get(kind.name):
            blocks[:, 4:16] = 0xFF  # every sub-block has the largest scale and minimum
            factors[:, 0] = deviation / (_MAX_SUB_SCALE * levels / math.sqrt(12))
            factors[:, 1] = factors[:, 0] * ((levels - 1) / 2)  # which centres the codes on 0
        else:
            scales = self._rng.choice([-1, 1], count) * deviation / _DEVIATIONS[kind.name]
            factors[:, -1 if kind.name == "Q6_K" else 0] = scales
        return blocks


def constant(shape: tuple[int, ...], value: float) -> Iterator[bytes]:
    """The stored bytes of an F32 tensor that holds one value throughout."""
    yield np.full(shape, value, "<f4").tobytes()
