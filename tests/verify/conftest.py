import pytest

from tests.support import real_models


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder of llama.cpp's programs."""
    return real_models.llama_cpp_bin()


@pytest.fixture(scope="session")
def llama_cpp_source():
    return real_models.llama_cpp_source()


@pytest.fixture(scope="session")
def llama_cpp_python():
    """An interpreter that can run llama.cpp's converter, and so has transformers."""
    return real_models.llama_cpp_python()


@pytest.fixture(scope="session")
def real_model():
    """`real_model("granite", "Q4_K_M")` is that file's path. The other name is "smollm2"."""
    return real_models.real_model
