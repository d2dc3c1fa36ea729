"""Compiles kernels with a device's driver, and keeps them."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import anyio
import anyio.to_thread

from strata._errors import DeviceError, DeviceLostError, DeviceUnusableError
from strata._paths import SPIRV_DIR
from strata.linux.machine import allowed_cpus
from strata.ops.catalogue import Target
from strata.ops.manifest import MANIFEST
from strata.ops.program import KernelId
from strata.ze.adapter import DeviceInfo
from strata.ze.device import Device
from strata.ze.module import Kernel, Module

_MAX_BUILDERS = 8  # each takes a few hundred megabytes while it compiles

_Variant = tuple[str, tuple[int, ...]]  # a module's name and its constants


def read_built(module: str) -> bytes:
    return (SPIRV_DIR / f"{module}.spv").read_bytes()


def target_of(info: DeviceInfo) -> Target:
    """Describes a device for the choice of kernels."""
    xmx = (8 if 8 in info.sub_group_sizes else 16) if info.matrix_engines else 0
    return Target(info.kind, info.compute_units, xmx, ptx=bool(xmx) and xmx not in info.sub_group_sizes)


class Kernels:
    """The modules that have been compiled for one device. Index it by a KernelId for the kernel itself."""

    def __init__(
        self, device: Device, *, card: Target | None = None, read_module: Callable[[str], bytes] = read_built
    ) -> None:
        """`card` is the one that a CPU helps. `read_module` returns the SPIR-V of a module by its name."""
        self._read_module = read_module
        self.target = replace(target_of(device.info), card=card)
        self.device = device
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
        limiter = anyio.CapacityLimiter(min(len(allowed_cpus()), _MAX_BUILDERS))

        async def build(variant: _Variant) -> None:
            try:
                self._modules[variant] = await anyio.to_thread.run_sync(
                    self._load, wanted[variant], limiter=limiter
                )
            except (DeviceLostError, DeviceUnusableError):  # no fault of this module
                raise
            except DeviceError as error:
                if not (forgiving and wanted[variant].fast):
                    raise
                faults[variant] = f"does not build ({error})"
            progress(len(wanted.keys() & self._modules.keys()), len(wanted))

        progress(0, len(wanted))
        async with anyio.create_task_group() as tasks:
            for variant in sorted(wanted):
                tasks.start_soon(build, variant)
        return faults

    def passed(self, kernel: KernelId) -> bool:
        """Whether its module has ever passed its self-test with this device and driver."""
        return kernel.variant in self._modules and self._modules[kernel.variant].passed()

    def note_pass(self, kernel: KernelId) -> None:
        """Records beside the cached module that it has passed its self-test."""
        self._modules[kernel.variant].note_pass()

    def note_failure(self, kernel: KernelId) -> None:
        """Takes its module out of the cache, if it was built, so that the next start compiles it afresh."""
        if kernel.variant in self._modules:
            self._modules[kernel.variant].note_failure()

    def __getitem__(self, kernel: KernelId) -> Kernel:
        return self._modules[kernel.variant].kernel(kernel.name, indirect=kernel.interface.indirect)

    def _load(self, kernel: KernelId) -> Module:
        spirv = self._read_module(kernel.module)
        return self.device.load_module(
            spirv,
            dict(enumerate(kernel.constants)),
            large_registers=MANIFEST.sources[kernel.source].large_registers,
        )
