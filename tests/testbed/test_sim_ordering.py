"""The impersonated cards refuse races and early reuse, which Intel's driver leaves undefined."""

import ctypes

import pytest

from strata._errors import DeviceLostError
from strata._paths import SPIRV_DIR
from strata.bridge.reflect import Reflection
from strata.ops.manifest import MANIFEST
from strata.testbed.sim import replay
from strata.ze import bindings as ze
from strata.ze.api import new
from strata.ze.events import Event, ProgressEvent
from tests.bridge.workbench import DEADLINE, ONE, WORDS, Workbench, refused
from tests.support.engines import eventually

IN_FLIGHT = "while it is in flight; wait for the fence first"


@pytest.fixture(params=["sim:a770", "sim:b70"])
def bench(request):
    return Workbench(request.param)


EARLY = {
    "resubmit the list": lambda bench, commands: bench.compute.submit([commands]),
    "reset the list": lambda bench, commands: commands.reset(),
    "destroy the list": lambda bench, commands: commands.destroy(),
    "free its memory": lambda bench, commands: bench.device.free(bench.x),
    "reset its event": lambda bench, commands: bench.event.reset(),
}


@pytest.mark.parametrize("action", EARLY.values(), ids=EARLY)
async def test_what_is_in_flight_must_be_left_alone_until_the_fence(bench, action):
    signal = [] if action is EARLY["resubmit the list"] else [("barrier", bench.event)]
    commands = bench.record(bench.increment(bench.x), *signal)
    submission = bench.compute.submit([commands])
    with refused(IN_FLIGHT):
        action(bench, commands)
    await submission.wait(DEADLINE)
    action(bench, commands)


def test_a_module_in_flight_cannot_be_destroyed(bench):
    bench.submit(bench.increment(bench.x))
    with refused(f"a module is destroyed {IN_FLIGHT}"):
        bench.basic.destroy()


def test_one_submission_cannot_hold_a_list_twice(bench):
    with refused(IN_FLIGHT):
        bench.compute.submit([bench.record()] * 2)


async def test_a_list_that_names_freed_memory_cannot_be_replayed(bench):
    commands = bench.record(bench.increment(bench.x))
    await bench.compute.submit([commands]).wait(DEADLINE)
    bench.device.free(bench.x)
    bench.device.alloc(4 * WORDS, "perhaps at the same address")
    with refused("names 64 bytes of freed memory"):
        bench.compute.submit([commands])


def test_a_list_that_names_a_destroyed_module_cannot_be_replayed(bench):
    commands = bench.record(bench.increment(bench.x))
    bench.basic.destroy()
    with refused("names a destroyed event or module"):
        bench.compute.submit([commands])


def scale(bench, out, source):
    return "launch", bench.basic.kernel("scale"), ONE, WORDS, [out, source, 1.0, 0]


HAZARDS = {
    "read after write": lambda b: (b.increment(b.x), scale(b, b.y, b.x)),
    "write after read": lambda b: (scale(b, b.y, b.x), b.increment(b.x)),
    "write after write": lambda b: (("fill", b.x), b.increment(b.x)),
    "one shared byte": lambda b: (("fill", b.x.slice(0, 9)), ("copy", b.y, b.x.slice(8, 8))),
}


@pytest.mark.parametrize("pair", HAZARDS.values(), ids=HAZARDS)
async def test_a_hazard_within_a_list_needs_a_barrier(bench, pair):
    first, second = pair(bench)
    with refused(r"hazard on 'x' at offset \d+: .*; put a barrier between them"):
        bench.record(first, second)
    await bench.run(first, ("barrier",), second)


async def test_shared_reads_and_disjoint_writes_need_none(bench):
    await bench.run(scale(bench, bench.y, bench.x), scale(bench, bench.host, bench.x))
    await bench.run(("fill", bench.host.slice(0, 4), 1), ("fill", bench.host.slice(4, 4), 2))
    assert bench.words[:2].tolist() == [0x01010101, 0x02020202]


async def test_two_lists_on_one_queue_may_overlap(bench):
    bench.submit(bench.increment(bench.host))
    with refused("hazard on 'host'"):
        bench.submit(bench.increment(bench.host))
    await bench.run(("barrier",), bench.increment(bench.host))
    assert bench.words[0] == 2


async def test_only_an_event_or_a_fence_orders_two_queues(bench):
    bench.submit(("fill", bench.x, 1), ("barrier", bench.event), on=bench.copy)
    with refused("hazard on 'x'"):
        bench.submit(("barrier",), ("copy", bench.host, bench.x))
    await bench.run(("wait", bench.event), ("copy", bench.host, bench.x))
    assert bench.words[0] == 0x01010101
    await bench.run(("fill", bench.x, 2), on=bench.copy)
    await bench.run(("copy", bench.host, bench.x))
    assert bench.words[0] == 0x02020202


def test_an_event_orders_only_what_came_before_its_barrier(bench):
    bench.submit(("barrier", bench.event), ("fill", bench.x), on=bench.copy)
    with refused("hazard on 'x'"):
        bench.submit(("wait", bench.event), bench.increment(bench.x))


def test_a_wait_is_not_a_barrier(bench):
    bench.submit(("barrier", bench.event), on=bench.copy)
    with refused("hazard on 'x'"):
        bench.submit(bench.increment(bench.x), ("wait", bench.event), bench.increment(bench.x))


async def test_the_host_must_not_write_the_source_of_a_pending_copy(bench):
    submission = bench.submit(("copy", bench.x, bench.host.slice(8, 8)), on=bench.copy)
    bench.words[0] = 1  # outside the source
    await submission.wait(DEADLINE)
    submission = bench.submit(("copy", bench.x, bench.host.slice(8, 8)), on=bench.copy)
    bench.words[2] = 1
    with refused("the host wrote to 'host' while a copy from its offset 8 was pending"):
        await submission.wait(DEADLINE)


async def test_an_event_cannot_be_signalled_again_without_a_reset(bench):
    await bench.run(("barrier", bench.event))
    with refused("signalled again without a reset"):
        bench.submit(("barrier", bench.event))


async def test_an_event_cannot_be_reset_before_its_waiter_has_passed(bench):
    await bench.run(("barrier", bench.event), on=bench.copy)
    bench.submit(("wait", bench.event))
    with refused(IN_FLIGHT):
        bench.event.reset()


def test_a_wait_needs_a_submitted_producer(bench):
    bench.record(("barrier", bench.event), on=bench.copy)
    with refused("no submitted producer"):
        bench.submit(("wait", bench.event))


async def test_a_fence_is_reset_neither_early_nor_never(bench):
    api, queue = bench.api, bench.compute._handle
    fence = api.create(api.zeFenceCreate, queue, new(ze.ze_fence_desc_t))
    lists = ctypes.c_void_p(bench.record().handle)
    api.zeCommandQueueExecuteCommandLists(queue, 1, lists, fence)
    with refused(f"a fence is reset or destroyed {IN_FLIGHT}"):
        api.zeFenceReset(fence)
    await eventually(lambda: api.zeFenceQueryStatus(fence))
    with refused("the fence is reused without a reset"):
        api.zeCommandQueueExecuteCommandLists(queue, 1, lists, fence)


async def test_a_host_read_is_stale_until_a_fence_or_an_event_is_seen(bench):
    bench.submit(bench.increment(bench.host), ("barrier", bench.event))
    await bench.run(("fill", bench.x), on=bench.copy)  # time passes, and another queue's fence is seen
    assert bench.words[0] == 0
    await eventually(bench.event.signalled)
    assert bench.words[0] == 1


def event_with(bench, pool_flags, scope):
    api, desc = bench.api, new(ze.ze_event_pool_desc_t, flags=pool_flags, count=1)
    pool = api.create(api.zeEventPoolCreate, bench.context, desc, 0, None)
    return Event(api, api.create(api.zeEventCreate, pool, new(ze.ze_event_desc_t, signal=scope)))


def test_an_event_must_have_the_scope_of_whoever_relies_on_it(bench):
    visible = ze.ZE_EVENT_POOL_FLAG_HOST_VISIBLE
    with refused("pool is not HOST_VISIBLE"):
        event_with(bench, 0, ze.ZE_EVENT_SCOPE_FLAG_HOST).signalled()
    with refused("waits for an event without DEVICE or HOST scope"):
        bench.record(("wait", event_with(bench, visible, 0)))


async def test_an_event_without_host_scope_shows_progress_and_proves_nothing(bench):
    (event,) = bench.device.new_events(1, ProgressEvent)
    submission = bench.submit(("fill", bench.x), ("barrier", event))
    with refused(IN_FLIGHT):
        event.reset()
    await eventually(event.signalled)
    event.reset()
    with refused(IN_FLIGHT):
        bench.device.free(bench.x)
    with refused("hazard"):
        bench.submit(("copy", bench.y, bench.x), on=bench.copy)
    await submission.wait(DEADLINE)
    bench.device.free(bench.x)


async def test_in_order_lists_need_no_barriers(bench, monkeypatch):
    with refused("hazard"):
        bench.record(bench.increment(bench.host), bench.increment(bench.host))
    monkeypatch.setenv("STRATA_IN_ORDER_LISTS", "1")
    bench = Workbench(bench.spec)
    await bench.run(bench.increment(bench.host), bench.increment(bench.host), ("copy", bench.x, bench.host))
    assert bench.words[0] == 2


async def test_a_lost_card_is_silent_until_asked_and_then_takes_no_work(bench, monkeypatch):
    def fail(*_):
        raise RuntimeError("the engine was reset")

    # The card shuffles each list just before it starts it.
    monkeypatch.setattr(replay.OpenClRecording, "shuffle", lambda self, _: self.steps.insert(0, (fail, ())))
    spare = bench.record(on=bench.copy)
    submission = bench.submit(("barrier", bench.event))
    (fence,) = bench.compute._in_flight.values()
    with pytest.raises(DeviceLostError, match=r"zeDeviceGetStatus .*the engine was reset"):
        await submission.wait(DEADLINE)
    assert not bench.api.zeFenceQueryStatus(fence)
    assert not bench.event.signalled()

    bench.api.loss = None  # a caller that does not latch the loss
    for work in (
        lambda: bench.copy.submit([spare]),
        lambda: bench.device.alloc(64, "z"),
        lambda: bench.load("basic"),
    ):
        with refused("more work was asked of a device already reported lost"):
            work()


@pytest.mark.long
def test_no_input_of_a_shipped_kernel_is_taken_for_a_write():
    """Otherwise two readers of one allocation would be refused as a hazard."""
    for path in SPIRV_DIR.glob("*.spv"):
        source, *_, target = path.stem.split(".")
        if target in ("gpu", "xmx8", "xmx16"):
            kernels = MANIFEST.sources[source].targets[target].kernels
            for name, writes in Reflection(path.read_bytes()).written_parameters().items():
                roles = {
                    each.role
                    for each, written in zip(kernels[name].arguments, writes, strict=True)
                    if written
                }
                assert roles <= {"out"}, f"{path.name}: {name}"
