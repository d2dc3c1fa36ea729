"""Converts the vision tower of a SmolVLM checkpoint to an mmproj file, laid out as llama.cpp's are."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import gguf
import msgspec
import numpy as np

from strata._errors import ModelError
from strata.weights.conversion.checkpoint import StoredTensor, read_json, read_tensors
from strata.weights.conversion.config import CONFIG_FILE
from strata.weights.gguf_files.types import BY_NAME
from strata.weights.gguf_files.writing import Output, check_room, write_gguf

PROCESSOR_FILE = "preprocessor_config.json"
TOWER_PREFIXES = ("model.vision_model.", "model.connector.")

_NAMES = {
    "vision_model.embeddings.patch_embedding": "v.patch_embd",
    "vision_model.embeddings.position_embedding": "v.position_embd",
    "vision_model.post_layernorm": "v.post_ln",
    "connector.modality_projection.proj": "mm.model.fc",
}
_LAYER_NAMES = {
    "layer_norm1": "ln1",
    "layer_norm2": "ln2",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")},
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
}
_LANCZOS = 1  # Pillow's number for it

_Count = Annotated[int, msgspec.Meta(ge=1, lt=1 << 31)]


class _TowerConfig(msgspec.Struct):
    """The defaults are transformers'."""

    hidden_size: _Count = 1152
    intermediate_size: _Count = 3072
    num_hidden_layers: _Count = 12
    num_attention_heads: _Count = 16
    image_size: _Count = 224
    patch_size: _Count = 32
    layer_norm_eps: float = 1e-6
    hidden_act: str = "gelu_pytorch_tanh"


class _TextConfig(msgspec.Struct):
    hidden_size: _Count


class _Config(msgspec.Struct):
    vision_config: _TowerConfig
    text_config: _TextConfig
    scale_factor: _Count = 2


class _Edge(msgspec.Struct):
    longest_edge: _Count


class _Processor(msgspec.Struct):
    size: _Edge
    max_image_size: _Edge
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    do_image_splitting: bool = True
    resample: int = _LANCZOS


def convert_tower(
    source: Path, target: Path, progress: Callable[[str, int, int], None], *, hollow: bool = False
) -> None:
    """Writes the tower of a checkpoint that `has_tower` to `target`. Matrices keep their type."""
    config, processor = (
        read_json(source / CONFIG_FILE, _Config),
        read_json(source / PROCESSOR_FILE, _Processor),
    )
    tower = config.vision_config
    is_usual = processor.do_image_splitting and processor.resample == _LANCZOS
    if tower.hidden_act != "gelu_pytorch_tanh":
        raise ModelError(f"{source} has a tower with the activation {tower.hidden_act!r}; use another model")
    if not is_usual or processor.max_image_size.longest_edge != tower.image_size:
        raise ModelError(
            f"{source / PROCESSOR_FILE} cuts images otherwise than SmolVLM does; use another model"
        )
    keys = {
        "projector_type": "idefics3",
        "has_vision_encoder": True,
        "use_gelu": True,
        "vision.block_count": tower.num_hidden_layers,
        "vision.embedding_length": tower.hidden_size,
        "vision.feed_forward_length": tower.intermediate_size,
        "vision.attention.head_count": tower.num_attention_heads,
        "vision.attention.layer_norm_epsilon": tower.layer_norm_eps,
        "vision.image_size": tower.image_size,
        "vision.patch_size": tower.patch_size,
        "vision.projection_dim": config.text_config.hidden_size,
        "vision.projector.scale_factor": config.scale_factor,
        "vision.preproc_image_size": processor.size.longest_edge,
        "vision.image_mean": np.array(processor.image_mean, np.float32),
        "vision.image_std": np.array(processor.image_std, np.float32),
    }
    outputs = [
        _output(each) for name, each in read_tensors(source).items() if name.startswith(TOWER_PREFIXES)
    ]
    try:
        if hollow:
            outputs = [Output(each.name, each.type, each.shape, chunks=()) for each in outputs]
        else:
            check_room(target.parent, outputs)
        write_gguf(
            target,
            "clip",
            keys,
            outputs,
            lambda *done: progress("convert", *done),
            {"general.type": "mmproj"},
        )
    except OSError as error:
        raise ModelError(f"cannot write {target}: {error.strerror}") from None


def _output(tensor: StoredTensor) -> Output:
    stem, _, suffix = tensor.name.removeprefix("model.").rpartition(".")
    name = _NAMES.get(stem)
    if layer := re.fullmatch(r"vision_model\.encoder\.layers\.([0-9]+)\.(.+)", stem):
        name = f"v.blk.{layer[1]}.{_LAYER_NAMES[layer[2]]}" if layer[2] in _LAYER_NAMES else None
    if name is None:
        raise ModelError(
            f"{tensor.path} has the tensor {tensor.name!r}, which SmolVLM lacks; use another model"
        )
    kind = "F32" if len(tensor.shape) != 2 or ".embeddings." in tensor.name else tensor.dtype

    def chunks() -> Iterator[bytes]:
        values = tensor.read(0, int(np.prod(tensor.shape)))
        yield gguf.quants.quantize(values, gguf.GGMLQuantizationType[kind]).tobytes()

    return Output(f"{name}.{suffix}", BY_NAME[kind], tensor.shape[::-1], chunks())
