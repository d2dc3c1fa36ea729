"""Gathers the Prometheus metrics of /metrics. Names, labels and buckets are vLLM's where it has them."""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_args, get_type_hints

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

import strata
from strata.server.monitoring.timing import Timeline

_LABELS = ("model_name", "engine")
_STATES = ("loading", *get_args(get_type_hints(strata.Status)["state"]), "stopping")
_TIERS = {"vram": "v", "ram": "r", "disk": "d"}  # with their letters in `Activity.expert_places`

_FIRST = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_GAP = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_WHOLE = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


class Metrics(Collector):
    """Counts requests as they end, and reads the rest from the engine when it is asked."""

    def __init__(self, state: Callable[[], str], engine: Callable[[], strata.Engine | None]) -> None:
        self._state, self._engine = state, engine
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._responses = Counter(
            "strata:http_responses", "HTTP requests, by status.", ["status"], registry=self._registry
        )
        self._families: dict[str, Any] = {}  # of requests, by name
        self._requests: dict[str, RequestMetrics] = {}  # by model

    def requests(self, engine: strata.Engine) -> "RequestMetrics":
        """Returns the metrics of requests.

        They are labelled with the model, so they begin when it has loaded.
        """
        labels = _labels(engine)
        if (name := labels["model_name"]) not in self._requests:
            self._requests[name] = RequestMetrics(self._family, labels)
        return self._requests[name]

    def _family(self, kind: type, name: str, *arguments: Any, **options: Any) -> Any:
        """Returns the family of this name, which the first model to load makes."""
        if name not in self._families:
            self._families[name] = kind(name, *arguments, registry=self._registry, **options)
        return self._families[name]

    def responded(self, status: int) -> None:
        self._responses.labels(status).inc()

    def text(self) -> bytes:
        """Renders every metric in Prometheus's text format."""
        if engine := self._engine():
            self.requests(engine)
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        state, family = self._state(), GaugeMetricFamily("strata:state", "1 for the server's state.")
        for name in _STATES:
            family.add_sample(family.name, {"state": name}, name == state)
        yield family
        if engine := self._engine():
            yield from _of_engine(engine)


class RequestMetrics:
    """The counters and histograms that each request adds to."""

    def __init__(self, family: Callable[..., Any], labels: Mapping[str, str]) -> None:
        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Callable[[float], None]:
            own: Histogram = family(Histogram, f"vllm:{name}", meaning, _LABELS, buckets=buckets).labels(
                **labels
            )
            return own.observe

        self.gap = histogram("inter_token_latency_seconds", "From one token to the next.", _GAP)
        self._first = histogram(
            "time_to_first_token_seconds", "Until the first token.", (*_FIRST, 160, 640, 2560)
        )
        self._pace = histogram("request_time_per_output_token_seconds", "A request's mean step.", _GAP)
        self._whole = histogram("e2e_request_latency_seconds", "Until the last token.", _WHOLE)
        self._queue = histogram("request_queue_time_seconds", "Waiting, before the first token.", _WHOLE)
        self._prefill = histogram("request_prefill_time_seconds", "Reading the prompt.", _WHOLE)
        self._decode = histogram("request_decode_time_seconds", "Writing the answer.", _WHOLE)
        self._inference = histogram("request_inference_time_seconds", "Reading and writing.", _WHOLE)
        self._prompt = histogram("request_prompt_tokens", "The lengths of prompts.", _TOKENS)
        self._output = histogram("request_generation_tokens", "The lengths of answers.", _TOKENS)
        ended = family(Counter, "vllm:request_success", "Requests that ended.", [*_LABELS, "finished_reason"])
        self._ended: dict[str, Counter] = {
            reason: ended.labels(**labels, finished_reason=reason)
            for reason in ("stop", "length", "abort", "error")
        }

    def end(self, timeline: Timeline) -> None:
        """Counts a request that has ended."""
        if (first := timeline.first_token_seconds) is not None:
            self._first(first)
        if (done := timeline.done) is None:
            return self._ended["error" if timeline.error else "abort"].inc()
        self._ended["length" if done.finish_reason == "length" else "stop"].inc()
        self._whole(time.perf_counter() - timeline.asked_at)
        self._prefill(done.prompt_seconds)
        self._decode(done.decode_seconds)
        self._inference(done.prompt_seconds + done.decode_seconds)
        self._prompt(done.prompt_tokens)
        self._output(done.completion_tokens)
        if timeline.first_token_at is not None and timeline.queued_at is not None:
            self._queue(max(timeline.first_token_at - timeline.queued_at - done.prompt_seconds, 0))
        if speed := timeline.tokens_per_second:
            self._pace(1 / speed)


def _labels(engine: strata.Engine) -> dict[str, str]:
    return dict(zip(_LABELS, (engine.info.name, "0"), strict=True))


def _of_engine(engine: strata.Engine) -> Iterator[Metric]:
    activity, status, plan, labels = engine.activity, engine.status, engine.info.memory, _labels(engine)
    traffic, places = activity.traffic, "".join(activity.expert_places)

    def metric(name: str, meaning: str, values: float | Mapping[str, float], by: str = "") -> Metric:
        family = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, meaning)
        if isinstance(values, Mapping):
            for key, value in values.items():
                family.add_sample(name, labels | {by: key}, value)
        else:
            family.add_sample(name, labels, values)
        return family

    yield metric("vllm:num_requests_running", "Requests that hold a slot.", len(activity.running))
    yield metric("vllm:num_requests_waiting", "Requests in the queue.", activity.waiting)
    yield metric("vllm:kv_cache_usage_perc", "The share in use, from 0 to 1.", activity.context_share)
    yield metric("vllm:prompt_tokens_total", "Prompt tokens, cached ones included.", activity.prompt_tokens)
    yield metric("vllm:generation_tokens_total", "Tokens written.", activity.completion_tokens)
    yield metric("vllm:prefix_cache_queries_total", "Prompt tokens looked for.", activity.prompt_tokens)
    yield metric("vllm:prefix_cache_hits_total", "Prompt tokens found.", activity.cached_tokens)
    yield metric("vllm:spec_decode_num_draft_tokens_total", "Drafts proposed.", activity.drafts_proposed)
    yield metric("vllm:spec_decode_num_accepted_tokens_total", "Drafts accepted.", activity.drafts_accepted)
    asleep = status.state == "unloaded"
    sleep = {"awake": not asleep, "weights_offloaded": False, "discard_all": asleep}
    yield metric("vllm:engine_sleep_state", "discard_all is 1 while unloaded.", sleep, "sleep_state")

    held = {tier: places.count(letter) for tier, letter in _TIERS.items()}
    yield metric("strata:experts", "Experts, by the fastest tier that holds them.", held, "tier")
    used = {tier: getattr(traffic, tier) for tier in _TIERS}
    yield metric("strata:expert_uses_total", "Chosen experts, by where they lay.", used, "tier")
    moved = {"link": traffic.link_bytes, "cpu": traffic.cpu_bytes, "disk": traffic.disk_bytes}
    yield metric(
        "strata:expert_bytes_total", "Experts taken by the link, the CPU or the disk.", moved, "path"
    )
    yield metric("strata:expert_stall_seconds_total", "Waiting for experts.", traffic.stalled_seconds)
    yield metric("strata:expert_read_ahead_total", "Experts read on a prediction.", traffic.read_ahead)
    yield metric("strata:expert_read_ahead_used_total", "Those then chosen.", traffic.read_ahead_used)
    parts = ("dense", "kv", "scratch", "slot", "mirror", "host_buffer", "conversation")
    planned = {part: getattr(plan, f"{part}_bytes") for part in parts}
    yield metric("strata:planned_bytes", "The memory plan.", planned, "part")
    yield metric("strata:parked_conversations", "Conversations kept in RAM.", activity.parked)
    yield metric("strata:recoveries_total", "Restarts of the workers after a fault.", status.restarts)
    yield metric(
        "strata:seconds_without_progress", "Of the window in flight.", status.seconds_without_progress
    )
