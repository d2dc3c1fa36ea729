"""The context and KV type that a worker chooses, and the plans for Flash-Next on real machines' sizes."""

import pytest

from strata import OptionError
from strata.ops.catalogue import Target
from strata.weights.gguf_files.model_file import open_model
from strata.worker.planning.budget import Ram, find_budget, own_bytes
from strata.worker.planning.context_length import choose, memory_plan
from strata.worker.planning.plan import MemoryBudget
from strata.ze.adapter import DeviceInfo
from tests.support import hollow_files
from tests.support.launches import launch_of
from tools.bench import standin

pytestmark = pytest.mark.long

MIB, GIB = 1 << 20, 1 << 30
CARD = Target("gpu", 32, 8)


def planned(path, budget, own_context, **options):
    options = {"kv": "auto", "auto_context": True, "prefill": None, "expert_cache": None} | options
    launch = launch_of(path, "gpu", own_context, **options)
    _, launch, plan = choose(open_model(path), launch, CARD, budget)
    return memory_plan(plan, launch, budget)


@pytest.fixture(params=["published", "stand-in"])
def iq3_s(request, tmp_path):
    """Writes a hollow file with the expert types of the IQ3_S release, and 256 or 512 experts a layer."""
    if request.param == "published":
        return lambda experts: hollow(tmp_path, {256: "Coder", 512: "IQ3_S"}[experts])
    return lambda experts: standin.write(tmp_path / "model.gguf", experts=experts, mix="iq3_s", hollow=True)


def hollow(folder, release):
    return hollow_files.write(folder, hollow_files.RELEASES[release])[0]


def flash_next(path, card_gib, ram_gb, context=262_144, **options):
    """On a card whose driver keeps 5%, in a machine where the system has taken 2 GB."""
    info = DeviceInfo(
        "card", "gpu", True, 0, 0, "", card_gib * GIB * 95 // 100, 4 * GIB, (8,), 0, 0, 32, True
    )
    limits = launch_of(vram_reserve_mib=options.get("vram_reserve_mib"))
    ram = Ram(ram_gb * 10**9, (ram_gb - 2) * 10**9)
    budget = find_budget(info, limits, ram, own_bytes(hollow_files.VOCABULARY, has_ngrams=True))
    plan = planned(path, budget, context, **options)
    assert plan.dense_bytes + plan.kv_bytes + plan.scratch_bytes + plan.slot_bytes <= plan.device_free_bytes
    assert plan.mirror_bytes + plan.host_buffer_bytes <= plan.host_free_bytes <= ram.available - 4 * GIB
    return plan


@pytest.mark.parametrize(
    ("own_context", "free_mib", "options", "context", "kv"),
    [
        # The tiny model's KV cache takes 128 MiB at 131,072 tokens in fp16, and 66 MiB in int8.
        (512, 999, {}, 512, "fp16"),
        (40_000, 999, {}, 40_000, "fp16"),
        (1_000_000, 4000, {}, 1_000_000, "fp16"),
        (1_000_000, 400, {}, 262_144, "fp16"),
        (1_000_000, 200, {}, 131_072, "fp16"),
        (1_000_000, 100, {}, 131_072, "int8"),
        (1_000_000, 100, {"kv": "fp16"}, 65_536, "fp16"),
        (1_000_000, 30, {}, 32_768, "int8"),
        (200_000, 150, {"auto_context": False}, 200_000, "int8"),
    ],
)
def test_the_context_and_kv_type_follow_the_budget(tiny_gguf, own_context, free_mib, options, context, kv):
    buffers = planned(tiny_gguf, MemoryBudget("card", GIB, GIB), 4096, prefill=64).scratch_bytes
    plan = planned(
        tiny_gguf, MemoryBudget("card", buffers + free_mib * MIB, GIB), own_context, prefill=64, **options
    )
    assert (plan.max_context, plan.kv, plan.expert_slots) == (context, kv, 16)


def test_a_refusal_has_the_numbers_of_the_smallest_candidate(tiny_gguf):
    with pytest.raises(OptionError, match=r"card has 1 MiB free, .* 2 MiB for 4096 tokens"):
        planned(tiny_gguf, MemoryBudget("card", MIB, GIB), 1_000_000, prefill=64)


def test_coder_fits_an_a770_with_30_gb_under_upstreams_settings(iq3_s):
    settings = {"auto_context": False, "kv": "int8", "vram_reserve_mib": 1200, "prefill_borrow": True}
    settings |= {"resident_experts": True, "kv_resident": 20_480, "adapt_every": 8}
    plan = flash_next(iq3_s(256), 16, 30, 131_072, **settings)
    assert (plan.resident_experts, plan.kv_resident) == (True, 20_480)
    assert (plan.max_context, plan.kv, plan.experts, plan.experts_on_disk) == (131_072, "int8", 12_288, 0)
    assert plan.expert_slots > plan.experts // 4
    assert plan.lent_slots > 0


def test_the_full_model_on_a_12_gb_card_with_64_gb_needs_no_flag_and_no_disk(iq3_s):
    plan = flash_next(iq3_s(512), 12, 64)
    assert (plan.max_context, plan.kv, plan.experts, plan.experts_on_disk) == (131_072, "int8", 24_576, 0)
    assert plan.expert_slots > 2 * 48 * 10  # twice what a token uses


def test_memory_that_a_fixed_expert_cache_leaves_goes_to_longer_chunks(tmp_path):
    path = hollow(tmp_path, "Q2_0")
    roomy = flash_next(path, 32, 64, expert_cache=6144)
    assert (roomy.prefill, roomy.expert_slots, roomy.lent_slots, roomy.experts_on_disk) == (8192, 6144, 0, 0)

    # Without that setting, the slots take all that the usual chunks leave, and keep it when they are fixed.
    settings = {"auto_context": False, "kv": "int8", "prefill_borrow": False}
    full = flash_next(path, 16, 64, 32_768, **settings)
    fixed = flash_next(path, 16, 64, 32_768, expert_cache=full.expert_slots, **settings)
    assert (full.prefill, fixed.prefill, fixed.expert_slots) == (2048, 2048, full.expert_slots)


def test_a_small_card_gives_up_context_rather_than_all_its_slots(tmp_path):
    plan = flash_next(hollow(tmp_path, "Q2_0"), 8, 32)
    assert 4096 < plan.max_context < 131_072
    assert plan.expert_slots > 48 * 10
