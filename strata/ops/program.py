"""The commands and memory of a program, as plain data.

A program is one window shape's list of commands. Nothing here touches a device, so memory can be planned
first.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import TypeVar

from strata.ops.manifest import MANIFEST, Arguments, KernelInterface
from strata.ops.records import round_up


class Kind(Enum):
    """How long a storage lives, and in which memory."""

    CONSTANT = auto()  # written once, at load
    STATE = auto()  # outlives a program
    SCRATCH = auto()  # shares an allocation with others whose lives do not overlap its own
    HOST = auto()  # mapped host memory


@dataclass(eq=False)
class Storage:
    """A piece of memory that will be allocated. `MemoryLayout` decides where."""

    name: str
    nbytes: int
    kind: Kind
    contents: bytes | None = None  # what it starts with
    optional: bool = False  # its writer takes a null pointer instead, if nothing reads it

    def at(self, offset: int = 0, nbytes: int | None = None) -> "Region":
        """Returns a region of it: by default, all from `offset` on."""
        return Region(self, offset, self.nbytes - offset if nbytes is None else nbytes)


@dataclass(frozen=True)
class Region:
    """A range of bytes in a storage."""

    storage: Storage
    offset: int
    nbytes: int

    def skip(self, nbytes: int) -> "Region":
        """Returns the region without its first `nbytes`."""
        return Region(self.storage, self.offset + nbytes, self.nbytes - nbytes)


@dataclass(frozen=True)
class KernelId:
    """One kernel of one specialised module. `Target.kernel` makes these, and checks their constants."""

    source: str  # a table of spirv/sources.toml
    target: str  # "cpu", "gpu", "xmx8" or "xmx16"
    name: str
    weights: str | None = None  # the name of the type that it decodes
    constants: tuple[int, ...] = ()  # specialisation constants 0, 1 and so on

    @cached_property
    def module(self) -> str:
        """The name of its file in spirv/built, without .spv."""
        if self.weights:
            return f"{self.source}.{self.weights.lower()}.{self.target}"
        return f"{self.source}.{self.target}"

    @cached_property
    def interface(self) -> KernelInterface:
        return MANIFEST.sources[self.source].targets[self.target].kernels[self.name]

    @property
    def named_constants(self) -> dict[str, int]:
        names = MANIFEST.sources[self.source].targets[self.target].constants
        return dict(zip(names, self.constants, strict=True))

    @property
    def fast(self) -> bool:
        """Whether plain kernels can do its work, should it fail its self-test."""
        return bool(MANIFEST.sources[self.source].fallback)

    @property
    def variant(self) -> tuple[str, tuple[int, ...]]:
        """Its module and constants, which the driver compiles as one."""
        return self.module, self.constants

    @cached_property
    def label(self) -> str:
        """Its name for people, such as `embed.q4_k/embed`."""
        return f"{self.module.removesuffix('.cpu').removesuffix('.gpu')}/{self.name}"

    def work_group_size(self, chosen: int | None = None) -> int:
        """Returns the size that the kernel requires, or `chosen` for one that leaves it to the launch."""
        required = self.interface.work_group_size
        size = chosen or required
        if size is None:
            raise TypeError(f"{self.label} needs a work-group size")
        if required not in (None, size):
            raise TypeError(f"{self.label} has work-groups of {required}, not {size}")
        return size


# Bytes that a launch reads plus those that it writes, or a function from the tokens in the context to that.
Traffic = int | Callable[[int], int]


@dataclass(frozen=True)
class Launch:
    """One launch of a kernel, with its arguments in the kernel's order. None is a null pointer."""

    kernel: KernelId
    grid: tuple[int, int, int]  # in work-groups
    work_group_size: int
    writes: tuple[Region | None, ...]
    reads: tuple[Region | None, ...]
    numbers: tuple[int | float, ...]
    moved: Traffic | None = None  # for the profile, where the sum of the regions would mislead

    @classmethod
    def of(
        cls,
        kernel: KernelId,
        grid: Sequence[int],
        arguments: Arguments,
        work_group_size: int | None = None,
        moved: Traffic | None = None,
    ) -> "Launch":
        """Checks arguments by name against the manifest, and orders them. `grid` has one to three axes."""
        writes, reads, numbers = kernel.interface.bind(kernel.label, arguments)
        x, y, z = (*grid, 1, 1)[:3]
        return cls(kernel, (x, y, z), kernel.work_group_size(work_group_size), writes, reads, numbers, moved)

    def bytes_moved(self, position: int) -> int:
        """Returns the bytes that it reads and writes with `position` tokens in the context."""
        if self.moved is None:
            return sum(region.nbytes for region in (*self.writes, *self.reads) if region)
        return self.moved(position) if callable(self.moved) else self.moved


@dataclass(frozen=True)
class Copy:
    """A copy of all of `source` to the start of `target`."""

    target: Region
    source: Region

    @property
    def writes(self) -> tuple[Region]:
        return (self.target,)

    @property
    def reads(self) -> tuple[Region]:
        return (self.source,)


class Mailbox:
    """Fields that the host writes, and that one copy at the start of a program brings to the device."""

    def __init__(self, name: str, **sizes: int) -> None:
        self._fields: dict[str, tuple[int, int]] = {}  # each one's offset and size, in bytes
        end = 0
        for field, nbytes in sizes.items():
            self._fields[field] = end, nbytes
            end = round_up(end + nbytes, 64)
        self._host = Storage(f"{name} on the host", end, Kind.HOST)
        self._device = Storage(name, end, Kind.STATE)

    def host(self, field: str) -> Region:
        return self._host.at(*self._fields[field])

    def device(self, field: str) -> Region:
        return self._device.at(*self._fields[field])

    def copy(self, last_field_bytes: int | None = None) -> Copy:
        """Returns the command that brings all fields to the device, the last cut to `last_field_bytes`."""
        start, whole = list(self._fields.values())[-1]
        end = start + (last_field_bytes or whole)
        return Copy(self._device.at(0, end), self._host.at(0, end))


@dataclass(frozen=True)
class Mark:
    """The end of a layer, which the host sees as progress."""

    layer: int


@dataclass(frozen=True)
class Band:
    """The start of some of a chunk's rows in a layer's attention, where a command list may end."""

    work: int  # their multiply-adds for each position of the context


@dataclass(frozen=True)
class Lookup:
    """The point from which a program needs the window's n-gram rows. The host reads them meanwhile."""

    count: Region  # uint32
    rows: Region


@dataclass(frozen=True)
class Signal:
    """The point from which the host may read what has been written so far, while the list goes on."""


@dataclass(frozen=True)
class ExpertPass:
    """Launches that need a layer's experts on the device.

    They skip an expert whose entry in `slots` is 0 and leave its earlier results alone, so a cache
    that cannot hold all the chosen experts at once runs them in several waves.
    """

    layer: int
    ids: Region  # uint32 [rows][chosen]
    chosen: int
    slots: Region  # uint64 [experts]
    launches: tuple[Launch | Copy | Signal, ...]
    # Only in a decode program that is cut after the pass:
    predictions: tuple[Launch | Copy, ...] = ()  # follow the first wave
    collection: tuple[Launch | Copy, ...] = ()  # takes the CPU's results, after the cut that ends each wave


Command = Launch | Copy | Mark | Band | Lookup | Signal | ExpertPass
_Step = TypeVar("_Step", bound=Command)


def transfers(commands: Iterable[Command]) -> Iterator[Launch | Copy]:
    """Yields the commands that touch memory, those within expert passes included."""
    for command in commands:
        if isinstance(command, ExpertPass):
            yield from transfers((*command.launches, *command.predictions, *command.collection))
        elif isinstance(command, Launch | Copy):
            yield command


def kernels_of(commands: Iterable[Command]) -> Iterator[KernelId]:
    """Yields the kernel of each launch."""
    return (command.kernel for command in transfers(commands) if isinstance(command, Launch))


def storages(commands: Iterable[Command]) -> list[Storage]:
    """Returns what the commands touch, in order of first use. The host reads an expert pass's ids."""
    regions: list[Region | None] = []
    for command in commands:
        if isinstance(command, ExpertPass):
            regions.append(command.ids)
        regions += [region for part in transfers([command]) for region in (*part.writes, *part.reads)]
    return list(dict.fromkeys(region.storage for region in regions if region))


def without_unread(commands: Sequence[Command]) -> list[Command]:
    """Returns the same program, less its writes to optional storages that nothing reads."""
    read = {region.storage for part in transfers(commands) for region in part.reads if region}

    def spare(command: _Step) -> _Step:
        if not isinstance(command, Launch):
            return command
        needed = (r if r and (r.storage in read or not r.storage.optional) else None for r in command.writes)
        return replace(command, writes=tuple(needed))

    return [
        replace(
            each, launches=tuple(map(spare, each.launches)), predictions=tuple(map(spare, each.predictions))
        )
        if isinstance(each, ExpertPass)
        else spare(each)
        for each in commands
    ]
