"""The public values in which an engine reports on its own work: to a monitor, and to `Engine.profile`."""

from dataclasses import dataclass
from typing import Literal

from strata._types import ExpertTraffic


@dataclass(frozen=True, kw_only=True, slots=True)
class Status:
    """Whether the engine can serve now."""

    state: Literal["ready", "unloaded", "restarting", "failed", "closed"]
    reason: str = ""  # why it is restarting or has failed
    restarts: int = 0  # how often its workers have been started again after a fault
    seconds_without_progress: float = 0.0  # of the window in flight, if there is one


@dataclass(frozen=True, kw_only=True, slots=True)
class RunningRequest:
    """How far one running request has come."""

    slot: int  # below `MemoryPlan.parallel`
    prompt_tokens: int
    read_tokens: int  # of the prompt so far, cached ones included
    completion_tokens: int


@dataclass(frozen=True, kw_only=True, slots=True)
class Incident:
    """A fault that ended the workers."""

    time: float  # as `time.time` gives it
    error: str  # the name of its class
    message: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Activity:
    """What an engine is doing, and has done since it was opened."""

    running: tuple[RunningRequest, ...]
    waiting: int
    context_share: float  # of the KV cache that the running requests hold
    parked: int  # conversations
    incidents: tuple[Incident, ...]  # the latest 20, the oldest first
    # For each layer that has experts, a letter for each: v on the device, r in the mirror, d on disk only.
    expert_places: tuple[str, ...]
    resident_bytes: int = 0  # the RAM that this process and the workers hold
    # Totals:
    prompt_tokens: int  # cached ones included
    cached_tokens: int
    prompt_seconds: float = 0.0  # spent on reading the others
    completion_tokens: int
    drafts_proposed: int
    drafts_accepted: int
    traffic: ExpertTraffic


@dataclass(frozen=True, kw_only=True, slots=True)
class KernelTiming:
    """The time of those launches of one kernel, in one window, that share a grid and a size."""

    name: str
    grid: tuple[int, int, int]  # in work-groups
    team: int  # work-items in each
    launches: int
    seconds: float  # of them all, as are the bytes
    bytes: int  # read plus written, were all the rows of the window's shape in use


@dataclass(frozen=True, kw_only=True, slots=True)
class WindowTiming:
    """The times of one prompt chunk or decode step, by the device's own clock."""

    prompt: bool
    launches: int
    device_seconds: float
    stalled_seconds: float  # idle within the window, while the host brought experts or n-gram rows
    host_seconds: float | None  # idle since the window before, if that was timed too
    kernels: tuple[KernelTiming, ...]  # this and the next only with `by_kernel`
    copy_bytes_per_second: float | None  # read plus written: the device's ceiling
