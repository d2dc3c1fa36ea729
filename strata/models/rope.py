"""Reads a model's rotary positions (rope), and the scaling that stretches them over a longer context."""

import math
from dataclasses import dataclass

from strata._errors import OptionError
from strata.models.reader import ModelReader
from strata.models.vision import PROJECTORS, QWEN
from strata.ops.attention import Heads, RotaryEmbedding

_KINDS = ("none", "linear", "yarn")
_PREFIX = "rope.scaling."


@dataclass(frozen=True)
class Scaling:
    """A method of rope scaling with its factor, and the context that it gives."""

    kind: str
    factor: float
    original: int  # the context before stretching
    context: int  # and after it
    gain: float  # on the rotated values
    # YaRN keeps a pair that turns `fast` times within the original context, and fully slows one at `slow`.
    fast: float
    slow: float

    def divisors(self, base: float, rotary_dim: int, rounds_ramp: bool = True) -> list[float]:
        """Returns what each pair's frequency is divided by. YaRN's ramp usually ends at whole pairs."""
        if self.kind != "yarn":
            return [self.factor] * (rotary_dim // 2)

        def pair_at(turns: float) -> float:
            return rotary_dim * math.log(self.original / (math.tau * turns)) / (2 * math.log(base))

        low, high = pair_at(self.fast), pair_at(self.slow)
        if rounds_ramp:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, rotary_dim - 1)
        ramp = (min(max((pair - low) / (high - low or 0.001), 0), 1) for pair in range(rotary_dim // 2))
        return [1 / (1 - share + share / self.factor) for share in ramp]


def read_rope(
    reader: ModelReader, heads: Heads, *, adjacent: bool, rounds_ramp: bool = True
) -> RotaryEmbedding:
    """Reads the rope that the file's keys describe. If `adjacent`, neighbours in a head rotate together.

    `rounds_ramp` is about YaRN, for a file that does not say.
    """
    (base, rotary_dim), scaling = _read_base(reader, heads), read_scaling(reader)
    slowing = scaling.divisors(base, rotary_dim, reader.flag(f"{_PREFIX}yarn_truncate", rounds_ramp))
    frequencies = [base ** (-2 * pair / rotary_dim) / by for pair, by in enumerate(slowing)]
    if reader.has("rope_freqs.weight"):
        divisors = reader.values("rope_freqs.weight", rotary_dim // 2).tolist()
        if not all(0 < divisor < math.inf for divisor in divisors):
            raise reader.refuse("rope_freqs.weight is damaged")
        frequencies = [frequency / divisor for frequency, divisor in zip(frequencies, divisors, strict=True)]
    # Text has one position on all three axes, so the sections matter only to images.
    has_axes = reader.settings.mmproj is not None and PROJECTORS.get(reader.file.architecture) == QWEN
    image_pairs = reader.integers("rope.dimension_sections", at_least=3)[1:3] if has_axes else (0, 0)
    return RotaryEmbedding(frequencies, adjacent=adjacent, gain=scaling.gain, image_pairs=image_pairs)


def read_sliding_rope(reader: ModelReader, heads: Heads) -> RotaryEmbedding:
    """Reads the rope that a file may give its layers with a sliding window. Those need no scaling."""
    base, rotary_dim = _read_base(reader, heads, "_swa")
    return RotaryEmbedding(
        [base ** (-2 * pair / rotary_dim) for pair in range(rotary_dim // 2)], adjacent=False
    )


def _read_base(reader: ModelReader, heads: Heads, suffix: str = "") -> tuple[float, int]:
    """Returns the base of the frequencies, and how many of a head's values rotate."""
    rotary_dim = reader.width(f"rope.dimension_count{suffix}", heads.size)
    if rotary_dim > heads.size:
        raise reader.refuse(f"it rotates {rotary_dim} values of a head of {heads.size}")
    base = reader.number(f"rope.freq_base{suffix}", 10000.0)
    if base <= 1:
        raise reader.refuse(f"its rope base is {base}, and must exceed 1")
    return base, rotary_dim


def read_scaling(reader: ModelReader) -> Scaling:
    """Reads the file's rope scaling, as far as the user's settings do not replace it."""
    trained = reader.integer("context_length")
    original = reader.integer(f"{_PREFIX}original_context_length", 0, least=0) or trained
    filed = _filed(reader)
    kind, factor = _chosen(reader, *filed)
    if kind not in _KINDS:
        raise reader.refuse(f"Strata has no {kind!r} rope scaling")

    context, gain = int(original * factor), 1.0
    if kind == "yarn":
        for key in ("yarn_log_multiplier", "yarn_ext_factor"):
            if reader.has_key(_PREFIX + key):
                raise reader.refuse(f"Strata's YaRN has no {_PREFIX}{key}")
        gain = 1 + 0.1 * math.log(max(factor, 1))
    filed_gain = reader.number(f"{_PREFIX}yarn_attn_factor", gain)
    if (kind, factor) == filed:
        context = max(context, trained)
        gain = filed_gain if kind == "yarn" else gain
    gain *= reader.number(f"{_PREFIX}attn_factor", 1.0)
    fast = reader.number(f"{_PREFIX}yarn_beta_fast", 32)
    slow = reader.number(f"{_PREFIX}yarn_beta_slow", 1)
    return Scaling(kind, factor, original, context, gain, fast, slow)


def _filed(reader: ModelReader) -> tuple[str, float]:
    """Returns the method and the factor that the file names."""
    factor = reader.number(f"{_PREFIX}factor", reader.number("rope.scale_linear", 1.0))  # its older name
    kind = reader.text(f"{_PREFIX}type", "none" if factor == 1 else "linear")
    return kind, 1.0 if kind == "none" else factor


def _chosen(reader: ModelReader, filed_kind: str, filed_factor: float) -> tuple[str, float]:
    """Returns the method and the factor to use, with the user's in place of the file's.

    Half a choice that the file cannot complete would change nothing, and is refused.
    """
    kind, factor = reader.settings.rope_scaling, reader.settings.rope_scale
    if kind == "none":
        return kind, 1.0
    if kind is None and filed_kind == "none" and factor not in (None, 1):
        raise OptionError(
            f"a rope scale needs a method, and {reader.file.path} names none; set the rope scaling to "
            "linear or yarn"
        )
    if kind is not None and factor is None and filed_factor == 1:
        raise OptionError(
            f"{kind} rope scaling needs a factor, and {reader.file.path} has none; set the rope scale"
        )
    return kind or filed_kind, factor or filed_factor
