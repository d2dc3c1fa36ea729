"""Sizes and structs that the host shares with the kernels.

spirv/common/window.h and spirv/sampling/ explain the fields. A test holds the layouts to the manifest.
"""

import numpy as np

from strata.ops.manifest import exported

SUBBLOCK = exported("rowwise", "SUBBLOCK")  # activations that share a scale; every width is a multiple of it
ROUNDED_SUBBLOCK_BYTES = exported("rowwise", "ROUNDED_SUBBLOCK_BYTES")
TILE = exported("matmul", "TILE")  # rows of a matrix that are interleaved
PAGE = exported("attention", "PAGE")  # tokens in a page of the KV cache
JOB_ROWS = exported("matmul", "JOB_ROWS")  # rows that share one reading of a matrix
GROUP_ROWS = exported("interleave", "GROUP_ROWS")  # rows that lie together in an interleaved input
CHUNK = exported("logits", "CHUNK")  # logits that share one summary
MAX_EXPERTS = exported("route", "MAX_EXPERTS")
MAX_HEAD_SIZE = min(exported(source, "MAX_SIZE") for source in ("attention", "rotary", "indexer", "delta"))
MAX_BIASES = exported("logits", "MAX_BIASES")
MAX_TOP = exported("logits", "MAX_TOP")
NO_TOKEN = exported("logits", "NO_TOKEN")
IMAGE_ROW = exported("attention", "IMAGE_ROW")

# `position` is a token's index in its sequence, and `rope_position` is what RoPE rotates it by. `image` is 0
# for text, and otherwise IMAGE_ROW | line << 16 | column.
ROW = np.dtype([(name, "<u4") for name in ("token", "position", "table", "cell", "rope_position", "image")])
CHAIN = np.dtype([(name, "<u4") for name in ("row", "choice", "drafted")])
SCORED = np.dtype([("token", "<u4"), ("value", "<f4")])
CHOICE = np.dtype([("chosen", SCORED), ("top", SCORED, (MAX_TOP,))])
PICK = np.dtype(
    [
        ("position", "<u4"),
        ("table", "<u4"),
        ("prompt_length", "<u4"),
        ("forced", "<u4"),
        ("seed", "<u8"),
        ("top_k", "<u4"),
        ("top_count", "<u4"),
        ("bias_count", "<u4"),
        ("masked", "<u4"),
        ("temperature", "<f4"),
        ("top_p", "<f4"),
        ("min_p", "<f4"),
        ("repetition", "<f4"),
        ("presence", "<f4"),
        ("frequency", "<f4"),
        ("biases", SCORED, (MAX_BIASES,)),
    ]
)


def divide_up(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return divide_up(count, unit) * unit
