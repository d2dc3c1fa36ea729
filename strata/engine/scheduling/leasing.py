"""Decides the terms of a lease, on which a worker decodes without the engine, and when to recall it."""

from collections.abc import Sequence

from strata.engine.scheduling.cache_manager import CacheManager
from strata.engine.scheduling.drafts import Drafts, repeat_chain
from strata.engine.scheduling.request_state import RequestState
from strata.worker.draft_policy import Chain
from strata.worker.messages import MAX_DECODE_ROWS, Lease, Window

_MOST_TOKENS = 512  # of a request, whose pages are set aside
_GUESSING_STEPS = 32  # after which the draft layer's terms are set anew, by what has been learned
_UNSURE_TOKENS = 32  # of a repeat that is likely to break off
_DEARER_ROWS = 0.1  # of a plain step. The first steps with misses raise a row's cost by more than this


def grant(requests: Sequence[RequestState], cache: CacheManager, drafts: Drafts) -> Lease | None:
    """Returns a lease for these requests' next window, unless one would need the engine after that.

    It takes pages, and perhaps a spare sequence, which `end` gives back.
    """
    company = len(requests)
    ahead = [drafts.depth(request, company, MAX_DECODE_ROWS - company) for request in requests]
    ends = [_end(request, depth, cache, company) for request, depth in zip(requests, ahead, strict=True)]
    steps = _GUESSING_STEPS if any(ahead) else min(map(drafts.steps_to_probe, requests))
    if not steps or any(end <= len(request.tokens) for request, end in zip(requests, ends, strict=True)):
        return None
    overlaps = drafts.overlaps and company == 1 and cache.sequences.has_free
    return Lease(
        steps=steps,
        ends=ends,
        ahead=ahead,
        repeats=[_repeat(request, last, drafts) for request, last in zip(requests, ends, strict=True)],
        policy=drafts.policy,
        masked=any(request.grammar for request in requests),
        overlaps=overlaps,
        spare=cache.sequences.take() if overlaps else None,
    )


def end(lease: Lease, requests: Sequence[RequestState], cache: CacheManager) -> None:
    """Gives back what a lease has taken and not used."""
    for request in requests:
        cache.trim(request)
    if lease.spare is not None:
        cache.sequences.give_back(lease.spare)


def has_better_terms(step: Window, requests: Sequence[RequestState], drafts: Drafts) -> bool:
    """Says whether the engine has news for a step: a repeat, a use for more guesses, or dearer rows."""
    assert step.lease
    is_drafting = any(segment.drafted for segment in step.segments)
    if is_drafting and drafts.costs.row_cost > step.lease.policy.row_cost + _DEARER_ROWS:
        return True
    company = len(requests)
    spare = MAX_DECODE_ROWS - company
    chosen = drafts.choose(requests, [spare] * company, company, spare)
    for request, segment, own, ahead in zip(requests, step.segments, chosen, step.lease.ahead, strict=True):
        repeat = request.chains[0] if request.chains else []
        if len(own) > segment.drafted and own == [guess.token for guess in repeat[: len(own)]]:
            return True
        if drafts.wants_more(request, company, spare, ahead):
            return True
    return False


def _repeat(request: RequestState, end: int, drafts: Drafts) -> Chain:
    if not (request.chains and request.chains[0]):
        return []
    count = end - len(request.tokens) if drafts.has_sure_repeat(request) else _UNSURE_TOKENS
    return repeat_chain(request.tokens, count)


def _end(request: RequestState, ahead: int, cache: CacheManager, company: int) -> int:
    """Sets pages aside for a request, and returns the position that its leased rows must stay below."""
    length = len(request.tokens)
    last = length + request.remaining - 1  # the position of its last token, which takes no row
    most = min(_MOST_TOKENS, cache.capacity(request) - length + cache.spare_tokens // company)
    cache.extend(request, min(length + most, last + 1))
    return min(last, cache.capacity(request) - ahead, cache.next_save(request) or last)
