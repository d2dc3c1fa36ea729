"""What the worker and the engine need from a model."""

from typing import Protocol

from strata.models.source import Source
from strata.ops.attention import Places
from strata.ops.step import Rows, Step


class Architecture(Protocol):
    source: Source
    vocab_size: int
    context_length: int
    layer_count: int
    residual_width: int  # floats per token that pass from layer to layer
    logit_gain: float

    def embed(self, step: Step, places: Places, residual: Rows) -> None: ...

    def run(self, step: Step, places: Places, residual: Rows, layers: range) -> None:
        """Updates the residual in place. A stage of a model is a range of its layers."""

    def logits(self, step: Step, residual: Rows) -> Rows: ...
