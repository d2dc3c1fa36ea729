"""The builder that operations append their commands to, and the activations that pass between them."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
import numpy.typing as npt

from strata.ops.catalogue import Target
from strata.ops.manifest import Arguments
from strata.ops.program import Command, ExpertPass, KernelId, Kind, Launch, Region, Storage, Traffic
from strata.ops.records import GROUP_ROWS, ROUNDED_SUBBLOCK_BYTES, SUBBLOCK, divide_up
from strata.ops.weights import Experts


class Interleaved(NamedTuple):
    """Rows in fp16, as an Arc's matrix engines read them. See spirv/common/interleaved.h."""

    groups: Region
    first_groups: Region | None = None  # of the jobs whose rows these are, or None for the window's order


@dataclass(frozen=True)
class Activations:
    """A tensor of activations: float32 [window rows * fan_out][width], with rows `stride` floats apart."""

    floats: Region
    width: int
    stride: int
    fan_out: int = 1
    rounded: Region | None = None  # the same in 8 bits, where they are the input of a matmul
    halves: Region | None = None  # and in fp16, with rows `stride` values apart
    interleaved: Interleaved | None = None

    @property
    def forms(self) -> Arguments:
        """The arguments of a kernel that writes these rows: FORMS in spirv/common/activations.h."""
        return {"floats": self.floats, "rounded": self.rounded, "halves": self.halves}

    @property
    def interleaved_groups(self) -> Region | None:
        """The argument of a kernel that can write the interleaved form too."""
        return self.interleaved.groups if self.interleaved else None

    @property
    def subblocks(self) -> int:
        return self.width // SUBBLOCK

    def columns(self, first: int, width: int) -> "Activations":
        """Returns a view of `width` columns from `first` on, in the forms that are plain rows."""
        halves = self.halves.skip(2 * first) if self.halves else None
        return Activations(self.floats.skip(4 * first), width, self.stride, self.fan_out, halves=halves)


class Mixed(NamedTuple):
    """The input of a layer's routed experts, and their results."""

    x: Activations
    y: Activations
    routed_by: Activations  # the router's input


def given(values: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> Region:
    """Returns memory that starts with these values."""
    data = np.ascontiguousarray(values, dtype).tobytes()
    return Storage("given", len(data), Kind.STATE, data).at()


class ProgramBuilder:
    """Collects the commands of one shape: at most `rows` rows, of which the device reads the count at `live`.

    `prompt` says that the rows are consecutive tokens of one sequence, and picks that arithmetic. A `short`
    prompt has few rows for each expert, so it computes its experts as decode does.
    """

    def __init__(
        self, target: Target, rows: int, live: Region, *, prompt: bool = False, short: bool = False
    ) -> None:
        self.target = target
        self.rows = rows
        self.live = live
        self.prompt = prompt
        self.short = short
        self.commands: list[Command] = []
        self.tallies: dict[int, Region] = {}  # uint32 [experts] by layer, where routers count choices
        self.mixed: dict[int, Mixed] = {}  # by layer

    @property
    def on_matrix_engines(self) -> bool:
        """Whether its matmuls run there."""
        return self.prompt and self.target.trusts("matmul_xmx")

    @property
    def interleaves(self) -> bool:
        """Whether its matmuls read their input in the interleaved form."""
        return self.on_matrix_engines and bool(self.target.exported("matmul_xmx", "READS_INTERLEAVED"))

    def for_experts(self) -> "ProgramBuilder":
        """Returns a builder of the same program, with the arithmetic of its routed experts."""
        builder = copy.copy(self)
        builder.prompt = self.prompt and not self.short
        return builder

    def new_interleaved(self, name: str, width: int, groups: int | None = None) -> Region | None:
        """Returns room for the window's rows, or for so many groups, in the interleaved form if that is used.

        An A770 reads groups in twos, so there is one to spare.
        """
        if not self.interleaves:
            return None
        rows = GROUP_ROWS * ((groups or divide_up(self.rows, GROUP_ROWS)) + 1)
        return Storage(name, 2 * rows * width, Kind.SCRATCH, optional=True).at()

    def with_interleaved(self, x: Activations) -> Activations:
        """Adds room for the interleaved form if that is used, so that x's writer spares a matmul the copy."""
        room = self.new_interleaved(x.floats.storage.name, x.width)
        return replace(x, interleaved=Interleaved(room)) if room else x

    def scratch(self, name: str, nbytes: int) -> Region:
        """Returns new memory that lives only from its first use in the program to its last."""
        return Storage(name, nbytes, Kind.SCRATCH).at()

    def new_rows(self, name: str, width: int, fan_out: int = 1) -> Activations:
        """Returns new float32 activations, with `fan_out` rows for each row of the window."""
        return Activations(self.scratch(name, 4 * self.rows * fan_out * width), width, width, fan_out)

    def new_input(self, name: str, width: int, fan_out: int = 1) -> Activations:
        """Returns new activations for a matmul to read, in each form. Unread forms are dropped later."""
        values = self.rows * fan_out * width
        floats, rounded, halves = (
            Storage(name, values * subblock_bytes // SUBBLOCK, Kind.SCRATCH, optional=True).at()
            for subblock_bytes in (4 * SUBBLOCK, ROUNDED_SUBBLOCK_BYTES, 2 * SUBBLOCK)
        )
        return Activations(floats, width, width, fan_out, rounded, halves)

    def launch(
        self,
        kernel: KernelId,
        grid: Sequence[int],
        /,
        *,
        work_group_size: int | None = None,
        moved: Traffic | None = None,
        **arguments: Region | float | None,
    ) -> None:
        """Appends a launch over a grid of work-groups. Arguments have the names that the kernel gives them.

        Only a kernel that does not fix its `work_group_size` needs one. `moved` tells the profile the bytes
        that it reads and writes, where the sizes of its regions would mislead.
        """
        self.commands.append(Launch.of(kernel, grid, arguments, work_group_size, moved))

    @contextmanager
    def needing(self, experts: Experts, ids: Region, chosen: int) -> Iterator[None]:
        """Gathers the launches within into an ExpertPass, which needs the experts that `ids` names."""
        first = len(self.commands)
        yield
        launches = cast(tuple[Launch, ...], tuple(self.commands[first:]))
        self.commands[first:] = [ExpertPass(experts.layer, ids, chosen, experts.slots.at(), launches)]
