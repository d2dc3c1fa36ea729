"""The layout of a model's tensors on the device. spirv/matmul/weights.h describes the tiles."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from pathlib import Path
from typing import Literal

from strata.ops.program import Kind, Storage
from strata.ops.records import TILE, divide_up, round_up
from strata.weights.gguf_files.model_file import Tensor
from strata.weights.gguf_files.types import QuantType

Activation = Literal["SILU", "GELU", "CLAMPED_SILU"]  # see spirv/common/gating.h


@dataclass(frozen=True)
class Slab:
    """Consecutive rows of a weight matrix in a file."""

    path: Path
    offset: int
    type: QuantType
    columns: int
    rows: int
    expert_stride: int = 0  # bytes to the same rows of the next expert

    @classmethod
    def of(cls, tensor: Tensor) -> "Slab":
        """Returns the slab of a whole matrix, or of the first expert's."""
        columns, rows, *experts = (*tensor.shape, 1) if len(tensor.shape) == 1 else tensor.shape
        stride = tensor.nbytes // experts[0] if experts else 0
        return cls(tensor.path, tensor.offset, tensor.type, columns, rows, stride)

    @property
    def block_weights(self) -> int:
        """The weights in one block, as kernels count them: float weights go 32 at a time."""
        return max(self.type.block_weights, 32)

    @property
    def blocks(self) -> int:
        return divide_up(self.columns, self.block_weights)

    @property
    def is_ragged(self) -> bool:
        """Whether its rows end within a block, as only float weights can. Packing adds zeros."""
        return self.columns % self.block_weights != 0

    @property
    def row_bytes(self) -> int:
        return self.columns // self.type.block_weights * self.type.block_bytes

    @property
    def packed_row_bytes(self) -> int:
        return self.type.bytes_of(self.blocks * self.block_weights)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def tiles(self) -> int:
        return divide_up(self.rows, TILE)

    @property
    def packed_bytes(self) -> int:
        """Its size on the device, in whole tiles."""
        return self.tiles * TILE * self.packed_row_bytes

    def cut(self, first: int, rows: int) -> "Slab":
        """Returns `rows` of its rows, from `first` on."""
        return replace(self, offset=self.offset + first * self.row_bytes, rows=rows)

    def for_expert(self, expert: int) -> "Slab":
        """Returns the same rows of another expert."""
        return Slab(self.path, self.offset + expert * self.expert_stride, self.type, self.columns, self.rows)


@dataclass(frozen=True)
class SlabGroup:
    """Neighbouring slabs of one type, which share a launch."""

    slabs: tuple[Slab, ...]
    offset: int  # bytes
    first_tile: int  # in its stack

    @property
    def slab(self) -> Slab:
        return self.slabs[0]

    @property
    def tiles(self) -> int:
        return sum(slab.tiles for slab in self.slabs)

    @property
    def nbytes(self) -> int:
        return sum(slab.packed_bytes for slab in self.slabs)


class Stack:
    """Slabs that take the same input, laid end to end so that one matmul serves all of one type."""

    def __init__(self, slabs: Sequence[Slab], start: int = 0) -> None:
        self.slabs = tuple(slabs)
        *self.offsets, self.end = accumulate((slab.packed_bytes for slab in slabs), initial=start)
        self.runs: list[SlabGroup] = []
        self.tiles = 0
        for _, neighbours in groupby(slabs, key=lambda slab: slab.type):
            self.runs.append(SlabGroup(tuple(neighbours), start, self.tiles))
            start += self.runs[-1].nbytes
            self.tiles += self.runs[-1].tiles


class Matrix(Stack):
    """A stack of dense weights, with device memory of its own."""

    def __init__(self, name: str, slabs: Sequence[Slab]) -> None:
        super().__init__(slabs)
        self.storage = Storage(name, self.end, Kind.CONSTANT)


class Vector:
    """A small tensor, held as float32. One of [channel][tap] is held as [tap][channel].

    `following` tensors lie behind it, and count in its `length`.
    """

    def __init__(self, tensor: Tensor, length: int, taps: int = 1, following: Sequence[Tensor] = ()) -> None:
        self.tensors = (tensor, *following)
        self.taps = taps
        self.storage = Storage(tensor.name, 4 * length, Kind.CONSTANT)


class Experts:
    """A layer's routed experts. Each takes one slot: gate, up, then down. `slabs` has their offsets.

    Their `biases`, if any, are those of gate, up and down, each as [expert][row]. They stay on the device.
    """

    def __init__(
        self,
        layer: int,
        count: int,
        gate: Slab,
        up: Slab,
        down: Slab,
        activation: Activation = "SILU",
        biases: Sequence[Vector] = (),
    ) -> None:
        self.activation = activation
        self.biases = biases
        self.layer = layer
        self.count = count
        self.gate_up = Stack([gate, up])
        self.down = Stack([down], self.gate_up.end)
        self.slabs = list(zip((gate, up, down), (*self.gate_up.offsets, *self.down.offsets), strict=True))
        self.slot_bytes = round_up(self.down.end, 256)
        # Each expert's slot address, or 0.
        self.slots = Storage(f"expert slots {layer}", 8 * count, Kind.STATE)
