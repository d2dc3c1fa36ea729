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
    Generation,
    KernelTiming,
    LoadProgress,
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
    "Generation",
    "KernelTiming",
    "LoadProgress",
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
