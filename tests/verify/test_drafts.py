"""The recorded drafts of the tiny models, against llama.cpp's speculative driver."""

import numpy as np
import pytest

from tests.support import draft_files, peer_drafts

pytestmark = [pytest.mark.verify, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return peer_drafts.build(tmp_path_factory.mktemp("peer"))


def tops(answer):
    """[steps, drafts, ranks, id and log-probability]"""
    return np.array([[draft["top"] for draft in step["chain"]] for step in answer["steps"]])


@pytest.mark.parametrize("name", draft_files.RECORDED)
def test_the_recorded_drafts_are_llama_cpps_and_no_choice_is_close(program, tmp_path, name):
    recorded = draft_files.recorded(name)
    with peer_drafts.peer(program, draft_files.write_for_peer(tmp_path, name)) as run:
        lines = run(recorded["prompt"])
    found = peer_drafts.answer(recorded["prompt"], lines)

    assert found["greedy"] == recorded["greedy"]
    assert [step["known"] for step in found["steps"]] == [step["known"] for step in recorded["steps"]]
    np.testing.assert_allclose(tops(found), tops(recorded), rtol=0, atol=0.001)
    np.testing.assert_allclose(found["first_logprobs"], recorded["first_logprobs"], rtol=0, atol=0.001)
    assert not list(peer_drafts.narrow_positions(draft_files.RECORDED[name], lines))
