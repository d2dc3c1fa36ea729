"""What goes where on a device, decided before anything is allocated. No I/O."""

import contextlib
from dataclasses import dataclass

from strata._errors import OptionError
from strata.experts import upload
from strata.experts.cache import size_pools
from strata.experts.store import shelves_of
from strata.models.architecture import Architecture
from strata.ops.catalogue import Target
from strata.ops.layout import Layout
from strata.ops.program import Kind, Storage
from strata.ops.records import MAX_EXPERTS
from strata.worker.messages import Load
from strata.worker.programs import Programs

# Kernels index a window's activations with 32 bits.
MAX_PREFILL = 32_768
_AUTO_PREFILL = {"cpu": 512, "gpu": 2048}
_ROOMY_PREFILL = 4096  # on a card that holds every expert beside it
# Multiply-adds that a chunk may spend on the positions before it: seconds on two cores, or on a card.
_CHUNK_WORK = {"cpu": 1 << 39, "gpu": 1 << 42}
# An A770 reads wrong bytes from an allocation of 4 GiB or more.
_LARGEST_ALLOCATION = (4 << 30) - (8 << 10)
_ARENA_BYTES = 1 << 30


@dataclass(frozen=True)
class Room:
    """What a device offers."""

    name: str
    free_bytes: int
    max_alloc_bytes: int


@dataclass(frozen=True)
class Plan:
    programs: Programs
    layout: Layout
    pools: dict[int, int]  # expert slots of each size
    experts: int
    kv_bytes: int
    arena_bytes: int
    # Where a cut program leaves its chosen experts, and finds their slots.
    chosen: Storage
    table: Storage

    @property
    def slots(self) -> int:
        return sum(self.pools.values())

    @property
    def streams(self) -> bool:
        return self.slots < self.experts

    @property
    def weight_bytes(self) -> int:
        return self.layout.nbytes(Kind.CONSTANT) + sum(size * count for size, count in self.pools.items())

    @property
    def scratch_bytes(self) -> int:
        return self.layout.nbytes(Kind.SCRATCH, Kind.STATE) - self.kv_bytes + upload.DEVICE_BYTES


def make_plan(model: Architecture, load: Load, target: Target, room: Room) -> Plan:
    """Raises OptionError, with the numbers, if it cannot fit."""
    usual = _AUTO_PREFILL[target.shape]
    if load.prefill is None and not target.cpu and load.max_context > usual:
        with contextlib.suppress(OptionError):
            if not (roomy := _plan(model, load, target, room, _ROOMY_PREFILL)).streams:
                return roomy
    return _plan(model, load, target, room, load.prefill or usual)


def _plan(model: Architecture, load: Load, target: Target, room: Room, prefill: int) -> Plan:
    prefill = min(prefill, load.max_context)
    if prefill > MAX_PREFILL:
        raise OptionError(f"a prefill of {prefill} tokens is too long; use {MAX_PREFILL} at most")
    programs = Programs(model, target, prefill)
    chosen = Storage("chosen experts", max(programs.most_chosen_bytes(), 4), Kind.HOST)
    table = Storage("expert table", 8 * MAX_EXPERTS, Kind.HOST)
    arena_bytes = min(_ARENA_BYTES, room.max_alloc_bytes)
    layout = Layout(programs.by_shape.values(), [chosen, table], arena_bytes)

    shelves = shelves_of(model.source.experts)
    if load.expert_cache is None:
        # Rounding a pool up to one slot must not overdraw.
        spare = sum({shelf.slot_bytes for shelf in shelves.values()})
        budget = (
            room.free_bytes - layout.nbytes(Kind.CONSTANT, Kind.STATE, Kind.SCRATCH) - upload.DEVICE_BYTES
        )
        budget -= spare
    else:
        budget = load.expert_cache * max((shelf.slot_bytes for shelf in shelves.values()), default=0)
    experts = sum(shelf.count for shelf in shelves.values())
    kv_bytes = sum(storage.nbytes for storage in model.source.kv)
    plan = Plan(programs, layout, size_pools(shelves, budget), experts, kv_bytes, arena_bytes, chosen, table)
    _check(plan, load, room)
    return plan


def chunk_pairs(model: Architecture, target: Target) -> int | None:
    """The limit on a chunk's tokens times the position that it reaches."""
    return _CHUNK_WORK[target.shape] // model.source.pair_work if model.source.pair_work else None


def _check(plan: Plan, load: Load, room: Room) -> None:
    remedy = "lower the context" + (", the expert cache" if load.expert_cache else "") + " or the prefill"
    needed = plan.weight_bytes + plan.kv_bytes + plan.scratch_bytes
    if needed > room.free_bytes:
        raise OptionError(
            f"{room.name} has {_mib(room.free_bytes)} free, and this needs {_mib(needed)}: "
            f"{_mib(plan.weight_bytes)} of weights, {_mib(plan.kv_bytes)} for {load.max_context} tokens of "
            f"context and {_mib(plan.scratch_bytes)} for chunks of {plan.programs.prefill}; "
            f"{remedy}, or use a smaller model"
        )
    largest = max(plan.layout.allocations, key=lambda allocation: allocation.nbytes)
    limit = min(room.max_alloc_bytes, _LARGEST_ALLOCATION)
    if largest.nbytes > limit:
        raise OptionError(
            f"{largest.name!r} needs {_mib(largest.nbytes)} in one piece, and {room.name} allows "
            f"{_mib(limit)}; {remedy}, or use a smaller model"
        )


def _mib(nbytes: int) -> str:
    return f"{max(nbytes, 0) / 2**20:,.0f} MiB"
