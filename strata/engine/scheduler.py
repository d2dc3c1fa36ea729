"""Decides which window runs next. No I/O and no clock."""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from strata._errors import BusyError
from strata.engine.chunks import chunk_length
from strata.worker.messages import LOOK_BACK, PAGE_TOKENS, Choice, Pick, Sampler, Span, Timing, Window

MAX_WAITING = 128


@dataclass(eq=False, kw_only=True)
class Job:
    """A valid request, and how far it has come."""

    prompt: list[int]
    max_tokens: int  # fits in the context
    sampler: Sampler
    mask: bytes | None = None
    stop_ids: frozenset[int] = frozenset()
    score_prompt: bool = False
    timing: Timing = None

    output: list[int] = field(default_factory=list, init=False)  # committed tokens
    read: int = field(default=0, init=False)  # tokens whose keys and values are on the device
    pages: list[int] = field(default_factory=list, init=False)
    ended: bool = field(default=False, init=False)

    def token(self, position: int) -> int:
        return (
            self.prompt[position] if position < len(self.prompt) else self.output[position - len(self.prompt)]
        )


@dataclass(frozen=True, slots=True)
class Step:
    """What one window did for one job."""

    job: Job
    prompt: bool  # whether it was a prompt chunk
    scored: list[Choice]  # the next tokens of the prompt
    generated: list[Choice]
    finish_reason: Literal["stop", "length"] | None


class Scheduler:
    """Runs jobs one at a time, in order of arrival. Each `plan` is followed by `record` or `abandon`."""

    def __init__(self, *, prefill: int, pages: int, chunk_pairs: int | None = None) -> None:
        self._waiting: deque[Job] = deque()
        self._running: Job | None = None
        self.attach(prefill=prefill, pages=pages, chunk_pairs=chunk_pairs)

    def attach(self, *, prefill: int, pages: int, chunk_pairs: int | None = None) -> None:
        """Take the limits of a fresh worker, on which nothing runs yet."""
        self._prefill = prefill
        self._chunk_pairs = chunk_pairs
        self._capacity = pages
        self._free = list(reversed(range(pages)))

    def submit(self, job: Job) -> None:
        if len(self._waiting) >= MAX_WAITING:
            raise BusyError(f"{MAX_WAITING} requests are already waiting; try again later")
        self._waiting.append(job)

    def cancel(self, job: Job) -> None:
        """Plan nothing more for `job`. A window in flight may write to its pages, so they go back later."""
        job.ended = True
        if job in self._waiting:
            self._waiting.remove(job)

    def plan(self) -> Window | None:
        """The next window, or None if there is no work."""
        if self._running is not None and self._running.ended:
            self._release(self._running)
        if self._running is None:
            if not self._waiting:
                return None
            self._running = self._waiting.popleft()
        job = self._running
        if job.read < len(job.prompt):
            chunk = job.prompt[job.read : job.read + chunk_length(job.read, self._prefill, self._chunk_pairs)]
            return Window(
                prompt=True,
                spans=[self._span(job, chunk)],
                picks=_prompt_picks(job, len(chunk)),
                timing=job.timing,
            )
        pick = Pick(row=0, sampler=job.sampler, mask=job.mask)
        return Window(
            prompt=False,
            spans=[self._span(job, job.output[-1:])],
            picks=[pick],
            timing=job.timing,
            more=min(job.max_tokens - len(job.output), len(job.pages) * PAGE_TOKENS - job.read) - 1,
            stop_ids=job.stop_ids,
        )

    def record(self, window: Window, choices: list[Choice]) -> Step:
        """Commit the worker's answer to the window last planned."""
        job = self._running
        assert job is not None
        scored = sum(pick.forced is not None for pick in window.picks)
        generated = choices[scored:]
        job.read += len(window.spans[0].tokens)
        job.output += [choice.token for choice in generated]
        finish_reason = _finish_reason(job)
        if finish_reason is not None:
            job.ended = True
        return Step(job, window.prompt, choices[:scored], generated, finish_reason)

    def abandon(self) -> list[Job]:
        """The worker is gone: end and return the jobs that it was running. The others keep their place."""
        job = self._running
        if job is None:
            return []
        job.ended = True
        self._release(job)
        return [job]

    def _span(self, job: Job, tokens: list[int]) -> Span:
        known = len(job.pages)
        while len(job.pages) * PAGE_TOKENS < job.read + len(tokens):
            job.pages.append(self._free.pop())
        end = job.read + len(tokens)
        return Span(
            sequence=0,
            start=job.read,
            tokens=tokens,
            first_page=known,
            pages=job.pages[known:],
            earlier=[job.token(position) for position in range(max(0, job.read - LOOK_BACK), job.read)],
            upcoming=job.prompt[end : end + len(tokens)],
        )

    def _release(self, job: Job) -> None:
        self._free += reversed(job.pages)
        job.pages = []
        self._running = None
        assert len(set(self._free)) == len(self._free) == self._capacity, "a page was lost or freed twice"


def _prompt_picks(job: Job, rows: int) -> list[Pick]:
    picks = []
    if job.score_prompt:
        scorer = Sampler(top_logprobs=job.sampler.top_logprobs)
        following = job.prompt[job.read + 1 : job.read + 1 + rows]
        picks = [Pick(row=row, sampler=scorer, forced=token) for row, token in enumerate(following)]
    if job.read + rows == len(job.prompt) and job.max_tokens > 0:
        picks.append(Pick(row=rows - 1, sampler=job.sampler, mask=job.mask))
    return picks


def _finish_reason(job: Job) -> Literal["stop", "length"] | None:
    if job.output and job.output[-1] in job.stop_ids:
        return "stop"
    if job.read >= len(job.prompt) and len(job.output) == job.max_tokens:
        return "length"
    return None
