"""`strata list`, `pull`, `show` and `rm`, against a mock hub."""

import fcntl
import re
from pathlib import PurePath

import pytest

from strata import Engine, ModelError
from strata.cli.main import main
from strata.weights.hub import names
from strata.weights.hub.resolve import fetch_checkpoint, resolve
from tests.support import tiny_model
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import collect


def files(folder):
    return {path for path in folder.rglob("*") if path.is_file() or path.is_symlink()}


@pytest.fixture
def strata(hub, call, tiny_gguf, tmp_path):
    other = tiny_model.write(tmp_path / "other.gguf", edit=lambda _, w: w["output_norm.weight"].fill(2))
    same = tiny_gguf.read_bytes()
    hub.repositories["o/m"] = {"m-Q4_K_M.gguf": same, "m-Q8_0.gguf": other.read_bytes(), "m-F16.gguf": same}

    def strata(*arguments):
        status, out, err = call(main, *arguments)
        assert status == 0, err
        return out

    return strata


def test_pull_list_show_and_rm(strata, hub, tmp_path, refused):
    assert "No model has been downloaded" in strata("list")
    assert strata("pull", "https://huggingface.co/o/m/blob/main/m-Q8_0.gguf").startswith(
        "o/m:m-Q8_0.gguf is ready"
    )
    before = files(tmp_path)
    for name in "hf:o/m", "hf.co/o/m:Q4_K_M", "hf:o/m:F16":
        strata("pull", name)
    size = f"{len(hub.repositories['o/m']['m-F16.gguf']) / 1e6:.1f} MB"
    hub.requests.clear()
    assert re.search(rf"(?m)^hf:o/m:Q4_K_M, hf:o/m +{size} +none$", strata("list"))
    assert re.search(rf"name +o/m\narchitecture +qwen3moe\n(?s:.*)size +{size}\n", strata("show", "hf:o/m"))

    everything = files(tmp_path)
    assert "no model called hf:o/x has been" in refused(main, "rm", "hf:o/m", "hf:o/x", status=1)
    assert "a file of your own" in refused(main, "rm", tmp_path / "other.gguf")
    assert strata("rm", "--dry-run", "o/m:F16").startswith("would remove hf:o/m:F16")
    assert files(tmp_path) == everything
    assert strata("rm", "hf:o/m:F16") == "removed hf:o/m:F16, which frees 0.0 MB\n"  # its blob is shared
    assert resolve("hf:o/m").read_bytes() == hub.repositories["o/m"]["m-Q4_K_M.gguf"]
    assert strata("rm", "hf:o/m") == f"removed hf:o/m:Q4_K_M, which frees {size}\n"
    assert {path for path in files(tmp_path) if ".locks" not in path.parts} == {
        path for path in before if ".locks" not in path.parts
    }
    assert not hub.requests


def test_a_name_without_a_size_means_the_only_one(strata, refused):
    strata("pull", "hf:o/m:Q8_0")
    strata("pull", "hf:o/m:F16")
    assert "could be hf:o/m:F16 or hf:o/m:Q8_0" in refused(main, "rm", "hf:o/m")
    strata("rm", "hf:o/m:f16")
    assert strata("rm", "hf:o/m").startswith("removed hf:o/m:Q8_0")


def test_an_unfinished_download_is_listed_and_removed_but_not_while_it_runs(strata, hub, tmp_path, refused):
    def give_up(stage, done, total):
        if done:
            raise InterruptedError

    hub.stall = True
    with pytest.raises(ModelError):
        resolve("hf:o/m:Q8_0", progress=give_up)
    assert re.search(r"hf:o/m:Q8_0 .* unfinished", strata("list"))
    with (tmp_path / "cache/models/o/m/lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another process is fetching" in refused(main, "rm", "hf:o/m:Q8_0", status=1)
    assert list(tmp_path.rglob("*.partial"))
    strata("rm", "hf:o/m:Q8_0")
    assert not list(tmp_path.rglob("*.partial")) and "No model" in strata("list")


async def test_conversations_count_and_go_with_their_model(strata, workers, kept_conversations):
    for name in "hf:o/m", "hf:o/m:Q8_0":
        async with Engine.open(name, max_context=2048, prefill=512) as engine:
            await collect(engine.generate([1] * 1500, max_tokens=1))
    listed = strata("list")
    assert (
        len(re.findall(r"(?m)^hf:o/m\S* .* 1, in [\d.]+ MB$", listed)) == 2 and "all models: 2, in" in listed
    )
    assert "and 1 kept conversation," in strata("rm", "hf:o/m:Q8_0")
    assert "1, in" in strata("list") and len(files(kept_conversations)) == 1
    strata("rm", "--conversations")
    assert not files(kept_conversations) and "hf:o/m" in strata("list")


@pytest.mark.long
@pytest.mark.parametrize("command", ["pull", "convert"])
@pytest.mark.parametrize("was_there", [False, True])
def test_a_checkpoint_stays_only_if_it_was_there_before(strata, hub, tmp_path, command, was_there):
    write_checkpoint(tmp_path / "source", "granitemoe")
    hub.add_folder("o/tiny", tmp_path / "source")
    if was_there:
        fetch_checkpoint("hf:o/tiny")
    strata(command, "hf:o/tiny", *[tmp_path] * (command == "convert"))
    if command == "pull":
        assert strata("rm", "hf:o/tiny").startswith("removed hf:o/tiny")
        assert {path.name for path in files(tmp_path / "cache")} == {"lock"}
    weights = hub.repositories["o/tiny"]["model.safetensors"]
    assert any(path.read_bytes() == weights for path in files(tmp_path / "hf")) == was_there


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("hf.co/o/m", "hf:o/m"),
        ("hf.co/o/m:latest", "hf:o/m"),
        ("HF.co/o/m:Q4_K_M", "hf:o/m:Q4_K_M"),
        ("https://huggingface.co/o/m/ ", "hf:o/m"),
        ("https://huggingface.co/o/m#readme", "hf:o/m"),
        ("https://huggingface.co/o/m/tree/main", "hf:o/m"),
        ("https://huggingface.co/o/m/tree/main/UD-IQ1_S", "hf:o/m:UD-IQ1_S"),
        ("https://huggingface.co/o/m/resolve/main/a%2Bb.gguf?download=true", "hf:o/m:a+b.gguf"),
        ("https://huggingface.co/o/m?show_file_info=Q8_0%2Fm.gguf", "hf:o/m:Q8_0/m.gguf"),
        ("huggingface.co/o/m/blob/main/Q/m-00002-of-00003.gguf", "hf:o/m:Q/m-00001-of-00003.gguf"),
    ],
)
def test_a_pasted_address_is_a_hub_name(given, meant):
    assert names.spelled_out(given) == meant


def test_another_revision_is_not_taken_for_main():
    with pytest.raises(ModelError, match="only the main branch"):
        names.spelled_out("https://huggingface.co/o/m/blob/v2/m.gguf")


def test_a_folder_stands_for_its_one_model(tmp_path):
    (tmp_path / "Q8_0").mkdir()
    first = "Q8_0/m-00001-of-00002.gguf"
    for name in first, "Q8_0/m-00002-of-00002.gguf", "mmproj-F16.gguf", "._m.gguf", "README.md":
        (tmp_path / name).touch()
    assert resolve(tmp_path) == tmp_path / first
    (tmp_path / "n.gguf").touch()
    with pytest.raises(ModelError, match="holds several models"):
        resolve(tmp_path)


@pytest.mark.parametrize(
    ("path", "own", "shown"),
    [
        ("a/m.gguf", "Qwen3 30B A3B", "Qwen3 30B A3B"),
        ("a/Flash-IQ3_S-00001-of-00002.gguf", "9F2C41D07B3E5A6C8D901234Abcdef0123456789", "Flash-IQ3_S"),
        ("a/Flash.gguf", "Hf_Model", "Flash"),
        ("Granite/model.gguf", "", "Granite"),
    ],
)
def test_a_file_is_shown_by_a_name_that_says_something(path, own, shown):
    assert names.of_file(PurePath(path), own) == shown
