"""Writes a stand-in for a published model of another family: its shapes and types, filled with noise.

    python -m tools.bench.standin_family NAME OUTPUT [--zero-experts]

llama.cpp loads it. It has no tokenizer. With `--zero-experts` the experts are holes in the file, which then
takes little room. No kernel's work depends on a weight's value, and the routers still choose at random.
"""

import argparse
import math
from pathlib import Path

from strata.weights.gguf_files.types import BY_NAME
from strata.weights.gguf_files.writing import Output, write_gguf
from tools.bench.noise import Noise, constant
from tools.references.published_families import LAYOUTS, Layout

_CONSTANTS = {".bias": 0.0, "sinks.weight": 0.0, "ssm_a": -0.1}  # by a name's end. Any other vector is 1


def write(target: Path, layout: Layout, zero_experts: bool = False) -> Path:
    """Writes the stand-in as one file."""
    noise, outputs = Noise(), []
    for name, shape, type_name in layout.tensors():
        kind = BY_NAME[type_name]
        if len(shape) == 1 or name.endswith(".bias"):
            value = next((value for end, value in _CONSTANTS.items() if name.endswith(end)), 1.0)
            chunks = constant((math.prod(shape),), value)
        else:
            chunks = noise.chunks(kind, shape, 1.0 if "token_embd" in name else shape[0] ** -0.5)
        outputs.append(Output(name, kind, shape, () if zero_experts and len(shape) == 3 else chunks))
    keys = {**layout.keys, "vocab_size": layout.outside["token_embd"][1]}
    tokenizer = {"tokenizer.ggml.model": "none"}
    write_gguf(target, layout.architecture, keys, outputs, lambda done, total: None, tokenizer)
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=LAYOUTS)
    parser.add_argument("output", type=Path)
    parser.add_argument("--zero-experts", action="store_true")
    given = parser.parse_args()
    try:
        write(given.output, LAYOUTS[given.name], given.zero_experts)
    except OSError as error:
        raise SystemExit(f"cannot write {given.output}: {error.strerror}") from None


if __name__ == "__main__":
    main()
