"""`strata-serve --plan` and the plan in the log, on the real worker."""

import logging
import re
import socket

import pytest

from strata import Engine
from strata.cli.main import serve_main
from tools.bench import standin


@pytest.mark.long
def test_upstreams_settings_are_planned_for_an_a770(call, tmp_path, tokens):
    path = standin.write(tmp_path / "coder.gguf", experts=256, mix="iq3_s", hollow=True)
    flags = "--expert-cache auto --max-context 131072 --kv int8 --vram-reserve-mib 1200 --prefill-borrow"
    flags += " --prefill auto --adapt-every 8 --greedy --max-new 256 --stats --device sim:a770 --plan"
    status, out, err = call(serve_main, "--native", path, "--tokens-file", tokens, *flags.split())
    assert status == 0, err
    assert out.startswith("memory plan for Intel(R) Arc(TM) A770 Graphics (simulated)\n")
    assert re.search(r"KV cache +1,8\d\d MiB  131,072 tokens, int8\n", out)
    assert re.search(r"VRAM in all +14,3\d\d MiB  of 14,365 MiB free\n", out)


def test_it_builds_no_kernel_and_opens_no_port(call, tiny_gguf, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("STRATA_CACHE", str(tmp_path / "cache"))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--port", taken.getsockname()[1], "--device", "cpu", "--vram-mib", 9, "--ram-mib", 1000]
        status, out, _ = call(serve_main, tiny_gguf, "--plan", *flags)
    assert status == 0
    assert re.search(
        r"2,048 tokens, 512 for one request, fp16\n.*16 of 16 experts\n.*RAM in all .* of 360 MiB free\n",
        out,
        re.DOTALL,
    )
    assert sum("no use for the VRAM cap" in message for message in caplog.messages) == 1
    assert sum(each.is_file() for each in (tmp_path / "cache").rglob("*")) == 1  # the CPU's thread pool


def test_what_cannot_fit_is_refused_with_the_numbers_and_the_caps(refused, tiny_gguf):
    line = refused(serve_main, tiny_gguf, "--plan", "--device", "sim:a770", "--vram-mib", 769)
    assert re.search(r"has 1 MiB free, and this needs \d+ MiB.*lower the context.*VRAM cap of 769 MiB", line)


async def test_an_engine_logs_its_plan_before_it_loads_and_then_has_it(tiny_gguf, caplog):
    options = {"device": "cpu", "ram_mib": 1000, "expert_cache": 4}
    plan = await Engine.plan(tiny_gguf, **options)
    caplog.set_level(logging.INFO, "strata")
    logged = []
    async with Engine.open(
        tiny_gguf, on_progress=lambda _: logged.append(str(plan) in caplog.messages), **options
    ) as engine:
        assert engine.info.memory == plan
    assert logged[0]
    assert (plan.expert_slots, plan.experts_on_disk) == (4, 12)
