"""The options of `Engine.open`."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from strata._errors import OptionError
from strata.engine.checks import Checks
from strata.worker.messages import KV_TYPES, ROPE_SCALINGS, Load

logger = logging.getLogger(__name__)

_DEFAULT_CONTEXT = 32_768
_MAX_COUNT = 1 << 24  # of tokens or expert slots
_MAX_THREADS = 1024
_ROPE_SCALE_RANGE = (1.0, 1024.0)
_TIMEOUT_RANGE = (0.001, 86_400.0)  # seconds

_check = Checks(OptionError)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Valid values, with None for those to be chosen later."""

    device: str
    threads: int | None
    max_context: int | None
    kv: str
    rope_scaling: str | None
    rope_scale: float | None
    prefill: int | None
    expert_cache: int | None
    window_timeout: float

    @classmethod
    def checked(
        cls,
        *,
        device: object,
        threads: object,
        max_context: object,
        kv: object,
        rope_scaling: object,
        rope_scale: object,
        prefill: object,
        expert_cache: object,
        window_timeout: object,
    ) -> Self:
        if not isinstance(device, str):
            raise _check.refusal("device", 'a name such as "auto" or "cpu"', device)
        scaling = None if rope_scaling is None else _check.choice("rope_scaling", rope_scaling, ROPE_SCALINGS)
        scale = None if rope_scale is None else _check.number("rope_scale", rope_scale, *_ROPE_SCALE_RANGE)
        if scaling == "none" and scale not in (None, 1):
            raise OptionError(
                f"a rope scale of {scale:g} does nothing with the rope scaling none; leave one out"
            )
        return cls(
            device=device,
            threads=_optional_count("threads", threads, _MAX_THREADS),
            max_context=_optional_count("max_context", max_context, _MAX_COUNT),
            kv=_check.choice("kv", "q4_0" if isinstance(kv, str) and kv == "q4" else kv, KV_TYPES),
            rope_scaling=scaling,
            rope_scale=scale,
            prefill=_count_or_auto("prefill", prefill),
            expert_cache=_count_or_auto("expert_cache", expert_cache),
            window_timeout=_check.number("window_timeout", window_timeout, *_TIMEOUT_RANGE),
        )

    def load_message(self, path: Path, trained_context: int, ple_path: Path | None) -> Load:
        """`trained_context` counts the rope scaling."""
        context = self.max_context or default_context(trained_context)
        if context > trained_context:
            logger.warning(
                "the context of %d tokens is longer than the %d that the model was trained for, rope "
                "scaling included; expect poor answers beyond that, or raise the rope scale",
                context,
                trained_context,
            )
        return Load(
            path=str(path),
            ple_path=None if ple_path is None else str(ple_path),
            device=self.device,
            threads=self.threads,
            max_context=context,
            kv=self.kv,
            rope_scaling=self.rope_scaling,
            rope_scale=self.rope_scale,
            prefill=self.prefill,
            expert_cache=self.expert_cache,
            window_timeout=self.window_timeout,
        )


def default_context(trained_context: int) -> int:
    return min(trained_context, _DEFAULT_CONTEXT)


def _optional_count(name: str, value: object, most: int) -> int | None:
    return None if value is None else _check.integer(name, value, 1, most)


def _count_or_auto(name: str, value: object) -> int | None:
    if not isinstance(value, str):
        return _check.integer(name, value, 1, _MAX_COUNT)
    if value != "auto":
        raise _check.refusal(name, 'an integer or "auto"', value)
    return None
