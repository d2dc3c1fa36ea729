"""The kernel manifest: what `make kernels` found out about each kernel, and the check of a launch."""

import operator
from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal

import msgspec

from strata._paths import SPIRV_DIR

VERSION = 1

# A launch's arguments by name. A pointer is a region, a buffer or None; the manifest gives the types.
Arguments = dict[str, Any]


class KernelArgument(msgspec.Struct, frozen=True):
    """One parameter of a kernel. It writes through an "out" pointer, and only reads through an "in" one."""

    name: str
    type: str  # as OpenCL C spells it; a value is a uint or a float
    role: Literal["out", "in", "value"]


class KernelInterface(msgspec.Struct, frozen=True):
    """What a launch of one kernel must supply."""

    work_group_size: int | None  # None if each launch chooses
    indirect: bool  # it follows addresses that are stored in a buffer
    arguments: tuple[KernelArgument, ...]  # in the kernel's order: "out", then "in", then "value"

    def bind(
        self, label: str, given: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], tuple[Any, ...], tuple[int | float, ...]]:
        """Returns the pointers that are written, those that are read, and the numbers, each in order.

        Every number has the Python type that gives the kernel the right bits. A missing or unknown name,
        or a value of the wrong kind, is a TypeError that names the kernel by `label`.
        """
        writes, reads, numbers = [], [], []
        for argument in self.arguments:
            try:
                value = given[argument.name]
            except KeyError:
                raise TypeError(f"{label} needs the argument {argument.name}") from None
            if argument.role == "value":
                plain = type(value) is int and value >= 0 and argument.type == "uint"  # most are
                numbers.append(value if plain else _number(label, argument, value))
            elif value is not None and not hasattr(value, "offset") and not hasattr(value, "address"):
                raise TypeError(f"{argument.name} of {label} is a {argument.type}, and got {value!r}")
            elif argument.role == "out":
                writes.append(value)
            else:
                reads.append(value)
        if len(given) > len(self.arguments):
            unknown = given.keys() - {argument.name for argument in self.arguments}
            raise TypeError(f"{label} has no argument {', '.join(sorted(unknown))}")
        return tuple(writes), tuple(reads), tuple(numbers)


class ModuleInterface(msgspec.Struct, frozen=True):
    """A source as it is built for one target. All of its weight types have the same interface."""

    constants: tuple[str, ...]  # the names of specialisation constants 0, 1 and so on
    sizes: dict[str, int]  # the macros that it marks with EXPORT
    kernels: dict[str, KernelInterface]
    ptx_sizes: dict[str, int] = {}  # those of `sizes` that NVIDIA's target headers set otherwise


class KernelSource(msgspec.Struct, frozen=True):
    """One OpenCL C file, as spirv/sources.toml declares it."""

    fallback: tuple[str, ...]  # the plain sources that can do its work; only a fast source has any
    large_registers: bool
    targets: dict[str, ModuleInterface]  # by "cpu", "gpu", "xmx8" or "xmx16"


class StructField(msgspec.Struct, frozen=True):
    """One field of a struct that the host shares with the kernels."""

    name: str
    type: str
    offset: int  # bytes


class StructLayout(msgspec.Struct, frozen=True):
    """A shared struct, as the compiler laid it out."""

    nbytes: int
    fields: tuple[StructField, ...]


class Manifest(msgspec.Struct, frozen=True):
    """The contents of spirv/built/manifest.json."""

    version: int
    sources: dict[str, KernelSource]
    structs: dict[str, StructLayout]


def parse_manifest(text: bytes) -> Manifest:
    """Reads a manifest, and refuses one that another version of the build wrote."""
    found = msgspec.json.decode(text)
    if found.get("version") != VERSION:
        raise RuntimeError(
            f"the kernel manifest has version {found.get('version')}, and this Strata reads version "
            f"{VERSION}: run `make kernels`, or install Strata again"
        )
    return msgspec.convert(found, Manifest)


MANIFEST = parse_manifest((SPIRV_DIR / "manifest.json").read_bytes())


def exported(source: str, name: str) -> int:
    """Returns the value of a macro that a source exports. See `Target.exported` if it differs by target."""
    targets = MANIFEST.sources[source].targets.values()
    (value,) = {module.sizes[name] for module in targets if name in module.sizes}
    return value


def _number(label: str, argument: KernelArgument, value: Any) -> int | float:
    """A uint beyond 32 bits passes here, so that a plan too large for a device is refused as such."""
    if argument.type == "float":
        if isinstance(value, float | Real):
            return float(value)
    elif hasattr(value, "__index__") and value >= 0:
        return int(operator.index(value))
    raise TypeError(f"{argument.name} of {label} is a {argument.type}, and got {value!r}")
