"""Speculation's policy: finds drafts in repeated text, and learns which guesses are worth a window's rows.

Every guess is compared with the token that then came, whether it had a row or not. So a window that has
narrowed finds out for nothing when to widen again.
"""

from bisect import bisect_right
from collections.abc import Sequence

from strata.engine.scheduling.prompt import Tokens
from strata.engine.scheduling.request_state import RequestState
from strata.engine.scheduling.step_costs import StepCosts
from strata.worker.draft_policy import MATCH_LENGTHS, Chain, DraftPolicy, Guess, layer_chain

# How often each kind of guess is taken to be right at first.
_LOOKUP_ODDS = (0.25, 0.4, 0.5, 0.6, 0.75, 0.85, 0.95)  # for each of MATCH_LENGTHS
_LAYER_ODDS = (0.2, 0.35, 0.5, 0.7, 0.9)  # for each fifth of the draft layer's own probability
_MEMORY = 32  # the odds of a kind are a moving average over about so many guesses
_PROBE_TOKENS = 32  # between the guesses of a draft layer that does not pay
_WORTH_A_RECALL = 1.01  # the gain in speed. For less, the depth would swing with every wrong guess
_SURE = 0.85  # beside a repeat with these odds, the draft layer rests


def look_up(tokens: Tokens, count: int) -> tuple[list[int], int]:
    """Returns the `count` tokens that followed the longest earlier repeat of the text's end, and its length.

    Of equal repeats the latest is taken. Without any, it returns no tokens.
    """
    source, matched = len(tokens) - 1, 0
    for length in MATCH_LENGTHS:
        if (found := tokens.find_ending(length, source)) is None:
            break
        source, matched = found, length
    if not matched:
        return [], 0
    count = tokens.text_length(source, count)  # no model writes an image
    # A continuation that runs into the end of the text goes round again.
    return (tokens.between(source, source + count) * count)[:count], matched


def repeat_chain(tokens: Tokens, count: int) -> Chain:
    """Returns the guesses of `look_up`. Each is as sure as the repeat is long that it would continue."""
    following, length = look_up(tokens, count)
    return [Guess(token, bisect_right(MATCH_LENGTHS, length + at) - 1) for at, token in enumerate(following)]


class Drafts:
    """Learns how often guesses are right, and asks the draft layer for as many as pay."""

    def __init__(
        self, width: int, least_p: float = 0.0, *, has_layer: bool = False, overlaps: bool = False
    ) -> None:
        """A request gets up to `width` rows of a window. Its drafts end at one less likely than `least_p`.

        `overlaps` says that the stages of a split can work on two windows of one request at once.
        """
        self.costs = StepCosts()
        self.overlaps = overlaps and width > 1
        self._most = max(width - 1, 0)
        self._least_p = least_p
        self._has_layer = has_layer
        self._odds = [*_LOOKUP_ODDS, *_LAYER_ODDS]
        self._layer_odds = 0.7  # of any of the draft layer's guesses

    @property
    def policy(self) -> DraftPolicy:
        """What has been learned so far."""
        overlap = self._overlap_drafts() if self.overlaps and self._has_layer else 0
        return DraftPolicy(self._odds.copy(), self.costs.row_cost, self._most, self._least_p, overlap)

    def set_layer_aside(self) -> None:
        """Stops asking the draft layer for guesses. Drafts from repeated text go on."""
        self._has_layer = False

    def advance(
        self, request: RequestState, new: Sequence[int], from_layer: Sequence[tuple[int, float]] = ()
    ) -> None:
        """Scores the request's guesses against the `new` tokens that it has gained, and makes the next ones.

        `from_layer` are the draft layer's tokens after those, with their probabilities.
        """
        if not self._most:
            return
        for chain in request.chains:
            for guess, actual in zip(chain, new, strict=False):
                outcome = 1.0 if guess.token == actual else 0.0
                self._odds[guess.kind] += (outcome - self._odds[guess.kind]) / _MEMORY
                if guess.is_from_layer:
                    self._layer_odds += (outcome - self._layer_odds) / _MEMORY
                if guess.token != actual:
                    break
        request.chains = [repeat_chain(request.tokens, self._most), layer_chain(from_layer)]

    def choose(
        self, requests: Sequence[RequestState], limits: Sequence[int], rows: int, spare: int
    ) -> list[list[int]]:
        """Returns each request's drafts, up to its limit, for `rows` that may get `spare` more."""
        policy = self.policy
        return policy.choose([policy.best(request.chains) for request in requests], limits, rows, spare)

    def depth(self, request: RequestState, company: int, spare: int) -> int:
        """Returns how many guesses pay to ask of the draft layer, for a next window of `company` requests."""
        if not self._has_layer or self.has_sure_repeat(request):
            return 0
        if self.overlaps and company == 1 and (drafts := self._overlap_drafts()):
            return 2 * drafts + 1  # for two windows, and the token between them
        return max(range(min(self._most, spare // company) + 1), key=lambda depth: self._rate(depth, company))

    def wants_more(self, request: RequestState, company: int, spare: int, ahead: int) -> bool:
        """Says whether more guesses than a lease's `ahead` would pay for recalling it."""
        depth = self.depth(request, company, spare)
        if depth <= ahead or not ahead:
            return depth > ahead
        return not self.overlaps and self._rate(depth, company) > _WORTH_A_RECALL * self._rate(ahead, company)

    def is_probe_due(self, request: RequestState) -> bool:
        """Says whether a draft layer that does not pay is to be tried in the request's next step."""
        return self._may_probe(request) and len(request.tokens) % _PROBE_TOKENS == 0

    def steps_to_probe(self, request: RequestState) -> int:
        """Returns how many steps may follow the request's next one before a resting draft layer is tried."""
        if not self._may_probe(request):
            return request.remaining
        return _PROBE_TOKENS - 1 - len(request.tokens) % _PROBE_TOKENS

    def _may_probe(self, request: RequestState) -> bool:
        return self._has_layer and self._most > 0 and not self.has_sure_repeat(request)

    def has_sure_repeat(self, request: RequestState) -> bool:
        repeat = request.chains[0] if request.chains else []
        return bool(repeat) and self._odds[repeat[0].kind] > _SURE

    def _rate(self, drafts: int, company: int = 1, *, overlapped: bool = False) -> float:
        """Returns a request's tokens in the time of a plain step, with so many of the layer's drafts."""
        window = 1 + self.costs.row_cost * (company * (1 + drafts) - 1)
        guesses = 2 * drafts + 1 if overlapped else drafts
        if overlapped:  # half of it is done already, if the window before had all its guesses right
            window *= 1 - self._layer_odds ** (drafts + 1) / 2
        return sum(self._layer_odds**n for n in range(drafts + 1)) / (
            window + guesses * self.costs.guess_cost
        )

    def _overlap_drafts(self) -> int:
        """Returns the layer's drafts for each of two windows that overlap, or 0 if one window does better."""
        rates = {drafts: self._rate(drafts, overlapped=True) for drafts in range(1, (self._most + 1) // 2)}
        rates[0] = max(map(self._rate, range(self._most + 1)))
        return max(rates, key=rates.__getitem__)
