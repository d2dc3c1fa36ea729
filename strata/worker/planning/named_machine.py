"""Describes a named machine's card and RAM as a driver and Linux would. No I/O."""

from strata.devices import parse_device
from strata.estimate.machines import PRODUCTS, NamedMachine
from strata.worker.planning.budget import INTEL, Ram
from strata.ze.adapter import DeviceInfo

_DESKTOP_BYTES = 3 << 30  # of RAM, taken to be in use by other programs


def named_device(machine: NamedMachine, device: str) -> DeviceInfo:
    """Returns the properties of the machine's CPU, or of the card that `gpu:N` stands for."""
    card = PRODUCTS[machine.cards[parse_device(device).index or 0]] if machine.cards else None
    memory = (card.memory_gib << 30) * 95 // 100 if card else machine.ram_bytes  # the driver keeps the rest
    return DeviceInfo(
        name=card.name if card else "a CPU",
        kind="gpu" if card else "cpu",
        discrete=card is not None,
        vendor_id=INTEL,
        device_id=0,
        driver_version="",
        memory_bytes=memory,
        max_alloc_bytes=memory,
        sub_group_sizes=(card.xmx_width, 32) if card else (),
        max_group_size=1024,
        local_memory_bytes=64 << 10,
        compute_units=card.cores if card else 8,
        matrix_engines=card is not None,
    )


def named_ram(machine: NamedMachine) -> Ram:
    return Ram(machine.ram_bytes, max(machine.ram_bytes - _DESKTOP_BYTES, 0))
