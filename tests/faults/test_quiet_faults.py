"""Memory, reads, results and builds that are not what they seem."""

import re
from contextlib import aclosing

import pytest

import strata
from tests.support import commands
from tests.support.engines import eventually
from tests.support.faulty_engines import PREFILL, PROMPT, SMALL_CACHE, sample, sample_until_error

pytestmark = pytest.mark.long


async def test_refused_memory_gets_a_fresh_process_and_then_a_smaller_plan(moe, incidents):
    """The first is refused when it is allocated, and the second at its first use."""
    info = await moe.survive("no-alloc@0,no-memory@0", restarts=2, expert_cache=16)
    refused, unusable = incidents()
    assert "cannot allocate" in refused["message"]
    assert refused["state"] == unusable["state"] == "loading"
    assert unusable["memory"]["plan"]["expert_slots"] == info.memory.experts > info.memory.expert_slots


async def test_a_plan_that_cannot_shrink_is_tried_again(moe, caplog):
    """With one sequence the KV pool is one context, and so cannot shrink either."""
    info = await moe.survive("no-alloc@0,no-alloc@0", restarts=2, parallel=1)
    assert info.memory.expert_slots == info.memory.experts
    assert "no smaller plan fits" in caplog.text


async def test_a_device_that_becomes_slow_gets_a_warning_and_no_restart(moe, caplog):
    """The pace is judged in blocks of 16 steps, of which the fifth is slow."""
    expected = await moe.expected(count=82)
    async with moe.open("slow@68") as engine:
        assert await sample(engine, count=82) == expected
        assert engine.status.restarts == 0
    assert len(re.findall(r"decode has become \d+ times slower", caplog.text)) == 1


async def test_pages_that_alias_are_found_before_the_model_is_loaded(moe, incidents):
    await moe.survive("alias@0", "sim:b70", restarts=1)
    (report,) = incidents()
    assert report["state"] == "loading"
    assert "did not keep what a kernel wrote to it" in report["message"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [("no-kernels", "nothing that they write arrives"), ("no-compiler", "install libigc2 and libigdfcl2")],
)
async def test_a_card_that_cannot_compute_is_refused_without_a_second_try(moe, incidents, fault, message):
    """A second worker would meet no fault, and serve."""
    with pytest.raises(strata.DeviceUnusableError, match=message):
        async with moe.open(f"{fault}@0", "sim:b70"):
            pass
    assert incidents() == []


@pytest.mark.parametrize(
    ("fault", "warning", "restarts"),
    [("no-direct@0", "refuses O_DIRECT", 0), ("no-import@0*", "the driver will not import", 1)],
)
async def test_reads_take_a_slower_way_and_say_so_once(moe, caplog, incidents, fault, warning, restarts):
    await moe.expected()
    caplog.clear()
    await moe.survive(fault, restarts=restarts, **SMALL_CACHE)
    assert (caplog.text.count(warning), incidents()) == (1, [])


async def test_a_failed_read_fails_its_request_and_a_short_one_is_finished(moe):
    """tests/engine/workers/test_disk_faults.py has the read that ends after its request was cancelled."""
    expected = await moe.expected()
    async with moe.open("eio@6,short-read@0", **SMALL_CACHE) as engine:
        tokens, error = await sample_until_error(engine)
        assert isinstance(error, strata.ModelError)
        assert str(error) == f"cannot read {moe.path}: Input/output error"
        assert len(tokens) >= 3
        assert tokens == expected[: len(tokens)]
        assert await sample(engine) == expected
        assert engine.status.restarts == 1


@pytest.mark.parametrize("seed", ["1", "2", "3"])
async def test_every_legal_order_of_commands_gives_the_same_bits(moe, monkeypatch, seed):
    await moe.expected("sim:b70")
    monkeypatch.setenv("STRATA_SIM_SEED", seed)
    await moe.survive("", "sim:b70", restarts=0, adapt_every=1, **SMALL_CACHE)


async def test_allocations_that_lie_side_by_side_give_the_same_bits(moe, monkeypatch):
    await moe.expected("sim:b70")
    monkeypatch.setenv("STRATA_SIM_POOLS", "1")
    await moe.survive("", "sim:b70", restarts=0, adapt_every=1, **SMALL_CACHE)


async def test_work_in_flight_keeps_its_buffers_when_its_client_leaves(moe):
    """The impersonated card would refuse to let them be reused, which would cost a restart."""
    expected = await moe.expected("sim:b70")
    # Only whole chunks are shared with PROMPT, so its bits do not depend on how far this one gets.
    abandoned = PROMPT[: 2 * PREFILL] + PROMPT[::-1]
    async with moe.open("", "sim:b70", adapt_every=1, **SMALL_CACHE) as engine:
        for events in (1, 4):  # in the prompt, and in decode
            async with aclosing(engine.generate(abandoned, ignore_eos=True)) as stream:
                for _ in range(events):
                    await anext(stream)
                await eventually(lambda: engine.status.seconds_without_progress > 0)
            assert await sample(engine) == expected
        assert engine.status.restarts == 0


async def test_logits_and_routes_are_checked_before_they_are_used(moe, incidents):
    await moe.survive("nan@6,bad-route@8", restarts=2, **SMALL_CACHE)
    logits, route = incidents()
    assert "the logits at position 42 are not finite" in logits["message"]
    assert "chose an expert that does not exist" in route["message"]


async def test_a_failed_build_shows_its_log_and_a_slow_one_is_no_stall(moe, incidents):
    """The slow one takes 3 s."""
    await moe.survive("bad-build@0,slow-build@0", window_timeout=2, restarts=1)
    (report,) = incidents()
    assert "error: injected" in report["message"]


@pytest.mark.verify  # it is another driver, for which every kernel is built anew
@pytest.mark.timeout(900)
async def test_a_wrong_fast_kernel_gives_way_to_plain_ones(moe, caplog):
    expected = await moe.expected("sim:b70")
    async with moe.open("wrong-kernel@0", "sim:b70") as engine:
        assert [token.id for token in await sample(engine)] == [token.id for token in expected]
        assert not any("matmul_fused" in kernel for kernel in engine.info.kernels)
        assert engine.status.restarts == 0
    assert "matmul_fused.q8_0/gated gives wrong results" in caplog.text


async def test_a_card_without_a_copy_engine_still_moves_experts(moe):
    """tests/ze/test_discovery.py has the old loader, the render node and the integrated GPU."""
    await moe.survive("no-copy-engine@0", "sim:b70", restarts=0, adapt_every=1, **SMALL_CACHE)


def test_a_loader_that_is_missing_gets_one_line_with_the_remedy(moe, monkeypatch, tmp_path):
    monkeypatch.setenv("STRATA_ZE_LOADER", str(tmp_path / "libze_loader.so"))
    result = commands.run(commands.STRATA_SERVE, moe.path, "--device", "gpu", "--plan")
    assert result.returncode == 1
    assert re.fullmatch(
        r"strata-serve: error: no Level Zero loader .*correct STRATA_ZE_LOADER\n", result.stderr
    )
