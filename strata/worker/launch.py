"""The first message that the engine sends to a worker, which says what to load and how.

A `WorkerLaunch` carries the user's `WorkerOptions`, which never change, and the `PlanChoices`, which start
from the user's options and are settled by the first plan.
"""

from typing import Any, Literal, Self

import msgspec
from msgspec.structs import replace

from strata._options import DEFAULT_WINDOW_TIMEOUT, WorkerOptions
from strata._upstream import DEFAULT_READ_THREADS
from strata.estimate.machines import NamedMachine
from strata.experts.miss_split import MissRates
from strata.weights.gguf_files.fingerprint import Stamp

KV_TYPES = ("fp16", "int8", "q4_0", "k8v4")


class ModelFiles(msgspec.Struct, frozen=True):
    """The files that a worker reads, by absolute path."""

    path: str = ""
    draft_path: str | None = None  # the file of the draft layer, which may be the model's own
    mmproj_path: str | None = None  # the file of the vision tower
    ple_path: str | None = None  # the file of the n-gram table, if the user named one
    stamps: dict[str, Stamp] = {}  # by path, of all the files as the engine has read them


class PlanChoices(msgspec.Struct, frozen=True, kw_only=True):
    """The sizes and placements that a worker's plan must keep, and those that it is free to choose.

    The engine fixes what the first worker chose, so that a replacement computes the same numbers.
    """

    max_context: int
    auto_context: bool = False  # the worker chooses the context, up to max_context
    kv: str = "fp16"  # one of KV_TYPES, or "auto" for the worker to choose
    kv_pages: int | None = None  # in the KV pool, once the worker has grown it
    auto_pool: bool = True  # the worker grows the pool into spare memory, unless `kv_contexts` sizes it
    prefill: int | None = None  # tokens in a prompt chunk. None: the worker chooses
    auto_prefill: bool = False  # the user has left that open, even if a worker has settled it since
    expert_cache: int | None = None  # slots on the device. None: as many as fit
    resident_experts: bool | None = None  # whether the CPU shares the misses. None: if that is faster
    parking_bytes: int | None = 0  # of RAM for parked conversations. None: a share of what is free
    mirror_bytes: int | None = None  # a cap on the mirror
    device_bytes: int | None = None  # a cap on the device's memory, after the driver refused a larger plan
    # Of the card's memory, what other programs hold. None: as the driver reports. It is measured only before
    # any worker has loaded, since the driver would count a stage beside this one, or one that has just died.
    others_bytes: int | None = None


class Stage(msgspec.Struct, frozen=True):
    """One worker's part in a layer split: the layers from `first` up to `end`."""

    first: int
    end: int
    card_share: float  # below 1 if other stages have the same card
    ram_share: float
    ram_available: int = 0  # bytes, before any stage took some
    inbox: int | None = None  # the descriptor of the memory that it shares with the stage before
    outbox: int | None = None  # and with the stage after
    ring: tuple[int, int] | None = None  # of its sockets from the stage before and to the next, all round


class WorkerLaunch(msgspec.Struct, tag=True, frozen=True, kw_only=True):
    """Everything that one worker process is started with."""

    goal: Literal["serve", "plan", "survey"] = "serve"
    files: ModelFiles = ModelFiles()
    options: WorkerOptions
    choices: PlanChoices

    device: str
    pci_address: str = ""  # of the card, where the numbers of `device` have been masked
    stage: Stage | None = None
    machine: NamedMachine | None = None  # to survey or plan for, in place of this one
    environment: dict[str, str] = {}  # variables that the process gets besides the engine's own

    window_timeout: float = DEFAULT_WINDOW_TIMEOUT  # seconds without progress
    auto_timeout: bool = False  # the engine may give decode less than window_timeout
    headroom_bytes: int | None = None  # of RAM to leave free. None: the usual
    read_threads: int = DEFAULT_READ_THREADS
    miss_rates: MissRates = MissRates()  # the worker measures them, if the CPU may help
    ranking: bytes = b""  # uint32, hottest first; experts are numbered through all routed layers

    parking: int | None = None  # the descriptor of the memory for parked conversations
    parked_bytes: int = 0  # that this memory holds now, and that the machine no longer counts as available
    images: int | None = None  # the descriptor of the memory for images' rows, which all stages share
    trace: int | None = None  # the descriptor of the memory for the device's trace

    def choosing(self, **choices: Any) -> Self:
        """Returns the same launch with these fields of its `PlanChoices` changed."""
        return replace(self, choices=replace(self.choices, **choices))
