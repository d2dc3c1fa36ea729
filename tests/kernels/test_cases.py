"""The kernel cases: that they reach every kernel, pass with right ones and fail with wrong ones."""

import math

import numpy as np
import pytest

from strata._errors import DeviceError
from strata._paths import SPIRV_DIR
from strata.bridge.reflect import Reflection
from strata.ops.cases import cases, check
from strata.ops.cases.listing import CASES, prepare
from strata.ops.cases.verdict import Measure, exactly, verdict, within
from strata.ops.catalogue import Target
from strata.ops.kernels import Kernels, read_built
from strata.ops.manifest import MANIFEST
from strata.ze.commands import CommandList
from tests.support.devices import CARDS, DEVICES, slow_on_sims
from tests.support.rig import DEADLINE, unoptimised_rig

CHECKED_ELSEWHERE = {"memory"}  # sources that check themselves at load
CPU, CARD = Target("cpu", 2), Target("gpu", 32, 16)
# Without their results, the next kernel would follow a wild index or address.
LEADING = {
    "draft/join",
    "route/route",
    "fetch/locate",
    "fetch/fetch",
    "residency/place",
    "sliding/in_rings",
    "sliding/in_order",
    "logits/remember",
    "logits/adjust",
}
WHERE = slow_on_sims(list(dict.fromkeys([*DEVICES, *CARDS])))

rig = unoptimised_rig(WHERE)
every_case = pytest.mark.parametrize(
    ("rig", "case"),
    [
        pytest.param(*device.values, case, marks=device.marks)
        for device in WHERE
        for case in cases(CPU if device.values == ("cpu",) else CARD)
    ],
    indirect=["rig"],
    scope="module",
)


@pytest.mark.parametrize(
    "target",
    [CPU, Target("gpu", 32), Target("gpu", 32, 8), CARD],
    ids=["cpu", "gpu", "xmx8", "xmx16"],
)
def test_the_cases_launch_every_entry_point_that_the_target_can_use(target):
    built = {
        (path.stem, name)
        for shape in (target.shape, f"xmx{target.xmx}")
        for path in SPIRV_DIR.glob(f"*.{shape}.spv")
        if path.name.partition(".")[0] not in CHECKED_ELSEWHERE
        for name in Reflection(path.read_bytes()).kernels
    }
    launched = set()
    for name in cases(target):
        kernels, source = prepare(target, name).kernels, CASES[name].source
        assert {kernel.source for kernel in kernels if kernel.fast} == (
            {source} if MANIFEST.sources[source].fallback else set()
        )
        launched |= {(kernel.module, kernel.name) for kernel in kernels}
    assert launched == built


def test_a_target_has_no_case_for_a_source_that_it_distrusts():
    assert set(cases(CARD)) - set(cases(CARD.without("delta_tiled"))) == {
        f"delta_tiled{detail}" for detail in ("", " fp16", " grouped")
    }
    with pytest.raises(ValueError, match="no case 'delta_tiled'"):
        prepare(CPU, "delta_tiled")


@every_case
async def test_a_case_passes_and_fails_if_a_kernel_of_its_source_does_nothing(rig, case, monkeypatch):
    if case not in cases(rig.target):
        pytest.skip("it has no matrix engines")
    before, launch = set(rig.device._buffers), CommandList.launch
    found = await check(rig.device, rig.kernels, case, DEADLINE)
    assert found.passed, found
    assert rig.device._buffers == before

    for idle in set(prepare(rig.target, case).kernels):
        if idle.source != CASES[case].source or idle.label in LEADING:
            continue

        def unless_idle(commands, kernel, *arguments, skipped=rig.kernels[idle]):
            if kernel != skipped:
                launch(commands, kernel, *arguments)

        monkeypatch.setattr(CommandList, "launch", unless_idle)
        assert not (await check(rig.device, rig.kernels, case, DEADLINE)).passed, idle.label


async def test_a_module_built_for_another_type_fails(rig):
    """It plays a faulty compiler. Both types have blocks of the same size, so the results are finite."""
    kernels = Kernels(rig.device, read_module=lambda name: read_built(name.replace("iq4_nl", "q4_0")))
    found = await check(rig.device, kernels, "matmul iq4_nl", DEADLINE)
    assert found.kernels == ["pack/pack", "rowwise/swiglu", "matmul.iq4_nl/matmul"]
    assert not found.passed
    assert found.tolerance == 1e-5 < found.error < math.inf


async def test_a_module_that_does_not_build_raises(rig):
    with pytest.raises(DeviceError):
        await check(rig.device, Kernels(rig.device, read_module=lambda _: b"junk" * 9), "embed f16", DEADLINE)


@pytest.mark.parametrize("source", dict.fromkeys(CASES[case].source for case in cases(CARD)))
def test_any_bytes_give_a_failed_verdict_and_no_exception(source):
    case = prepare(CARD, [case for case in cases(CARD) if CASES[case].source == source][-1])
    for fill in (bytes, lambda count: b"\xff" * count, np.random.default_rng(7).bytes):
        found = verdict([], case.measures(lambda region, fill=fill: fill(region.nbytes)))
        assert found.error > found.tolerance >= 0


def test_the_verdict_is_of_the_result_that_uses_most_of_its_tolerance():
    def judged(*measures):
        found = verdict([], measures)
        return found.error, found.tolerance, found.passed

    assert judged(Measure(5e-4, 1e-3), Measure(2e-5, 1e-5), exactly(True)) == (2e-5, 1e-5, False)
    assert judged(exactly(True), Measure(0, 1e-5)) == (0, 1e-5, True)
    assert judged(exactly(True)) == (0, 0, True)
    assert judged(Measure(0, 1e-5), exactly(False)) == (math.inf, 0, False)
    assert judged(Measure(0, 1), Measure(math.nan, 1e-5)) == (math.inf, 1e-5, False)
    bounds, expected = np.array([[1.0, 8.0]]), np.array([[6.0, 8.0]])
    assert judged(within(np.array([[2.0, 4.0]]), bounds, expected)) == (0.2, 0.1, False)
    assert judged(within(np.array([[0.5, np.nan]]), bounds, expected)) == (math.inf, 0.8, False)
