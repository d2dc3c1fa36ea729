"""The policy by which models take turns."""

import random

import pytest

from strata.server.turns import Special, Turns


def test_a_switch_waits_for_running_requests_and_later_ones_wait_for_it():
    turns = Turns("a")
    turns.switched("a")
    assert [turns.arrive(*each) for each in [(1, "a"), (2, "b"), (3, "a"), (4, "b")]] == [[1], [], [], []]
    assert (turns.begin_switch(), turns.leave(1), turns.begin_switch()) == (None, [], "b")
    assert (turns.switched(None), turns.begin_switch(), turns.switched("b")) == ([], "b", [2, 4])
    assert (turns.leave(3), turns.arrive(5, Special.ANY)) == ([], [5])


@pytest.mark.parametrize("seed", range(30))
def test_each_request_gets_its_own_model_or_a_refusal_and_none_starves(seed):
    dice, turns = random.Random(seed), Turns("a")
    wishes, open_, loaded, switching = {}, set(), "a", None
    turns.switched("a")

    def admitted(tickets):
        for ticket in tickets:
            wish = wishes[ticket]
            assert not switching and (
                loaded is None if wish is Special.NONE else loaded and wish in (loaded, Special.ANY)
            )
            open_.remove(ticket)

    for step in range(2000):
        if step < 300 and dice.random() < 0.4:
            wishes[step] = dice.choice(["a", "b", "broken", *Special])
            open_.add(step)
            admitted(turns.arrive(step, wishes[step]))
        elif dice.random() < 0.5 and (
            some := [*turns.users, *(list(turns.waiting)[-1:] if step % 9 == 0 else [])]
        ):
            open_.discard(ticket := dice.choice(some))
            admitted(turns.leave(ticket))
        elif switching:
            if not loaded and switching == "broken":
                open_.difference_update(turns.failed("broken"))
            loaded, switching = None if loaded or switching == "broken" else switching, None
            admitted(turns.switched(loaded))
        elif switching := turns.begin_switch():
            assert not turns.users and (loaded or switching is not Special.NONE)
    assert not open_ and not turns.waiting
