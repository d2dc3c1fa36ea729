"""Operations on whole rows. A row of the residual may be several streams, one after another."""

from collections.abc import Sequence
from dataclasses import dataclass

from strata.ops.builder import Activations, ProgramBuilder
from strata.ops.manifest import Arguments, exported
from strata.ops.program import Launch, Region
from strata.ops.records import SUBBLOCK, divide_up
from strata.ops.weights import Activation, Vector


@dataclass(frozen=True)
class Branch:
    """What a block adds to each stream of the residual:

    gain * 2 sigmoid(inject[stream] / streams) * (sum of shares * terms + sigmoid(shared_gate) * shared)

    An absent factor is 1.
    """

    terms: Activations
    shares: Region | None = None
    gain: float = 1.0
    shared: Activations | None = None
    shared_gate: Activations | None = None
    inject: Activations | None = None


@dataclass(frozen=True)
class Gating:
    """How a feed-forward block joins gate and up: activation(gate + bias) * (up + bias)."""

    activation: Activation = "SILU"
    biases: Sequence[Region] = ()  # that experts may have: gate's and up's, each [expert][hidden]

    @property
    def arguments(self) -> Arguments:
        gate, up = self.biases or (None, None)
        return {"gate_biases": gate, "up_biases": up, "activation": exported("rowwise", self.activation)}


SWIGLU = Gating()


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


def add_normed(
    builder: ProgramBuilder,
    target: Activations,
    branch: Branch,
    weights: Vector,
    epsilon: float,
    scale: Vector | None = None,
) -> None:
    """Adds the RMS norm of a branch to the target, and then multiplies that by the one value of `scale`."""
    _norm_branch(
        builder,
        target,
        branch,
        weights,
        epsilon=epsilon,
        adds=True,
        scale=scale.storage.at() if scale else None,
    )


def set_normed(
    builder: ProgramBuilder, target: Activations, branch: Branch, weights: Vector, epsilon: float
) -> None:
    """Overwrites the target with the RMS norm of a branch, which may be made of the target itself."""
    _norm_branch(builder, target, branch, weights, epsilon=epsilon, adds=False, scale=None)


def soft_cap(builder: ProgramBuilder, x: Activations, cap: float) -> None:
    """Overwrites x with cap * tanh(x / cap)."""
    builder.launch(
        builder.target.kernel("rowwise", "soft_cap"),
        [builder.rows, work_groups_per_row(builder, divide_up(x.stride, SUBBLOCK))],
        x=x.floats,
        live=builder.live,
        stride=x.stride,
        cap=cap,
    )


def mix_rows(
    builder: ProgramBuilder, table: Vector, width: int, ids: Region, shares: Region, count: int
) -> Activations:
    """Returns each row's sum of `count` shares times the rows of the table that as many ids name."""
    y = builder.new_rows("mixed rows", width)
    builder.launch(
        builder.target.kernel("rowwise", "mix_rows"),
        [builder.rows, work_groups_per_row(builder, y.subblocks)],
        output=y.floats,
        table=table.storage.at(),
        ids=ids,
        shares=shares,
        live=builder.live,
        subblocks=y.subblocks,
        fan_in=count,
        moved=4 * builder.rows * (count + 1) * width,
    )
    return y


def swiglu(
    builder: ProgramBuilder,
    gate: Activations,
    up: Activations,
    gating: Gating = SWIGLU,
    ids: Region | None = None,
) -> Activations:
    """Returns activation(gate) * up, for two results of one matmul. `ids` has each row's expert."""
    return _activate(builder, gate, gate.floats, up.floats, gating=gating, ids=ids if gating.biases else None)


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


def _norm_branch(
    builder: ProgramBuilder,
    target: Activations,
    branch: Branch,
    weights: Vector,
    **how: Region | float | None,
) -> None:
    arguments: Arguments = {"target": target.floats, "weights": weights.storage.at(), "live": builder.live}
    arguments |= {"subblocks": target.subblocks, "stride": target.stride, **branch_arguments(branch), **how}
    kernel = builder.target.kernel("rowwise", "norm_branch")
    builder.commands.append(Launch.of(kernel, [builder.rows], arguments))


def _activate(
    builder: ProgramBuilder,
    like: Activations,
    gate: Region | None,
    up: Region | None,
    gain: float = 1.0,
    gating: Gating = SWIGLU,
    ids: Region | None = None,
) -> Activations:
    """Returns activation(gain * gate) * up in the shape of `like`. An absent factor is 1."""
    y = builder.new_input("hidden", like.width, like.fan_out)
    builder.launch(
        builder.target.kernel("rowwise", "swiglu"),
        [builder.rows * like.fan_out, work_groups_per_row(builder, like.subblocks)],
        **y.forms,
        gate=gate,
        up=up,
        **gating.arguments,
        ids=ids,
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
