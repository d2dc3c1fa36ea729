"""The devices that kernel and model tests run on."""

import os

import pytest

# One of each kernel shape. On a machine with a card: STRATA_TEST_DEVICES=gpu, or cuda.
DEVICES = os.environ.get("STRATA_TEST_DEVICES", "cpu,sim:b70").split(",")
# Those with matrix engines. The two impersonated cards have different forms of them.
CARDS = [name for name in DEVICES if name != "cpu"] + ["sim:a770"] * ("sim:b70" in DEVICES)
# For a case that runs on CARDS, where a real one builds quickly.
SLOW_TO_BUILD = [pytest.mark.verify] * any(name.startswith("sim:") for name in CARDS)


def slow_on_sims(devices=DEVICES):
    """An impersonated card takes seconds to build each kernel, so these cases wait for `make verify`."""
    return [
        pytest.param(name, marks=pytest.mark.verify if name.startswith("sim:") else ()) for name in devices
    ]
