"""Reads from a SPIR-V module what its kernels take, need and write to."""

import dataclasses
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence

from strata.ze.spirv import instructions

_OP_SOURCE_EXTENSION = 4
_OP_EXT_INST = 12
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
# Group operations, their non-uniform forms, and Intel's shuffles and block transfers.
_OPS_ACROSS_LANES = {*range(261, 272), *range(333, 367), *range(5571, 5577)}

_MODE_LOCAL_SIZE = 17
_MODE_SUBGROUP_SIZE = 35
_GLOBAL_STORAGE = (0, 5)  # UniformConstant, CrossWorkgroup
_DECORATION_FUNC_PARAM_ATTR = 38
_DECORATION_LINKAGE = 41
_ATTRIBUTES_NO_WRITE = (6, 7)  # NoWrite, NoReadWrite
_LINKAGE_IMPORT = 1

_READING_EXT_INSTS = (171, 173, 174, 179, 185)  # of OpenCL.std: the vload family, and prefetch

_OP_STORE = 62
_POINTER_HOLDERS = (28, 30, 32)  # the types of arrays, structs and pointers
_STORED = 0  # no value has this id

# For each opcode, the operands that its result may point into.
_DERIVES = {
    **dict.fromkeys((65, 66, 67, 70), slice(2, 3)),  # access chains
    **dict.fromkeys((83, 121, 122, 123, 124), slice(2, 3)),  # CopyObject, casts
    169: slice(3, 5),  # Select
    245: slice(2, None, 2),  # Phi
}
# The operands that are written through, or that escape to where they cannot be followed.
_WRITES = {
    **dict.fromkeys((62, 63, 64, 228, 5576), slice(0, 1)),  # Store, CopyMemory, AtomicStore, a block write
    **dict.fromkeys((*range(229, 243), 5614, 5615, 6035), slice(2, 3)),  # atomic updates
    80: slice(2, None),  # CompositeConstruct
    82: slice(2, 3),  # CompositeInsert
    259: slice(3, 4),  # GroupAsyncCopy
}


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One parameter of a kernel."""

    nbytes: int  # 0 for anything but a scalar or a pointer to global memory
    pointer: bool


@dataclasses.dataclass(frozen=True)
class Signature:
    """A kernel's parameters, and what it needs of a device."""

    name: str
    parameters: tuple[Parameter, ...]
    group_size: tuple[int, ...] | None  # if the kernel requires one
    sub_group_size: int | None
    follows_addresses: bool  # it makes pointers that are not its arguments
    uses_xmx: bool
    crosses_lanes: bool  # its work-items exchange values without going through memory


@dataclasses.dataclass
class _SpirvFunction:
    parameters: dict[int, Parameter] = dataclasses.field(default_factory=dict)  # by id, in order
    callees: set[int] = dataclasses.field(default_factory=set)
    modes: dict[int, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    follows_addresses: bool = False
    crosses_lanes: bool = False


class Reflection:
    """One parsed module. `kernels` has the signatures by name."""

    def __init__(self, spirv: bytes) -> None:
        self.uses_fp64 = False
        self._spirv = spirv
        self._entry_points: dict[str, int] = {}
        self._functions: defaultdict[int, _SpirvFunction] = defaultdict(_SpirvFunction)
        self._imports: dict[int, str] = {}
        self._read_only: set[int] = set()
        self._scalar_bytes: dict[int, int] = {}
        self._pointer_types: set[int] = set()  # to global memory
        self._stored_pointer_types: set[int] = set()  # those of them that global memory holds

        function = None
        for opcode, operands in instructions(spirv):
            if opcode == _OP_FUNCTION:
                function = self._functions[operands[1]]
            elif function is None:
                self._read_declaration(opcode, operands)
            else:
                self._read_code(function, opcode, operands)
        self.kernels = {name: self._signature(name, key) for name, key in self._entry_points.items()}

    def written_parameters(self) -> dict[str, tuple[bool, ...]]:
        """Returns, for each kernel, whether it may write through each parameter."""
        flow = _PointerFlow(
            {key: list(item.parameters) for key, item in self._functions.items()}, self._imports
        )
        for opcode, operands in instructions(self._spirv):
            flow.read(opcode, operands)
        written = flow.written() - self._read_only
        return {
            name: tuple(
                item.pointer and key in written for key, item in self._functions[entry].parameters.items()
            )
            for name, entry in self._entry_points.items()
        }

    def _read_declaration(self, opcode: int, operands: Sequence[int]) -> None:
        if opcode == _OP_DECORATE:
            target, decoration, *values = operands
            if decoration == _DECORATION_FUNC_PARAM_ATTR and values[0] in _ATTRIBUTES_NO_WRITE:
                self._read_only.add(target)
            elif decoration == _DECORATION_LINKAGE and values[-1] == _LINKAGE_IMPORT:
                self._imports[target] = _string(values)
        elif opcode in (_OP_TYPE_INT, _OP_TYPE_FLOAT):
            self._scalar_bytes[operands[0]] = operands[1] // 8
            self.uses_fp64 |= opcode == _OP_TYPE_FLOAT and operands[1] == 64
        elif opcode == _OP_TYPE_POINTER and operands[1] in _GLOBAL_STORAGE:
            self._pointer_types.add(operands[0])
            if operands[2] in self._pointer_types:
                self._stored_pointer_types.add(operands[2])
        elif opcode == _OP_EXECUTION_MODE:
            self._functions[operands[0]].modes[operands[1]] = tuple(operands[2:])
        elif opcode == _OP_ENTRY_POINT:
            self._entry_points[_string(operands[2:])] = operands[1]

    def _read_code(self, function: _SpirvFunction, opcode: int, operands: Sequence[int]) -> None:
        if opcode == _OP_LOAD:
            function.follows_addresses |= operands[0] in self._stored_pointer_types
        elif opcode == _OP_CONVERT_U_TO_PTR:
            function.follows_addresses |= operands[0] in self._pointer_types
        elif opcode in _OPS_ACROSS_LANES:
            function.crosses_lanes = True
        elif opcode == _OP_FUNCTION_CALL:
            function.callees.add(operands[2])
        elif opcode == _OP_FUNCTION_PARAMETER:
            kind, key = operands
            pointer = kind in self._pointer_types
            function.parameters[key] = Parameter(8 if pointer else self._scalar_bytes.get(kind, 0), pointer)

    def _signature(self, name: str, entry: int) -> Signature:
        """Describes a kernel, counting all the functions that it reaches."""
        reached = [entry]
        for key in reached:
            reached += self._functions[key].callees.difference(reached)
        modes = self._functions[entry].modes
        return Signature(
            name=name,
            parameters=tuple(self._functions[entry].parameters.values()),
            group_size=modes.get(_MODE_LOCAL_SIZE),
            sub_group_size=modes[_MODE_SUBGROUP_SIZE][0] if _MODE_SUBGROUP_SIZE in modes else None,
            follows_addresses=any(self._functions[key].follows_addresses for key in reached),
            uses_xmx=any("_matrix_mad_k" in self._imports.get(key, "") for key in reached),
            crosses_lanes=any(self._functions[key].crosses_lanes for key in reached),
        )


class _PointerFlow:
    """Finds the pointers that a module may write through.

    The NoWrite attribute is not enough: clang omits it from a `const` pointer that reaches `vload`, a
    block read or a prefetch. So each write is traced back to the values that its address came from.
    """

    def __init__(self, parameters: Mapping[int, Sequence[int]], imports: Mapping[int, str]) -> None:
        """Takes each function's parameter ids, and the names of the functions without a body."""
        self._parameters = parameters
        self._imports = imports
        self._origins: defaultdict[int, list[int]] = defaultdict(list)
        self._targets: list[int] = []
        self._holder_types: set[int] = set()

    def read(self, opcode: int, operands: Sequence[int]) -> None:
        # A pointer that is loaded may be any that was stored, as in a struct that stayed in private memory.
        if opcode == _OP_STORE:
            self._origins[_STORED].append(operands[1])
        if opcode in _POINTER_HOLDERS:
            self._holder_types.add(operands[0])
        elif opcode == _OP_LOAD and operands[0] in self._holder_types:
            self._origins[operands[1]].append(_STORED)
        elif opcode in _DERIVES:
            self._origins[operands[1]] += operands[_DERIVES[opcode]]
        elif opcode in _WRITES:
            self._targets += operands[_WRITES[opcode]]
        elif opcode == _OP_EXT_INST and operands[3] not in _READING_EXT_INSTS:
            self._targets += operands[4:]
        elif opcode == _OP_FUNCTION_CALL:
            _, result, callee, *arguments = operands
            self._origins[result] += arguments
            for parameter, argument in zip(self._parameters[callee], arguments, strict=True):
                self._origins[parameter].append(argument)
            if callee in self._imports and "prefetch" not in self._imports[callee]:
                self._targets += arguments

    def written(self) -> set[int]:
        """Returns the ids of every value that a written address may derive from."""
        found: set[int] = set()
        unvisited = list(self._targets)
        while unvisited:
            value = unvisited.pop()
            if value not in found:
                found.add(value)
                unvisited += self._origins.get(value, ())
        return found


def source_extensions(spirv: bytes) -> list[str]:
    """Returns the notes that a module carries about its source."""
    return [_string(operands) for opcode, operands in instructions(spirv) if opcode == _OP_SOURCE_EXTENSION]


def _string(words: Sequence[int]) -> str:
    return struct.pack(f"<{len(words)}I", *words).partition(b"\0")[0].decode()
