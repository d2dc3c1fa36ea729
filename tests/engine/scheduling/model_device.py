"""A scheduler on a model of the device, whose every answer carries a digest of all that it saw."""

import random
from collections import defaultdict, deque
from functools import reduce
from types import SimpleNamespace

from msgspec.structs import replace

from strata.engine.scheduling.cache_manager import SaveIntervals
from strata.engine.scheduling.drafts import Drafts
from strata.engine.scheduling.prefix_cache import PrefixCache
from strata.engine.scheduling.prompt import Prompt
from strata.engine.scheduling.request_state import RequestState
from strata.engine.scheduling.scheduler import Scheduler
from strata.worker.leases import step_after
from strata.worker.messages import (
    LOOK_BACK,
    MAX_DECODE_ROWS,
    PAGE_TOKENS,
    Ready,
    SampledToken,
    Sampler,
    StepOutput,
)

END = 0  # of a turn
VOCABULARY = 40


def ready(prefill, pages, **fields):
    return Ready(SimpleNamespace(prefill=prefill), pages, **fields)


def request(prompt, max_tokens=1, sampler=Sampler(), media=(), **fields):  # noqa: B008
    turns = [at for at, token in enumerate(prompt[:-1], 1) if token == END]
    return RequestState(
        prompt=Prompt(list(prompt), tuple(media)),
        max_tokens=max_tokens,
        sampler=sampler,
        turns=turns,
        **fields,
    )


def words(seed, count):
    """Text without the end of a turn."""
    return random.Random(seed).choices(range(1, VOCABULARY), k=count)


def advance(state, token):
    return hash((state, token))


def choice(tokens, state, forced=None):
    """Most tokens follow from the one before, so drafts from repeats are often right and often wrong."""
    digest = hash((*tokens, state)) % 2**40
    token = 1 + tokens[-1] % 11 if digest % 7 else digest // 7 % VOCABULARY
    return SampledToken(token if forced is None else forced, float(digest), [])


def alone(request, recurrent):
    """The choices that score its prompt, if it asks for them, and those of its output."""
    tokens, choices = [], []
    for token in request.prompt.ids:
        if request.score_prompt and tokens:
            choices.append(choice(tokens, recurrent and reduce(advance, tokens, 0), token))
        tokens.append(token)
    state = reduce(advance, tokens, 0)
    for _ in range(request.max_tokens):
        choices.append(choice(tokens, recurrent and state))
        tokens.append(token := choices[-1].token)
        state = advance(state, token)
        if token in request.stop_ids:
            break
    return choices


def announcing(output, following, seconds):
    """The same answer, from a worker that goes on with the `following` step, if any."""
    drafts = following and [segment.drafts for segment in following.segments]
    return replace(output, next_drafts=drafts, seconds=seconds)


class Device:
    """Stores tokens where a device would store their keys."""

    def __init__(self, pages, sequences, parking, state_units, lag):
        self.cells = [[None] * PAGE_TOKENS for _ in range(pages)]
        self.tables = [[] for _ in range(sequences)]
        self.states = [{} for _ in range(sequences)]  # by the positions at which a sequence may go on
        self.parking = parking
        self.state_units = state_units
        self.lag = lag  # the windows that a save outlasts its own by
        self.saving = deque()  # each save under way, with its state if that had to leave at once, and its end
        self._windows = 0
        self._ended = []  # transfers

    def run(self, window):
        self._windows += 1
        for transfer in window.transfers:
            self._carry(transfer)
        while self.saving and self.saving[0][2] <= self._windows:
            self._end_save()
        assert len({segment.sequence for segment in window.segments}) == len(window.segments)
        for segment in window.segments:
            self._vacate(segment.sequence)
            self._write(segment)
        rows = [
            (segment, segment.start + at + 1)
            for segment in window.segments
            for at in range(len(segment.tokens))
        ]
        assert len(window.segments) == 1 if window.prompt else len(rows) <= MAX_DECODE_ROWS
        choices = [choice(*self._seen(*rows[pick.row]), pick.forced) for pick in window.samples]
        guesses = []
        if any(segment.ahead for segment in window.segments):
            guesses = [
                self._guess(*pair) for pair in zip(window.segments, window.accepted(choices), strict=True)
            ]
        for segment in window.segments:
            states, end = self.states[segment.sequence], segment.start + len(segment.tokens)
            self.states[segment.sequence] = {at: states[at] for at in range(end - segment.drafted, end + 1)}
        if window.lease and window.lease.spare is not None:
            self.states[window.lease.spare] = {}  # as a provisional step would spoil it
        ended, self._ended = self._ended, []
        return StepOutput(choices, guesses=guesses, acknowledged=ended)

    def _vacate(self, sequence):
        for index, (transfer, state, end) in enumerate(list(self.saving)):
            if transfer.state_units and state is None and transfer.state_in == sequence:
                self.saving[index] = (transfer, self.states[sequence][transfer.position], end)

    def _write(self, segment):
        table, states = self.tables[segment.sequence], self.states[segment.sequence]
        assert segment.first_page <= len(table)
        table[segment.first_page :] = segment.pages
        assert segment.start + len(segment.tokens) + segment.ahead <= len(table) * PAGE_TOKENS
        assert segment.earlier == self._read(segment, segment.start)[-LOOK_BACK:]
        state = states[segment.start] if segment.start and self.state_units else 0
        for at, token in enumerate(segment.tokens, segment.start):
            self.cells[table[at // PAGE_TOKENS]][at % PAGE_TOKENS] = token
            states[at + 1] = state = advance(state, token)

    def _read(self, segment, length):
        tokens = []
        for page in self.tables[segment.sequence]:
            tokens += self.cells[page]
        return tokens[:length]

    def _seen(self, segment, length):
        return self._read(segment, length), bool(self.state_units) and self.states[segment.sequence][length]

    def _guess(self, segment, kept):
        if not segment.ahead:
            return []
        tokens = [kept[-1].token]
        for _ in range(segment.ahead):
            tokens.append(1 + tokens[-1] % 11)
        return [(token, 0.9) for token in tokens[1:]]

    def _carry(self, transfer):
        assert len(transfer.state_units) == self.state_units
        units = transfer.state_units
        if transfer.restore:
            for page, unit in zip(transfer.pages, transfer.page_units, strict=True):
                self.cells[page] = list(self.parking[unit])
            if transfer.state_in is None:
                (state,) = {self.parking[unit] for unit in units} or {0}
                self.states[transfer.sequence] = {transfer.position: state}
            self._ended.append(transfer.id)
        else:
            for unit in transfer.page_units + units:
                self.parking[unit] = None
            state = self.states[transfer.sequence][transfer.position] if units else None
            if units and transfer.state_in is not None:
                self.states[transfer.state_in], state = {transfer.position: state}, None
            self.saving.append((transfer, state, self._windows + self.lag))

    def _end_save(self):
        transfer, state, _ = self.saving.popleft()
        self._ended.append(transfer.id)
        for page, unit in zip(transfer.pages, transfer.page_units, strict=True):
            self.parking[unit] = tuple(self.cells[page])
        for unit in transfer.state_units:
            self.parking[unit] = self.states[transfer.state_in][transfer.position] if state is None else state


class Bench:
    """Moves windows through `stages` as the pipeline does. A row takes `row_seconds` more than a second.

    With `runs_ahead` the device uses all of a lease that it can, and sees a recall when its present step
    ends. Otherwise it ends each lease at its first step, so that the scheduler plans every window.
    """

    def __init__(
        self, *, prefill=50, pages=16, parallel=4, units=0, state_units=0, slots=8, spec=0, stages=1, **fields
    ):
        lag, intervals = fields.pop("lag", 0), fields.pop("save_intervals", SaveIntervals())
        self._runs_ahead = fields.pop("runs_ahead", False)
        self.cache = PrefixCache(units, state_units, slots) if units else None
        drafts = Drafts(spec, has_layer=fields.get("has_draft_layer", False), overlaps=stages > 1)
        self.scheduler = Scheduler(
            ready(prefill, pages, **fields), parallel, drafts, self.cache, save_intervals=intervals
        )
        self.recurrent = bool(state_units)
        self.row_seconds = 0.1
        self.windows = []  # that have been recorded, each with its requests
        self.choices = defaultdict(list)
        self.finished = []
        self.flights = deque([None] * stages)  # the oldest first
        self._parking = [None] * units
        self._new_device = lambda: Device(
            self.scheduler.ready.pages, parallel, self._parking, state_units, lag
        )
        self.device = self._new_device()
        self.planned = []  # the windows that the scheduler has sent
        self._leased = None  # the step that the device has begun unasked

    def submit(self, request):
        self.scheduler.submit(request)
        return request

    def send(self):
        """Whether anything is in flight afterwards."""
        window = self.scheduler.plan()
        assert not (window and self._leased)
        if window:
            self.planned.append(window)
        self.flights.popleft()
        self.flights.append(window)
        self.flights[0] = self.flights[0] or self._leased
        return any(self.flights)

    def receive(self):
        if window := self.flights[0]:
            output = self.device.run(window)
            goes_on = self._runs_ahead and not self.scheduler.wants_recall
            following = step_after(window, output.sampled, output.guesses) if goes_on else None
            self._leased = following and following.window
            seconds = 1 + self.row_seconds * sum(len(segment.tokens) for segment in window.segments)
            steps = self.scheduler.record(window, announcing(output, self._leased, seconds), seconds)
            self.flights[0] = None
            self.windows.append((window, [step.request for step in steps]))
            for step in steps:
                self.choices[step.request] += step.scored + step.generated
                self.finished += [step.request] * bool(step.finish_reason)

    def step(self):
        busy = self.send()
        self.receive()
        return busy

    def fault(self, pages=None):
        """Saves that were in flight leave rubbish. Returns the requests that are blamed."""
        for window in filter(None, self.flights):
            for transfer in window.transfers:
                for unit in [] if transfer.restore else transfer.page_units + transfer.state_units:
                    self._parking[unit] = None
        self.flights = deque([None] * len(self.flights))
        blamed = self.scheduler.rewind()
        self.scheduler.attach(replace(self.scheduler.ready, pages=pages or self.scheduler.ready.pages))
        self.device, self._leased = self._new_device(), None
        return blamed

    def drain(self):
        for _ in range(20_000):
            if not self.step():
                return self.check_capacity()
        raise AssertionError("the work does not end")

    def serve(self, request):
        self.submit(request)
        self.drain()
        self.check(request)
        return request

    def check(self, request):
        assert self.finished.count(request) == 1
        assert self.choices[request] == alone(request, self.recurrent)

    def check_capacity(self):
        admission = self.scheduler.admission
        assert not admission.admitted and not admission.waiting
        assert len(self.scheduler.cache.sequences._free) == len(self.device.tables)
        assert self.scheduler.cache.used_share == 0 and not self.scheduler.cache.transferring
        if cache := self.cache:
            parts = [part for conversation in cache.parked for part in conversation.parts]
            assert all(part.holders == parts.count(part) for part in parts)
            units = [unit for part in set(parts) for unit in part.units]
            assert len(set(units)) == len(units) == cache.units - cache.free_units

    def chunks(self, request):
        segments = [
            window.segments[0] for window, requests in self.windows if window.prompt and requests == [request]
        ]
        return [(segment.start, segment.start + len(segment.tokens)) for segment in segments]
