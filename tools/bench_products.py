"""Matrix-vector products beside a plain copy on the same device, in bytes of weights a second."""

import argparse
import statistics
import time
from pathlib import Path

import anyio
import numpy as np

from strata.bridge.select import open_device
from strata.ops.binding import Binding
from strata.ops.kernels import Kernels
from strata.ops.layout import Layout
from strata.ops.products import project
from strata.ops.program import Command, Copy, Kind, Launch, Storage, storages
from strata.ops.step import Rows, Step
from strata.ops.weights import Matrix, Slab
from strata.weights.types import BY_NAME
from strata.ze.device import Device

_DEADLINE = 120
_NOISE_BYTES = 16 << 20
_REPEATS = 9
# Rows x columns: Flash-Next's output head, Qwen3-30B's, a dense model's feed-forward, a delta net's input.
_SIZES = ("248320x2560", "151936x2048", "28672x4096", "10240x2560")


async def _seconds(device: Device, kernels: Kernels, commands: list[Command], live: int) -> float:
    """The median time of the commands, by the host's clock, with noise in all that they read."""
    await kernels.build(command.kernel for command in commands if isinstance(command, Launch))
    noise, count = Storage("noise", _NOISE_BYTES, Kind.HOST), Storage("count", 4, Kind.HOST)
    binding = Binding(device, kernels, Layout([commands], [noise, count], 1 << 30))
    # Any two or four of these bytes are a small, normal float.
    binding.view(noise.at())[:] = np.random.default_rng(0).integers(0x28, 0x38, _NOISE_BYTES, np.uint8).data
    binding.view(count.at()).cast("I")[0] = live
    fills = []
    for storage in storages(commands):
        source = count if storage.name == "live" else noise
        for start in range(0, storage.nbytes, _NOISE_BYTES):
            nbytes = min(_NOISE_BYTES, storage.nbytes - start)
            fills.append(Copy(storage.at(start, nbytes), source.at(0, nbytes)))
    await device.compute.submit([binding.record("fill", fills)]).wait(_DEADLINE)

    recorded, times = binding.record("timed", commands), [1e-3]
    for _ in range(_REPEATS):
        started = time.perf_counter()
        await device.compute.submit([recorded]).wait(_DEADLINE, expected=min(times[1:] or times))
        times.append(time.perf_counter() - started)
    binding.free()
    return statistics.median(times[2:])


async def _copy_rate(device: Device, kernels: Kernels, nbytes: int, passes: int) -> float:
    """Counts the bytes read and the bytes written."""
    one, other = (Storage("copied", nbytes, Kind.STATE).at() for _ in range(2))
    return 2 * passes * nbytes / await _seconds(device, kernels, [Copy(one, other)] * passes, 1)


async def _product_rate(
    device: Device, kernels: Kernels, slab: Slab, rows: int, nbytes: int, passes: int
) -> float:
    """Takes turns among `nbytes` of matrices, so that no cache holds the next."""
    step = Step(kernels.target, rows, Storage("live", 4, Kind.STATE).at())
    values = Storage("input", 4 * rows * slab.columns, Kind.STATE).at()
    x = Rows(values, slab.columns, slab.columns, rounded=values)
    matrices = [Matrix("weights", [slab]) for _ in range(max(2, nbytes // slab.nbytes))] * passes
    for matrix in matrices:
        project(step, x, matrix)
    return len(matrices) * slab.nbytes / await _seconds(device, kernels, step.commands, rows)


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
                f"{name:<6}{size:>13}{slab.nbytes / 1e6:>8.1f} MB{rate / 1e9:>9.1f} GB/s{rate / ceiling:>6.0%}"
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
