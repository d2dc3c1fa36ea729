"""Build the GPU modules with Intel's offline compiler for the A770 and the B70, and check the machine code.

    python -m tools.check_arc [--verbose] [NAME ...]

Nothing is run: this shows that a module builds and what it became, not that it is right or fast.
"""

import argparse
import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from strata._paths import SPIRV_DIR
from strata.bridge.reflect import Reflection, Signature
from strata.bridge.sim.cards import CARDS, Card
from strata.ops.catalogue import needs_large_registers
from strata.weights.types import BY_NAME
from tools import toolchain
from tools.arc_compiler import CACHE, Compiled, CompileError, compile_module
from tools.arc_workloads import launched_kernels

CHIPS = {"a770": "dg2-g10", "b70": "bmg-g31"}

# The exceptions are listed, so that a new source is held to every rule.
_RUN_ONLY_AT_LOAD = ("pack",)
_DECODE_WITHOUT_MULTIPLYING = ("embed",)


@dataclass(frozen=True)
class Build:
    path: Path
    constants: tuple[int, ...]
    card: str
    kernels: frozenset[str] = frozenset()  # those launched with these constants; none means all

    def __str__(self) -> str:
        return f"{self.path.stem}{list(self.constants) or ''} on {CHIPS[self.card]}"


@dataclass
class Report:
    kernels: dict[str, Compiled] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)


def builds(paths: Sequence[Path]) -> Iterator[Build]:
    """Each module with every set of constants that a card is given, or else with its defaults."""
    launched = {card: launched_kernels(card) for card in CHIPS}
    used_anywhere = {kernel.module for kernels in launched.values() for kernel in kernels}
    for path in paths:
        for card in CHIPS:
            variants: defaultdict[tuple[int, ...], set[str]] = defaultdict(set)
            for kernel in launched[card]:
                if kernel.module == path.stem:
                    variants[kernel.constants].add(kernel.name)
            yield from (Build(path, key, card, frozenset(variants[key])) for key in sorted(variants))
            if path.stem not in used_anywhere:
                yield Build(path, (), card)


def check(build: Build, cache: Path = CACHE) -> Report:
    spirv = build.path.read_bytes()
    try:
        compiled = compile_module(
            spirv,
            build.constants,
            CHIPS[build.card],
            cache,
            large_registers=needs_large_registers(build.path.name),
        )
    except CompileError as error:
        return Report(faults=[f"{build}: {error}"])
    report = Report()
    for name, signature in Reflection(spirv).kernels.items():
        if name in build.kernels or not build.kernels:
            report.kernels[name] = compiled[name]
            found = _faults(build.path.stem, signature, compiled[name], CARDS[build.card])
            report.faults += [f"{build}: {name} {fault}" for fault in found]
    return report


def _faults(module: str, signature: Signature, code: Compiled, card: Card) -> Iterator[str]:
    source, *variant = module.split(".")
    if source not in _RUN_ONLY_AT_LOAD:
        if code.spill_bytes:
            yield f"spills {code.spill_bytes} bytes: keep fewer values live"
        if code.private_bytes:
            yield f"keeps {code.private_bytes} bytes of arrays in memory: index them only by constants"
    if signature.sub_group_size is None:
        yield f"leaves its sub-group width to the compiler, which chose {code.width}: require one"
    elif code.width != signature.sub_group_size:
        yield f"has sub-groups of {code.width}, not the {signature.sub_group_size} that it requires"
    if code.local_bytes > card.local_memory_bytes:
        yield f"needs {code.local_bytes} bytes of local memory, and the card has {card.local_memory_bytes}"
    if signature.uses_xmx and not code.opcodes["dpas"]:
        yield f"asks for XMX and has no dpas: this card needs sub-groups of {card.xmx_width}"
    quantised = any(part.upper() in BY_NAME and BY_NAME[part.upper()].block_weights > 1 for part in variant)
    multiplies = quantised and source not in _DECODE_WITHOUT_MULTIPLYING
    if multiplies and not code.opcodes["dp4a"] + code.opcodes["dpas"]:
        yield "multiplies quantised weights with neither dp4a nor dpas"


def _describe(code: Compiled) -> str:
    counts = ", ".join(f"{code.opcodes[name]} {name}" for name in ("dp4a", "dpas", "send"))
    return (
        f"width {code.width}, {code.registers} registers, {code.local_bytes} bytes local, "
        f"{code.opcodes.total()} instructions ({counts}); {os.path.relpath(code.assembly)}"
    )


def _prune(reports: Sequence[Report]) -> None:
    """Drop the results of modules that no longer exist. Other names belong to builds in progress."""
    current = {code.assembly.parent for report in reports for code in report.kernels.values()}
    for folder in set(CACHE.glob("[0-9a-f]*")) - current:
        shutil.rmtree(folder, ignore_errors=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.check_arc", description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="only modules whose names contain this")
    parser.add_argument("-v", "--verbose", action="store_true", help="describe each kernel's machine code")
    options = parser.parse_args()
    every = [path for path in sorted(SPIRV_DIR.glob("*.spv")) if not path.stem.endswith((".cpu", ".library"))]
    for name in options.names:
        if not any(name in path.name for path in every):
            sys.exit(f"no GPU module's name contains {name!r}: see spirv/built")
    paths = [path for path in every if any(name in path.name for name in options.names or [""])]
    try:
        version = toolchain.ocloc_version()
    except FileNotFoundError as error:
        sys.exit(str(error))

    wanted, reports = list(builds(paths)), []
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for build, report in zip(wanted, pool.map(check, wanted), strict=True):
            reports.append(report)
            if options.verbose:
                for name, code in report.kernels.items():
                    print(f"{build}: {name}: {_describe(code)}")
            for fault in report.faults:
                print(fault, flush=True)
    if not options.names:
        _prune(reports)
    if failed := sum(bool(report.faults) for report in reports):
        sys.exit(f"{failed} of {len(wanted)} builds have faults")
    print(f"{len(wanted)} builds of {len(paths)} modules pass with {version}")


if __name__ == "__main__":
    main()
