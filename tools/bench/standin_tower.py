"""Writes an mmproj GGUF with the sizes of Flash-Next's vision tower, filled with noise.

python -m tools.bench.standin_tower OUTPUT
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from strata.weights.gguf_files.model_file import ModelFile, header_only
from strata.weights.gguf_files.types import BY_NAME
from strata.weights.gguf_files.writing import Output, write_gguf
from tools.bench.noise import Noise, constant

LAYERS, OUT_WIDTH = 27, 2560
_WIDTH, _HIDDEN, _PATCH, _TABLE_SIDE = 1152, 4304, 16, 48
_BIAS_DEVIATION = 0.1

_Tensors = Iterator[tuple[str, tuple[int, ...], str]]  # names, shapes in GGUF order, and types


def header(matrices: str = "BF16", layers: int = LAYERS) -> ModelFile:
    """Returns the header of a published mmproj, with no file behind it."""
    return header_only("clip", _keys(layers), _tensors(matrices, layers))


def write(path: Path, layers: int = LAYERS) -> None:
    """Writes a BF16 file, in which norms are 1 and a matrix keeps the size of its input."""
    noise, outputs = Noise(), []
    for name, shape, type_name in _tensors("BF16", layers):
        kind = BY_NAME[type_name]
        if len(shape) == 1 and name.endswith(".weight"):
            chunks = constant(shape, 1.0)
        else:
            deviation = math.prod(shape[:-1]) ** -0.5 if len(shape) > 1 else _BIAS_DEVIATION
            chunks = noise.chunks(kind, shape, deviation)
        outputs.append(Output(name, kind, shape, chunks))
    write_gguf(path, "clip", _keys(layers), outputs, lambda done, total: None)


def _keys(layers: int) -> dict[str, Any]:
    return {
        "projector_type": "qwen3vl_merger",
        "has_vision_encoder": True,
        "use_gelu": True,
        "vision.block_count": layers,
        "vision.embedding_length": _WIDTH,
        "vision.feed_forward_length": _HIDDEN,
        "vision.attention.head_count": 16,
        "vision.attention.layer_norm_epsilon": 1e-6,
        "vision.patch_size": _PATCH,
        "vision.spatial_merge_size": 2,
        "vision.image_size": _TABLE_SIDE * _PATCH,
        "vision.projection_dim": OUT_WIDTH,
        "vision.image_mean": np.full(3, 0.5, np.float32),
        "vision.image_std": np.full(3, 0.5, np.float32),
    }


def _tensors(matrices: str, layers: int) -> _Tensors:
    def biased(name: str, *shape: int) -> _Tensors:
        kind = "F16" if shape[0] % BY_NAME[matrices].block_weights else matrices
        yield f"{name}.weight", shape, kind if len(shape) == 2 else "F32"
        yield f"{name}.bias", shape[-1:], "F32"

    for frame in ("", ".1"):
        yield (
            f"v.patch_embd.weight{frame}",
            (_PATCH, _PATCH, 3, _WIDTH),
            "F16" if matrices == "F16" else "F32",
        )
    yield "v.patch_embd.bias", (_WIDTH,), "F32"
    yield "v.position_embd.weight", (_WIDTH, _TABLE_SIDE**2), "F32"
    block = {
        "ln1": (_WIDTH,),
        "attn_qkv": (_WIDTH, 3 * _WIDTH),
        "attn_out": (_WIDTH, _WIDTH),
        "ln2": (_WIDTH,),
        "ffn_up": (_WIDTH, _HIDDEN),
        "ffn_down": (_HIDDEN, _WIDTH),
    }
    for layer in range(layers):
        for name, shape in block.items():
            yield from biased(f"v.blk.{layer}.{name}", *shape)
    yield from biased("v.post_ln", _WIDTH)
    yield from biased("mm.0", 4 * _WIDTH, 4 * _WIDTH)
    yield from biased("mm.2", 4 * _WIDTH, OUT_WIDTH)


def main() -> None:
    parser = argparse.ArgumentParser(description="Write an mmproj of noise for a stand-in of Flash-Next.")
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, default=LAYERS)
    given = parser.parse_args()
    write(given.output, given.layers)


if __name__ == "__main__":
    main()
