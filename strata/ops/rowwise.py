"""Operations on whole rows. A row of the residual may be several streams, one after another."""

from dataclasses import dataclass

from strata.ops.program import Region
from strata.ops.records import divide_up
from strata.ops.step import Rows, Step
from strata.ops.weights import Vector

_GPU_TEAM_SPANS = 32


@dataclass(frozen=True)
class Branch:
    """What a block adds to each stream of the residual:

    gain * 2 sigmoid(inject[stream] / streams) * (sum of shares * terms + sigmoid(shared_gate) * shared)
    """

    terms: Rows
    shares: Region | None = None
    gain: float = 1.0
    shared: Rows | None = None
    shared_gate: Rows | None = None
    inject: Rows | None = None


def branch_pointers(branch: Branch | None) -> list[Region | None]:
    """BRANCH_POINTERS in spirv/include/branch.h."""
    if branch is None:
        return [None] * 5
    optional = (rows.floats if rows else None for rows in (branch.shared, branch.shared_gate, branch.inject))
    return [branch.terms.floats, branch.shares, *optional]


def branch_numbers(branch: Branch | None) -> list[int | float]:
    if branch is None:
        return [0] * 5
    strides = (rows.stride if rows else 0 for rows in (branch.terms, branch.shared_gate, branch.inject))
    return [branch.terms.fan_out, *strides, branch.gain]


def teams_per_row(step: Step, spans: int) -> int:
    return 1 if step.target.cpu else divide_up(spans, _GPU_TEAM_SPANS)


def norm(
    step: Step, x: Rows, weights: Vector, epsilon: float, branch: Branch | None = None, streams: int = 1
) -> Rows:
    """weights * x / sqrt(mean(x²) + epsilon) in each stream. A branch is first added to x."""
    y = step.new_input("normed", x.width)
    step.launch(
        step.target.kernel("rowwise", "norm"),
        [streams, step.rows],
        [*y.forms, x.floats],
        [weights.storage.at(), *branch_pointers(branch), step.live],
        *(x.spans // streams, epsilon, *branch_numbers(branch)),
    )
    return y


def add(step: Step, target: Rows, branch: Branch) -> None:
    spans = branch.terms.spans
    step.launch(
        step.target.kernel("rowwise", "add"),
        [step.rows, teams_per_row(step, spans), target.spans // spans],
        [target.floats],
        [*branch_pointers(branch), step.live],
        *(spans, target.stride, *branch_numbers(branch)),
    )


def add_bias(step: Step, target: Rows, bias: Vector | None) -> None:
    if bias:
        add(step, target, Branch(Rows(bias.storage.at(), target.width, stride=0)))


def swiglu(step: Step, gate: Rows, up: Rows) -> Rows:
    """silu(gate) * up, for two results of one product."""
    return _activate(step, gate, gate.floats, up.floats)


def silu(step: Step, x: Rows, gain: float) -> Rows:
    """silu(gain * x)"""
    return _activate(step, x, x.floats, None, gain)


def as_input(step: Step, x: Rows) -> Rows:
    """The same values, in the form that a product reads."""
    return _activate(step, x, None, x.floats)


def mix_streams(step: Step, x: Rows, gates: Rows, streams: int) -> Rows:
    """The mean over streams of sigmoid(gates) * x."""
    y = step.new_input("mixed", x.width // streams)
    step.launch(
        step.target.kernel("rowwise", "mix_streams"),
        [step.rows, teams_per_row(step, y.spans)],
        y.forms,
        [x.floats, gates.floats, step.live],
        *(y.spans, streams),
    )
    return y


def gather(step: Step, x: Rows, chosen: Region) -> Rows:
    y = step.new_rows("gathered", x.width)
    _copy(step, y, x, chosen)
    return y


def repeat(step: Step, target: Rows, x: Rows) -> None:
    """Every stream of the target becomes x."""
    _copy(step, target, x, None)


def _activate(step: Step, like: Rows, gate: Region | None, up: Region | None, gain: float = 1.0) -> Rows:
    y = step.new_input("hidden", like.width, like.fan_out)
    step.launch(
        step.target.kernel("rowwise", "swiglu"),
        [step.rows * like.fan_out, teams_per_row(step, like.spans)],
        y.forms,
        [gate, up, step.live],
        *(like.fan_out, like.spans, like.stride, gain),
    )
    return y


def _copy(step: Step, target: Rows, x: Rows, chosen: Region | None) -> None:
    step.launch(
        step.target.kernel("rowwise", "gather"),
        [step.rows, teams_per_row(step, x.spans), target.width // x.width],
        [target.floats],
        [x.floats, chosen, step.live],
        x.spans,
    )
