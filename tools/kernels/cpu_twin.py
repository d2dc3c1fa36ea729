"""Builds OpenCL C into what the CPU device runs: LLVM bitcode, and a SPIR-V module that stands for it.

Level Zero takes SPIR-V, so each bitcode file has such a module beside it. That declares the same kernels and
constants, holds no code, and names the bitcode, which strata/bridge/cpu/compiler.py compiles in its place.
"""

import hashlib
import re
from typing import NamedTuple

_X86 = "-target x86_64-unknown-linux-gnu -fPIC -fno-ident -emit-llvm -S -Xclang -disable-llvm-passes"
# AVX-512 is named for its calling convention, in which the widest vectors are passed by value.
KERNEL_FLAGS = (
    f"{_X86} -mavx512f -fno-strict-aliasing -fwrapv -Xclang -no-enable-noundef-analysis -Xclang "
    "-cl-ext=-__opencl_c_generic_address_space,-__opencl_c_pipes,-__opencl_c_device_enqueue,"
    "-cl_khr_fp64,-__opencl_c_fp64"
)
POOL_COMMAND = f"clang-15 -std=c17 -O2 -Wall -Werror -ffreestanding {_X86} cpu/pool.c -o -"
# Loops stay rolled and keep their hints: the driver unrolls them once it knows the constants.
INLINE_COMMAND = "opt-15 -S -passes=always-inline,function(sroa,early-cse,adce),globaldce"
ASSEMBLE_COMMAND = "opt-15 -passes=globaldce"
ASSEMBLE_SPIRV_COMMAND = "spirv-as --target-env spv1.3 - -o -"

_KERNEL = re.compile(
    r"^define [^@\n]*spir_kernel void @(\w+)\(([^\n]*)\) (#\d+)([^\n]*)\{\n(.*?)^\}", re.M | re.S
)
_GRID_WORD = re.compile(r"(%\w+) = call (?:spir_func )?i32 @grid_word\(i32 (%?\w+)\).*")
_CONSTANT = re.compile(r"@constant_value\(i32 (\d+),")
_PROCESSOR = re.compile(r' "(target-cpu|target-features|tune-cpu|min-legal-vector-width)"="[^"]*"')
_SPIRV_TYPES = {"ptr": "%pointer", "i32": "%uint", "float": "%float"}


class _KernelText(NamedTuple):
    """A kernel's definition, in the parts that `_KERNEL` matches."""

    name: str
    parameters: str
    attributes: str
    metadata: str
    body: str

    @property
    def types(self) -> list[str]:
        return [parameter.split()[0] for parameter in self.parameters.split(",")]


def for_any_processor(ir: str) -> str:
    """Removes from LLVM IR what ties it to the processor that clang was told of."""
    return _PROCESSOR.sub("", ir)


def with_entries(ir: str) -> str:
    """Makes each kernel NAME of fully inlined IR a function `NAME.entry`, which spirv/cpu/pool.c can call."""
    ir = re.sub(r"\bconvergent\b", "nounwind", ir)  # that is for sub-groups, and only hinders the optimiser
    ir = _KERNEL.sub(lambda found: _entry(_KernelText(*found.groups())), for_any_processor(ir))
    if _GRID_WORD.search(ir):
        raise ValueError("a function that asks for its place in the grid must be INLINE")
    return ir


def interface(ir: str, name: str, bitcode: bytes) -> str:
    """Returns the assembly of the SPIR-V that stands for `bitcode`, which is in the file `name`."""
    kernels = [_KernelText(*parts) for parts in _KERNEL.findall(ir)]
    constants = sorted(set(map(int, _CONSTANT.findall(ir))))
    signatures = {kernel.name: "_".join(kernel.types) for kernel in kernels}
    lines = ["OpCapability Addresses", "OpCapability Kernel", "OpMemoryModel Physical64 OpenCL"]
    lines += [f'OpEntryPoint Kernel %kernel_{kernel.name} "{kernel.name}"' for kernel in kernels]
    lines += [
        f"OpExecutionMode %kernel_{kernel.name} LocalSize 1 1 1"
        for kernel in kernels
        if "reqd_work_group_size" in kernel.metadata
    ]
    lines += [f'OpSourceExtension "{name} {hashlib.sha256(bitcode).hexdigest()}"']
    lines += [f"OpDecorate %constant_{number} SpecId {number}" for number in constants]
    lines += ["%void = OpTypeVoid", "%uint = OpTypeInt 32 0", "%float = OpTypeFloat 32"]
    lines += ["%pointer = OpTypePointer CrossWorkgroup %uint"]
    lines += [f"%constant_{number} = OpSpecConstant %uint 0" for number in constants]
    for signature in sorted(set(signatures.values())):
        lines += [
            f"%{signature}_ = OpTypeFunction %void "
            + " ".join(map(_SPIRV_TYPES.__getitem__, signature.split("_")))
        ]
    for kernel in kernels:
        lines += [f"%kernel_{kernel.name} = OpFunction %void None %{signatures[kernel.name]}_"]
        lines += [
            f"%{kernel.name}_{index} = OpFunctionParameter {_SPIRV_TYPES[kind]}"
            for index, kind in enumerate(kernel.types)
        ]
        lines += [f"%start_{kernel.name} = OpLabel", "OpReturn", "OpFunctionEnd"]
    return "\n".join(lines)


def _entry(kernel: _KernelText) -> str:
    """Returns the kernel with its grid as a last parameter, and an entry that reads 8-byte arguments."""
    body = _GRID_WORD.sub(
        lambda call: (
            f"%word{call[1][1:]} = getelementptr i32, ptr %grid, i32 {call[2]}\n"
            f"  {call[1]} = load i32, ptr %word{call[1][1:]}"
        ),
        kernel.body,
    )
    loads = "".join(
        f"  %slot{index} = getelementptr i64, ptr %arguments, i32 {index}\n"
        f"  %value{index} = load {kind}, ptr %slot{index}\n"
        for index, kind in enumerate(kernel.types)
    )
    values = "".join(f"{kind} %value{index}, " for index, kind in enumerate(kernel.types))
    # Where only spills need an aligned stack, LLVM does without, and they then straddle cache lines.
    return (
        f"define internal void @{kernel.name}.body({kernel.parameters}, ptr noalias %grid) alwaysinline "
        f"{kernel.attributes} {{\n{body}}}\n"
        f"define void @{kernel.name}.entry(ptr %arguments, ptr %grid) alignstack(64) "
        f"{kernel.attributes} {{\n{loads}"
        f"  call void @{kernel.name}.body({values}ptr %grid)\n  ret void\n}}"
    )
