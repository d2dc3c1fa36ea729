import numpy as np
import pytest

from tests.support.devices import DEVICES
from tests.support.rig import Rig


@pytest.fixture(scope="module", params=DEVICES)
def rig(request, tmp_path_factory):
    rig = Rig(request.param, tmp_path_factory.mktemp("weights"))
    yield rig
    rig.close()


@pytest.fixture
def rng():
    return np.random.default_rng(7)
