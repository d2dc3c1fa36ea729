"""Writes a GGUF file from metadata and streams of stored bytes."""

import errno
import math
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import gguf
import numpy as np

from strata.linux.files import whole_file
from strata.weights.gguf_files.types import QuantType

_Kind = gguf.GGUFValueType


@dataclass(frozen=True, slots=True)
class Output:
    """One tensor to write."""

    name: str
    type: QuantType
    shape: tuple[int, ...]  # GGUF order: the length of a row comes first
    chunks: Iterable[bytes]  # read on demand. What they do not fill is a hole, and reads as zeros

    @property
    def nbytes(self) -> int:
        return self.type.bytes_of(math.prod(self.shape))


def write_gguf(
    target: Path,
    architecture: str,
    keys: Mapping[str, Any],
    outputs: Sequence[Output],
    progress: Callable[[int, int], None],
    labels: Mapping[str, str | int] | None = None,
) -> None:
    """Writes a GGUF file.

    `target` appears whole or not at all. `keys` lack their prefix, and their arrays are numpy's.

    `progress(done, total)` counts bytes of tensors, and may raise to abort. `labels` are keys in full.
    """
    total, done = sum(output.nbytes for output in outputs), 0
    progress(done, total)
    with whole_file(target) as partial:
        writer = _write_header(partial, architecture, keys, labels or {}, outputs)
        with partial.open("r+b") as file:
            end = file.seek(0, os.SEEK_END)
            for output in outputs:
                end = file.seek(writer.ggml_pad(end, writer.data_alignment)) + output.nbytes
                for chunk in output.chunks:
                    done += file.write(chunk)
                    progress(done, total)
            file.truncate(writer.ggml_pad(end, writer.data_alignment))


def check_room(folder: Path, outputs: Sequence[Output]) -> None:
    """Raises OSError if the disk of `folder` has no room for these tensors."""
    needed, free = sum(output.nbytes for output in outputs), shutil.disk_usage(folder).free
    if free < needed:
        raise OSError(errno.ENOSPC, f"{needed / 1e6:,.0f} MB are needed, and {free / 1e6:,.0f} MB are free")


def _write_header(
    path: Path,
    architecture: str,
    keys: Mapping[str, Any],
    labels: Mapping[str, str | int],
    outputs: Sequence[Output],
) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, architecture)
    for name, label in labels.items():
        writer.add_key_value(name, label, _scalar_kind(label))
    for key, value in keys.items():
        name = f"{architecture}.{key}"
        if not isinstance(value, np.ndarray):
            writer.add_key_value(name, value, _scalar_kind(value))
        elif value.size:  # the writer refuses an empty array
            kind = gguf.GGUFValueType[value.dtype.name.upper()]
            writer.add_key_value(name, value.tolist(), _Kind.ARRAY, kind)
    for output in outputs:
        raw_type = cast(gguf.GGMLQuantizationType, output.type.id)  # which lacks the newest types
        writer.add_tensor_info(output.name, output.shape[::-1], np.dtype(np.float32), output.nbytes, raw_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    return writer


def _scalar_kind(value: Any) -> gguf.GGUFValueType:
    """Returns a value's GGUF type. llama.cpp wants 32 bits, so more are used only for what does not fit."""
    if type(value) is int:
        return _Kind.INT64 if value < 0 else _Kind.UINT64 if value >> 32 else _Kind.UINT32
    if type(value) is float and abs(value) > float(np.finfo(np.float32).max):
        return _Kind.FLOAT64
    return _Kind.get_type(value)
