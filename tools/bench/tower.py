"""Encodes an image with a vision tower of Flash-Next's size, beside llama.cpp on the same device.

Both go from pixels in RAM to rows in RAM, so neither decodes or scales a file.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import anyio
import numpy as np
import numpy.typing as npt
from PIL import Image

from strata.devices import open_device
from strata.experts.upload import Uploader
from strata.models.reader import Settings
from strata.models.vision import VisionTower
from strata.ops.binding import Binding
from strata.ops.kernels import Kernels
from strata.ops.matmul import pack_kernel
from strata.ops.program import kernels_of
from strata.weights.direct import DirectReader
from strata.weights.gguf_files.model_file import header_only, open_model
from strata.worker.execution.tower import TowerRunner
from strata.worker.planning.tower import TowerProgram
from tools.bench.standin_tower import OUT_WIDTH
from tools.references.vision_models import picture

_TIMEOUT = 1800
_ARENA_BYTES = 1 << 30
_WARM_UPS = 2  # in which weights are loaded, and llama.cpp records its graph

_Result = tuple[float, npt.NDArray[np.float32]]  # the median seconds, and the rows


async def _ours(options: argparse.Namespace, image: Image.Image, *, resident: bool) -> _Result:
    device = open_device(options.device)
    kernels, model = Kernels(device), header_only("qwen4exp", {}, [])
    settings = Settings(image_tokens=(None, options.side**2))
    program = TowerProgram(
        VisionTower(open_model(options.mmproj), model, OUT_WIDTH, settings), kernels.target
    )
    await kernels.build([pack_kernel(kernels.target, many=True), *kernels_of(program.commands)])
    binding, times = Binding(device, kernels, program.layout(_ARENA_BYTES, resident=resident)), []
    with DirectReader(deadline=_TIMEOUT) as reader:
        uploader = Uploader(device, kernels, reader, _TIMEOUT)
        runner = TowerRunner(device, binding, program, uploader, _TIMEOUT, resident=resident)
        for _ in range(_WARM_UPS + options.repeats):
            began = time.perf_counter()
            rows = await runner.encode(image, lambda: None)
            times.append(time.perf_counter() - began)
    rows = rows.copy()
    device.close()
    return statistics.median(times[_WARM_UPS:]), rows


def _peers(options: argparse.Namespace, image: Image.Image) -> _Result:
    with tempfile.TemporaryDirectory() as folder:
        pixels, rows = Path(folder, "pixels"), Path(folder, "rows")
        pixels.write_bytes(image.tobytes())
        threads, repeats = len(os.sched_getaffinity(0)), _WARM_UPS + options.repeats
        command = [options.timer.resolve(), options.mmproj, pixels, *image.size, threads, repeats, rows]
        command.append(options.vocabulary)
        times = subprocess.check_output([*map(str, command)], timeout=_TIMEOUT).split()[_WARM_UPS:]
        return statistics.median(map(float, times)), np.fromfile(rows, np.float32).reshape(-1, OUT_WIDTH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timer", type=Path, help="the program that is built from tower_timer.cpp")
    parser.add_argument(
        "vocabulary", type=Path, help="llama.cpp's models/ggml-vocab-qwen35.gguf, for its timer"
    )
    parser.add_argument("mmproj", type=Path, help="as tools.bench.standin_tower writes one")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--side", type=int, default=32, help="of the square image, in tokens")
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    image = picture(32 * options.side, 32 * options.side, 0)
    theirs, expected = _peers(options, image)
    print(f"{options.side**2} tokens. llama.cpp: {1e3 * theirs:.1f} ms")
    for resident, where in (True, "on the device"), (False, "read from the file"):
        ours, rows = anyio.run(partial(_ours, options, image, resident=resident))
        apart = np.linalg.norm(rows - expected) / np.linalg.norm(expected)
        print(
            f"Strata, weights {where}: {1e3 * ours:.1f} ms, {theirs / ours:.2f}x; rows differ by {apart:.1e}"
        )


if __name__ == "__main__":
    main()
