"""The `qwen4exp` architecture of Qwen3.8-Flash-Next.

It is `qwen35moe` with hyper-connections over several residual streams, sparse attention and an n-gram
embedding.
"""

from dataclasses import dataclass, replace

from strata.models.architecture import Architecture, TokenMixer
from strata.models.delta_net import Gate, gated_attention, hybrid_mixer
from strata.models.description import ForwardContext
from strata.models.draft_layer import DraftLayer
from strata.models.feed_forward import Mixture
from strata.models.reader import ModelReader
from strata.ops.builder import Activations, ProgramBuilder
from strata.ops.hyper_connection import HyperConnection
from strata.ops.matmul import embed, project
from strata.ops.ngrams import MAX_NGRAM, NgramTable, admit, look_up
from strata.ops.program import Mark
from strata.ops.rowwise import add, repeat

_TABLE = "per_layer_token_embd.weight"
_MAX_HEADS = 256

DELTA_GATE: Gate = "sigmoid"  # no key of the file says so


class NgramEmbedding:
    """Looks up the hashes of each token's last n-grams in a table, and gates the rows into the residual."""

    def __init__(self, reader: ModelReader, layer: int, width: int, streams: int) -> None:
        self._table = reader.description.ngrams = table = _read_table(reader)
        self._epsilon = reader.number("attention.layer_norm_rms_epsilon")
        name, joined, wide = f"blk.{layer}.ple_", len(table.sizes) * table.rows.columns, streams * width
        slabs = [
            reader.slab(f"{name}{part}.weight", joined, rows)
            for part, rows in (("key", wide), ("value", width))
        ]
        self._key_value = reader.stack(f"{name}key_value", slabs)
        self._norms = [reader.vector(f"{name}norm_{part}.weight", wide) for part in ("key", "query", "conv")]
        self._convolution = reader.declare(
            reader.convolution(
                f"{name}conv1d.weight", "ple.conv_kernel", wide, dilation=len(table.multipliers)
            )
        )

    def __call__(self, builder: ProgramBuilder, forward: ForwardContext, residual: Activations) -> None:
        key, value = project(builder, look_up(builder, self._table), self._key_value)
        admitted = admit(builder, residual, key, value, self._norms, self._epsilon)
        forward.add_convolution(self._convolution, residual, admitted)


def _read_table(reader: ModelReader) -> NgramTable:
    """Claims the table, which stays on disk, and reads the numbers of its hash functions."""
    if not reader.has(_TABLE):
        raise reader.refuse(
            f"the n-gram table {_TABLE} is missing", "name the file that has it with --ple-gguf"
        )
    size = reader.integer("ple.ngram_size", least=2)
    heads = (size - 1) * reader.integer("ple.heads_per_ngram")
    if size > MAX_NGRAM or heads > _MAX_HEADS:
        raise reader.refuse(f"Strata takes n-grams of up to {MAX_NGRAM} tokens in up to {_MAX_HEADS} heads")
    rows = reader.slab(_TABLE, reader.width("embedding_length_per_layer_input"), reader.rows_of(_TABLE))
    multipliers, offsets, sizes = (
        reader.integers(f"ple.{key}", at_least=count)[:count]
        for key, count in (("layer_multipliers", size), ("head_offsets", heads), ("head_vocab_sizes", heads))
    )
    if not all(first < first + count <= rows.rows for first, count in zip(offsets, sizes, strict=True)):
        raise reader.refuse(
            f"its n-gram heads do not lie within the {rows.rows} rows of {_TABLE} in {rows.path}"
        )
    return NgramTable(rows, multipliers, offsets, sizes, reader.integer("ple.eos_token_id", least=0))


def _read_hyper_connection(
    reader: ModelReader, name: str, width: int, streams: int, *, injects: bool = True
) -> HyperConnection:
    """Reads a hyper-connection. Unless it `injects`, no block's result is added to the streams after it."""
    wide, rank = streams * width, reader.width("hyper_connection.low_rank")
    parts = {f"{name}_down.weight": rank} | ({f"{name}_inject.weight": streams} if injects else {})
    return HyperConnection(
        streams,
        reader.vector(f"{name}_norm.weight", wide),
        reader.number("attention.layer_norm_rms_epsilon"),
        reader.stack(f"{name}_down", reader.slabs(f"{name}_down_inject.weight", parts, wide)),
        reader.matrix(f"{name}_up.weight", rank, wide),
    )


@dataclass(frozen=True)
class _Qwen4ExpLayer:
    ngrams: NgramEmbedding | None
    mixer_connection: HyperConnection
    mixer: TokenMixer
    experts_connection: HyperConnection
    experts: Mixture


class _Qwen4ExpDraft(DraftLayer):
    """The draft layer of Flash-Next. Its hidden state is the residual itself."""

    def __init__(self, model: Architecture, reader: ModelReader, streams: int) -> None:
        super().__init__(model, reader, streams * model.width, gated_attention)
        layer, width = self.number, model.width
        self._mixer_connection = _read_hyper_connection(reader, f"blk.{layer}.hc_attn", width, streams)
        self._experts_connection = _read_hyper_connection(reader, f"blk.{layer}.hc_ffn", width, streams)
        self._experts = Mixture(
            reader, layer, width, reader.width("expert_feed_forward_length"), shared="gated"
        )
        head = f"{self._name}hc_head"
        head = head if reader.has(f"{head}_norm.weight") else "output_hc"  # as older files have it
        self._output_connection = _read_hyper_connection(reader, head, width, streams, injects=False)

    def follow(self, builder: ProgramBuilder, forward: ForwardContext, residual: Activations) -> None:
        x, _ = self._mixer_connection(builder, self._enter(builder, forward, residual), None)
        self._attention.store(builder, x, forward)

    def guess(self, builder: ProgramBuilder, forward: ForwardContext) -> Activations:
        residual = self._enter(builder, forward, None)
        x, inject = self._mixer_connection(builder, residual, None)
        branch = replace(self._attention(builder, x, forward), inject=inject)
        x, inject = self._experts_connection(builder, residual, branch)
        x, _ = self._output_connection(builder, residual, replace(self._experts(builder, x), inject=inject))
        return self._leave(builder, forward, residual, x)


class Qwen4Exp(Architecture):
    """Flash-Next, in which each block reads and writes the residual's streams through a hyper-connection."""

    def __init__(self, reader: ModelReader) -> None:
        super().__init__(reader, adjacent_rope=False)
        width, streams = self.width, reader.integer("hyper_connection.count")
        self.residual_width = streams * width
        with_ngrams = reader.integers("ple.layers", optional=True)
        if len(with_ngrams) > 1:
            raise reader.refuse(
                f"it has n-gram embeddings in {len(with_ngrams)} layers, and Strata takes one"
            )
        hidden = reader.width("expert_feed_forward_length")
        self._layers = self._read_layers(
            lambda reader, layer: _Qwen4ExpLayer(
                NgramEmbedding(reader, layer, width, streams) if layer in with_ngrams else None,
                _read_hyper_connection(reader, f"blk.{layer}.hc_attn", width, streams),
                hybrid_mixer(self, reader, layer, gate=DELTA_GATE, indexed=True),
                _read_hyper_connection(reader, f"blk.{layer}.hc_ffn", width, streams),
                Mixture(reader, layer, width, hidden, shared="gated"),
            )
        )
        self._output_connection = _read_hyper_connection(
            self._reader_for(held=self.answers), "output_hc", width, streams, injects=False
        )
        self.draft = self._read_draft(lambda reader: _Qwen4ExpDraft(self, reader, streams))

    def embed(self, builder: ProgramBuilder, forward: ForwardContext, residual: Activations) -> None:
        embedded = builder.new_rows("embedded", self.width)
        embed(builder, forward.rows, self.embedding, embedded, images=forward.images)
        repeat(builder, residual, embedded)

    def run(self, builder: ProgramBuilder, forward: ForwardContext, residual: Activations) -> None:
        branch = None  # each is added by the hyper-connection that follows it
        for number, layer in self._layers.items():
            if layer.ngrams:
                if branch:
                    add(builder, residual, branch)
                branch = None
                layer.ngrams(builder, forward, residual)
            x, inject = layer.mixer_connection(builder, residual, branch)
            branch = replace(layer.mixer(builder, x, forward), inject=inject)
            x, inject = layer.experts_connection(builder, residual, branch)
            branch = replace(layer.experts(builder, x), inject=inject)
            builder.commands.append(Mark(number))
        if branch:
            add(builder, residual, branch)

    def logits(self, builder: ProgramBuilder, residual: Activations) -> Activations:
        x, _ = self._output_connection(builder, residual, None)
        (logits,) = project(builder, x, self.output)
        return logits
