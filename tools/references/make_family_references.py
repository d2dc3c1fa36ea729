"""Records transformers' answers for the tiny models of `family_models`, and what llama.cpp converts them to.

    LLAMA_CPP_SOURCE=... $LLAMA_CPP_PYTHON -m tools.references.make_family_references [NAME ...]

Of the converter's file it keeps the architecture's keys, and each tensor's type and a digest of its values.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import transformers

from tools.references.family_models import FAMILIES, checkpoint, digest
from tools.references.make_references import CUT_GAP, Reference, clear_case, record_all, write_answers
from tools.references.reference_models import VOCABULARY

_PROMPTS = (1, 19, 150)  # the last passes every sliding window, and wraps round its ring

# The converter takes only tokenizers that it knows, so it writes none.
_CONVERT = """
import json, sys
source, name, folder = sys.argv[1:]
sys.path[:0] = [source, source + "/gguf-py"]
import convert_hf_to_gguf as script
import gguf
from conversion import get_model_class

model = get_model_class(name)
model.set_vocab = model._set_vocab_none
flags = ["--no-mtp"] if "Next" in name else []
sys.argv[1:] = [folder, "--outtype", "f16", "--outfile", folder + "/model.gguf", *flags]
script.main()
reader = gguf.GGUFReader(folder + "/model.gguf")
keys = {key: [field.types[-1].name, field.contents()] for key, field in reader.fields.items()}
tensors = {each.name: [each.tensor_type.name, each.data.ravel().tolist()] for each in reader.tensors}
print(json.dumps([keys, tensors]))
"""


def _conversion(config: dict[str, Any], tensors: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        vocabulary = {"model": {"vocab": dict.fromkeys(range(VOCABULARY))}, "added_tokens": []}
        Path(folder, "tokenizer.json").write_text(
            json.dumps(vocabulary)
        )  # by which it cuts Gemma's embedding
        safetensors.numpy.save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
        command = [
            sys.executable,
            "-c",
            _CONVERT,
            os.environ["LLAMA_CPP_SOURCE"],
            config["architectures"][0],
            folder,
        ]
        result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    if result.returncode:
        raise SystemExit(result.stderr[-2000:])
    keys, written = json.loads(result.stdout.splitlines()[-1])
    architecture = keys["general.architecture"][1]
    own = {key.partition(".")[2]: value for key, value in keys.items() if key.startswith(f"{architecture}.")}
    digests = {name: [kind, digest(np.array(values))] for name, (kind, values) in written.items()}
    return {"architecture": architecture, "keys": own, "tensors": digests}


def _record(name: str) -> None:
    config = FAMILIES[name]
    tensors = {key: np.ascontiguousarray(values) for key, values in checkpoint(name).items()}
    conversion = _conversion(config, tensors)
    trunk = {
        key: values for key, values in tensors.items() if f".layers.{config['num_hidden_layers']}." not in key
    }
    reference = Reference(transformers.AutoModelForCausalLM, config, trunk, CUT_GAP)
    cases = [{"mutation": None, **clear_case(reference, length)} for length in _PROMPTS]
    write_answers(name, cases, conversion=conversion)


if __name__ == "__main__":
    record_all(FAMILIES, _record)
