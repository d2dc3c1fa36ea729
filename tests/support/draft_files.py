"""Tiny models with a draft layer: in the model's file, in a GGUF of its own, or in upstream's directory."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np

from tests.support import deep_model, family_files, reference_files
from tests.support.vocabulary import add_tokenizer
from tools.references.reference_models import ANSWERS, DRAFT_RECIPES, VOCABULARY, checkpoint, draft_checkpoint

SHARED, DIRECTORY = DRAFT_RECIPES["qwen4exp-shared"], DRAFT_RECIPES["qwen4exp-directory"]
# The configuration of each model whose drafts are recorded.
RECORDED = {name: recipe.config for name, recipe in DRAFT_RECIPES.items()} | {
    "glm4moe": {"num_experts_per_tok": 3}
}
DEEP_SHARED = deep_model.RECIPE.but(mtp_num_hidden_layers=1, mtp_num_experts=20)
DEEP_DIRECTORY = DEEP_SHARED.but(moe_intermediate_size=DIRECTORY.config["moe_intermediate_size"])
# Not sorted, as upstream's is not.
DRAFT_VOCABULARY = [token * 37 % VOCABULARY for token in range(1, 151)]

_TYPE_IDS = {"f32": 0, "f16": 1, "q8_0": 8, "bf16": 30, "q2_0": 42}


@dataclass(frozen=True)
class Files:
    model: Path
    draft: Path | None = None  # a GGUF file. None: the layer is in the model's
    directory: Path | None = None  # upstream's, with the values of `draft`


def answers_path(name):
    return ANSWERS / f"drafts-{name}.json"


def recorded(name):
    """llama.cpp's `prompt`, `greedy`, `steps` and `first_logprobs` for a key of RECORDED.

    A step's `chain` follows the first `known` tokens of prompt and greedy. Each of its drafts has an
    `id`, a `logprob`, and as `top` the five likeliest ids with theirs. `first_logprobs` has those of
    every id for the first step: [drafts, vocabulary].
    """
    return json.loads(answers_path(name).read_text())


def write(folder, name):
    """The files for a key of RECORDED."""
    if name not in DRAFT_RECIPES:
        return Files(family_files.write(folder, name))
    recipe = DRAFT_RECIPES[name]
    if recipe is DIRECTORY:
        return write_directory(folder)
    return write_shared(folder) if recipe is SHARED else Files(reference_files.write(folder, recipe))


def write_shared(folder, recipe=SHARED, *, old_names=False, edit=None):
    """The trunk, and a draft that borrows its embedding and head. `edit(keys, tensors)` changes the draft."""
    model = reference_files.write(folder, trunk(recipe))
    keys, tensors = _draft_layer(recipe)
    if old_names:
        tensors = {re.sub(r".*\.hc_head", "output_hc", name): values for name, values in tensors.items()}
    if edit:
        edit(keys, tensors)
    stored = {name: (_plain_kind(name, values), values) for name, values in tensors.items()}
    return Files(model, _write_gguf(folder / "draft.gguf", keys, stored))


def write_directory(folder, recipe=DIRECTORY, *, vocabulary=None):
    """The trunk, upstream's directory, and the GGUF that the directory should become."""
    model = reference_files.write(folder, trunk(recipe))
    keys, tensors = _draft_layer(recipe)
    stored = {name: (_packed_kind(name, values), values) for name, values in tensors.items()}
    directory = _write_upstream(folder / "mtp", recipe)
    if vocabulary is not None:
        (directory / "draft_vocab.bin").write_bytes(np.array(vocabulary, "<i4").tobytes())
        keys["nextn.draft_vocabulary"] = np.int32(vocabulary)
        name = f"blk.{recipe.config['num_hidden_layers']}.nextn.shared_head_head.weight"
        stored[name] = "f16", _borrowed(recipe)["output.weight"][vocabulary]
    return Files(model, _write_gguf(folder / "draft.gguf", keys, stored), directory)


def write_for_peer(folder, name):
    """The values of `write` in F32, for llama.cpp: it rounds its inputs to suit any other type.

    Its `qwen4exp` crashes on fused q, k and v, and on a dense draft layer in a file where any layer has an
    indexer. So that draft always gets its own file, where llama.cpp wants an embedding, head and tokenizer.
    """
    if name not in DRAFT_RECIPES:
        return Files(family_files.write(folder, name, types=lambda *_: "F32"))
    recipe = DRAFT_RECIPES[name]
    if recipe.architecture != "qwen4exp":
        return Files(reference_files.write(folder, recipe, matrices=np.float32))
    model = reference_files.write(folder, replace(trunk(recipe), fused=False), matrices=np.float32)
    keys, tensors = _draft_layer(recipe)
    keys["attention.compress_ratios"][:] = 0
    if recipe is DIRECTORY:
        tensors = {name: _rounded(_packed_kind(name, values), values) for name, values in tensors.items()}
    stored = {name: ("f32", values) for name, values in (tensors | _borrowed(recipe)).items()}
    return Files(model, _write_gguf(folder / "draft.gguf", keys, stored, tokenizer=True))


def trunk(recipe):
    config = {key: value for key, value in recipe.config.items() if not key.startswith("mtp_")}
    return replace(recipe, config=config)


def _draft_layer(recipe):
    """In the separate forms, like the published draft, whatever the trunk has."""
    keys, tensors = reference_files.draft_layer(replace(recipe, merged=False, fused=False))
    return keys, {name: values[0] if "inp_shexp" in name else values for name, values in tensors.items()}


def _borrowed(recipe):
    weights = checkpoint(trunk(recipe).but(num_hidden_layers=0, ple_layer_ids=[]))
    embedding = weights["model.embed_tokens.weight"]
    return {"token_embd.weight": embedding, "output.weight": weights.get("lm_head.weight", embedding)}


def _plain_kind(name, values):
    return "f32" if values.ndim == 1 or "gate_inp" in name else "f16"


def _packed_kind(name, values):
    """The type that upstream gives a tensor, by its GGUF name."""
    if "norm" in name:
        return "f32"
    return "q2_0" if values.ndim == 3 else "bf16" if re.search("hc_|gate_inp", name) else "q8_0"


def _write_gguf(path, keys, stored, tokenizer=False):
    writer = gguf.GGUFWriter(path, "qwen4exp")
    reference_files.add_keys(writer, keys)
    if tokenizer:
        add_tokenizer(writer, VOCABULARY)
    for name, (kind, values) in stored.items():
        data = np.frombuffer(_encoded(kind, values), np.int8)  # as uint8 its type would be looked up
        writer.add_tensor(name, data, raw_shape=values.shape, raw_dtype=_TYPE_IDS[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _write_upstream(directory, recipe):
    """From the checkpoint's names and values, not from the GGUF's."""
    directory.mkdir()
    weights = {
        name.removeprefix("mtp.").removeprefix("layers.0."): values
        for name, values in sorted(draft_checkpoint(recipe).items())
    }
    gate_ups, downs = weights.pop("mlp.experts.gate_up_proj"), weights.pop("mlp.experts.down_proj")
    with (directory / "experts.bin").open("wb") as file:
        for gate_up, down in zip(gate_ups, downs, strict=True):
            alternating = np.array([row for pair in zip(*np.split(gate_up, 2), strict=True) for row in pair])
            (first_scales, first_codes), (last_scales, last_codes) = _q2_0(alternating), _q2_0(down)
            for plane in (_packed(first_codes), _packed(last_codes), first_scales, last_scales):
                file.write(plane.tobytes())

    lines, dense = [], bytearray()
    for name, values in weights.items():
        if values.ndim == 1:
            kind, values = "f32", values[None] + 1
        else:
            kind = "q8_0" if re.search("^fc_|_proj", name) else "bf16"
        dense += bytes(-len(dense) % 256)
        data = _encoded(kind, values)
        lines.append(f"{name} {kind} {values.shape[0]} {values.shape[1]} {len(dense)} {len(data)}\n")
        dense += data
    (directory / "dense.bin").write_bytes(dense)
    (directory / "dense.txt").write_text("".join(lines))
    return directory


def _q2_0(values):
    """Each block's scale, and its 64 codes. The peak takes code 3, so half of the scales are negative."""
    blocks = values.reshape(-1, 64)
    scales = (np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1) / 2).astype("<f2")
    return scales, (np.clip(np.rint(blocks / scales), -1, 2) + 1).astype(np.uint8)


def _packed(codes):
    return codes[:, 0::4] | codes[:, 1::4] << 2 | codes[:, 2::4] << 4 | codes[:, 3::4] << 6


def _encoded(kind, values):
    if kind == "q2_0":
        scales, codes = _q2_0(values)
        return np.hstack([scales.view(np.uint8), _packed(codes)]).tobytes()
    return gguf.quants.quantize(values, gguf.GGMLQuantizationType(_TYPE_IDS[kind])).tobytes()


def _rounded(kind, values):
    """What `_encoded` stands for."""
    if kind == "q2_0":
        scales, codes = _q2_0(values)
        return (scales * (codes.astype(np.float32) - 1)).reshape(values.shape)
    stored = gguf.GGMLQuantizationType(_TYPE_IDS[kind])
    return gguf.quants.dequantize(gguf.quants.quantize(values, stored), stored)
