import random
from collections import Counter
from itertools import groupby, pairwise

import pytest
from msgspec.structs import replace

from strata import BusyError, DeviceError
from strata._options import MAX_WAITING
from strata.engine.scheduling.cache_manager import SaveIntervals
from strata.engine.scheduling.prompt import Prompt
from strata.engine.scheduling.request_state import RequestPhase, RequestState
from strata.engine.scheduling.scheduler import Scheduler
from strata.worker.chunks import ChunkCosts
from strata.worker.messages import (
    PAGE_TOKENS,
    SampledToken,
    Sampler,
    SampleRequest,
    Segment,
    StepOutput,
    Window,
)
from tests.engine.scheduling import model_device
from tests.engine.scheduling.model_device import END, Bench, alone, ready, words

SAMPLER = Sampler(temperature=0.5, top_logprobs=2)


def request(prompt, max_tokens=1, **fields):
    return RequestState(prompt=Prompt(list(prompt)), max_tokens=max_tokens, sampler=SAMPLER, **fields)


def answer(window, token=99):
    return StepOutput(
        [SampledToken(token if p.forced is None else p.forced, -1.0, []) for p in window.samples]
    )


def run(scheduler):
    windows, steps = [], []
    while window := scheduler.plan():
        windows.append(window)
        steps += scheduler.record(window, answer(window))
    return windows, steps


def test_a_prompt_is_read_in_chunks_and_then_decoded_a_token_at_a_time():
    scheduler = Scheduler(ready(prefill=40, pages=2))
    scheduler.submit(request(range(64), max_tokens=3, mask=b"m"))
    windows, steps = run(scheduler)
    assert [window.lease and window.lease.ends for window in windows] == [None, None, [66], None]
    assert [replace(window, lease=None) for window in windows] == [
        Window(True, [Segment(0, 0, list(range(40)), 0, [0], [], list(range(40, 64)))], []),
        Window(
            True,
            [Segment(0, 40, list(range(40, 64)), 1, [], list(range(33, 40)))],
            [SampleRequest(23, SAMPLER, mask=b"m")],
        ),
        Window(
            False,
            [Segment(0, 64, [99], 1, [1], list(range(57, 64)))],
            [SampleRequest(0, SAMPLER, mask=b"m")],
            closing=True,  # its lease reaches the end
        ),
        Window(
            False,
            [Segment(0, 65, [99], 2, [], [*range(58, 64), 99])],
            [SampleRequest(0, SAMPLER, mask=b"m")],
            closing=True,
        ),
    ]
    assert [step.finish_reason for step in steps] == [None, None, None, "length"]


def decode_starts(bench):
    """The positions at which decode had to wait for the engine."""
    return [window.position for window in bench.planned if window.kind == "decode"]


@pytest.mark.parametrize("stages", [1, 2])
def test_a_lease_runs_over_the_ends_of_pages_to_the_end_of_the_output(stages):
    bench = Bench(pages=20, runs_ahead=True, stages=stages)
    bench.serve(request(range(1, 4), max_tokens=1200))
    assert decode_starts(bench) == [3, 576, 1152]
    assert [window.closing for window in bench.planned[1:]] == [False, False, True]


def test_the_pages_that_a_lease_has_not_used_go_to_the_request_that_recalls_it():
    bench = Bench(pages=4, runs_ahead=True)
    talker = bench.submit(request([1], 250))
    for _ in range(5):
        bench.step()
    newcomer = bench.submit(request(words(0, 150)))
    bench.drain()
    assert bench.finished == [newcomer, talker]


def test_a_stop_token_ends_a_lease():
    output = [each.token for each in alone(request(range(1, 4), max_tokens=60), recurrent=False)]
    stop = max(output, key=output.index)
    bench = Bench(pages=3, runs_ahead=True)
    talker = bench.serve(request(range(1, 4), max_tokens=150, stop_ids=frozenset([stop])))
    assert decode_starts(bench) == [3]
    assert len(bench.windows) == len(talker.output) == output.index(stop) + 1


def test_a_lease_ends_where_a_save_is_due():
    bench = Bench(units=30, runs_ahead=True, save_intervals=SaveIntervals(decode=10))
    bench.serve(request(words(0, 40), 30))
    assert [each.position for window in bench.planned for each in window.transfers] == [40, 50, 60, 69]
    assert decode_starts(bench) == [40, 50, 60]


@pytest.mark.parametrize("event", ["cancel", "arrival"])
def test_a_lease_is_recalled_for_a_cancel_or_a_request_that_can_be_admitted(event):
    bench = Bench(runs_ahead=True)
    talker = bench.submit(request([1], 50))
    for _ in range(5):
        bench.step()
    assert not bench.scheduler.wants_recall
    if event == "cancel":
        bench.scheduler.cancel(talker)
    else:
        bench.submit(request([2]))
    assert bench.scheduler.wants_recall
    bench.drain()
    assert len(talker.output) == 6 if event == "cancel" else bench.windows[6][0].prompt


def test_a_request_that_must_wait_anyway_recalls_no_lease():
    bench = Bench(parallel=1, runs_ahead=True)
    bench.submit(request([1], 50))
    for _ in range(5):
        bench.step()
    bench.submit(request([2]))
    bench.drain()
    assert decode_starts(bench) == [1]


def test_two_conversations_of_three_quarters_of_the_context_run_at_once_in_a_larger_pool():
    context = 8 * PAGE_TOKENS
    for pages, at_once in [(12, True), (8, False)]:
        bench = Bench(prefill=context, pages=pages, units=30)
        requests = [bench.submit(request(words(n, context * 3 // 4 - 30), 30)) for n in range(2)]
        bench.step()
        assert bench.scheduler.cache.used_share == (1 if at_once else 0.75)
        bench.drain()
        for each in requests:
            bench.check(each)
        assert any(members == requests for _, members in bench.windows) == at_once
        assert not any(each.restore for window in bench.planned for each in window.transfers)


@pytest.mark.parametrize("pages", [6, 20])
def test_fresh_workers_may_have_a_pool_of_another_size(pages):
    bench = Bench(prefill=400, pages=12, units=30)
    requests = [bench.submit(request(words(n, 350), 30)) for n in range(2)]
    while len(requests[1].output) < 3:
        bench.step()
    bench.fault(pages)
    bench.drain()
    assert bench.scheduler.cache.pool.count == pages
    for each in requests:
        bench.check(each)


def test_a_preempted_request_passes_through_every_phase():
    bench = Bench(pages=2, units=30, lag=2)
    bench.submit(request(words(0, 40), 60))
    younger = bench.submit(request(words(1, 40), 60))
    seen = [younger.phase]
    while bench.step():
        seen.append(younger.phase)
    phases = [phase.name for phase, _ in groupby([*seen, younger.phase])]
    assert phases == ["WAITING", "RUNNING", "PREEMPTING", "WAITING", "RUNNING", "FINISHING", "FINISHED"]
    with pytest.raises(AssertionError, match="cannot go from"):
        younger.move_to(RequestPhase.RUNNING)


def test_no_chunk_is_longer_than_the_card_takes_at_once():
    scheduler = Scheduler(ready(prefill=40, pages=50, chunks=ChunkCosts(30)))
    scheduler.submit(request(range(70)))
    assert [len(window.segments[0].tokens) for window in run(scheduler)[0] if window.prompt] == [30, 30, 10]


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("length", [1, 3, 4, 5, 8])
def test_scoring_forces_each_following_token_without_the_mask(length, max_tokens):
    scheduler = Scheduler(ready(prefill=4, pages=1))
    scheduler.submit(request(range(10, 10 + length), max_tokens, score_prompt=True, mask=b"m"))
    windows, steps = run(scheduler)
    picks = [(w.segments[0].start + pick.row, pick.forced, pick.mask) for w in windows for pick in w.samples]
    expected = [(position, 11 + position, None) for position in range(length - 1)]
    assert picks == expected + [(length - 1, None, b"m")] * max_tokens
    assert [choice.token for step in steps for choice in step.scored] == list(range(11, 10 + length))
    assert sum(len(step.generated) for step in steps) == max_tokens
    assert steps[-1].finish_reason == "length"


def test_a_stop_id_ends_the_output_but_not_the_prompt():
    scheduler = Scheduler(ready(prefill=2, pages=1))
    scheduler.submit(request([1, 99, 99, 2], max_tokens=5, stop_ids=frozenset([99]), score_prompt=True))
    assert [step.finish_reason for step in run(scheduler)[1]] == [None, "stop"]


def test_the_queue_is_bounded_and_cancelling_makes_room():
    scheduler = Scheduler(ready(prefill=4, pages=1))
    requests = [request([n]) for n in range(MAX_WAITING)]
    for waiting in requests:
        scheduler.submit(waiting)
    with pytest.raises(BusyError, match=str(MAX_WAITING)):
        scheduler.submit(request([0]))
    scheduler.cancel(requests.pop(5))
    requests.append(request([0]))
    scheduler.submit(requests[-1])
    assert [step.request for step in run(scheduler)[1]] == requests


def test_a_cancelled_request_keeps_its_pages_while_its_window_is_in_flight():
    scheduler = Scheduler(ready(prefill=4, pages=1))
    scheduler.submit(running := request([1], max_tokens=9))
    window = scheduler.plan()
    scheduler.cancel(running)
    assert scheduler.cache.pages_of(running) == [0]
    scheduler.record(window, answer(window))
    assert scheduler.plan() is None
    assert scheduler.cache.pages_of(running) == []


def test_requests_that_decode_share_a_window_as_far_as_there_are_sequences():
    bench = Bench(parallel=3)
    requests = [bench.submit(request(words(n, 5), 30)) for n in range(5)]
    bench.drain()
    assert bench.finished == requests
    assert Counter(len(window.segments) for window, _ in bench.windows)[3] > 20
    assert max(len(window.segments) for window, _ in bench.windows) == 3


def test_a_long_prompt_is_read_in_chunks_between_the_steps_of_the_others():
    bench = Bench(prefill=100)
    talker = bench.submit(request([1], 200))
    bench.step()
    reader = bench.submit(request(words(0, 600)))
    bench.drain()
    runs = [
        (requests, len(list(run))) for requests, run in groupby(requests for _, requests in bench.windows)
    ]
    # A chunk takes as long as ten steps, and the others get a quarter of that.
    assert runs[1:12] == [([reader], 1), ([talker], 3)] * 5 + [([reader], 1)]


def test_a_short_prompt_waits_for_one_chunk_of_a_long_one():
    bench = Bench(prefill=10)
    long = bench.submit(request(words(0, 600)))
    bench.step()
    short = bench.submit(request([1, 2]))
    bench.drain()
    assert [requests for _, requests in bench.windows[:3]] == [[long], [short], [long]]


@pytest.mark.parametrize("stages", [1, 2])
def test_a_stream_of_short_prompts_does_not_starve_a_long_one(stages):
    bench = Bench(prefill=10, stages=stages)
    long = bench.submit(request(words(0, 100)))
    for _ in range(50):
        bench.submit(request([1, 2]))
        bench.step()
    bench.check(long)


def test_the_stages_of_a_split_hold_successive_chunks_of_one_prompt():
    bench = Bench(prefill=10, stages=3)
    bench.submit(request(words(0, 100)))
    for _ in range(5):
        bench.step()
    bench.send()
    assert [window.segments[0].start for window in bench.flights] == [30, 40, 50]


@pytest.mark.parametrize("units", [0, 30])
def test_when_the_pages_run_out_the_youngest_steps_back_and_later_goes_on(units):
    bench = Bench(pages=4, units=units)
    requests = [bench.submit(request(words(n, 40), 200)) for n in range(3)]
    bench.drain()
    assert bench.finished == requests
    for each in requests:
        bench.check(each)
    assert len(bench.chunks(requests[0])) == 1
    assert (len(bench.chunks(requests[2])) == 1) == bool(units)


def survivors(bench, requests, is_fatal):
    """Gives requests up as the supervisor does."""
    for _ in range(1000):
        bench.send()
        if bench.flights[0] and is_fatal(bench.flights[0]):
            for each in bench.scheduler.retries.judge(bench.fault(), DeviceError()).given_up:
                bench.scheduler.cancel(each)
        bench.receive()
    bench.check_capacity()
    for each in bench.finished:
        bench.check(each)
    return [each for each in requests if each in bench.finished]


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("place", range(3))
def test_a_request_that_kills_a_shared_window_fails_alone(place, stages):
    bench = Bench(units=30, spec=4, stages=stages)
    requests = [bench.submit(request(words(n, 40), 60)) for n in range(3)]
    poison = requests.pop(place)

    def is_fatal(window):
        cache = bench.scheduler.cache
        sequence = cache.sequence_of(poison) if cache.pages_of(poison) else None
        segments = [segment for segment in window.segments if segment.sequence == sequence]
        return any(segment.start + len(segment.tokens) > 60 for segment in segments)

    assert survivors(bench, [*requests, poison], is_fatal) == requests


def test_a_request_decodes_while_it_is_saved_and_a_fault_meanwhile_loses_that_save():
    bench = Bench(prefill=100, units=30, state_units=1, lag=5)
    talker = bench.submit(request(words(0, 100), 20))
    for _ in range(4):
        bench.step()
    assert (len(talker.output), len(bench.scheduler.cache.entry_of(talker).tokens)) == (4, 0)
    bench.fault()
    bench.drain()
    bench.check(talker)
    assert bench.chunks(talker) == [(0, 100)] * 2


@pytest.mark.parametrize("goes_on", [False, True])
def test_no_request_waits_for_the_last_save_of_the_one_before(goes_on):
    bench = Bench(prefill=200, units=30, state_units=1, lag=5)
    first = bench.submit(request(words(0, 100)))
    bench.step()
    second = bench.submit(request(words(0, 120) if goes_on else words(1, 120)))
    bench.drain()
    bench.check(second)
    assert [requests for _, requests in bench.windows].index([second]) == 1
    assert (second.cached, bench.finished) == (100 * goes_on, [first, second])


def quick_turns(bench, count):
    """Each comes the moment that the one before has ended. The last is still running."""
    turns = [bench.submit(model_device.request([*words(0, 130), END, 1, 2], 21))]
    for turn in range(1, count):
        while not turns[-1].ended:
            bench.step()
        prompt = [*turns[-1].prompt.ids, *turns[-1].output, *words(turn, 70), END, 1, 2]
        turns.append(bench.submit(model_device.request(prompt, 21)))
    return turns


def ways_of_computing(windows):
    """For each position, the bounds of its chunk, or None for a decode step."""
    return {
        at: (segment.start, len(segment.tokens)) if window.prompt else None
        for window, _ in windows
        for segment in window.segments
        for at in range(segment.start, segment.start + len(segment.tokens))
    }


@pytest.mark.parametrize("state_units", [0, 1])
@pytest.mark.parametrize("parallel", [1, 4])
def test_quick_turns_run_back_to_back_and_compute_what_patient_ones_do(state_units, parallel):
    hasty, patient = (Bench(units=60, state_units=state_units, parallel=parallel, lag=9) for _ in range(2))
    turns = quick_turns(hasty, 3)
    while not turns[-1].ended:
        hasty.step()
    assert all(window.segments for window in hasty.planned)
    hasty.drain()
    for turn in turns:
        hasty.check(turn)
        assert patient.serve(model_device.request(turn.prompt.ids, 21)).cached == turn.cached
    assert ways_of_computing(hasty.windows) == ways_of_computing(patient.windows)
    assert len(hasty.cache.parked) == 1


@pytest.mark.parametrize("state_units", [0, 1])
@pytest.mark.parametrize("lag", [9, 40, 1000], ids=["one save", "a turn's", "every save"])
def test_a_fault_that_loses_earlier_turns_saves_has_them_computed_as_they_were(state_units, lag):
    bench = Bench(units=60, state_units=state_units, lag=lag)
    *_, before, last = quick_turns(bench, 3)
    while not last.output:
        bench.step()
    first_time, windows = ways_of_computing(bench.windows), len(bench.windows)
    bench.fault()
    bench.drain()
    bench.check(last)
    again = ways_of_computing(bench.windows[windows:])
    assert min(again) <= len(before.prompt)
    assert all(first_time[at] == again[at] for at in range(min(again), len(last.prompt)))


@pytest.mark.parametrize("keeps_reply", [False, True])
def test_a_next_turn_restores_nothing_while_its_state_is_on_the_device(keeps_reply):
    bench, prompt = Bench(prefill=200, units=300, state_units=1, lag=2), words(0, 100)
    for turn in range(6):
        last = bench.serve(model_device.request([*prompt, END, 1, 2], 20))
        assert turn == 0 or last.cached >= len(prompt) - 51 - 20 * (not keeps_reply)
        prompt = [*(last.prompt.ids + last.output if keeps_reply else [*prompt, END, 3]), *words(turn, 50)]
    transfers = [each for window in bench.planned for each in window.transfers]
    assert all(not each.restore and each.state_in is not None for each in transfers)


def test_a_state_that_has_given_up_its_sequence_comes_back_from_ram():
    bench = Bench(prefill=200, parallel=1, units=30, state_units=1)
    for seed in range(2):
        bench.serve(request(words(seed, 100)))
    assert bench.serve(request(words(0, 120))).cached == 100
    (restore,) = (each for window in bench.planned for each in window.transfers if each.restore)
    assert (restore.state_in, restore.pages) == (None, [])


def test_a_save_that_fails_late_costs_no_other_request_its_life():
    bench = Bench(units=30, lag=3)
    talker, saver = bench.submit(request([1], 20)), bench.submit(request(words(0, 50), 9))

    def is_fatal(_):
        return bool(bench.device.saving)

    assert talker in survivors(bench, [talker, saver], is_fatal)


def test_a_restore_that_kills_the_device_costs_no_request_its_life():
    bench = Bench(units=30)
    bench.serve(request(words(0, 100)))
    bench.fault()  # so that its pages are no longer on the device
    talker = bench.submit(request([1], 20))
    bench.step()
    requests = [talker, bench.submit(request(words(0, 120), 5))]
    assert (
        survivors(bench, requests, lambda window: any(each.restore for each in window.transfers)) == requests
    )


def next_prompt(rng, earlier, room):
    """A new conversation, or an earlier one again, grown or edited."""
    prompt = words(rng.randrange(2), rng.choice([0, 64, 70, 260]))
    if earlier and rng.random() < 0.8:
        base = rng.choice(earlier[-6:])
        prompt = rng.choice([base.prompt.ids, base.prompt.ids + base.output, base.prompt.ids + base.output])
        if rng.random() < 0.3:
            prompt = prompt[: rng.randint(0, len(prompt))]
    if not prompt or rng.random() < 0.9:
        prompt = [*prompt, END, *words(rng.random(), rng.randrange(70)), END, 1, 2]
    return prompt[: room - rng.choice([1, 40])]


@pytest.mark.parametrize(
    "seed", [*range(30), *(pytest.param(seed, marks=pytest.mark.verify) for seed in range(30, 300))]
)
def test_amid_arrivals_cancels_and_faults_each_request_gets_what_it_would_alone(seed):
    rng = random.Random(seed)
    pages, stages = rng.choice([2, 4, 7, 16]), rng.choice([1, 1, 2, 3])
    bench = Bench(
        prefill=rng.choice([7, 32, 64, 200]),
        pages=pages,
        parallel=rng.choice([1, 2, 4, 8]),
        units=rng.choice([0, 2, 6, 15, 200]),
        state_units=rng.choice([0, 0, 1, 3]),
        slots=rng.choice([1, 3, 8]),
        spec=rng.choice([0, 2, 8]),
        stages=stages,
        runs_ahead=rng.random() < 0.7,
        has_draft_layer=rng.random() < 0.3,
        lag=rng.choice([0, 1, 6]),
        save_intervals=SaveIntervals(prompt=150, decode=25),
    )
    arrival, cancel, fault = rng.choice([0.03, 0.3]), rng.choice([0, 0.03]), rng.choice([0, 0.005, 0.03])
    room, requests, cancelled, distrusted = min(pages, 8) * PAGE_TOKENS, [], set(), set()

    def meddle():
        if len(requests) < 25 and rng.random() < arrival:
            prompt, scores = next_prompt(rng, requests, room), rng.random() < 0.05
            count = rng.randint(not scores, min(70, room - len(prompt)))
            stop_ids = frozenset(rng.choice([[], [END], [END, 30, 31]]))
            requests.append(
                bench.submit(model_device.request(prompt, count, score_prompt=scores, stop_ids=stop_ids))
            )
        if requests and rng.random() < cancel and not (victim := rng.choice(requests[-12:])).ended:
            bench.scheduler.cancel(victim)
            cancelled.add(victim)

    for _ in range(1500):
        busy = bench.send()
        assert busy or all(each.ended for each in requests), "a deadlock"
        if not busy and len(requests) == 25:
            break
        meddle()
        if rng.random() < fault:
            distrusted.update(each for each in bench.fault() if bench.scheduler.retries.setbacks(each) > 1)
        bench.receive()
        meddle()
    bench.drain()

    for each in requests:
        if each in cancelled:
            assert bench.choices[each] == alone(each, bench.recurrent)[: len(bench.choices[each])]
        else:
            bench.check(each)
        # The same bits need the same chunks.
        chunks = sorted(set(bench.chunks(each)))
        assert each in distrusted or all(one[1] <= other[0] for one, other in pairwise(chunks))
        own = [chunk for chunk in chunks if chunk[0] >= each.cached]
        assert each in distrusted or all(one[1] == other[0] for one, other in pairwise(own))
