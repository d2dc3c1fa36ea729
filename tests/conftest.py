import json
import logging
import os
import signal
import uuid
from pathlib import Path

import pytest

from tests.support import mock_hub, tiny_model

# A shell's background job ignores Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Compiled kernels are kept from run to run, apart from the user's own.
os.environ.setdefault("STRATA_CACHE", str(Path(__file__).parent.parent / ".kernel_cache"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A whole model on an impersonated card needs a score of kernels, each taking seconds to build.

    So do the many forms of the kernels for matrix engines, KV types and weight types.
    """
    for item in items:
        runs_models = bool(
            {"engine", "experts", "images", "models", "references"} & {*item.path.parts[-3:-1]}
        )
        has_many_forms = item.path.name.startswith(("test_xmx_", "test_kv_types")) or item.name.startswith(
            "test_matmuls_at_awkward_sizes"
        )
        if "sim:" in item.name and (runs_models or has_many_forms):
            item.add_marker("long")


@pytest.fixture(scope="session", autouse=True)
def profiles_of_wider_fixtures(tmp_path_factory):
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("settings"))  # without the user's own
    os.environ["STRATA_PROFILES"] = str(tmp_path_factory.mktemp("profiles"))
    os.environ["STRATA_CONVERSATIONS"] = str(tmp_path_factory.mktemp("conversations"))


@pytest.fixture(autouse=True)
def log_level():
    """A command that is run in this process sets it, and later tests would hear more than they expect."""
    yield
    logging.getLogger("strata").setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def kept_profiles(tmp_path_factory, monkeypatch):
    """What one test's engines learn about a model must not reach the next test."""
    folder = tmp_path_factory.getbasetemp() / "kept" / uuid.uuid4().hex
    monkeypatch.setenv("STRATA_PROFILES", str(folder))
    return folder


@pytest.fixture(autouse=True)
def kept_conversations(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / "conversations" / uuid.uuid4().hex
    monkeypatch.setenv("STRATA_CONVERSATIONS", str(folder))
    return folder


@pytest.fixture(autouse=True)
def incidents(tmp_path_factory, monkeypatch):
    """Reads the reports of this test's faults, oldest first."""
    folder = tmp_path_factory.getbasetemp() / "incidents" / uuid.uuid4().hex
    monkeypatch.setenv("STRATA_INCIDENTS", str(folder))
    return lambda: [json.loads(path.read_text()) for path in sorted(folder.glob("*"), key=os.path.getmtime)]


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    return tiny_model.write(tmp_path_factory.mktemp("models") / "tiny.gguf")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with mock_hub.serving() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("HF_HUB_DISABLE_UPDATE_CHECK", "1")  # or the `hf` command would ask PyPI
        monkeypatch.setenv("STRATA_CACHE", str(tmp_path / "cache"))
        yield hub


@pytest.fixture
def no_fast_kernel_is_set_aside(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if "fast kernel" in record.getMessage()]
