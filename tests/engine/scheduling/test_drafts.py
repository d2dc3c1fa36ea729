"""How wide the scheduler makes its windows, for a model that follows a given text."""

import random
from itertools import pairwise
from statistics import mean

import pytest

from strata.engine.scheduling.drafts import Drafts
from strata.engine.scheduling.scheduler import Scheduler
from strata.worker.leases import step_after
from strata.worker.messages import SampledToken, StepOutput
from tests.engine.scheduling.model_device import Bench, announcing, ready, request, words

PASSAGE = list(range(1000, 1050))


def noise(count, seed=0):
    """Its pairs repeat all the time, and what follows them does not."""
    return random.Random(seed).choices(range(1, 13), k=count)


def decode(text, drafts, row_cost=lambda at: 0.1, layer_is_right=None, misses=0.0, leases=None):
    """Each decode window's segment and seconds. `leases` gets the positions that waited for the engine."""
    leases = [] if leases is None else leases
    scheduler, steps = Scheduler(ready(8, 200), 1, drafts), []
    scheduler.submit(writer := request(text[:1], len(text) - 1))
    while window := scheduler.plan():
        while window:
            (segment,) = window.segments
            sampled = [SampledToken(text[segment.start + each.row + 1], 0.0, []) for each in window.samples]
            end = segment.start + len(window.accepted(sampled)[0]) + 1
            guesses = [
                (token if layer_is_right(end) else 0, 0.9) for token in text[end : end + segment.ahead]
            ]
            missed = misses * (1 + 0.6 * (len(segment.tokens) - 1))
            seconds = 1 + row_cost(segment.start) * (len(segment.tokens) - 1) + 0.05 * segment.ahead + missed
            step = None if scheduler.wants_recall else step_after(window, sampled, [guesses])
            output = StepOutput(sampled, guesses=[guesses], miss_seconds=missed)
            scheduler.record(window, announcing(output, step and step.window, seconds))
            steps.append((segment, seconds))
            window = step and step.window
        leases.append(segment.start)
    assert writer.output == text[1:]
    assert writer.proposed == sum(segment.drafted for segment, _ in steps)
    assert writer.accepted == len(writer.output) - len(steps)
    return steps


def width(steps, start, end):
    return mean(len(segment.tokens) for segment, _ in steps if start <= segment.start < end)


@pytest.mark.parametrize("spec", [0, 1, 2, 5, 8])
def test_repeated_text_fills_the_window_up_to_its_width(spec):
    steps = decode(PASSAGE * 6, Drafts(spec))
    assert width(steps, 100, 290) == max(len(segment.tokens) for segment, _ in steps) == max(spec, 1)


def test_the_window_narrows_while_drafts_are_wrong_and_widens_when_they_are_right():
    steps = decode(PASSAGE * 6 + noise(1000) + PASSAGE * 6, Drafts(8), lambda at: 0.2)
    widest = 7.5  # a lease that is recalled for a repeat runs one narrow step more
    assert width(steps, 100, 290) >= widest
    assert width(steps, 600, 1300) < 1.1
    assert width(steps, 1350, 1590) >= widest


@pytest.mark.parametrize("row_cost", [0.05, 0.2, 0.5, 0.9])
def test_wrong_drafts_cost_under_three_percent(row_cost):
    steps = decode(noise(1500), Drafts(8), lambda at: row_cost)
    assert sum(seconds for _, seconds in steps) < 1.03 * 1499


def test_the_window_narrows_while_rows_are_dear_and_widens_when_they_are_cheap():
    rng, text = random.Random(0), []
    for _ in range(500):
        text += [*PASSAGE[: rng.randint(4, 12)], rng.randrange(2000, 2**20)]
    steps = decode(text, Drafts(8), lambda at: 0.9 if 1500 <= at < 3000 else 0.05)
    assert min(width(steps, 1000, 1500), width(steps, 4000, 4500)) > 2 * width(steps, 2500, 3000)


def test_a_draft_layer_rests_while_it_is_wrong_and_is_tried_again():
    drafts = Drafts(8, has_layer=True)
    steps = decode(list(range(1, 3000)), drafts, layer_is_right=lambda at: not 500 <= at < 1500)
    assert min(width(steps, 200, 490), width(steps, 2500, 2990)) > 6
    assert width(steps, 1000, 1500) < 1.1
    assert mean(segment.ahead for segment, _ in steps if 1000 <= segment.start < 1500) < 0.2


@pytest.mark.parametrize("has_layer", [False, True])
def test_windows_with_drafts_seldom_wait_for_the_engine(has_layer):
    leases, text = [], list(range(1, 2000)) if has_layer else PASSAGE * 40
    drafts = Drafts(4, has_layer=has_layer)
    steps = decode(text, drafts, layer_is_right=lambda at: at % 7, leases=leases)
    assert width(steps, 200, 1900) > 3.9 and len(leases) < len(steps) / 20


def test_a_draft_layer_that_proves_right_is_asked_for_more_before_its_lease_ends():
    steps = decode(list(range(1, 400)), Drafts(8, has_layer=True), layer_is_right=lambda at: True)
    assert steps[30][0].ahead > steps[5][0].ahead > 0


def test_rows_are_dear_from_the_start_where_each_brings_its_own_misses():
    rng = random.Random(0)
    right = [rng.random() < 0.7 for _ in range(999)]
    resident, missing = (
        decode(
            list(range(1, 900)), Drafts(8, has_layer=True), layer_is_right=right.__getitem__, misses=misses
        )
        for misses in (0, 5)
    )
    for start, end in (10, 100), (500, 890):
        assert 1.3 * width(missing, start, end) < width(resident, start, end)


def test_drafts_end_at_one_that_is_less_likely_than_asked():
    eager, careful = (decode(PASSAGE * 2, Drafts(8, least_p)) for least_p in (0, 0.9))
    assert min(segment.start for segment, _ in eager if segment.drafted) < 60
    assert 60 < min(segment.start for segment, _ in careful if segment.drafted) < 90


@pytest.mark.parametrize("state_units", [0, 1])
def test_drafts_are_rejected_at_every_place_and_change_no_choice(state_units):
    bench = Bench(spec=8, units=50, state_units=state_units)
    bench.row_seconds = 0.01
    bench.serve(request(words(0, 10), 1000))
    segments = [window.segments[0] for window, _ in bench.windows if window.segments]
    accepted = {
        later.start - segment.start - 1 for segment, later in pairwise(segments) if segment.drafted == 7
    }
    assert accepted == set(range(8))
