"""Routing of rows to experts, and the experts' feed-forward. See spirv/experts/route.cl."""

from collections.abc import Sequence
from dataclasses import dataclass

from strata.ops.builder import Activations, Mixed, ProgramBuilder
from strata.ops.matmul import Jobs, job_rows, project, project_gated, project_routed
from strata.ops.program import Region
from strata.ops.rowwise import as_input
from strata.ops.weights import Experts, Matrix

_SPARSENESS = 4  # experts for each pair of a window, from which few pairs share one


@dataclass(frozen=True)
class Routing:
    """A router's result: each row's experts and their weights, and the matmul jobs that follow."""

    ids: Region  # uint32 [rows][chosen], best first
    shares: Region  # float32 [rows][chosen], summing to 1
    jobs: Jobs


def route(builder: ProgramBuilder, logits: Activations, experts: Experts, chosen: int) -> Routing:
    """Chooses each row's best experts, and takes a softmax over those alone."""
    builder = builder.for_experts()
    slots, tallies = experts.slots.at(), builder.tallies.get(experts.layer)
    if job_rows(builder) > 1 and _grouping_pays(builder, experts.count, chosen):
        ids, shares = _choose(builder, logits, chosen, None, tallies)
        return Routing(ids, shares, group(builder, ids, experts.count, chosen, slots))
    jobs = _new_jobs(builder, experts.count, chosen, 1, slots)
    ids, shares = _choose(builder, logits, chosen, jobs.records, tallies)
    return Routing(ids, shares, jobs)


def predict(
    builder: ProgramBuilder, x: Activations, routers: Sequence[tuple[Matrix, Region]], chosen: int
) -> None:
    """Writes to each region the ids that a later layer's router would choose from this layer's input.

    The input changes slowly from layer to layer, so many of them come true.
    """
    logits = [project(builder, x, router)[0] for router, _ in routers]
    for each, (_, ids) in zip(logits, routers, strict=True):
        _choose(builder, each, chosen, None, None, ids)


def group(builder: ProgramBuilder, ids: Region, experts: int, chosen: int, slots: Region) -> Jobs:
    """Groups the pairs of a row and a chosen expert into jobs that each read one expert."""
    jobs = _new_jobs(builder, experts, chosen, job_rows(builder), slots)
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


def run_experts(builder: ProgramBuilder, x: Activations, experts: Experts, route: Routing) -> Activations:
    """Appends `through_experts` as an ExpertPass, which the planner can adapt to absent experts."""
    builder = builder.for_experts()
    if not (builder.on_matrix_engines or x.rounded):  # as matrix engines leave it in a short prompt
        x = as_input(builder, x)
    with builder.needing(experts, route.ids, route.jobs.chosen):
        y = through_experts(builder, x, experts, route.jobs)
    builder.mixed[experts.layer] = Mixed(x, y)
    return y


def through_experts(builder: ProgramBuilder, x: Activations, experts: Experts, jobs: Jobs) -> Activations:
    """Returns down · (silu(gate · x) * (up · x)) for each row and each of its experts."""
    # The experts of several rows would outgrow a card's cache before `down` reads them.
    following = experts.down.end - experts.gate_up.end if builder.rows == 1 else 0
    hidden = project_gated(builder, x, experts.gate_up, jobs, following)
    (y,) = project_routed(builder, hidden, experts.down, jobs)
    return y


def _grouping_pays(builder: ProgramBuilder, experts: int, chosen: int) -> bool:
    """Whether reading a shared expert once saves more than the launch that groups the pairs costs.

    On an Arc or a CPU it does. An H200 reads the few experts that a window's rows share sooner than that.
    """
    is_sparse = _SPARSENESS * builder.rows * chosen <= experts
    return builder.prompt or builder.short or not (builder.target.mma and is_sparse)


def _choose(
    builder: ProgramBuilder,
    logits: Activations,
    chosen: int,
    jobs: Region | None,
    tallies: Region | None,
    ids: Region | None = None,
) -> tuple[Region, Region]:
    """Returns each row's ids and shares. With `jobs`, each pair also becomes a job of its own."""
    ids = ids or builder.scratch("expert ids", 4 * builder.rows * chosen)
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
    )
    return ids, shares


def _new_jobs(builder: ProgramBuilder, experts: int, chosen: int, rows: int, slots: Region) -> Jobs:
    pairs = builder.rows * chosen
    count = min(pairs, pairs // rows + experts)  # each expert can leave one job part full
    records = builder.scratch("expert jobs", 4 * (2 + rows) * count)
    first_groups = builder.scratch("first groups of jobs", 4 * count) if builder.interleaves else None
    return Jobs(records, count, rows, slots, chosen, first_groups)
