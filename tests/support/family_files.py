"""Writes the models of `tools.references.family_models` as llama.cpp's converter did."""

import json

import gguf
import numpy as np

from tests.support import reference_files, vocabulary
from tools.references.family_models import converted
from tools.references.reference_models import ANSWERS, VOCABULARY


def conversion(name):
    """The converter's `architecture`, its `keys` with their types, and its `tensors`' types and digests."""
    return json.loads((ANSWERS / f"{name}.json").read_text())["conversion"]


def write(folder, name, edit=None, types=None, **tokenizer):
    """`edit(keys, tensors)` may change both dicts first. `types(name, kind)` gives a tensor another type."""
    recorded, tensors = conversion(name), converted(name)
    keys = {
        key: np.array(value, kind.lower()) if isinstance(value, list) else value
        for key, (kind, value) in recorded["keys"].items()
    }
    if name == "mistral":  # which our converter writes, and llama.cpp's does not
        keys["attention.sliding_window"] = 50
    if edit:
        edit(keys, tensors)
    folder.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(folder / "model.gguf", recorded["architecture"])
    reference_files.add_keys(writer, keys)
    vocabulary.add_tokenizer(writer, VOCABULARY, **tokenizer)
    for tensor, values in tensors.items():
        kind = recorded["tensors"].get(tensor, ["F32"])[0]
        raw = gguf.GGMLQuantizationType[types(tensor, kind) if types else kind]
        writer.add_tensor(tensor, gguf.quants.quantize(np.ascontiguousarray(values), raw), raw_dtype=raw)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"


def experts_in(kind):
    """A `types` that gives the routed experts' weights this one."""
    return lambda name, own: kind if name.endswith("_exps.weight") else own
