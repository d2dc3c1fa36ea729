"""A short prompt on a card that lacks experts: in waves, beside the CPU, and with no eviction."""

import random

import numpy as np
import pytest

from strata.experts.miss_split import MissRates
from strata.experts.waves import PromptSplitter, cpu_work, deal
from strata.ops.fetch import Waves
from tests.support import tiny_model
from tests.support.devices import CARDS
from tests.support.local_runner import local_runner

CARD = CARDS[-1]
EXPERTS = tiny_model.LAYERS * tiny_model.EXPERTS
PROMPT = random.Random(3).choices(range(tiny_model.VOCABULARY), k=50)


@pytest.mark.parametrize("seed", range(50))
def test_waves_take_every_expert_once_and_fit_their_slots(seed):
    rng = random.Random(seed)
    hits, on_disk, mirrored = np.split(
        np.arange(300), sorted(rng.choice([0, rng.randrange(301)]) for _ in "ab")
    )
    waves = deal(hits, on_disk, mirrored, slots := rng.choice([2, 16, 80]))
    for kind, wanted in ("hits", hits), ("read", on_disk), ("fetched", mirrored):
        assert sorted(np.concatenate([getattr(wave, kind) for wave in waves])) == list(wanted)
    taken = [range(wave.first_slot, wave.first_slot + len(wave.read) + len(wave.fetched)) for wave in waves]
    assert all(each.stop <= slots for each in taken)
    if len(on_disk):  # one is read while the one before runs
        assert all(not set(taken[at]) & set(taken[at - 1]) for at in range(1, len(taken)))


def test_the_cpu_takes_the_experts_with_the_fewest_rows_and_learns_its_speed():
    rows, splitter = np.random.default_rng(0).integers(1, 30, 200), PromptSplitter(10**6, MissRates())
    for _ in range(40):  # an expert takes the link 100 µs, and a unit of work takes the CPU 20
        taken = splitter.for_cpu(rows)
        on_cpu, on_link = 20e-6 * cpu_work(rows[taken]).sum(), 100e-6 * (len(rows) - len(taken))
        splitter.cpu.note(cpu_work(rows[taken]).sum(), on_cpu)
        splitter.card.note(len(rows) - len(taken), on_link)
    assert rows[taken].max() <= np.delete(rows, taken).min()
    assert on_cpu == pytest.approx(on_link, rel=0.05)


@pytest.fixture(scope="module", params=["Q8_0", "F16"])
def path(request, tmp_path_factory):
    return tiny_model.write(
        tmp_path_factory.mktemp("short") / "model.gguf", "granitemoe", quant=request.param
    )


@pytest.mark.long
@pytest.mark.parametrize("spare_slots", [2, 16])
@pytest.mark.parametrize(
    ("mirror", "share"), [(0, None), (5, None), (5, 0.6), (EXPERTS, None), (EXPERTS, 0.5), (EXPERTS, 1)]
)
async def test_a_short_prompt_has_the_same_bits_wherever_its_experts_lie(
    path, monkeypatch, mirror, share, spare_slots
):
    async with local_runner(path, CARD, prefill=128) as local:
        wanted = await local.answer(PROMPT, 1)
    make = Waves.__init__
    monkeypatch.setattr(Waves, "__init__", lambda waves, layers, _: make(waves, layers, spare_slots))
    options = {"expert_cache": 6, "prefill_borrow": True, "resident_experts": bool(share), "cpu_share": share}
    async with local_runner(path, CARD, prefill=128, mirror=mirror, **options) as local:
        places = local.runner.ready.places
        assert await local.answer(PROMPT, 1) == wanted
        assert local.plan.lent_slots and local.places == places
        (size,) = local.plan.pools
    ram, disk, cpu = (local.total(field, prompt=True) for field in ("ram", "disk", "cpu"))
    assert ram + disk > 0 and (cpu > 0) == bool(share) and (cpu == ram or share != 1)
    assert local.total("link_bytes", prompt=True) == (ram + disk - cpu) * size
    assert local.total("disk_bytes", prompt=True) == disk * size
