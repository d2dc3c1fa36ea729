"""Operations on whole rows."""

from strata.ops.program import Region
from strata.ops.records import divide_up
from strata.ops.step import Rows, Step
from strata.ops.weights import Vector

_GPU_TEAM_SPANS = 32


def teams_per_row(step: Step, spans: int) -> int:
    return 1 if step.target.cpu else divide_up(spans, _GPU_TEAM_SPANS)


def norm(step: Step, x: Rows, weights: Vector, epsilon: float) -> Rows:
    """weights * x / sqrt(mean(x²) + epsilon)"""
    y = step.new_input("normed", x.width)
    reads = [x.floats, weights.storage.at(), step.live]
    step.launch(
        step.target.kernel("rowwise", "norm"), [step.rows], [y.floats, y.rounded], reads, x.spans, epsilon
    )
    return y


def swiglu(step: Step, gate: Rows, up: Rows) -> Rows:
    """silu(gate) * up, for two results of one product."""
    y = step.new_input("hidden", gate.width, gate.fan_out)
    step.launch(
        step.target.kernel("rowwise", "swiglu"),
        [step.rows * gate.fan_out, teams_per_row(step, gate.spans)],
        [y.floats, y.rounded],
        [gate.floats, up.floats, step.live],
        *(gate.fan_out, gate.spans, gate.stride),
    )
    return y


def add(step: Step, target: Rows, terms: Rows, gain: float = 1.0, shares: Region | None = None) -> None:
    """target += gain * the sum of each row's terms, in order, each times its share."""
    _add(step, target, terms.floats, shares, terms.fan_out, terms.stride, gain)


def add_bias(step: Step, target: Rows, bias: Vector | None) -> None:
    if bias:
        _add(step, target, bias.storage.at(), None, 1, 0, 1.0)


def gather(step: Step, x: Rows, chosen: Region) -> Rows:
    y = step.new_rows("gathered", x.width)
    grid = [step.rows, teams_per_row(step, x.spans)]
    step.launch(
        step.target.kernel("rowwise", "gather"), grid, [y.floats], [x.floats, chosen, step.live], x.spans
    )
    return y


def _add(
    step: Step, target: Rows, terms: Region, shares: Region | None, count: int, stride: int, gain: float
) -> None:
    step.launch(
        step.target.kernel("rowwise", "add"),
        [step.rows, teams_per_row(step, target.spans)],
        [target.floats],
        [terms, shares, step.live],
        *(count, target.spans, target.stride, stride, gain),
    )
