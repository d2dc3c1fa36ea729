"""Operations on whole rows."""

from dataclasses import dataclass

from strata.ops.program import Region
from strata.ops.records import divide_up
from strata.ops.step import Rows, Step
from strata.ops.weights import Vector

_GPU_TEAM_SPANS = 32


@dataclass(frozen=True)
class Branch:
    """What a block adds to the residual: gain * the sum of each row's terms, each times its share."""

    terms: Rows
    shares: Region | None = None
    gain: float = 1.0


def teams_per_row(step: Step, spans: int) -> int:
    return 1 if step.target.cpu else divide_up(spans, _GPU_TEAM_SPANS)


def norm(step: Step, x: Rows, weights: Vector, epsilon: float, branch: Branch | None = None) -> Rows:
    """weights * x / sqrt(mean(x²) + epsilon). A branch is first added to x, which saves a launch."""
    y = step.new_input("normed", x.width)
    terms, shares = (branch.terms.floats, branch.shares) if branch else (None, None)
    step.launch(
        step.target.kernel("rowwise", "norm"),
        [step.rows],
        [y.floats, y.rounded, x.floats],
        [weights.storage.at(), terms, shares, step.live],
        *(x.spans, epsilon),
        *((branch.terms.fan_out, branch.terms.stride, branch.gain) if branch else (0, 0, 0.0)),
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


def add(step: Step, target: Rows, branch: Branch) -> None:
    step.launch(
        step.target.kernel("rowwise", "add"),
        [step.rows, teams_per_row(step, target.spans)],
        [target.floats],
        [branch.terms.floats, branch.shares, step.live],
        *(branch.terms.fan_out, target.spans, target.stride, branch.terms.stride, branch.gain),
    )


def add_bias(step: Step, target: Rows, bias: Vector | None) -> None:
    if bias:
        add(step, target, Branch(Rows(bias.storage.at(), target.width, stride=0)))


def gather(step: Step, x: Rows, chosen: Region) -> Rows:
    y = step.new_rows("gathered", x.width)
    grid = [step.rows, teams_per_row(step, x.spans)]
    step.launch(
        step.target.kernel("rowwise", "gather"), grid, [y.floats], [x.floats, chosen, step.live], x.spans
    )
    return y
