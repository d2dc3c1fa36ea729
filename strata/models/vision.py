"""The vision towers of an mmproj file, which turn a tile of pixels into rows of the language model.

Both are a ViT, whose patches are then merged by squares. Qwen's (`qwen3vl_merger`) takes a tile of any size,
and rotates its heads by each patch's line and column. SmolVLM's (`idefics3`) is SigLIP.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from strata._errors import OptionError
from strata.images.processors import ImageProcessor, TiledImages, WholeImages
from strata.models.description import ModelDescription
from strata.models.reader import ModelReader, Settings
from strata.ops import vision
from strata.ops.attention import Heads
from strata.ops.builder import Activations, ProgramBuilder
from strata.ops.matmul import project
from strata.ops.program import Mailbox, Mark, Region
from strata.ops.vision import Biased, Norm, Patching
from strata.ops.weights import Matrix
from strata.weights.gguf_files.model_file import ModelFile

QWEN, SMOLVLM = "qwen3vl_merger", "idefics3"
# The projector of each architecture that may have one.
PROJECTORS = {"qwen4exp": QWEN, "qwen35": QWEN, "qwen35moe": QWEN, "llama": SMOLVLM}

_LEAST_TOKENS, _MOST_TOKENS = 64, 1024  # of an image of Qwen's, by default
_MAX_SIDE = 8192  # pixels that a file may ask an image to be scaled to
_MAX_LAYERS = 256
_REMEDY = "use the mmproj file that was made for it"


class _Linear(NamedTuple):
    """A matrix, with a bias for each of its slabs."""

    matrix: Matrix
    biases: list[Region | None]

    def __call__(self, builder: ProgramBuilder, x: Activations, *, halves: bool = False) -> Biased:
        (result,) = self.each(builder, x, halves=halves)
        return result

    def each(self, builder: ProgramBuilder, x: Activations, *, halves: bool) -> list[Biased]:
        return list(map(Biased, project(builder, x, self.matrix, halves=halves), self.biases))


@dataclass(frozen=True)
class _Block:
    """A layer, from after its first norm to the norm that follows it."""

    qkv: _Linear
    output: _Linear
    norm: Norm
    up: _Linear
    down: _Linear
    next_norm: Norm


class VisionTower:
    """The tower of an mmproj file, for a language model of one architecture and width.

    Its `steps` are the weights of the patches' embedding, of each layer, and of the merger. No step needs
    another's, so they need not be on the device together.
    """

    def __init__(self, file: ModelFile, model: ModelFile, out_width: int, settings: Settings) -> None:
        reader = ModelReader(file, settings, ModelDescription())
        self._is_qwen = _checked_projector(reader, model, out_width) == QWEN
        self.out_width = out_width
        self._width = width = reader.integer("vision.embedding_length")
        self._hidden = reader.integer("vision.feed_forward_length")
        self._epsilon = reader.number("vision.attention.layer_norm_epsilon")
        self.heads = _read_heads(reader, width, rotated=self._is_qwen)
        merge_key = "vision.spatial_merge_size" if self._is_qwen else "vision.projector.scale_factor"
        self.patching = Patching(reader.integer("vision.patch_size"), reader.integer(merge_key, 2))
        self.mean, self.deviation = (_channels(reader, f"vision.image_{key}") for key in ("mean", "std"))
        if min(self.deviation) <= 0:
            raise reader.refuse("its vision.image_std is not positive")
        self.steps: list[ModelDescription] = []

        self._read_embedding(self._next_step(reader))
        layers = reader.integer("vision.block_count")
        if layers > _MAX_LAYERS:
            raise reader.refuse(f"it has {layers} layers, and Strata takes {_MAX_LAYERS}")
        self._blocks = [self._read_block(self._next_step(reader), layer, layers) for layer in range(layers)]
        self._merger = self._read_merger(self._next_step(reader))
        reader.check_all_claimed()
        choose = _whole_images if self._is_qwen else _tiled_images
        self.processor: ImageProcessor = choose(reader, self.patching)

    def layer_work(self, patches: int) -> int:
        """Returns the multiply-adds of one layer, for a tile of so many patches."""
        return patches * self._width * (4 * self._width + 2 * self._hidden + 2 * patches)

    def encode(self, builder: ProgramBuilder, tile: Mailbox, rows: Activations) -> None:
        """Fills `rows` from a tile, whose patches are the builder's rows. A Mark ends each step."""
        pixels = vision.cut_patches(builder, tile, self.patching)
        residual, places = vision.embed_patches(
            builder,
            project(builder, pixels, self._frames),
            self._patch_bias,
            self._positions,
            tile.device("grid"),
            self.patching.merge,
            self.heads.size // 2 if self._is_qwen else 0,
        )
        x = vision.layer_norm(builder, residual, self._first_norm)
        builder.commands.append(Mark(0))
        for step, block in enumerate(self._blocks, 1):
            attended = vision.attend_to_all(builder, self._qkv(builder, block, x), self.heads, places)
            x = vision.layer_norm(builder, residual, block.norm, block.output(builder, attended))
            hidden = vision.activate(builder, block.up(builder, x, halves=True), "GELU_TANH")
            x = vision.layer_norm(builder, residual, block.next_norm, block.down(builder, hidden))
            builder.commands.append(Mark(step))

        squares = self.patching.token_patches
        merging = ProgramBuilder(builder.target, builder.rows // squares, tile.device("tokens"), prompt=True)
        merging.commands = builder.commands
        x = vision.join(merging, x, squares, self._width, x.stride)
        *inner, last = self._merger
        for linear in inner:
            x = vision.activate(merging, linear(merging, x), "GELU_EXACT")
        vision.activate(merging, last(merging, x), "IDENTITY", rows)
        builder.commands.append(Mark(len(self.steps) - 1))

    def _qkv(self, builder: ProgramBuilder, block: _Block, x: Activations) -> list[Biased]:
        results = block.qkv.each(builder, x, halves=True)
        if len(results) == 3:
            return results
        ((rows, bias),), width = results, self._width
        assert bias
        return [Biased(rows.columns(at, width), bias.skip(4 * at)) for at in range(0, 3 * width, width)]

    def _next_step(self, reader: ModelReader) -> ModelReader:
        self.steps.append(ModelDescription())
        return reader.into(self.steps[-1])

    def _read_embedding(self, reader: ModelReader) -> None:
        """A still image is two equal frames to Qwen, each with a kernel of its own."""
        side, width, name = self.patching.side, self._width, "v.patch_embd.weight"
        names = [name, f"{name}.1"] if self._is_qwen else [name]
        self._frames = reader.stack(name, [reader.kernel(each, side, side, 3, width) for each in names])
        self._patch_bias = reader.vector("v.patch_embd.bias", width)
        table_side = reader.integer("vision.image_size") // side
        self._positions = reader.vector("v.position_embd.weight", width, table_side**2), table_side
        self._first_norm = self._read_norm(reader, "v.blk.0.ln1")

    def _read_block(self, reader: ModelReader, layer: int, layers: int) -> _Block:
        name, width, hidden = f"v.blk.{layer}.", self._width, self._hidden
        parts = {"qkv": 3 * width} if reader.has(f"{name}attn_qkv.weight") else dict.fromkeys("qkv", width)
        up, down = f"{name}ffn_up", f"{name}ffn_down"
        if width != hidden and reader.rows_of(f"{down}.weight") == hidden:  # as older converters named them
            up, down = down, up
        return _Block(
            qkv=_read_linear(reader, width, {f"{name}attn_{part}": rows for part, rows in parts.items()}),
            output=_read_linear(reader, width, {f"{name}attn_out": width}),
            norm=self._read_norm(reader, f"{name}ln2"),
            up=_read_linear(reader, width, {up: hidden}),
            down=_read_linear(reader, hidden, {down: width}),
            next_norm=self._read_norm(
                reader, f"v.blk.{layer + 1}.ln1" if layer + 1 < layers else "v.post_ln"
            ),
        )

    def _read_merger(self, reader: ModelReader) -> list[_Linear]:
        joined = self.patching.token_patches * self._width
        if not self._is_qwen:
            return [_Linear(reader.matrix("mm.model.fc.weight", joined, self.out_width), [None])]
        return [
            _read_linear(reader, joined, {"mm.0": joined}),
            _read_linear(reader, joined, {"mm.2": self.out_width}),
        ]

    def _read_norm(self, reader: ModelReader, name: str) -> Norm:
        weights, biases = (reader.vector(f"{name}.{part}", self._width) for part in ("weight", "bias"))
        return Norm(weights, biases, self._epsilon)


def _checked_projector(reader: ModelReader, model: ModelFile, out_width: int) -> str:
    """Returns the file's kind of projector, and refuses one that Strata or this model cannot use."""
    if reader.file.architecture != "clip":
        raise reader.refuse(f"it is a {reader.file.architecture} file, not an mmproj", _REMEDY)
    kind = reader.text("vision.projector_type", reader.text("projector_type", "none"))
    if kind not in PROJECTORS.values():
        raise reader.refuse(f"it has the projector {kind!r}, and Strata runs {QWEN} and {SMOLVLM}")
    if PROJECTORS.get(model.architecture) != kind:
        raise reader.refuse(f"its projector, {kind}, is not for the {model.architecture} model", _REMEDY)
    if (width := reader.integer("vision.projection_dim")) != out_width:
        raise reader.refuse(
            f"its rows have {width} values, and {model.path.name}'s have {out_width}", _REMEDY
        )
    if any(reader.integers("vision.is_deepstack_layers", optional=True)):
        raise reader.refuse("it has Qwen3-VL's deepstack layers, which Strata lacks", _REMEDY)
    if not reader.file.flag("clip.use_gelu", False):
        raise reader.refuse("its activation is not GELU")
    return kind


def _read_heads(reader: ModelReader, width: int, *, rotated: bool) -> Heads:
    count = reader.integer("vision.attention.head_count")
    size = width // count
    if width % count or size > vision.MAX_HEAD_SIZE or (rotated and size % 4):
        raise reader.refuse(f"Strata cannot divide its {width} values among {count} heads")
    return Heads(count, count, size, size**-0.5)


def _read_linear(reader: ModelReader, columns: int, parts: dict[str, int]) -> _Linear:
    """Reads matrices of these names and row counts, which take one input, with their biases."""
    slabs = [reader.slab(f"{name}.weight", columns, rows) for name, rows in parts.items()]
    biases = [reader.vector(f"{name}.bias", rows).storage.at() for name, rows in parts.items()]
    return _Linear(reader.stack(next(iter(parts)), slabs), [*biases])


def _channels(reader: ModelReader, key: str) -> list[float]:
    """Reads a number for each of red, green and blue."""
    values = reader.file.metadata.get(f"clip.{key}")
    if not isinstance(values, np.ndarray) or values.shape != (3,) or not np.isfinite(values).all():
        raise reader.refuse(f"its {key} must be three numbers")
    return [float(value) for value in values]


def _whole_images(reader: ModelReader, patching: Patching) -> WholeImages:
    """Returns Qwen's processor. A default gives way to a limit that the user has set."""
    side, least, most = patching.side * patching.merge, *reader.settings.image_tokens
    filed_least, filed_most = (
        math.ceil(reader.integer(f"vision.image_{end}_pixels", tokens * side**2) / side**2)
        for end, tokens in (("min", _LEAST_TOKENS), ("max", _MOST_TOKENS))
    )
    most = most or max(min(filed_most, _MOST_TOKENS), least or 1)
    return WholeImages(side, least or min(filed_least, most), most)


def _tiled_images(reader: ModelReader, patching: Patching) -> TiledImages:
    """Returns SmolVLM's processor, with as many tiles as the user's limit allows."""
    side, token_side = reader.integer("vision.image_size"), patching.side * patching.merge
    longest = reader.integer("vision.preproc_image_size", 4 * side)
    if side % token_side or max(side, longest) > _MAX_SIDE:
        raise reader.refuse(
            f"Strata cannot cut {longest} pixels into tiles of {side} and tokens of {token_side}"
        )
    processor = TiledImages(side, (side // token_side) ** 2, longest)
    least, most = reader.settings.image_tokens
    if (least or 0) > processor.tokens:
        raise OptionError(
            f"{reader.file.path} scales every image to one size; leave out the least of its tokens"
        )
    if most and most < processor.tokens:
        raise OptionError(
            f"an image of {reader.file.path} has {processor.tokens} tokens or more; allow so many"
        )
    while most and processor.image_tokens > most:
        processor = replace(processor, longest=(processor.longest - 1) // side * side)
    return processor
