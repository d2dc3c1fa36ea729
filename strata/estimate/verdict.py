"""Says in plain words how fast a memory plan may be, what limits it, and what would help. No I/O.

This is far coarser than `timing`: it counts bytes and multiply-adds, not launches. In return it takes no time
and suits any device. docs/arc-estimates.md lists its assumptions.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from strata._model import MemoryPlan
from strata.estimate.machines import PRODUCTS, product_named
from strata.estimate.timing import Range

# Each pair is the fast end and the slow one. Rates are in bytes or multiply-adds a second.
_BANDWIDTH_USE = (0.9, 0.5)
_CORE_RATES = (1.1e12, 0.45e12)
_LAYER_SECONDS = (20e-6, 120e-6)  # of launches, barriers and the host
_MISSES_LEFT = (0.35, 0.65)  # of those that a blind placement would have
_CPU_HELP = (13e9, 0.0)
_DISK_RATES = (4e9, 1.5e9)
_CPU_READ_RATES = (50e9, 10e9)
_CPU_RATES = (5e11, 5e10)

_PROMPT_TOKENS = 4096
_AGENTS_CONTEXT = 32_768  # the least that is advised
_WORTHWHILE = 1.1  # times the speed
_UNKNOWN_CARD = PRODUCTS["b580"]
_LARGEST_CARD = PRODUCTS["b70"]
_GIB = 1 << 30


@dataclass(frozen=True)
class Workload:
    """What a model asks of a machine for one token."""

    layers: int
    dense_bytes: int  # that every token reads
    expert_bytes: int  # of all experts
    chosen_share: float  # of those, for one token
    multiply_adds: float


@dataclass(frozen=True)
class _Placed:
    """A workload on a machine, with its experts in their tiers."""

    work: Workload
    read_rates: tuple[float, ...]
    compute_rates: tuple[float, ...]
    link_rate: float
    in_ram: float  # the share of experts that must cross the link
    on_disk: float

    def decode(self, end: int) -> dict[str, float]:
        """Returns a token's seconds by what they are spent on, at the fast end (0) or the slow one (1)."""
        chosen = self.work.expert_bytes * self.work.chosen_share
        missed, fixed = _MISSES_LEFT[end] * chosen, self.work.layers * _LAYER_SECONDS[end]
        return {
            "device": (self.work.dense_bytes + chosen) / self.read_rates[end] + fixed,
            "link": missed * self.in_ram / (self.link_rate + _CPU_HELP[end]),
            "disk": missed * self.on_disk / _DISK_RATES[end],
        }

    def token_seconds(self) -> Range:
        return Range(*(sum(self.decode(end).values()) for end in (0, 1)))

    def chunk_seconds(self, tokens: int) -> Range:
        """At best the link, the disk and the kernels all overlap, and at worst none of them do."""
        needed = self.work.expert_bytes * (1 - (1 - self.work.chosen_share) ** tokens)
        fast, slow = (
            (
                tokens * self.work.multiply_adds / self.compute_rates[end],
                needed * (self.in_ram + self.on_disk) / self.link_rate,
                needed * self.on_disk / _DISK_RATES[end],
            )
            for end in (0, 1)
        )
        return Range(max(fast), sum(slow))

    def with_vram(self, nbytes: float) -> "_Placed":
        """Returns the same with so many more bytes of expert slots."""
        return replace(self, in_ram=max(self.in_ram - nbytes / self.work.expert_bytes, 0))


def verdict(plan: MemoryPlan, work: Workload, link_rate: float | None = None) -> list[str]:
    """Returns three sentences: the speed, its limit and the best change."""
    placed, on_cpu = _placed(plan, work, link_rate), plan.host_free_bytes is None
    tokens = min(plan.prefill, _PROMPT_TOKENS)
    writing, reading = _speeds(1, placed.token_seconds()), _speeds(tokens, placed.chunk_seconds(tokens))
    basis = "an estimate, not a measurement"
    if not on_cpu and not product_named(plan.device):
        basis += f", which takes this card for an {_UNKNOWN_CARD.name}"

    spent = {name: placed.decode(0)[name] + slow for name, slow in placed.decode(1).items()}
    limit = {
        "device": "the speed of the RAM and the CPU" if on_cpu else "the card's memory bandwidth",
        "link": f"the link, taken as {placed.link_rate / 1e9:g} GB/s: "
        f"{placed.in_ram:.0%} of the experts lie in RAM",
        "disk": f"the disk, taken as an NVMe drive: {placed.on_disk:.0%} of the experts lie only there",
    }[max(spent, key=spent.__getitem__)]
    return [
        f"It would write {writing} tokens a second without drafts, and read prompts at {reading} ({basis}).",
        f"The limit is {limit}.",
        _advice(plan, placed),
    ]


def _placed(plan: MemoryPlan, work: Workload, link_rate: float | None) -> _Placed:
    on_disk = plan.experts_on_disk / max(plan.experts, 1)
    if plan.host_free_bytes is None:
        return _Placed(work, _CPU_READ_RATES, _CPU_RATES, math.inf, 0, on_disk)
    card = product_named(plan.device) or _UNKNOWN_CARD
    return _Placed(
        work,
        read_rates=tuple(card.read_rate * use for use in _BANDWIDTH_USE),
        compute_rates=tuple(card.cores * rate for rate in _CORE_RATES),
        link_rate=link_rate or card.link_rate,
        in_ram=(plan.experts - plan.expert_slots - plan.experts_on_disk) / max(plan.experts, 1),
        on_disk=on_disk,
    )


def _advice(plan: MemoryPlan, placed: _Placed) -> str:
    if plan.experts_on_disk:
        # An eighth of further RAM goes to the conversation cache, and a mirror has a few slots to spare.
        gib = math.ceil((placed.on_disk + 0.01) * placed.work.expert_bytes * 8 / 7 / _GIB)
        if gib * _GIB <= _unused_ram(plan):
            return "There is RAM for every expert; raise --expert-cache, or let the experts stream from RAM."
        return f"{gib} GB more RAM for Strata keeps every expert off the disk."
    if plan.host_free_bytes is None:
        return "An Arc card would help most; name one with --plan --card."
    now = sum(placed.token_seconds())
    gains = {words: now / sum(changed.token_seconds()) for words, changed in _changes(plan, placed)}
    best = max(gains, key=gains.__getitem__, default=None)
    if best is None or gains[best] < _WORTHWHILE:
        return "More memory would gain little; a smaller quantisation would be faster."
    return f"{best} would help most, for about {gains[best]:.1f} times the speed of writing."


def _unused_ram(plan: MemoryPlan) -> int:
    """Returns the RAM that a plan could have taken, had the user's flags let it."""
    taken = plan.mirror_bytes + plan.host_buffer_bytes + plan.conversation_bytes
    if plan.host_free_bytes is not None:
        return plan.host_free_bytes - taken
    return (
        plan.device_free_bytes
        - taken
        - plan.dense_bytes
        - plan.kv_bytes
        - plan.scratch_bytes
        - plan.slot_bytes
    )


def _changes(plan: MemoryPlan, placed: _Placed) -> Iterator[tuple[str, _Placed]]:
    """Yields what a user could change, each with its outcome."""
    if not placed.in_ram:
        return
    if plan.max_context > _AGENTS_CONTEXT:
        freed = plan.kv_bytes * (1 - _AGENTS_CONTEXT / plan.max_context)
        yield f"--max-context {_AGENTS_CONTEXT}", placed.with_vram(freed)
    card = product_named(plan.device) or _UNKNOWN_CARD
    if placed.link_rate < card.link_rate:
        yield (
            f"A slot that gives the card {card.link_rate / 1e9:g} GB/s",
            replace(placed, link_rate=card.link_rate),
        )
    if more := _LARGEST_CARD.memory_gib - card.memory_gib:
        yield f"A card of {_LARGEST_CARD.memory_gib} GB", placed.with_vram(more * _GIB)
    else:
        yield "Another such card", placed.with_vram(plan.device_free_bytes / max(len(plan.stages), 1))


def _speeds(tokens: int, seconds: Range) -> str:
    """Writes a range of tokens a second, each end to two digits."""
    return " to ".join(f"{float(f'{tokens / each:.2g}'):,.10g}" for each in (seconds.slow, seconds.fast))
