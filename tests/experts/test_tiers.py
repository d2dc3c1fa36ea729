"""Where experts lie, and when their copies end, must not change a bit of an answer."""

import errno
import os
import random
import time
from dataclasses import replace
from functools import partial

import pytest

from strata import ModelError, WindowTimeoutError
from strata.experts.disk_loader import DiskLoader
from strata.experts.read_ahead import ReadAheadPolicy
from strata.linux import aio
from strata.worker.execution import loading
from strata.worker.messages import Segment, Window
from tests.support import tiny_model
from tests.support.devices import DEVICES
from tests.support.late_copies import delay_copies
from tests.support.local_runner import local_runner

PROMPT = random.Random(4).choices(range(tiny_model.VOCABULARY), k=85)
EXPERTS = tiny_model.LAYERS * tiny_model.EXPERTS
STEPS = 30
SAMPLING = {"temperature": 1.0, "seed": 5}
PREFILL = 40  # the last chunk is too short for its experts to be sent ahead
WITH_COPY_QUEUES = [name for name in DEVICES if name != "cpu"]

# Slots on the device and in the mirror, and other options.
MIXES = [
    (1, 0, {}),
    (1, 1, {}),
    (1, EXPERTS, {}),
    (4, 0, {"prefill_borrow": True}),
    (4, 5, {"adapt_every": 1}),
    (6, 6, {"adapt_every": 1, "prefill_borrow": True}),
    (4, EXPERTS - 4, {}),
    (4, EXPERTS, {"adapt_every": 0}),
    (8, EXPERTS, {"adapt_every": 1, "prefill_borrow": True}),
    (EXPERTS - 1, EXPERTS, {"adapt_every": 1}),
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_model.write(tmp_path_factory.mktemp("tiers") / "model.gguf", "granitemoe", quant="Q8_0")


@pytest.fixture(params=["ring", "threads"])
def reads(request, monkeypatch):
    """Decode reads through Linux's asynchronous I/O, or on threads where that is refused."""

    def refuse():
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    if request.param == "threads":
        monkeypatch.setattr(aio, "io_setup", refuse)


def disturb_ring(monkeypatch, change):
    """Has `change` turn each result of the ring into another, or into None to hold it back for now."""
    ended, held = aio.ReadRing.ended, []

    def disturbed(ring, seconds):
        results = [(tag, result, change(result)) for tag, result in [*held, *ended(ring, seconds)]]
        held[:] = [(tag, result) for tag, result, changed in results if changed is None]
        return [(tag, changed) for tag, _, changed in results if changed is not None]

    monkeypatch.setattr(aio.ReadRing, "ended", disturbed)


_expected = {}


async def expected(path, device):
    if device not in _expected:
        async with local_runner(path, device, prefill=PREFILL) as local:
            _expected[device] = await local.answer(PROMPT, STEPS, **SAMPLING)
            assert local.total("vram") == (STEPS - 1) * tiny_model.LAYERS * tiny_model.CHOSEN
        assert len({choice.token for choice in _expected[device]}) > 10
    return _expected[device]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("slots", "mirror", "options"), MIXES)
async def test_every_mix_gives_the_bits_of_a_full_cache(path, device, slots, mirror, options):
    async with local_runner(
        path, device, prefill=PREFILL, expert_cache=slots, mirror=mirror, **options
    ) as local:
        assert local.plan.slots == slots
        assert bool(local.plan.lent_slots) == options.get("prefill_borrow", False)
        for _ in range(2):
            assert await local.answer(PROMPT, STEPS, **SAMPLING) == await expected(path, device)
    vram, ram, disk = (local.total(tier) for tier in ("vram", "ram", "disk"))
    assert vram + ram + disk == 2 * (STEPS - 1) * tiny_model.LAYERS * tiny_model.CHOSEN
    assert bool(disk) == bool(local.plan.on_disk) == (slots + mirror < EXPERTS)
    assert bool(ram) == (mirror > 1) or slots == EXPERTS - 1  # the next miss takes a lone slot
    (size,) = local.plan.pools
    assert local.total("disk_bytes") >= disk * size
    assert local.total("link_bytes") >= (ram + disk * (device != "cpu")) * size
    assert local.total("read_ahead_used") <= min(disk, local.total("read_ahead"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mirror", [0, 5])
async def test_reads_ahead_may_be_late_or_wrong(path, device, mirror, reads, monkeypatch):
    wanted, preadv, rng = await expected(path, device), os.preadv, random.Random(2)
    monkeypatch.setattr(loading, "ReadAheadPolicy", partial(ReadAheadPolicy, least_precision=0))
    async with local_runner(path, device, prefill=PREFILL, expert_cache=5, mirror=mirror) as local:
        monkeypatch.setattr(os, "preadv", lambda *given: time.sleep(rng.choice([0, 0.01])) or preadv(*given))
        disturb_ring(monkeypatch, lambda result: rng.choice([result, None, None]))
        assert await local.answer(PROMPT, STEPS, **SAMPLING) == wanted
    assert 0 < local.total("read_ahead_used") < local.total("read_ahead")
    (size,) = local.plan.pools
    reads = local.total("disk") + local.total("read_ahead") - local.total("read_ahead_used")
    assert local.total("disk_bytes") == reads * size


@pytest.mark.parametrize("device", WITH_COPY_QUEUES)
@pytest.mark.parametrize("copies", ["on the compute queue", "delayed"])
@pytest.mark.parametrize("mirror", [6, EXPERTS])
async def test_copies_may_be_late_or_lack_a_queue(path, device, copies, mirror, monkeypatch):
    wanted, rng = await expected(path, device), random.Random(1)
    if copies == "delayed":
        delay_copies(monkeypatch, lambda: rng.choice([0, 0, 0.003, 0.03]))
    else:
        monkeypatch.setenv("STRATA_COPY_ENGINE", "0")
    options = {"expert_cache": 6, "mirror": mirror, "adapt_every": 1, "prefill_borrow": True}
    async with local_runner(path, device, prefill=PREFILL, **options) as local:
        assert (local.device.copy is local.device.compute) == (copies != "delayed")
        for _ in range(2):
            assert await local.answer(PROMPT, STEPS, **SAMPLING) == wanted


@pytest.mark.parametrize("device", WITH_COPY_QUEUES)
async def test_moves_never_hold_up_a_step_and_have_a_deadline(path, device, monkeypatch):
    wanted = await expected(path, device)
    options = {"expert_cache": 6, "mirror": EXPERTS, "prefill_borrow": True, "window_timeout": 2.0}
    async with local_runner(path, device, prefill=PREFILL, **options) as local:
        delay_copies(monkeypatch, lambda: 1e9 if len(local.traffic[True]) > len(PROMPT) // PREFILL else 0)
        assert await local.answer(PROMPT, 4, **SAMPLING) == wanted[:4]
        with pytest.raises(WindowTimeoutError, match="'expert moves' on the copy queue"):
            await local.answer(PROMPT, 1)


@pytest.mark.parametrize("mirror", [0, EXPERTS])
async def test_windows_that_are_concluded_late_keep_their_traffic_and_their_uses(path, mirror):
    async def run(late):
        async with local_runner(path, DEVICES[0], expert_cache=4, mirror=mirror, adapt_every=0) as local:
            windows = [Window(True, [Segment(0, 0, PROMPT[:9], 0, [0])], [])]
            windows += [
                Window(False, [Segment(0, at, [PROMPT[at]], 0, [])], [], closing=True) for at in (9, 10)
            ]
            outcomes, outputs = [], []
            for window in windows:
                outcomes.append(await local.runner.run(window, lambda: None))
                if not late:
                    local.runner.conclude(outcomes.pop(), outputs.append)
            for outcome in outcomes:
                local.runner.conclude(outcome, outputs.append)
        return [replace(output.traffic, stalled_seconds=0, disk_seconds=0) for output in outputs], outputs[
            -1
        ].uses

    assert await run(late=True) == await run(late=False)


@pytest.mark.parametrize("mirror", [0, 5, EXPERTS])
async def test_a_chunk_sends_each_absent_expert_once(path, mirror):
    async with local_runner(path, DEVICES[0], prefill=PREFILL, expert_cache=4, mirror=mirror) as local:
        await local.answer([*PROMPT[:80], *PROMPT[:9]], 1)
    (size,) = local.plan.pools
    *ahead, short = local.traffic[True]
    assert [traffic.link_bytes for traffic in ahead] == [(EXPERTS - 4) * size] * 2
    assert [traffic.disk_bytes for traffic in ahead] == [local.plan.on_disk * size] * 2
    assert 0 < short.link_bytes == (short.ram + short.disk) * size


@pytest.mark.parametrize(("tokens", "sends_all"), [(PREFILL - 1, False), (PREFILL, True)])
async def test_only_a_chunk_with_many_choices_sends_experts_that_it_may_not_choose(path, tokens, sends_all):
    async with local_runner(path, DEVICES[0], prefill=PREFILL, expert_cache=4, mirror=EXPERTS) as local:
        await local.answer([7] * tokens, 1)
    (size,), (traffic,) = local.plan.pools, local.traffic[True]
    assert traffic.ram < EXPERTS - 4
    assert traffic.link_bytes == (EXPERTS - 4 if sends_all else traffic.ram) * size


@pytest.mark.parametrize("device", WITH_COPY_QUEUES)
async def test_reads_ahead_of_a_layer_never_queue_behind_the_one_before(path, device, monkeypatch):
    async with local_runner(path, device, prefill=PREFILL, expert_cache=4, mirror=0) as local:
        queue, idle = local.device.compute, []
        submit = queue.submit

        def note(lists):
            if lists[0].name == "pack":
                idle.append(queue.idle())
            return submit(lists)

        monkeypatch.setattr(queue, "submit", note)
        await local.answer(PROMPT[: 2 * PREFILL], 1)
    assert idle == [True] * 2 * tiny_model.LAYERS


@pytest.mark.parametrize("device", DEVICES)
async def test_a_layer_may_be_packed_in_many_lists_and_runs(path, device, monkeypatch):
    wanted = await expected(path, device)
    async with local_runner(path, device, prefill=PREFILL, expert_cache=1, mirror=1) as local:
        monkeypatch.setattr("strata.experts.upload.MOST_PIECES", 7)
        monkeypatch.setattr("strata.experts.upload.joined", lambda *sides: list(zip(*sides, strict=True)))
        assert await local.answer(PROMPT, STEPS, **SAMPLING) == wanted


async def test_memory_need_not_be_importable(path, monkeypatch):
    wanted = await expected(path, DEVICES[0])
    monkeypatch.setattr("strata.bridge.calls.devices.EXTENSIONS", [])
    async with local_runner(path, DEVICES[0], prefill=PREFILL, expert_cache=4, mirror=5) as local:
        assert await local.answer(PROMPT, STEPS, **SAMPLING) == wanted


@pytest.mark.parametrize("mirror", [0, 5])
async def test_short_reads_are_completed(path, mirror, reads, monkeypatch):
    wanted, preadv = await expected(path, DEVICES[0]), os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, views, offset: preadv(file, [views[0][:4096]], offset))
    disturb_ring(monkeypatch, lambda result: 512)
    async with local_runner(path, DEVICES[0], prefill=PREFILL, expert_cache=2, mirror=mirror) as local:
        assert await local.answer(PROMPT, STEPS, **SAMPLING) == wanted


async def test_a_read_that_never_ends_has_a_deadline(path, monkeypatch):
    async with local_runner(path, DEVICES[0], expert_cache=1, mirror=1, read_deadline=0.5) as local:
        disturb_ring(monkeypatch, lambda result: None)
        with pytest.raises(ModelError, match=r"took more than 0\.5 s; check the disk"):
            await local.answer(PROMPT, STEPS)


@pytest.mark.parametrize("mirror", [0, 5])
async def test_a_layer_may_need_more_experts_than_there_are_landings(path, mirror, monkeypatch):
    windows = [PROMPT[start : start + 8] for start in range(30, 70, 8)]
    async with local_runner(path, DEVICES[0]) as local:
        wanted = await local.decode(PROMPT[:30], windows)
    monkeypatch.setattr(loading, "DiskLoader", partial(DiskLoader, landings_bytes=0))
    monkeypatch.setattr(loading, "ReadAheadPolicy", partial(ReadAheadPolicy, least_precision=0))
    async with local_runner(path, DEVICES[0], expert_cache=3, mirror=mirror) as local:
        assert await local.decode(PROMPT[:30], windows) == wanted


def leaves(error):
    if not isinstance(error, ExceptionGroup):
        return [error]
    return [leaf for inner in error.exceptions for leaf in leaves(inner)]


@pytest.mark.parametrize("phase", ["prompt", "decode"])
@pytest.mark.parametrize(
    ("fault", "words"), [("EIO", ["Input/output error"]), ("cut", ["download it again", "has changed"])]
)
async def test_a_failed_read_ends_the_window_with_no_token(
    path, tmp_path, phase, fault, words, reads, monkeypatch
):
    copy, preadv = tmp_path / "model.gguf", os.preadv
    copy.write_bytes(path.read_bytes())
    async with local_runner(copy, DEVICES[0], prefill=PREFILL, expert_cache=1, mirror=1) as local:

        def fails():
            is_due = phase == "prompt" or len(local.traffic[False]) >= 3
            if is_due and fault == "cut":
                os.truncate(copy, 8192)
            return is_due and fault == "EIO"

        def read(*arguments):
            if fails():
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return preadv(*arguments)

        monkeypatch.setattr(os, "preadv", read)
        disturb_ring(monkeypatch, lambda result: -errno.EIO if fails() else result)
        with pytest.raises((ExceptionGroup, ModelError)) as caught:
            await local.answer(PROMPT, STEPS, **SAMPLING)
    assert all(isinstance(error, ModelError) for error in leaves(caught.value))
    assert all(any(each in str(error) for each in words) for error in leaves(caught.value))
    assert [len(local.traffic[prompt]) for prompt in (True, False)] == (
        [0, 0] if phase == "prompt" else [3, 3]
    )
