"""Serve mixture-of-experts GGUF models that are larger than the graphics card."""

import logging
from typing import TYPE_CHECKING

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
    LoadProgress,
    ModelInfo,
    PromptToken,
    Sampling,
    Started,
    Status,
    Token,
)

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
    "WorkerDiedError",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())

if TYPE_CHECKING:
    from strata.engine.api import Engine
else:

    def __getattr__(name: str) -> object:
        # Workers import this package too, and must not pay for the engine's dependencies.
        if name == "Engine":
            from strata.engine.api import Engine

            return Engine
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
