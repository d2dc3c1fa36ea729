import os
import signal
from pathlib import Path

import pytest

from tests.support import tiny_model

# A shell's background job ignores Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Compiled kernels are kept from run to run, apart from the user's own.
os.environ.setdefault("STRATA_CACHE", str(Path(__file__).parent.parent / ".kernel_cache"))


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    return tiny_model.write(tmp_path_factory.mktemp("models") / "tiny.gguf")
