"""Feed-forward blocks. Each claims its tensors, and appends its operations when called."""

from strata.models.reader import ModelReader
from strata.ops.builder import Activations, ProgramBuilder
from strata.ops.matmul import project, project_apart, project_gated
from strata.ops.routing import route, run_experts
from strata.ops.rowwise import Branch, add_bias, swiglu


class FeedForward:
    """A dense SwiGLU block, with biases wherever the file has them."""

    def __init__(self, reader: ModelReader, layer: int, width: int, hidden: int) -> None:
        name = f"blk.{layer}.ffn_"
        slabs = [reader.slab(f"{name}{part}.weight", width, hidden) for part in ("gate", "up")]
        self._gate_up = reader.stack(f"{name}gate_up", slabs)
        self._down = reader.matrix(f"{name}down.weight", hidden, width)
        rows = {"gate": hidden, "up": hidden, "down": width}
        self._biases = {
            part: reader.optional_vector(f"{name}{part}.bias", count) for part, count in rows.items()
        }

    def __call__(self, builder: ProgramBuilder, x: Activations) -> Branch:
        if self._biases["gate"] or self._biases["up"]:
            gate, up = project(builder, x, self._gate_up)
            add_bias(builder, gate, self._biases["gate"])
            add_bias(builder, up, self._biases["up"])
            hidden = swiglu(builder, gate, up)
        else:
            hidden = project_gated(builder, x, self._gate_up, self._gate_up.storage.at())
        (y,) = project(builder, hidden, self._down)
        add_bias(builder, y, self._biases["down"])
        return Branch(y)


class Mixture:
    """A mixture of routed experts, weighted by a softmax over the chosen ones.

    If `shared`, it also has a gated expert that every token uses.
    """

    def __init__(
        self, reader: ModelReader, layer: int, width: int, hidden: int, *, shared: bool = False
    ) -> None:
        count, self._chosen = reader.integer("expert_count"), reader.integer("expert_used_count")
        if self._chosen > count:
            raise reader.refuse(f"it uses {self._chosen} of {count} experts")
        reader.description.chosen = self._chosen
        name = f"blk.{layer}.ffn_"
        routers = [reader.slab(f"{name}gate_inp.weight", width, count)]
        self._shared = None
        if shared:
            inner = reader.width("expert_shared_feed_forward_length")
            routers.append(reader.slab(f"{name}gate_inp_shexp.weight", width, 1))
            slabs = [reader.slab(f"{name}{part}_shexp.weight", width, inner) for part in ("gate", "up")]
            gate_up = reader.stack(f"{name}gate_up_shexp", slabs)
            self._shared = gate_up, reader.matrix(f"{name}down_shexp.weight", inner, width)
        self._routers = reader.description.routers[layer] = reader.stack(f"{name}routers", routers)
        self._experts = reader.routed(layer, width, hidden, count)

    def __call__(self, builder: ProgramBuilder, x: Activations) -> Branch:
        logits, *shared_gate = project_apart(builder, x, self._routers)
        if not self._shared:
            chosen = route(builder, logits, self._experts, self._chosen)
            return Branch(run_experts(builder, x, self._experts, chosen), chosen.shares)
        # In this order, each half of the shared expert runs beside a step of the routing.
        gate_up, down = self._shared
        hidden = project_gated(builder, x, gate_up, gate_up.storage.at())
        chosen = route(builder, logits, self._experts, self._chosen)
        (shared,) = project(builder, hidden, down)
        terms = run_experts(builder, x, self._experts, chosen)
        return Branch(terms, chosen.shares, shared=shared, shared_gate=shared_gate[0])
