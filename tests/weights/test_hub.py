"""Model names, resolved against a mock hub."""

import fcntl
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from strata import ModelError
from strata.weights.gguf_files import added_settings
from strata.weights.gguf_files.model_file import open_model
from strata.weights.hub import choice, client
from strata.weights.hub.resolve import fetch_checkpoint, resolve
from tests.support import tiny_model
from tests.support.checkpoints import write_checkpoint


class AbortError(Exception):
    pass


def abort():
    raise AbortError


pytestmark = pytest.mark.usefixtures("hub")


def test_a_path_stands_for_itself(hub):
    assert resolve("~/a.gguf") == Path.home() / "a.gguf"
    assert resolve(Path("hf:a/b")) == Path("hf:a/b")
    assert not hub.requests


@pytest.mark.parametrize(
    "name",
    ["hf:", "hf:a", "hf:a/b/c", "hf:../b", "hf:a/..", "hf:a/b:", "hf:a/b\nc", "https://example.org/a/b"],
)
def test_a_malformed_name_is_refused_without_a_request(hub, name):
    with pytest.raises(ModelError, match="write hf:OWNER/REPO"):
        resolve(name)
    assert not hub.requests


def test_a_checkpoint_is_converted_once_and_then_needs_no_hub(hub, tmp_path, capfd):
    write_checkpoint(tmp_path / "source", "granitemoe")
    hub.add_folder("owner/tiny", tmp_path / "source")
    leftover = tmp_path / "cache/models/owner/tiny/.killed.partial"
    leftover.parent.mkdir(parents=True)
    leftover.touch()
    last = {}

    path = resolve("hf:owner/tiny", progress=lambda stage, done, total: last.update({stage: (done, total)}))

    model = open_model(path)
    assert model.text("general.name") == "owner/tiny"
    assert model.tensors["token_embd.weight"].type.name == "Q8_0"
    assert last["download"] == (len(hub.repositories["owner/tiny"]["model.safetensors"]),) * 2
    assert last["convert"] == (sum(tensor.nbytes for tensor in model.tensors.values()),) * 2
    assert not leftover.exists()
    assert capfd.readouterr() == ("", "")
    hub.requests.clear()
    assert resolve("hf:owner/tiny") == resolve("hf:owner/tiny:q8_0") == path
    assert not hub.requests

    hub.downloads.clear()
    assert open_model(resolve("hf:owner/tiny:F16")).tensors["token_embd.weight"].type.name == "F16"
    assert hub.downloads == ["model.safetensors"]  # which the first conversion did not keep


def test_what_cannot_be_converted_costs_no_weights(hub, tmp_path):
    write_checkpoint(tmp_path / "source", "llama", architectures=["BertModel"])
    hub.add_folder("owner/tiny", tmp_path / "source")
    with pytest.raises(ModelError, match="not 'Q4_K_M'; run llama-quantize"):
        resolve("hf:owner/tiny:Q4_K_M")
    with pytest.raises(ModelError, match="hf:owner/tiny has the architecture 'BertModel'"):
        fetch_checkpoint("hf:owner/tiny")
    assert "model.safetensors" not in hub.downloads


def test_only_the_shards_of_the_chosen_model_are_downloaded(hub):
    shards = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
    hub.repositories["owner/m"] = {name: name.encode() for name in ["m-Q4_K_M.gguf", *shards, "README.md"]}

    path = resolve("hf:owner/m:q8_0")

    assert hub.downloads == shards
    assert [file.read_text() for file in sorted(path.parent.iterdir())] == shards
    hub.requests.clear()
    assert resolve("hf:owner/m:Q8_0") == path
    assert not hub.requests

    second = path.with_name(Path(shards[1]).name)
    second.unlink()
    assert resolve("hf:owner/m:Q8_0") == path
    assert second.read_text() == shards[1]


@pytest.mark.parametrize(
    ("refusal", "message"),
    [(None, "was not found"), ((403, "GatedRepo"), "is gated"), ((400, "Other"), "answered HTTP 400")],
)
def test_a_refusal_is_one_line_with_the_name(hub, refusal, message):
    hub.refusal = refusal
    with pytest.raises(ModelError, match=message) as caught:
        resolve("hf:owner/m")
    assert "hf:owner/m" in str(caught.value)
    assert "\n" not in str(caught.value)


def test_offline_mode_is_obeyed(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE is set"):
        resolve("hf:owner/m")
    assert not hub.requests


def test_an_unusable_cache_folder_is_named(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(ModelError, match=f"{tmp_path}/cache.*set STRATA_CACHE"):
        resolve("hf:owner/m")


def test_a_stalled_download_can_be_aborted_and_tried_again(hub):
    hub.repositories["owner/m"] = {"m.gguf": bytes(range(256)) * 100}
    hub.stall = True

    def progress(*_):
        if hub.stalled.is_set():
            raise AbortError

    with pytest.raises(AbortError):
        resolve("hf:owner/m", progress=progress)
    hub.stall = False
    assert resolve("hf:owner/m").read_bytes() == bytes(range(256)) * 100


def test_an_interrupted_checkpoint_is_resumed(hub, tmp_path):
    write_checkpoint(tmp_path / "source", "llama")
    hub.add_folder("owner/tiny", tmp_path / "source")
    weights = hub.repositories["owner/tiny"]["model.safetensors"]
    repository = client.Repository("owner/tiny", lambda _, done, total: done and hub.stall and abort())
    hub.stall = True
    with pytest.raises(AbortError):
        repository.download(["model.safetensors"])
    hub.stall = False
    assert (repository.download(["model.safetensors"]) / "model.safetensors").read_bytes() == weights
    assert hub.sent < len(weights) // 2 + len(weights)  # the half that was sent first, and a fresh start


def test_silence_has_a_deadline(hub):
    hub.repositories["owner/m"] = {"m.gguf": b"data"}
    hub.stall = True
    repository = client.Repository("owner/m", lambda *_: None)
    repository.stall_seconds = 0.5
    with pytest.raises(ModelError, match="sent nothing for"):
        repository.download(["m.gguf"])


def test_a_second_process_waits_and_uses_the_first_one_s_conversion(hub, tmp_path):
    folder = tmp_path / "cache/models/owner/m"
    folder.mkdir(parents=True)
    waiting = threading.Event()
    with ThreadPoolExecutor() as pool, (folder / "lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        second = pool.submit(resolve, "hf:owner/m", progress=lambda *_: waiting.set())
        assert waiting.wait(60)
        added_settings.store(tiny_model.write(folder / "m-Q8_0.gguf"), {}, complete=True)
    assert second.result() == folder / "m-Q8_0.gguf"
    assert not hub.requests


@pytest.mark.parametrize(
    ("files", "quant", "chosen"),
    [
        (["m-Q8_0.gguf", "m.q4_k_m.gguf", "m-F16.gguf"], None, "m.q4_k_m.gguf"),
        (["m.gguf", "mmproj-F16.gguf", "imatrix.gguf"], None, "m.gguf"),
        (["m-BF16.gguf", "m-F16.gguf"], "f16", "m-F16.gguf"),
        (["m-IQ4_XS.gguf", "m-Q4_K.gguf", "m-Q4_K_M.gguf"], "Q4_K", "m-Q4_K.gguf"),
        (["m-UD-Q4_K_XL.gguf", "m-Q8_0.gguf"], "Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        (["a-Q8_0.gguf", "b-Q8_0.gguf"], "b-Q8_0.gguf", "b-Q8_0.gguf"),
        (["m-Q8_0.gguf", "m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"], None, "m-Q8_0.gguf"),
    ],
)
def test_the_choice_among_a_repository_s_files(files, quant, chosen):
    assert choice.choose(choice.gguf_models(files), quant, "owner/m") == chosen


def test_no_single_choice_lists_the_options():
    models = ["a-Q8_0.gguf", "b-Q8_0.gguf", "a-F16.gguf"]
    with pytest.raises(ModelError, match=r"several models.* from a-Q8_0.gguf, b-Q8_0.gguf$"):
        choice.choose(models, None, "owner/m")
    with pytest.raises(ModelError, match=r"has no Q2_K.* from a-Q8_0.gguf, b-Q8_0.gguf, F16$"):
        choice.choose(models, "Q2_K", "owner/m")
