"""Routed experts."""

from dataclasses import dataclass

from strata.ops.products import Jobs, job_rows, project_gated, project_routed
from strata.ops.program import Region
from strata.ops.step import Rows, Step
from strata.ops.weights import Experts


@dataclass(frozen=True)
class Route:
    ids: Region  # uint32 [rows][chosen], best first
    shares: Region  # float32 [rows][chosen], summing to 1
    jobs: Jobs


def route(step: Step, logits: Rows, experts: Experts, chosen: int) -> Route:
    """Each row's best experts, and a softmax over those alone."""
    pairs, rows = step.rows * chosen, job_rows(step)
    # Each expert can leave one job part full.
    job_count = min(pairs, pairs // rows + experts.count)
    ids, shares = step.scratch("expert ids", 4 * pairs), step.scratch("expert shares", 4 * pairs)
    jobs = step.scratch("expert jobs", 4 * (2 + rows) * job_count)
    step.launch(
        step.target.kernel("route", "route"),
        [step.rows],
        [ids, shares, jobs if rows == 1 else None, step.tallies.get(experts.layer)],
        [logits.floats, step.live],
        *(experts.count, chosen, logits.stride),
    )
    if rows > 1:
        step.launch(
            step.target.kernel("route", "group"),
            [1],
            [jobs],
            [ids, step.live],
            *(experts.count, chosen, job_count, rows),
        )
    return Route(ids, shares, Jobs(jobs, job_count, experts.slots.at(), chosen))


def run_experts(step: Step, x: Rows, experts: Experts, route: Route) -> Rows:
    """down · (silu(gate · x) * (up · x)) for each row and each of its experts."""
    with step.needing(experts, route.ids, route.jobs.chosen):
        hidden = project_gated(step, x, experts.gate_up, route.jobs, experts.down.end - experts.gate_up.end)
        (y,) = project_routed(step, hidden, experts.down, route.jobs)
    return y
