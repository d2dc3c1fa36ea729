"""Which pointers a SPIR-V module may write through.

The NoWrite attribute is not enough: clang omits it from a `const` pointer that reaches `vload`, a
block read or a prefetch. So each write is traced back to the values that its address came from.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

_OP_EXT_INST = 12
_OP_FUNCTION_CALL = 57
_READING_EXT_INSTS = (171, 173, 174, 179, 185)  # of OpenCL.std: the vload family, and prefetch

# For each opcode, the operands that its result may point into.
_DERIVES = {
    **dict.fromkeys((65, 66, 67, 70), slice(2, 3)),  # access chains
    **dict.fromkeys((83, 121, 122, 123, 124), slice(2, 3)),  # CopyObject, casts
    169: slice(3, 5),  # Select
    245: slice(2, None, 2),  # Phi
}
# The operands that are written through, or that escape to where they cannot be followed.
_WRITES = {
    62: slice(0, 2),  # Store
    **dict.fromkeys((63, 64, 228, 5576), slice(0, 1)),  # CopyMemory, AtomicStore, SubgroupBlockWrite
    **dict.fromkeys((*range(229, 243), 5614, 5615, 6035), slice(2, 3)),  # atomic updates
    80: slice(2, None),  # CompositeConstruct
    82: slice(2, 3),  # CompositeInsert
    259: slice(3, 4),  # GroupAsyncCopy
}


class PointerFlow:
    def __init__(self, parameters: Mapping[int, Sequence[int]], imports: Mapping[int, str]) -> None:
        """`parameters` has each function's parameter ids, and `imports` names those without a body."""
        self._parameters = parameters
        self._imports = imports
        self._origins: defaultdict[int, list[int]] = defaultdict(list)
        self._targets: list[int] = []

    def read(self, opcode: int, operands: Sequence[int]) -> None:
        if opcode in _DERIVES:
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
        """The ids of every value that a written address may derive from."""
        found: set[int] = set()
        unvisited = list(self._targets)
        while unvisited:
            value = unvisited.pop()
            if value not in found:
                found.add(value)
                unvisited += self._origins.get(value, ())
        return found
