"""From a `--device` value to an open device. Drivers are imported only when one is opened."""

import dataclasses
import logging
import re
from typing import TYPE_CHECKING

from strata._errors import DeviceError, OptionError

if TYPE_CHECKING:
    from strata.bridge.backend import Backend
    from strata.ze.device import Device

_log = logging.getLogger(__name__)

_SPEC = re.compile(r"(auto|cpu|cuda)|(gpu)(?::([0-9]{1,4}))?|(sim):(a770|b70)")


@dataclasses.dataclass(frozen=True)
class DeviceSpec:
    kind: str  # auto, cpu, gpu, cuda or sim
    index: int = 0  # for gpu
    card: str = ""  # for sim


def parse_device(spec: str) -> DeviceSpec:
    match = _SPEC.fullmatch(spec.strip().lower())
    if match is None:
        raise OptionError(f"unknown device {spec!r}: use auto, cpu, gpu, gpu:N, cuda, sim:a770 or sim:b70")
    plain, gpu, index, sim, card = match.groups()
    return DeviceSpec(plain or gpu or sim, int(index or 0), card or "")


def open_device(spec: str, *, threads: int | None = None) -> "Device":
    """`threads` is the number that run kernels, wherever the CPU runs them."""
    from strata.bridge.driver import Driver

    choice = parse_device(spec)
    if threads is not None and threads < 1:
        raise OptionError(f"threads must be at least 1, not {threads}")
    if choice.kind == "gpu":
        return _open_gpu(choice.index)
    if choice.kind == "auto":
        try:
            return _open_gpu(0)
        except DeviceError as error:
            _log.warning("running on the CPU; %s", error)
    return Driver(_backend(choice, threads)).open()


def _open_gpu(index: int) -> "Device":
    from strata.ze.device import Device
    from strata.ze.loader import find_gpus

    gpus = find_gpus()
    if index >= len(gpus):
        found = ", ".join(f"gpu:{number} ({gpu.info.name})" for number, gpu in enumerate(gpus))
        raise OptionError(f"there is no gpu:{index}: use {found}")
    return Device(gpus[index])


def _backend(choice: DeviceSpec, threads: int | None) -> "Backend":
    if choice.kind == "cuda":
        from strata.bridge.cuda import CudaBackend

        return CudaBackend()
    if choice.kind == "sim":
        from strata.bridge.sim.backend import SimBackend
        from strata.bridge.sim.cards import CARDS

        return SimBackend(CARDS[choice.card], threads)
    from strata.bridge.cpu import CpuBackend

    return CpuBackend(threads)
