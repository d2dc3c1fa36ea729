"""Runs the draft layer after a window, and reads its guesses."""

import logging
import math
import struct
from collections.abc import Awaitable, Callable

from strata.experts.store import ExpertStore, WildRouteError
from strata.ops.program import Region
from strata.ops.records import JOB_ROWS, NO_TOKEN
from strata.worker.execution.replay import Hooks, Queued, Replayer
from strata.worker.messages import Guesses, Window
from strata.worker.planning.programs import FIRST_GUESS, SHORTLIST, Programs, Shape

_log = logging.getLogger(__name__)

_CHAIN, _GUESS = struct.Struct("<3I"), struct.Struct("<If")


class Drafter:
    """Has the device guess, a round for each token, how the segments that ask for it go on.

    The device itself finds which drafts stood, so the rounds are queued behind the window and the host is not
    between them. That cannot be if programs are cut, and then they are run one by one.
    No answer depends on a guess, so a draft layer that gives nonsense is set aside and fails nothing.
    """

    def __init__(
        self,
        programs: Programs,
        view: Callable[[Region], memoryview],
        replayer: Replayer,
        store: ExpertStore,
        least_p: float,
    ) -> None:
        assert programs.chains
        self.failed = False
        self.queues_ahead = programs.miss_counts is None
        self._programs = programs
        self._view = view
        self._replayer = replayer
        self._store = store
        self._least_p = least_p
        self._live = view(programs.chains.mailbox.host("live")).cast("I")
        self._chains = view(programs.chains.mailbox.host("chains"))
        self._guesses = view(programs.chains.guesses)
        self._cpu_live = view(programs.window.host("live")).cast("I")
        # Of the window that is running:
        self._asking: list[int] = []  # the indices of its segments that have a chain
        self.rounds: list[list[Shape]] = []  # the programs of each
        self._queued: list[Queued] = []

    async def use_vocabulary(self, ids: bytes, hooks: Hooks) -> None:
        """Makes these uint32 tokens the ones that the layer chooses among. The device must be idle."""
        layer = self._programs.model.draft
        assert layer and layer.shortlist
        self._view(layer.shortlist.mailbox.host("ids"))[:] = ids
        await self._replayer.run([Shape(SHORTLIST, 1)], 1, None, hooks)

    def prepare(self, window: Window) -> None:
        """Tells the device of a window's chains, before that runs."""
        self._asking, self.rounds = [], []
        if self.failed or not any(segment.ahead for segment in window.segments):
            return
        choices, end = {sample.row: index for index, sample in enumerate(window.samples)}, 0
        for index, segment in enumerate(window.segments):
            end += len(segment.tokens)
            if segment.ahead:
                row = end - 1 - segment.drafted
                _CHAIN.pack_into(
                    self._chains, len(self._asking) * _CHAIN.size, row, choices[row], segment.drafted
                )
                self._asking.append(index)
        self._live[0] = len(self._asking)
        depth = min(window.segments[index].ahead for index in self._asking)  # they have pages for no more
        self.rounds = [[shape] for shape in self._programs.guess_shapes(len(self._asking))[:depth]]
        self.rounds[0].insert(0, Shape(FIRST_GUESS, 1))

    def queue(self, window: Window) -> None:
        """Submits the rounds behind the window's last list, if they can run without the host."""
        if self.queues_ahead:
            self._queued = [self._replayer.queue(shapes, window.timing) for shapes in self.rounds]

    async def collect(
        self, window: Window, hooks: Hooks, known: Callable[[Guesses], Awaitable[None]]
    ) -> Guesses:
        """Returns each segment's guesses. Before each round it passes those so far to `known`."""
        if not self.rounds:
            return []
        guesses: Guesses = [[] for _ in window.segments]
        for number, shapes in enumerate(self.rounds):
            await known(guesses)
            if self.queues_ahead:
                await self._replayer.finish(self._queued[number])
            elif not self.failed:
                await self._run_cut(shapes, window, hooks)
            if not self.failed:
                self._read(number, guesses)
        return [] if self.failed else guesses

    async def _run_cut(self, shapes: list[Shape], window: Window, hooks: Hooks) -> None:
        """Runs one round. A lost or stalled device is no fault of the layer's alone, and is raised."""
        self._cpu_live[0] = len(self._asking)
        self._replayer.collect_timers()  # the same lists may have run for the last round
        try:
            await self._replayer.run(shapes, len(self._asking), window.timing, hooks)
        except WildRouteError as error:  # found between two lists, so the device is idle
            self._set_aside(str(error))
        else:
            if self._store.draft_read_error:
                self._set_aside(self._store.draft_read_error)

    def _read(self, number: int, guesses: Guesses) -> None:
        """Adds one round's guesses to the chains that have not ended at one that was too unlikely."""
        for chain, index in enumerate(self._asking):
            token, logprob = _GUESS.unpack_from(self._guesses, (chain * JOB_ROWS + number) * _GUESS.size)
            if math.isnan(logprob):
                return self._set_aside("its logits are not finite")
            if token == NO_TOKEN or token >= self._programs.model.vocab_size:
                return self._set_aside("it chose a token that it does not have")
            if (
                len(guesses[index]) == number
                and (probability := math.exp(min(logprob, 0.0))) >= self._least_p
            ):
                guesses[index].append((token, probability))
        return None

    def _set_aside(self, reason: str) -> None:
        _log.warning("the draft layer is set aside, which costs only speed: %s", reason)
        self.failed = True
