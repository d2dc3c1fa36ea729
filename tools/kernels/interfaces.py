"""Reads a module's interface out of clang's output: its kernels, constants, exported sizes and structs."""

import re
from collections.abc import Sequence
from typing import Any

# With these, clang prints the layout of each struct, and then LLVM IR that names the kernels' arguments
# and has a variable for each EXPORT.
EXPORT_FLAG = "-DEXPORT(name)=__constant/**/ulong/**/exported_##name=(name);"
FLAGS = f"-S -cl-kernel-arg-info -Xclang -fdump-record-layouts {EXPORT_FLAG}"

_FIRST_DRIVER_CONSTANT = 100  # ids from here on are set by the driver, as ISA is in target_cpu.h
_SHARED_STRUCTS = ("Row", "Job", "Scored", "Pick", "Choice", "Chain")  # those that the host lays out or reads
_ORDER = ("out", "in", "value")  # of a kernel's arguments


def read(macros: str, described: str, indirect: Sequence[str]) -> dict[str, Any]:
    """Returns one target's entry in the manifest, with the layouts of its shared structs under "structs".

    `macros` is what `clang -E -dM` printed, and `described` what it printed with FLAGS. `indirect` names
    the kernels that follow stored addresses.
    """
    declared = re.findall(r"^#define (\w+) CONSTANT\((\d+),", macros, re.M)
    ids = {int(number): name for name, number in declared if int(number) < _FIRST_DRIVER_CONSTANT}
    if sorted(ids) != list(range(len(ids))):
        raise ValueError(f"its specialisation constants must count up from 0, and are {sorted(ids)}")
    kernels = _kernels(described, indirect)
    if unknown := set(indirect) - kernels.keys():
        raise ValueError(f"sources.toml calls {', '.join(unknown)} indirect, and it has no such kernel")
    return {
        "constants": [ids[number] for number in sorted(ids)],
        "sizes": sizes(described),
        "kernels": kernels,
        "structs": _structs(described),
    }


def sizes(described: str) -> dict[str, int]:
    """Returns the value of each macro that a module marks with EXPORT."""
    found = re.findall(r"^@exported_(\w+) =.* constant i64 (\d+)", described, re.M)
    return {name: int(value) for name, value in sorted(found)}


def _kernels(ir: str, indirect: Sequence[str]) -> dict[str, Any]:
    nodes = dict(re.findall(r"^!(\d+) = !\{(.*)\}$", ir, re.M))
    kernels = {}
    for name, attachments in re.findall(r"^define .*spir_kernel void @(\w+)\(.*\) (.*)\{$", ir, re.M):
        notes = {key: nodes[node] for key, node in re.findall(r"!(\w+) !(\d+)", attachments)}
        columns = [
            re.findall(r'!"(.*?)"', notes[f"kernel_arg_{key}"]) for key in ("name", "type", "type_qual")
        ]
        arguments = [_argument(*each) for each in zip(*columns, strict=True)]
        roles = [argument["role"] for argument in arguments]
        if roles != sorted(roles, key=_ORDER.index):
            raise ValueError(f"{name} must take what it writes, then its const pointers, then its numbers")
        required = re.match(r"i32 (\d+)", notes.get("reqd_work_group_size", ""))
        kernels[name] = {
            "work_group_size": int(required[1]) if required else None,
            "indirect": name in indirect,
            "arguments": arguments,
        }
    return kernels


def _argument(name: str, kind: str, qualifiers: str) -> dict[str, str]:
    if kind.endswith("*"):
        return {"name": name, "type": kind, "role": "in" if "const" in qualifiers else "out"}
    if kind not in ("uint", "float"):
        raise ValueError(f"the argument {name} is a {kind}, and the host passes only uint and float")
    return {"name": name, "type": kind, "role": "value"}


def _structs(described: str) -> dict[str, Any]:
    """Reads clang's record layouts, in which a struct's own fields are indented by three spaces."""
    structs = {}
    for name, body, size in re.findall(
        r"^ +0 \| (\w+)\n((?:.*\|.*\n)+?) +\| \[sizeof=(\d+)", described, re.M
    ):
        if name in _SHARED_STRUCTS:
            fields = re.findall(r"^ +(\d+) \|   (\S+) (\w+)$", body, re.M)
            structs[name] = {
                "nbytes": int(size),
                "fields": [{"name": field, "type": kind, "offset": int(at)} for at, kind, field in fields],
            }
    return structs
