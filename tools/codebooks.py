"""The tables behind the IQ types, read from `gguf.quants` and written as their decoders want them."""

import struct

# A stored byte is gain * value + bias. The decoder's scale and offset undo that.
_GAIN_AND_BIAS = {
    "IQ1_S": (1, 1),
    "IQ1_M": (8, 8),
    "IQ2_XXS": (1, 64),
    "IQ2_XS": (1, 64),
    "IQ2_S": (1, 64),
    "IQ3_XXS": (0.5, 32),
    "IQ3_S": (0.5, 7.5),
    "IQ4_NL": (1, 0),
    "IQ4_XS": (1, 0),
}


def has_codebook(name: str) -> bool:
    return name in _GAIN_AND_BIAS


def codebook(name: str) -> tuple[int, ...]:
    """A byte for each value, in 32-bit words."""
    from gguf import quants  # here, so that finding stale modules needs only the standard library

    if name.startswith("IQ4"):
        values = quants.IQ4_NL.kvalues
    else:
        kind = getattr(quants, name)
        kind.init_grid()
        values = kind.grid.ravel().tolist()
    gain, bias = _GAIN_AND_BIAS[name]
    data = bytes(int(gain * value + bias) % 256 for value in values)
    return struct.unpack(f"<{len(data) // 4}I", data)
