"""A GGUF model on disk: its metadata, and where each tensor lies in its shards."""

import math
import os
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from strata._errors import ModelError
from strata.weights.header import (
    Header,
    HeaderError,
    IncompleteHeaderError,
    StringArray,
    decode_strings,
    parse_header,
)
from strata.weights.shards import shard_names
from strata.weights.types import QuantType

# A header does not state its length, so we try these in turn. 248,320 tokens need about 11 MiB.
_HEADER_READS = (16 << 20, 64 << 20, 256 << 20)

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    type: QuantType
    shape: tuple[int, ...]  # GGUF order: the length of a row comes first
    path: Path
    offset: int  # from the start of the file at `path`
    nbytes: int


@dataclass(frozen=True, eq=False)
class ModelFile:
    """The getters take full key names. Without a `default`, a missing key is a ModelError."""

    paths: tuple[Path, ...]
    metadata: Mapping[str, Any] = field(repr=False)
    tensors: Mapping[str, Tensor] = field(repr=False)

    @property
    def path(self) -> Path:
        return self.paths[0]

    @property
    def architecture(self) -> str:
        return self.text("general.architecture")

    def integer(self, key: str, default: int | None = None) -> int:
        return self._get(key, default, (int,), "an integer")

    def number(self, key: str, default: float | None = None) -> float:
        value = float(self._get(key, default, (int, float), "a number"))
        if key in self.metadata and not math.isfinite(value):
            raise self._ill_typed(key, "a finite number")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        return self._get(key, default, (str,), "text")

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self._get(key, default, (bool,), "true or false")

    def strings(self, key: str) -> list[str]:
        return self._get(key, None, (list,), "a list of strings")

    def _get(self, key: str, default: _T | None, kinds: tuple[type, ...], expected: str) -> _T:
        if key not in self.metadata:
            if default is None:
                raise ModelError(f"{self.path} lacks the key {key}; download or convert it again")
            return default
        value: _T = self.metadata[key]
        if type(value) not in kinds:
            raise self._ill_typed(key, expected)
        return value

    def _ill_typed(self, key: str, expected: str) -> ModelError:
        return ModelError(f"{self.path}: the key {key} must be {expected}; use another file of this model")


def open_model(path: str | os.PathLike[str]) -> ModelFile:
    """Read and check the headers of the model to which `path` belongs. No file stays open."""
    named = Path(path)
    header = _read_header(named)
    headers = _read_shards(named, header) if _split_value(named, header, "count", 1) > 1 else {named: header}
    first = next(iter(headers))

    tensors: dict[str, Tensor] = {}
    for shard, header in headers.items():
        for entry in header.tensors:
            if entry.name in tensors:
                raise ModelError(f"{shard} repeats the tensor {entry.name}; download or convert it again")
            offset = header.data_offset + entry.offset
            tensors[entry.name] = Tensor(entry.name, entry.type, entry.shape, shard, offset, entry.nbytes)
    if len(headers) > 1 and len(tensors) != _split_value(first, headers[first], "tensors.count", 0):
        raise ModelError(f"the shards of {first} do not hold all of its tensors; download them again")

    model = ModelFile(tuple(headers), _Metadata(first, headers[first].metadata), tensors)
    model.text("general.architecture")
    return model


def read_tensor(tensor: Tensor) -> bytes:
    """The stored bytes of a small tensor. This blocks: large ones go through `DirectReader`."""
    return _read_exactly(tensor.path, tensor.offset, tensor.nbytes)


class _Metadata(Mapping[str, Any]):
    """Reads an array of strings from the file each time it is asked for, and never keeps it."""

    def __init__(self, path: Path, values: dict[str, Any]) -> None:
        self._path = path
        self._values = values

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        if not isinstance(value, StringArray):
            return value
        try:
            return decode_strings(_read_exactly(self._path, value.offset, value.nbytes))
        except IncompleteHeaderError:
            raise ModelError(f"{self._path} changed while it was in use; start again") from None

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def _read_shards(named: Path, header: Header) -> dict[Path, Header]:
    count = _split_value(named, header, "count", 1)
    paths = [named.with_name(name) for name in shard_names(named.name)]
    if len(paths) != count:
        raise ModelError(
            f"{named} is one of {count} shards, but its name does not say so; "
            f"name them NAME-00001-of-{count:05}.gguf and so on"
        )
    total = _split_value(named, header, "tensors.count", 0)
    headers = {}
    for number, path in enumerate(paths):
        if not path.exists():
            raise ModelError(f"{path} is missing; download all {count} shards into one folder")
        shard = header if path == named else _read_header(path)
        found = [_split_value(path, shard, key, -1) for key in ("no", "count", "tensors.count")]
        if found != [number, count, total]:
            raise ModelError(f"{path} is not shard {number + 1} of this model; download it again")
        headers[path] = shard
    return headers


def _split_value(path: Path, header: Header, key: str, default: int) -> int:
    return ModelFile((path,), header.metadata, {}).integer(f"split.{key}", default)


def _read_header(path: Path) -> Header:
    size = _file_size(path)
    for limit in _HEADER_READS:
        try:
            header = parse_header(_read_exactly(path, 0, min(size, limit)))
        except HeaderError as error:
            raise ModelError(f"{path} {error}") from None
        except IncompleteHeaderError:
            if size <= limit:
                raise ModelError(f"{path} is truncated inside its header; download it again") from None
            continue
        needed = max(
            (header.data_offset + entry.offset + entry.nbytes for entry in header.tensors), default=0
        )
        if size < needed:
            raise ModelError(f"{path} is truncated: it has {size:,} of {needed:,} bytes; download it again")
        return header
    raise ModelError(f"{path} has a damaged header (longer than {limit >> 20} MiB); download it again")


def _file_size(path: Path) -> int:
    try:
        status = path.stat()
    except FileNotFoundError:
        raise ModelError(f"{path} does not exist; give the path of a .gguf file, or hf:OWNER/REPO") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise ModelError(f"{str(path)!r} is not a valid path; give the path of a .gguf file") from None
    if stat.S_ISDIR(status.st_mode):
        if any(path.glob("*.safetensors")):
            raise ModelError(f"{path} is a safetensors folder, not a GGUF file; run `strata convert` on it")
        raise ModelError(f"{path} is a folder; give the path of a .gguf file")
    # Opening a pipe would wait for a writer.
    if not stat.S_ISREG(status.st_mode):
        raise ModelError(f"{path} is not a regular file; give the path of a .gguf file")
    return status.st_size


def _read_exactly(path: Path, offset: int, nbytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read(nbytes)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    if len(data) < nbytes:
        raise ModelError(f"{path} became shorter while it was in use; download it again")
    return data
