"""Matrix-vector products beside a plain copy on the same device, in bytes of weights a second."""

import argparse
from pathlib import Path

import anyio

from strata.devices import open_device
from strata.ops.builder import Activations, ProgramBuilder, given
from strata.ops.catalogue import WEIGHT_TYPES, Target
from strata.ops.kernels import Kernels
from strata.ops.matmul import project
from strata.ops.program import Command, Kind, Launch, Storage
from strata.ops.records import divide_up
from strata.ops.stopwatch import copy_rate, seconds
from strata.ops.weights import Matrix, Slab
from strata.weights.gguf_files.types import BY_NAME

# Those of the matrices in Flash-Next's published files, and of gpt-oss's experts.
_TYPES = (
    "BF16", "Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_0", "Q3_K", "Q2_0", "MXFP4",
    "IQ4_XS", "IQ4_NL", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S",
)  # fmt: skip
_SIZES = ("248320x2560", "10240x2560")  # rows x columns of Flash-Next's output head and delta net input
_TURN_BYTES = 512 << 20  # matmuls take turns among this much of matrices, so that no cache holds the next
_CARD_PASSES = 2


def _matmuls(target: Target, slab: Slab, rows: int) -> tuple[list[Command], int]:
    """With the bytes of weights that they read."""
    builder = ProgramBuilder(target, rows, given([rows], "<u4"))
    values = Storage("input", 4 * rows * slab.columns, Kind.STATE).at()
    x = Activations(values, slab.columns, slab.columns, rounded=values)
    matrices = [Matrix("weights", [slab]) for _ in range(divide_up(_TURN_BYTES, slab.nbytes))]
    matrices *= 1 if target.cpu else _CARD_PASSES
    for matrix in matrices:
        project(builder, x, matrix)
    return builder.commands, len(matrices) * slab.nbytes


async def _run(options: argparse.Namespace) -> None:
    device = open_device(options.device)
    kernels = Kernels(device)
    work = {
        (name, size): _matmuls(kernels.target, Slab(Path(), 0, BY_NAME[name], size[1], size[0]), options.rows)
        for name in options.types
        for size in options.sizes
    }
    launches = (command for commands, _ in work.values() for command in commands)
    await kernels.build(launch.kernel for launch in launches if isinstance(launch, Launch))
    ceiling = await copy_rate(device, kernels)
    print(f"{device.info.name}: a copy moves {ceiling / 1e9:.1f} GB/s")
    print(" " * 8 + "".join(f"{f'{rows}x{columns}':>22}" for rows, columns in options.sizes))
    for name in options.types:
        line = f"{name:<8}"
        for size in options.sizes:
            commands, nbytes = work[name, size]
            rate = nbytes / await seconds(device, kernels, commands)
            line += f"{rate / 1e9:>11.1f} GB/s{rate / ceiling:>6.0%}"
        print(line, flush=True)


def _size(text: str) -> tuple[int, int]:
    rows, columns = map(int, text.split("x"))
    return rows, columns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--types", nargs="+", choices=WEIGHT_TYPES, default=_TYPES, metavar="TYPE")
    parser.add_argument(
        "--sizes", nargs="+", type=_size, default=[*map(_size, _SIZES)], metavar="ROWSxCOLUMNS"
    )
    parser.add_argument("--rows", type=int, default=1, help="tokens in the window")
    anyio.run(_run, parser.parse_args())


if __name__ == "__main__":
    main()
