"""A layer split over scripted workers. The first worker that is started only surveys the machine."""

import pytest

import strata
from strata import Engine
from strata.engine.workers.client import Worker
from tests.support.engines import children, collect, eventually, ids, open_descriptors
from tests.support.scripted_worker import Script

pytestmark = pytest.mark.long

COUNT = list(range(20, 40))
TWO_CARDS = {"device": "gpu:0,gpu:1", "prefill": 16}


def stages(workers):
    return sorted(
        (launch for launch in workers.loads() if launch.stage), key=lambda launch: launch.stage.first
    )


@pytest.mark.parametrize(("stage", "window"), [(0, 2), (1, 1), (0, 5), (1, 5)])
async def test_a_fault_in_one_stage_rolls_all_back(tiny_gguf, workers, incidents, stage, window):
    faulty = Script(tokens=COUNT, fault="exit", at=window, stage=stage)
    workers.rewrite(Script(), faulty, faulty, Script(tokens=COUNT))
    prompt = list(range(100, 140))
    async with Engine.open(tiny_gguf, conversation_cache_mib=0, **TWO_CARDS) as engine:
        descriptors = open_descriptors()
        events = await collect(engine.generate(prompt, max_tokens=8, prompt_logprobs=True))
        assert [event.id for event in events[1:-1]] == prompt + COUNT[:8]
        assert (engine.status.restarts, open_descriptors()) == (1, descriptors)
        assert children() & set(workers.pids()) == set(workers.pids()[3:])
    first, last = sorted(
        map(workers.windows, workers.pids()[3:]), key=lambda seen: any(each.samples for each in seen)
    )
    assert [each.segments for each in first] == [each.segments for each in last]
    assert [token for each in first for token in each.segments[0].tokens] == prompt + COUNT[:7]
    assert not any(each.samples or each.lease for each in first)
    assert not any(each.lease for each in last if each.prompt) and any(each.lease for each in last)
    (report,) = incidents()
    assert report["message"].startswith(f"layers {stage} to {stage}: window {window + 1}, ")
    assert report["layer"] == stage


async def test_each_stage_parks_its_part_of_a_conversation_in_a_memory_of_its_own(tiny_gguf, workers):
    async with Engine.open(tiny_gguf, **TWO_CARDS) as engine:
        for length, cached in (70, 0), (40, 39), (70, 69):  # the second spoils the first page on the cards
            assert (await collect(engine.generate([1] * length, max_tokens=1)))[-1].cached_tokens == cached
    first, last = (workers.transfers(pid)[:3] for pid in workers.pids()[1:])
    assert first == last
    assert [transfer.restore for transfer in first] == [False, False, True]
    assert len({launch.parking for launch in stages(workers)} - {None}) == 2


async def test_the_first_card_reads_a_chunk_while_the_second_reads_the_one_before(tiny_gguf, workers):
    workers.rewrite(Script(fault="hold", stage=1))
    async with Engine.open(tiny_gguf, **TWO_CARDS) as engine:
        await anext(stream := engine.generate([1] * 40, max_tokens=1))
        await eventually(lambda: sorted(each.segments[0].start for each in workers.windows()) == [0, 0, 16])
        workers.release()
        assert ids(await collect(stream)) == [7]
        assert engine.info.device == "scripted + scripted"


async def test_stages_that_choose_differently_all_get_the_least(tiny_gguf, workers, monkeypatch):
    spawn = Worker.spawn

    async def spawn_in_turn(*arguments):
        started = len(workers.pids())
        worker = await spawn(*arguments)
        await eventually(lambda: len(workers.pids()) > started)
        return worker

    monkeypatch.setattr(Worker, "spawn", spawn_in_turn)
    workers.rewrite(Script(), Script(context=256, kv="int8", prefill=32), Script(prefill=8), Script())
    async with Engine.open(tiny_gguf, device="gpu:0,gpu:1") as engine:
        plans = engine.info.memory.stages
        assert [(plan.max_context, plan.kv, plan.prefill) for plan in plans] == [(256, "int8", 8)] * 2
        assert engine.status.restarts == 0


async def test_stages_that_share_a_card_are_warned_about(tiny_gguf, workers, caplog):
    await Engine.plan(tiny_gguf, device="gpu:0", layer_split=1)
    assert [message for message in caplog.messages if "share" in message] == [
        "2 stages share gpu:0, which is slower than no split; list a device for each with commas"
    ]
    assert [launch.device for launch in stages(workers)] == ["gpu:0"] * 2


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"layer_split": 2}, "last layer is 1, so no stage can begin at 2"),
        ({"layer_split": 1, "device": "gpu:0,gpu:1,gpu:2"}, "3 devices are listed for 2 stages"),
    ],
)
async def test_a_split_that_does_not_suit_loads_nothing(tiny_gguf, workers, options, complaint):
    with pytest.raises(strata.OptionError, match=complaint):
        async with Engine.open(tiny_gguf, **options):
            pass
    assert stages(workers) == []


async def test_a_save_counts_only_once_the_slowest_stage_has_ended_it(tiny_gguf, workers):
    workers.rewrite(Script(lag=4, stage=0))
    async with Engine.open(tiny_gguf, **TWO_CARDS) as engine:
        await collect(engine.generate([1] * 40, max_tokens=1))
        await eventually(lambda: engine.activity.parked)
    for pid in workers.pids()[1:]:
        assert [window.kind for window in workers.all_windows(pid)] == ["prompt"] * 3 + ["transfer"] * 5
