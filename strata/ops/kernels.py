"""The kernels that have been built for one device."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace

import anyio
import anyio.to_thread

from strata._errors import DeviceError, DeviceLostError
from strata._paths import SPIRV_DIR
from strata.ops.catalogue import Target, needs_large_registers
from strata.ops.program import KernelId
from strata.ze.adapter import DeviceInfo
from strata.ze.device import Device
from strata.ze.module import Kernel, Module

_MAX_BUILDERS = 8  # each takes a few hundred megabytes while it compiles

_Variant = tuple[str, tuple[int, ...]]  # a module's name and its constants


def target_of(info: DeviceInfo) -> Target:
    xmx = (8 if 8 in info.sub_group_sizes else 16) if info.matrix_engines else 0
    return Target(info.kind, info.compute_units, xmx)


class Kernels:
    def __init__(self, device: Device, *, beside_card: bool = False) -> None:
        self.target = replace(target_of(device.info), beside_card=beside_card)
        self._device = device
        self._modules: dict[_Variant, Module] = {}

    async def build(
        self,
        kernels: Iterable[KernelId],
        progress: Callable[[int, int], object] = lambda *_: None,
        *,
        forgiving: bool = False,
    ) -> dict[_Variant, str]:
        """Builds the modules that these need, and no others. `progress` gets the count done and the total.

        If `forgiving`, a fast module that the driver refuses is no error, and is returned with the reason.
        """
        wanted = {kernel.variant: kernel for kernel in kernels if kernel.variant not in self._modules}
        faults = {}
        limiter = anyio.CapacityLimiter(min(len(os.sched_getaffinity(0)), _MAX_BUILDERS))

        async def build(variant: _Variant) -> None:
            try:
                self._modules[variant] = await anyio.to_thread.run_sync(self._load, *variant, limiter=limiter)
            except DeviceError as error:
                if isinstance(error, DeviceLostError) or not (forgiving and wanted[variant].fast):
                    raise
                faults[variant] = f"does not build ({error})"
            progress(len(wanted.keys() & self._modules.keys()), len(wanted))

        progress(0, len(wanted))
        async with anyio.create_task_group() as tasks:
            for variant in sorted(wanted):
                tasks.start_soon(build, variant)
        return faults

    def passed(self, kernel: KernelId) -> bool:
        """Whether its module has ever passed its trial with this device and driver."""
        return kernel.variant in self._modules and self._modules[kernel.variant].passed()

    def note_pass(self, kernel: KernelId) -> None:
        self._modules[kernel.variant].note_pass()

    def __getitem__(self, kernel: KernelId) -> Kernel:
        return self._modules[kernel.variant].kernel(kernel.name, indirect=kernel.indirect)

    def _load(self, module: str, constants: tuple[int, ...]) -> Module:
        spirv = (SPIRV_DIR / f"{module}.spv").read_bytes()
        return self._device.load_module(
            spirv, dict(enumerate(constants)), large_registers=needs_large_registers(module)
        )
