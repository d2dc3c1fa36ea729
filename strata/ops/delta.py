"""The gated delta rule: a recurrence in decode, and groups of rows solved together in a prompt."""

from dataclasses import dataclass

from strata.ops.attention import Places
from strata.ops.program import KernelId, Kind, Storage
from strata.ops.records import divide_up
from strata.ops.rowwise import teams_per_row
from strata.ops.step import Rows, Step
from strata.ops.weights import Vector

# As in spirv/delta.cl.
_STRIP = 16
_STEPS = 16
_STEPS_BYTES = 4 * 2 * _STEPS * (_STEPS + 1)


@dataclass(frozen=True)
class DeltaHeads:
    key_count: int
    count: int  # of value heads
    size: int  # of both

    @property
    def width(self) -> int:
        return self.count * self.size

    @property
    def qkv_width(self) -> int:
        return (2 * self.key_count + self.count) * self.size


class DeltaRule:
    """One layer's states. They decay by exp(rates * softplus(alpha + biases))."""

    def __init__(
        self, heads: DeltaHeads, rates: Vector, biases: Vector, sequences: int, entries: int
    ) -> None:
        self._heads = heads
        self._constants = rates.storage.at(), biases.storage.at()
        self._entries = entries
        nbytes = 4 * sequences * heads.width * heads.size
        self.state = Storage(f"state of {rates.storage.name}", nbytes, Kind.STATE)

    @staticmethod
    def padding(step: Step) -> int:
        """`qkv` needs rows of zeros up to a multiple of this."""
        return _STEPS if step.prompt else 1

    def __call__(self, step: Step, places: Places, qkv: Rows, beta: Rows, alpha: Rows) -> Rows:
        """`beta` and `alpha` are logits, from one product and in that order."""
        heads, groups = self._heads, divide_up(step.rows, self.padding(step))
        output = step.scratch("delta output", 4 * groups * self.padding(step) * heads.width)
        writes, strips = [output, self.state.at()], heads.size // _STRIP
        gates = [qkv.floats, beta.floats, *self._constants]
        gate_numbers = beta.stride, (alpha.floats.offset - beta.floats.offset) // 4
        numbers = qkv.stride, heads.key_count
        if step.prompt:
            steps = step.scratch("delta steps", groups * heads.count * _STEPS_BYTES)
            grid = [heads.count, groups]
            step.launch(
                _kernel(step, "prepare", heads), grid, [steps], [*gates, step.live], *numbers, *gate_numbers
            )
            reads = [qkv.floats, steps, places.rows, step.live]
            step.launch(
                _kernel(step, "scan", heads), [heads.count, strips], writes, reads, *numbers, self._entries
            )
        else:
            step.launch(
                _kernel(step, "recur", heads),
                [heads.count, 1 if step.target.cpu else strips, step.rows],
                writes,
                [*gates, places.rows, step.live],
                *(*numbers, self._entries, *gate_numbers),
            )
        return Rows(output, heads.width, heads.width)


def gated_norm(
    step: Step, x: Rows, gate: Rows, heads: DeltaHeads, weights: Vector, epsilon: float, *, silu: bool
) -> Rows:
    """The norm of each head, times sigmoid(gate) or silu(gate)."""
    y = step.new_input("gated", x.width)
    step.launch(
        _kernel(step, "finish", heads),
        [step.rows, teams_per_row(step, x.spans)],
        y.forms,
        [x.floats, gate.floats, weights.storage.at(), step.live],
        *(x.spans, gate.stride, int(silu), epsilon),
    )
    return y


def _kernel(step: Step, name: str, heads: DeltaHeads) -> KernelId:
    return step.target.kernel("delta", name, heads.size)
