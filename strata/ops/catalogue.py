"""The weight types that have kernels, and the choice of kernels for a device."""

import operator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from strata.ops.manifest import MANIFEST, exported
from strata.ops.program import KernelId
from strata.weights.gguf_files.types import BY_NAME

# The types that have a decoder in spirv/types, with the byte offsets of the fp16 factors in a block.
FACTORS: dict[str, tuple[int, ...]] = {
    "F32": (),
    "F16": (),
    "BF16": (),
    "Q8_0": (0,),
    "Q4_0": (0,),
    "Q4_1": (0, 2),
    "Q5_0": (0,),
    "Q5_1": (0, 2),
    "Q2_0": (0,),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "IQ1_S": (0,),
    "IQ1_M": (),  # its one is spread over four nibbles
    "IQ2_XXS": (0,),
    "IQ2_XS": (0,),
    "IQ2_S": (0,),
    "IQ3_XXS": (0,),
    "IQ3_S": (0,),
    "IQ4_NL": (0,),
    "IQ4_XS": (0,),
    "MXFP4": (),  # its first byte is a power of two
}
WEIGHT_TYPES = tuple(FACTORS)
# What pack.cl must know about a block.
_LONE_LAST = exported("pack", "LONE_LAST")  # its lone fp16 field is last
_TWO_BIT_RUNS = exported("pack", "TWO_BIT_RUNS")  # its codes are runs of two bits
_WIDE = exported("pack", "WIDE")  # it is interleaved four words at a time, as on a GPU without a grid

# Multiply-adds of one submission, for each Xe-core. At a tenth of its peak, an A-series core at 2 GHz would
# take 1.3 s with its matrix engines and 2.7 s without.
_SUBMISSION_WORK = {"xmx": 1 << 38, "plain": 1 << 36}
_CPU_SUBMISSION_WORK = 1 << 39  # several seconds on two cores


@dataclass(frozen=True)
class Target:
    """A device, as far as the choice of kernels and their launch geometry depend on it."""

    shape: Literal["cpu", "gpu"]
    units: int  # threads, Xe-cores or multiprocessors
    xmx: int = 0  # the sub-group width of the modules for its matrix engines, if it has any
    distrusted: frozenset[str] = frozenset()  # fast sources whose kernels failed their self-test on it
    card: "Target | None" = None  # for a CPU that helps one: weights lie as there, and give the same bits
    ptx: bool = False  # it runs modules that were built with NVIDIA's target headers

    @property
    def cpu(self) -> bool:
        return self.shape == "cpu"

    @property
    def submission_work(self) -> int:
        """The multiply-adds that a submission may have, so that it ends well within any deadline."""
        if self.cpu:
            return _CPU_SUBMISSION_WORK
        return self.units * _SUBMISSION_WORK["xmx" if self.xmx and not self.distrusted else "plain"]

    def trusts(self, source: str) -> bool:
        """Whether a source is built for this device, and has not failed its self-test on it."""
        return self._built_for(source) is not None and source not in self.distrusted

    def without(self, source: str) -> "Target":
        """Returns the same device, on which a fast source's fallback takes its place."""
        return replace(self, distrusted=self.distrusted | {source})

    def packing_quirks(self, weights: str) -> int:
        """Returns the flags that tell pack.cl how to lay out a weight type."""
        block_bytes = BY_NAME[weights].block_bytes
        quirks = 0
        if block_bytes % 4 == 2 and block_bytes - 2 in FACTORS[weights]:
            quirks |= _LONE_LAST
        if weights == "Q2_0":
            quirks |= _TWO_BIT_RUNS
        if (self.card or not self.cpu) and not has_grid(weights):
            quirks |= _WIDE
        return quirks

    def kernel(self, source: str, name: str, weights: str | None = None, /, **constants: int) -> KernelId:
        """Names a kernel for this device, given its weight type and each of its module's constants."""
        built_for = self._built_for(source)
        if built_for is None:
            raise TypeError(f"{source} is not built for this device")
        return _checked_kernel(source, built_for, name, weights, **constants)

    def exported(self, source: str, name: str) -> int:
        """Returns the value that a macro has in a source, as it is built for this device."""
        module = MANIFEST.sources[source].targets[self._built_for(source) or self.shape]
        return module.ptx_sizes[name] if self.ptx and name in module.ptx_sizes else module.sizes[name]

    def _built_for(self, source: str) -> str | None:
        """Returns which of a source's targets this device runs, if any."""
        targets = MANIFEST.sources[source].targets
        if self.shape in targets:
            return self.shape
        engines = f"xmx{self.xmx}"
        return engines if engines in targets else None


@lru_cache(maxsize=1024, typed=True)  # every layer of every plan asks for the same few
def _checked_kernel(
    source: str, built_for: str, name: str, weights: str | None, /, **constants: int
) -> KernelId:
    module = MANIFEST.sources[source].targets[built_for]
    if name not in module.kernels:
        raise TypeError(f"{source} has no kernel {name} for the {built_for}")
    if constants.keys() != set(module.constants):
        raise TypeError(f"{source} has the constants {list(module.constants)}, not {list(constants)}")
    values = tuple(int(operator.index(constants[key])) for key in module.constants)
    return KernelId(source, built_for, name, weights, values)


def has_grid(weights: str) -> bool:
    """Whether a type looks several weights up at once in a large table."""
    return weights.startswith(("IQ1", "IQ2", "IQ3"))
