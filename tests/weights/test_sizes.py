"""Which size a bare `flash-next` becomes, against a mock hub."""

import logging

import pytest

from strata import Engine
from strata.weights.hub import published
from strata.weights.hub.resolve import resolve
from tests.support import scripted_worker
from tests.support.scripted_worker import Script

pytestmark = pytest.mark.long

GB = 10**9


@pytest.fixture
def workers(monkeypatch, tmp_path):
    return scripted_worker.install(monkeypatch, tmp_path)


@pytest.fixture(autouse=True)
def sizes(hub, tiny_gguf, monkeypatch, caplog):
    """Each size is the tiny model, in one file, with an ending that keeps the hub from sharing them."""
    caplog.set_level(logging.INFO, "strata")
    names, tiny = published.sizes_of("flash-next"), tiny_gguf.read_bytes()
    hub.repositories["some/model"] = {f"{size}.gguf": tiny + size.encode() for size in names}
    hub_names = {size: f"hf:some/model:{size}.gguf" for size in names}
    monkeypatch.setitem(published.MODELS, "flash-next", hub_names)


@pytest.mark.parametrize(
    ("downloaded", "vram", "ram", "size", "reason"),
    [
        ([], 15, 35, "IQ2_XS", "working memory fit in the usable 15.0 GB of VRAM and 35.0 GB of RAM"),
        ([], 31, 27, "IQ3_XXS", "47.0 GB of weights and 10 GB of working memory fit"),
        ([], 10, 60, "IQ3_S", "the best size"),
        ([], 0, 15, "Q2_0", "the smallest size, as even its 37.6 GB of weights and 10 GB of working memory"),
        (["IQ3_S"], 0, 15, "IQ3_S", "already downloaded"),
        (["UD-IQ4_XS"], 0, 99, "UD-IQ4_XS", "already downloaded"),
        (["Q2_0", "IQ3_S"], 20, 30, "Q2_0", "the best downloaded size"),
    ],
)
async def test_the_size_suits_the_machine(hub, workers, caplog, downloaded, vram, ram, size, reason):
    workers.rewrite(Script(vram_bytes=vram * GB, ram_bytes=ram * GB))
    for name in downloaded:
        resolve(f"flash-next:{name}")
    async with Engine.open("flash-next") as engine:
        assert engine.info.path.stem == size
    assert hub.downloads == [f"{name}.gguf" for name in downloaded or [size]]
    (line,) = [message for message in caplog.messages if message.startswith(f"using flash-next:{size}, ")]
    assert reason in line


async def test_a_real_worker_counts_the_card_and_the_caps(hub, caplog):
    await Engine.plan(
        "flash-next", device="sim:a770", vram_mib=9537 + 768, ram_mib=1692, conversation_cache_mib=0
    )
    assert "usable 10.0 GB of VRAM and 1.0 GB of RAM" in caplog.text
    assert set(hub.downloads) == {"Q2_0.gguf"}
