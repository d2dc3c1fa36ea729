"""Sparse files with the headers of the published Qwen3.8-Flash-Next files, and no weights."""

import itertools
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np

from strata.models import flash_next
from strata.weights.gguf_files.model_file import ModelFile, Tensor
from strata.weights.gguf_files.types import BY_NAME
from tests.support.reference_files import add_keys
from tools.bench import qwen3_shape

TABLE = "per_layer_token_embd.weight"
VOCABULARY, LAYERS = 248_320, 48
# Each type's id, and the weights and bytes of a block. The gguf package lacks Q2_0.
_TYPES = {kind.name: (kind, *size) for kind, size in gguf.GGML_QUANT_SIZES.items()} | {"Q2_0": (42, 64, 18)}
_LETTERS = dict(zip("abcdefg", "IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_XS".split(), strict=True))  # noqa: SIM905


@dataclass(frozen=True)
class Release:
    """Types are named for each kind of tensor. Where several are, tensors take them in turn."""

    experts: list  # for each layer, the type of gate and up, and that of down
    embedding: str
    output: str
    projections: str
    shared_down: str
    expert_count: int = 512
    mixers: str = "BF16"
    small: str = "BF16"  # injects, alpha and beta
    routers: str = "BF16"
    ple_key: str = "BF16"
    ple_value: str = "BF16"
    ple_conv: str = "F16"
    table: str = "IQ4_NL"
    table_last: bool = True  # or else early
    shard_starts: tuple = (TABLE,)  # the first tensor of each shard after the first
    lists_layers: bool = False


def _experts(letters):
    return [(_LETTERS[x.lower()], "IQ4_NL" if x.isupper() else "Q2_0") for x in letters.replace(" ", "")]


_IQ3_S = Release(
    _experts("EdDDDDDE dDdDedED EFEDefED DFDFFFeE DEDFdEED FEEEFFEG"),
    *("IQ4_XS", "Q6_K", "Q6_K Q4_K IQ4_XS Q5_K", "IQ4_NL Q8_0"),
)
_UNSLOTH = {"mixers": "Q8_0", "ple_key": "Q8_0", "ple_value": "Q8_0", "table_last": False}
_UNSLOTH |= {"small": "F32", "routers": "F32", "ple_conv": "F32"}
RELEASES = {
    "Q2_0": Release(
        [("Q2_0", "Q2_0")] * LAYERS,
        *("Q3_K", "Q5_K", "Q3_K IQ4_XS Q2_0 Q4_K Q5_K Q6_K", "Q2_0 Q4_0 Q5_0 IQ4_NL Q8_0"),
        ple_key="Q2_0",
    ),
    "IQ2_XS": Release(
        _experts("dbddbddd abbbdabd ddbbdddd dddbdbbd dddddadd dddddddd"),
        *("IQ4_XS", "IQ4_XS", "IQ4_XS IQ3_S Q6_K", "IQ4_NL Q8_0 Q2_0"),
    ),
    "IQ3_XXS": Release(
        _experts("CbCbCcbb fccbdbcd bdfcfdff fcdbFDFB FfFEeFDC deDFEeDE"),
        *("IQ3_S", "Q5_K", "Q6_K IQ4_XS IQ3_S Q4_K Q5_K", "IQ4_NL Q2_0"),
    ),
    "IQ3_S": _IQ3_S,
    "Coder": replace(_IQ3_S, expert_count=256),
    "Swift": replace(
        _IQ3_S,
        routers="F32",
        table_last=False,
        shard_starts=("blk.14.ffn_up_exps.weight",),
        lists_layers=True,
    ),
    # For these two, which layer has which of the types is our choice.
    "UD-IQ1_S": Release(
        [("IQ1_S", "IQ4_NL"), ("IQ2_XXS", "IQ4_NL")] * (LAYERS // 2),
        *("Q4_K", "Q4_K", "Q5_K Q6_K Q8_0", "Q8_0 Q5_0"),
        shard_starts=("token_embd.weight", "blk.21.ffn_up_exps.weight"),
        **_UNSLOTH,
    ),
    "UD-Q4_K_XL": Release(
        [("Q5_K", "Q8_0")] + [("Q4_K", "Q8_0")] * 4 + [("Q4_K", "Q5_1")] * (LAYERS - 5),
        *("Q8_0", "Q8_0", "Q8_0", "Q8_0"),
        shard_starts=("token_embd.weight", "blk.11.ffn_up_exps.weight", "blk.40.ffn_down_exps.weight"),
        **_UNSLOTH,
    ),
}


def write(folder, release, *, add_tokenizer=None, edit=None):
    """Returns the shards. `edit(tensors)` may change the dict from names to types and shapes."""
    tensors = _tensors(release)
    if release.table_last:
        tensors[TABLE] = tensors.pop(TABLE)
    if edit:
        edit(tensors)
    shards = [{}]
    for name, tensor in tensors.items():
        if name in release.shard_starts:
            shards.append({})
        shards[-1][name] = tensor

    paths = [folder / f"model-{number + 1:05}-of-{len(shards):05}.gguf" for number in range(len(shards))]
    for number, (path, shard) in enumerate(zip(paths, shards, strict=True)):
        writer = gguf.GGUFWriter(path, "qwen4exp")
        if number == 0:
            add_keys(writer, _keys(release))
            if add_tokenizer:
                add_tokenizer(writer)
        else:
            writer.kv_data[0].clear()
        writer.add_uint16("split.no", number)
        writer.add_uint16("split.count", len(shards))
        writer.add_int32("split.tensors.count", len(tensors))
        _finish(writer, path, shard)
    return paths


def _finish(writer, path, tensors):
    size = 0
    for name, (kind, shape) in tensors.items():
        type_id, block_weights, block_bytes = _TYPES.get(kind, (kind, 1, 1))
        nbytes = math.prod(shape) // block_weights * block_bytes
        writer.add_tensor_info(name, shape[::-1], np.dtype(np.float32), nbytes, raw_dtype=type_id)
        size += nbytes + -nbytes % 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        file.truncate(file.tell() + -file.tell() % 32 + size)


def _keys(release):
    keys = flash_next.settings(LAYERS, release.expert_count)
    keys |= {"ple.image_token_id": 248_056}
    return keys | ({"attention.recurrent_layers": np.arange(LAYERS) % 4 != 3} if release.lists_layers else {})


def _tensors(release):
    """From each name to its type and shape."""
    kinds = {
        "token_embd": release.embedding,
        "output": release.output,
        "per_layer_token_embd": release.table,
        r".*hc_.*(down|up)": release.mixers,
        r".*_inject|ssm_alpha|ssm_beta": release.small,
        r"ffn_gate_inp.*": release.routers,
        r"attn_(q|k|v|output|qkv|gate)|ssm_out|ffn_(gate|up)_shexp": release.projections,
        "ffn_down_shexp": release.shared_down,
        r"indexer\.._proj": "BF16",
        "ple_key": release.ple_key,
        "ple_value": release.ple_value,
        "ple_conv1d": release.ple_conv,
        ".*": "F32",
    }
    turns = {pattern: itertools.cycle(names.split()) for pattern, names in kinds.items()}
    tensors = {}
    for name, shape in flash_next.shapes(LAYERS, release.expert_count):
        layer, part = re.fullmatch(r"(?:blk\.(\d+)\.)?(.*?)(?:\.weight)?", name).groups()
        if part.endswith("_exps"):
            kind = release.experts[int(layer)][part == "ffn_down_exps"]
        else:
            kind = next(next(turn for pattern, turn in turns.items() if re.fullmatch(pattern, part)))
        tensors[name] = kind, shape
    return tensors


def flash_next_header(**changes):
    """Returns the published model's header with these keys changed. No file lies behind it."""
    path, tensors = Path("model.gguf"), {}
    for name, shape in flash_next.shapes():
        kind = BY_NAME["F32" if len(shape) == 1 or "conv1d" in name else "IQ4_NL"]
        nbytes = math.prod(shape) // kind.block_weights * kind.block_bytes
        tensors[name] = Tensor(name, kind, shape, path, 0, nbytes)
    keys = {f"qwen4exp.{key}": value for key, value in (flash_next.settings() | changes).items()}
    return ModelFile((path,), {"general.architecture": "qwen4exp", **keys}, tensors)


def qwen3_30b_header():
    """Returns a header with Qwen3-30B-A3B's shapes in Q4_K. No file lies behind it."""
    path, kind, tensors = Path("model.gguf"), BY_NAME["Q4_K"], {}
    for name, shape in qwen3_shape.shapes():
        own = BY_NAME["F32"] if len(shape) == 1 else kind
        tensors[name] = Tensor(
            name, own, shape, path, 0, math.prod(shape) // own.block_weights * own.block_bytes
        )
    keys = {f"qwen3moe.{key}": value for key, value in qwen3_shape.SETTINGS.items()}
    return ModelFile((path,), keys | {"general.architecture": "qwen3moe"}, tensors)
