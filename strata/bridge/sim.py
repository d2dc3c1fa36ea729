"""An Arc card impersonated on the CPU."""

from strata.bridge.cards import Card
from strata.bridge.cpu import CpuBackend


class SimBackend(CpuBackend):
    def __init__(self, card: Card, threads: int | None = None) -> None:
        super().__init__(threads)
        self.properties = card.properties(self.properties)
