"""The form of a kernel case: a small program with its inputs and what it should give. No I/O."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import numpy.typing as npt

from strata.ops.builder import Activations, ProgramBuilder, given
from strata.ops.cases.blocks import meaning, random_bytes
from strata.ops.cases.formulas import Array
from strata.ops.cases.verdict import Measure, error, exactly
from strata.ops.catalogue import Target
from strata.ops.matmul import pack_kernel, pack_shape
from strata.ops.program import Command, Copy, KernelId, Kind, Launch, Region, Storage, kernels_of
from strata.ops.records import IMAGE_ROW, ROW
from strata.ops.weights import Matrix, Slab, Vector
from strata.weights.gguf_files.model_file import Tensor
from strata.weights.gguf_files.types import BY_NAME

Wanted = Activations | tuple[Region, npt.DTypeLike]
Reader = Callable[[Region], bytes]  # of host memory


def given_rows(values: Array, fan_out: int = 1) -> Activations:
    """Returns activations that start as these [rows][width] values."""
    return Activations(given(values, np.float32), values.shape[-1], values.shape[-1], fan_out)


def with_halves(values: Array) -> Activations:
    """Returns activations that start as these values in float32 and in fp16, as matrix engines leave them."""
    return replace(given_rows(values), halves=given(values, np.float16))


def row_records(
    positions: npt.ArrayLike,
    *,
    tokens: npt.ArrayLike = 0,
    tables: npt.ArrayLike = 0,
    cells: npt.ArrayLike = 0,
    rope_positions: npt.ArrayLike | None = None,
    in_images: Array | None = None,
) -> Array:
    """Returns a Row record for each position. By default a row is rotated by its position, as text is.

    `in_images` has each row's line and column. Those at (0, 0) count as text.
    """
    records = np.zeros(np.shape(positions), ROW)
    records["token"], records["position"] = tokens, positions
    records["table"], records["cell"] = tables, cells
    if in_images is not None:
        records["image"] = (IMAGE_ROW | in_images[:, 0] << 16 | in_images[:, 1]) * in_images.any(axis=1)
    records["rope_position"] = positions if rope_positions is None else rope_positions
    return records


def given_vector(values: Array) -> Vector:
    """Returns a small weight tensor that starts as these values."""
    vector = Vector(Tensor("given", BY_NAME["F32"], values.shape, Path(), 0, 4 * values.size), values.size)
    vector.storage = given(values, np.float32).storage
    return vector


def side_by_side(rows: Activations, widths: Sequence[int]) -> list[Activations]:
    """Returns views of consecutive columns, as the results of one matmul lie."""
    return [rows.columns(sum(widths[:index]), width) for index, width in enumerate(widths)]


class Case:
    """Collects the commands of one case, and the judges of their results.

    Memory with no contents starts as bytes of 0xFF, so whatever is read must have been written.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.rng = np.random.default_rng(0)
        # Each ends before the next starts, since a kernel may read its weights ahead of its barrier.
        self.preparations: list[Launch | Copy] = []
        self.commands: list[Command] = []
        # Storages that start as uint64 entries, in which a region stands for its address.
        self.tables: dict[Storage, Sequence[Region | int]] = {}
        self._judges: list[Callable[[Reader], Iterable[Measure]]] = []
        self._data: dict[Slab, Array] = {}

    @property
    def kernels(self) -> list[KernelId]:
        return list(kernels_of([*self.preparations, *self.commands]))

    def builder(self, rows: int, live: int | None = None, prompt: bool = False) -> ProgramBuilder:
        """Returns a builder that appends to the case's commands, with `live` of its rows in use."""
        builder = ProgramBuilder(self.target, rows, given([live or rows], "<u4"), prompt=prompt)
        builder.commands = self.commands
        return builder

    def slab(self, name: str, rows: int, columns: int, experts: int = 1) -> tuple[Slab, Array]:
        """Returns a slab of random weights, and their values as [experts * rows][columns]."""
        data = random_bytes(self.rng, name, experts * rows, columns)
        slab = Slab(Path(), len(self._data), BY_NAME[name], columns, rows, data.nbytes // experts)
        self._data[slab] = data
        return slab, meaning(data, name)

    def data(self, slab: Slab) -> Array:
        """Returns a slab's bytes as a file would hold them."""
        return self._data[slab]

    def matrix(self, *slabs: Slab) -> Matrix:
        """Returns a matrix of these slabs, which is packed before the commands run."""
        matrix = Matrix("matrix", slabs)
        for slab, offset in zip(slabs, matrix.offsets, strict=True):
            packed = matrix.storage.at(offset, slab.packed_bytes)
            self._pack(pack_kernel(self.target), slab, 1, packed=packed)
        return matrix

    def pack_experts(self, slab: Slab, places: Sequence[Region]) -> None:
        """Packs each expert's part of the slab into its entry of `places`, before the commands run."""
        jobs = Storage("pack jobs", 16 * len(places), Kind.STATE)
        self.tables[jobs] = [x for at, place in enumerate(places) for x in (place, at * slab.expert_stride)]
        if slab.is_ragged:
            kernel = self.target.kernel("pack", "pack_ragged")
            self._pack(kernel, slab, len(places), jobs=jobs.at(), row_size=slab.row_bytes // 2)
        else:
            self._pack(pack_kernel(self.target, many=True), slab, len(places), jobs=jobs.at())

    def judge(self, measure: Callable[..., Iterable[Measure]], *wanted: Wanted) -> None:
        """Reads back what is `wanted` at this point of the program, for `measure` to get an array of each."""
        copies = [
            Copy(Storage("result", each.nbytes, Kind.HOST).at(), each) for each in map(region_of, wanted)
        ]
        self.commands += copies
        self._judges.append(lambda read: measure(*map(array_of, wanted, (read(c.target) for c in copies))))

    def expect(self, rows: Activations, expected: Array, tolerance: float) -> None:
        """Expects the first rows, which are those in use, to be within a relative tolerance."""
        self.judge(lambda found: [Measure(error(found[: len(expected)], expected), tolerance)], rows)

    def expect_exactly(self, region: Region, expected: Array) -> None:
        """Expects the region to start with exactly these values."""
        flat = expected.ravel()
        self.judge(lambda found: [exactly(np.array_equal(found[: len(flat)], flat))], (region, flat.dtype))

    def measures(self, read: Reader) -> list[Measure]:
        """Judges the results, once the commands have run."""
        with np.errstate(all="ignore"):  # a faulty kernel may give anything
            return [measure for judge in self._judges for measure in judge(read)]

    def _pack(self, kernel: KernelId, slab: Slab, count: int, **where: Region | int) -> None:
        arguments = pack_shape(self.target, slab)._asdict() | where | {"source": given(self._data[slab])}
        self.preparations.append(Launch.of(kernel, [slab.tiles, count], arguments))


def region_of(item: Wanted) -> Region:
    return item.floats if isinstance(item, Activations) else item[0]


def array_of(item: Wanted, data: bytes) -> Array:
    """Decodes what was read back: activations as float32 [rows][width], and a region as a flat array."""
    if not isinstance(item, Activations):
        return np.frombuffer(data, item[1])
    count = (len(data) // 4 - item.width) // item.stride + 1
    return np.ndarray((count, item.width), np.float32, data, strides=(4 * item.stride, 4))
