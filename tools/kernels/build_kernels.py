"""Builds the sources that spirv/sources.toml lists into spirv/built, and writes their manifest.

It needs Debian's clang-15, llvm-15, llvm-spirv-15 and spirv-tools. It imports nothing from `strata`, which
needs the manifest to be imported at all.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tools.kernels import arc_twin, codebooks, cpu_twin, interfaces

SOURCES = Path(__file__).resolve().parents[2] / "spirv"
BUILT = SOURCES / "built"
ARC_TWINS = BUILT / "arc"  # read by strata/testbed/cuda/backend.py
MANIFEST = BUILT / "manifest.json"  # read by strata/ops/manifest.py
MANIFEST_VERSION = 1
POOL = BUILT / "pool.bc"  # read by strata/bridge/cpu/pool.py
DIGESTS = BUILT / "digests.json"  # of what each module was built from

_CLANG = (
    "clang-15 -cl-std=CL3.0 -O2 -Wall -Werror -Wno-shift-op-parentheses -Wno-parentheses "
    "-Wno-constant-logical-operand -I. -Itypes"
)
# Loops stay rolled and keep their hints: the driver unrolls them once it knows the constants.
_TO_SPIRV = (
    "-target spir64 -emit-llvm -c -Xclang -disable-llvm-passes -Xclang -no-opaque-pointers -Xclang "
    "-cl-ext=-__opencl_c_generic_address_space,-__opencl_c_pipes,-__opencl_c_device_enqueue,"
    "-cl_khr_fp64,-__opencl_c_fp64",
    "opt-15 -opaque-pointers=0 -passes=always-inline,function(sroa,early-cse,adce),globaldce,function-attrs",
    "llvm-spirv-15 --spirv-max-version=1.3 --spirv-allow-unknown-intrinsics=llvm.x86,llvm.prefetch "
    "--spirv-ext=+SPV_KHR_integer_dot_product,+SPV_INTEL_subgroups,"
    "+SPV_INTEL_unstructured_loop_controls -o -",
)
_TARGETS = {"cpu": "-DCPU", "gpu": "-DARC", "xmx8": "-DARC -DSUB_GROUP=8", "xmx16": "-DARC", "emulation": ""}
_PTX_TARGETS = ("gpu", "xmx16")  # the modules that have a twin with NVIDIA's own target headers
_NVPTX = "-target nvptx64-nvidia-nvcl -march=sm_80 -S -Xclang -target-feature -Xclang +ptx70"
_TO_PTX = (
    f"-DPTX {_NVPTX} -emit-llvm -Xclang -disable-llvm-passes "
    "-Xclang -cl-ext=+__opencl_c_program_scope_global_variables,+__opencl_c_generic_address_space",
    # Division may be two bits off, as on an Arc. Combining vectors would split loads of 16 bytes.
    "clang-15 -O2 -Werror -ffp-contract=off -mllvm -nvptx-prec-divf32=1 -mllvm -disable-vector-combine "
    f"{_NVPTX} -x ir - -o -",
)
_TO_ARC_PTX = (
    "opt-15 -opaque-pointers=0 -O2 -disable-vector-combine -vectorize-slp=false -vectorize-loops=false",
    # LLVM 15's back end fails on vectors of half.
    "opt-15 -opaque-pointers=0 -passes=scalarizer",
    "llc-15 -opaque-pointers=0 -mcpu=sm_80 -mattr=+ptx70 -fp-contract=off -nvptx-prec-divf32=1",
)
# Clang takes all assembly for an exchange between lanes, and so will not unroll a loop that holds
# any. Assembly that really is one must be volatile, which this leaves alone.
_PLAIN_ASSEMBLY = re.compile(rb'( asm ".*\)) #\d+')


@dataclass(frozen=True)
class SourceEntry:
    """One table of spirv/sources.toml, which explains the fields."""

    name: str
    path: str
    targets: Sequence[str] = ("cpu", "gpu")
    per_weight_type: bool = False
    indirect: Sequence[str] = ()
    fallback: Sequence[str] = ()
    large_registers: bool = False


@dataclass(frozen=True)
class Module:
    """A source built for a target, and perhaps with a weight type's decoder."""

    source: SourceEntry
    decoder: Path | None
    target: str  # a key of _TARGETS
    folder: Path = BUILT

    @property
    def name(self) -> str:
        if self.decoder:
            return f"{self.source.name}.{self.decoder.stem}.{self.target}"
        return f"{self.source.name}.{self.target}"

    @property
    def path(self) -> Path:
        return self.folder / f"{self.name}.spv"

    @property
    def paths(self) -> list[Path]:
        """Its SPIR-V file and, for the CPU, the bitcode that that stands for."""
        return [self.path, self.path.with_suffix(".bc")] if self.target == "cpu" else [self.path]

    def digest(self) -> str:
        """Returns a hash that changes whenever the module's sources or the way to build them do."""
        files = _included(SOURCES / self.source.path)
        if self.decoder:
            files |= _included(self.decoder)
        if self._codebook_type:
            files.add(Path(codebooks.__file__))
        if self.target == "cpu":
            files.add(Path(cpu_twin.__file__))
        else:
            files = {file for file in files if not file.name.endswith("_cpu.h")}
        text = "".join([_CLANG, *_TO_SPIRV, repr(self.source), *(file.read_text() for file in sorted(files))])
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def build(self) -> list[bytes]:
        """Compiles the module, and validates it. Returns the contents of its `paths`."""
        code = self._compile(self._flags)
        if self.target == "cpu":
            ir = self._run(cpu_twin.INLINE_COMMAND, code).decode()
            twins = [self._run(cpu_twin.ASSEMBLE_COMMAND, cpu_twin.with_entries(ir).encode())]
            assembly = cpu_twin.interface(ir, self.paths[1].name, twins[0])
            code = self._run(cpu_twin.ASSEMBLE_SPIRV_COMMAND, assembly.encode())
        else:
            twins = []
            for command in _TO_SPIRV[1:]:
                code = self._run(command, code)
        self._run("spirv-val -", code)
        return [code, *twins]

    def write(self) -> None:
        for path, code in zip(self.paths, self.build(), strict=True):
            path.write_bytes(code)

    def interface(self) -> dict[str, Any]:
        """Asks the compiler for what the host must know about the module, as the manifest holds it."""
        flags = self._flags
        macros = self._compile(f"{flags} -E -dM").decode()
        described = self._compile(f"{flags} {interfaces.FLAGS}").decode()
        try:
            interface = interfaces.read(macros, described, self.source.indirect)
        except ValueError as error:
            sys.exit(f"{self.name}: {error}")
        if self.target in _PTX_TARGETS:
            sizes = interfaces.sizes(self._compile(f"{_TO_PTX[0]} {interfaces.EXPORT_FLAG}").decode())
            if own := {name: size for name, size in sizes.items() if size != interface["sizes"].get(name)}:
                interface["ptx_sizes"] = own
        return interface

    def ptx(self) -> bytes:
        """Compiles the module for NVIDIA, with the branches that suit it."""
        front, back = _TO_PTX
        code = self._run(back, _PLAIN_ASSEMBLY.sub(rb"\1 nounwind readnone", self._compile(front)))
        return b".entry".join(map(_with_allowance, code.split(b".entry")))

    def arc_ptx(self) -> bytes:
        """Compiles the module for NVIDIA, with the branches that an Arc takes."""
        flags = self._flags
        with tempfile.TemporaryDirectory() as folder:
            libraries = [Path(folder, f"{number}.bc") for number, _ in enumerate(arc_twin.LIBRARIES)]
            for library, source in zip(libraries, arc_twin.LIBRARIES, strict=True):
                self._run(f"{_CLANG} {flags} {source} -o {library}", b"")
            linked = self._run(
                f"llvm-link-15 -opaque-pointers=0 -S --internalize - {' '.join(map(str, libraries))}",
                self._compile(flags),
            )
        code = _PLAIN_ASSEMBLY.sub(rb"\1 nounwind readnone", arc_twin.retarget(linked))
        if missing := arc_twin.missing_functions(code):
            sys.exit(f"{self.name}: {arc_twin.BUILT_INS} must define {', '.join(missing)}")
        for command in _TO_ARC_PTX:
            code = self._run(command, code)
        # With more registers a work-group of 512 would not start.
        return re.sub(rb"(\.entry[^{]*)\{", rb"\1.maxnreg 128\n{", code)

    @property
    def _flags(self) -> str:
        return f"{_TARGETS[self.target]} {cpu_twin.KERNEL_FLAGS if self.target == 'cpu' else _TO_SPIRV[0]}"

    @property
    def _codebook_type(self) -> str | None:
        name = self.decoder.stem.upper() if self.decoder else ""
        return name if codebooks.has_codebook(name) else None

    def _compile(self, flags: str) -> bytes:
        decoder = f"-DTYPE=<{self.decoder.name}>" if self.decoder else ""
        if self._codebook_type:
            decoder += f" {codebooks.definitions(self._codebook_type)}"
        return self._run(f"{_CLANG} {flags} {decoder} {self.source.path} -o -", b"")

    def _run(self, command: str, given: bytes) -> bytes:
        return _run(self.name, command, given)


@dataclass(frozen=True)
class Twin:
    """One PTX file, which stands in for a module on NVIDIA. With `as_arc` it has an Arc's branches."""

    module: Module
    as_arc: bool

    @property
    def path(self) -> Path:
        """The CUDA driver finds a module's PTX by the SHA-256 of its SPIR-V."""
        folder = ARC_TWINS if self.as_arc else BUILT
        return folder / f"{hashlib.sha256(self.module.path.read_bytes()).hexdigest()}.ptx"

    def is_fresh(self) -> bool:
        return self.path.exists() and self.path.read_bytes().startswith(self._stamp())

    def write(self) -> None:
        code = self.module.arc_ptx() if self.as_arc else self.module.ptx()
        self.path.parent.mkdir(exist_ok=True)
        # The CUDA driver refuses OpenCL's texture mode.
        self.path.write_bytes(self._stamp() + code.replace(b", texmode_independent", b""))

    def _stamp(self) -> bytes:
        """Returns the file's first line, which tells what it was built from."""
        recipe = "".join(_TO_PTX)
        if self.as_arc:
            files = [Path(arc_twin.__file__), *(SOURCES / name for name in arc_twin.LIBRARIES)]
            recipe = "".join([*_TO_ARC_PTX, *(file.read_text() for file in files)])
        digest = hashlib.sha256(recipe.encode()).hexdigest()[:16]
        return f"// {self.module.name} {self.module.digest()} {digest}\n".encode()


def _run(name: str, command: str, given: bytes) -> bytes:
    """Runs a compiler in spirv/, and returns its output. A failure is reported under `name`."""
    done = subprocess.run(command.split(), input=given, cwd=SOURCES, capture_output=True, timeout=300)
    if done.returncode:
        sys.exit(f"{name}: {command.split()[0]} failed:\n{done.stderr.decode()}")
    return done.stdout


def _thread_pool() -> bytes:
    """Compiles the CPU device's thread pool to bitcode."""
    ir = cpu_twin.for_any_processor(_run(POOL.name, cpu_twin.POOL_COMMAND, b"").decode())
    return _run(POOL.name, cpu_twin.ASSEMBLE_COMMAND, ir.encode())


def _orphans() -> set[Path]:
    """Returns the built files that no source makes any more."""
    made = {POOL, *(path for module in modules() for path in module.paths)}
    return {*BUILT.glob("*.spv"), *BUILT.glob("*.bc")} - made


def _with_allowance(kernel: bytes) -> bytes:
    """Turns the comment that allow_registers leaves (see target_ptx.h) into the kernel's limit."""
    found = re.search(rb"// registers (\d+)", kernel)
    return kernel.replace(b"\n{", b"\n.maxnreg %s\n{" % found[1], 1) if found else kernel


def _included(file: Path) -> set[Path]:
    """Returns the file and all that it includes. A header is named from its own folder, or from spirv/."""
    names = re.findall(r'#include "(.+)"', file.read_text())
    return {file}.union(*(_included((SOURCES if "/" in name else file.parent) / name) for name in names))


def _decoders() -> list[Path]:
    """Returns the weight types' decoders. The other headers beside them define no block."""
    return [file for file in sorted(SOURCES.glob("types/*.h")) if "BLOCK_BYTES" in file.read_text()]


def sources() -> list[SourceEntry]:
    tables = tomllib.loads((SOURCES / "sources.toml").read_text())
    return [SourceEntry(name, **table) for name, table in tables.items()]


def modules() -> list[Module]:
    decoders = _decoders()
    return [
        Module(source, decoder, target)
        for source in sources()
        for decoder in (decoders if source.per_weight_type else [None])
        for target in source.targets
    ]


def stale() -> list[Module]:
    """Returns the modules whose sources changed since they were built. It needs no compiler."""
    built = json.loads(DIGESTS.read_text()) if DIGESTS.exists() else {}
    return [m for m in modules() if built.get(m.name) != m.digest() or not all(map(Path.exists, m.paths))]


def _manifest(pool: ThreadPoolExecutor) -> str:
    """Returns the manifest's text. A decoder changes no interface, so one type stands for all."""
    first_decoder = _decoders()[0]
    asked = [module for module in modules() if module.decoder in (None, first_decoder)]
    listed: dict[str, Any] = {
        source.name: {"fallback": source.fallback, "large_registers": source.large_registers, "targets": {}}
        for source in sources()
    }
    structs: dict[str, Any] = {}
    for module, interface in zip(asked, pool.map(Module.interface, asked), strict=True):
        structs |= interface.pop("structs")
        listed[module.source.name]["targets"][module.target] = interface
    text = json.dumps({"version": MANIFEST_VERSION, "sources": listed, "structs": structs}, indent=1)
    # What has no further nesting goes on one line, which keeps the file's diffs readable.
    return re.sub(r"\{[^{}\[]*\}", lambda found: json.dumps(json.loads(found[0])), text) + "\n"


def _build(pool: ThreadPoolExecutor) -> None:
    every, wanted = modules(), stale()
    list(pool.map(Module.write, wanted))
    POOL.write_bytes(_thread_pool())
    for orphan in _orphans():
        orphan.unlink()
    MANIFEST.write_text(_manifest(pool))
    DIGESTS.write_text(json.dumps({module.name: module.digest() for module in every}, indent=1) + "\n")
    print(f"built {len(wanted)} of {len(every)} modules")


def _build_twins(pool: ThreadPoolExecutor, *, as_arc: bool) -> None:
    targets = ("gpu", "xmx8", "xmx16") if as_arc else _PTX_TARGETS
    every = [Twin(module, as_arc) for module in modules() if module.target in targets]
    for orphan in set((ARC_TWINS if as_arc else BUILT).glob("*.ptx")) - {twin.path for twin in every}:
        orphan.unlink()
    wanted = [twin for twin in every if not twin.is_fresh()]
    list(pool.map(Twin.write, wanted))
    print(f"built {len(wanted)} of {len(every)} PTX twins")


def _check(pool: ThreadPoolExecutor) -> None:
    every = modules()
    fresh = {POOL: _thread_pool()}
    for module, built in zip(every, pool.map(Module.build, every), strict=True):
        fresh.update(zip(module.paths, built, strict=True))
    wrong = _orphans() | {
        path for path, code in fresh.items() if not path.exists() or path.read_bytes() != code
    }
    if not MANIFEST.exists() or MANIFEST.read_text() != _manifest(pool):
        wrong.add(MANIFEST)
    if wrong:
        sys.exit(f"stale: {', '.join(sorted(path.name for path in wrong))}. Run `make kernels`.")
    print(f"{len(every)} modules are valid and match their sources")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--check", action="store_true", help="build no SPIR-V; fail on a stale or invalid module"
    )
    parser.add_argument("--ptx", action="store_true", help="also build what --device cuda needs")
    parser.add_argument("--arc-ptx", action="store_true", help="also build what cuda:a770 and cuda:b70 need")
    options = parser.parse_args()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        if options.check:
            _check(pool)
        else:
            _build(pool)
        if options.ptx:
            _build_twins(pool, as_arc=False)
        if options.arc_ptx:
            _build_twins(pool, as_arc=True)


if __name__ == "__main__":
    main()
