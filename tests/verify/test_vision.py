"""Vision against llama.cpp's converter, transformers' processors, and SmolVLM's real weights."""

import json
import random
import subprocess

import numpy as np
import pytest
from PIL import Image

import strata
from strata.images.processors import TiledImages, WholeImages
from strata.weights.gguf_files.model_file import open_model, read_floats
from tests.support import commands, reference_files, vision_files
from tests.support.browser import launch_options
from tests.support.checkpoints import write_safetensors
from tests.support.live_server import EVERY_WAY, ROUTES, live_server, question
from tests.support.real_models import REPOSITORIES, real_checkpoint
from tests.support.vision_files import image_part, saved, seen, text_part, user, with_tool_result
from tools.references.vision_models import VISION_RECIPES, picture, vision_checkpoint

pytestmark = [pytest.mark.verify, pytest.mark.timeout(1800)]

SMOLVLM = f"hf:{REPOSITORIES['smolvlm']}"
QUESTION = "What color is the circle?"


def circle():
    y, x = np.mgrid[:512, :512]
    inside = (x - 256) ** 2 + (y - 256) ** 2 <= 128**2
    return saved(Image.fromarray(np.uint8(np.where(inside[..., None], (255, 0, 0), 255))))


def assert_same_file(ours, theirs):
    assert ours.tensors.keys() == theirs.tensors.keys()
    for name, expected in theirs.tensors.items():
        assert ours.tensors[name].shape == expected.shape, name
        assert np.array_equal(read_floats(ours.tensors[name]), read_floats(expected)), name
    for key in {*ours.metadata, *theirs.metadata}:
        if key.startswith("clip."):
            assert np.array_equal(ours.metadata.get(key), theirs.metadata.get(key)), key


@pytest.fixture
def their_mmproj(llama_cpp_python, llama_cpp_source, tmp_path):
    def convert(source, kind):
        script, target = llama_cpp_source / "convert_hf_to_gguf.py", tmp_path / "mmproj-theirs.gguf"
        result = commands.run(
            [llama_cpp_python, script], source, "--mmproj", "--outtype", kind, "--outfile", target
        )
        assert result.returncode == 0, result.stderr[-2000:]
        return open_model(target)

    return convert


@pytest.mark.parametrize("name", [name for name, recipe in VISION_RECIPES.items() if recipe.is_qwen])
def test_the_references_mmproj_is_what_llama_cpp_writes(their_mmproj, tmp_path, name):
    recipe = VISION_RECIPES[name]
    vision_files.write_settings(source := tmp_path / name, recipe)
    write_safetensors(source / "model.safetensors", vision_checkpoint(recipe))
    assert_same_file(open_model(vision_files.write_mmproj(tmp_path, recipe)), their_mmproj(source, "f16"))


def test_so_is_that_of_our_converter(their_mmproj, tmp_path):
    result = commands.run(commands.STRATA, "convert", SMOLVLM, tmp_path / "ours.gguf")
    assert result.returncode == 0 and "give that as --mmproj" in result.stderr, result.stderr
    assert_same_file(
        open_model(tmp_path / "mmproj-ours.gguf"), their_mmproj(real_checkpoint("smolvlm"), "bf16")
    )


PROCESS = """
import json, sys
import numpy as np
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from tools.references.vision_models import picture

raw = {"do_rescale": False, "do_normalize": False}
size = {"shortest_edge": 64 << 10, "longest_edge": 1024 << 10}
qwen = Qwen2VLImageProcessorPil(size=size, patch_size=16, **raw)
smolvlm = Idefics3ImageProcessorPil(size={"longest_edge": 2048}, max_image_size={"longest_edge": 512}, **raw)
for size in json.load(sys.stdin):
    whole, tiled = qwen([image := picture(*size, 0)]), smolvlm([[image]])
    tiles = [whole["pixel_values"], *tiled["pixel_values"][0]]
    sums = [int(np.sum(np.asarray(tile), dtype=np.float64)) for tile in tiles]
    print(json.dumps([[int(side) for side in whole["image_grid_thw"][0]], sums]))
"""


def test_any_size_is_scaled_and_cut_as_transformers_does(llama_cpp_python):
    chance = random.Random(0)
    sizes = [[round(2 ** chance.uniform(4.5, 11.5)) for _ in range(2)] for _ in range(60)]
    output = subprocess.check_output([llama_cpp_python, "-c", PROCESS], input=json.dumps(sizes), text=True)
    for size, line in zip(sizes, output.splitlines(), strict=True):
        (frames, lines, columns), (twice, *sums) = json.loads(line)
        (whole,) = WholeImages(32, 64, 1024).tiles(image := picture(*size, 0))
        assert (frames, whole.size, 2 * np.sum(whole)) == (1, (16 * columns, 16 * lines), twice)
        assert [np.sum(tile) for tile in TiledImages(512, 64, 2048).tiles(image)] == sums


async def test_smolvlm_gives_transformers_answer():
    async with strata.Engine.open(f"{SMOLVLM}:F16", device="cpu", image_max_tokens=64, kv="fp16") as engine:
        messages = [user(circle(), QUESTION)]
        tokens, _ = await seen(engine, messages, 6)
        ids = engine._text.encode_chat(messages, {}, 100)
    asked = [1780, 2380, 314, 260, 7842, 47, 49279, 198, 9519, 9531, 42]
    assert ids == [1, 11126, 42, 49189, 49152, *[49190] * 64, 49189, *asked]
    assert [token.id for token in tokens] == [378, 7842, 314, 2382, 30, 49279]
    expected = {378: -0.2295, 330: -2.5391, 3950: -2.9243}
    assert {each.id: each.logprob for each in tokens[0].top_logprobs[:3]} == pytest.approx(
        expected, abs=reference_files.TOLERANCE
    )


@pytest.fixture(scope="module")
def screenshot():
    from playwright.sync_api import sync_playwright  # only the `verify` extra has it

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(**launch_options()).new_page(
            viewport={"width": 1280, "height": 720}
        )
        page.set_content("<h1>Build report</h1><p style='font-size: 28px'>The password is <b>walnut</b>.</p>")
        return page.screenshot()


@pytest.fixture(scope="module")
def smolvlm():
    with live_server(SMOLVLM, max_context=4096) as server:
        server.service.defaults = {"temperature": 0}
        yield server


@pytest.mark.parametrize("route", ROUTES)
def test_each_protocol_gives_that_answer(route):
    with live_server(SMOLVLM, max_context=512, image_max_tokens=64) as server:
        server.service.defaults = {"temperature": 0}
        fields = question(route, [image_part(route, circle()), text_part(route, QUESTION)], cap=20)
        assert server.ask(route, True, fields).text == " The circle is red."


@pytest.mark.parametrize(("route", "stream"), EVERY_WAY)
def test_it_reads_a_word_from_a_screenshot(screenshot, smolvlm, route, stream):
    parts = [image_part(route, screenshot), text_part(route, "What is the password?")]
    fields = question(route, parts, cap=20)
    if stream:
        fields = with_tool_result(route, question(route, "Take a screenshot.", cap=20), parts)
    assert "walnut" in smolvlm.ask(route, stream, fields).text.lower()
