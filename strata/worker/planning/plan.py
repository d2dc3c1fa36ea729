"""Decides what goes where on a device and beside it, before anything is allocated. No I/O."""

import contextlib
from dataclasses import dataclass, field
from functools import cache

from msgspec.structs import replace

from strata._errors import OptionError
from strata.experts import disk_loader, upload
from strata.experts.sizing import (
    ExpertBudget,
    Pool,
    PromptBuffers,
    count_by_size,
    layer_sizes,
    share_experts,
    share_out,
    total_bytes,
)
from strata.models.architecture import Architecture, trunk_experts
from strata.ops.catalogue import Target
from strata.ops.layout import MemoryLayout
from strata.ops.program import Command, Kind, Region
from strata.worker.chunks import ChunkCosts
from strata.worker.execution import activations
from strata.worker.launch import WorkerLaunch
from strata.worker.planning.cache_manager import CacheConfig, DeviceCacheManager
from strata.worker.planning.chunk_costs import chunk_costs
from strata.worker.planning.lists import ListPlan
from strata.worker.planning.programs import Misses, Programs
from strata.worker.planning.tower import TowerProgram, kept_rows

# Kernels index a window's activations with 32 bits.
MAX_PREFILL = 32_768
_AUTO_PREFILL = {"cpu": 512, "gpu": 2048}
# The last resort on a card that the dense weights nearly fill. One area for streamed experts then does.
FRUGAL_PREFILL = 256
_ROOMY_PREFILL = 4096  # on a card that holds every expert beside it
# Each chunk sends all absent experts again, so long ones pay where their buffers cost the card no experts:
# where they are lent as slots between prompts, or where the number of slots is fixed.
_STREAMING_PREFILLS = (8192, 4096)
_MORE_ON_DISK = 1.125  # times the experts on disk, which a longer chunk's buffers may cost
# An A770 reads wrong bytes from an allocation of 4 GiB or more.
_LARGEST_ALLOCATION = (4 << 30) - (8 << 10)
ARENA_BYTES = 1 << 30
# Layers whose choices a decode layer predicts. Each costs a router, which pays only if the disk is often
# needed.
_LAYERS_AHEAD = 3
_FREQUENT_DISK_SHARE = 0.05  # of all experts
# Command lists besides the programs' and the uploader's: for moves of experts, a profile's few twins, and a
# step of a vision tower.
_OTHER_LISTS = 12


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes that a plan may take of a device, and of the RAM beside it."""

    name: str
    free_bytes: int
    max_alloc_bytes: int
    host_bytes: int | None = None  # of RAM beside a card. Without it, there is no mirror
    parking_bytes: int = 0  # of RAM, which the figures above have already given up
    device_in_ram: bool = False  # as for the CPU and an integrated GPU
    list_bytes: int = 0  # that the driver takes of the device for each command list
    others_bytes: int = 0  # of the device, that other programs hold

    @property
    def largest_allocation(self) -> int:
        return min(self.max_alloc_bytes, _LARGEST_ALLOCATION)


@dataclass(frozen=True)
class Plan:
    """A model's programs, the allocation of each of their storages, and the slots for its experts."""

    programs: Programs
    lists: ListPlan
    list_bytes: int  # that the driver will take for all command lists
    layout: MemoryLayout
    pools: dict[int, Pool]  # by the size of a slot
    arena_bytes: int
    prompt_buffers: PromptBuffers | None = None  # if the device does not hold every expert
    lent: dict[int, list[Region]] = field(default_factory=dict)  # by size, slots in a prompt's buffers
    tower: TowerProgram | None = None
    tower_bytes: int = 0  # of its weights, if they stay on the device

    @property
    def kv_bytes(self) -> int:
        return self.programs.caches.device_bytes

    @property
    def experts(self) -> int:
        return sum(pool.experts for pool in self.pools.values())

    @property
    def slots(self) -> int:
        return sum(pool.own + pool.lent for pool in self.pools.values())

    @property
    def lent_slots(self) -> int:
        return sum(pool.lent for pool in self.pools.values())

    @property
    def mirror_slots(self) -> int:
        return sum(pool.mirror for pool in self.pools.values())

    @property
    def on_disk(self) -> int:
        return sum(pool.on_disk for pool in self.pools.values())

    @property
    def streams(self) -> bool:
        return self.prompt_buffers is not None

    @property
    def dense_bytes(self) -> int:
        return self.layout.nbytes(Kind.CONSTANT)

    @property
    def slot_bytes(self) -> int:
        """The bytes of the experts' own slots. The lent ones count as scratch."""
        return sum(size * pool.own for size, pool in self.pools.items())

    @property
    def weight_bytes(self) -> int:
        return self.dense_bytes + self.slot_bytes

    @property
    def scratch_bytes(self) -> int:
        """The bytes of all on the device that is neither weights nor the KV cache, command lists included."""
        buffers = self.layout.nbytes(Kind.SCRATCH, Kind.STATE) - self.kv_bytes + upload.DEVICE_BYTES
        return buffers + self.list_bytes

    @property
    def mirror_bytes(self) -> int:
        return sum(size * pool.mirror for size, pool in self.pools.items())

    @property
    def host_buffer_bytes(self) -> int:
        return _host_bytes(self.layout, self.programs)

    def chunk_costs(self, target: Target, *, ngrams_in_ram: float = 0.0) -> ChunkCosts:
        """Returns what chunks cost, if the page cache has this share of the n-gram table."""
        costs = chunk_costs(self.programs, self.lists, self.pools, target)
        return replace(costs, ngram_row=(1 - ngrams_in_ram) * costs.ngram_row)


def make_plan(model: Architecture, launch: WorkerLaunch, target: Target, budget: MemoryBudget) -> Plan:
    """Plans for the launch's context and KV pool, and chooses the prefill if that is open.

    Raises OptionError, with the numbers, if the model cannot fit.
    """

    plan = cache(_MemoryPlanner(model, launch, target, budget).plan)
    try:
        usual = plan(min(launch.choices.prefill or _AUTO_PREFILL[target.shape], launch.choices.max_context))
    except OptionError:
        if not (launch.choices.prefill or target.cpu) and launch.choices.max_context > FRUGAL_PREFILL:
            with contextlib.suppress(OptionError):
                return plan(FRUGAL_PREFILL)
        raise
    buffers_cost_slots = usual.streams and not usual.lent_slots and launch.choices.expert_cache is None
    if launch.choices.prefill or target.cpu or buffers_cost_slots:
        return usual
    for prefill in _STREAMING_PREFILLS if usual.streams else [_ROOMY_PREFILL]:
        with contextlib.suppress(OptionError):
            longer = plan(min(prefill, launch.choices.max_context))
            if _is_as_good(longer, usual) and _prompt_seconds(longer, target) <= _prompt_seconds(
                usual, target
            ):
                return longer
    return usual


def _prompt_seconds(plan: Plan, target: Target) -> float:
    """Estimates what each token of a long prompt takes, apart from its attention."""
    costs = plan.chunk_costs(target)
    return replace(costs, per_pair=0.0).seconds(0, [costs.most_rows], first=False) / costs.most_rows


def _is_as_good(longer: Plan, usual: Plan) -> bool:
    """Says whether a plan with longer chunks costs decode nothing, or little."""
    if not usual.streams:
        return not longer.streams
    if usual.on_disk:  # each chunk reads all of those, so twice the length halves a long prompt's time
        return longer.on_disk <= _MORE_ON_DISK * usual.on_disk
    return 2 * longer.lent_slots <= longer.slots and not longer.on_disk


class _MemoryPlanner:
    """Makes the plans of one launch, for whatever prefill is asked."""

    def __init__(
        self, model: Architecture, launch: WorkerLaunch, target: Target, budget: MemoryBudget
    ) -> None:
        self._model = model
        self._choices = launch.choices
        self._options = launch.options
        self._target = target
        self._budget = budget
        self._caches = DeviceCacheManager(model, CacheConfig.of(launch))
        self._trunk = layer_sizes(trunk_experts(model).values())
        self._counts = count_by_size(layer_sizes(model.description.experts))
        self._arena_bytes = min(ARENA_BYTES, budget.max_alloc_bytes)
        self._tower = TowerProgram(model.tower, target) if model.tower and model.embeds else None

    def plan(self, prefill: int) -> Plan:
        try:
            return self._plan(prefill, areas=2)
        except OptionError:
            if prefill != FRUGAL_PREFILL or self._target.cpu:
                raise
        return self._plan(prefill, areas=1)

    def _plan(self, prefill: int, areas: int) -> Plan:
        if prefill > MAX_PREFILL:
            raise OptionError(f"a prefill of {prefill} tokens is too long; use {MAX_PREFILL} at most")
        programs = Programs(
            self._model,
            self._caches,
            self._target,
            prefill,
            verifies=self._options.verifies_drafts,
            parks=self._choices.parking_bytes != 0,
        )
        layout = MemoryLayout(programs.by_shape.values(), programs.host_storages, self._arena_bytes)
        lists = ListPlan(programs, self._target)
        list_bytes, tower_bytes = self._lodge_tower(programs, layout, self._list_bytes(lists.count))
        if not self._counts or self._slot_budget(programs, layout, list_bytes) >= total_bytes(self._counts):
            pools = {size: Pool(count, count) for size, count in self._counts.items()}
            plan = Plan(
                programs,
                lists,
                list_bytes,
                layout,
                pools,
                self._arena_bytes,
                tower=self._tower,
                tower_bytes=tower_bytes,
            )
        else:
            misses = self._wanted_misses()
            plan = self._streaming(programs, misses, areas, layers_ahead=0)
            if plan.on_disk:  # only now is it known that the disk is needed
                misses = misses if plan.mirror_slots else Misses.LOADED
                is_frequent = plan.on_disk >= _FREQUENT_DISK_SHARE * plan.experts
                plan = self._streaming(
                    programs, misses, areas, layers_ahead=_LAYERS_AHEAD if is_frequent else 1
                )
        self._check(plan)
        return plan

    def _wanted_misses(self) -> Misses:
        on_card = not self._target.cpu
        wants_mirror = on_card if self._options.stream_experts is None else self._options.stream_experts
        if not wants_mirror:
            return Misses.LOADED
        return Misses.SHARED if on_card and self._choices.resident_experts else Misses.FETCHED

    def _streaming(self, programs: Programs, misses: Misses, areas: int, *, layers_ahead: int) -> Plan:
        """Plans for a device that does not hold every expert. With `layers_ahead`, nor need the mirror."""
        programs = programs.streaming(misses, layers_ahead=layers_ahead)
        fixed = self._choices.expert_cache is not None
        borrow = self._options.prefill_borrow
        if borrow is None:
            borrow = not self._target.cpu and not fixed
        prompt_buffers = PromptBuffers(self._trunk, self._arena_bytes, areas)
        # Buffers that are lent to experts between prompts must not be shared with decode, or a short prompt.
        apart: list[list[Command]] = []
        rest: list[list[Command]] = []
        for shape, program in programs.by_shape.items():
            (apart if borrow and programs.borrows(shape) else rest).append(program)
        others = [*programs.host_storages, *prompt_buffers.storages]
        layout = MemoryLayout(rest, others, self._arena_bytes, apart)

        lists = ListPlan(programs, self._target, streams=True)
        list_bytes = self._list_bytes(lists.count + len(self._trunk))  # one streams each layer's experts
        list_bytes, tower_bytes = self._lodge_tower(programs, layout, list_bytes)

        on_device = self._slot_budget(programs, layout, list_bytes)
        if not fixed:  # rounding each pool up to one slot must not overdraw
            on_device -= sum(self._counts)
        in_mirror = 0 if misses is Misses.LOADED else self._mirror_budget(programs, layout, on_device)
        budget = ExpertBudget(device=on_device, includes_lent=fixed, mirror=in_mirror)
        lendable = [*prompt_buffers.storages, *layout.apart] if borrow else []
        pools, lent = share_experts(self._counts, budget, lendable)
        return Plan(
            programs,
            lists,
            list_bytes,
            layout,
            pools,
            self._arena_bytes,
            prompt_buffers,
            lent,
            self._tower,
            tower_bytes,
        )

    def _lodge_tower(self, programs: Programs, layout: MemoryLayout, list_bytes: int) -> tuple[int, int]:
        """Adds any tower to a layout. Returns the bytes of all lists, and of its weights if they stay."""
        if not self._tower:
            return list_bytes, 0
        resident = self._tower.layout(self._arena_bytes, resident=True)
        with_its_lists = list_bytes + len(self._tower.steps) * self._budget.list_bytes
        experts = total_bytes(self._counts)
        if experts and self._choices.expert_cache is not None:
            experts = min(experts, self._slot_budget(programs, layout, list_bytes))
        if resident.nbytes(*Kind) + with_its_lists + experts <= self._left(programs, layout):
            layout.lodge(resident)
            return with_its_lists, resident.nbytes(Kind.CONSTANT)
        layout.lodge(self._tower.layout(self._arena_bytes, resident=False))
        return list_bytes, 0

    def _list_bytes(self, count: int) -> int:
        """Returns the bytes that the driver takes for `count` command lists and those of every plan."""
        return (count + upload.LISTS + _OTHER_LISTS) * self._budget.list_bytes

    def _slot_budget(self, programs: Programs, layout: MemoryLayout, list_bytes: int) -> int:
        """Returns the bytes for the experts' slots on the device."""
        if self._choices.expert_cache is not None:
            return self._choices.expert_cache * max(layer.slot_bytes for layer in self._trunk.values())
        return self._left(programs, layout) - list_bytes

    def _left(self, programs: Programs, layout: MemoryLayout) -> int:
        """Returns the bytes of the device that everything but the experts and the lists leaves."""
        taken = layout.nbytes(Kind.CONSTANT, Kind.STATE, Kind.SCRATCH) + upload.DEVICE_BYTES
        if self._target.cpu:
            taken += _host_bytes(layout, programs)
        return self._budget.free_bytes - taken

    def _mirror_budget(self, programs: Programs, layout: MemoryLayout, slot_budget: int) -> int:
        if self._target.cpu:
            left = self._left(programs, layout) - total_bytes(share_out(self._counts, slot_budget, least=1))
        else:
            left = (self._budget.host_bytes or 0) - _host_bytes(layout, programs)
        return left if self._choices.mirror_bytes is None else min(left, self._choices.mirror_bytes)

    def _check(self, plan: Plan) -> None:
        """Raises OptionError if the plan exceeds the budget."""
        budget, on_cpu = self._budget, self._target.cpu
        to_lower = ["the context"]
        if self._options.kv_contexts:
            to_lower.append("the KV contexts")
        if self._choices.expert_cache:
            to_lower.append("the expert cache")
        remedy = f"lower {', '.join(to_lower)} or the prefill, or use a smaller model"

        buffers = plan.scratch_bytes + (plan.host_buffer_bytes if on_cpu else 0)
        needed = plan.weight_bytes + plan.kv_bytes + buffers
        if needed > budget.free_bytes:
            raise OptionError(
                f"{budget.name} has {_mib(budget.free_bytes)} free, and this needs {_mib(needed)}: "
                f"{_mib(plan.weight_bytes)} of weights, {_mib(plan.kv_bytes)} for "
                f"{self._caches.config.tokens} tokens of context "
                f"and {_mib(buffers)} for chunks of {plan.programs.prefill}; {remedy}"
            )
        if not on_cpu and budget.host_bytes is not None and plan.host_buffer_bytes > budget.host_bytes:
            raise OptionError(
                f"{_mib(budget.host_bytes)} of RAM may be used beside {budget.name}, and its buffers there "
                f"need {_mib(plan.host_buffer_bytes)}; allow more RAM, or lower the context or the prefill"
            )
        largest = max(plan.layout.allocations, key=lambda allocation: allocation.nbytes)
        if largest.nbytes > budget.largest_allocation:
            raise OptionError(
                f"{largest.name!r} needs {_mib(largest.nbytes)} in one piece, and {budget.name} allows "
                f"{_mib(budget.largest_allocation)}; {remedy}"
            )


def _host_bytes(layout: MemoryLayout, programs: Programs) -> int:
    """Returns the bytes of RAM that a plan takes for buffers, without the mirror."""
    outbox = 0 if programs.model.answers else activations.HALVES * programs.transferred.nbytes
    landings = disk_loader.host_bytes(programs.model.description.experts) if programs.from_disk else 0
    on_cpu = programs.handover.cpu_scratch_bytes if programs.handover else 0
    images = 4 * programs.model.width * kept_rows(programs.model.tower, programs.prefill)
    return layout.nbytes(Kind.HOST) + upload.HOST_BYTES + outbox + landings + on_cpu + images


def _mib(nbytes: int) -> str:
    return f"{max(nbytes, 0) / 2**20:,.0f} MiB"
