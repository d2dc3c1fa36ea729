"""Adds up what the stages of a split report, so that the rest of the engine sees one device."""

import dataclasses
from collections.abc import Sequence
from functools import reduce
from typing import Any

from msgspec.structs import replace

from strata._activity import WindowTiming
from strata._model import MemoryPlan
from strata._types import ExpertTraffic
from strata.worker.chunks import ChunkCosts
from strata.worker.messages import Ready, StepOutput

_TRAFFIC = [field.name for field in dataclasses.fields(ExpertTraffic)]
_PLANNED = (
    "dense_bytes",
    "tower_bytes",
    "kv_bytes",
    "scratch_bytes",
    "command_list_bytes",
    "slot_bytes",
    "device_free_bytes",
    "other_programs_bytes",
    "mirror_bytes",
    "host_buffer_bytes",
    "conversation_bytes",
    "page_cache_bytes",
    "experts",
    "expert_slots",
    "lent_slots",
    "mirror_slots",
    "experts_on_disk",
)


def _totals(parts: Sequence[object], *names: str) -> dict[str, Any]:
    """Returns the sum of each named attribute over the parts."""
    return {name: sum(getattr(part, name) for part in parts) for name in names}


def sum_traffic(*parts: ExpertTraffic | None) -> ExpertTraffic:
    """Adds up counts of expert traffic."""
    return ExpertTraffic(**_totals([part for part in parts if part], *_TRAFFIC))


def sum_plans(plans: Sequence[MemoryPlan]) -> MemoryPlan:
    """Returns one plan with the stages' totals, which lists them as its `stages`."""
    if len(plans) == 1:
        return plans[0]
    host = [plan.host_free_bytes for plan in plans if plan.host_free_bytes is not None]
    return dataclasses.replace(
        plans[0],
        device=" + ".join(plan.device for plan in plans),
        stages=tuple(plans),
        layers=None,
        kv_pool_tokens=min(plan.kv_pool_tokens for plan in plans),
        kv_resident=max(plan.kv_resident or 0 for plan in plans) or None,
        resident_experts=any(plan.resident_experts for plan in plans),
        host_free_bytes=sum(host) if host else None,
        **_totals(plans, *_PLANNED),
    )


def sum_ready(parts: Sequence[Ready]) -> Ready:
    """Returns what all stages can do. They share their page tables, so the smallest pool counts."""
    costs = [part.chunks for part in parts if part.chunks]
    return replace(
        parts[-1],
        memory=sum_plans([part.memory for part in parts]),
        pages=min(part.pages for part in parts),  # a page is the same page in every stage
        chunks=reduce(ChunkCosts.plus, costs) if costs else None,
        image_rows=sum(part.image_rows for part in parts),
        layout=" ".join(part.layout for part in parts),
        records=[record for part in parts for record in part.records],
        places=b"".join(part.places for part in parts),
    )


def sum_outputs(parts: Sequence[StepOutput]) -> StepOutput:
    """Joins the stages' answers to one window. The pipeline counts their acknowledgements itself."""
    if len(parts) == 1:
        return parts[0]
    timings = [part.timing for part in parts if part.timing]
    uses = [part.uses for part in parts if part.uses]
    return StepOutput(
        parts[-1].sampled,
        guesses=parts[-1].guesses,
        next_drafts=parts[-1].next_drafts,
        draft_layer_failed=parts[-1].draft_layer_failed,
        new_kernels=[name for part in parts for name in part.new_kernels],
        timing=_sum_timings(timings) if timings else None,
        traffic=sum_traffic(*(part.traffic for part in parts)) if parts[0].traffic else None,
        uses=b"".join(uses) if len(uses) == len(parts) else None,
        places=b"".join(part.places for part in parts) if len(uses) == len(parts) else b"",
        **_totals(parts, "kv_fetches", "seconds", "miss_seconds"),
    )


def _sum_timings(parts: Sequence[WindowTiming]) -> WindowTiming:
    """Adds up one window's timings. The others' work is taken off the first card's idle time."""
    first, *others = parts
    elsewhere = sum(part.device_seconds + part.stalled_seconds for part in others)
    return dataclasses.replace(
        first,
        host_seconds=first.host_seconds and max(first.host_seconds - elsewhere, 0.0),
        kernels=tuple(kernel for part in parts for kernel in part.kernels),
        **_totals(parts, "launches", "device_seconds", "stalled_seconds"),
    )
