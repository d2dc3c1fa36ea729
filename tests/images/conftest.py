import functools

import pytest

from tests.support import vision_files


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """`model("qwen4exp")` is that tiny model with its tower, under a template with roles."""
    return functools.cache(
        lambda name: vision_files.write(tmp_path_factory.mktemp(name), name, vision_files.CHATML)
    )
