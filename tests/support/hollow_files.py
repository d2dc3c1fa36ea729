"""Sparse files with the headers of the published Qwen3.8-Flash-Next files, and no weights."""

import itertools
import math
from dataclasses import dataclass, replace

import gguf
import numpy as np

from tests.support.reference_files import add_keys

TABLE = "per_layer_token_embd.weight"
WIDTH, STREAMS, VOCABULARY, LAYERS = 2560, 10240, 248_320, 48
# Each type's id, and the weights and bytes of a block. The gguf package lacks Q2_0.
_TYPES = {kind.name: (kind, *size) for kind, size in gguf.GGML_QUANT_SIZES.items()} | {"Q2_0": (42, 64, 18)}
_LETTERS = dict(zip("abcdefg", "IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_XS".split(), strict=True))  # noqa: SIM905
_HEAD_ROWS = [20_000_000 + n for n in (3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171)]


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
    tensors = {name: (kind, shape) for name, kind, *shape in _tensors(release)}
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
    attends = np.arange(LAYERS) % 4 == 3
    return ({"attention.recurrent_layers": ~attends} if release.lists_layers else {}) | {
        "block_count": LAYERS,
        "embedding_length": WIDTH,
        "context_length": 262_144,
        "attention.head_count": 24,
        "attention.head_count_kv": 2,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.indexer.head_count": 4,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 2048,
        "attention.compress_ratios": np.int32(4 * attends),
        "full_attention_interval": 4,
        "rope.dimension_count": 64,
        "rope.freq_base": 1e7,
        "rope.dimension_sections": np.int32([11, 11, 10, 0]),
        "ssm.group_count": 16,
        "ssm.time_step_rank": 48,
        "ssm.state_size": 128,
        "ssm.inner_size": 6144,
        "ssm.conv_kernel": 4,
        "expert_count": release.expert_count,
        "expert_used_count": 10,
        "expert_feed_forward_length": 640,
        "expert_shared_feed_forward_length": 640,
        "hyper_connection.count": 4,
        "hyper_connection.low_rank": 320,
        "embedding_length_per_layer_input": 160,
        "ple.layers": np.int32([1]),
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 8,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": 248_044,
        "ple.image_token_id": 248_056,
        "ple.layer_multipliers": np.uint64([23703573157769, 20109073645365, 8052911324071]),
        "ple.head_vocab_sizes": np.uint64(_HEAD_ROWS),
        "ple.head_offsets": np.uint64([0, *itertools.accumulate(_HEAD_ROWS[:-1])]),
    }


def _tensors(release):
    """The name, the type and then the shape of each, in GGUF's order of dimensions."""
    yield "token_embd.weight", release.embedding, WIDTH, VOCABULARY
    yield "output.weight", release.output, WIDTH, VOCABULARY
    yield TABLE, release.table, 160, 320_001_536
    yield from ((f"{name}.weight", *rest) for name, *rest in _mixer(release, "output_hc"))
    projections, downs = (
        itertools.cycle(kinds.split()) for kinds in (release.projections, release.shared_down)
    )
    for layer in range(LAYERS):
        for name, *rest in _layer(release, layer, projections, downs):
            yield f"blk.{layer}.{name}" + ("" if name in ("ssm_a", "ssm_dt.bias") else ".weight"), *rest


def _mixer(release, name):
    yield f"{name}_norm", "F32", STREAMS
    yield f"{name}_down", release.mixers, STREAMS, 320
    yield f"{name}_up", release.mixers, 320, STREAMS


def _layer(release, layer, projections, downs):
    for name in ("hc_attn", "hc_ffn"):
        yield from _mixer(release, name)
        yield f"{name}_inject", release.small, STREAMS, 4
    gate_and_up, down = release.experts[layer]
    yield "ffn_gate_inp", release.routers, WIDTH, release.expert_count
    yield "ffn_gate_inp_shexp", release.routers, WIDTH
    for part in ("gate", "up"):
        yield f"ffn_{part}_exps", gate_and_up, WIDTH, 640, release.expert_count
        yield f"ffn_{part}_shexp", next(projections), WIDTH, 640
    yield "ffn_down_exps", down, 640, WIDTH, release.expert_count
    yield "ffn_down_shexp", next(downs), 640, WIDTH
    if layer % 4 == 3:
        for part, rows in {"q": 12288, "k": 512, "v": 512}.items():
            yield f"attn_{part}", next(projections), WIDTH, rows
        yield "attn_output", next(projections), 6144, WIDTH
        for part, rows in {"q": 512, "k": 128}.items():
            yield f"attn_{part}_norm", "F32", 256
            yield f"indexer.{part}_proj", "BF16", WIDTH, rows
            yield f"indexer.{part}_norm", "F32", 128
    else:
        yield "attn_qkv", next(projections), WIDTH, 10240
        yield "attn_gate", next(projections), WIDTH, 6144
        yield "ssm_out", next(projections), 6144, WIDTH
        yield from ((name, release.small, WIDTH, 48) for name in ("ssm_alpha", "ssm_beta"))
        yield from ((name, "F32", 48) for name in ("ssm_a", "ssm_dt.bias"))
        yield "ssm_conv1d", "F32", 4, 10240
        yield "ssm_norm", "F32", 128
    if layer == 1:
        yield "ple_key", release.ple_key, WIDTH, STREAMS
        yield "ple_value", release.ple_value, WIDTH, WIDTH
        yield "ple_conv1d", release.ple_conv, 4, STREAMS
        yield from ((f"ple_norm_{part}", "F32", STREAMS) for part in ("key", "query", "conv"))
