"""Records programs as command lists, and runs them. It is the one loop that drives a window's kernels."""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from strata.experts.store import ExpertStore
from strata.ops.binding import Binding, Timers
from strata.ops.program import ExpertPass, Launch, Lookup, Mark, transfers
from strata.ops.records import JOB_ROWS
from strata.worker.execution.cpu_experts import CpuExperts
from strata.worker.execution.decode_cuts import DecodeCut, DecodeCuts
from strata.worker.execution.prompt_waves import PromptWaves
from strata.worker.execution.timing import Timed, Timekeeper
from strata.worker.messages import Timing
from strata.worker.planning.lists import Part, Work, wave_part
from strata.worker.planning.plan import Plan
from strata.worker.planning.programs import Shape
from strata.ze.commands import CommandList
from strata.ze.device import Device
from strata.ze.events import ProgressEvent
from strata.ze.polling import LONGEST_NAP, Forecast
from strata.ze.queue import Submission

# Seconds at most, for each row of a prompt chunk. Its time is hard to foresee, and the card idles until the
# host sees a submission end.
_NAP_PER_ROW = 0.3e-6


class Hooks(NamedTuple):
    """What the caller of `Replayer.run` wants to be told, or to do, while the device works."""

    progress: Callable[[], None]  # a layer has ended
    launched: Callable[[], None]  # the device has work, and the host is about to wait for it
    fill: Callable[[], Awaitable[None]] | None  # returns once a look-up's rows are in place, by a deadline
    before_last: Callable[[], Awaitable[None]] | None = None  # the last program waits for it, and no other
    submitted: Callable[[], None] = lambda: None  # the last list is on the queue


@dataclass(eq=False)
class _RecordedList:
    """A part of a program that runs without the host, and what, if anything, it has to stop for."""

    commands: CommandList
    layers: list[int]  # those whose end it signals
    timed: Timed | None
    work: Work | None = None
    stop: "_Cut | Lookup | None" = None


class _Cut(NamedTuple):
    """A stop at which the host sees to a layer's chosen experts."""

    expert_pass: ExpertPass
    decode: DecodeCut | None  # None in a prompt
    short_rows: int | None  # of the shape, if that is a short prompt's
    experts: _RecordedList | None  # computes those that have an address; None if decode needs no such wave


class _Recording(NamedTuple):
    """The lists of one program, for one kind of timing."""

    timing: Timing
    # Two sequences that take turns. A leased step starts before the last one's timers are read, so timed ones
    # have lists of their own up to the first wait. All other lists are in both.
    turns: tuple[list[_RecordedList], list[_RecordedList]]


class Queued(NamedTuple):
    """Programs that have been submitted, and that nobody has waited for yet."""

    submission: Submission
    lists: list[_RecordedList]


class Replayer:
    """Runs a plan's programs from command lists that were recorded once.

    A window needs one wait, unless the plan cuts its program. At a prompt's cut the host reads which experts
    were chosen, and has the store bring those that are missing; `DecodeCuts` serves a decode step's. A long
    prompt chunk also waits every few layers, so that no submission lasts long.

    Lists take a card's memory, so a program has only those of the timing with which it last ran.
    """

    def __init__(
        self,
        device: Device,
        binding: Binding,
        plan: Plan,
        store: ExpertStore,
        cpu_experts: CpuExperts | None,
        timekeeper: Timekeeper,
        layers: int,
        timeout: float,
    ) -> None:
        self._device = device
        self._queue = device.compute
        self._binding = binding
        self._plan = plan
        self._store = store
        self._cpu_experts = cpu_experts
        self._timekeeper = timekeeper
        self._timeout = timeout
        self._events = device.new_events(layers, ProgressEvent)
        self._chosen = np.frombuffer(binding.view(plan.programs.chosen.at()), "<u4")
        self._cuts = None
        if plan.programs.miss_counts:
            self._cuts = DecodeCuts(device, binding, plan.programs, store, cpu_experts, timeout)
        self._waves = None
        if plan.programs.waves:
            self._waves = PromptWaves(
                binding, plan.programs, store, cpu_experts, timeout, device.suits_spinning
            )
        # How long a row takes, for each narrow width and each set of lists that are submitted together.
        self._forecasts: dict[tuple[int, ...], Forecast] = defaultdict(Forecast)
        self._recordings = {shape: self._record(shape, None) for shape in plan.programs.by_shape}
        self._turn = 0

    async def run(
        self, shapes: Sequence[Shape], rows: int, timing: Timing, hooks: Hooks, reach: int = 0
    ) -> None:
        """Runs the programs in order, with `rows` rows in use. A prompt chunk ends at position `reach`."""
        if self._cpu_experts:
            self._cpu_experts.write_splits()
        if timing:
            self._turn = 1 - self._turn
        lists = [
            recorded for shape in shapes for recorded in self._recording(shape, timing).turns[self._turn]
        ]
        gated = self._recordings[shapes[-1]].turns[self._turn][0] if hooks.before_last else None
        pending: list[_RecordedList] = []  # since the last wait
        submitted = 0  # how many of those are already on the queue
        for recorded, following in zip_longest(lists, lists[1:]):
            if recorded is gated:
                assert hooks.before_last
                submitted = self._submit_rest(pending, submitted)
                hooks.launched()
                await hooks.before_last()
            pending.append(recorded)
            if following and self._must_wait_before(following, pending, rows, reach):
                await self._run_lists(pending, submitted, rows, hooks)
                hooks.progress()
                pending, submitted = [], 0
            if isinstance(recorded.stop, Lookup):
                assert hooks.fill
                if self._store.is_sending_ahead:
                    if pending:
                        await self._run_lists(pending, submitted, rows, hooks)
                    pending, submitted = [], 0
                    await self._store.send_further_ahead()
                submitted = self._submit_rest(pending, submitted)
                await hooks.fill()
            elif (cut := recorded.stop) and cut.decode:
                await self._serve_decode_cut(cut, pending, submitted, rows, hooks)
                pending, submitted = [], 0
            elif cut:
                assert cut.experts
                await self._run_lists(pending, submitted, rows, hooks)
                ids = self._chosen[: rows * cut.expert_pass.chosen]
                pending, submitted = [], 0
                if self._waves and cut.short_rows:
                    wave = partial(self._submit_wave, cut.experts)
                    await self._waves.serve(cut.short_rows, cut.expert_pass.layer, ids, wave)
                else:
                    await self._store.stream_layer(cut.expert_pass.layer, ids)
                    pending.append(cut.experts)  # they share a submission with what follows them
        await self._run_lists(pending, submitted, rows, hooks, is_last=True)

    def queue(self, shapes: Sequence[Shape], timing: Timing) -> Queued:
        """Submits brief programs that need no host, behind whatever is running."""
        lists = [each for shape in shapes for each in self._recording(shape, timing).turns[self._turn]]
        return Queued(self._queue.submit([recorded.commands for recorded in lists]), lists)

    async def finish(self, queued: Queued) -> None:
        await queued.submission.wait_briefly(self._timeout, spin=self._device.suits_spinning)
        self._note_timed(queued.lists)

    def collect_timers(self) -> None:
        """Reads the timers of what has run, which must all have ended."""
        self._timekeeper.collect()

    def _submit_rest(self, pending: list[_RecordedList], submitted: int) -> int:
        """Submits all but the first `submitted` lists without a wait, and returns the new count."""
        if rest := pending[submitted:]:
            self._queue.submit([recorded.commands for recorded in rest])
        return len(pending)

    def _must_wait_before(
        self, following: _RecordedList, pending: list[_RecordedList], rows: int, reach: int
    ) -> bool:
        """Says whether a list is too much work to join the pending ones, which do not end at a cut."""
        last = pending[-1]
        if last.work is None or following.work is None or isinstance(last.stop, _Cut):
            return False
        return not self._plan.lists.fits(
            (each.work for each in (*pending, following) if each.work), rows, reach
        )

    async def _serve_decode_cut(
        self, cut: _Cut, lists: list[_RecordedList], submitted: int, rows: int, hooks: Hooks
    ) -> None:
        """Submits all but the first `submitted` lists, and returns once the next may be submitted."""
        assert self._cuts and cut.decode
        submission = self._queue.submit([recorded.commands for recorded in lists[submitted:]])
        hooks.launched()
        self._note_timed(lists)
        self._device.trace.passed(cut.decode.layer)
        hooks.progress()
        await self._cuts.serve(cut.decode, rows, submission, partial(self._submit_wave, cut.experts))

    def _submit_wave(self, experts: _RecordedList | None) -> Submission:
        """Submits a cut layer's experts once more. All that was submitted before must have ended."""
        assert experts
        self._timekeeper.collect()
        submission = self._queue.submit([experts.commands])
        self._note_timed([experts])
        return submission

    def _note_timed(self, lists: list[_RecordedList]) -> None:
        for recorded in lists:
            if recorded.timed:
                self._timekeeper.note(recorded.timed)

    async def _run_lists(
        self,
        lists: list[_RecordedList],
        submitted: int,
        rows: int,
        hooks: Hooks,
        *,
        is_last: bool = False,
    ) -> None:
        """Submits all but the first `submitted` lists and waits. Each starts with a barrier, so all end."""
        commands = [recorded.commands for recorded in lists[submitted:]]
        submission = self._queue.submit(commands)
        started = time.monotonic()
        hooks.launched()
        if is_last:
            hooks.submitted()
            if self._cuts:
                self._cuts.end_program()
        if submitted or self._cuts:
            self._queue.idle()  # takes back the fences that nobody waits for
        narrow_width = rows if rows <= JOB_ROWS else 0
        key = (narrow_width, *(each.handle for each in commands))
        layers = [layer for recorded in lists for layer in recorded.layers]

        def passed(index: int) -> None:
            self._events[layers[index]].reset()
            self._device.trace.passed(layers[index] + 1)
            hooks.progress()

        forecast = self._forecasts[key]
        seconds = forecast.seconds()
        await submission.wait(
            self._timeout,
            progress=[self._events[layer] for layer in layers],
            on_progress=passed,
            expected=seconds and seconds * rows,
            longest_nap=LONGEST_NAP
            if rows <= JOB_ROWS or self._queue.nudges
            else _NAP_PER_ROW * max(rows, 512),
        )
        forecast.note((time.monotonic() - started) / rows)
        self._note_timed(lists)

    def _recording(self, shape: Shape, timing: Timing) -> _Recording:
        """Returns a program's lists, which are recorded afresh if the timing is not what it was."""
        if self._recordings[shape].timing != timing:
            self._timekeeper.collect()
            self._forecasts.clear()  # they go by handles, which the driver may give out again
            self._destroy(self._recordings[shape])
            self._recordings[shape] = self._record(shape, timing)
        return self._recordings[shape]

    def _destroy(self, recording: _Recording) -> None:
        """Destroys lists that are not in flight, with their timers."""
        lists = {*recording.turns[0], *recording.turns[1]}
        lists |= {each.stop.experts for each in lists if isinstance(each.stop, _Cut) and each.stop.experts}
        for recorded in lists:
            recorded.commands.destroy()
            if recorded.timed:
                self._device.destroy_events(recorded.timed.timers.start)

    def _record(self, shape: Shape, timing: Timing) -> _Recording:
        first: list[_RecordedList] = []
        second: list[_RecordedList] = []
        needs_twin = timing is not None and shape.kind != "prompt"  # which is never leased
        short_rows = shape.rows if shape in self._plan.programs.short else None
        for part in self._plan.lists.parts[shape]:
            stop: _Cut | Lookup | None
            if isinstance(part.stop, ExpertPass):
                decode = DecodeCut(part.stop.layer, part.stop.chosen, shape.rows)
                has_wave = self._plan.lists.has_wave(shape, part)
                wave = self._record_list(wave_part(shape, part.stop), timing) if has_wave else None
                stop = _Cut(part.stop, None if shape.kind == "prompt" else decode, short_rows, wave)
            else:
                stop = part.stop
            first.append(self._record_list(part, timing, stop))
            second.append(self._record_list(part, timing, stop) if needs_twin else first[-1])
            needs_twin &= not isinstance(stop, _Cut)
        return _Recording(timing, (first, second))

    def _record_list(self, part: Part, timing: Timing, stop: _Cut | Lookup | None = None) -> _RecordedList:
        name, commands = part.name, part.commands
        layers = [command.layer for command in commands if isinstance(command, Mark)]
        timed = None
        if timing:
            launches = [command for command in transfers(commands) if isinstance(command, Launch)]
            start, end, *each = self._device.new_timers(2 + (len(launches) if timing == "kernels" else 0))
            timed = Timed(Timers(start, end, each), launches)
        timers, signal = timed.timers if timed else None, self._cuts.signal if self._cuts else None
        command_list = self._binding.record(name, commands, self._events, timers, signal=signal)
        return _RecordedList(command_list, layers, timed, part.work, stop)
