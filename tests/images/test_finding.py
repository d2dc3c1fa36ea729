"""How a model comes by its mmproj file, and the commands that read images."""

import pytest

import strata
from strata._options import EngineOptions
from strata.engine.opening.loading import resolve_model
from strata.weights.hub.choice import choose_mmproj
from tests.support import commands
from tests.support.vision_files import png

pytestmark = pytest.mark.long

NAME = "hf:someone/seeing"


@pytest.fixture
def files(hub, model):
    tiny = model("qwen35")
    mmproj = tiny.options["mmproj"].read_bytes()
    hub.repositories[NAME[3:]] = {
        "model-F16.gguf": tiny.path.read_bytes(),
        **{f"mmproj-{kind}.gguf": mmproj for kind in ("F32", "BF16", "F16")},
    }
    return hub.repositories[NAME[3:]]


async def mmproj_of(model, **options):
    path = (await resolve_model(EngineOptions(model, device="cpu", **options))).mmproj_path
    return path and path.name


async def test_a_hub_name_brings_its_own_once(hub, files):
    assert await mmproj_of(NAME, mmproj=False) is None and hub.downloads == ["model-F16.gguf"]
    assert await mmproj_of(NAME) == "mmproj-BF16.gguf" == hub.downloads[-1]
    hub.requests.clear()
    assert await mmproj_of(NAME) == "mmproj-BF16.gguf" and not hub.requests


async def test_a_downloaded_model_starts_when_the_hub_is_down_and_sees_once_it_is_back(hub, files, caplog):
    await mmproj_of(NAME, mmproj=False)
    hub.refusal = 403, "Forbidden"
    assert await mmproj_of(NAME) is None and "images will be left out" in caplog.text
    hub.refusal = None
    assert await mmproj_of(NAME) == "mmproj-BF16.gguf"


async def test_a_repository_without_one_is_asked_once(hub, files):
    hub.repositories[NAME[3:]] = {"model-F16.gguf": files["model-F16.gguf"]}
    assert await mmproj_of(NAME) is None
    hub.requests.clear()
    assert await mmproj_of(NAME) is None and not hub.requests


async def test_one_that_nobody_named_never_stops_a_model(files, model, caplog):
    files["mmproj-BF16.gguf"] = model("smolvlm").options["mmproj"].read_bytes()
    assert await mmproj_of(NAME) is None and "is not for the qwen35 model" in caplog.text


async def test_upstreams_flag_looks_beside_a_file(model, tiny_gguf, caplog):
    path = model("qwen35").path
    assert await mmproj_of(path) is None and not caplog.text
    assert await mmproj_of(path, vision=True) == "mmproj-F16.gguf"
    assert await mmproj_of(tiny_gguf, vision=True) is None and "no mmproj file in use" in caplog.text
    with pytest.raises(strata.ModelError, match="is not a file"):
        await mmproj_of(path, mmproj="absent.gguf")
    with pytest.raises(strata.ModelError, match="not an mmproj"):
        await mmproj_of(path, mmproj=path)
    with pytest.raises(strata.OptionError, match="at least 9 tokens and at most 8"):
        await mmproj_of(path, image_min_tokens=9, image_max_tokens=8)


def test_the_published_names():
    for name in "mmproj-Qwen3.8-Flash-Next-BF16.gguf", "mmproj-Qwen3.8-Flash-Next-Q8_0.gguf", "a.mmproj.gguf":
        assert choose_mmproj(["IQ3_S/a-00001-of-00002.gguf", name], "there") == name
    with pytest.raises(strata.ModelError, match="several mmproj files"):
        choose_mmproj(["mmproj-a-F16.gguf", "mmproj-b-F16.gguf"], "there")


def test_chat_adds_an_image_to_the_next_message(model, tmp_path):
    tiny, replies = model("qwen35"), []
    flags = [tiny.path, *tiny.flags, "--device", "cpu", "--temperature", 0, "--max-context", 64]
    for seed, name in enumerate(["it's here.png", "a shot.png"]):
        (path := tmp_path / name).write_bytes(png(seed=seed))
        typed = f"'{path}' " if seed else path  # as a terminal writes a file that is dropped on it
        result = commands.run(
            commands.STRATA, "chat", *flags, input=f"/image {typed}\nWhat?\n/image {tmp_path}\n"
        )
        assert result.returncode == 2 and "is not a file; give the path of an image" in result.stderr
        replies.append(result.stdout)
    assert all(replies) and replies[0] != replies[1]
