"""A model on a device: loading it, and answering windows."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import anyio

from strata._types import WindowTiming
from strata.bridge.machine import available_bytes
from strata.experts.store import ExpertStore
from strata.experts.upload import Piece, Uploader, pieces_of
from strata.models.architecture import Architecture
from strata.ops.binding import Binding
from strata.ops.kernels import Kernels
from strata.ops.products import pack_kernel
from strata.ops.program import Launch, transfers
from strata.ops.records import JOB_ROWS
from strata.ops.stopwatch import copy_rate
from strata.weights.direct import DirectReader
from strata.weights.small import read_floats
from strata.worker.exchange import Exchange
from strata.worker.messages import Choice, Load, Loading, Picked, Ready, Window
from strata.worker.ngrams import NgramFeed
from strata.worker.plan import Plan, Room, chunk_pairs, make_plan
from strata.worker.programs import Shape
from strata.worker.replay import Replayer
from strata.worker.timing import Timekeeper
from strata.ze.adapter import DeviceInfo
from strata.ze.device import Device

# Left free. An overfull card slows tenfold or evicts into RAM, and its driver reports neither.
_CARD_RESERVE = 1536 << 20
_HOST_RESERVE = 1024 << 20


@dataclass
class Runner:
    ready: Ready
    plan: Plan
    binding: Binding
    _store: ExpertStore
    _exchange: Exchange
    _replayer: Replayer
    _ngrams: NgramFeed | None
    _timekeeper: Timekeeper
    _measure_copy: Callable[[], Awaitable[float]]
    _copy_rate: float | None = None
    _shapes_run: set[Shape] = field(default_factory=set)

    @classmethod
    async def load(
        cls,
        model: Architecture,
        load: Load,
        device: Device,
        reader: DirectReader,
        report: Callable[[Loading], None],
    ) -> Self:
        kernels = Kernels(device)
        plan = make_plan(model, load, kernels.target, _room(device.info))
        commands = (command for program in plan.programs.by_shape.values() for command in transfers(program))
        needed = [pack_kernel(kernels.target), *(c.kernel for c in commands if isinstance(c, Launch))]
        await kernels.build(needed, lambda done, total: report(Loading("kernels", done, total)))

        binding = Binding(device, kernels, plan.layout)
        uploader = Uploader(device, kernels, reader, load.window_timeout)
        store = ExpertStore(device, uploader, model.source.experts, plan.pools, plan.arena_bytes)
        await _upload(uploader, list(_first_pieces(model, binding, store)), report)

        ready = Ready(
            device=device.info.name,
            prefill=plan.programs.prefill,
            pages=plan.programs.pages,
            experts=plan.experts,
            expert_slots=plan.slots,
            weight_bytes=plan.weight_bytes,
            kv_bytes=plan.kv_bytes,
            scratch_bytes=plan.scratch_bytes,
            chunk_pairs=chunk_pairs(model, kernels.target),
        )
        timekeeper = Timekeeper(device.clock)
        replayer = Replayer(device, binding, plan, store, timekeeper, model.layer_count, load.window_timeout)
        ngrams = NgramFeed(model.source.ngrams, reader) if model.source.ngrams else None
        return cls(
            ready,
            plan,
            binding,
            store,
            Exchange(plan.programs, binding.view),
            replayer,
            ngrams,
            timekeeper,
            partial(copy_rate, device, kernels),
        )

    async def run(self, window: Window, progress: Callable[[int], None]) -> Picked:
        """`progress` gets the layer reached, whenever there is some."""
        shape_for, loads = self.plan.programs.shape_for, self._store.loads
        if window.timing == "kernels" and self._copy_rate is None:
            self._copy_rate = await self._measure_copy()
        rows = self._exchange.write_rows(window.spans)
        shapes = [shape_for("prompt" if window.prompt else "decode", rows)]
        ran = set(shapes)
        choices: list[Choice] = []
        async with self._feeding(shapes[0], window, progress) as filled:
            for first in range(0, len(window.picks), JOB_ROWS):
                picks = window.picks[first : first + JOB_ROWS]
                self._exchange.write_picks(picks)
                ran.add(head := shape_for("head", len(picks)))
                await self._replayer.run([*shapes, head], rows, progress, filled, window.timing)
                choices += self._exchange.read_choices(picks)
                shapes, rows = [], 1
                progress(-1)
            if shapes:
                await self._replayer.run(shapes, rows, progress, filled, window.timing)
        return Picked(choices, self._store.loads - loads, self._new_kernels(ran), self._timing(window))

    def _new_kernels(self, ran: set[Shape]) -> list[str]:
        if ran <= self._shapes_run:
            return []
        self._shapes_run |= ran
        commands = (command for shape in ran for command in transfers(self.plan.programs.by_shape[shape]))
        return sorted({command.kernel.label for command in commands if isinstance(command, Launch)})

    def _timing(self, window: Window) -> WindowTiming | None:
        if not window.timing:
            self._timekeeper.forget()
            return None
        position = max(span.start + len(span.tokens) for span in window.spans)
        ceiling = self._copy_rate if window.timing == "kernels" else None
        return self._timekeeper.close_window(window.prompt, position, ceiling)

    def _feeding(
        self, shape: Shape, window: Window, progress: Callable[[int], None]
    ) -> AbstractAsyncContextManager[anyio.Event | None]:
        if self._ngrams is None:
            return nullcontext()
        lookup, view = self.plan.programs.lookups[shape], self.binding.view
        return self._ngrams.filling(window.spans, view(lookup.count), view(lookup.rows), lambda: progress(-1))

    def tidy(self) -> None:
        """Between windows: the chores that an answer need not wait for."""
        self._replayer.rewind()
        if self.plan.streams:
            self._store.age()


def _room(info: DeviceInfo) -> Room:
    free = available_bytes() - _HOST_RESERVE if info.kind == "cpu" else info.memory_bytes - _CARD_RESERVE
    return Room(info.name, free, info.max_alloc_bytes)


def _first_pieces(model: Architecture, binding: Binding, store: ExpertStore) -> Iterator[Piece]:
    yield from (Piece(data, buffer) for data, buffer in binding.contents())
    for vector in model.source.vectors:
        values = read_floats(vector.tensor).reshape(-1, vector.taps).T
        yield Piece(values.tobytes(), binding.buffer(vector.storage.at()))
    for matrix in model.source.matrices:
        yield from pieces_of(matrix, binding.buffer(matrix.storage.at()))
    for experts, pieces, table in store.first_fill():
        yield from pieces
        yield Piece(table.tobytes(), binding.buffer(experts.slots.at()))


async def _upload(uploader: Uploader, pieces: list[Piece], report: Callable[[Loading], None]) -> None:
    done, total = 0, sum(piece.nbytes for piece in pieces)

    def advance(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        report(Loading("weights", done, total))

    advance(0)
    await uploader.upload(pieces, advance)
