"""Counts what an engine has done, for `Engine.activity`. No I/O."""

import time
from collections import Counter, deque
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from strata._activity import Activity, Incident, RunningRequest
from strata._errors import StrataError
from strata._types import ExpertTraffic
from strata.engine.scheduling.request_state import RequestState, RequestUpdate
from strata.engine.scheduling.scheduler import Scheduler
from strata.engine.workers.sums import sum_traffic
from strata.worker.messages import StepOutput

_KEPT_INCIDENTS = 20
_TOTALS = ("prompt_tokens", "cached_tokens", "completion_tokens", "drafts_proposed", "drafts_accepted")


class Tally:
    """Keeps the totals since the engine was opened, and joins them with the scheduler's present state."""

    def __init__(self, experts_in_layer: int) -> None:
        self.places = b""  # as in Ready
        self._experts_in_layer = max(experts_in_layer, 1)
        self._totals = Counter[str]()
        # What each request has added to each of _TOTALS so far.
        self._counted: WeakKeyDictionary[RequestState, tuple[int, ...]] = WeakKeyDictionary()
        self._traffic = ExpertTraffic()
        self._prompt_seconds = 0.0
        self._incidents: deque[Incident] = deque(maxlen=_KEPT_INCIDENTS)

    def window(self, output: StepOutput, updates: Sequence[RequestUpdate], seconds: float) -> None:
        """Counts an answer's traffic and tokens. What is computed again after a fault counts once."""
        self._traffic = sum_traffic(self._traffic, output.traffic)
        self.places = output.places or self.places
        self._prompt_seconds += seconds * any(update.prompt for update in updates)
        for update in updates:
            request = update.request
            counts = (
                min(request.furthest, len(request.prompt)),
                request.cached,
                len(request.tokens) - len(request.prompt),
                request.proposed,
                request.accepted,
            )
            counted = self._counted.get(request, (0,) * len(_TOTALS))
            for name, count, before in zip(_TOTALS, counts, counted, strict=True):
                self._totals[name] += count - before
            self._counted[request] = counts

    def fault(self, error: StrataError) -> None:
        """Adds a fault to the latest incidents."""
        self._incidents.append(Incident(time=time.time(), error=type(error).__name__, message=str(error)))

    def activity(self, scheduler: Scheduler, resident_bytes: int) -> Activity:
        cache = scheduler.cache
        running = [
            RunningRequest(
                slot=cache.sequence_of(request),
                prompt_tokens=len(request.prompt),
                read_tokens=min(request.computed, len(request.prompt)),
                completion_tokens=len(request.tokens) - len(request.prompt),
            )
            for request in scheduler.admission.admitted
            if not request.ended
        ]
        places, width = self.places.decode(), self._experts_in_layer
        return Activity(
            running=tuple(running),
            waiting=len(scheduler.admission.waiting),
            context_share=cache.used_share,
            parked=len(cache.prefix_cache.parked) if cache.prefix_cache else 0,
            incidents=tuple(self._incidents),
            expert_places=tuple(places[start : start + width] for start in range(0, len(places), width)),
            traffic=self._traffic,
            resident_bytes=resident_bytes,
            prompt_seconds=self._prompt_seconds,
            **{name: self._totals[name] for name in _TOTALS},
        )
