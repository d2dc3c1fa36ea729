"""Feed-forward blocks. Each claims its tensors, and appends its operations when called."""

from strata.models.source import Source
from strata.ops.products import project
from strata.ops.routing import route, run_experts
from strata.ops.rowwise import Branch, add_bias, swiglu
from strata.ops.step import Rows, Step


class FeedForward:
    def __init__(self, source: Source, layer: int, width: int, hidden: int) -> None:
        name = f"blk.{layer}.ffn_"
        slabs = [source.slab(f"{name}{part}.weight", width, hidden) for part in ("gate", "up")]
        self._gate_up = source.stack(f"{name}gate_up", slabs)
        self._down = source.matrix(f"{name}down.weight", hidden, width)
        rows = {"gate": hidden, "up": hidden, "down": width}
        self._biases = {
            part: source.optional_vector(f"{name}{part}.bias", count) for part, count in rows.items()
        }

    def __call__(self, step: Step, x: Rows) -> Branch:
        gate, up = project(step, x, self._gate_up)
        add_bias(step, gate, self._biases["gate"])
        add_bias(step, up, self._biases["up"])
        (y,) = project(step, swiglu(step, gate, up), self._down)
        add_bias(step, y, self._biases["down"])
        return Branch(y)


class Mixture:
    """Routed experts, weighted by a softmax over the chosen ones, and perhaps a gated one that all share."""

    def __init__(self, source: Source, layer: int, width: int, hidden: int, *, shared: bool = False) -> None:
        count, self._chosen = source.integer("expert_count"), source.integer("expert_used_count")
        if self._chosen > count:
            raise source.refuse(f"it uses {self._chosen} of {count} experts")
        name, rows = f"blk.{layer}.ffn_", {"gate_inp": count}
        self._shared_down = None
        if shared:
            inner = source.width("expert_shared_feed_forward_length")
            rows |= {"gate_inp_shexp": 1, "gate_shexp": inner, "up_shexp": inner}
            self._shared_down = source.matrix(f"{name}down_shexp.weight", inner, width)
        slabs = [source.slab(f"{name}{part}.weight", width, count) for part, count in rows.items()]
        self._input = source.stack(f"{name}in", slabs)
        self._experts = source.routed(layer, width, hidden, count)

    def __call__(self, step: Step, x: Rows) -> Branch:
        logits, *for_shared = project(step, x, self._input)
        chosen = route(step, logits, self._experts, self._chosen)
        shared = shared_gate = None
        if self._shared_down:
            shared_gate, gate, up = for_shared
            (shared,) = project(step, swiglu(step, gate, up), self._shared_down)
        terms = run_experts(step, x, self._experts, chosen)
        return Branch(terms, chosen.shares, shared=shared, shared_gate=shared_gate)
