"""Decides a lease's next step in the worker, as the engine would have. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from strata.worker.draft_policy import Chain, layer_chain
from strata.worker.messages import MAX_DECODE_ROWS, Guesses, SampledToken, Window

# A wrong provisional step costs two copies of a state, and delays the right one if its stages are the slower.
_LEAST_PROVISIONAL_CHANCE = 0.25


class Step(NamedTuple):
    """A step of a lease."""

    window: Window
    onward: Chain  # the guesses that follow its drafts, if it has one segment
    chance: float = 0.0  # that all its drafts are right, and the first of those guesses too
    assumed: list[int] | None = None  # if it is provisional, the tokens that the step before must yield


def step_after(
    window: Window, sampled: list[SampledToken], guesses: Guesses, provisional: Step | None = None
) -> Step | None:
    """Returns the step that follows an answered one, or None if the lease ends.

    That has the window of the `provisional` step, if what this assumed has come true.
    """
    if not (lease := window.lease) or not lease.steps or window.stops_at(sampled):
        return None
    accepted = window.accepted_ids(sampled)
    if min(room := _room(window, accepted)) < 0:
        return None
    if not (provisional or any(guesses) or any(lease.repeats)):  # the device is waiting, so weigh nothing
        return Step(window.next_step(accepted, [[] for _ in accepted]), [])
    chains = [
        lease.policy.best([repeat, layer_chain(own)])
        for repeat, own in zip(lease.repeats_after(accepted), guesses or [[]] * len(accepted), strict=True)
    ]
    if provisional and [provisional.assumed] == accepted:
        return _step(provisional.window, chains)
    drafts = lease.policy.choose(chains, room, len(chains), MAX_DECODE_ROWS - len(chains))
    return _step(window.next_step(accepted, drafts), chains)


def provisional_after(step: Step) -> Step | None:
    """Returns what would follow a step that has yet to be answered, if that is likely enough to be begun."""
    window, lease = step.window, step.window.lease
    if not (lease and lease.steps and lease.overlaps) or step.chance < _LEAST_PROVISIONAL_CHANCE:
        return None
    first, *others = step.onward
    assumed = [*window.segments[0].drafts, first.token]
    if min(room := _room(window, [assumed])) < 0 or window.stop_ids.intersection(assumed):
        return None
    drafts = lease.policy.choose([others], room, 1, MAX_DECODE_ROWS - 1)
    return Step(window.next_step([assumed], drafts), [], assumed=assumed)


def _room(window: Window, accepted: Sequence[list[int]]) -> list[int]:
    """Returns the drafts that each segment's next step may have. Below 0, it may not even have its token."""
    assert window.lease
    return [
        end - segment.first_draft - len(own)
        for segment, own, end in zip(window.segments, accepted, window.lease.ends, strict=True)
    ]


def _step(window: Window, chains: Sequence[Chain]) -> Step:
    assert window.lease
    chain, drafts = chains[0], window.segments[0].drafts
    if not window.lease.overlaps or [guess.token for guess in chain[: len(drafts)]] != drafts:
        return Step(window, [])
    chances = window.lease.policy.chances(chain[: len(drafts) + 1])[len(drafts) :]
    return Step(window, chain[len(drafts) :], max(chances, default=0.0))
