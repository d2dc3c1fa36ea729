"""Granite and the `qwen4exp` reference in every mix of tiers."""

import random

import pytest

from tests.support import reference_files
from tests.support.devices import CARDS, DEVICES
from tests.support.late_copies import delay_copies
from tests.support.local_runner import local_runner
from tests.support.real_models import real_model
from tools.references.reference_models import RECIPES

pytestmark = [pytest.mark.verify, pytest.mark.timeout(3600)]

GRANITE_PROMPT = random.Random(0).choices(range(49_000), k=13)
# The shares of the experts on the device and in the mirror, where 0 is the smallest cache; and the copies.
MIXES = [
    (0, 0, "on time"),
    (0, 1, "on time"),
    (0.25, 0, "on time"),
    (0.25, 0.25, "on time"),
    (0.25, 0.25, "late"),
    (0.25, 0.25, "without their queue"),
    (0.5, 1, "on time"),
    (0.5, 1, "late"),
    (0.5, 1, "without their queue"),
]


@pytest.fixture(params=["granite", "qwen4exp"])
def case(request, tmp_path):
    """A model, a prompt, and the ids that transformers gave or else just their number."""
    if request.param == "granite":
        return real_model("granite", "Q8_0"), GRANITE_PROMPT, [None] * 8
    cases, _ = reference_files.recorded("qwen4exp-merged")
    case = max((case for case in cases if len(case["prompt"]) < 400), key=lambda case: len(case["prompt"]))
    return reference_files.write(tmp_path, RECIPES["qwen4exp-merged"]), case["prompt"], case["greedy"]


async def whole(case, device):
    path, prompt, ids = case
    async with local_runner(path, device, prefill=64) as local:
        wanted = await local.answer(prompt, len(ids))
    assert all(id in (None, choice.token) for id, choice in zip(ids, wanted, strict=True))
    return wanted, local.plan.experts


def mix(experts, card, mirror):
    slots = {"expert_cache": max(1, int(card * experts)), "mirror": int(mirror * experts)}
    return {**slots, "prefill": 64, "adapt_every": 1, "prefill_borrow": card > 0.25}


@pytest.mark.parametrize("device", DEVICES)
async def test_every_mix_gives_the_bits_of_a_full_cache(case, device):
    (path, prompt, _), (wanted, experts), rng = case, await whole(case, device), random.Random(0)
    for card, mirror, copies in MIXES:
        with pytest.MonkeyPatch.context() as patch:
            if copies == "without their queue":
                patch.setenv("STRATA_COPY_ENGINE", "0")
            async with local_runner(path, device, **mix(experts, card, mirror)) as local:
                if copies == "late":
                    delay_copies(patch, lambda: rng.choice([0, 0, 0.003, 0.03]))
                assert await local.answer(prompt, len(wanted)) == wanted, (card, mirror, copies)
        assert (local.total("ram") > 0, local.total("disk") > 0) == (mirror > 0, card + mirror < 1)


@pytest.mark.parametrize("share", [0.5, 1])
@pytest.mark.parametrize("mirror", [0.25, 1])
async def test_the_cpus_share_changes_no_bit(case, mirror, share):
    (path, prompt, _), (wanted, experts) = case, await whole(case, CARDS[-1])
    options = {"resident_experts": True, "cpu_share": share, **mix(experts, 0.25, mirror)}
    async with local_runner(path, CARDS[-1], **options) as local:
        assert await local.answer(prompt, len(wanted)) == wanted
    assert local.total("cpu") > 0
