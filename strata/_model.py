"""The public values that describe a model: its loading, and its place in memory."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True, slots=True)
class LoadProgress:
    """How far a phase of `Engine.open`, its `stage`, has come. One with nothing to do is not reported."""

    stage: str  # "download", "convert", "kernels" or "weights"
    done: int
    total: int  # 0 while unknown


@dataclass(frozen=True, kw_only=True, slots=True)
class MemoryPlan:
    """What goes where, decided before anything is allocated. `str()` gives a table for people."""

    device: str  # its name, for people
    stages: tuple["MemoryPlan", ...] = ()  # those of a layer split, of which this is the sum
    layers: tuple[int, int] | None = None  # a stage's first, and the one after its last
    max_context: int
    kv: str  # the KV cache's type
    kv_resident: int | None = None  # its positions on the device, if the whole of it is in the host buffers
    kv_pool_tokens: int = 0  # that it holds, of all requests together: max_context or more
    prefill: int  # tokens in a prompt chunk
    parallel: int = 1  # requests that run at once, and share the KV cache
    # On the device:
    dense_bytes: int  # all weights but the experts
    tower_bytes: int = 0  # those of dense_bytes that are a vision tower's; 0 if it is read for each image
    kv_bytes: int
    scratch_bytes: int
    command_list_bytes: int = 0  # those of scratch_bytes that the driver takes for recorded commands
    slot_bytes: int
    # In RAM:
    mirror_bytes: int
    host_buffer_bytes: int
    conversation_bytes: int = 0  # the most that parked conversations may take
    page_cache_bytes: int = 0  # of the n-gram table, in spare RAM that Linux may take back
    # Counts of experts, over all layers:
    experts: int
    expert_slots: int
    lent_slots: int  # those of expert_slots that lie in the scratch, and give way to a prompt
    mirror_slots: int
    experts_on_disk: int  # in neither the slots nor the mirror
    resident_experts: bool = (
        False  # whether the CPU computes a share of those that decode finds in the mirror
    )
    # What the plan could have taken, after reserves and caps:
    device_free_bytes: int
    host_free_bytes: int | None  # None if the device is the CPU, whose own figure covers everything
    other_programs_bytes: int = 0  # of VRAM, with the driver's own, at the start; 0 if it does not tell

    def __str__(self) -> str:
        def row(label: str, nbytes: int, remark: str = "") -> str:
            return f"  {label:<14}{nbytes / 2**20:>8,.0f} MiB  {remark}".rstrip()

        def total(label: str, nbytes: int, free: int) -> str:
            return row(label, nbytes, f"of {free / 2**20:,.0f} MiB free")

        if self.stages:
            return "\n".join(map(str, self.stages))
        part = f"layers {self.layers[0]} to {self.layers[1] - 1} on " if self.layers else ""
        lent = f", {self.lent_slots:,} of them in the buffers" if self.lent_slots else ""
        held = f"{self.kv_resident:,} of " if self.kv_resident else ""
        pool = max(self.kv_pool_tokens, self.max_context)
        each = f", {self.max_context:,} for one request" if pool > self.max_context else ""
        lists = (
            f", and {self.command_list_bytes / 2**20:,.0f} MiB of command lists"
            if self.command_list_bytes
            else ""
        )
        tower = f"{self.tower_bytes / 2**20:,.0f} MiB of them the vision tower" if self.tower_bytes else ""
        on_device = self.dense_bytes + self.kv_bytes + self.scratch_bytes + self.slot_bytes
        in_ram = self.mirror_bytes + self.host_buffer_bytes + self.conversation_bytes
        lines = [
            f"memory plan for {part}{self.device}",
            row("dense weights", self.dense_bytes, tower),
            row("KV cache", self.kv_bytes, f"{held}{pool:,} tokens{each}, {self.kv}"),
            row("buffers", self.scratch_bytes, f"prompt chunks of {self.prefill:,} tokens{lists}"),
            row("expert slots", self.slot_bytes, f"{self.expert_slots:,} of {self.experts:,} experts{lent}"),
        ]
        if self.host_free_bytes is not None:
            lines.append(total("VRAM in all", on_device, self.device_free_bytes))
        if self.other_programs_bytes:
            lines.append(
                row("other programs", self.other_programs_bytes, "of VRAM at the start, with the driver")
            )
        computed = ", of whose misses the CPU computes a share" if self.resident_experts else ""
        lines.append(row("mirror", self.mirror_bytes, f"{self.mirror_slots:,} experts{computed}"))
        lines.append(row("host buffers", self.host_buffer_bytes, "with the whole KV cache" if held else ""))
        limit = "at most" if self.conversation_bytes else ""
        lines.append(row("conversations", self.conversation_bytes, limit))
        if self.host_free_bytes is None:
            lines.append(total("RAM in all", on_device + in_ram, self.device_free_bytes))
        else:
            lines.append(total("RAM in all", in_ram, self.host_free_bytes))
        if self.page_cache_bytes:
            lines.append(row("page cache", self.page_cache_bytes, "of the n-gram table, in spare RAM"))
        return "\n".join([*lines, f"  {'on disk only':<14}{self.experts_on_disk:>8,} experts"])


@dataclass(frozen=True, kw_only=True, slots=True)
class SamplingDefaults:
    """The values of the sampling options that a request leaves out."""

    temperature: float = 0.7
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


@dataclass(frozen=True, kw_only=True, slots=True)
class ModelInfo:
    """The open model, and how it was laid out on the device."""

    name: str
    path: Path
    architecture: str
    vocab_size: int
    max_context: int
    device: str  # its name, for people
    has_tokenizer: bool
    chat_template: str = ""
    thinks: bool = False  # whether its template knows of thinking
    vision: bool = False  # whether it reads images
    sampling: SamplingDefaults = SamplingDefaults()  # of `generate`, and of a chat with no options
    sampling_with_thinking: SamplingDefaults = SamplingDefaults()
    sampling_without_thinking: SamplingDefaults = SamplingDefaults()
    memory: MemoryPlan
    kernels: tuple[str, ...] = ()  # the names of those that have run in a window so far
