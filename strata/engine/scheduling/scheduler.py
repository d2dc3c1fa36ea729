"""Decides what the next window holds, and commits its answer."""

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from strata._options import MAX_WAITING
from strata.engine.scheduling import leasing
from strata.engine.scheduling.admission import Admission
from strata.engine.scheduling.cache_manager import CacheManager, SaveIntervals
from strata.engine.scheduling.drafts import Drafts
from strata.engine.scheduling.images import ImageCache
from strata.engine.scheduling.prefix_cache import PrefixCache
from strata.engine.scheduling.request_state import RequestPhase, RequestState, RequestUpdate
from strata.engine.scheduling.retries import RetryPolicy
from strata.worker.chunks import ChunkCosts
from strata.worker.messages import (
    LOOK_BACK,
    MAX_DECODE_ROWS,
    Encoding,
    Lease,
    Masks,
    Ready,
    SampledToken,
    Sampler,
    SampleRequest,
    Segment,
    StepOutput,
    Window,
)

if TYPE_CHECKING:
    from strata.engine.scheduling.draft_vocabulary import DraftVocabulary

DECODE_SHARE = 0.25  # of a chunk's time, for which the other requests decode before the next chunk
_FOLLOW_TOKENS = 32  # of output, between two looks at the language of the draft vocabulary


@dataclass(slots=True)
class _Flight:
    """A window that has been planned, and whose last answer has not been recorded."""

    requests: list[RequestState]  # one for each of its segments
    involved: list[RequestState]  # those that a fault in it counts against
    lease: Lease | None = None  # on which the worker may go on with further steps of it
    step: Window | None = None  # of that lease, which the worker has begun


class Scheduler:
    """Plans windows. Decoding requests share one, and requests with a prompt take turns with a chunk each.

    Its owner calls `plan`, sends the window, and passes each answer to `record`, in the order of planning.
    A window has one answer, or with a lease one for each step, until an answer does not say `continues`.
    After one that does, the owner sends what `masks` returns, and recalls the lease if it `wants_recall`.
    """

    def __init__(
        self,
        ready: Ready,
        sequences: int = 1,
        drafts: Drafts | None = None,
        prefix_cache: PrefixCache | None = None,
        *,
        save_intervals: SaveIntervals = SaveIntervals(),  # noqa: B008
        vocabulary: "DraftVocabulary | None" = None,
        max_waiting: int = MAX_WAITING,
    ) -> None:
        self.ready = ready  # of the latest workers
        self.cache = CacheManager(sequences, ready.pages, prefix_cache, save_intervals)
        self.admission = Admission(self.cache, max_waiting)
        self.retries = RetryPolicy()
        self._chunks = _chunks_of(ready)
        self._drafts = drafts or Drafts(1)
        self._vocabulary = vocabulary
        self._followed: dict[RequestState, int] = {}  # the lengths of the texts that it was last chosen for
        self._images = ImageCache(ready.image_rows)
        self._encoding_for: RequestState | None = None  # whose next chunk waits for its images
        self._flights: deque[_Flight] = deque()
        # For each request that waits for a chunk, how many others have had since. -1 just after its own.
        self._passed_over: dict[RequestState, int] = {}
        self._owes_step = False  # to the decoding requests, since the last chunk
        self._owed_seconds = 0.0  # likewise

    def submit(self, request: RequestState) -> None:
        """Queues a request, or raises BusyError."""
        self.admission.submit(request)

    def cancel(self, request: RequestState) -> None:
        """Ends a request. It keeps its pages until its windows are recorded and its tokens are saved."""
        self.admission.finish(request)

    def plan(self) -> Window | None:
        """Returns the next window, or None if no work can start before a window in flight ends."""
        if self._flights and self._flights[-1].lease:
            return None
        running = self.admission.update()
        # After a fault, those that had a part in it run alone, as do transfers, until the cause is clear.
        suspects = [request for request in running if self.retries.is_suspect(request)]
        candidates = suspects[:1] or running
        prefilling = [request for request in candidates if request.needs_chunk]
        decoding = [request for request in candidates if self._can_decode(request)]
        if self.cache.transferring and (suspects or not (decoding or prefilling)):
            if self._flights and not self.cache.has_unsent_transfers:
                return None  # an answer that is on its way may acknowledge them
            return self._launch(Window(prompt=False, segments=[], samples=[]), [])
        if decoding and (not prefilling or self._owes_step or self._owed_seconds > 0):
            self._owes_step = False
            return self._launch(self._decode_window(decoding), decoding)
        if prefilling:
            self._owes_step = True
            request = self._next_to_prefill(prefilling)
            window = self._image_window(request) or self._prompt_window(request)
            self._encoding_for = request if window.image else None
            return self._launch(window, [request])
        return None

    def record(self, window: Window, output: StepOutput, seconds: float = 0.0) -> list[RequestUpdate]:
        """Commits an answer to the oldest window in flight, or to its step, which took so long to come."""
        flight = self._flights[0]
        requests = flight.requests
        for transfer_id in output.acknowledged:
            self.cache.acknowledge(transfer_id)
        if window.image:
            self._owed_seconds = DECODE_SHARE * seconds
            requests[0].commit(0, [], scored=0, drafted=0)
            updates = [RequestUpdate(requests[0], True, [], [], None)]
        elif window.prompt:
            self._owed_seconds = DECODE_SHARE * seconds
            scored = sum(sample.forced is not None for sample in window.samples)
            updates = [self._commit(requests[0], window, 0, output, output.sampled[scored:], scored)]
        else:
            self._owed_seconds -= seconds
            if requests:
                rounds = min((segment.ahead for segment in window.segments if segment.ahead), default=0)
                rows = sum(len(segment.tokens) for segment in window.segments)
                self._drafts.costs.note(rows, rounds, output.seconds, output.miss_seconds)
            updates = [
                self._commit(requests[index], window, index, output, accepted)
                for index, accepted in enumerate(window.accepted(output.sampled))
            ]
        if output.next_drafts is not None:
            flight.step = window.next_step(window.accepted_ids(output.sampled), output.next_drafts)
            for request in requests:
                request.schedule(1)
        else:
            self._land(self._flights.popleft())
        return updates

    def masks(self) -> Masks | None:
        """Returns the masks of the step that a worker has just begun, if it waits for them."""
        flight = self._flights[0]
        if not (flight.step and flight.lease and flight.lease.masked):
            return None
        masks: list[bytes | None] = []
        for request, segment in zip(flight.requests, flight.step.segments, strict=True):
            own = request.masks(segment.drafts)
            masks += own + [None] * (len(segment.tokens) - len(own))  # no row after a forbidden draft counts
        return Masks(masks)

    @property
    def wants_recall(self) -> bool:
        """Whether a worker holds a lease whose further steps are no longer the best use of the device."""
        if not self._flights or not (flight := self._flights[-1]).lease:
            return False
        if not self._is_steady(flight.requests) or (
            flight.lease.spare is not None and self.admission.waiting
        ):
            return True
        return flight.step is not None and leasing.has_better_terms(
            flight.step, flight.requests, self._drafts
        )

    def rewind(self) -> list[RequestState]:
        """Sends every request back to what was last saved of it, since the device's state is gone.

        Returns those that are blamed for that, because they had a part in the windows in flight.
        """
        blamed = self.retries.blame([request for flight in self._flights for request in flight.involved])
        while self._flights:
            self._land(self._flights.popleft())
        self.admission.requeue_all()
        for request in blamed:
            if self.retries.distrusts_cache(request):
                self.cache.distrust_entry(request)
        return blamed

    def attach(self, ready: Ready) -> None:
        """Plans for fresh workers from now on. `rewind` must have come first."""
        self.ready = ready
        # Other costs could choose other chunks, and a prompt that is computed again would get other bits.
        self._chunks = replace(self._chunks, most_rows=_chunks_of(ready).most_rows)
        self.cache.resize(ready.pages)
        self._images = ImageCache(ready.image_rows)
        if self._vocabulary:
            self._vocabulary.reset()
            self._followed = {}

    def clear_prefix_cache(self) -> None:
        """Forgets all that is saved, so that every request starts from nothing. `rewind` must come first."""
        for request in self.admission.waiting:
            request.credit_cached(0)
        if self.cache.prefix_cache:
            self.cache.prefix_cache.clear()

    def _launch(self, window: Window, requests: list[RequestState]) -> Window:
        """Counts a window as in flight, and returns it with the waiting transfers."""
        counts = [0] if window.image else [len(each.tokens) - each.drafted for each in window.segments]
        for request, count in zip(requests, counts, strict=True):
            request.schedule(count)
        self._flights.append(_Flight(requests, requests or self.cache.transferring, window.lease))
        return replace(window, transfers=self.cache.take_transfers())

    def _land(self, flight: _Flight) -> None:
        if self._encoding_for and self._encoding_for.ended:  # which would keep its files in memory
            self._encoding_for = None
        if flight.lease:
            leasing.end(flight.lease, flight.requests, self.cache)

    def _commit(
        self,
        request: RequestState,
        window: Window,
        index: int,
        output: StepOutput,
        generated: list[SampledToken],
        scored: int = 0,
    ) -> RequestUpdate:
        """Gives a request its part of an answer: the first `scored` samples, and its `generated` tokens."""
        segment = window.segments[index]
        for count, sampled in enumerate(generated, 1):
            if sampled.token in request.stop_ids:
                generated = generated[:count]
                break
        ids = [sampled.token for sampled in generated]
        reason = request.commit(
            len(segment.tokens) - segment.drafted, ids, scored=scored, drafted=segment.drafted
        )
        if reason:
            self.admission.finish(request)
        elif ids:
            self._drafts.advance(request, ids, output.guesses[index] if output.guesses else [])
        return RequestUpdate(request, window.prompt, output.sampled[:scored], generated, reason)

    def _segment(
        self, request: RequestState, tokens: list[int], *, drafted: int = 0, ahead: int = 0
    ) -> Segment:
        """Returns the segment for a request's next tokens, with the pages that are new to the worker."""
        first_page, pages = self.cache.take_table_update(request)
        start = request.scheduled
        earlier = request.tokens.between(start - LOOK_BACK, start)
        return Segment(
            self.cache.sequence_of(request),
            start,
            tokens,
            first_page,
            pages,
            earlier,
            drafted=drafted,
            ahead=ahead,
            rope_lag=request.prompt.rope_lag(start),
        )

    # Prompts

    def _next_to_prefill(self, prefilling: list[RequestState]) -> RequestState:
        """Chooses the request that has waited longest for a chunk.

        One keeps its turn while its images are encoded, or another's could push them out again.
        """
        if self._encoding_for and self._encoding_for in prefilling:
            return self._encoding_for
        waits = {request: self._passed_over.get(request, 0) for request in prefilling}
        chosen = max(prefilling, key=waits.__getitem__)
        self._passed_over = {request: wait + 1 for request, wait in waits.items()}
        self._passed_over[chosen] = -1
        return chosen

    def _image_window(self, request: RequestState) -> Window | None:
        """Returns the window that encodes the next image which the request's next chunk lacks, if any."""
        if not request.prompt.images:
            return None
        wanted = request.prompt.images_between(request.scheduled, self._chunk_end(request, request.scheduled))
        if not (image := self._images.first_absent(wanted)):
            return None
        return Window(False, [], [], image=Encoding(image.data, self._images.admit(image), image.cells[0]))

    def _prompt_window(self, request: RequestState) -> Window:
        ids, start = request.prompt.ids, request.scheduled
        end = self._chunk_end(request, start)
        request.note_chunk(start, end)
        upcoming = ids[end : self._chunk_end(request, end)] if end < len(ids) else []
        images = self._images.rows_of(request.prompt, start, end)
        segment = replace(self._segment(request, ids[start:end]), upcoming=upcoming, images=images)
        samples = []
        if request.score_prompt and start >= request.scored:  # or they were answered before a fault
            scorer = Sampler(top_logprobs=request.sampler.top_logprobs)
            samples = [
                SampleRequest(row, scorer, forced=token) for row, token in enumerate(ids[start + 1 : end + 1])
            ]
        if end == len(request.tokens) and request.max_tokens > 0:
            samples.append(SampleRequest(end - start - 1, request.sampler, mask=request.masks()[0]))
        return Window(prompt=True, segments=[segment], samples=samples, timing=request.timing)

    def _chunk_end(self, request: RequestState, start: int) -> int:
        if span := request.span_at(start):
            return min(span.end, start + self._chunks.most_rows)
        stop = self.cache.next_cut(request, start)
        return start + self._chunks.next_length(start, stop, first=start == request.cached)

    # Decode

    def _can_decode(self, request: RequestState) -> bool:
        """Says whether the request has a token for a decode step to compute, and a page for it."""
        end = min(len(request.tokens), self.cache.capacity(request))
        return request.scheduled < end and not request.needs_chunk

    def _decode_window(self, requests: list[RequestState]) -> Window:
        """Plans a step with a row for each request. Spare rows go to tokens that are known, then to drafts.

        Several tokens are known when a request computes its output again after a fault or a preemption. They
        can share a window, since a decode row has the same bits in any company.
        """
        known, most_drafts, spare = [], [], MAX_DECODE_ROWS - len(requests)
        for request in requests:
            length = len(request.tokens)
            end = min(request.scheduled + 1 + spare, self.cache.capacity(request), length)
            if request.scheduled < len(request.prompt) and (span := request.span_at(request.scheduled)):
                end = min(end, span.end)
            known.append(request.tokens.between(request.scheduled, end))
            spare -= len(known[-1]) - 1
            may_draft = end == length and not self.retries.is_suspect(request)
            most_drafts.append(request.remaining - 1 if may_draft else 0)
        chosen = self._drafts.choose(requests, most_drafts, MAX_DECODE_ROWS - spare, spare)

        lease = None
        is_current = all(request.scheduled + 1 == len(request.tokens) for request in requests)
        if is_current and self._is_steady(requests):
            lease = leasing.grant(requests, self.cache, self._drafts)

        segments, samples, rows = [], [], 0
        for request, tokens, drafts, most in zip(requests, known, chosen, most_drafts, strict=True):
            length = len(request.tokens)
            depth = self._drafts.depth(request, len(requests), MAX_DECODE_ROWS - len(requests))
            depth = depth or int(self._drafts.is_probe_due(request) and 2 * len(requests) <= MAX_DECODE_ROWS)
            # Drafts, and the draft layer's next guesses after them, need pages too.
            room = max(0, self.cache.extend(request, length + min(len(drafts) + depth, most)) - length)
            ahead = max(room - len(drafts), 0)
            masks = request.masks(drafts[:room]) if request.scheduled + len(tokens) == length else []
            drafts = drafts[: max(len(masks) - 1, 0)]  # the grammar gives no mask after a forbidden draft
            segments.append(self._segment(request, tokens + drafts, drafted=len(drafts), ahead=ahead))
            rows += len(tokens) + len(drafts)
            for row, mask in enumerate(masks, rows - len(masks)):
                samples.append(SampleRequest(row, request.sampler, mask=mask))
        return Window(
            prompt=False,
            segments=segments,
            samples=samples,
            timing=next((request.timing for request in requests if request.timing), None),
            lease=lease,
            stop_ids=frozenset().union(*(request.stop_ids for request in requests)),
            closing=any(map(_may_end, requests, segments, lease.ends if lease else [0] * len(requests))),
            vocabulary=self._follow_language(requests) if any(segment.ahead for segment in segments) else b"",
        )

    def _is_steady(self, requests: list[RequestState]) -> bool:
        """Says whether the best next window is a decode step of just these requests."""
        if len(requests) < len(self.admission.admitted) or self.admission.may_admit:
            return False
        return all(request.phase is RequestPhase.RUNNING for request in requests)

    def _follow_language(self, requests: list[RequestState]) -> bytes:
        """Returns a new vocabulary for the draft layer, if these requests' texts call for one."""
        is_due = any(
            len(each.tokens) >= self._followed.get(each, -_FOLLOW_TOKENS) + _FOLLOW_TOKENS
            for each in requests
        )
        if not (self._vocabulary and is_due):
            return b""
        self._followed = {request: len(request.tokens) for request in requests}
        return self._vocabulary.follow(request.tokens for request in requests)


def _may_end(request: RequestState, segment: Segment, lease_end: int) -> bool:
    """Says whether a request may reach its length in this segment, or on a lease that ends there."""
    return max(segment.start + len(segment.tokens), lease_end) >= len(request.tokens) + request.remaining - 1


def _chunks_of(ready: Ready) -> ChunkCosts:
    return ready.chunks or ChunkCosts(ready.memory.prefill)
