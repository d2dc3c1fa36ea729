"""The tables behind the IQ types and MXFP4, from `gguf.quants`, written as their decoders want them."""

import struct

_LEVELS_OF = {"IQ4_NL": "IQ4_NL", "IQ4_XS": "IQ4_NL", "MXFP4": "MXFP4"}  # the types whose nibbles name levels


def has_codebook(name: str) -> bool:
    return name.startswith("IQ") or name in _LEVELS_OF


def definitions(name: str) -> str:
    """Returns the compiler's flags that define a type's tables."""
    entries = _level_pairs(_levels(name)) if name in _LEVELS_OF else _grid(name)
    flags = "-DCODEBOOK=" + ",".join(f"ENTRY({entry:#x}u)" for entry in entries)
    if name in _LEVELS_OF:
        words = ",".join(f"{word:#x}u" for word in struct.unpack("<4I", _levels(name)))
        flags += f" -DLEVELS=((uint4)({words}))"
    return flags


def _levels(name: str) -> bytes:
    """Returns a type's sixteen levels."""
    from gguf import quants  # here, so that finding stale modules needs only the standard library

    return struct.pack("<16b", *getattr(quants, _LEVELS_OF[name]).kvalues)


def _level_pairs(levels: bytes) -> list[int]:
    """Returns a word for each byte, which has its low nibble's level twice and then its high one's twice."""
    return [(low | high << 16) * 0x0101 for high in levels for low in levels]


def _grid(name: str) -> list[int]:
    """Returns a word for each entry of a grid.

    It holds each weight's rank among the grid's values, a nibble each: the first four in the low nibbles of
    its bytes, and any others in the high nibbles.
    """
    from gguf import quants

    kind = getattr(quants, name)
    kind.init_grid()
    return [
        sum(kind.grid_map.index(value) << i % 4 * 8 + i // 4 * 4 for i, value in enumerate(entry))
        for entry in kind.grid.reshape(kind.grid_shape).tolist()
    ]
