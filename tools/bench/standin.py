"""Writes the stand-in: a GGUF with Qwen3.8-Flash-Next's shapes, filled with noise.

    python -m tools.bench.standin OUTPUT [--layers 48] [--experts 512] [--mix q2_0] [--table small] [--hollow]

It takes 38 GB at full size, and llama.cpp loads it. It has no tokenizer, so it takes token ids, and its
n-gram table is a hundredth of the real one. Its routers are noise and its logits are flat, so it says nothing
of hit rates or of drafts, and engines are compared on it by logits, never by greedy ids.

With `--mix iq3_s` its experts have the types of the IQ3_S release: 54 GB, or 29 GB with `--experts 256`.
With `--table full` its n-gram table has the real size, 29 GB. `--table hole` declares such a table and leaves
a hole in its place, for a model that is given `--ple-gguf`.
"""

import argparse
from pathlib import Path

from strata.models import flash_next
from strata.weights.gguf_files.types import BY_NAME
from strata.weights.gguf_files.writing import Output, write_gguf
from tools.bench.noise import Noise, constant

# A letter for each layer names the type of its experts' gate and up matrices. Their down matrices are IQ4_NL
# where it is a capital, and Q2_0 elsewhere.
MIXES = {"q2_0": "q" * 48, "iq3_s": "EdDDDDDEdDdDedEDEFEDefEDDFDFFFeEDEDFdEEDFEEEFFEG"}
_LETTERS = {"q": "Q2_0", "d": "IQ2_S", "e": "IQ3_XXS", "f": "IQ3_S", "g": "IQ4_XS"}

END_OF_TURN = 248_046  # the id that the engine takes to end a turn

_NGRAM_ROWS = {"small": 200_000, "full": 20_000_000, "hole": 20_000_000}  # about, for each of 16 heads
_NGRAM_TABLE = "per_layer_token_embd"
_CONSTANTS = {"ssm_a": -0.1, "ssm_dt.bias": 0.0}  # and every norm is 1
# Any other matrix is Q4_K, but for those of the hyper-connections, which are BF16.
_TYPES = {
    "output": "Q5_K",
    _NGRAM_TABLE: "IQ4_NL",
    "ffn_down_shexp": "Q4_0",  # its rows are too short for Q4_K
    **dict.fromkeys(["ffn_gate_inp", "indexer.q_proj", "indexer.k_proj", "ssm_alpha", "ssm_beta"], "BF16"),
    **dict.fromkeys(["ffn_gate_inp_shexp", "ssm_conv1d", "ple_conv1d"], "F32"),
}


def write(
    target: Path,
    layers: int = 48,
    experts: int = 512,
    mix: str = "q2_0",
    hollow: bool = False,
    table: str = "small",
) -> Path:
    """Writes the stand-in.

    A `hollow` file is sparse and reads as zeros, which is enough for a memory plan.
    """
    noise, outputs = Noise(), []
    ngram_rows = [_NGRAM_ROWS[table] + 3 + 10 * head for head in range(16)]
    for name, shape in flash_next.shapes(layers, experts):
        layer, role = layer_and_role(name)
        if role == _NGRAM_TABLE:
            shape = (shape[0], sum(ngram_rows))
        if "norm" in role or role in _CONSTANTS:
            kind, chunks = BY_NAME["F32"], constant(shape, _CONSTANTS.get(role, 1.0))
        else:
            kind = BY_NAME[type_of(role, MIXES[mix][layer])]
            # An embedding has entries of size 1, and a matrix keeps the size of its input.
            chunks = noise.chunks(kind, shape, 1.0 if "token_embd" in role else shape[0] ** -0.5)
        is_hole = hollow or (role, table) == (_NGRAM_TABLE, "hole")
        outputs.append(Output(name, kind, shape, () if is_hole else chunks))
    keys = flash_next.settings(layers, experts, ngram_rows) | {
        # llama.cpp wants these two as well.
        "vocab_size": flash_next.VOCABULARY,
    }
    tokenizer: dict[str, str | int] = {
        "tokenizer.ggml.model": "none",
        "tokenizer.ggml.eos_token_id": END_OF_TURN,
    }
    write_gguf(target, "qwen4exp", keys, outputs, lambda done, total: None, tokenizer)
    return target


def layer_and_role(name: str) -> tuple[int, str]:
    """Splits a tensor's name. One outside the layers counts as layer 0's."""
    role = name.removesuffix(".weight")
    if not role.startswith("blk."):
        return 0, role
    _, layer, role = role.split(".", 2)
    return int(layer), role


def type_of(role: str, letter: str) -> str:
    """Returns the type of a matrix in a layer that has this letter in its mix."""
    if role == "ffn_down_exps":
        return "IQ4_NL" if letter.isupper() else "Q2_0"
    if role.endswith("_exps"):
        return _LETTERS[letter.lower()]
    return _TYPES.get(role, "BF16" if "hc_" in role else "Q4_K")


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a GGUF of noise with Flash-Next's shapes.")
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, choices=range(4, 49), default=48, metavar="4..48")
    parser.add_argument("--experts", type=int, choices=range(10, 513), default=512, metavar="10..512")
    parser.add_argument("--mix", choices=MIXES, default="q2_0", help="the experts' types")
    parser.add_argument("--table", choices=_NGRAM_ROWS, default="small", help="of n-grams")
    parser.add_argument("--hollow", action="store_true", help="a sparse file of zeros, for memory plans")
    given = parser.parse_args()
    try:
        write(given.output, given.layers, given.experts, given.mix, given.hollow, given.table)
    except OSError as error:
        raise SystemExit(f"cannot write {given.output}: {error.strerror}") from None


if __name__ == "__main__":
    main()
