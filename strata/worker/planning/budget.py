"""Works out how much of the card and of RAM a plan may take. No I/O."""

from typing import NamedTuple

from strata._errors import OptionError
from strata._model import MemoryPlan
from strata.worker.execution import ngrams
from strata.worker.launch import WorkerLaunch
from strata.worker.planning.plan import MemoryBudget
from strata.ze.adapter import DeviceInfo

_MIB = 1 << 20
# Left free. An overfull card slows tenfold or evicts into RAM, and its driver reports neither.
_CARD_RESERVE_MIB = 1536
# What no plan lists on a card: the driver's context and the kernels. An H100 held 677, with its graphs.
_DRIVER_VRAM_MIB = 768
# Intel's driver gives every command list a buffer of 1,088 KiB and up to three heaps of 64 KiB.
_LIST_BYTES = (1088 + 3 * 64) << 10
INTEL = 0x8086
# Left to the rest of the machine. A card's mirror is pinned, so the system cannot swap its way out.
_HEADROOM_BESIDE_CARD = 4096 * _MIB
_HEADROOM_ON_CPU = 1024 * _MIB
# What no plan lists: two Python processes, the driver with its compiler, and the recorded windows.
_PROCESS_BYTES = 640 * _MIB
_CPU_EXPERTS_BYTES = 256 * _MIB  # the CPU as a second device: its runtime and its buffers
_BYTES_PER_TOKEN = 1024  # of the tokenizer, for each entry of the vocabulary
_MOST_PARKING = 8192 * _MIB  # by default


class Ram(NamedTuple):
    """The machine's RAM in bytes, within the container's limit."""

    total: int
    available: int


def own_bytes(vocab_size: int, has_ngrams: bool, *, beside_card: bool = False) -> int:
    """Returns the part of a cap on RAM that goes to the processes themselves."""
    nbytes = _PROCESS_BYTES + _BYTES_PER_TOKEN * vocab_size
    if has_ngrams:
        nbytes += ngrams.CACHE_BYTES
    if beside_card:
        nbytes += _CPU_EXPERTS_BYTES
    return nbytes


def find_budget(info: DeviceInfo, launch: WorkerLaunch, ram: Ram, own: int) -> MemoryBudget:
    """Returns what is left of a device and of RAM after the reserves, the caps and the other stages.

    `own` is from `own_bytes`. Raises OptionError if the caps or the reserve leave nothing.
    """
    beside_card = min(_HEADROOM_BESIDE_CARD, ram.total // 4, ram.available // 2)
    usual = _HEADROOM_ON_CPU if info.kind == "cpu" else beside_card
    card_share, ram_share = (launch.stage.card_share, launch.stage.ram_share) if launch.stage else (1, 1)
    headroom = usual if launch.headroom_bytes is None else launch.headroom_bytes
    host = int(max(ram.available - headroom, 0) * ram_share)
    if launch.options.ram_mib is not None:
        if (cap := int(launch.options.ram_mib * _MIB * ram_share)) <= own:
            raise OptionError(
                f"the RAM cap of {launch.options.ram_mib:,} MiB leaves nothing for the model, as Strata's "
                f"own processes take {own / ram_share / _MIB:,.0f} MiB; raise it"
            )
        host = min(host, cap - own)
    wish = launch.choices.parking_bytes
    parking = min(int(_MOST_PARKING * ram_share), host // 8) if wish is None else min(wish, host // 2)
    host -= parking
    if info.kind == "cpu":
        free = min(host, launch.choices.device_bytes or host)
        return MemoryBudget(info.name, free, info.max_alloc_bytes, None, parking, device_in_ram=True)

    reserve, others = _reserve_mib(launch), _others_bytes(info, launch)
    crowding = crowding_bytes(info, launch)
    card = int((info.memory_bytes - reserve * _MIB - crowding) * card_share)
    if card <= 0 and crowding:
        raise OptionError(
            f"other programs hold {others // _MIB:,} MiB of the {info.memory_bytes // _MIB:,} MiB of "
            f"{info.name}, which leaves nothing; end them, or choose another device"
        )
    if card <= 0:
        raise OptionError(
            f"the VRAM reserve of {reserve:,} MiB leaves nothing of the {info.memory_bytes // _MIB:,} MiB "
            f"of {info.name}; lower it"
        )
    if launch.options.vram_mib is not None:
        if launch.options.vram_mib * card_share <= _DRIVER_VRAM_MIB:
            raise OptionError(
                f"the VRAM cap of {launch.options.vram_mib:,} MiB leaves nothing for the model, as the "
                f"driver counts for {_DRIVER_VRAM_MIB / card_share:,.0f} MiB; raise it"
            )
        card = min(card, int((launch.options.vram_mib * card_share - _DRIVER_VRAM_MIB) * _MIB))
    card = min(card, launch.choices.device_bytes or card)
    if not info.discrete:  # its memory is the same RAM
        card = min(card, host * 3 // 4)
        host -= card
    return MemoryBudget(
        info.name,
        card,
        info.max_alloc_bytes,
        host,
        parking,
        device_in_ram=not info.discrete,
        list_bytes=_LIST_BYTES if info.vendor_id == INTEL else 0,
        others_bytes=others,
    )


def with_usual_cache(info: DeviceInfo, launch: WorkerLaunch, ram: Ram, own: int) -> WorkerLaunch | None:
    """Returns the launch with the default's RAM for conversations, or None if it has no more than that."""
    if launch.parked_bytes:  # conversations from before a restart lie in it
        return None
    given, usual = (
        find_budget(info, each, ram, own).parking_bytes
        for each in (launch, launch.choosing(parking_bytes=None))
    )
    return launch.choosing(parking_bytes=usual) if 0 < usual < given else None


def crowding_bytes(info: DeviceInfo, launch: WorkerLaunch) -> int:
    """Returns what a plan leaves to other programs beyond the reserve, part of which is for them already.

    A user who names a reserve has said how much to leave.
    """
    if launch.options.vram_reserve_mib is not None:
        return 0
    return max(_others_bytes(info, launch) - (_CARD_RESERVE_MIB - _DRIVER_VRAM_MIB) * _MIB, 0)


def thin_reserve(info: DeviceInfo, launch: WorkerLaunch) -> str | None:
    """Returns a warning if the user's reserve is less than what other programs hold."""
    reserve, others = launch.options.vram_reserve_mib, _others_bytes(info, launch) // _MIB
    if reserve is None or others <= max(reserve, _DRIVER_VRAM_MIB):  # some of it is our own driver's
        return None
    return (
        f"other programs hold {others:,} MiB of {info.name}, but the VRAM reserve is {reserve:,} MiB; "
        "an overfull card is slow, so raise the reserve, or leave it out to have the plan make room"
    )


def most_rss_bytes(plan: MemoryPlan, own: int, loaded_rss: int, *, device_in_ram: bool) -> int:
    """Returns the resident size that a worker may come to once all of its plan has been touched."""
    untouched, weights = plan.host_buffer_bytes, plan.mirror_bytes
    if device_in_ram:
        untouched += plan.kv_bytes + plan.scratch_bytes
        weights += plan.dense_bytes + plan.slot_bytes
    return max(loaded_rss, own + weights) + untouched


def idle_limits(info: DeviceInfo, launch: WorkerLaunch) -> str | None:
    """Returns a warning if some of the user's limits mean nothing on this device."""
    limits = {"cap": launch.options.vram_mib, "reserve": launch.options.vram_reserve_mib}
    given = [name for name, mib in limits.items() if mib is not None]
    if info.kind != "cpu" or not given:
        return None
    return f"the CPU has no VRAM, so there is no use for the VRAM {' and '.join(given)}; cap the RAM instead"


def loose_cap(launch: WorkerLaunch, ram: Ram) -> str | None:
    """Returns a warning if a plan's cap on RAM is above what is free, as if it described another machine."""
    cap = launch.options.ram_mib
    if (
        launch.goal != "plan"
        or cap is None
        or cap * _MIB <= ram.available
        or (launch.stage and launch.stage.first)
    ):
        return None
    return (
        f"the RAM cap of {cap:,} MiB is above the {ram.available // _MIB:,} MiB that are free, so the "
        "plan is for those; to plan for another machine, give --card and --ram"
    )


def limits_in_force(info: DeviceInfo, launch: WorkerLaunch) -> str:
    """Returns the end of a refusal, with the settings that made the budget smaller than the machine."""
    limits = []
    if info.kind != "cpu":
        limits.append(f"a VRAM reserve of {_reserve_mib(launch):,} MiB")
        if crowding_bytes(info, launch):
            limits.append(f"the {_others_bytes(info, launch) // _MIB:,} MiB that other programs hold")
        if launch.options.vram_mib is not None:
            limits.append(f"a VRAM cap of {launch.options.vram_mib:,} MiB")
    if launch.options.ram_mib is not None:
        limits.append(f"a RAM cap of {launch.options.ram_mib:,} MiB")
    if launch.stage:
        limits.append("the other stages")
    return f" (what is free allows for {' and '.join(limits)})" if limits else ""


def _others_bytes(info: DeviceInfo, launch: WorkerLaunch) -> int:
    return info.used_bytes if launch.choices.others_bytes is None else launch.choices.others_bytes


def _reserve_mib(launch: WorkerLaunch) -> int:
    return _CARD_RESERVE_MIB if launch.options.vram_reserve_mib is None else launch.options.vram_reserve_mib
