"""What a user chooses about a model, beyond its file."""

from dataclasses import dataclass

from strata.ops.records import PAGE, divide_up


@dataclass(frozen=True)
class Settings:
    context: int = PAGE  # tokens of one sequence
    sequences: int = 1
    kv: str = "fp16"  # a key of KV_BITS
    rope_scaling: str | None = None  # None: the file's, as for the scale
    rope_scale: float | None = None

    @property
    def table_entries(self) -> int:
        """The pages of one sequence."""
        return divide_up(self.context, PAGE)

    @property
    def pages(self) -> int:
        return self.sequences * self.table_entries
