"""Routed experts."""

from dataclasses import dataclass

from strata.ops.products import Jobs, job_rows, project, project_gated, project_routed
from strata.ops.program import Region
from strata.ops.step import Mixed, Rows, Step
from strata.ops.weights import Experts, Matrix


@dataclass(frozen=True)
class Route:
    ids: Region  # uint32 [rows][chosen], best first
    shares: Region  # float32 [rows][chosen], summing to 1
    jobs: Jobs


def route(step: Step, logits: Rows, experts: Experts, chosen: int) -> Route:
    """Each row's best experts, and a softmax over those alone."""
    slots, tallies = experts.slots.at(), step.tallies.get(experts.layer)
    if job_rows(step) > 1:
        ids, shares = _choose(step, logits, chosen, None, tallies)
        return Route(ids, shares, group(step, ids, experts.count, chosen, slots))
    jobs = _new_jobs(step, experts.count, chosen, slots)
    return Route(*_choose(step, logits, chosen, jobs.records, tallies), jobs)


def predict(step: Step, x: Rows, router: Matrix, chosen: int) -> Region:
    """The ids that a later layer's router would choose from this layer's input, which changes slowly."""
    logits, *_ = project(step, x, router)
    return _choose(step, logits, chosen, None, None)[0]


def group(step: Step, ids: Region, experts: int, chosen: int, slots: Region) -> Jobs:
    jobs = _new_jobs(step, experts, chosen, slots)
    step.launch(
        step.target.kernel("route", "group"),
        [1],
        [jobs.records],
        [ids, step.live],
        *(experts, chosen, jobs.count, job_rows(step)),
    )
    return jobs


def run_experts(step: Step, x: Rows, experts: Experts, route: Route) -> Rows:
    with step.needing(experts, route.ids, route.jobs.chosen):
        y = through_experts(step, x, experts, route.jobs)
    step.mixed[experts.layer] = Mixed(x, y)
    return y


def through_experts(step: Step, x: Rows, experts: Experts, jobs: Jobs) -> Rows:
    """down · (silu(gate · x) * (up · x)) for each row and each of its experts."""
    hidden = project_gated(step, x, experts.gate_up, jobs, experts.down.end - experts.gate_up.end)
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


def _new_jobs(step: Step, experts: int, chosen: int, slots: Region) -> Jobs:
    pairs, rows = step.rows * chosen, job_rows(step)
    count = min(pairs, pairs // rows + experts)  # each expert can leave one job part full
    return Jobs(step.scratch("expert jobs", 4 * (2 + rows) * count), count, slots, chosen)
