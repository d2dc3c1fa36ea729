"""The devices that kernel and model tests run on."""

import os

# One of each kernel shape. On a machine with a card: STRATA_TEST_DEVICES=gpu, or cuda.
DEVICES = os.environ.get("STRATA_TEST_DEVICES", "cpu,sim:b70").split(",")
