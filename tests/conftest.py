import pytest

from tests.support import tiny_model


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    return tiny_model.write(tmp_path_factory.mktemp("models") / "tiny.gguf")
