"""Chooses the guesses that get a window's rows, in the engine or in a worker under a lease. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

MATCH_LENGTHS = (2, 3, 4, 6, 8, 16, 32)  # in tokens. A repeat counts as the longest of these that it reaches
LAYER_KINDS = 5  # the draft layer's guesses are told apart by the fifth in which their own probability lies
_MARGIN = 1.15  # by which a row must pay; a wide window also costs the host more


class Guess(NamedTuple):
    """A token that a drafter expects."""

    token: int
    kind: int  # guesses of one kind are right equally often: first those of repeats, then the draft layer's

    @property
    def is_from_layer(self) -> bool:
        return self.kind >= len(MATCH_LENGTHS)


Chain = list[Guess]  # of consecutive tokens


def layer_chain(guesses: Sequence[tuple[int, float]]) -> Chain:
    """Returns the chain of the draft layer's tokens, which come with their probabilities."""
    return [
        Guess(token, len(MATCH_LENGTHS) + min(int(p * LAYER_KINDS), LAYER_KINDS - 1)) for token, p in guesses
    ]


class DraftPolicy(msgspec.Struct, frozen=True):
    """What has been learned of guesses and of rows. Costs are shares of a decode step with one row."""

    odds: list[float] = []  # of each kind of guess
    row_cost: float = 1.0  # of each further row
    most: int = 0  # drafts of one request in a window
    least_p: float = 0.0  # a repeat's drafts end at one with lower odds. The worker cuts the layer's likewise
    overlap_drafts: int = 0  # if a split overlaps the layer's windows, the drafts of each

    def cost(self, rows: int) -> float:
        return 1 + self.row_cost * (rows - 1)

    def chances(self, chain: Chain) -> list[float]:
        """Returns, for each guess of a chain, the chance that it and all before it are right."""
        chances, chance = [], 1.0
        for guess in chain:
            if not guess.is_from_layer and self.odds[guess.kind] < self.least_p:
                break
            chance *= self.odds[guess.kind]
            chances.append(chance)
        return chances

    def best(self, chains: Sequence[Chain]) -> Chain:
        """Returns the chain of which the most drafts are expected to stand."""
        return max(chains, key=lambda chain: sum(self.chances(chain[: self.most])), default=[])

    def choose(
        self, chains: Sequence[Chain], limits: Sequence[int], rows: int, spare: int
    ) -> list[list[int]]:
        """Returns the drafts from each request's chain, for a window of `rows` that may get `spare` more.

        The likeliest guess gets the next row, for as long as that raises the expected tokens per second.
        """
        if self.overlap_drafts and len(chains) == 1 and chains[0] and chains[0][0].is_from_layer:
            spare = min(spare, self.overlap_drafts)
        offers = [
            (chance, index)
            for index, (chain, limit) in enumerate(zip(chains, limits, strict=True))
            for chance in self.chances(chain[: min(limit, self.most)])
        ]
        counts, tokens, cost = [0] * len(chains), float(rows), self.cost(rows)
        for chance, index in sorted(offers, reverse=True)[:spare]:
            if chance / self.row_cost < _MARGIN * tokens / cost:
                break
            counts[index] += 1
            tokens += chance
            cost += self.row_cost
        return [[guess.token for guess in chain[:count]] for chain, count in zip(chains, counts, strict=True)]
