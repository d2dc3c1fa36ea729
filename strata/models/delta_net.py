"""The gated delta net, and the hybrid models' pattern of it and gated attention."""

from typing import Literal

from strata.models.architecture import Architecture, TokenMixer
from strata.models.attention import Attention
from strata.models.description import DeltaNetSpec, ForwardContext
from strata.models.reader import ModelReader
from strata.ops.builder import Activations, ProgramBuilder
from strata.ops.delta import Decay, DeltaHeads, GatedNorm
from strata.ops.matmul import project, project_apart
from strata.ops.records import MAX_HEAD_SIZE
from strata.ops.rowwise import Branch
from strata.ops.weights import Slab

Gate = Literal["sigmoid", "silu"]


def hybrid_mixer(
    model: Architecture,
    reader: ModelReader,
    layer: int,
    *,
    gate: Gate,
    indexed: bool = False,
    grouped: bool = False,
) -> TokenMixer:
    """Reads a layer's delta net or its attention, whichever the file's keys say that it has."""
    if listed := reader.integers("attention.recurrent_layers", at_least=model.layer_count, optional=True):
        is_recurrent = listed[layer] != 0
    else:
        is_recurrent = (layer + 1) % reader.integer("full_attention_interval", 4) != 0
    if is_recurrent:
        return DeltaNet(reader, layer, model.width, gate, grouped=grouped)
    return gated_attention(model, reader, layer, indexed=indexed)


def gated_attention(
    model: Architecture, reader: ModelReader, layer: int, *, indexed: bool = False
) -> Attention:
    """Reads the attention of a hybrid model's layer, or of its draft layer."""
    return Attention(
        reader, layer, model.width, model.heads, model.rope, norms="head", gated=True, indexed=indexed
    )


class DeltaNet:
    """One layer's linear attention: a short convolution, the gated delta rule, and a gated norm.

    If `grouped`, the value heads of one key head are neighbours, as in the checkpoints.
    """

    def __init__(self, reader: ModelReader, layer: int, width: int, gate: Gate, *, grouped: bool) -> None:
        heads, name = _read_heads(reader, grouped), f"blk.{layer}."
        self._heads = heads
        if grouped and reader.has(f"{name}ssm_in.weight"):
            wide_slabs = _sorted_by_part(
                reader.slab(f"{name}ssm_in.weight", width, heads.qkv_width + heads.width), heads
            )
        else:
            wide = {f"{name}attn_qkv.weight": heads.qkv_width, f"{name}attn_gate.weight": heads.width}
            wide_slabs = reader.slabs(f"{name}attn_qkv_gate.weight", wide, width)
        self._qkv_gate = reader.stack(f"{name}ssm_in", wide_slabs)
        if grouped:
            narrow_slabs = [reader.slab(f"{name}ssm_ba.weight", width, 2 * heads.count)]
        else:
            narrow = {f"{name}ssm_{part}.weight": heads.count for part in ("beta", "alpha")}
            narrow_slabs = reader.slabs(f"{name}ssm_beta_alpha.weight", narrow, width)
        self._beta_alpha = reader.stack(f"{name}ssm_gates", narrow_slabs)
        decay = Decay(
            reader.vector(f"{name}ssm_a", heads.count), reader.vector(f"{name}ssm_dt.bias", heads.count)
        )
        convolution = reader.convolution(f"{name}ssm_conv1d.weight", "ssm.conv_kernel", heads.qkv_width)
        norm = GatedNorm(
            reader.vector(f"{name}ssm_norm.weight", heads.size),
            reader.number("attention.layer_norm_rms_epsilon"),
            silu=gate == "silu",
        )
        self._state = reader.declare(DeltaNetSpec(heads, convolution, decay, norm))
        self._output = reader.matrix(f"{name}ssm_out.weight", heads.width, width)

    def __call__(self, builder: ProgramBuilder, x: Activations, forward: ForwardContext) -> Branch:
        heads, (beta, *apart) = self._heads, project(builder, x, self._beta_alpha)
        alpha = apart[0] if apart else beta.columns(heads.count // heads.key_count, heads.count)
        qkv, gate, *pieces = project_apart(builder, x, self._qkv_gate, halves=True)
        if pieces:  # they lie side by side
            qkv, gate = qkv.columns(0, heads.qkv_width), qkv.columns(heads.qkv_width, heads.width)
        (y,) = project(builder, forward.delta_rule(self._state, qkv, gate, beta, alpha), self._output)
        return Branch(y)


def _sorted_by_part(whole: Slab, heads: DeltaHeads) -> list[Slab]:
    """Returns all of q, then k, v and the gate. Older files have these for each key head in turn."""
    size, values, group = heads.size, heads.width // heads.key_count, whole.rows // heads.key_count
    parts = [(0, size), (size, size), (2 * size, values), (2 * size + values, values)]
    return [whole.cut(head * group + first, rows) for first, rows in parts for head in range(heads.key_count)]


def _read_heads(reader: ModelReader, grouped: bool) -> DeltaHeads:
    heads = DeltaHeads(
        key_count=reader.integer("ssm.group_count"),
        count=reader.integer("ssm.time_step_rank"),
        size=reader.width("ssm.state_size"),
        grouped=grouped,
    )
    if heads.count % heads.key_count:
        raise reader.refuse(f"its {heads.count} value heads cannot share {heads.key_count} key heads")
    if heads.size > MAX_HEAD_SIZE or reader.integer("ssm.inner_size") != heads.width:
        raise reader.refuse(f"Strata needs delta keys and values of one size, {MAX_HEAD_SIZE} at most")
    return heads
