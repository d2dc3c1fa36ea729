"""What goes on while a prompt's first chunk would wait for n-gram rows from disk."""

import random
import threading

import anyio
import pytest

import strata
from strata.engine.requests.text import TextProcessor
from strata.weights.direct import DirectReader
from strata.weights.gguf_files.model_file import open_model
from strata.worker.messages import MAX_EXPECTED
from tests.support import reference_files
from tests.support.devices import DEVICES
from tests.support.local_runner import local_runner
from tests.support.stand_ins import use_program
from tools.references.reference_models import RECIPES, VOCABULARY

PROMPT = random.Random(0).choices(range(VOCABULARY), k=40)
TEXT = "the result of a tool, with nothing in it that the conversation has had before"
NOTING_WORKER = """
from strata.worker.execution.ngrams import RowCache
from strata.worker.__main__ import main
put = RowCache.put
def noting(cache, numbers, rows):
    put(cache, numbers, rows)
    with open({!r}, "a") as file:
        print(len(set(numbers.tolist())), file=file)
RowCache.put = noting
main()
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return reference_files.write(tmp_path_factory.mktemp("ngrams"), RECIPES["qwen4exp-separate"])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mirror", [0, 30])
async def test_three_layers_of_experts_are_sent_before_the_rows_have_come(path, device, mirror, monkeypatch):
    options = {"prefill": len(PROMPT), "ple_cache": False}
    async with local_runner(path, device, **options) as local:
        wanted = await local.answer(PROMPT, 1)
    async with local_runner(path, device, expert_cache=2, mirror=mirror, **options) as local:
        streamer, gather, third = local.runner._store._streamer, DirectReader.gather, anyio.Event()
        send = streamer._send

        def noting(layer, *chosen):
            send(layer, *chosen)
            if layer == 2:
                third.set()

        async def late(*given):
            with anyio.fail_after(60):
                await third.wait()
            return await gather(*given)

        monkeypatch.setattr(streamer, "_send", noting)
        monkeypatch.setattr(DirectReader, "gather", late)
        assert await local.answer(PROMPT, 1) == wanted
        (size,) = local.plan.pools
    assert local.total("link_bytes", prompt=True) == (30 - 2) * size


@pytest.mark.parametrize(
    "prompt", [PROMPT, TEXT, [{"role": "user", "content": TEXT}]], ids=["ids", "text", "chat"]
)
async def test_most_rows_are_read_while_the_request_is_prepared(path, prompt, tmp_path, monkeypatch):
    notes, prepared = tmp_path / "rows", threading.Event()
    notes.touch()
    use_program(monkeypatch, ("-c", NOTING_WORKER.format(str(notes))))
    is_chat = isinstance(prompt[0], dict)
    name = "chat_reply" if is_chat else "plain_reply"
    prepare = getattr(TextProcessor, name)
    monkeypatch.setattr(TextProcessor, name, lambda *given: prepared.wait(60) and prepare(*given))

    async def read(events):
        assert isinstance([event async for event in events][-1], strata.Done)

    def counts():
        return list(map(int, notes.read_text().split()))

    async with strata.Engine.open(path, device="cpu", max_context=128, ple_cache=False) as engine:
        ask = engine.chat if is_chat else engine.generate
        with anyio.fail_after(60):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(read, ask(prompt, max_tokens=1))
                while not counts():  # noqa: ASYNC110
                    await anyio.sleep(0.01)
                prepared.set()
    early, *late = counts()
    assert sum(late) < early / 2 if is_chat else not late  # the template's own tokens are not foreseen


@pytest.mark.parametrize("seed", range(20))
def test_any_prompt_has_a_likely_ending_that_a_worker_can_take(path, seed):
    rng, text = random.Random(seed), TextProcessor(open_model(path), VOCABULARY)
    atoms = [None, True, -1, 7, 2**70, 1.5, "", "\ud800", TEXT * 999, b"x", [], {}, {"role": "user"}]

    def message():
        return {"role": "user", "content": rng.choice([*atoms, [{"type": "text", "text": TEXT}]])}

    lists = [[rng.choice([rng.choice(atoms), message()]) for _ in range(rng.randrange(3))] for _ in range(20)]
    for prompt in [*atoms, *lists, [*atoms, 7], [7] * 9999]:
        ids = text.likely_ending(prompt)
        assert len(ids) <= MAX_EXPECTED and all(type(each) is int and 0 <= each < VOCABULARY for each in ids)
