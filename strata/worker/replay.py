"""Programs as closed command lists, and the running of them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import anyio
import numpy as np

from strata._errors import DeviceError
from strata.experts.store import ExpertStore
from strata.ops.binding import Binding
from strata.ops.program import Command, Copy, ExpertPass, Lookup, Mark
from strata.worker.plan import Plan
from strata.worker.programs import Shape
from strata.ze.commands import CommandList
from strata.ze.device import Device


@dataclass
class _Stretch:
    """A list that runs without the host, and what, if anything, it had to stop for."""

    commands: CommandList
    layers: list[int]  # those that end in it
    stop: tuple[ExpertPass, CommandList] | Lookup | None = None


@dataclass
class _Flight:
    """Lists that are to be submitted together."""

    lists: list[CommandList] = field(default_factory=list)
    layers: list[int] = field(default_factory=list)


class Replayer:
    """With every expert on the device, a window is one submission. Otherwise each program is cut after
    its routers, where the host reads the chosen experts and brings in those that are missing.
    """

    def __init__(
        self, device: Device, binding: Binding, plan: Plan, store: ExpertStore, layers: int, timeout: float
    ) -> None:
        self._queue = device.compute
        self._binding = binding
        self._plan = plan
        self._store = store
        self._timeout = timeout
        self._events = device.new_events(layers)
        self._signalled: list[int] = []
        self._chosen = np.frombuffer(binding.view(plan.chosen.at()), "<u4")
        self._table = np.frombuffer(binding.view(plan.table.at()), "<u8")
        self._seconds: dict[tuple[int, ...], float] = {}  # what each flight last took, per row
        self._stretches = {shape: self._record(shape, code) for shape, code in plan.programs.by_shape.items()}

    async def run(
        self, shapes: Sequence[Shape], rows: int, progress: Callable[[int], None], filled: anyio.Event | None
    ) -> None:
        """Runs the programs in order, with `rows` rows in use. `progress` gets the layer reached.

        `filled` is set once a look-up's rows are in place. Their reads have a deadline of their own.
        """
        self.rewind()
        flight = _Flight()
        for stretch in (stretch for shape in shapes for stretch in self._stretches[shape]):
            flight.lists.append(stretch.commands)
            flight.layers += stretch.layers
            if isinstance(stretch.stop, Lookup):
                if filled and not filled.is_set():
                    await self._fly(flight, rows, progress)
                    await filled.wait()
                    flight = _Flight()
            elif stretch.stop:
                await self._fly(flight, rows, progress)
                flight = await self._run_waves(*stretch.stop, rows, progress)
        await self._fly(flight, rows, progress)

    def rewind(self) -> None:
        """Readies the events for the next run. Calling it early takes that off the critical path."""
        while self._signalled:
            self._events[self._signalled.pop()].reset()

    async def _run_waves(
        self, needs: ExpertPass, commands: CommandList, rows: int, progress: Callable[[int], None]
    ) -> _Flight:
        """Returns the last wave unsubmitted, for it to share a submission with what follows."""
        chosen = self._chosen[: rows * needs.chosen].astype(np.int64)
        if chosen.max() >= needs.slots.nbytes // 8:
            raise DeviceError(f"the router of layer {needs.layer} chose an expert that does not exist")
        left = len(np.unique(chosen))
        async for table in self._store.waves(needs.layer, chosen, lambda _: progress(needs.layer)):
            self._table[: len(table)] = table
            if left := left - int(np.count_nonzero(table)):
                await self._fly(_Flight([commands]), rows, progress)
        return _Flight([commands])

    async def _fly(self, flight: _Flight, rows: int, progress: Callable[[int], None]) -> None:
        key = tuple(commands.handle for commands in flight.lists)
        started = time.monotonic()
        self._signalled += flight.layers
        await self._queue.submit(flight.lists).wait(
            self._timeout,
            progress=[self._events[layer] for layer in flight.layers],
            on_progress=lambda index: progress(flight.layers[index]),
            expected=self._seconds[key] * rows if key in self._seconds else None,
        )
        self._seconds[key] = (time.monotonic() - started) / rows

    def _record(self, shape: Shape, program: Sequence[Command]) -> list[_Stretch]:
        stretches, start = [], 0
        for end, command in enumerate(program):
            if isinstance(command, Lookup):
                stretches.append(self._stretch(f"{shape} up to its n-grams", program[start:end]))
                stretches[-1].stop, start = command, end + 1
            elif isinstance(command, ExpertPass) and self._plan.streams:
                tell = Copy(self._plan.chosen.at(0, command.ids.nbytes), command.ids)
                stretch = self._stretch(f"{shape} up to layer {command.layer}", [*program[start:end], tell])
                learn = Copy(command.slots, self._plan.table.at(0, command.slots.nbytes))
                name = f"{shape}, experts of layer {command.layer}"
                stretch.stop = command, self._binding.record(name, [learn, command])
                stretches.append(stretch)
                start = end + 1
        return [*stretches, self._stretch(str(shape), program[start:])]

    def _stretch(self, name: str, commands: Sequence[Command]) -> _Stretch:
        layers = [command.layer for command in commands if isinstance(command, Mark)]
        return _Stretch(self._binding.record(name, commands, self._events), layers)
