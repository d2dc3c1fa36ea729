"""What a SPIR-V module says about its kernels."""

import dataclasses
import struct
from collections import defaultdict
from collections.abc import Sequence

from strata.ze.spirv import instructions

_OP_ENTRY_POINT = 15
_OP_EXECUTION_MODE = 16
_OP_TYPE_INT = 21
_OP_TYPE_FLOAT = 22
_OP_TYPE_POINTER = 32
_OP_FUNCTION = 54
_OP_FUNCTION_PARAMETER = 55
_OP_FUNCTION_CALL = 57
_OP_LOAD = 61
_OP_DECORATE = 71
_OP_CONVERT_U_TO_PTR = 120

_MODE_LOCAL_SIZE = 17
_MODE_SUBGROUP_SIZE = 35
_STORAGE_UNIFORM_CONSTANT = 0
_STORAGE_CROSS_WORKGROUP = 5
_DECORATION_FUNC_PARAM_ATTR = 38
_DECORATION_LINKAGE = 41
_ATTRIBUTES_NO_WRITE = (6, 7)  # NoWrite, NoReadWrite


@dataclasses.dataclass(frozen=True)
class Parameter:
    nbytes: int  # 0 for anything but a scalar or a pointer to global memory
    pointer: bool
    written: bool


@dataclasses.dataclass(frozen=True)
class Signature:
    name: str
    parameters: tuple[Parameter, ...]
    group_size: tuple[int, ...] | None  # if the kernel requires one
    sub_group_size: int | None
    follows_addresses: bool  # it makes pointers that are not its arguments
    uses_xmx: bool


@dataclasses.dataclass(frozen=True)
class Reflection:
    kernels: dict[str, Signature]
    uses_fp64: bool


@dataclasses.dataclass
class _Function:
    parameters: list[Parameter] = dataclasses.field(default_factory=list)
    callees: set[int] = dataclasses.field(default_factory=set)
    modes: dict[int, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    follows_addresses: bool = False
    uses_xmx: bool = False


def reflect(spirv: bytes) -> Reflection:
    entry_points: dict[str, int] = {}
    functions: defaultdict[int, _Function] = defaultdict(_Function)
    scalar_bytes: dict[int, int] = {}
    pointers: dict[int, int] = {}  # the storage class of each type of pointer to global memory
    stored_pointers: set[int] = set()  # those of them that global memory holds
    read_only: set[int] = set()
    uses_fp64 = False
    current = _Function()

    for opcode, operands in instructions(spirv):
        if opcode == _OP_CONVERT_U_TO_PTR:
            current.follows_addresses |= operands[0] in pointers
        elif opcode == _OP_LOAD:
            current.follows_addresses |= operands[0] in stored_pointers
        elif opcode == _OP_FUNCTION_CALL:
            current.callees.add(operands[2])
        elif opcode == _OP_FUNCTION:
            current = functions[operands[1]]
        elif opcode == _OP_FUNCTION_PARAMETER:
            kind, parameter = operands
            pointer = kind in pointers
            written = pointer and parameter not in read_only and pointers[kind] == _STORAGE_CROSS_WORKGROUP
            current.parameters.append(
                Parameter(8 if pointer else scalar_bytes.get(kind, 0), pointer, written)
            )
        elif opcode == _OP_DECORATE:
            target, decoration, *values = operands
            if decoration == _DECORATION_FUNC_PARAM_ATTR and values[0] in _ATTRIBUTES_NO_WRITE:
                read_only.add(target)
            elif decoration == _DECORATION_LINKAGE and "_matrix_mad_k" in _string(values):
                functions[target].uses_xmx = True
        elif opcode in (_OP_TYPE_INT, _OP_TYPE_FLOAT):
            scalar_bytes[operands[0]] = operands[1] // 8
            uses_fp64 |= opcode == _OP_TYPE_FLOAT and operands[1] == 64
        elif opcode == _OP_TYPE_POINTER:
            if operands[1] in (_STORAGE_CROSS_WORKGROUP, _STORAGE_UNIFORM_CONSTANT):
                pointers[operands[0]] = operands[1]
                if operands[2] in pointers:
                    stored_pointers.add(operands[2])
        elif opcode == _OP_EXECUTION_MODE:
            functions[operands[0]].modes[operands[1]] = tuple(operands[2:])
        elif opcode == _OP_ENTRY_POINT:
            entry_points[_string(operands[2:])] = operands[1]

    return Reflection(
        {name: _signature(name, key, functions) for name, key in entry_points.items()}, uses_fp64
    )


def _signature(name: str, entry: int, functions: defaultdict[int, _Function]) -> Signature:
    reached = [entry]
    for key in reached:
        reached += functions[key].callees.difference(reached)
    modes = functions[entry].modes
    return Signature(
        name=name,
        parameters=tuple(functions[entry].parameters),
        group_size=modes.get(_MODE_LOCAL_SIZE),
        sub_group_size=modes[_MODE_SUBGROUP_SIZE][0] if _MODE_SUBGROUP_SIZE in modes else None,
        follows_addresses=any(functions[key].follows_addresses for key in reached),
        uses_xmx=any(functions[key].uses_xmx for key in reached),
    )


def _string(words: Sequence[int]) -> str:
    return struct.pack(f"<{len(words)}I", *words).partition(b"\0")[0].decode()
