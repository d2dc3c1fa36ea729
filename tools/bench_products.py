"""Matrix-vector products beside a plain copy on the same device, in bytes of weights a second."""

import argparse
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import anyio
import numpy as np

from strata.bridge.select import open_device
from strata.ops.binding import Binding
from strata.ops.kernels import Kernels
from strata.ops.layout import Layout
from strata.ops.products import project
from strata.ops.program import Command, Copy, Kind, Launch, Region, Storage, storages
from strata.ops.rowwise import gather
from strata.ops.step import Rows, Step
from strata.ops.weights import Matrix, Slab
from strata.weights.types import BY_NAME
from strata.ze.device import Device

_DEADLINE = 120
_NOISE_BYTES = 16 << 20
_REPEATS = 9
_COPY_WIDTH = 1 << 20  # floats
# Rows x columns: Flash-Next's output head, Qwen3-30B's, a dense model's feed-forward, a delta net's input.
_SIZES = ("248320x2560", "151936x2048", "28672x4096", "10240x2560")


def _numbers(values: Sequence[int]) -> Region:
    data = np.array(values, "<u4").tobytes()
    return Storage("numbers", len(data), Kind.STATE, data).at()


async def _seconds(device: Device, kernels: Kernels, commands: list[Command]) -> float:
    """The median time of the commands, by the host's clock. Memory without contents gets noise."""
    await kernels.build(command.kernel for command in commands if isinstance(command, Launch))
    # Any two or four of these bytes are a small, normal float.
    noise = np.random.default_rng(0).integers(0x28, 0x38, _NOISE_BYTES, np.uint8).tobytes()
    sources: dict[bytes, Storage] = {}
    fills = []
    for storage in storages(commands):
        data = storage.contents or noise
        source = sources.setdefault(data, Storage("source", len(data), Kind.HOST))
        for start in range(0, storage.nbytes, len(data)):
            nbytes = min(len(data), storage.nbytes - start)
            fills.append(Copy(storage.at(start, nbytes), source.at(0, nbytes)))
    binding = Binding(device, kernels, Layout([commands], sources.values(), 1 << 30))
    for data, source in sources.items():
        binding.view(source.at())[:] = data
    await device.compute.submit([binding.record("fill", fills)]).wait(_DEADLINE)

    recorded, times = binding.record("timed", commands), [1e-3]
    for _ in range(_REPEATS):
        started = time.perf_counter()
        await device.compute.submit([recorded]).wait(_DEADLINE, expected=min(times[1:] or times))
        times.append(time.perf_counter() - started)
    binding.free()
    return statistics.median(times[2:])


async def _copy_rate(device: Device, kernels: Kernels, nbytes: int, passes: int) -> float:
    """Bytes read plus bytes written, by a kernel or by the driver's own copy, whichever is faster."""
    rows = nbytes // (4 * _COPY_WIDTH)
    step = Step(kernels.target, rows, _numbers([rows]))
    source = Storage("copied", nbytes, Kind.STATE).at()
    target = gather(step, Rows(source, _COPY_WIDTH, _COPY_WIDTH), _numbers(range(rows))).floats
    ways: list[list[Command]] = [step.commands, [Copy(target, source)]]
    return 2 * passes * nbytes / min([await _seconds(device, kernels, way * passes) for way in ways])


async def _product_rate(
    device: Device, kernels: Kernels, slab: Slab, rows: int, nbytes: int, passes: int
) -> float:
    """Takes turns among `nbytes` of matrices, so that no cache holds the next."""
    step = Step(kernels.target, rows, _numbers([rows]))
    values = Storage("input", 4 * rows * slab.columns, Kind.STATE).at()
    x = Rows(values, slab.columns, slab.columns, rounded=values)
    matrices = [Matrix("weights", [slab]) for _ in range(max(2, nbytes // slab.nbytes))] * passes
    for matrix in matrices:
        project(step, x, matrix)
    return len(matrices) * slab.nbytes / await _seconds(device, kernels, step.commands)


async def _run(options: argparse.Namespace) -> None:
    device = open_device(options.device)
    kernels = Kernels(device)
    nbytes, passes = (512 << 20, 1) if kernels.target.cpu else (1 << 30, 16)
    ceiling = await _copy_rate(device, kernels, nbytes, passes)
    print(f"{device.info.name}: a copy moves {ceiling / 1e9:.1f} GB/s")
    for name in options.types:
        for size in options.sizes:
            outputs, columns = map(int, size.split("x"))
            slab = Slab(Path(), 0, BY_NAME[name], columns, outputs)
            rate = await _product_rate(device, kernels, slab, options.rows, nbytes, passes)
            print(
                f"{name:<8}{size:>12}{slab.nbytes / 1e6:>8.1f} MB",
                f"{rate / 1e9:>8.1f} GB/s{rate / ceiling:>6.0%}",
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--types", nargs="+", default=["Q4_K", "Q6_K", "Q8_0"])
    parser.add_argument("--sizes", nargs="+", default=_SIZES, metavar="ROWSxCOLUMNS")
    parser.add_argument("--rows", type=int, default=1, help="tokens in the window")
    anyio.run(_run, parser.parse_args())


if __name__ == "__main__":
    main()
