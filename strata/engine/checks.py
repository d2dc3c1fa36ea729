"""Checks of the values that a caller passes in."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from strata._errors import OptionError, RequestError


@dataclass(frozen=True)
class Checks:
    """Each method returns its value as a plain Python type, or raises `error` naming it."""

    error: type[OptionError | RequestError]

    def refusal(self, name: str, wanted: str, value: object) -> Exception:
        shown = reprlib.repr(value).replace("\n", "")
        return self.error(f"{name} must be {wanted}, not {shown}")

    def integer(self, name: str, value: object, low: int, high: int | None = None) -> int:
        if isinstance(value, Integral) and not isinstance(value, bool):
            whole = int(value)
            if low <= whole and (high is None or whole <= high):
                return whole
        bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise self.refusal(name, f"an integer {bounds}", value)

    def number(self, name: str, value: object, low: float, high: float) -> float:
        # NaN fails the first comparison.
        if isinstance(value, Real) and not isinstance(value, bool) and value <= high and not value < low:
            return float(value)
        raise self.refusal(name, f"a number from {low:g} to {high:g}", value)

    def choice(self, name: str, value: object, choices: Sequence[str]) -> str:
        if isinstance(value, str) and value in choices:
            return str(value)
        raise self.refusal(name, f"{', '.join(choices[:-1])} or {choices[-1]}", value)

    def flag(self, name: str, value: object) -> bool:
        if isinstance(value, bool):
            return value
        raise self.refusal(name, "true or false", value)
