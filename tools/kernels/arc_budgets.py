"""The integer clocks that each hot loop may take on Arc, so that no change slows a kernel unnoticed.

Most lie about a tenth above what the loop takes. After a gain, lower its budget.
"""

from strata.ops.program import KernelId

# For 512 weights on Xe2: with one row, and with eight.
_SPANS = {
    "F32": (40, 55),
    "F16": (68, 95),
    "BF16": (68, 95),
    "Q8_0": (36, 105),
    "Q4_0": (46, 122),
    "Q4_1": (42, 120),
    "Q5_0": (90, 165),
    "Q5_1": (85, 160),
    "Q2_0": (36, 115),
    "Q2_K": (36, 115),
    "Q3_K": (52, 150),
    "Q4_K": (32, 120),
    "Q5_K": (48, 162),
    "Q6_K": (46, 135),
    "IQ1_S": (45, 120),
    "IQ1_M": (58, 135),
    "IQ2_XXS": (91, 168),
    "IQ2_XS": (99, 176),
    "IQ2_S": (85, 162),
    "IQ3_XXS": (96, 172),
    "IQ3_S": (95, 164),
    "IQ4_NL": (85, 153),
    "IQ4_XS": (70, 137),
    "MXFP4": (85, 153),
}
_OTHER_TYPES = (100, 180)
# An A770's pipes have half as many lanes, and it adds 64-bit addresses in two steps.
_A770_FACTOR = 2.1
_A770_ADDRESSES = {"F32": 70, "F16": 10, "BF16": 25}

# A dpas holds the matrix engine for 16 clocks, so a loop that takes more cannot keep it busy.
_DPAS_CLOCKS = 16
# It waits for memory, and its few dpas are a small part of a convolution and a triangular solve.
_DELTA_PREPARE = 130
# Attention decodes its cache for only 16 queries at a time. For heads of 256, by the bits of a cached value.
_ATTENTION = {16: 11, 8: 19, 4: 28}
_SOFTMAX = 3  # of those. A smaller head has as much softmax for fewer dpas


def span_budget(weights: str, rows: int, chip: str) -> float:
    """Returns the budget for 512 weights of one type, in the form for so many rows of input."""
    budget = _SPANS.get(weights, _OTHER_TYPES)[rows > 1]
    return round(_A770_FACTOR * budget + _A770_ADDRESSES.get(weights, 0)) if chip == "dg2-g10" else budget


def dpas_budget(kernel: KernelId, chip: str) -> float:
    """Returns the budget for each dpas."""
    if kernel.source in ("attention_xmx", "attention_wide_xmx"):
        constants = kernel.named_constants
        return _ATTENTION[constants["VALUE_BITS"]] + _SOFTMAX * (256 / constants["SIZE"] - 1)
    if (kernel.source, kernel.name) == ("delta_tiled", "prepare"):
        return _DELTA_PREPARE
    return _DPAS_CLOCKS
