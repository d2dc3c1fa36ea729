"""Living with a busy hub, with the other users of its cache, and with what earlier runs left."""

import os
import shutil
import subprocess
import sys
from itertools import pairwise

import pytest

from strata import ModelError
from strata.weights.conversion.convert import convert
from strata.weights.gguf_files.added_settings import with_added_settings
from strata.weights.gguf_files.model_file import open_model
from strata.weights.hub.resolve import fetch_checkpoint, resolve
from tests.support.checkpoints import write_checkpoint, write_json

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("hub")]

WINDOW, TEMPERATURE = "llama.attention.sliding_window", "general.sampling.temp"


def hf(*arguments):
    """Runs the hub's own command, which stands for any other tool."""
    subprocess.run([sys.executable, "-m", "huggingface_hub.cli.hf", *arguments], check=True, timeout=120)


@pytest.fixture
def data(hub, tiny_gguf):
    hub.repositories["owner/m"] = {"m-Q8_0.gguf": tiny_gguf.read_bytes(), "m-F16.gguf": b"other"}
    return tiny_gguf.read_bytes()


@pytest.fixture
def checkpoint(hub, tmp_path):
    source = tmp_path / "source"
    write_checkpoint(source, "llama", architectures=["MistralForCausalLM"], sliding_window=64)
    write_json(source / "generation_config.json", {"temperature": 0.25})
    hub.add_folder("owner/tiny", source)
    return source


def test_pruning_keeps_the_model_even_after_main_has_moved_on(hub, data):
    path = resolve("hf:owner/m")
    hub.revision = "2" * 40
    hf("download", "owner/m", "m-F16.gguf")
    hf("cache", "prune", "--yes")
    assert path.read_bytes() == data


def test_a_start_protects_a_download_that_has_no_ref(hub, data):
    path = resolve("hf:owner/m")
    shutil.rmtree(path.parents[2] / "refs")  # as 0.1.0 left it
    hub.requests.clear()
    assert resolve("hf:owner/m") == path
    assert not hub.requests
    hf("cache", "prune", "--yes")
    assert path.read_bytes() == data


def test_other_tools_find_a_download_offline(data, monkeypatch):
    resolve("hf:owner/m")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hf("download", "owner/m", "m-Q8_0.gguf")


def test_a_passing_error_at_every_step_is_survived(hub):
    steps = [("GET", "info"), ("GET", "tree"), ("HEAD", "resolve"), ("GET", "resolve")]
    hub.repositories["owner/m"] = {"m.gguf": b"weights"}
    hub.setbacks = {step: [503] for step in steps}
    assert resolve("hf:owner/m").read_bytes() == b"weights"
    assert not any(hub.setbacks.values())


def test_a_passing_error_for_a_small_file_is_survived(hub, checkpoint):
    hub.setbacks = {("HEAD", "resolve"): [503], ("GET", "resolve"): [503]}
    assert (fetch_checkpoint("hf:owner/tiny") / "config.json").exists()
    assert not any(hub.setbacks.values())


def test_retry_after_is_obeyed(hub, data):
    hub.setbacks, hub.retry_after = {("GET", "resolve"): [429]}, 5
    assert resolve("hf:owner/m").read_bytes() == data
    assert max(later - earlier for earlier, later in pairwise(hub.times)) >= 5


def test_a_listing_of_several_pages(hub):
    hub.repositories["owner/m"] = {"README.md": b"", "a.png": b"", "m.gguf": b"weights"}
    hub.page_size = 1
    assert resolve("hf:owner/m").read_bytes() == b"weights"


def test_a_cache_without_links_holds_the_weights_once(data, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", "1")
    path = resolve("hf:owner/m")
    assert not path.is_symlink()
    assert [file for file in (tmp_path / "hf").rglob("*") if file.stat().st_size == len(data)] == [path]


@pytest.mark.parametrize("variable", [("HF_HUB_OFFLINE", "1"), None], ids=["offline", "refused"])
def test_a_file_that_another_tool_cached_needs_no_hub(hub, data, monkeypatch, variable):
    hf("download", "owner/m", "m-Q8_0.gguf")
    hub.revision = "2" * 40
    hf("download", "owner/m", "m-F16.gguf")
    hub.refusal = (403, "GatedRepo")
    if variable:
        monkeypatch.setenv(*variable)
    assert resolve("hf:owner/m:Q8_0").read_bytes() == data
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE is set" if variable else "is gated"):
        resolve("hf:owner/m:Q4_K_M")


def test_a_checkpoint_that_another_tool_cached_is_converted_offline_only_if_whole(checkpoint, monkeypatch):
    hf("download", "owner/tiny", "config.json", "model.safetensors")
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="HF_HUB_OFFLINE is set"):
        patch.setenv("HF_HUB_OFFLINE", "1")
        resolve("hf:owner/tiny")
    hf("download", "owner/tiny")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert open_model(resolve("hf:owner/tiny")).number(TEMPERATURE) == 0.25


@pytest.mark.parametrize("length", [0, 100, -1000])
def test_a_truncated_conversion_is_made_again(hub, checkpoint, length):
    path = resolve("hf:owner/tiny")
    whole = path.read_bytes()
    path.write_bytes(whole[:length])
    hub.downloads.clear()
    assert resolve("hf:owner/tiny").read_bytes() == whole
    assert hub.downloads == ["model.safetensors"]


def test_a_truncated_download_is_fetched_again(data):
    os.truncate(resolve("hf:owner/m"), len(data) // 2)
    assert resolve("hf:owner/m").read_bytes() == data


def test_truncated_files_of_a_checkpoint_are_fetched_again(checkpoint):
    cached = fetch_checkpoint("hf:owner/tiny")
    for name in ("tokenizer.json", "model.safetensors"):
        os.truncate(cached / name, 10)
    for file in fetch_checkpoint("hf:owner/tiny").iterdir():
        assert file.read_bytes() == (checkpoint / file.name).read_bytes()


@pytest.fixture
def old_conversion(checkpoint, tmp_path):
    """The cache as 0.1.0 left it: a name's record, and a file with neither the window nor the sampling."""
    folder = tmp_path / "cache/models/owner/tiny"
    folder.mkdir(parents=True)
    write_checkpoint(tmp_path / "bare", "llama")
    convert(tmp_path / "bare", folder / "tiny-Q8_0.gguf", name="owner/tiny")
    (folder / "default.path").write_text(str(folder / "tiny-Q8_0.gguf"))
    return folder / "tiny-Q8_0.gguf"


def settings_of(name):
    metadata = with_added_settings(open_model(resolve(name))).metadata
    return metadata.get(WINDOW), metadata.get(TEMPERATURE)


def test_an_old_conversion_gets_its_lost_settings_without_its_weights(hub, old_conversion):
    before = old_conversion.read_bytes()
    assert settings_of("hf:owner/tiny") == (64, 0.25)
    assert hub.downloads == ["config.json", "generation_config.json"]
    assert old_conversion.read_bytes() == before

    hub.requests.clear()
    assert settings_of("hf:owner/tiny:Q8_0") == (64, 0.25)
    assert not hub.requests


def test_offline_an_old_conversion_gets_the_window_from_the_cached_checkpoint(old_conversion, monkeypatch):
    hf("download", "owner/tiny", "config.json")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert settings_of("hf:owner/tiny") == (64, None)


def test_with_no_hub_and_no_checkpoint_an_old_conversion_opens_and_the_hub_is_asked_a_day_later(
    hub, old_conversion
):
    hub.refusal = (404, "RepoNotFound")
    assert settings_of("hf:owner/tiny") == (None, None)
    hub.refusal = None
    assert settings_of("hf:owner/tiny") == (None, None)
    for file in old_conversion.parent.iterdir():
        os.utime(file, (0, 0))
    assert settings_of("hf:owner/tiny") == (64, 0.25)
