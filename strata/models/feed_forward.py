"""Feed-forward blocks. Each claims its tensors, and appends its operations when called."""

from collections.abc import Callable
from typing import Literal

from strata.models.reader import ModelReader
from strata.ops.builder import Activations, ProgramBuilder
from strata.ops.matmul import project, project_apart, project_gated
from strata.ops.routing import Router, Scoring, route, run_experts
from strata.ops.rowwise import Branch, Gating, add_bias, mix_rows, swiglu
from strata.ops.weights import Activation

ScoringReader = Callable[[ModelReader, int, int], Scoring]  # from a layer's number and its count of experts

_SIGMOID = 2  # as the key expert_gating_func names it


class FeedForward:
    """A dense gated block, with biases wherever the file has them."""

    def __init__(
        self, reader: ModelReader, layer: int, width: int, hidden: int, activation: Activation = "SILU"
    ) -> None:
        self._gating = Gating(activation)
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
            hidden = swiglu(builder, gate, up, self._gating)
        else:
            hidden = project_gated(builder, x, self._gate_up, self._gate_up.storage.at(), gating=self._gating)
        (y,) = project(builder, hidden, self._down)
        add_bias(builder, y, self._biases["down"])
        return Branch(y)


def softmax_scoring(reader: ModelReader, layer: int, count: int) -> Scoring:
    """Reads a router that takes a softmax over the chosen logits, with a bias if the file has one."""
    return Scoring(reader.optional_vector(f"blk.{layer}.ffn_gate_inp.bias", count))


def sigmoid_scoring(reader: ModelReader, layer: int, count: int, *, normalised: bool) -> Scoring:
    """Reads a router like DeepSeek-V3's, without groups. `normalised` holds where the file is silent."""
    if (function := reader.integer("expert_gating_func", 0, least=0)) not in (0, _SIGMOID):
        raise reader.refuse(f"its expert_gating_func is {function}, and Strata has only the sigmoid for it")
    groups = reader.integer("expert_group_count", 1, least=0)
    if 0 < reader.integer("expert_group_used_count", groups, least=0) < groups:
        raise reader.refuse("its routers choose among groups of experts, which Strata's do not")
    return Scoring(
        reader.vector(f"blk.{layer}.exp_probs_b.bias", count),
        sigmoids=True,
        normalises=reader.flag("expert_weights_norm", normalised),
        share_gain=reader.number("expert_weights_scale", 1.0),
    )


class Mixture:
    """A mixture of routed experts. It may also have a `shared` one, which every token uses."""

    def __init__(
        self,
        reader: ModelReader,
        layer: int,
        width: int,
        hidden: int,
        *,
        scoring: ScoringReader = softmax_scoring,
        activation: Activation = "SILU",
        shared: Literal["gated", "ungated"] | None = None,
    ) -> None:
        count, self._chosen = reader.integer("expert_count"), reader.integer("expert_used_count")
        if self._chosen > count:
            raise reader.refuse(f"it uses {self._chosen} of {count} experts")
        reader.description.chosen = self._chosen
        name = f"blk.{layer}.ffn_"
        routers = [reader.slab(f"{name}gate_inp.weight", width, count)]
        if shared == "gated":
            routers.append(reader.slab(f"{name}gate_inp_shexp.weight", width, 1))
        self._shared = None
        if shared:
            several = hidden * reader.integer("expert_shared_count", 1, least=0)
            inner = reader.width("expert_shared_feed_forward_length", several)
            slabs = [reader.slab(f"{name}{part}_shexp.weight", width, inner) for part in ("gate", "up")]
            gate_up = reader.stack(f"{name}gate_up_shexp", slabs)
            self._shared = gate_up, reader.matrix(f"{name}down_shexp.weight", inner, width)
        self._router = Router(reader.stack(f"{name}routers", routers), scoring(reader, layer, count))
        reader.description.routers[layer] = self._router
        self._experts = reader.routed(layer, width, hidden, count, activation)
        if shared and self._experts.biases:
            raise reader.refuse("Strata has no experts with biases beside a shared one")

    def __call__(
        self, builder: ProgramBuilder, x: Activations, routed_by: Activations | None = None
    ) -> Branch:
        """`routed_by` is the router's input, if that is not x."""
        experts, router = self._experts, self._router
        logits, *shared_gate = project_apart(builder, routed_by or x, router.matrix)
        # In this order, each half of a shared expert runs beside a step of the routing.
        if self._shared:
            gate_up, down = self._shared
            hidden = project_gated(builder, x, gate_up, gate_up.storage.at())
        chosen, shared = route(builder, logits, experts, self._chosen, router.scoring), None
        if self._shared:
            (shared,) = project(builder, hidden, down)
        elif experts.biases:  # down's needs no expert's slot, so the card adds it for the CPU's too
            shared = mix_rows(builder, experts.biases[-1], x.width, chosen.ids, chosen.shares, self._chosen)
        terms = run_experts(builder, x, experts, chosen, routed_by)
        return Branch(
            terms, chosen.shares, shared=shared, shared_gate=shared_gate[0] if shared_gate else None
        )
