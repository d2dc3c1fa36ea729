"""Timing on the real worker."""

import time

import pytest

from strata import Engine
from tests.support import tiny_model
from tests.support.devices import DEVICES
from tests.support.engines import collect, ids

PROMPT = list(range(20))
FOUR = {"max_tokens": 4, "ignore_eos": True, "seed": 1}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("slots", ["auto", 1])
async def test_windows_and_kernels_are_timed_and_the_tokens_stay_the_same(tmp_path, device, slots):
    path = tiny_model.write(tmp_path / "model.gguf", "granitemoe", quant="Q8_0")
    async with Engine.open(path, device=device, expert_cache=slots) as engine:
        assert engine.info.kernels == ()
        expected = ids(await collect(engine.generate(PROMPT, **FOUR)))
        began = time.perf_counter()
        windows = await engine.profile(PROMPT, **FOUR)
        elapsed = time.perf_counter() - began
        assert [window.prompt for window in windows] == [True, False, False, False]
        assert [window.host_seconds is None for window in windows] == [True, False, False, False]
        assert all(window.device_seconds > 0 and not window.kernels for window in windows)
        assert all((window.stalled_seconds > 0) or slots == "auto" for window in windows)
        assert sum(w.device_seconds + w.stalled_seconds + (w.host_seconds or 0) for w in windows) < elapsed
        assert ids(await collect(engine.generate(PROMPT, **FOUR))) == expected
        if slots != "auto":
            return

        detailed = await engine.profile(PROMPT, by_kernel=True, **FOUR)
        for plain, window in zip(windows, detailed, strict=True):
            assert sum(kernel.launches for kernel in window.kernels) == plain.launches
            assert 0 < sum(kernel.seconds for kernel in window.kernels) <= window.device_seconds * 1.0001
            assert 1e8 < window.copy_bytes_per_second < 2e13
        names = {kernel.name for window in detailed for kernel in window.kernels}
        assert names == set(engine.info.kernels)
        assert any("xmx" in name for name in names) == (device != "cpu")
        assert not any("xmx" in kernel.name for kernel in detailed[-1].kernels)
