"""Finding GPUs through the system's Level Zero loader, and saying why there are none."""

import ctypes
import os
from pathlib import Path

from strata._errors import DeviceError
from strata.ze.adapter import Adapter, find_adapters

_LOADER = "libze_loader.so.1"
_RENDER_NODES = Path("/dev/dri")


def find_gpus() -> list[Adapter]:
    """The GPUs, discrete cards first. Never empty: a DeviceError gives the reason instead."""
    name = os.environ.get("STRATA_ZE_LOADER") or _LOADER
    try:
        library = ctypes.CDLL(name)
    except OSError as error:
        remedy = "install the libze1 package" if name == _LOADER else "correct STRATA_ZE_LOADER"
        raise DeviceError(f"no Level Zero loader ({error}): {remedy}") from None

    def resolve(function: str) -> int | None:
        return ctypes.cast(getattr(library, function, None) or 0, ctypes.c_void_p).value

    try:
        gpus = [adapter for adapter in find_adapters(resolve) if adapter.info.kind == "gpu"]
    except DeviceError as error:
        raise DeviceError(f"Level Zero finds no GPU ({error}): {_diagnose()}") from None
    if not gpus:
        raise DeviceError(f"Level Zero finds no GPU: {_diagnose()}")
    return gpus


def _diagnose() -> str:
    nodes = sorted(_RENDER_NODES.glob("renderD*"))
    if not nodes:
        return f"{_RENDER_NODES} has no render node; load the xe or i915 module, or give it to the container"
    for node in nodes:
        if not os.access(node, os.R_OK | os.W_OK):
            return f"no permission to open {node}; join the group that owns it and log in again"
    return "install Intel's GPU driver (libze-intel-gpu1), in a version that knows the card"
