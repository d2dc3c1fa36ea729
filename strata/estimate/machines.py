"""Describes the PCs that a model can be planned for without owning one. No I/O."""

from typing import NamedTuple

import msgspec

from strata.estimate.cards import CARDS


class Product(NamedTuple):
    """A card that one can buy, by its nominal figures."""

    name: str
    memory_gib: int
    cores: int  # Xe-cores
    read_rate: float  # bytes a second
    link_rate: float  # the same, in a PCIe 4 slot
    xmx_width: int = 16


_EIGHT_LANES, _SIXTEEN_LANES = 13e9, 24e9


def _modelled(key: str, link_rate: float, xmx_width: int = 16) -> Product:
    card = CARDS[key]
    return Product(card.name, card.memory_gib, card.cores, card.read_rate, link_rate, xmx_width)


PRODUCTS = {
    "b580": _modelled("b580", _EIGHT_LANES),
    "a770": _modelled("a770", _SIXTEEN_LANES, xmx_width=8),
    "b50": Product("Arc Pro B50", 16, 16, 224e9, _EIGHT_LANES),
    "b60": Product("Arc Pro B60", 24, 20, 456e9, _EIGHT_LANES),
    "b70": _modelled("b70", _SIXTEEN_LANES),
}


class NamedMachine(msgspec.Struct, frozen=True):
    """A PC to plan for, in place of this one."""

    cards: tuple[str, ...]  # keys of PRODUCTS; none for the CPU alone
    ram_bytes: int

    @property
    def device(self) -> str:
        """The `--device` value that would use all of it."""
        return ",".join(f"gpu:{index}" for index in range(len(self.cards))) or "cpu"


def product_named(device: str) -> Product | None:
    """Returns the product that a device's name mentions, if any."""
    words = device.lower().split()
    return next((product for key, product in PRODUCTS.items() if key in words), None)
