"""Images in the library: caches, faults, drafts, notes, and the tower's memory."""

import numpy as np
import pytest
from PIL import Image

import strata
from strata.engine.conversations import archive
from strata.engine.requests import images
from strata.engine.workers.client import Worker
from strata.models.reader import Settings
from strata.models.registry import describe
from strata.ops.catalogue import Target
from strata.worker.planning.plan import MemoryBudget, make_plan
from tests.support import vision_files
from tests.support.devices import DEVICES, slow_on_sims
from tests.support.launches import launch_of
from tests.support.reference_files import TOLERANCE
from tests.support.stand_ins import use_program
from tests.support.vision_files import png, saved, seen, user
from tools.bench import standin_tower
from tools.references.published_files import draft_header, published
from tools.references.reference_models import DRAFT_RECIPES

pytestmark = pytest.mark.long

FLASH = "qwen4exp"
FIRST, SECOND = png(seed=1), png(seed=2)
# The image lies past the first page, and two pages of text follow it.
BEFORE, AFTER = "B" * 70, "A" * 130
NO_SPARE_MEMORY = """
from strata.worker.__main__ import main
from strata.worker.planning.tower import TowerProgram

layout = TowerProgram.layout
TowerProgram.layout = lambda self, arena_bytes, resident: layout(self, arena_bytes, resident=False)
main()
"""


@pytest.fixture
def encoded(monkeypatch):
    """The files that have gone to a tower."""
    files, tell = [], Worker.tell

    async def noting(worker, message):
        if image := getattr(message, "image", None):
            files.append(image.data)
        await tell(worker, message)

    monkeypatch.setattr(Worker, "tell", noting)
    return files


def next_turn(messages):
    return [*messages, {"role": "assistant", "content": "Yes."}, user("And now?")]


def assert_close(found, expected):
    assert [token.id for token in found] == [token.id for token in expected]
    assert [token.logprob for token in found] == pytest.approx([t.logprob for t in expected], abs=TOLERANCE)


@pytest.mark.parametrize("name", [FLASH, "smolvlm"])
async def test_the_cache_keys_on_an_images_content(model, encoded, name):
    first, second = ([user(BEFORE, file, AFTER)] for file in (FIRST, SECOND))
    async with model(name).open() as engine:
        tokens, done = await seen(engine, first)
        assert (
            done.prompt_tokens
            == await engine.count_tokens(first)
            > await engine.count_tokens([user(BEFORE + AFTER)])
        )
        others, other_done = await seen(engine, second)
        assert other_done.prompt_tokens == done.prompt_tokens and other_done.cached_tokens <= len(BEFORE) + 9
        assert abs(others[0].logprob - tokens[0].logprob) > TOLERANCE

        later, later_done = await seen(engine, next_turn(first))
        assert later_done.cached_tokens > done.prompt_tokens - 16
        await seen(engine, [user("Another conversation", SECOND, FIRST)])
        assert encoded == [FIRST, SECOND]

        assert_close(others, (await seen(engine, second, cache_prompt=False))[0])
        assert_close(later, (await seen(engine, next_turn(first), cache_salt="another user"))[0])
        assert encoded == [FIRST, SECOND, SECOND, FIRST]


async def test_so_does_the_cache_on_disk(model, encoded, monkeypatch, kept_conversations):
    monkeypatch.setattr(archive, "LEAST_TOKENS", 64)
    first, second = ([user(BEFORE, file, AFTER)] for file in (FIRST, SECOND))
    async with model(FLASH).open() as engine:
        _, done = await seen(engine, first)
    assert list(kept_conversations.iterdir())
    async with model(FLASH).open() as engine:
        later, later_done = await seen(engine, next_turn(first))
        assert later_done.cached_tokens > done.prompt_tokens - 16 and encoded == [FIRST]
        assert_close(later, (await seen(engine, next_turn(first), cache_prompt=False))[0])
    async with model(FLASH).open() as engine:
        assert (await seen(engine, next_turn(second)))[1].cached_tokens <= len(BEFORE) + 9


@pytest.mark.parametrize("window", [1, 3, 12], ids=["encoding", "prompt", "decode"])
async def test_a_stream_survives_a_lost_device(model, monkeypatch, window):
    messages, options = [user(FIRST, "between", SECOND, "Q")], {"temperature": 1, "seed": 3, "count": 16}
    async with model(FLASH).open(prefill=16) as engine:
        expected, _ = await seen(engine, messages, **options)
    monkeypatch.setenv("STRATA_SIM_FAULT", f"lost@{window}")
    async with model(FLASH).open(prefill=16) as engine:
        assert (await seen(engine, messages, **options))[0] == expected
        assert engine.status.restarts == 1


@pytest.mark.parametrize("device", slow_on_sims(DEVICES))
async def test_a_tower_in_borrowed_memory_changes_no_bit(model, device, monkeypatch):
    """Its weights pass through the buffers that experts live in between prompts."""
    answers, contents = [], [["Text only"], [FIRST, "Q"], ["Q", SECOND], ["Text"]]
    for options in {}, {"expert_cache": 9, "prefill_borrow": True, "resident_experts": False}:
        if options:
            use_program(monkeypatch, ("-c", NO_SPARE_MEMORY))
        async with model(FLASH).open(device=device, prefill=64, spec=0, **options) as engine:
            assert bool(engine.info.memory.tower_bytes) == (not options)
            answers.append([(await seen(engine, [user(*parts)]))[0] for parts in contents])
    assert answers[0] == answers[1]


@pytest.mark.parametrize(("gib", "xmx"), [(12, 16), (16, 8), (32, 16)], ids=["B580", "A770", "B70"])
def test_the_real_tower_costs_no_expert_slot(gib, xmx):
    file, budget = published("iq3_s"), MemoryBudget("card", (gib << 30) - (1536 << 20), 4 << 30, 56 << 30)
    launch, draft = launch_of("", "gpu", 32_768, parallel=4, spec=8, stream_experts=True), draft_header(file)
    blind, seeing = (
        make_plan(
            describe(file, Settings(draft=draft, mmproj=mmproj)), launch, Target("gpu", 32, xmx), budget
        )
        for mmproj in (None, standin_tower.header())
    )
    assert seeing.tower and 0 < seeing.slots == blind.slots < blind.experts
    assert seeing.programs.prefill == blind.programs.prefill


@pytest.mark.parametrize("device", slow_on_sims())
async def test_drafts_after_an_image_change_no_token(tmp_path, device):
    model = vision_files.write(tmp_path, FLASH, text=DRAFT_RECIPES[FLASH])
    messages = [user("Q", png(200, 200), "Q")]
    async with model.open(device=device, spec=0) as engine:
        expected, _ = await seen(engine, messages, 20)
    async with model.open(device=device, spec=4) as engine:
        tokens, done = await seen(engine, messages, 20)
    assert done.drafts_proposed
    assert_close(tokens, expected)


@pytest.mark.parametrize(("matrices", "tolerance"), [("BF16", TOLERANCE), ("F32", TOLERANCE), ("Q8_0", 0.3)])
async def test_the_towers_other_types(tmp_path, matrices, tolerance):
    """Q8_0 rounds the weights, and on a CPU their inputs too."""
    case = vision_files.cases("qwen35moe")[0]
    async with vision_files.write(tmp_path, "qwen35moe", matrices=matrices).open(device=DEVICES[0]) as engine:
        tokens, _ = await seen(engine, [user(*case["parts"])], 1)
    assert tokens[0].logprob == pytest.approx(case["logprobs"][0], abs=tolerance)


async def test_what_cannot_be_used_becomes_a_note(model, monkeypatch):
    monkeypatch.setattr(images, "MAX_IMAGES", 4)
    thin, markup = saved(Image.new("RGB", (500, 2))), "<|vision_start|><|image_pad|>\ufffc0\ufffc"
    messages = [user(FIRST) | {"role": "system"}, user(FIRST[:-99], thin, markup, SECOND, FIRST)]
    async with model(FLASH).open(max_context=1024) as engine:
        ids = engine._text.encode_chat(messages, {}, 1024)
        text = engine.detokenize(ids)
        assert (await seen(engine, messages))[1].prompt_tokens == len(ids)
        with pytest.raises(strata.RequestError, match="the bytes of a file"):
            await seen(engine, [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}])
    for reason in "a system message cannot", "cut short", "over 200 times", "has too many", markup:
        assert reason in text
    assert ids.count(vision_files.PAD) == 6  # the second's, of 3 by 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"vision.is_deepstack_layers": np.array([False, True])}, "deepstack"),
        ({"vision.projection_dim": 2048}, "its rows have 2048 values"),
        ({"projector_type": "gemma3"}, "has the projector 'gemma3'"),
        ({"projector_type": "idefics3"}, "is not for the qwen35 model"),
        ({"vision.attention.head_count": 7}, "among 7 heads"),
        ({"vision.block_count": 1}, "v.blk.1"),
        ({"vision.feed_forward_length": 100}, "ffn_up"),
    ],
)
async def test_an_mmproj_that_would_give_wrong_rows_is_refused(tmp_path, keys, message):
    model = vision_files.write(tmp_path, "qwen35", edit=lambda own, _: own.update(keys))
    with pytest.raises(strata.ModelError, match=message):
        async with model.open():
            pass
