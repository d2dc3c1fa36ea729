"""Routing of rows to experts, and the experts' feed-forward. See spirv/experts/route.cl."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from strata.ops.builder import Activations, Mixed, ProgramBuilder
from strata.ops.matmul import Jobs, job_rows, project, project_gated, project_routed
from strata.ops.program import Region
from strata.ops.rowwise import Gating, as_input
from strata.ops.weights import Experts, Matrix, Vector


@dataclass(frozen=True)
class Scoring:
    """How a router's logits choose experts and give them their shares.

    By default the best logits win, after any `biases`, and share by a softmax. With `sigmoids`, each share is
    its logit's sigmoid, and the best sigmoids plus `biases` win.
    """

    biases: Vector | None = None
    sigmoids: bool = False
    normalises: bool = True  # the shares are divided by their sum
    logit_gain: float = 1.0
    share_gain: float = 1.0
    expert_gains: Vector | None = None  # on each one's share


class Router(NamedTuple):
    """A layer's router."""

    matrix: Matrix  # its first slab gives the logits
    scoring: Scoring


@dataclass(frozen=True)
class Routing:
    """A router's result: each row's experts and their weights, and the matmul jobs that follow."""

    ids: Region  # uint32 [rows][chosen], best first
    shares: Region  # float32 [rows][chosen]
    jobs: Jobs


def route(
    builder: ProgramBuilder, logits: Activations, experts: Experts, chosen: int, scoring: Scoring = Scoring()
) -> Routing:
    """Chooses each row's best experts, and gives them their shares."""
    builder = builder.for_experts()
    slots, tallies = experts.slots.at(), builder.tallies.get(experts.layer)
    ids = builder.scratch("expert ids", 4 * builder.rows * chosen)
    if job_rows(builder) > 1 and _grouping_pays(builder, experts.count, chosen):
        shares = _choose(builder, ids, logits, chosen, scoring, tallies=tallies)
        return Routing(ids, shares, group(builder, ids, experts.count, chosen, slots))
    jobs = _new_jobs(builder, ids, experts.count, chosen, 1, slots)
    return Routing(ids, _choose(builder, ids, logits, chosen, scoring, jobs.records, tallies), jobs)


def predict(
    builder: ProgramBuilder, x: Activations, routers: Sequence[tuple[Router, Region]], chosen: int
) -> None:
    """Writes to each region the ids that a later layer's router would choose from this layer's input.

    The input changes slowly from layer to layer, so many of them come true.
    """
    logits = [project(builder, x, router.matrix)[0] for router, _ in routers]
    for each, (router, ids) in zip(logits, routers, strict=True):
        _choose(builder, ids, each, chosen, router.scoring)


def group(builder: ProgramBuilder, ids: Region, experts: int, chosen: int, slots: Region) -> Jobs:
    """Groups the pairs of a row and a chosen expert into jobs that each read one expert."""
    jobs = _new_jobs(builder, ids, experts, chosen, job_rows(builder), slots)
    builder.launch(
        builder.target.kernel("route", "group"),
        [1],
        jobs=jobs.records,
        first_groups=jobs.first_groups,
        ids=ids,
        live=builder.live,
        experts=experts,
        chosen=chosen,
        job_count=jobs.count,
        job_rows=jobs.rows,
    )
    return jobs


def run_experts(
    builder: ProgramBuilder,
    x: Activations,
    experts: Experts,
    route: Routing,
    routed_by: Activations | None = None,
) -> Activations:
    """Appends `through_experts` as an ExpertPass, which the planner can adapt to absent experts.

    `routed_by` is the router's input, if that was not x.
    """
    builder = builder.for_experts()
    if not (builder.on_matrix_engines or x.rounded):  # as matrix engines leave it in a short prompt
        x = as_input(builder, x)
    with builder.needing(experts, route.ids, route.jobs.chosen):
        biases = [each.storage.at() for each in experts.biases[:2]]
        y = through_experts(builder, x, experts, route.jobs, biases)
    builder.mixed[experts.layer] = Mixed(x, y, routed_by or x)
    return y


def through_experts(
    builder: ProgramBuilder, x: Activations, experts: Experts, jobs: Jobs, biases: Sequence[Region]
) -> Activations:
    """Returns down · (activation(gate · x) * (up · x)) for each row and each of its experts.

    `biases` are where this device has those of gate and up. Down's is left to the caller.
    """
    # The experts of several rows would outgrow a card's cache before `down` reads them.
    following = experts.down.end - experts.gate_up.end if builder.rows == 1 else 0
    hidden = project_gated(builder, x, experts.gate_up, jobs, following, Gating(experts.activation, biases))
    (y,) = project_routed(builder, hidden, experts.down, jobs)
    return y


def _grouping_pays(builder: ProgramBuilder, experts: int, chosen: int) -> bool:
    """Whether reading a shared expert once saves more than the launch that groups the pairs costs."""
    sparseness = builder.target.exported("route", "UNGROUPED_SPARSENESS")
    return builder.prompt or builder.short or not 0 < sparseness * builder.rows * chosen <= experts


def _choose(
    builder: ProgramBuilder,
    ids: Region,
    logits: Activations,
    chosen: int,
    scoring: Scoring,
    jobs: Region | None = None,
    tallies: Region | None = None,
) -> Region:
    """Fills `ids`, and returns the shares. With `jobs`, each pair also becomes a job of its own."""
    shares = builder.scratch("expert shares", 4 * builder.rows * chosen)
    builder.launch(
        builder.target.kernel("route", "route"),
        [builder.rows],
        ids=ids,
        shares=shares,
        jobs=jobs,
        tallies=tallies,
        logits=logits.floats,
        live=builder.live,
        experts=logits.width,
        chosen=chosen,
        stride=logits.stride,
        biases=scoring.biases.storage.at() if scoring.biases else None,
        expert_gains=scoring.expert_gains.storage.at() if scoring.expert_gains else None,
        sigmoids=scoring.sigmoids,
        normalises=scoring.normalises,
        logit_gain=scoring.logit_gain,
        share_gain=scoring.share_gain,
    )
    return shares


def _new_jobs(
    builder: ProgramBuilder, ids: Region, experts: int, chosen: int, rows: int, slots: Region
) -> Jobs:
    pairs = builder.rows * chosen
    count = min(pairs, pairs // rows + experts)  # each expert can leave one job part full
    records = builder.scratch("expert jobs", 4 * (2 + rows) * count)
    first_groups = builder.scratch("first groups of jobs", 4 * count) if builder.interleaves else None
    return Jobs(records, count, rows, slots, chosen, ids, first_groups)
