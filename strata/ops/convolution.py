"""Causal convolution over positions. See spirv/convolution.cl."""

import math

from strata.ops.attention import Places
from strata.ops.program import Kind, Storage
from strata.ops.records import JOB_ROWS, divide_up, round_up
from strata.ops.step import Rows, Step
from strata.ops.weights import Vector

MAX_TAPS = 4
_TEAM_CHANNELS = 256
_UNIT_TEAMS = 256  # on a GPU; more would spend their time finding the earlier rows


class Convolution:
    """Weights as [tap][width], and each sequence's latest inputs."""

    def __init__(self, weights: Vector, taps: int, dilation: int, sequences: int, entries: int) -> None:
        self.weights = weights
        self.taps = taps
        self._dilation = dilation
        self.entries = entries
        self.length = (taps - 1) * dilation + JOB_ROWS
        nbytes = sequences * self.length * weights.storage.nbytes // taps
        self.ring = Storage(f"inputs of {weights.storage.name}", nbytes, Kind.STATE)

    def heads(self, step: Step, places: Places, x: Rows, size: int, unit_heads: int, padding: int) -> Rows:
        """silu of the convolution, with the first heads scaled to length 1, and rows of zeros after those
        in use up to a multiple of `padding`.
        """
        # With a stride of whole pages, one head of successive rows would share a few lines of a CPU's cache.
        stride, rows = x.width + size + 16, round_up(step.rows, padding)
        y = Rows(step.scratch("convolved", 4 * rows * stride), x.width, stride)
        self._launch(step, places, y, x, size, unit_heads, padding, adding=False)
        return y

    def add(self, step: Step, places: Places, target: Rows, x: Rows) -> None:
        """target += silu of the convolution."""
        self._launch(step, places, target, x, math.gcd(x.width, _TEAM_CHANNELS), 0, 1, adding=True)

    def _launch(
        self,
        step: Step,
        places: Places,
        y: Rows,
        x: Rows,
        size: int,
        units: int,
        padding: int,
        *,
        adding: bool,
    ) -> None:
        target, heads = step.target, x.width // size
        teams = min(heads, divide_up(target.units * (1 if target.cpu else _UNIT_TEAMS), step.rows))
        ring = x.width, x.stride, self.entries, self.length
        step.launch(
            target.kernel("convolution", "convolve"),
            [round_up(step.rows, padding), teams],
            [y.floats, self.ring.at()],
            [x.floats, self.weights.storage.at(), places.rows, step.live],
            *(
                *ring,
                y.stride,
                size,
                units,
                self.taps,
                self._dilation,
                padding,
                int(adding),
                int(step.prompt),
            ),
        )
        if step.prompt:
            reads = [x.floats, places.rows, step.live]
            step.launch(
                target.kernel("convolution", "keep"), [self.length, teams], [self.ring.at()], reads, *ring
            )
