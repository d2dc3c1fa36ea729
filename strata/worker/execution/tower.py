"""Runs a vision tower on an image's tiles."""

from collections.abc import Callable

import numpy as np
import numpy.typing as npt
from PIL import Image

from strata.experts.upload import Uploader
from strata.ops.binding import Binding
from strata.worker.execution.loading import dense_pieces
from strata.worker.planning.tower import TowerProgram, TowerStep
from strata.ze.commands import CommandList
from strata.ze.device import Device
from strata.ze.polling import LONGEST_NAP
from strata.ze.queue import Submission

_NAP = 200e-6  # seconds at most. A step can be as short as a millisecond, and only one is queued behind it


class TowerRunner:
    """Encodes tiles, a step at a time. Nothing else may be running on the device's scratch meanwhile.

    Weights are read when a step first needs them. Unless they are `resident`, the next step's overwrite them.
    """

    def __init__(
        self,
        device: Device,
        binding: Binding,
        program: TowerProgram,
        uploader: Uploader,
        timeout: float,
        *,
        resident: bool,
    ) -> None:
        self._queue = device.compute
        self._binding = binding
        self._program = program
        self._uploader = uploader
        self._timeout = timeout
        self._resident = resident
        self._lists: dict[int, CommandList] = {}  # of the steps whose weights are in place
        self._running: Submission | None = None
        deviations, means = np.array(program.tower.deviation), np.array(program.tower.mean)
        self._field("scales", "<f4")[:] = [*(1 / 255 / deviations), *(-means / deviations)]

    async def encode(self, tile: Image.Image, progress: Callable[[], None]) -> npt.NDArray[np.float32]:
        """Returns an RGB tile's rows, as [tokens][width]. The next call overwrites them."""
        tower = self._program.tower
        lines, columns = tile.height // tower.patching.side, tile.width // tower.patching.side
        tokens = lines * columns // tower.patching.token_patches
        self._field("grid", "<u4")[:] = lines, columns
        self._field("patches", "<u4")[0], self._field("tokens", "<u4")[0] = lines * columns, tokens
        pixels = np.asarray(tile).ravel()
        self._field("pixels", "u1")[: len(pixels)] = pixels

        for number, step in enumerate(self._program.steps):
            if number not in self._lists:
                await self._finish(None)
                await self._load(number, step, progress)
            await self._finish(self._queue.submit([self._lists[number]]))
            progress()
        await self._finish(None)
        rows = np.frombuffer(self._binding.view(self._program.rows.at()), np.float32)
        return rows.reshape(-1, tower.out_width)[:tokens]

    async def _load(self, number: int, step: TowerStep, progress: Callable[[], None]) -> None:
        await self._uploader.upload(dense_pieces(step.weights, self._binding), lambda _: progress())
        self._lists[number] = self._binding.record(f"step {number} of the vision tower", step.commands)

    async def _finish(self, following: Submission | None) -> None:
        """Waits for the step that is running, which the `following` one is queued behind."""
        running, self._running = self._running, following
        if running:
            await running.wait(self._timeout, longest_nap=LONGEST_NAP if self._queue.nudges else _NAP)
            if not self._resident:  # a list takes a card's memory too
                self._lists.popitem()[1].destroy()

    def _field(self, name: str, dtype: str) -> npt.NDArray[np.generic]:
        return np.frombuffer(self._binding.view(self._program.tile.host(name)), dtype)
