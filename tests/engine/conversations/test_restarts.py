"""Conversations that outlive RAM and the process, with real workers."""

import asyncio
import functools
import lzma
import os
import random
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

import strata
from strata.engine.conversations import archive, folder, header
from strata.engine.scheduling.prefix_cache import PrefixCache
from strata.engine.workers import supervisor
from strata.weights.gguf_files.model_file import fingerprint_of, open_model
from tests.support import reference_files
from tests.support.answers import answer, greedy
from tests.support.engines import eventually, open_descriptors
from tools.references.reference_models import RECIPES

FLASH = "qwen4exp-merged"
TEXT, OTHER = (random.Random(seed).choices(range(3, 100), k=150) for seed in range(2))
SAMPLING = {"temperature": 1, "seed": 1, "top_logprobs": 5}
VERSION_1 = Path(__file__).with_name("version-1.conversation.xz")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda name: reference_files.write(tmp_path_factory.mktemp(name), RECIPES[name]))


@pytest.fixture(autouse=True)
def short_conversations_count(monkeypatch):
    monkeypatch.setattr(archive, "LEAST_TOKENS", 64)


@pytest.fixture
def files(kept_conversations):
    return lambda: sorted(kept_conversations.glob("*"))


def opened(path, **options):
    return strata.Engine.open(path, **{"device": "cpu", "max_context": 512} | options)


async def first_turn(engine, text=TEXT, **options):
    """The prompt of the next turn."""
    tokens, _ = await answer(engine, text, 5, **SAMPLING, **options)
    return [*text, *(token.id for token in tokens), *range(3, 43)]


async def next_turn(engine, prompt, **options):
    """Its tokens, to the bit, and how many of the prompt's were cached."""
    tokens, done = await answer(engine, prompt, 6, **SAMPLING, **options)
    return tokens, done.cached_tokens


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (FLASH, {}),
        pytest.param(FLASH, {"layer_split": "1,4", "kv": "int8"}, marks=pytest.mark.long),
        pytest.param(FLASH, {"device": "sim:b70"}, marks=pytest.mark.long),
        pytest.param("granitemoe", {}, marks=pytest.mark.long),
    ],
)
async def test_a_restart_changes_no_bit_and_reads_nothing_again(model, files, name, options):
    async with opened(model(name), conversation_disk_mib=0, **options) as engine:
        expected = await next_turn(engine, await first_turn(engine))
    assert expected[1] == len(TEXT) + 4 and not files()
    descriptors = open_descriptors()
    async with opened(model(name), **options) as engine:
        prompt = await first_turn(engine)
    before = files()
    async with opened(model(name), **options) as engine:
        assert await next_turn(engine, prompt) == expected
        await next_turn(engine, [*prompt, *OTHER])
        assert files() == before  # a turn writes nothing
    assert len(files()) == len(before) == 1 and files() != before
    await eventually(lambda: open_descriptors() <= descriptors)


@pytest.mark.long
@pytest.mark.parametrize("lacks", ["slots", "memory"])
async def test_one_that_leaves_ram_is_found_again(model, files, monkeypatch, lacks):
    async with opened(model(FLASH), conversation_disk_mib=0) as engine:
        expected = [await next_turn(engine, await first_turn(engine, text)) for text in (TEXT, OTHER)]

    def small(ready, slots, make=supervisor.prefix_cache_for):
        state_units = make(ready, slots).state_units
        return PrefixCache(6 + 3 * state_units, state_units, slots)

    if lacks == "memory":
        monkeypatch.setattr(supervisor, "prefix_cache_for", small)
    async with opened(model(FLASH), conversation_cache_slots=1 if lacks == "slots" else 8) as engine:
        prompts = [await first_turn(engine, text) for text in (TEXT, OTHER)]
        for prompt, wanted, count in zip(prompts, expected, (1, 2), strict=True):
            await eventually(lambda: len(files()) == count and not engine.activity.context_share)  # noqa: B023
            assert await next_turn(engine, prompt) == wanted


@pytest.mark.long
async def test_one_whose_write_ends_just_before_its_next_turn_is_admitted_is_found(model, monkeypatch):
    may_write, write, recall = threading.Event(), folder.Folder.write, archive.Archive.recall
    written, let_go = asyncio.Event(), PrefixCache.let_go

    async def recall_and_end_the_write(self, request):
        await recall(self, request)
        may_write.set()
        await asyncio.wait_for(written.wait(), 30)

    monkeypatch.setattr(folder.Folder, "write", lambda *arguments: may_write.wait(30) and write(*arguments))
    monkeypatch.setattr(PrefixCache, "let_go", lambda *arguments: let_go(*arguments) or written.set())
    async with opened(model(FLASH), conversation_cache_slots=1) as engine:
        prompt = await first_turn(engine)
        await first_turn(engine, OTHER)
        await eventually(lambda: not engine.activity.context_share)
        monkeypatch.setattr(archive.Archive, "recall", recall_and_end_the_write)
        assert (await next_turn(engine, prompt))[1] == len(TEXT) + 4


@pytest.mark.long
async def test_an_unload_writes_what_is_parked_and_keeps_it_in_ram_too(model, files):
    async with opened(model(FLASH), idle_unload=0.05) as engine:
        await first_turn(engine)
        (written,) = await eventually(files)
        assert (engine.status.state, engine.activity.parked) == ("unloaded", 1)
    assert files() == [written]


@pytest.mark.long
async def test_another_conversation_takes_just_the_start_that_it_shares(model, files):
    async with opened(model("granitemoe")) as engine:
        await first_turn(engine)
    async with opened(model("granitemoe")) as engine:
        assert (await next_turn(engine, [*TEXT[:100], 101, *OTHER]))[1] == 100
    assert len(files()) == 2


@pytest.mark.long
@pytest.mark.parametrize("change", ["salt", "kv", "rope", "model", "damage", "cut", "unwanted"])
async def test_one_that_is_stale_damaged_or_anothers_is_a_miss(model, files, tmp_path, change):
    path = tmp_path / "model.gguf"
    path.write_bytes(model(FLASH).read_bytes())
    async with opened(path) as engine:
        prompt = await first_turn(engine, cache_salt="mine")
    (file,), status = files(), path.stat()
    if change == "model":  # as `cp -p` would leave it
        path.write_bytes(path.read_bytes())
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    elif change in ("damage", "cut"):
        data = file.read_bytes()
        file.write_bytes(data[:-100] + (bytes([data[-100] ^ 1]) + data[-99:]) * (change == "damage"))
    options = {"kv": {"kv": "int8"}, "rope": {"rope_scaling": "linear", "rope_scale": 2}}.get(change, {})
    asked = {"cache_salt": "yours" if change == "salt" else "mine", "cache_prompt": change != "unwanted"}
    async with opened(path, **options) as engine:
        assert await next_turn(engine, prompt, **asked) == await next_turn(engine, prompt, cache_prompt=False)
        await eventually(lambda: file.exists() == (change not in ("damage", "cut")))


@pytest.mark.long
async def test_two_servers_share_a_folder(model, files):
    async def serve(text):
        async with opened(model(FLASH)) as engine:
            return await first_turn(engine, text)

    prompts = await asyncio.gather(serve(TEXT), serve(OTHER))
    async with opened(model(FLASH)) as one, opened(model(FLASH)) as other:
        answers = await asyncio.gather(
            *(next_turn(engine, prompt) for prompt in prompts for engine in (one, other))
        )
    assert answers[::2] == answers[1::2] and {cached for _, cached in answers} == {len(TEXT) + 4}


@pytest.mark.long
async def test_a_folder_that_cannot_be_written_fails_nothing(model, kept_conversations, caplog):
    kept_conversations.parent.mkdir(exist_ok=True)
    kept_conversations.write_text("in the way")
    async with opened(model(FLASH), conversation_cache_slots=1) as engine:
        for text in TEXT, OTHER, TEXT:
            await first_turn(engine, text)
    assert caplog.text.count("a conversation cannot be kept in") == 1


@pytest.mark.long
@pytest.mark.parametrize("stalls", ["write", "read_parts"])
async def test_a_disk_that_stalls_holds_up_no_request_for_long(model, monkeypatch, caplog, stalls):
    async with opened(model(FLASH)) as engine:
        prompt = await first_turn(engine)
    released = threading.Event()
    monkeypatch.setattr(archive, "DISK_SECONDS", 0.2)
    monkeypatch.setattr(folder.Folder if stalls == "write" else folder, stalls, lambda *_: released.wait(60))
    try:
        async with opened(model(FLASH), conversation_cache_slots=1) as engine:
            assert (await next_turn(engine, prompt))[1] == (len(TEXT) + 4) * (stalls == "write")
            await first_turn(engine, OTHER)
            await eventually(lambda: "conversations now stay in RAM" in caplog.text)
            await first_turn(engine, OTHER[::-1])
    finally:
        released.set()


async def test_a_file_of_version_1_still_opens(tmp_path, kept_conversations):
    """It was written for the first 70 tokens of TEXT. A new format or layout must go on reading it."""
    recipe = RECIPES["qwen4exp-separate"].but(linear_key_head_dim=32, linear_value_head_dim=32)
    path = reference_files.write(tmp_path, recipe)
    data = lzma.decompress(VERSION_1.read_bytes())
    prefix = data[: header.PREFIX.size]
    end = len(prefix) + header.body_length(prefix)
    ours = replace(
        header.decode(prefix, data[len(prefix) : end]), model=fingerprint_of(open_model(path)).digest
    )
    kept_conversations.mkdir(parents=True)
    (kept_conversations / f"old{folder.SUFFIX}").write_bytes(header.encode(ours) + data[end:])
    async with opened(path) as engine:
        (found,), done = await greedy(engine, TEXT[:80], 1, top_logprobs=5)
        (cold,), _ = await greedy(engine, TEXT[:80], 1, top_logprobs=5, cache_prompt=False)
    assert done.cached_tokens == 70 and (found.id, found.logprob) == (
        cold.id,
        pytest.approx(cold.logprob, abs=1e-3),
    )
