"""Writes a vision tower's program, and finds it memory that costs the experts nothing. No I/O.

No window runs beside it, so its buffers lie in the windows' own scratch. Its weights have memory of their own
only where that is spare. Otherwise each step's are read from the file in turn, into that scratch too.
"""

from typing import NamedTuple

from strata._errors import OptionError
from strata.models.description import ModelDescription
from strata.models.vision import VisionTower
from strata.ops.builder import Activations, ProgramBuilder
from strata.ops.catalogue import Target
from strata.ops.layout import MemoryLayout
from strata.ops.program import Command, Kind, Mark, Storage, without_unread

_MOST_SUBMISSIONS = 2  # whose work one layer may be, since it is submitted whole
_LEAST_KEPT_BYTES = 128 << 20  # of rows, for images that a conversation has to read again


class TowerStep(NamedTuple):
    """The commands of one list, and the weights that they read."""

    commands: list[Command]
    weights: ModelDescription

    @property
    def storages(self) -> list[Storage]:
        return [
            *(each.storage for each in self.weights.matrices),
            *(each.storage for each in self.weights.vectors),
        ]


class TowerProgram:
    """The steps that take the pixels in the mailbox `tile` to `rows`, which is float32 [tokens][width]."""

    def __init__(self, tower: VisionTower, target: Target) -> None:
        self.tower = tower
        tokens, width = tower.processor.tile_tokens, tower.out_width
        patches = tokens * tower.patching.token_patches
        if tower.layer_work(patches) > _MOST_SUBMISSIONS * target.submission_work:
            raise OptionError(
                f"an image of {tokens:,} tokens might take this device so long that it seems stalled; "
                "lower the most tokens of an image"
            )
        self.tile = tower.patching.mailbox(tokens)
        self.rows = Storage("rows of an image tile", 4 * tokens * width, Kind.HOST)
        builder = ProgramBuilder(target, patches, self.tile.device("patches"), prompt=True)
        builder.commands.append(self.tile.copy())
        tower.encode(builder, self.tile, Activations(self.rows.at(), width, width))
        self.commands = without_unread(builder.commands)
        ends = [at for at, command in enumerate(self.commands) if isinstance(command, Mark)]
        self.steps = [
            TowerStep(self.commands[start + 1 : end], weights)
            for start, end, weights in zip([-1, *ends], ends, tower.steps, strict=False)
        ]

    def layout(self, arena_bytes: int, *, resident: bool) -> MemoryLayout:
        """Returns its own memory, for `MemoryLayout.lodge`."""
        in_turns = [] if resident else [step.storages for step in self.steps]
        return MemoryLayout([self.commands], [], arena_bytes, in_turns=in_turns)


def kept_rows(tower: VisionTower | None, prefill: int) -> int:
    """Returns the rows of images that RAM holds for each stage.

    That is at least all the images that one chunk can touch, since each stage may be working on another
    chunk.
    """
    if tower is None:
        return 0
    return max(prefill + 2 * tower.processor.image_tokens, _LEAST_KEPT_BYTES // (4 * tower.out_width))
