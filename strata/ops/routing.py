"""Routed experts."""

from dataclasses import dataclass

from strata.ops.products import Jobs, job_rows, project, project_gated, project_routed
from strata.ops.program import Region
from strata.ops.step import Mixed, Rows, Step
from strata.ops.weights import Experts, Matrix

_SPARSENESS = 4  # experts for each pair of a window


@dataclass(frozen=True)
class Route:
    ids: Region  # uint32 [rows][chosen], best first
    shares: Region  # float32 [rows][chosen], summing to 1
    jobs: Jobs


def route(step: Step, logits: Rows, experts: Experts, chosen: int) -> Route:
    """Each row's best experts, and a softmax over those alone."""
    slots, tallies = experts.slots.at(), step.tallies.get(experts.layer)
    if job_rows(step) > 1 and not _is_sparse(step, experts.count, chosen):
        ids, shares = _choose(step, logits, chosen, None, tallies)
        return Route(ids, shares, group(step, ids, experts.count, chosen, slots))
    jobs = _new_jobs(step, experts.count, chosen, 1, slots)
    return Route(*_choose(step, logits, chosen, jobs.records, tallies), jobs)


def predict(step: Step, x: Rows, router: Matrix, chosen: int) -> Region:
    """The ids that a later layer's router would choose from this layer's input, which changes slowly."""
    logits, *_ = project(step, x, router)
    return _choose(step, logits, chosen, None, None)[0]


def group(step: Step, ids: Region, experts: int, chosen: int, slots: Region) -> Jobs:
    jobs = _new_jobs(step, experts, chosen, job_rows(step), slots)
    step.launch(
        step.target.kernel("route", "group"),
        [1],
        [jobs.records],
        [ids, step.live],
        *(experts, chosen, jobs.count, jobs.rows),
    )
    return jobs


def run_experts(step: Step, x: Rows, experts: Experts, route: Route) -> Rows:
    with step.needing(experts, route.ids, route.jobs.chosen):
        y = through_experts(step, x, experts, route.jobs)
    step.mixed[experts.layer] = Mixed(x, y)
    return y


def through_experts(step: Step, x: Rows, experts: Experts, jobs: Jobs) -> Rows:
    """down · (silu(gate · x) * (up · x)) for each row and each of its experts."""
    # The experts of several rows would outgrow a card's cache before `down` reads them.
    following = experts.down.end - experts.gate_up.end if step.rows == 1 else 0
    hidden = project_gated(step, x, experts.gate_up, jobs, following)
    (y,) = project_routed(step, hidden, experts.down, jobs)
    return y


def _choose(
    step: Step, logits: Rows, chosen: int, jobs: Region | None, tallies: Region | None
) -> tuple[Region, Region]:
    ids, shares = (step.scratch(f"expert {name}", 4 * step.rows * chosen) for name in ("ids", "shares"))
    step.launch(
        step.target.kernel("route", "route"),
        [step.rows],
        [ids, shares, jobs, tallies],
        [logits.floats, step.live],
        *(logits.width, chosen, logits.stride),
    )
    return ids, shares


def _is_sparse(step: Step, experts: int, chosen: int) -> bool:
    """Whether so few pairs share an expert that a card does better with a light job for each."""
    return not (step.prompt or step.target.cpu) and _SPARSENESS * step.rows * chosen <= experts


def _new_jobs(step: Step, experts: int, chosen: int, rows: int, slots: Region) -> Jobs:
    pairs = step.rows * chosen
    count = min(pairs, pairs // rows + experts)  # each expert can leave one job part full
    return Jobs(step.scratch("expert jobs", 4 * (2 + rows) * count), count, rows, slots, chosen)
