"""A drafter that knows the answers, and spoils its drafts where it is told to."""

import itertools

from strata.engine.scheduling import leasing
from strata.engine.scheduling.drafts import Drafts


class Oracle:
    """Replaces the choice of drafts in this process's engines. Each window's first wrong one comes later."""

    def __init__(self, monkeypatch, vocab_size):
        self.texts = []  # each a prompt and its answer
        self.given = set()  # (drafts, how many of them were right)
        self._vocab_size = vocab_size
        self._plans = itertools.cycle([(7, right) for right in range(8)] + [(1, 0), (1, 1), (3, 1), (0, 0)])
        choose_drafts_by(monkeypatch, self._choose)

    def _choose(self, requests, limits, rows, spare):
        chosen = []
        for request, limit in zip(requests, limits, strict=True):
            known, (count, right) = request.prompt.ids + request.output, next(self._plans)
            text = next((text for text in self.texts if text[: len(known)] == known), known)
            drafts = text[len(known) :][: min(count, limit, spare)]
            if right < len(drafts):
                drafts[right] = (drafts[right] + 1) % self._vocab_size
            self.given.add((len(drafts), min(right, len(drafts))))
            spare -= len(drafts)
            chosen.append(drafts)
        return chosen


def choose_drafts_by(monkeypatch, choose):
    """Has `choose` stand in for `Drafts.choose`. Without leases, no worker chooses any itself."""
    monkeypatch.setattr(Drafts, "choose", choose)
    monkeypatch.setattr(leasing, "grant", lambda *_: None)
