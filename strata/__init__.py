"""Serve mixture-of-experts GGUF models that are larger than the graphics card."""

import logging

from strata._errors import (
    BusyError,
    ContextLengthError,
    DeviceError,
    DeviceLostError,
    ModelError,
    OptionError,
    RequestError,
    StrataError,
    WindowTimeoutError,
    WorkerDiedError,
)
from strata._types import (
    Candidate,
    Done,
    Event,
    ExpertTraffic,
    Generation,
    KernelTiming,
    LoadProgress,
    MemoryPlan,
    ModelInfo,
    PromptToken,
    Sampling,
    Started,
    Status,
    Token,
    WindowTiming,
)
from strata.engine.api import Engine

__all__ = [
    "BusyError",
    "Candidate",
    "ContextLengthError",
    "DeviceError",
    "DeviceLostError",
    "Done",
    "Engine",
    "Event",
    "ExpertTraffic",
    "Generation",
    "KernelTiming",
    "LoadProgress",
    "MemoryPlan",
    "ModelError",
    "ModelInfo",
    "OptionError",
    "PromptToken",
    "RequestError",
    "Sampling",
    "Started",
    "Status",
    "StrataError",
    "Token",
    "WindowTimeoutError",
    "WindowTiming",
    "WorkerDiedError",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
