"""The kernels that have been built for one device."""

import os
from collections.abc import Callable, Iterable

import anyio
import anyio.to_thread

from strata._paths import SPIRV_DIR
from strata.ops.catalogue import Target, needs_large_registers
from strata.ops.program import KernelId
from strata.ze.device import Device
from strata.ze.module import Kernel, Module

_MAX_BUILDERS = 8  # each takes a few hundred megabytes while it compiles

_Variant = tuple[str, tuple[int, ...]]  # a module's name and its constants


class Kernels:
    def __init__(self, device: Device) -> None:
        info = device.info
        xmx = (8 if 8 in info.sub_group_sizes else 16) if info.matrix_engines else 0
        self.target = Target(info.kind, info.compute_units, xmx)
        self._device = device
        self._modules: dict[_Variant, Module] = {}

    async def build(
        self, kernels: Iterable[KernelId], progress: Callable[[int, int], object] = lambda *_: None
    ) -> None:
        """Builds the modules that these need, and no others. `progress` gets the count done and the total."""
        wanted = {(kernel.module, kernel.constants) for kernel in kernels} - self._modules.keys()
        limiter = anyio.CapacityLimiter(min(len(os.sched_getaffinity(0)), _MAX_BUILDERS))

        async def build(variant: _Variant) -> None:
            self._modules[variant] = await anyio.to_thread.run_sync(self._load, *variant, limiter=limiter)
            progress(len(wanted & self._modules.keys()), len(wanted))

        progress(0, len(wanted))
        async with anyio.create_task_group() as tasks:
            for variant in sorted(wanted):
                tasks.start_soon(build, variant)

    def __getitem__(self, kernel: KernelId) -> Kernel:
        return self._modules[kernel.module, kernel.constants].kernel(kernel.name, indirect=kernel.indirect)

    def _load(self, module: str, constants: tuple[int, ...]) -> Module:
        spirv = (SPIRV_DIR / f"{module}.spv").read_bytes()
        return self._device.load_module(
            spirv, dict(enumerate(constants)), large_registers=needs_large_registers(module)
        )
