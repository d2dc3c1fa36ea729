"""Decides which requests run: admission in order of arrival, and preemption when the pages run out."""

from collections import deque

from strata._errors import BusyError
from strata.engine.scheduling.cache_manager import CacheManager
from strata.engine.scheduling.request_state import RequestPhase, RequestState


class Admission:
    """Keeps the queue and the admitted requests, and moves each request from phase to phase.

    When the pool has no page for a request's next token, the youngest request is preempted: it is saved to
    the prefix cache, gives up its pages, and waits at the head of the queue.
    """

    def __init__(self, cache: CacheManager, max_waiting: int) -> None:
        self._max_waiting = max_waiting
        self.waiting: deque[RequestState] = deque()
        self.admitted: list[RequestState] = []  # those that hold pages, the oldest first
        self._cache = cache
        self._refused: RequestState | None = None  # for lack of pages, and none have come free since

    @property
    def running(self) -> list[RequestState]:
        """The admitted requests that may get more work, the oldest first."""
        return [request for request in self.admitted if request.phase is RequestPhase.RUNNING]

    @property
    def may_admit(self) -> bool:
        """Whether it is worth trying to admit the first waiting request.

        That waits for a preemption to end, and for the last save of a text of which it shares only a part.
        """
        if not self.waiting or (request := self.waiting[0]) is self._refused:
            return False
        if any(other.phase is RequestPhase.PREEMPTING for other in self.admitted):
            return False
        if self._turn_before(request):
            return True
        return self._cache.sequences.has_free and not any(
            other.phase is RequestPhase.FINISHING and self._cache.would_gain(request, other)
            for other in self.admitted
        )

    def submit(self, request: RequestState) -> None:
        """Queues a request, or raises BusyError."""
        if len(self.waiting) >= self._max_waiting:
            raise BusyError(f"{self._max_waiting} requests are already waiting; try again later")
        self.waiting.append(request)

    def finish(self, request: RequestState) -> None:
        """Ends a request that is complete or cancelled, unless it has ended already."""
        if request.ended:
            return
        if request.phase is RequestPhase.WAITING:
            if request in self.waiting:  # it may never have been queued
                self.waiting.remove(request)
            request.move_to(RequestPhase.FINISHED)
            self._cache.close_entry(request)
        else:
            request.move_to(RequestPhase.FINISHING)

    def update(self) -> list[RequestState]:
        """Releases, preempts, saves and admits requests before a window is planned, and returns `running`.

        Afterwards each of those has a page for its next token, or waits for another's release. One that waits
        for room for a checkpoint is left out.
        """
        while True:
            running = self.running
            if len(running) < len(self.admitted):
                self._release_drained()
            short = [request for request in running if not self._extend_pages(request)]
            if not short or len(running) < len(self.admitted):
                break
            running[-1].move_to(RequestPhase.PREEMPTING)
        held_up = []
        for request in running:
            # A prompt's save can queue behind its chunks. Where a decode step ends is known only afterwards.
            may_save = request.scheduled <= len(request.prompt) or not self._is_busy(request)
            is_late = may_save and self._cache.is_save_due(request) and not self._cache.save(request)
            if is_late and self._cache.is_at_cut(request):
                held_up.append(request)
        while self.may_admit:
            self._try_to_admit(self.waiting[0])
        return [request for request in self.running if request not in held_up]

    def requeue_all(self) -> None:
        """Takes every request off a device whose state is gone. Those that have not ended wait again."""
        self._cache.lose_device()
        for request in reversed(self.admitted.copy()):
            self._release(request)

    def _is_busy(self, request: RequestState) -> bool:
        """Says whether the device may still touch the request's pages."""
        return request.steps_in_flight > 0 or request in self._cache.transferring

    def _extend_pages(self, request: RequestState) -> bool:
        """Gives a running request pages for all its tokens, and says whether there were enough."""
        length = len(request.tokens)
        return self._cache.extend(request, length) == length

    def _release_drained(self) -> None:
        """Saves each preempted or ended request once its windows are done, and after that releases it."""
        for request in self.admitted.copy():
            if request.phase is RequestPhase.RUNNING or self._is_busy(request):
                continue
            if self._cache.save(request) and not self._is_busy(request):
                self._release(request)

    def _turn_before(self, request: RequestState) -> RequestState | None:
        """Returns an ended request whose place on the device a waiting one can take over."""
        ended = (other for other in self.admitted if other.phase is RequestPhase.FINISHING)
        return next((other for other in ended if self._cache.can_take_over(request, other)), None)

    def _try_to_admit(self, request: RequestState) -> None:
        position: int | None
        if earlier := self._turn_before(request):
            position = self._cache.take_over(request, earlier)
            self.admitted.remove(earlier)
            earlier.move_to(RequestPhase.FINISHED)
        else:
            self._cache.open_entry(request)
            position = self._cache.allocate(request)
        if position is None:
            self._refused = request
        else:
            self.admitted.append(self.waiting.popleft())
            request.admit(position)

    def _release(self, request: RequestState) -> None:
        self.admitted.remove(request)
        self._cache.release(request)
        self._refused = None
        if request.ended:
            request.move_to(RequestPhase.FINISHED)
            self._cache.close_entry(request)
        else:
            request.move_to(RequestPhase.WAITING)
            self.waiting.appendleft(request)
