"""The base class of every architecture, which is all that the worker and the engine see of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from strata.models.attention import read_heads
from strata.models.description import AttentionSpec, ForwardContext, ModelDescription, SparseAttentionSpec
from strata.models.reader import ModelReader
from strata.models.rope import read_rope, read_scaling
from strata.models.vision import VisionTower
from strata.ops.attention import Heads, RotaryEmbedding
from strata.ops.builder import Activations, ProgramBuilder
from strata.ops.rowwise import Branch
from strata.ops.weights import Experts

if TYPE_CHECKING:
    from strata.models.draft_layer import DraftLayer

# The block of a layer through which tokens see each other: attention, or a delta net.
TokenMixer = Callable[[ProgramBuilder, Activations, ForwardContext], Branch]
_Block = TypeVar("_Block")


class Architecture(ABC):
    """A decoder-only model, or the layers of it that one stage of a split holds.

    Every stage checks the whole file, but its `description` lists only what that stage loads.
    """

    residual_width: int  # floats per token that pass from layer to layer
    logit_gain = 1.0
    rounds_yarn_ramp = True
    draft: "DraftLayer | None" = None
    tower: VisionTower | None = None  # every stage reads it, and the first runs it

    def __init__(self, reader: ModelReader, *, adjacent_rope: bool) -> None:
        self.path = reader.file.path
        self.description = reader.description
        self._reader = reader
        self._other_stages = reader.into(ModelDescription())

        self.vocab_size = reader.rows_of("token_embd.weight")
        self.trained_context = read_scaling(reader).context  # with rope scaling
        self.layer_count = _count_trunk_layers(reader)
        self.width = reader.width("embedding_length")
        self.epsilon = reader.number("attention.layer_norm_rms_epsilon")
        self._adjacent_rope = adjacent_rope

        self.layers = reader.settings.layers or range(self.layer_count)  # those of this stage
        self.embeds = self.layers.start == 0
        self.answers = self.layers.stop == self.layer_count

        tied = not reader.has("output.weight")
        draft, its_own = reader.settings.draft, f"blk.{self.layer_count}.nextn.embed_tokens.weight"
        last_stage_embeds = tied or (draft is not None and its_own not in draft.tensors)
        embedding_reader = self._reader_for(held=self.embeds or (self.answers and last_stage_embeds))
        self.embedding = embedding_reader.matrix("token_embd.weight", self.width, self.vocab_size)
        self.output = self.embedding
        if not tied:
            output_reader = self._reader_for(held=self.answers)
            self.output = output_reader.matrix("output.weight", self.width, self.vocab_size)

    @abstractmethod
    def embed(self, builder: ProgramBuilder, forward: ForwardContext, residual: Activations) -> None:
        """Writes the embeddings of the window's tokens to the residual."""

    @abstractmethod
    def run(self, builder: ProgramBuilder, forward: ForwardContext, residual: Activations) -> None:
        """Takes the residual through `layers`, in place."""

    @abstractmethod
    def logits(self, builder: ProgramBuilder, residual: Activations) -> Activations:
        """Turns the residual after the last layer into logits, which are yet to get `logit_gain`."""

    @cached_property
    def heads(self) -> Heads:
        """What the file's keys say of all layers. An architecture may give any layer others instead."""
        return read_heads(self._reader, self.width)

    @cached_property
    def rope(self) -> RotaryEmbedding:
        """That of those heads."""
        adjacent, rounds_ramp = self._adjacent_rope, self.rounds_yarn_ramp
        return read_rope(self._reader, self.heads, adjacent=adjacent, rounds_ramp=rounds_ramp)

    @property
    def routed_layers_before(self) -> int:
        """How many layers of earlier stages have experts."""
        return sum(layer < self.layers.start for layer in self._other_stages.description.routers)

    @property
    def trunk_attention(self) -> list[AttentionSpec]:
        """The attention layers of all stages, without the draft layer. They are the same for each stage."""
        specs = [*self.description.caches, *self._other_stages.description.caches]
        return [spec for spec in specs if isinstance(spec, AttentionSpec) and spec.layer < self.layer_count]

    @property
    def is_sparse(self) -> bool:
        """Whether any layer of any stage has an indexer."""
        return any(isinstance(spec, SparseAttentionSpec) for spec in self.trunk_attention)

    def _reader_for(self, *, held: bool) -> ModelReader:
        """Returns the reader for a part of the model. Unless this stage holds it, it is only checked."""
        return self._reader if held else self._other_stages

    def _read_layers(self, read: Callable[[ModelReader, int], _Block]) -> dict[int, _Block]:
        """Reads every layer, and returns those of this stage by their numbers."""
        layers = [
            read(self._reader_for(held=number in self.layers), number) for number in range(self.layer_count)
        ]
        return {number: layers[number] for number in self.layers}

    def _read_draft(self, read: Callable[[ModelReader], _Block]) -> _Block | None:
        """Reads the draft layer, if one was asked for, and returns it if this is the last stage."""
        file = self._reader.settings.draft
        if file is None:
            return None
        reader = self._reader_for(held=self.answers).for_draft_layer(file, self.layer_count)
        layer = read(reader)
        reader.check_all_claimed()
        return layer if self.answers else None


def trunk_experts(model: Architecture) -> dict[int, Experts]:
    """Returns a stage's experts by layer, without the draft layer's, which no prompt needs."""
    return {experts.layer: experts for experts in model.description.experts if experts.layer in model.layers}


def _count_trunk_layers(reader: ModelReader) -> int:
    """Counts the model's own layers. The file's last blocks may be draft layers, which are skipped here."""
    blocks = reader.integer("block_count")
    drafts = reader.integer("nextn_predict_layers", 0, least=0)
    has_first_layer = any(name.startswith("blk.0.") for name in reader.file.tensors)
    if drafts >= blocks or (drafts and not has_first_layer):
        raise reader.refuse("it holds only draft layers")
    reader.skip_layers(blocks - drafts, blocks)
    return blocks - drafts
