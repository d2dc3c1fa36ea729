"""The options of `Engine.open`, each declared once with its type, range, default and meaning.

The signature that type checkers see, the validation and the commands' flags all follow from these classes.
To add an option, add a field: to `WorkerOptions` if a worker reads it, and otherwise to `EngineOptions`.
"""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from inspect import iscoroutinefunction
from itertools import pairwise
from typing import Annotated, Any, Literal

from msgspec import Meta

from strata._checks import Checks, Help
from strata._errors import OptionError
from strata._model import LoadProgress

MAX_COUNT = 1 << 24  # of tokens, expert slots, steps or MiB
MAX_STAGES = 8
MAX_WAITING = 10_000
SERVERS_MAX_WAITING = 128  # a client is better served by a 429 than by an hour in the queue
DEFAULT_WINDOW_TIMEOUT = 60.0  # seconds
DEVICE_NAMES = "auto, cpu, gpu[:N], cuda[:a770|:b70], sim:a770 or sim:b70"

Split = tuple[int, ...] | Literal["auto"]  # the first layer of each later stage

_Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
_Positive = Annotated[int, Meta(ge=1, le=MAX_COUNT)]
_ImageTokens = Annotated[int, Meta(ge=1, le=16_384)]
_Seconds = Annotated[float, Meta(ge=0.001, le=86_400)]
_Path = str | os.PathLike[str]

# The sections of `--help`.
_ENGINE = "engine"
_REQUESTS = "drafts, conversations and concurrent requests"
_IMAGES = "images"
_MEMORY = "memory"
COMMON_SECTIONS = (_ENGINE, _REQUESTS, _IMAGES, _MEMORY)  # which every command with an engine has
SERVING = "serving"

_check = Checks(OptionError)


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    """The options that every worker gets exactly as the user gave them."""

    threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        Help("CPU threads", _ENGINE, default="one per physical core"),
    ] = None
    kv_resident: Annotated[
        _Count,
        Help(
            "keep a sparse layer's KV cache in RAM, and N positions of it on the card",
            _ENGINE,
            default="0, all",
        ),
    ] = 0
    rope_scaling: Annotated[
        Literal["none", "linear", "yarn"] | None,
        Help("stretch positions", _ENGINE, default="the model's"),
    ] = None
    rope_scale: Annotated[
        Annotated[float, Meta(ge=1, le=1024)] | None,
        Help("stretch them by this factor", _ENGINE, default="the model's"),
    ] = None

    # `spec` and `parallel` are bounded by the rows of a decode step.
    spec: Annotated[
        int,
        Meta(ge=0, le=8),
        Help("verify up to N - 1 drafts at once; 0: none", _REQUESTS),
    ] = 8
    spec_min_p: Annotated[
        float,
        Meta(ge=0, le=1),
        Help("end a run of drafts at one less likely than P", _REQUESTS, metavar="P"),
    ] = 0.0
    draft_vocabulary: Annotated[
        _Count | None,
        Help(
            "tokens that the draft layer chooses among; 0: all",
            _REQUESTS,
            default="65536 of a large vocabulary",
        ),
    ] = None
    parallel: Annotated[
        int,
        Meta(ge=1, le=8),
        Help("requests to run at once", _REQUESTS),
    ] = 4

    image_min_tokens: Annotated[
        _ImageTokens | None,
        Help("scale an image up to this many tokens", _IMAGES, default="64"),
    ] = None
    image_max_tokens: Annotated[
        _ImageTokens | None,
        Help("scale an image down to this many tokens", _IMAGES, default="1024, or SmolVLM's own"),
    ] = None

    kv_contexts: Annotated[
        Annotated[float, Meta(ge=1, le=8)] | None,
        Help(
            "full contexts that the KV cache holds, for all requests together",
            _MEMORY,
            default="up to --parallel, in spare memory",
            metavar="X",
        ),
    ] = None
    vram_mib: Annotated[
        _Positive | None,
        Help("take at most this much of the card", _MEMORY),
    ] = None
    ram_mib: Annotated[
        _Positive | None,
        Help("take at most this much RAM, processes included", _MEMORY),
    ] = None
    vram_reserve_mib: Annotated[
        _Count | None,
        Help("VRAM to leave free", _MEMORY, default="1536"),
    ] = None
    stream_experts: Annotated[
        bool | None,
        Help("mirror in RAM the experts that do not fit the device", _MEMORY, default="on, with a card"),
    ] = None
    prefill_borrow: Annotated[
        bool | None,
        Help("prompts borrow expert slots as buffers", _MEMORY, default="on a card"),
    ] = None
    ple_cache: Annotated[
        bool,
        Help("keep Flash-Next's n-gram table in the page cache, if RAM is spare", _MEMORY, default="on"),
    ] = True
    adapt_every: Annotated[
        _Count,
        Help("decode steps between moves of experts; 0 freezes their places", _MEMORY),
    ] = 4
    cpu_share: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | None,
        Help("part of a layer's misses that the CPU computes", _MEMORY, default="by speed", metavar="X"),
    ] = None

    @property
    def verifies_drafts(self) -> bool:
        """Whether a decode step has room for a draft beside its own token."""
        return self.spec > 1

    @property
    def image_tokens(self) -> tuple[int | None, int | None]:
        return self.image_min_tokens, self.image_max_tokens


@dataclass(frozen=True)
class EngineOptions(WorkerOptions):
    """The arguments of `Engine.open`. Constructing one validates them, and raises OptionError.

    The fields here are for the engine alone, or are where the plan's choices start from.
    """

    model: _Path
    _: KW_ONLY

    device: Annotated[
        str,
        Help(f"{DEVICE_NAMES}; with --layer-split, a list with commas", _ENGINE, metavar="DEVICE"),
    ] = "auto"
    layer_split: Annotated[
        int | Sequence[int] | str | None,
        Help(
            "use several cards: K is the first layer of each later one",
            _ENGINE,
            default="one card",
            metavar="K[,K...]|auto",
        ),
    ] = None
    max_context: Annotated[
        _Positive | None,
        Help(
            "tokens of prompt and output", _ENGINE, default="131072 or more where the model and memory allow"
        ),
    ] = None
    kv: Annotated[
        Literal["auto", "fp16", "int8", "q4_0", "q4", "k8v4"],
        Help("the KV cache's type", _ENGINE, default="auto, which is fp16 or int8"),
    ] = "auto"
    prefill: Annotated[
        _Positive | Literal["auto"],
        Help("tokens per prompt chunk", _ENGINE),
    ] = "auto"
    expert_cache: Annotated[
        _Positive | Literal["auto"],
        Help("experts on the device", _ENGINE),
    ] = "auto"
    ple_gguf: Annotated[
        _Path | None,
        Help("the GGUF with Flash-Next's n-gram table", _ENGINE, default="MODEL"),
    ] = None
    chat_template_file: Annotated[
        _Path | None,
        Help("a Jinja chat template", _ENGINE, default="the model's own"),
    ] = None
    window_timeout: Annotated[
        _Seconds | None,
        Help(
            "replace a worker that makes no progress for this long",
            _ENGINE,
            default=f"{DEFAULT_WINDOW_TIMEOUT:g}, and less for quick decode",
            metavar="SECONDS",
        ),
    ] = None

    conversation_cache_mib: Annotated[
        _Count | None,
        Help(
            "RAM to park conversations in; 0: none",
            _REQUESTS,
            default="an eighth of what is free, up to 8192",
        ),
    ] = None
    conversation_cache_slots: Annotated[
        int,
        Meta(ge=0, le=1024),
        Help("conversations to park", _REQUESTS),
    ] = 8
    conversation_disk_mib: Annotated[
        _Count,
        Help("disk to keep conversations on, across restarts; 0: none", _REQUESTS),
    ] = 16_384
    mtp: Annotated[
        _Path | bool,
        Help(
            "the draft layer's GGUF or folder",
            _REQUESTS,
            default="the model's own, if any",
            metavar="PATH",
            negated="draft from repeated text alone",
        ),
    ] = True

    mmproj: Annotated[
        _Path | bool,
        Help(
            "the vision tower's GGUF", _IMAGES, default="a hub name's own, if any", negated="read only text"
        ),
    ] = True
    vision: Annotated[
        bool | None,
        Help("look for an mmproj file beside a model's file too", _IMAGES),
    ] = None

    resident_experts: Annotated[
        bool | None,
        Help("the CPU computes a share of the mirrored experts", _MEMORY, default="if faster"),
    ] = None
    expert_profile: Annotated[
        _Path | None,
        Help("place experts by this saved ranking", _MEMORY, default="the last run's"),
    ] = None
    expert_profile_save: Annotated[
        _Path | bool,
        Help("save the learned ranking here", _MEMORY, default="the cache"),
    ] = True

    idle_unload: Annotated[
        _Seconds | None,
        Help("give the card back after this long without a request", SERVING, "never", metavar="SECONDS"),
    ] = None

    max_waiting: Annotated[
        int,
        Meta(ge=1, le=MAX_WAITING),
        Help("requests that may wait; the next is refused", SERVING, default=str(SERVERS_MAX_WAITING)),
    ] = MAX_WAITING
    alias: Annotated[
        Annotated[str, Meta(pattern=r"^[^\x00-\x1f]{1,256}\Z")] | None,
        Help("the name that clients are shown", SERVING, default="the model's own", metavar="NAME"),
    ] = None

    on_progress: Callable[[LoadProgress], object] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike):
            raise _check.refusal("model", "a path or hf:OWNER/REPO", self.model)
        for name in OPTION_TYPES:
            object.__setattr__(self, name, checked_option(name, getattr(self, name)))
        callback = self.on_progress
        if callback is not None and (not callable(callback) or iscoroutinefunction(callback)):
            raise _check.refusal("on_progress", "a plain function", callback)
        if self.rope_scaling == "none" and self.rope_scale not in (None, 1):
            raise OptionError(
                f"a rope scale of {self.rope_scale:g} does nothing with the rope scaling none; leave one out"
            )
        if self.kv_contexts is not None and self.kv_contexts > self.parallel:
            raise OptionError(
                f"{self.parallel} requests at once cannot fill {self.kv_contexts:g} KV contexts; "
                "lower those, or raise parallel"
            )
        if self.image_min_tokens and self.image_max_tokens and self.image_min_tokens > self.image_max_tokens:
            raise OptionError(
                f"an image cannot have at least {self.image_min_tokens} tokens and at most "
                f"{self.image_max_tokens}; change one"
            )
        if (self.vision and self.mmproj is False) or (
            self.vision is False and not isinstance(self.mmproj, bool)
        ):
            raise OptionError("of vision and mmproj, one turns images on and the other off; leave one out")
        if self.cpu_share is not None:
            if self.resident_experts is False:
                raise OptionError("the CPU takes no share without resident experts; leave one out")
            object.__setattr__(self, "resident_experts", True)
        if self.resident_experts and self.stream_experts is False:
            raise OptionError(
                "resident experts lie in the mirror, which is off without streaming; leave one out"
            )

    @property
    def split(self) -> Split | None:
        """How the layers are shared out among cards, or None for one worker. A list of cards implies auto."""
        if self.layer_split is None:
            return "auto" if "," in self.device else None
        return parse_split(self.layer_split)

    def for_workers(self) -> WorkerOptions:
        """The part of these options that is sent to each worker."""
        return WorkerOptions(**{field.name: getattr(self, field.name) for field in fields(WorkerOptions)})


# The annotated type of every option that a flag or a file can give, by name.
OPTION_TYPES: dict[str, Any] = {
    name: hint
    for name, hint in (EngineOptions.__annotations__ | WorkerOptions.__annotations__).items()
    if name not in ("model", "_", "on_progress")
}


def checked_option(name: str, value: object) -> Any:
    """Returns one option's value as a plain Python value, or raises an OptionError that names it."""
    if name == "layer_split":  # its numbers must also rise, which no type can say
        return None if value is None else parse_split(value)
    checked = _check.value(name, value, OPTION_TYPES[name])
    if isinstance(checked, str | os.PathLike) and "\0" in str(checked):
        raise _check.refusal(name, "a name" if name == "device" else "a path", value)
    return checked


def parse_split(given: object) -> Split:
    """Reads a layer split from a flag's text or from the numbers themselves."""
    text = ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given).strip().lower()
    if text == "auto":
        return "auto"
    if re.fullmatch(rf"[0-9]{{1,5}}( *, *[0-9]{{1,5}}){{0,{MAX_STAGES - 2}}}", text):
        points = tuple(map(int, text.split(",")))
        if all(before < after for before, after in pairwise((0, *points))):
            return points
    raise OptionError(
        f"the layer split {text[:40]!r} must be auto, or the first layer of each later card, in rising order "
        f"from 1 and for up to {MAX_STAGES} cards. It is not a count for each card: 24 puts layers 0 to 23 "
        "on one card and the rest on another, and 24,36 gives a third card the layers from 36 on"
    )
