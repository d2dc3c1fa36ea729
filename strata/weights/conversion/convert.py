"""Converts a safetensors checkpoint to one GGUF file, laid out as llama.cpp's converter does."""

import contextlib
import math
import os
import shutil
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from strata._errors import ModelError
from strata.linux.files import whole_file
from strata.weights.conversion.checkpoint import read_tensors
from strata.weights.conversion.config import (
    CONFIG_FILE,
    Config,
    add_hyperparameters,
    has_tower,
    llama3_rope_divisors,
    read_config,
    sampling_keys,
)
from strata.weights.conversion.tensors import Recipe, plan_tensors
from strata.weights.conversion.towers import TOWER_PREFIXES
from strata.weights.conversion.vocabulary import add_vocabulary
from strata.weights.gguf_files.types import BY_NAME, QuantType

QUANTS = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")
DEFAULT_QUANT = "Q8_0"

_HEADER_ALLOWANCE = 16 << 20
_ROPE_DIVISORS = "rope_freqs.weight"
_F16_MAX = float(np.finfo(np.float16).max)


@dataclass(frozen=True, slots=True)
class _OutputTensor:
    name: str
    shape: tuple[int, ...]
    type: QuantType
    chunks: Iterator[NDArray[np.float32]]  # whole rows, read on demand

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) // self.type.block_weights * self.type.block_bytes


def convert(
    source: Path,
    target: Path,
    quant: str = DEFAULT_QUANT,
    *,
    progress: Callable[[str, int, int], None] | None = None,
    name: str | None = None,
    chunk_values: int = 1 << 20,
    hollow: bool = False,
) -> None:
    """Write the checkpoint in the folder `source` to `target`, which appears whole or not at all.

    `progress("convert", done, total)` counts bytes written, and may raise to abort. `name` is what
    the file and any message call the model, instead of its folder. About `chunk_values` weights are in
    memory at a time. A `hollow` file has a hole in place of the weights, which are not read.
    """
    quant = check_quant(quant)
    label = name or str(source)
    _check_source(source)
    config = read_config(source, label)
    tensors = read_tensors(source)
    if has_tower(source):  # which `convert_tower` writes
        names = (name for name in tensors if not name.startswith(TOWER_PREFIXES))
        tensors = {name.replace("model.text_model.", "model.", 1): tensors[name] for name in names}
    outputs = _outputs(config, plan_tensors(config, tensors, label), BY_NAME[quant], chunk_values)

    writer = gguf.GGUFWriter(None, config.architecture)
    writer.add_type("model")
    writer.add_name(os.fsencode(name or source.resolve().name).decode(errors="replace"))
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in sampling_keys(source).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    add_hyperparameters(writer, config)
    add_vocabulary(writer, source, config, label)
    for output in outputs:
        raw_type = gguf.GGMLQuantizationType(output.type.id)
        writer.add_tensor_info(output.name, output.shape, np.dtype(np.float32), output.nbytes, raw_type)

    if hollow:
        _write_hollow(target, writer, outputs)
        return
    total = sum(output.nbytes for output in outputs)
    with contextlib.closing(_write_atomically(target, writer, outputs)) as steps:
        for done in steps:
            if progress:
                progress("convert", done, total)


def check_convertible(source: Path, label: str) -> None:
    """Refuse an unsupported architecture or tokenizer. The weights need not be there yet."""
    config = read_config(source, label)
    add_vocabulary(gguf.GGUFWriter(None, config.architecture), source, config, label)


def check_quant(quant: str) -> str:
    """Returns the proper spelling of a type that `convert` can write."""
    if quant.upper() not in QUANTS:
        raise ModelError(
            f"Strata converts to {', '.join(QUANTS)}, not {quant!r}; "
            "run llama-quantize on an F16 conversion, or use a GGUF repository of the model"
        )
    return quant.upper()


def _check_source(source: Path) -> None:
    try:
        if not source.is_dir():
            problem = "is not a folder" if source.exists() else "does not exist"
            raise ModelError(f"{source} {problem}; give a folder of safetensors files, or hf:OWNER/REPO")
        if not (source / CONFIG_FILE).exists():
            raise ModelError(f"{source} has no {CONFIG_FILE}; give the folder of a Hugging Face checkpoint")
    except OSError as error:
        raise ModelError(f"cannot read {source}: {error.strerror}") from None


def _check_target(target: Path, nbytes: int) -> None:
    if target.exists() and not _is_gguf_or_empty(target):
        raise ModelError(f"{target} exists and is not a GGUF file; choose another name")
    free = shutil.disk_usage(target.parent).free
    if free < nbytes:
        raise ModelError(
            f"{target} needs {nbytes / 1e6:,.0f} MB, but its disk has {free / 1e6:,.0f} MB free; make room"
        )


def _is_gguf_or_empty(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) in (b"GGUF", b"")


def _outputs(
    config: Config, recipes: list[Recipe], quant: QuantType, chunk_values: int
) -> list[_OutputTensor]:
    outputs = [
        _OutputTensor(each.name, each.shape, _type_for(each, quant), _chunks(each, chunk_values))
        for each in recipes
    ]
    if config.rope.kind == "llama3":
        divisors = llama3_rope_divisors(config)
        outputs.insert(0, _OutputTensor(_ROPE_DIVISORS, divisors.shape, BY_NAME["F32"], iter([divisors])))
    return outputs


def _type_for(recipe: Recipe, quant: QuantType) -> QuantType:
    """Returns a tensor's type: F32 for vectors and routers, F16 for rows that are not whole blocks, or
    `quant`.
    """
    if len(recipe.shape) == 1 or recipe.name.endswith(".ffn_gate_inp.weight"):
        return BY_NAME["F32"]
    return BY_NAME["F16"] if recipe.shape[-1] % quant.block_weights else quant


def _chunks(recipe: Recipe, chunk_values: int) -> Iterator[NDArray[np.float32]]:
    """Reads a tensor's values in GGUF's order, some whole rows at a time."""
    row = recipe.shape[-1] if len(recipe.shape) > 1 else 1
    for run in recipe.runs:
        if recipe.head_size:
            halves = run.source.read(run.start, run.count).reshape(2, recipe.head_size // 2, row)
            yield halves.swapaxes(0, 1).reshape(recipe.head_size, row)
        else:
            step = max(1, chunk_values // row) * row
            for done in range(0, run.count, step):
                yield run.source.read(run.start + done, min(step, run.count - done)).reshape(-1, row)


def _write_atomically(
    target: Path, writer: gguf.GGUFWriter, outputs: list[_OutputTensor]
) -> Generator[int, None, None]:
    """Writes the file, and yields the bytes of weights so far. Closed early, it leaves nothing behind."""
    try:
        _check_target(target, sum(output.nbytes for output in outputs) + _HEADER_ALLOWANCE)
        with whole_file(target) as partial:
            yield from _write(partial, writer, outputs)
    except OSError as error:
        raise ModelError(f"cannot write {target}: {error.strerror}") from None


def _write(path: Path, writer: gguf.GGUFWriter, outputs: list[_OutputTensor]) -> Iterator[int]:
    done = 0
    yield done
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    # The writer wants each tensor whole in memory, so we append the data ourselves.
    with path.open("ab") as file:
        for output in outputs:
            writer.write_padding(file, file.tell())
            for chunk in output.chunks:
                done += file.write(_encode(chunk, output))
                yield done
        writer.write_padding(file, file.tell())


def _write_hollow(path: Path, writer: gguf.GGUFWriter, outputs: list[_OutputTensor]) -> None:
    for _ in _write(path, writer, [each for each in outputs if each.name == _ROPE_DIVISORS]):  # it is first
        pass
    os.truncate(
        path,
        path.stat().st_size + sum(writer.ggml_pad(each.nbytes, writer.data_alignment) for each in outputs),
    )


def _encode(values: NDArray[np.float32], output: _OutputTensor) -> bytes:
    peak = float(np.abs(values).max())
    if not math.isfinite(peak):
        raise ModelError(f"the weights for {output.name} are not all finite; download the checkpoint again")
    if peak > _F16_MAX and output.type.name not in ("F32", "BF16"):
        raise ModelError(f"the weights for {output.name} are too large for {output.type.name}; use BF16")
    # The inverse scale of a block of tiny weights overflows. Its stored scale is zero, so no harm is done.
    with np.errstate(over="ignore", invalid="ignore"):
        return gguf.quants.quantize(values, gguf.GGMLQuantizationType(output.type.id)).tobytes()
