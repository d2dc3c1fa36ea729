"""Operations on whole rows. A row of the residual may be several streams, one after another."""

from dataclasses import dataclass

from strata.ops.builder import Activations, ProgramBuilder
from strata.ops.manifest import Arguments
from strata.ops.program import Region
from strata.ops.records import SUBBLOCK, divide_up
from strata.ops.weights import Vector


@dataclass(frozen=True)
class Branch:
    """What a block adds to each stream of the residual:

    gain * 2 sigmoid(inject[stream] / streams) * (sum of shares * terms + sigmoid(shared_gate) * shared)
    """

    terms: Activations
    shares: Region | None = None
    gain: float = 1.0
    shared: Activations | None = None
    shared_gate: Activations | None = None
    inject: Activations | None = None


def branch_arguments(branch: Branch | None) -> Arguments:
    """Returns the arguments that spirv/residual/branch.h declares. Without a branch, nothing is added."""
    if branch is None:
        pointers = dict.fromkeys(["terms", "shares", "shared", "shared_gate", "inject"])
        return pointers | dict.fromkeys(["fan_in", "term_stride", "gate_stride", "inject_stride", "gain"], 0)
    return {
        "terms": branch.terms.floats,
        "shares": branch.shares,
        "shared": branch.shared.floats if branch.shared else None,
        "shared_gate": branch.shared_gate.floats if branch.shared_gate else None,
        "inject": branch.inject.floats if branch.inject else None,
        "fan_in": branch.terms.fan_out,
        "term_stride": branch.terms.stride,
        "gate_stride": branch.shared_gate.stride if branch.shared_gate else 0,
        "inject_stride": branch.inject.stride if branch.inject else 0,
        "gain": branch.gain,
    }


def work_groups_per_row(builder: ProgramBuilder, subblocks: int) -> int:
    """Returns how many work-groups share a row of so many sub-blocks."""
    if builder.target.cpu:
        return 1
    return divide_up(subblocks, builder.target.exported("rowwise", "WG_SUBBLOCKS"))


def norm(
    builder: ProgramBuilder,
    x: Activations,
    weights: Vector,
    epsilon: float,
    branch: Branch | None = None,
    streams: int = 1,
) -> Activations:
    """Returns weights * x / sqrt(mean(x²) + epsilon) in each stream. A branch is first added to x."""
    y = builder.with_interleaved(builder.new_input("normed", x.width))
    builder.launch(
        builder.target.kernel("rowwise", "norm"),
        [streams, builder.rows],
        **y.forms,
        **branch_arguments(branch),
        interleaved=y.interleaved_groups,
        input=x.floats,
        weights=weights.storage.at(),
        live=builder.live,
        subblocks=x.subblocks // streams,
        epsilon=epsilon,
    )
    return y


def add(builder: ProgramBuilder, target: Activations, branch: Branch) -> None:
    """Adds a branch to each stream of the target."""
    subblocks = branch.terms.subblocks
    builder.launch(
        builder.target.kernel("rowwise", "add"),
        [builder.rows, work_groups_per_row(builder, subblocks), target.subblocks // subblocks],
        **branch_arguments(branch),
        target=target.floats,
        live=builder.live,
        subblocks=subblocks,
        stride=target.stride,
    )


def add_bias(builder: ProgramBuilder, target: Activations, bias: Vector | None) -> None:
    """Adds the bias, if there is one, to each row of the target."""
    if bias:
        add(builder, target, Branch(Activations(bias.storage.at(), target.width, stride=0)))


def swiglu(builder: ProgramBuilder, gate: Activations, up: Activations) -> Activations:
    """Returns silu(gate) * up, for two results of one matmul."""
    return _activate(builder, gate, gate.floats, up.floats)


def silu(builder: ProgramBuilder, x: Activations, gain: float) -> Activations:
    """Returns silu(gain * x)."""
    return _activate(builder, x, x.floats, None, gain)


def as_input(builder: ProgramBuilder, x: Activations) -> Activations:
    """Returns the same values, in the forms that a matmul reads."""
    return _activate(builder, x, None, x.floats)


def mix_streams(builder: ProgramBuilder, x: Activations, gates: Activations, streams: int) -> Activations:
    """Returns the mean over streams of sigmoid(gates) * x."""
    y = builder.new_input("mixed", x.width // streams)
    builder.launch(
        builder.target.kernel("rowwise", "mix_streams"),
        [builder.rows, work_groups_per_row(builder, y.subblocks)],
        **y.forms,
        input=x.floats,
        gates=gates.floats,
        live=builder.live,
        subblocks=y.subblocks,
        streams=streams,
    )
    return y


def sum_splits(builder: ProgramBuilder, y: Activations, sums: Activations) -> None:
    """Fills y with the total of the splits of a matmul, which lie side by side in `sums`."""
    builder.launch(
        builder.target.kernel("rowwise", "sum_splits"),
        [builder.rows, work_groups_per_row(builder, divide_up(y.width, SUBBLOCK))],
        floats=y.floats,
        halves=y.halves,
        parts=sums.floats,
        live=builder.live,
        width=y.width,
        splits=sums.width // y.width,
        stride=y.stride,
        moved=4 * builder.rows * (sums.width + y.width),
    )


def gather(builder: ProgramBuilder, x: Activations, chosen: Region) -> Activations:
    """Returns the rows of x whose uint32 indices are in `chosen`."""
    y = builder.new_rows("gathered", x.width)
    _copy(builder, y, x, chosen)
    return y


def repeat(builder: ProgramBuilder, target: Activations, x: Activations) -> None:
    """Copies x into every stream of the target."""
    _copy(builder, target, x, None)


def _activate(
    builder: ProgramBuilder, like: Activations, gate: Region | None, up: Region | None, gain: float = 1.0
) -> Activations:
    """Returns silu(gain * gate) * up in the shape of `like`. An absent factor is 1."""
    y = builder.new_input("hidden", like.width, like.fan_out)
    builder.launch(
        builder.target.kernel("rowwise", "swiglu"),
        [builder.rows * like.fan_out, work_groups_per_row(builder, like.subblocks)],
        **y.forms,
        gate=gate,
        up=up,
        live=builder.live,
        fan_out=like.fan_out,
        subblocks=like.subblocks,
        stride=like.stride,
        gain=gain,
    )
    return y


def _copy(builder: ProgramBuilder, target: Activations, x: Activations, chosen: Region | None) -> None:
    builder.launch(
        builder.target.kernel("rowwise", "gather"),
        [builder.rows, work_groups_per_row(builder, x.subblocks), target.width // x.width],
        output=target.floats,
        input=x.floats,
        chosen=chosen,
        live=builder.live,
        subblocks=x.subblocks,
    )
