"""Matrix-vector products beside a plain copy on the same device, in bytes of weights a second."""

import argparse
from pathlib import Path

import anyio

from strata.bridge.select import open_device
from strata.ops.kernels import Kernels
from strata.ops.products import project
from strata.ops.program import Kind, Storage
from strata.ops.step import Rows, Step
from strata.ops.stopwatch import copy_rate, numbers, seconds
from strata.ops.weights import Matrix, Slab
from strata.weights.types import BY_NAME
from strata.ze.device import Device

# Rows x columns: Flash-Next's output head, Qwen3-30B's, a dense model's feed-forward, a delta net's input.
_SIZES = ("248320x2560", "151936x2048", "28672x4096", "10240x2560")


async def _product_rate(
    device: Device, kernels: Kernels, slab: Slab, rows: int, nbytes: int, passes: int
) -> float:
    """Takes turns among `nbytes` of matrices, so that no cache holds the next."""
    step = Step(kernels.target, rows, numbers([rows]))
    values = Storage("input", 4 * rows * slab.columns, Kind.STATE).at()
    x = Rows(values, slab.columns, slab.columns, rounded=values)
    matrices = [Matrix("weights", [slab]) for _ in range(max(2, nbytes // slab.nbytes))] * passes
    for matrix in matrices:
        project(step, x, matrix)
    return len(matrices) * slab.nbytes / await seconds(device, kernels, step.commands)


async def _run(options: argparse.Namespace) -> None:
    device = open_device(options.device)
    kernels = Kernels(device)
    nbytes, passes = (512 << 20, 1) if kernels.target.cpu else (1 << 30, 16)
    ceiling = await copy_rate(device, kernels)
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
