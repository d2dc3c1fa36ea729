"""The benchmarks' switch that accepts drafts at a given rate."""

import pytest

from strata import OptionError
from strata.weights.gguf_files.model_file import open_model
from strata.worker.execution.rigged_drafts import draft_rig
from strata.worker.messages import Sampler, SampleRequest, Segment, Window
from tests.support import tiny_model


@pytest.fixture
def standin(tmp_path):
    return open_model(tiny_model.write(tmp_path / "standin.gguf", tokenizer=False))


@pytest.mark.parametrize(("seed", "rate"), [(0, 0.6), (1, 0.8)])
def test_drafts_are_forced_at_the_rate_that_the_seed_chooses(standin, monkeypatch, seed, rate):
    monkeypatch.setenv("STRATA_BENCH_ACCEPT", "0.6,0.8")
    rig, samples = draft_rig(standin), [SampleRequest(row, Sampler(seed=seed)) for row in range(2)]
    windows = [Window(False, [Segment(0, at, [5, 7], 0, [], drafted=1)], samples) for at in range(1000)]
    forced = [rig.samples(window)[0].forced for window in windows]
    assert set(forced) == {7, None} and forced.count(7) / 1000 == pytest.approx(rate, abs=0.01)
    assert "rigged" in str(rig)


def test_it_is_off_by_default_and_refused_for_a_model_that_writes_text(standin, tiny_gguf, monkeypatch):
    assert draft_rig(standin) is None
    monkeypatch.setenv("STRATA_BENCH_ACCEPT", "0.8")
    with pytest.raises(OptionError, match="gives wrong answers"):
        draft_rig(open_model(tiny_gguf))
    monkeypatch.setenv("STRATA_BENCH_ACCEPT", "80%")
    with pytest.raises(OptionError, match="from 0 to 1"):
        draft_rig(standin)
