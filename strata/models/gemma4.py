"""The `gemma4` architecture: Gemma 4 26B-A4B, and the dense 31B. With N for an RMS norm, a layer is

    x += N(attention(N(x)))
    x += N(N(dense(N(x))) + N(experts(N(x))))    or without experts, x += N(dense(N(x)))
    x *= scale

Most layers have a sliding window. The others have wider heads, a rope of their own, and may take V from K's
projection. Scores are not scaled, V is normed, the gates are GELU, and logits have a soft cap.
"""

from strata.models.architecture import Architecture
from strata.models.attention import Attention, read_heads, read_windows
from strata.models.description import ForwardContext
from strata.models.feed_forward import FeedForward, Mixture
from strata.models.reader import ModelReader
from strata.models.rope import read_rope, read_sliding_rope
from strata.ops.attention import Heads, RotaryEmbedding
from strata.ops.builder import Activations, ProgramBuilder
from strata.ops.matmul import embed, project
from strata.ops.program import Mark
from strata.ops.routing import Scoring
from strata.ops.rowwise import Branch, add_normed, norm, set_normed, soft_cap

_NORMS = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
_NORMS_WITH_EXPERTS = (*_NORMS, "post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2")


class _Layer:
    def __init__(self, model: "Gemma4", reader: ModelReader, layer: int, attention: Attention) -> None:
        name, width = f"blk.{layer}.", model.width
        self._epsilon = model.epsilon
        self._attention = attention
        hidden = reader.width("feed_forward_length", layer=layer)
        self._dense = FeedForward(reader, layer, width, hidden, activation="GELU")
        self._scale = reader.optional_vector(f"{name}layer_output_scale.weight", 1)
        self._experts = None
        if reader.has(f"{name}ffn_gate_inp.weight"):
            hidden = reader.width("expert_feed_forward_length")
            self._experts = Mixture(reader, layer, width, hidden, scoring=_scoring, activation="GELU")
            self._router_norm = reader.vector(f"{name}ffn_gate_inp.scale", width)
        names = _NORMS_WITH_EXPERTS if self._experts else _NORMS
        self._norms = {part: reader.vector(f"{name}{part}.weight", width) for part in names}

    def __call__(self, builder: ProgramBuilder, forward: ForwardContext, x: Activations) -> None:
        norms, epsilon = self._norms, self._epsilon
        attended = self._attention(builder, norm(builder, x, norms["attn_norm"], epsilon), forward)
        add_normed(builder, x, attended, norms["post_attention_norm"], epsilon)

        branch = self._dense(builder, norm(builder, x, norms["ffn_norm"], epsilon))
        if self._experts:
            both = branch.terms
            set_normed(builder, both, branch, norms["post_ffw_norm_1"], epsilon)
            for_router = norm(builder, x, self._router_norm, epsilon)
            routed = self._experts(builder, norm(builder, x, norms["pre_ffw_norm_2"], epsilon), for_router)
            add_normed(builder, both, routed, norms["post_ffw_norm_2"], epsilon)
            branch = Branch(both)
        add_normed(builder, x, branch, norms["post_ffw_norm"], epsilon, self._scale)


def _scoring(reader: ModelReader, layer: int, count: int) -> Scoring:
    gains = reader.vector(f"blk.{layer}.ffn_down_exps.scale", count)
    return Scoring(logit_gain=reader.width("embedding_length") ** -0.5, expert_gains=gains)


class Gemma4(Architecture):
    def __init__(self, reader: ModelReader) -> None:
        super().__init__(reader, adjacent_rope=False)
        for key in ("embedding_length_per_layer_input", "attention.shared_kv_layers"):
            if reader.integer(key, 0, least=0):
                raise reader.refuse(
                    f"it has {key}, as Gemma 4 E2B and E4B do, which Strata lacks",
                    "use the 26B-A4B or the 31B",
                )
        self.residual_width = self.width
        self._windows = read_windows(reader, self.layer_count)
        self._ropes: dict[bool, RotaryEmbedding] = {}  # by whether a layer slides
        self._cap = reader.optional_number("final_logit_softcapping")
        self._layers = self._read_layers(self._read_layer)
        self._output_norm = self._reader_for(held=self.answers).vector("output_norm.weight", self.width)

    def embed(self, builder: ProgramBuilder, forward: ForwardContext, residual: Activations) -> None:
        embed(builder, forward.rows, self.embedding, residual, self.width**0.5)

    def run(self, builder: ProgramBuilder, forward: ForwardContext, residual: Activations) -> None:
        for number, layer in self._layers.items():
            layer(builder, forward, residual)
            builder.commands.append(Mark(number))

    def logits(self, builder: ProgramBuilder, residual: Activations) -> Activations:
        (logits,) = project(builder, norm(builder, residual, self._output_norm, self.epsilon), self.output)
        if self._cap:
            soft_cap(builder, logits, self._cap)
        return logits

    def _read_layer(self, reader: ModelReader, layer: int) -> _Layer:
        window = self._windows[layer]
        heads = read_heads(reader, self.width, layer, "_swa" if window else "", gain=1.0)
        rope = self._rope(reader, heads, slides=window > 0)
        attention = Attention(
            reader, layer, self.width, heads, rope, norms="head", norms_values=True, window=window
        )
        return _Layer(self, reader, layer, attention)

    def _rope(self, reader: ModelReader, heads: Heads, *, slides: bool) -> RotaryEmbedding:
        """Layers of one kind share a rope, and so its table of angles."""
        if slides not in self._ropes:
            self._ropes[slides] = (
                read_sliding_rope(reader, heads) if slides else read_rope(reader, heads, adjacent=False)
            )
        return self._ropes[slides]
