"""Real models as GGUF files, made on demand and kept, and the llama.cpp build to compare with."""

import os
import subprocess
from pathlib import Path

from strata._paths import cache_dir
from strata.weights.convert import convert
from strata.weights.hub import fetch_checkpoint

REPOSITORIES = {
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


def llama_cpp_bin():
    return _folder("LLAMA_CPP_BIN", "llama-quantize", "the bin folder of a llama.cpp build")


def llama_cpp_source():
    return _folder("LLAMA_CPP_SOURCE", "convert_hf_to_gguf.py", "llama.cpp's source folder")


def llama_cpp_python():
    """llama.cpp's converter and transformers need other versions of our own dependencies."""
    python = os.environ.get("LLAMA_CPP_PYTHON")
    if not python:
        raise RuntimeError("set LLAMA_CPP_PYTHON to a Python that has torch, transformers and sentencepiece")
    return python


def real_checkpoint(name):
    return fetch_checkpoint(f"hf:{REPOSITORIES[name]}")


def models_folder():
    folder = Path(os.environ.get("STRATA_VERIFY_MODELS") or cache_dir() / "verify")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def real_model(name, quant):
    """F16 and Q8_0 come from our converter; any other type from llama-quantize, given our F16."""
    path = models_folder() / f"{name}-{quant}.gguf"
    if path.exists():
        return path
    if quant in ("F16", "Q8_0"):
        convert(real_checkpoint(name), path, quant, name=REPOSITORIES[name])
    else:
        _quantize(llama_cpp_bin(), real_model(name, "F16"), path, quant)
    return path


def expanded(model, target):
    """The same weights in F16, as llama.cpp decodes them."""
    _quantize(llama_cpp_bin(), model, target, "F16", "--allow-requantize")
    return target


def _quantize(bin_folder, source, target, quant, *flags):
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        command = [bin_folder / "llama-quantize", *flags, source, partial, quant]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=1800)
        if result.returncode:
            raise RuntimeError(f"llama-quantize could not make {target}:\n{result.stderr[-2000:]}")
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _folder(variable, landmark, description):
    folder = os.environ.get(variable)
    if not folder or not Path(folder, landmark).exists():
        raise RuntimeError(f"set {variable} to {description}, which holds {landmark}")
    return Path(folder).absolute()
