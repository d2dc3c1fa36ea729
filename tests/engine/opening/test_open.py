"""Opening and closing, with a scripted worker."""

import asyncio
import logging
import math
import os
import subprocess
import sys
import threading
import time

import anyio
import pytest

import strata
from strata import Engine
from strata.weights.gguf_files.model_file import open_model
from tests.support.engines import collect, eventually, ids
from tests.support.launches import launch_of
from tests.support.scripted_worker import Script


def test_importing_the_package_leaves_the_heavy_dependencies_alone():
    code = "import sys, strata; [getattr(strata, name) for name in strata.__all__]; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    heavy = {"tokenizers", "jinja2", "gguf", "huggingface_hub", "starlette", "numpy"}
    assert not heavy & set(loaded.split())


async def test_options_reach_the_worker_and_its_layout_comes_back(tiny_gguf, workers):
    options = {"device": "cpu", "threads": 3, "max_context": 70, "prefill": 5, "expert_cache": 2}
    options |= {"kv": "k8v4", "vram_mib": 900, "ram_mib": 800, "vram_reserve_mib": 0, "adapt_every": 0}
    options |= {"stream_experts": False, "prefill_borrow": True}
    drafts = {"spec": 2, "spec_min_p": 0.5, "parallel": 3, "conversation_cache_mib": 6}
    async with Engine.open(tiny_gguf, window_timeout=9, **options, **drafts) as engine:
        info = engine.info
    (launch,) = workers.loads()
    options |= {"spec": 2, "spec_min_p": 0.5, "parallel": 3, "parking_bytes": 6 << 20}
    options |= {"trace": launch.trace, "parking": launch.parking, "stamps": launch.files.stamps}
    assert launch == launch_of(tiny_gguf, window_timeout=9.0, **options)
    assert launch.parking is not None
    assert (info.path, info.architecture, info.has_tokenizer) == (tiny_gguf, "qwen3moe", True)
    assert info.vocab_size == open_model(tiny_gguf).tensors["token_embd.weight"].shape[1]
    assert (info.device, info.max_context, info.memory.prefill) == ("scripted", 70, 5)
    assert (info.memory.experts, info.memory.expert_slots) == (8, 2)
    assert (info.memory.dense_bytes, info.memory.kv_bytes, info.memory.scratch_bytes) == (60, 20, 3)


@pytest.mark.parametrize("spec", [0, 1])
async def test_draft_options_without_room_for_drafts_are_warned_about(tiny_gguf, workers, caplog, spec):
    await Engine.plan(tiny_gguf, spec=spec, mtp="absent.gguf", conversation_cache_slots=0)
    (launch,) = workers.loads()
    assert (
        launch.options.verifies_drafts,
        launch.files.draft_path,
        launch.parking,
        launch.choices.parking_bytes,
    ) == (False, None, None, 0)
    assert "no room for drafts" in caplog.text


async def test_a_missing_draft_layer_starts_no_worker(tiny_gguf, workers, tmp_path):
    with pytest.raises(strata.StrataError, match=r"absent\.gguf"):
        await open_and_close(tiny_gguf, mtp=tmp_path / "absent.gguf")
    assert workers.pids() == []


async def test_the_context_follows_the_model_and_more_is_warned_about(tiny_gguf, workers, caplog):
    trained = open_model(tiny_gguf).integer("qwen3moe.context_length")
    async with Engine.open(tiny_gguf) as engine:
        assert engine.info.max_context == trained
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    async with Engine.open(tiny_gguf, max_context=trained + 1) as engine:
        assert engine.info.max_context == trained + 1
    assert f"longer than the {trained} that the model was trained for" in caplog.text


async def test_the_warning_counts_the_rope_scaling(tiny_gguf, workers, caplog):
    stretched = 4 * open_model(tiny_gguf).integer("qwen3moe.context_length")
    for context in (stretched, stretched + 1):
        async with Engine.open(tiny_gguf, max_context=context, rope_scaling="yarn", rope_scale=4):
            assert (f"longer than the {stretched} " in caplog.text) == (context > stretched)
            assert ("longer than" in caplog.text) == (context > stretched)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"rope_scale": 2}, "needs a method"),
        ({"rope_scaling": "yarn"}, "needs a factor"),
        ({"rope_scaling": "none", "rope_scale": 2}, "does nothing"),
    ],
)
async def test_rope_options_that_would_change_nothing_are_refused(tiny_gguf, workers, options, complaint):
    with pytest.raises(strata.OptionError, match=complaint):
        async with Engine.open(tiny_gguf, **options):
            pass
    assert workers.pids() == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("device", "tpu"),
        ("device", 0),
        ("device", "cpu,tpu"),
        ("threads", 0),
        ("max_context", 1.5),
        ("max_context", 10**20),
        ("kv", "bf16"),
        ("kv", None),
        ("rope_scaling", "ntk"),
        ("rope_scale", 0.5),
        ("rope_scale", math.inf),
        ("prefill", "512"),
        ("prefill", None),
        ("expert_cache", -1),
        ("vram_mib", 0),
        ("ram_mib", "16G"),
        ("vram_reserve_mib", -1),
        ("stream_experts", "yes"),
        ("prefill_borrow", 1),
        ("adapt_every", None),
        ("expert_profile", 3),
        ("expert_profile_save", None),
        ("spec", 9),
        ("spec", True),
        ("spec_min_p", 1.5),
        ("spec_min_p", math.nan),
        ("mtp", None),
        ("mtp", "a\0b"),
        ("conversation_cache_mib", -1),
        ("conversation_cache_slots", None),
        ("conversation_cache_slots", 1025),
        ("parallel", 0),
        ("parallel", 9),
        ("window_timeout", math.nan),
        ("window_timeout", 0),
        ("on_progress", "print"),
        ("on_progress", anyio.sleep),
    ],
)
async def test_an_invalid_option_is_named_before_the_model_is_looked_for(tmp_path, name, value):
    with pytest.raises(strata.OptionError, match=name):
        async with Engine.open(tmp_path / "missing.gguf", **{name: value}):
            pass


async def test_a_bad_model_starts_no_worker(tmp_path, workers):
    (tmp_path / "notes.gguf").write_text("not a model at all, but long enough")
    for name in ("missing.gguf", "notes.gguf"):
        with pytest.raises(strata.ModelError, match=name):
            async with Engine.open(tmp_path / name):
                pass
    assert workers.pids() == []


async def test_a_path_that_is_not_utf8_is_refused(tiny_gguf, tmp_path):
    link = tmp_path / os.fsdecode(b"mod\xe8le.gguf")
    link.symlink_to(tiny_gguf)
    with pytest.raises(strata.ModelError, match="not valid UTF-8"):
        await open_and_close(link)


async def test_a_relative_path_is_made_absolute_for_the_worker(tiny_gguf, workers, monkeypatch):
    monkeypatch.chdir(tiny_gguf.parent)
    async with Engine.open(tiny_gguf.name):
        assert workers.loads()[0].files.path == str(tiny_gguf)


async def test_progress_is_reported_in_order_on_the_callers_thread(tiny_gguf, workers, monkeypatch):
    def resolve(model, *, progress, hollow):
        progress("download", 1, 2)
        progress("convert", 2, 2)
        return tiny_gguf

    monkeypatch.setattr("strata.weights.hub.resolve.resolve", resolve)
    seen, threads = [], set()

    def on_progress(update):
        seen.append((update.stage, update.done, update.total))
        threads.add(threading.current_thread())

    async with Engine.open("hf:some/model", on_progress=on_progress):
        assert seen == [("download", 1, 2), ("convert", 2, 2), ("kernels", 1, 1), ("weights", 100, 100)]
        assert threads == {threading.current_thread()}


@pytest.fixture
def endless_download(monkeypatch):
    """Gives the steps that the download has gone through."""
    steps = []

    def resolve(model, *, progress, hollow):
        steps.append("began")
        try:
            for done in range(10_000):
                progress("download", done, 10_000)
                time.sleep(0.01)
        finally:
            steps.append("cleaned up")

    monkeypatch.setattr("strata.weights.hub.resolve.resolve", resolve)
    return steps


async def open_and_close(model, **options):
    async with Engine.open(model, **options):
        pass


async def cancel_natively(function, once):
    task = asyncio.create_task(function())
    await eventually(once)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def cancel_by_scope(function, once):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(function)
        await eventually(once)
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("cancel", [cancel_natively, cancel_by_scope])
async def test_cancelling_stops_a_download(endless_download, cancel):
    await cancel(lambda: open_and_close("hf:some/model"), once=lambda: endless_download)
    assert endless_download == ["began", "cleaned up"]


@pytest.mark.parametrize("cancel", [cancel_natively, cancel_by_scope])
@pytest.mark.parametrize("at", ["load", 0])
async def test_cancelling_ends_a_stalled_worker(tiny_gguf, workers, cancel, at):
    async def use():
        async with Engine.open(tiny_gguf) as engine:
            await collect(engine.generate([1]))

    workers.rewrite(Script(fault="stall", at=at))
    before = asyncio.all_tasks()
    await cancel(use, once=workers.loads if at == "load" else workers.windows)
    assert asyncio.all_tasks() == before


@pytest.mark.parametrize("turns", range(8))
async def test_cancelling_while_the_worker_is_being_spawned(tiny_gguf, workers, monkeypatch, turns):
    loop = asyncio.get_running_loop()
    spawn = subprocess.Popen

    def cancel_after(turns):
        if turns:
            loop.call_soon(cancel_after, turns - 1)
        else:
            task.cancel()

    def spawn_and_cancel(*arguments, **options):
        cancel_after(turns)
        return spawn(*arguments, **options)

    monkeypatch.setattr(subprocess, "Popen", spawn_and_cancel)
    task = asyncio.create_task(open_and_close(tiny_gguf))
    with pytest.raises(asyncio.CancelledError):
        await task


def refuse(update):
    raise KeyError(update.stage)


async def test_an_error_in_the_callback_stops_a_download_and_arrives_as_itself(endless_download):
    with pytest.raises(KeyError, match="download"):
        await open_and_close("hf:some/model", on_progress=refuse)
    assert endless_download == ["began", "cleaned up"]


async def test_errors_in_the_callback_and_the_body_arrive_as_themselves(tiny_gguf, workers):
    with pytest.raises(KeyError, match="kernels"):
        await open_and_close(tiny_gguf, on_progress=refuse)
    with pytest.raises(KeyError, match="mine"):
        async with Engine.open(tiny_gguf):
            raise KeyError("mine")


async def test_one_task_may_open_and_another_close(tiny_gguf, workers):
    manager = Engine.open(tiny_gguf)
    engine = await asyncio.create_task(manager.__aenter__())
    assert ids(await collect(engine.generate([1], max_tokens=1))) == [7]
    await asyncio.create_task(manager.__aexit__(None, None, None))
    assert engine.status == strata.Status(state="closed")
    with pytest.raises(strata.DeviceError, match="closed"):
        await anext(engine.generate([1]))
