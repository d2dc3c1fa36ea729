"""`strata.Engine`, the library's entry point."""

import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Literal, Unpack

from strata._types import Generation, LoadProgress, ModelInfo, Sampling, Status


class Engine:
    """A model on a device. Get one from `Engine.open`, and use it on the loop that opened it."""

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        threads: int | None = None,
        max_context: int | None = None,
        prefill: int | Literal["auto"] = "auto",
        expert_cache: int | Literal["auto"] = "auto",
        window_timeout: float = 60.0,
        on_progress: Callable[[LoadProgress], object] | None = None,
    ) -> AsyncIterator["Engine"]:
        """Load `model`, a GGUF path or `hf:owner/repo[:quant]`, for the length of an `async with`.

        Raises OptionError, ModelError or DeviceError. `on_progress` is called on the caller's loop.
        """
        raise NotImplementedError
        yield

    @property
    def info(self) -> ModelInfo:
        """The model and its layout on the device."""
        raise NotImplementedError

    @property
    def status(self) -> Status:
        """Whether the engine can serve now, and if not, why."""
        raise NotImplementedError

    def generate(self, prompt: str | Sequence[int], **sampling: Unpack[Sampling]) -> Generation:
        """Continue token ids, or a text in which control tokens are recognised.

        The first read gives `Started`, or raises RequestError or BusyError. Then come `PromptToken`s
        if asked for, `Token`s and one `Done`. Any read may raise DeviceError.
        """
        raise NotImplementedError

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        template_variables: Mapping[str, Any] | None = None,
        **sampling: Unpack[Sampling],
    ) -> Generation:
        """Answer `role` and `content` messages through the model's template, with `generate`'s events.

        What a message says is never taken for a control token.
        """
        raise NotImplementedError

    async def tokenize(self, text: str) -> list[int]:
        """The ids that `generate(text)` would read."""
        raise NotImplementedError

    async def count_tokens(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        template_variables: Mapping[str, Any] | None = None,
    ) -> int:
        """How many tokens `generate` would read for a text, or `chat` for messages."""
        raise NotImplementedError

    def detokenize(self, ids: Sequence[int]) -> str:
        """The text of token ids; empty if the model has no tokenizer."""
        raise NotImplementedError

    def token_bytes(self, id: int) -> bytes:
        """The bytes of one token, which may be part of a character; empty without a tokenizer."""
        raise NotImplementedError
