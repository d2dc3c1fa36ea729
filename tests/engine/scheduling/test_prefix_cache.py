"""What the conversation cache saves a request, on the model device."""

import pytest

from strata.engine.scheduling.cache_manager import SaveIntervals
from strata.engine.scheduling.prefix_cache import LEAST_TOKENS, MOST_CHECKPOINTS
from strata.engine.scheduling.prompt import MediaItem
from tests.engine.scheduling.model_device import END, Bench, request, words

SYSTEM = [*words("system", 300), END]
both_kinds = pytest.mark.parametrize("state_units", [0, 2], ids=["attention", "recurrent"])


def asking(history, seed, count=10):
    return request([*history, *words(seed, 50), END, 1, 2], count)


def history(request):
    return [*request.prompt.ids, *request.output, END]


def talk(bench, turns, seed=0):
    requests = [bench.serve(asking(SYSTEM, f"{seed}"))]
    for turn in range(1, turns):
        requests.append(bench.serve(asking(history(requests[-1]), f"{seed} {turn}")))
    return requests


@both_kinds
def test_the_next_turn_reads_only_what_is_new_and_replaces_the_last(state_units):
    bench = Bench(units=100, state_units=state_units)
    first, second = talk(bench, 2)
    assert (first.cached, second.cached) == (0, len(first.tokens) - 1)
    assert bench.chunks(second)[0][0] == second.cached
    assert len(bench.cache.parked) == 1


@both_kinds
def test_a_turn_that_comes_the_moment_the_last_has_ended_finds_it(state_units):
    bench = Bench(units=100, state_units=state_units, stages=2)
    first = bench.submit(asking(SYSTEM, 0))
    while not first.ended:
        bench.step()
    assert bench.serve(asking(history(first), 1)).cached == len(first.tokens) - 1


@both_kinds
def test_editing_an_earlier_turn_reuses_up_to_the_checkpoint_before_it(state_units):
    bench = Bench(units=100, state_units=state_units)
    first, _, last = talk(bench, 3)
    edited, at = list(last.prompt.ids), len(first.tokens) + 20
    edited[at] += 1
    assert bench.serve(request(edited)).cached == (len(first.tokens) - 1 if state_units else at)
    assert bench.serve(asking(history(last), 9)).cached == len(last.tokens) - 1


@both_kinds
def test_the_same_prompt_again_reads_little_more_than_its_last_token(state_units):
    bench = Bench(units=100, state_units=state_units)
    (first,) = talk(bench, 1)
    assert bench.serve(request(first.prompt.ids, 3)).cached == len(first.prompt.ids) - (
        2 if state_units else 1
    )


@both_kinds
def test_another_conversation_starts_from_the_system_prompt_of_one_that_still_runs(state_units):
    bench = Bench(units=100, state_units=state_units)
    first = bench.submit(asking([*SYSTEM, 1], 0, 100))
    while len(first.output) < 5:
        bench.step()
    second = bench.submit(asking([*SYSTEM, 2], 1))
    bench.step()
    pages_of = bench.scheduler.cache.pages_of
    assert (second.cached, pages_of(second)[:4]) == (len(SYSTEM), pages_of(first)[:4])
    bench.drain()
    bench.check(first)
    bench.check(second)


def test_texts_that_differ_long_after_their_last_turn_do_not_replace_each_other():
    bench = Bench(units=100)
    texts = [[END, *words(seed, 200)] for seed in range(2)]
    assert [bench.serve(request(text)).cached for text in texts * 2] == [0, 0, 200, 200]


def test_pages_that_are_still_on_the_device_are_not_carried_back():
    bench = Bench(units=100)
    talk(bench, 2)
    assert not any(each.restore for window, _ in bench.windows for each in window.transfers)


@pytest.mark.parametrize("limit", [{"units": 100, "slots": 2}, {"units": 6}], ids=["slots", "memory"])
def test_the_least_recently_used_conversation_gives_way(limit):
    bench = Bench(**limit)
    cached = [bench.serve(request(words(seed, 150))).cached for seed in "abacab"]
    assert cached == [0, 0, 149, 0, 149, 0]


def test_a_conversation_that_cannot_fit_evicts_nothing():
    bench = Bench(units=4)
    cached = [bench.serve(request(words(length, length))).cached for length in (100, 400, 400, 100)]
    assert cached == [0, 0, 0, 99]


def test_short_and_scored_prompts_are_read_anew():
    bench = Bench(units=100)
    assert [bench.serve(request(words(0, LEAST_TOKENS))).cached for _ in range(2)] == [0, 0]
    assert [bench.serve(request(words(1, 99), score_prompt=True)).cached for _ in range(2)] == [0, 0]


def test_checkpoints_are_thinned_but_for_the_system_prompts_and_the_latest():
    bench = Bench(pages=32, units=200, state_units=2)
    *_, last = talk(bench, 15)
    (conversation,) = bench.cache.parked
    positions = [checkpoint.position for checkpoint in conversation.checkpoints]
    assert (len(positions), positions[0], positions[-1]) == (MOST_CHECKPOINTS, 301, len(last.tokens) - 1)


@both_kinds
def test_what_a_cancelled_request_has_read_is_kept(state_units):
    bench = Bench(units=100, state_units=state_units)
    left = bench.submit(request(words(0, 500)))
    for _ in range(3):
        bench.step()
    bench.scheduler.cancel(left)
    assert bench.serve(request(left.prompt.ids)).cached == 150


@both_kinds
def test_after_a_fault_parked_conversations_remain_and_a_request_resumes_from_its_last_save(state_units):
    bench = Bench(save_intervals=SaveIntervals(prompt=200), units=100, state_units=state_units)
    (parked,) = talk(bench, 1)
    reader = bench.submit(request(words(0, 600)))
    while reader.computed < 500:
        bench.step()
    bench.send()
    assert bench.fault() == [reader]
    bench.drain()
    bench.check(reader)
    assert [start for start, _ in bench.chunks(reader)][9:] == [450, 400, 450, 500, 550]
    assert bench.serve(asking(history(parked), 1)).cached == len(parked.tokens) - 1


@both_kinds
@pytest.mark.parametrize("other", [[b"another image"], []], ids=["another digest", "no item"])
def test_equal_placeholders_of_different_media_share_nothing_from_there_on(state_units, other):
    ids, start = [*SYSTEM, *[7] * 100, *words(0, 50), END, 1, 2], len(SYSTEM)

    def showing(digests, more=()):
        return request([*ids, *more], 5, media=[MediaItem(start, 100, digest) for digest in digests])

    bench = Bench(units=100, state_units=state_units)
    first = bench.serve(showing([b"an image"]))
    assert bench.serve(showing(other)).cached == start
    # The second has not replaced the first, whose next turn finds all of it.
    assert bench.serve(showing([b"an image"], [*first.output, END, 1])).cached == len(first.tokens) - 1
