"""Chooses the context, the KV type and the size of the KV pool, where the user left them open. No I/O.

A plan for a large model takes seconds, and the size of its caches almost no time, so sizes rule choices out
wherever they can.
"""

import contextlib
from dataclasses import dataclass
from typing import NamedTuple

from strata._errors import OptionError
from strata._model import MemoryPlan
from strata.experts.sizing import count_by_size, layer_sizes, total_bytes
from strata.models.architecture import Architecture
from strata.models.reader import Settings
from strata.models.registry import describe
from strata.ops.catalogue import Target
from strata.ops.records import PAGE
from strata.weights.gguf_files.model_file import ModelFile
from strata.worker.launch import WorkerLaunch
from strata.worker.messages import LEAST_AUTO_CONTEXT
from strata.worker.planning.cache_manager import CacheConfig, DeviceCacheManager
from strata.worker.planning.plan import FRUGAL_PREFILL, MemoryBudget, Plan, make_plan

_WANTED_CONTEXT = 131_072  # coding agents need about this
_WORTHWHILE = 0.05  # the growth of the expert slots for which int8 keys and values are taken
_LEAST_CACHED_SHARE = 0.5  # of the n-gram table. Less would spare too few reads to be worth the RAM
_KV_PER_SLOT_BYTE = 2  # a KV cache that outweighs the slots by more has starved them
# The share of spare memory that the pool may take beyond one context. The rest of a card's lets a plan grow a
# little when a fast kernel is set aside. Spare RAM has other users, so the pool takes little of that.
_POOL_SHARE_OF_VRAM = 0.75
_POOL_SHARE_OF_RAM = 0.25


class PlannedModel(NamedTuple):
    """A model with the plan that was chosen for it."""

    model: Architecture
    launch: WorkerLaunch  # with nothing left open about the context, the KV type or the pool
    plan: Plan


class _Sizes(NamedTuple):
    """The bytes that a model needs at some context and KV type, found without making a plan."""

    kv: int
    experts: int  # all of them
    left: int  # of the budget, for experts and buffers


def choose(
    file: ModelFile,
    launch: WorkerLaunch,
    target: Target,
    budget: MemoryBudget,
    draft: ModelFile | None = None,
    mmproj: ModelFile | None = None,
) -> PlannedModel:
    """Returns the best plan within the budget, or raises the OptionError of the smallest if none fits."""
    settings = Settings(
        rope_scaling=launch.options.rope_scaling,
        rope_scale=launch.options.rope_scale,
        layers=range(launch.stage.first, launch.stage.end) if launch.stage else None,
        draft=draft,
        draft_vocabulary=launch.options.draft_vocabulary,
        mmproj=mmproj,
        image_tokens=launch.options.image_tokens,
    )
    search = _ContextSearch(describe(file, settings), launch, target, budget)
    return search.with_larger_pool(search.best())


def memory_plan(plan: Plan, launch: WorkerLaunch, budget: MemoryBudget) -> MemoryPlan:
    """Returns the figures of a plan that users see."""
    caches = plan.programs.caches
    if budget.host_bytes is None:  # on the CPU, parked conversations share the device's memory
        device_free, host_free = budget.free_bytes + budget.parking_bytes, None
    else:
        device_free, host_free = budget.free_bytes, budget.host_bytes + budget.parking_bytes
    return MemoryPlan(
        device=budget.name,
        layers=(launch.stage.first, launch.stage.end) if launch.stage else None,
        max_context=launch.choices.max_context,
        kv=launch.choices.kv,
        kv_resident=caches.resident_positions,
        kv_pool_tokens=caches.config.tokens,
        prefill=plan.programs.prefill,
        dense_bytes=plan.dense_bytes,
        tower_bytes=plan.tower_bytes,
        kv_bytes=plan.kv_bytes,
        scratch_bytes=plan.scratch_bytes,
        command_list_bytes=plan.list_bytes,
        slot_bytes=plan.slot_bytes,
        mirror_bytes=plan.mirror_bytes,
        host_buffer_bytes=plan.host_buffer_bytes,
        experts=plan.experts,
        expert_slots=plan.slots,
        lent_slots=plan.lent_slots,
        mirror_slots=plan.mirror_slots,
        experts_on_disk=plan.on_disk,
        resident_experts=plan.programs.handover is not None,
        conversation_bytes=budget.parking_bytes,
        page_cache_bytes=_page_cache_bytes(plan, launch, budget),
        parallel=launch.options.parallel,
        device_free_bytes=device_free,
        host_free_bytes=host_free,
        other_programs_bytes=budget.others_bytes,
    )


def _page_cache_bytes(plan: Plan, launch: WorkerLaunch, budget: MemoryBudget) -> int:
    """Returns how much of the n-gram table lies in the RAM that the plan leaves."""
    table = plan.programs.model.description.ngrams
    if not table or not launch.options.ple_cache or plan.on_disk:
        return 0
    spare = -plan.mirror_bytes - plan.host_buffer_bytes
    if budget.host_bytes is None:
        spare += budget.free_bytes - plan.weight_bytes - plan.kv_bytes - plan.scratch_bytes
    else:
        spare += budget.host_bytes
    # Only one stage has the table, and the others are taken to leave as much of their shares.
    nbytes = min(int(spare / (launch.stage.ram_share if launch.stage else 1)), table.rows.nbytes)
    return nbytes if nbytes >= _LEAST_CACHED_SHARE * table.rows.nbytes else 0


@dataclass(frozen=True)
class _ContextSearch:
    """Tries contexts, KV types and pools for one model within one budget."""

    model: Architecture
    launch: WorkerLaunch
    target: Target
    budget: MemoryBudget

    def best(self) -> PlannedModel:
        """Returns the plan with the best context and KV type."""
        choices = self.launch.choices
        if not choices.auto_context:
            return self._best_at(choices.max_context)
        *longer, shortest = _halvings(min(choices.max_context, _WANTED_CONTEXT), LEAST_AUTO_CONTEXT)
        for context in longer:
            if planned := self._comfortable_at(context):
                return self._lengthened(planned) if context == _WANTED_CONTEXT else planned
        return self._best_at(shortest)

    def with_larger_pool(self, base: PlannedModel) -> PlannedModel:
        """Returns the plan with as large a KV pool as spare memory holds, up to a context per request."""
        is_open = self.launch.choices.auto_pool and self.launch.options.kv_contexts is None
        if not is_open or self._slots_take_all(base.plan):
            return base
        pages = self._affordable_pages(base.plan)
        if pages > base.plan.programs.caches.config.pages:
            launch = base.launch.choosing(kv_pages=pages, prefill=base.plan.programs.prefill)
            with contextlib.suppress(OptionError):
                plan = make_plan(self.model, launch, self.target, self.budget)
                if _speed(plan) == _speed(base.plan):
                    return PlannedModel(self.model, launch, plan)
        return base

    def _affordable_pages(self, plan: Plan) -> int:
        config = plan.programs.caches.config
        most = config.sequences * config.table_entries
        if (
            config.kv_resident and self.model.is_sparse
        ):  # more would move the cache to the host, or grow it there
            most = min(most, config.kv_resident // PAGE)
        # For each storage that grows with the pool, the bytes of one page.
        parts = [storage.nbytes // config.pages for storage in plan.programs.caches.paged]
        parts.append(plan.programs.sampling.history.nbytes // config.pages)

        spare = self.budget.free_bytes - plan.weight_bytes - plan.kv_bytes - plan.scratch_bytes
        if self.target.cpu:
            spare -= plan.host_buffer_bytes + plan.mirror_bytes
        share = _POOL_SHARE_OF_RAM if self.budget.device_in_ram else _POOL_SHARE_OF_VRAM
        affordable = config.pages + int(share * spare) // sum(parts)
        return min(most, affordable, self.budget.largest_allocation // max(parts))

    def _best_at(self, context: int) -> PlannedModel:
        """Returns the plan for a context, in fp16 unless that does not fit or int8 gains enough slots."""
        if self.launch.choices.kv != "auto":
            return self._try(context, self.launch.choices.kv)
        sizes = self._sizes(context, "fp16")
        saved = sizes.kv - self._sizes(context, "int8").kv
        if sizes.left >= 0 and not self._pays(saved, sizes.left, sizes):
            with contextlib.suppress(OptionError):
                exact = self._try(context, "fp16")
                if not self._pays(saved, _held(exact.plan, sizes), sizes):
                    return exact
        return self._try(context, "int8")

    def _comfortable_at(self, context: int) -> PlannedModel | None:
        """Returns the best plan for a context, if that fits without starving the expert slots."""
        choices = self.launch.choices
        sizes = self._sizes(context, "int8" if choices.kv == "auto" else choices.kv)
        least = min(sizes.experts, sizes.kv // _KV_PER_SLOT_BYTE) if choices.expert_cache is None else 0
        if sizes.left >= least:
            with contextlib.suppress(OptionError):
                planned = self._best_at(context)
                is_frugal = planned.plan.programs.prefill == FRUGAL_PREFILL and not (
                    choices.prefill or self.target.cpu
                )
                if _held(planned.plan, sizes) >= least and not is_frugal:
                    return planned
        return None

    def _lengthened(self, base: PlannedModel) -> PlannedModel:
        """Returns the plan with the longest context that costs nothing but memory that was spare."""
        plan, kv = base.plan, base.launch.choices.kv
        if self._slots_take_all(plan):
            return base
        most_kv_bytes = self.budget.free_bytes - plan.weight_bytes - plan.scratch_bytes
        for context in _halvings(self.launch.choices.max_context, base.launch.choices.max_context)[:-1]:
            if self._sizes(context, kv).kv <= most_kv_bytes:
                with contextlib.suppress(OptionError):
                    longer = self._try(context, kv)
                    if _speed(longer.plan) == _speed(plan):
                        return longer
        return base

    def _slots_take_all(self, plan: Plan) -> bool:
        """Says whether the device has no spare memory, since every further byte would hold experts."""
        return plan.streams and self.launch.choices.expert_cache is None

    def _pays(self, saved: int, held: int, sizes: _Sizes) -> bool:
        """Says whether `saved` more bytes are a worthwhile gain for slots that hold `held`."""
        slots_would_grow = self.launch.choices.expert_cache is None and held < sizes.experts
        return slots_would_grow and saved > _WORTHWHILE * held

    def _try(self, context: int, kv: str) -> PlannedModel:
        launch = self._launch_at(context, kv)
        return PlannedModel(self.model, launch, make_plan(self.model, launch, self.target, self.budget))

    def _sizes(self, context: int, kv: str) -> _Sizes:
        description = self.model.description
        cache = DeviceCacheManager(self.model, CacheConfig.of(self._launch_at(context, kv))).device_bytes
        dense = sum(matrix.storage.nbytes for matrix in description.matrices)
        experts = total_bytes(count_by_size(layer_sizes(description.experts)))
        return _Sizes(cache, experts, self.budget.free_bytes - dense - cache)

    def _launch_at(self, context: int, kv: str) -> WorkerLaunch:
        return self.launch.choosing(max_context=context, auto_context=False, kv=kv)


def _held(plan: Plan, sizes: _Sizes) -> int:
    """Returns about the bytes of the experts on the device, lent slots included."""
    return sizes.experts * plan.slots // max(plan.experts, 1)


def _speed(plan: Plan) -> tuple[int, ...]:
    """Returns the figures that decide how fast a plan runs."""
    return plan.slots, plan.lent_slots, plan.mirror_slots, plan.programs.prefill


def _halvings(longest: int, shortest: int) -> list[int]:
    """Returns `longest`, and then each power of two below it down to `shortest`, which is one."""
    powers = (1 << bits for bits in reversed(range((longest - 1).bit_length())))
    return [longest, *(power for power in powers if power >= shortest)]
