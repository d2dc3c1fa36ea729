"""Divides programs into command lists, and bounds the work of one submission. No I/O.

i915 cancels a submission that has not ended after 20 s, however steadily it advances. So a long prompt chunk
is submitted a few layers at a time, and deep in a long context a band of one layer's attention at a time.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from strata.ops.attention import MOST_BANDS
from strata.ops.catalogue import Target
from strata.ops.program import Band, Command, Copy, ExpertPass, Lookup, Mark, storages
from strata.ops.weights import Stack
from strata.worker.planning.cache_manager import bounded_work, pair_work
from strata.worker.planning.programs import Programs, Shape

# A layer of a decode step takes a tiny part of any deadline, and an event costs about as much as a kernel.
_DECODE_LAYERS_PER_EVENT = 16
_FIRST_DECODE_EVENT = 2  # so that none is likely to be the last layer, whose reset the next step would await


class Work(NamedTuple):
    """The multiply-adds of a part of a prompt's program."""

    per_row: int = 0  # for each token of the chunk
    per_position: int = 0  # and besides, for each position that the chunk reaches

    def plus(self, other: "Work") -> "Work":
        return Work(self.per_row + other.per_row, self.per_position + other.per_position)


class Part(NamedTuple):
    """The commands of one list, and what, if anything, the host steps in for after them."""

    name: str
    commands: Sequence[Command]
    work: Work | None = None  # of a prompt's layers; all else is brief
    stop: ExpertPass | Lookup | None = None  # an expert pass also gets a list of its own: see `wave_part`


def wave_part(shape: Shape, expert_pass: ExpertPass) -> Part:
    """Returns the list that computes a cut layer's experts: in decode, those that come from disk."""
    earlier = () if shape.kind == "prompt" else expert_pass.collection  # of the wave before
    return Part(f"{shape}, experts of layer {expert_pass.layer}", [*earlier, *expert_pass.launches])


class ListPlan:
    """Each program's parts, and the limits on what is submitted at once.

    If the device `streams` experts, a prompt stops after each router, for the host to bring the chosen ones.
    A decode step that needs the disk or the CPU stops after each layer's experts.
    """

    def __init__(self, programs: Programs, target: Target, *, streams: bool = False) -> None:
        self._programs = programs
        self._streams = streams
        self._limit = target.submission_work
        self._context = programs.caches.config.context
        self.row_work = _row_work_by_layer(programs)
        # Neither a layer's matmuls nor a band of its attention may be more than a submission's work.
        attention = max(map(pair_work, programs.model.trunk_attention), default=0) * self._context
        heaviest = max(*self.row_work.values(), attention // MOST_BANDS)
        self.chunk_rows = max(1, min(programs.prefill, self._limit // heaviest))  # the most tokens of a chunk
        self.parts = {shape: self._divide(shape) for shape in programs.by_shape}

    @property
    def count(self) -> int:
        """The number of command lists of all programs."""
        return sum(
            2 if self.has_wave(shape, part) else 1 for shape, parts in self.parts.items() for part in parts
        )

    def has_wave(self, shape: Shape, part: Part) -> bool:
        """Says whether a part ends at a cut that needs a `wave_part`."""
        return isinstance(part.stop, ExpertPass) and (shape.kind == "prompt" or self._programs.from_disk)

    def fits(self, works: Iterable[Work], rows: int, reach: int) -> bool:
        """Says whether parts may share a submission, for a chunk of `rows` tokens that ends at `reach`."""
        return sum(rows * work.per_row + reach * work.per_position for work in works) <= self._limit

    def _divide(self, shape: Shape) -> list[Part]:
        """Ends a list at the look-up of n-gram rows, at each cut, and before work that would not fit."""
        is_prompt = shape.kind == "prompt"
        is_cut = self._streams if is_prompt else self._programs.miss_counts is not None
        parts: list[Part] = []
        commands: list[Command] = []
        work, layer = Work(), self._programs.model.layers.start

        def end_part(name: str, stop: ExpertPass | Lookup | None = None) -> None:
            nonlocal commands, work
            parts.append(Part(name, commands, work if is_prompt else None, stop))
            commands, work = [], Work()

        for command in self._programs.by_shape[shape]:
            if isinstance(command, Lookup):
                end_part(f"{shape} up to its n-grams", command)
            elif isinstance(command, ExpertPass) and is_cut and not is_prompt:
                commands += [*command.launches, *command.predictions]
                end_part(f"{shape} up to layer {command.layer}", command)
                commands += command.collection
            elif isinstance(command, ExpertPass) and is_cut:
                commands.append(Copy(self._programs.chosen.at(0, command.ids.nbytes), command.ids))
                end_part(f"{shape} up to layer {command.layer}", command)
                commands += command.collection
            elif isinstance(command, Band):
                if not self._has_room(work, band := Work(per_position=command.work), shape):
                    end_part(f"{shape} into the attention of layer {layer}")
                work = work.plus(band)
            elif not isinstance(command, Mark):
                commands.append(command)
            elif is_prompt:
                commands.append(command)
                work, layer = work.plus(Work(self.row_work[command.layer])), command.layer + 1
                if (more := self._next_layer(command.layer)).per_row and not self._has_room(
                    work, more, shape
                ):
                    end_part(f"{shape} to the end of layer {command.layer}")
            elif is_cut:
                pass  # each cut shows progress
            elif shape.kind != "decode" or command.layer % _DECODE_LAYERS_PER_EVENT == _FIRST_DECODE_EVENT:
                commands.append(command)
        end_part(str(shape))
        return parts

    def _has_room(self, work: Work, more: Work, shape: Shape) -> bool:
        """Says whether a list that has `work` may go on with `more`, wherever its chunk lies."""
        return work == Work() or self.fits([work, more], min(shape.rows, self.chunk_rows), self._context)

    def _next_layer(self, layer: int) -> Work:
        """Returns what the layer after this one would add to a list, apart from its bands."""
        if self._streams and layer + 1 in self._programs.model.description.routers:
            return Work()  # the list ends at that layer's router anyway
        return Work(self.row_work.get(layer + 1, 0))


def _row_work_by_layer(programs: Programs) -> dict[int, int]:
    """Counts, for each layer, the multiply-adds of a prompt's token that do not grow with the context."""
    model = programs.model
    dense = {matrix.storage: _weights(matrix) for matrix in model.description.matrices}
    dense.pop(model.embedding.storage, None)  # a token takes one row of it
    one_expert = {
        each.layer: _weights(each.gate_up) + _weights(each.down) for each in model.description.experts
    }
    attention = {spec.layer: spec for spec in model.trunk_attention}

    works: dict[int, int] = {}
    commands: list[Command] = []
    for command in programs.by_shape[programs.shape_for("prompt", 1)]:
        commands.append(command)
        if not isinstance(command, Mark):
            continue
        work = sum(dense.get(storage, 0) for storage in storages(commands))
        work += sum(each.chosen * one_expert[each.layer] for each in commands if isinstance(each, ExpertPass))
        if spec := attention.get(command.layer):
            work += bounded_work(spec, programs.caches.config.context)
        works[command.layer] = work
        commands = []
    return works


def _weights(stack: Stack) -> int:
    return sum(slab.rows * slab.columns for slab in stack.slabs)
