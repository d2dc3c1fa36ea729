"""Reads a model file for an architecture: checked keys, and tensors claimed by name and shape."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from strata._errors import ModelError
from strata.models.description import CacheSpec, ConvolutionSpec, ModelDescription
from strata.ops.catalogue import WEIGHT_TYPES
from strata.ops.convolution import MAX_TAPS
from strata.ops.records import MAX_EXPERTS, SUBBLOCK
from strata.ops.weights import Activation, Experts, Matrix, Slab, Vector
from strata.weights.gguf_files.model_file import ModelFile, Tensor, read_floats

_FLOAT_TYPES = ("F32", "F16", "BF16")
_MAX_COLUMNS = 65_536  # a tile has to fit in one of the uploader's lanes
_MAX_INTEGER = 2**32 - 1  # kernels count in 32 bits
_MAX_NUMBER = 1e15  # so that a product of two is still a float32


_Spec = TypeVar("_Spec", bound=CacheSpec)


@dataclass(frozen=True)
class Settings:
    """What a user chooses about a model's mathematics and its split, beyond its file."""

    rope_scaling: str | None = None  # None: the file's, as for the scale
    rope_scale: float | None = None
    layers: range | None = None  # those of one stage of a split
    draft: ModelFile | None = None  # the file whose draft layer to use, which may be the model's own
    draft_vocabulary: int | None = None  # tokens that the draft layer chooses among. 0: all; None: the usual
    draft_norms_apart: bool = False  # each stream of its input has its own norm, as in llama.cpp
    mmproj: ModelFile | None = None  # the file of its vision tower
    image_tokens: tuple[int | None, int | None] = (None, None)  # the least and the most of an image


class ModelReader:
    """Hands an architecture the keys and tensors of a GGUF file, and refuses those that Strata cannot run.

    Keys are named without the architecture's prefix. The weights and caches that are asked for are added to
    `description`. No weight is read from disk, except by `values`.
    """

    def __init__(
        self,
        file: ModelFile,
        settings: Settings,
        description: ModelDescription,
        unclaimed: dict[str, Tensor] | None = None,  # by default, all of the file's tensors
        asked: set[str] | None = None,  # the keys that have been asked for
    ) -> None:
        self.file = file
        self.settings = settings
        self.description = description
        self._unclaimed = dict(file.tensors) if unclaimed is None else unclaimed
        self._asked = set() if asked is None else asked

    def into(self, description: ModelDescription) -> "ModelReader":
        """Returns a reader that shares this one's claims, but adds to another description."""
        return ModelReader(self.file, self.settings, description, self._unclaimed, self._asked)

    def for_draft_layer(self, file: ModelFile, layer: int) -> "ModelReader":
        """Returns a reader of that layer of `file`, which adds to this one's description."""
        tensors = {
            name: tensor
            for name, tensor in file.tensors.items()
            if name.startswith(f"blk.{layer}.") and ".indexer." not in name  # its attention is dense
        }
        draft = ModelReader(file, self.settings, self.description, tensors)
        remedy = "use the draft layer that was made for it"
        if file.architecture != self.file.architecture:
            raise draft.refuse(f"it is a {file.architecture} file, not one for {self.file.path.name}", remedy)
        if not draft.has(f"blk.{layer}.nextn.eh_proj.weight"):
            raise draft.refuse(f"it has no draft layer for a model of {layer} layers", remedy)
        return draft

    def refuse(
        self, problem: str, remedy: str = "use another model or another file of this one"
    ) -> ModelError:
        """Returns the error to raise for a file that Strata cannot run."""
        return ModelError(f"{self.file.path}: {problem}; {remedy}")

    def integer(
        self, key: str, default: int | None = None, *, least: int = 1, layer: int | None = None
    ) -> int:
        """Reads a whole number, of which kernels take 32 bits. For a `layer`, the key may list each one's."""
        if layer is not None and self.is_list(key):
            value = self.integers(key, at_least=layer + 1)[layer]
        else:
            value = self.file.integer(self._key(key), default)
        if not least <= value <= _MAX_INTEGER:
            raise self.refuse(f"{self._key(key)} is {value}, and must be from {least} to {_MAX_INTEGER}")
        return value

    def integers(self, key: str, *, at_least: int = 0, optional: bool = False) -> list[int]:
        """Reads a list of `at_least` counts or flags. An absent one that is optional is empty."""
        values = self.file.metadata.get(self._key(key))
        if values is None and optional:
            return []
        valid = isinstance(values, np.ndarray) and values.dtype.kind in "biu" and (values >= 0).all()
        if values is None or not valid or len(values) < at_least:
            raise self.refuse(f"{self._key(key)} must be a list of {at_least} or more whole numbers")
        return [int(value) for value in values]

    def width(self, key: str, default: int | None = None, *, layer: int | None = None) -> int:
        """Reads the length of a row of activations, which kernels take in whole sub-blocks."""
        value = self.integer(key, default, layer=layer)
        if value % SUBBLOCK:
            raise self.refuse(f"{self._key(key)} is {value}, and Strata needs a multiple of {SUBBLOCK}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """Reads a positive number. As in llama.cpp, 0 stands for the default."""
        value = self.file.number(self._key(key), default) or default
        if value is None or not 1 / _MAX_NUMBER <= value <= _MAX_NUMBER:
            bounds = f"from {1 / _MAX_NUMBER:g} to {_MAX_NUMBER:g}"
            raise self.refuse(f"{self._key(key)} is {value or 0:g}, and must be positive, {bounds}")
        return value

    def optional_number(self, key: str) -> float | None:
        """Reads a positive number, or None if it is absent or 0."""
        return self.number(key) if self.file.number(self._key(key), 0) else None

    def flag(self, key: str, default: bool) -> bool:
        return self.file.flag(self._key(key), default)

    def is_list(self, key: str) -> bool:
        return isinstance(self.file.metadata.get(self._key(key)), np.ndarray)

    def unread_keys(self) -> dict[str, Any]:
        """Returns the architecture's keys that nothing has asked for, with their values."""
        prefix = f"{self.file.architecture}."
        own = {
            key.removeprefix(prefix): value
            for key, value in self.file.metadata.items()
            if key.startswith(prefix)
        }
        return {key: value for key, value in own.items() if key not in self._asked}

    def text(self, key: str, default: str) -> str:
        return self.file.label(self._key(key), default)

    def has_key(self, key: str) -> bool:
        return self._key(key) in self.file.metadata

    def has(self, tensor: str) -> bool:
        return tensor in self.file.tensors

    def rows_of(self, name: str) -> int:
        """Returns the number of a tensor's rows, without claiming it."""
        return _trimmed(self._find(name).shape)[-1]

    def slab(self, name: str, *shape: int) -> Slab:
        """Claims a quantised tensor, whose shape is (columns, rows) or (columns, rows, experts)."""
        if shape[0] > _MAX_COLUMNS:
            raise self.refuse(f"{name} has rows of {shape[0]} weights, and Strata takes {_MAX_COLUMNS}")
        return Slab.of(self._claim(name, shape, WEIGHT_TYPES))

    def kernel(self, name: str, *shape: int) -> Slab:
        """Claims a convolution whose stride is its size, which makes it a matrix. Its outputs come last."""
        if (columns := math.prod(shape[:-1])) > _MAX_COLUMNS:
            raise self.refuse(f"{name} has rows of {columns} weights, and Strata takes {_MAX_COLUMNS}")
        return Slab.of(replace(self._claim(name, shape, _FLOAT_TYPES), shape=(columns, shape[-1])))

    def slabs(self, merged: str, parts: dict[str, int], columns: int, *experts: int) -> list[Slab]:
        """Claims tensors of `parts`' names and row counts, which a converter may have joined as `merged`."""
        if not self.has(merged) or all(map(self.has, parts)):
            return [self.slab(name, columns, rows, *experts) for name, rows in parts.items()]
        counts = list(parts.values())
        whole = self.slab(merged, columns, sum(counts), *experts)
        return [whole.cut(sum(counts[:index]), rows) for index, rows in enumerate(counts)]

    def stack(self, name: str, slabs: list[Slab]) -> Matrix:
        """Joins slabs that take the same input into one matrix, so that one launch multiplies them all."""
        matrix = Matrix(name, slabs)
        self.description.matrices.append(matrix)
        return matrix

    def matrix(self, name: str, columns: int, rows: int) -> Matrix:
        return self.stack(name, [self.slab(name, columns, rows)])

    def vector(self, name: str, *shape: int) -> Vector:
        vector = Vector(self._claim(name, shape, _FLOAT_TYPES), math.prod(shape))
        self.description.vectors.append(vector)
        return vector

    def optional_vector(self, name: str, length: int) -> Vector | None:
        return self.vector(name, length) if self.has(name) else None

    def optional_vectors(self, merged: str, parts: dict[str, int]) -> Vector | None:
        """Claims any vectors of `parts`' names and lengths as one. The file may have them as `merged`."""
        if self.has(merged) or not any(map(self.has, parts)):
            return self.optional_vector(merged, sum(parts.values()))
        first, *others = (self._claim(name, (length,), _FLOAT_TYPES) for name, length in parts.items())
        vector = Vector(first, sum(parts.values()), following=others)
        self.description.vectors.append(vector)
        return vector

    def convolution(self, name: str, taps_key: str, width: int, dilation: int = 1) -> ConvolutionSpec:
        """Claims a convolution's weights. Its block still has to `declare` the spec."""
        taps = self.integer(taps_key)
        if taps > MAX_TAPS:
            raise self.refuse(f"{self._key(taps_key)} is {taps}, and Strata takes {MAX_TAPS}")
        weights = Vector(self._claim(name, (taps, width), _FLOAT_TYPES), taps * width, taps)
        self.description.vectors.append(weights)
        return ConvolutionSpec(weights, taps, dilation)

    def values(self, name: str, length: int) -> npt.NDArray[np.float32]:
        """Claims and reads a small tensor that only the host needs."""
        return read_floats(self._claim(name, (length,), _FLOAT_TYPES))

    def routed(self, layer: int, width: int, hidden: int, count: int, activation: Activation) -> Experts:
        """Claims a layer's routed experts, with their biases if they have any."""
        if count > MAX_EXPERTS:
            raise self.refuse(f"it has {count} experts in a layer, and Strata takes {MAX_EXPERTS}")
        parts = {f"blk.{layer}.ffn_{part}_exps.weight": hidden for part in ("gate", "up")}
        gate, up = self.slabs(f"blk.{layer}.ffn_gate_up_exps.weight", parts, width, count)
        down = self.slab(f"blk.{layer}.ffn_down_exps.weight", hidden, width, count)
        lengths = {"gate": hidden, "up": hidden, "down": width}
        shapes = {f"blk.{layer}.ffn_{part}_exps.bias": (length, count) for part, length in lengths.items()}
        biases = [self.vector(name, *shape) for name, shape in shapes.items() if any(map(self.has, shapes))]
        experts = Experts(layer, count, gate, up, down, activation, biases)
        self.description.experts.append(experts)
        return experts

    def declare(self, spec: _Spec) -> _Spec:
        """Adds a cache to the description, and returns its spec."""
        self.description.caches.append(spec)
        return spec

    def skip_layers(self, first: int, end: int) -> None:
        """Claims the tensors of these layers without loading them."""
        for name in list(self._unclaimed):
            if (found := re.match(r"blk\.([0-9]+)\.", name)) and first <= int(found[1]) < end:
                del self._unclaimed[name]

    def check_all_claimed(self) -> None:
        """Refuses a tensor that no block has claimed, since ignoring it would give wrong answers."""
        for name, tensor in self._unclaimed.items():
            remedy = "use another model or another file of this one"
            if name.endswith((".scale", ".input_scale")):
                remedy = "use a file that was not converted to FP8 or NVFP4"
            raise ModelError(f"{tensor.path}: Strata has no use for its tensor {name!r}; {remedy}")

    def _key(self, key: str) -> str:
        self._asked.add(key)
        return f"{self.file.architecture}.{key}"

    def _find(self, name: str) -> Tensor:
        if not self.has(name):
            raise self.refuse(f"the tensor {name} is missing")
        if not (tensor := self.file.tensors[name]).nbytes:
            raise self.refuse(f"the tensor {name} is empty")
        return tensor

    def _claim(self, name: str, shape: tuple[int, ...], types: tuple[str, ...]) -> Tensor:
        tensor = self._find(name)
        remedy = "use another file of this model"
        if _trimmed(tensor.shape) != _trimmed(shape):
            raise ModelError(
                f"{tensor.path}: {name} has shape {list(tensor.shape)}, not {list(shape)}; {remedy}"
            )
        if tensor.type.name not in types:
            known = ", ".join(types)
            raise ModelError(f"{tensor.path}: {name} has type {tensor.type.name}; use a file with {known}")
        self._unclaimed.pop(name, None)
        return tensor


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Drops trailing dimensions of 1, on which writers differ."""
    return _trimmed(shape[:-1]) if len(shape) > 1 and shape[-1] == 1 else shape
