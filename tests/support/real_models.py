"""Real models as GGUF files, made on demand and kept, and the llama.cpp build to compare with."""

import os
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

from strata._paths import cache_dir
from strata.weights.conversion.convert import convert
from strata.weights.hub.resolve import fetch_checkpoint

REPOSITORIES = {
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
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
        flags = (
            ["--imatrix", _importance(llama_cpp_bin(), real_model(name, "Q8_0"))] if quant == "IQ3_S" else []
        )
        _quantize(llama_cpp_bin(), real_model(name, "F16"), path, quant, *flags)
    return path


def _importance(bin_folder, source):
    """llama.cpp's importance matrix. Without one, IQ3_S triples Granite's perplexity, and llama.cpp then
    differs by 2% from itself on the same weights in F16.
    """
    text, matrix = source.with_suffix(".calibration"), source.with_suffix(".importance.gguf")
    text.write_text(topics["specialnames"] + topics["formatstrings"], encoding="utf-8")
    command = [
        bin_folder / "llama-imatrix",
        "-m",
        source,
        "-f",
        text,
        "-o",
        matrix,
        "-c",
        "512",
        "--chunks",
        "4",
    ]
    subprocess.run([*command, "--no-ppl"], check=True, capture_output=True, timeout=1800)
    return matrix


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
