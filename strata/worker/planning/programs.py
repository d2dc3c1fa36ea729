"""Writes a program for each of the few shapes that windows are padded to. No I/O."""

import copy
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple, Self

from strata.models.architecture import Architecture, trunk_experts
from strata.models.draft_layer import DraftLayer
from strata.ops.attention import AttentionMetadata
from strata.ops.builder import Activations, ProgramBuilder
from strata.ops.catalogue import Target
from strata.ops.fetch import Handover, Telling, Waves, locating, told
from strata.ops.guesses import GuessChains
from strata.ops.program import (
    Command,
    Copy,
    ExpertPass,
    Kind,
    Lookup,
    Mailbox,
    Region,
    Storage,
    transfers,
    without_unread,
)
from strata.ops.records import CHOICE, JOB_ROWS, PICK, ROW
from strata.ops.routing import predict
from strata.ops.rowwise import gather
from strata.ops.sampling import DeviceSampler, Picks
from strata.worker.planning.cache_manager import DeviceCacheManager, PagedForward
from strata.worker.planning.state_copies import StateCopyPrograms

_SMALL_CHUNKS = (512, 64)  # rows of the shapes below the prefill, whose grids and splits suit so few
_SHORT_ROWS_PER_EXPERT = 10  # on average; for more, a card's matrix engines are faster than decode's kernels
_DECODE_ROWS = (JOB_ROWS, 1)

FIRST_GUESS = "start of guesses"  # the name of the program between a head and the first round of guesses
SHORTLIST = "draft vocabulary"  # and of the one that gives the draft layer's head other rows


class Misses(Enum):
    """What becomes of a decode step's experts that are not on the device."""

    LOADED = auto()  # the host reads them into slots on the device
    FETCHED = auto()  # a kernel copies them from the mirror
    SHARED = auto()  # it copies some, and the CPU computes the others in the mirror


class Shape(NamedTuple):
    """The name of a program: its kind, and the most rows that it takes.

    A prompt or a decode program is a body, which takes its rows through the layers. A head turns some of
    them into tokens. A draft is both, for the draft layer.
    """

    kind: str  # "prompt", "decode", "head", "draft", or the name of a program without rows
    rows: int
    copy: int = 0  # a list cannot be in flight twice, so each queued round of guesses has one of its own

    def __str__(self) -> str:
        return f"{self.kind} of {self.rows}"


class Programs:
    """All of a model's programs, by shape, and the storages through which the host talks to them.

    They are written for a device that holds every expert, and `streaming` rewrites them for one that does
    not. `verifies` says whether decode windows may hold drafts, and `parks` whether sequences are saved.
    """

    def __init__(
        self,
        model: Architecture,
        caches: DeviceCacheManager,
        target: Target,
        prefill: int,
        *,
        verifies: bool,
        parks: bool,
    ) -> None:
        self.model = model
        self.caches = caches
        self.prefill = prefill
        self._target = target
        self._verifies = verifies
        self.sampling = DeviceSampler(model.vocab_size, caches.config.pages)

        most = max(prefill, JOB_ROWS)  # rows of any window
        self.window = Mailbox(
            "window", live=4, drafted=4, tables=caches.table_bytes, rows=most * ROW.itemsize
        )
        self.chains = (
            GuessChains(self.window.device("tables"), caches.config.table_entries) if model.draft else None
        )
        self.picks = Mailbox("picks", live=4, rows=4 * JOB_ROWS, records=JOB_ROWS * PICK.itemsize)
        # Masks are rare and choices small, so kernels reach them where they are.
        self.masks = Storage("masks", JOB_ROWS * self.sampling.mask_bytes, Kind.HOST)
        self.choices = Storage("choices", JOB_ROWS * CHOICE.itemsize, Kind.HOST)

        # An entry for each expert of each layer: its address, the slot that awaits it, and how often it has
        # been chosen.
        self._experts = {experts.layer: experts for experts in model.description.experts}
        self._firsts: dict[int, int] = {}  # by layer, the entry of its first expert
        total = 0
        for layer, experts in self._experts.items():
            self._firsts[layer] = total
            total += experts.count
        self.places = Storage("expert places", 8 * max(total, 1), Kind.HOST)
        self.homes = Storage("expert homes", 8 * max(total, 1), Kind.HOST)
        self.tallies = Storage("expert tallies on the host", 4 * max(total, 1), Kind.HOST)
        self._tallies = Storage("expert tallies", 4 * total, Kind.STATE, bytes(4 * total))

        self.miss_counts: Storage | None = None  # a MissCounts, if decode is cut
        width = model.residual_width
        self._residual = Activations(Storage("residual", 4 * most * width, Kind.STATE).at(), width, width)
        # What a stage of a split gets from the one before, and then leaves for the next.
        self.transferred = Storage("transferred activations", self._residual.floats.nbytes, Kind.HOST)
        # Kernels read only the rows that are an image's, so these can stay in RAM.
        needs_images = model.tower and (model.embeds or model.draft)
        self.images = Storage("rows of images", 4 * most * model.width, Kind.HOST) if needs_images else None

        bodies = [Shape("prompt", rows) for rows in (prefill, *_SMALL_CHUNKS) if rows <= prefill]
        # The shapes of prompts that compute their experts as decode does, and so evict none.
        self.short = {shape for shape in bodies if self._is_short(shape.rows)}
        bodies += [Shape("decode", rows) for rows in _DECODE_ROWS]
        self._bodies = {shape: self._body(shape) for shape in dict.fromkeys(bodies)}
        if model.draft:
            drafts = [Shape("draft", rows) for rows in (caches.config.sequences, 1)]
            self._bodies |= {shape: self._draft(model.draft, shape.rows) for shape in dict.fromkeys(drafts)}
        self.by_shape = {shape: without_unread(builder.commands) for shape, builder in self._bodies.items()}
        self.by_shape |= {Shape("head", rows): self._head(rows) for rows in _DECODE_ROWS if model.answers}
        if model.draft:
            self.by_shape |= self._around_drafts(model.draft)
        history = self.sampling.history if model.answers else None
        self.state_copies = StateCopyPrograms(caches, target, history, verifies=verifies, parks=parks)
        self.by_shape |= {Shape(name, 1): program for name, program in self.state_copies.programs.items()}
        self._smallest_first = sorted(self.by_shape)
        self._add_copies_of_drafts()

        self.lookups = {
            shape: command
            for shape, program in self.by_shape.items()
            for command in program
            if isinstance(command, Lookup)
        }
        self.most_chosen = model.description.chosen  # by a row, of a layer
        # Where a cut program leaves its chosen experts.
        self.chosen = Storage("chosen experts", max(4 * most * self.most_chosen, 4), Kind.HOST)
        # By layer, the later layers whose choices it predicts, with where it leaves those.
        self.predicted: dict[int, list[tuple[int, Region]]] = {}
        self.handover: Handover | None = None
        self.waves: Waves | None = None
        self.from_disk = False  # whether decode may need experts that have no slot
        self.host_storages = [self.places, self.homes, self.tallies, self.chosen]

    def shape_for(self, kind: str, rows: int) -> Shape:
        """Returns the smallest shape of a kind that takes so many rows."""
        for shape in self._smallest_first:
            if shape.kind == kind and shape.rows >= rows:
                return shape
        raise ValueError(f"no {kind} takes {rows} rows")

    def body_for(self, rows: int, *, prompt: bool) -> Shape:
        """Returns a window's shape. A few tokens of a prompt, such as a reply's opening, take decode's."""
        is_few = rows <= JOB_ROWS < self.prefill
        return self.shape_for("prompt" if prompt and not is_few else "decode", rows)

    def guess_shapes(self, chains: int) -> list[Shape]:
        """Returns the shape of each round of guesses that so many chains may have."""
        shape = self.shape_for("draft", chains)
        rounds = JOB_ROWS // min(shape.rows, 2) - 1  # their drafts must fit a window
        return [shape if self.miss_counts else shape._replace(copy=copy) for copy in range(rounds)]

    def is_long(self, shape: Shape) -> bool:
        """Says whether a shape is for prompt chunks that stream whole layers of experts."""
        return shape.kind == "prompt" and shape not in self.short

    def borrows(self, shape: Shape) -> bool:
        """Says whether a shape's buffers are so large that they should hold experts between its runs.

        With the KV cache in RAM, even a short prompt needs room for a whole layer of it.
        """
        return self.is_long(shape) or (shape.kind == "prompt" and bool(self.caches.residencies))

    def _is_short(self, rows: int) -> bool:
        layers = self.model.description.experts
        if self._target.cpu or not layers or rows == self.prefill:
            return False
        return (
            rows == min(_SMALL_CHUNKS)
            or rows * self.model.description.chosen <= _SHORT_ROWS_PER_EXPERT * layers[0].count
        )

    def streaming(self, misses: Misses, *, layers_ahead: int) -> Self:
        """Returns the same programs for a device that finds its experts through the table `places`.

        If some are on disk, each layer of a decode step also runs the routers of the next `layers_ahead`.
        """
        other = copy.copy(self)
        other.from_disk = layers_ahead > 0
        other.predicted = self._prediction_regions(layers_ahead)
        if other.from_disk or misses is Misses.SHARED:
            other.miss_counts = Storage("counts of misses", 16, Kind.HOST)
        if misses is Misses.SHARED:
            layers, live = self.model.description.experts, self.window.host("live")
            rows = max((shape.rows for shape in self.short), default=JOB_ROWS)
            other.handover = Handover(layers, self.most_chosen, self.chosen.at(), live, rows)
            other.host_storages = [*self.host_storages, *other.handover.biases.values()]
        if self.short:
            other.waves = Waves(self.model.description.experts, JOB_ROWS * self.most_chosen)
        other.by_shape = {shape: program for shape, program in self.by_shape.items() if not shape.copy}
        other.by_shape |= {shape: other._streamed(shape, misses) for shape in self._bodies}
        if not other.miss_counts:
            other._add_copies_of_drafts()
        return other

    def _add_copies_of_drafts(self) -> None:
        for shape in self._bodies:
            if shape.kind == "draft":
                self.by_shape |= dict.fromkeys(self.guess_shapes(shape.rows), self.by_shape[shape])

    def _prediction_regions(self, layers_ahead: int) -> dict[int, list[tuple[int, Region]]]:
        layers, nbytes = list(trunk_experts(self.model)), 4 * JOB_ROWS * self.most_chosen
        # A storage for each distance, so that one layer's predictions need no barrier between them.
        storages = [
            Storage("predicted experts", len(layers) * nbytes, Kind.HOST) for _ in range(layers_ahead)
        ]
        return {
            layer: [
                (later, storage.at(index * nbytes, nbytes))
                for later, storage in zip(layers[index + 1 :], storages, strict=False)
            ]
            for index, layer in enumerate(layers[:-1] if layers_ahead else ())
        }

    def _streamed(self, shape: Shape, misses: Misses) -> list[Command]:
        """Rewrites the expert passes of one body."""
        body = self._bodies[shape]
        commands: list[Command] = [self.handover.splits.copy()] if self.handover and not body.prompt else []
        for command in body.commands:
            if not isinstance(command, ExpertPass):
                commands.append(command)
            elif body.short:
                commands += self._short_pass(body, command)
            elif body.prompt:
                commands.append(told(command, self._entries(self.places, 8, command.layer)))
            else:
                commands.append(self._decode_pass(body, command, misses))
        return without_unread(commands)

    def _short_pass(self, body: ProgramBuilder, expert_pass: ExpertPass) -> list[Command]:
        """Returns a short prompt's expert pass, after the copies that give the CPU its input."""
        assert self.waves
        builder, layer = ProgramBuilder(self._target, body.rows, body.live), expert_pass.layer
        experts, mixed = self._experts[layer], body.mixed[layer]
        expert_pass = self.waves.around(builder, expert_pass, experts)
        if not self.handover:
            return [expert_pass]
        collection = self.handover.collecting(builder, mixed, self.handover.marked_pairs.at())
        return [*self.handover.giving(mixed, experts), replace(expert_pass, collection=(collection,))]

    def _decode_pass(self, body: ProgramBuilder, expert_pass: ExpertPass, misses: Misses) -> ExpertPass:
        """Returns a decode step's expert pass, with what fetches, hands over and predicts its misses."""
        layer, builder = expert_pass.layer, ProgramBuilder(self._target, body.rows, body.live)
        experts, mixed = self._experts[layer], body.mixed[layer]
        expert_pass = locating(
            builder,
            expert_pass,
            self._entries(self.places, 8, layer),
            self._entries(self.homes, 8, layer),
            experts.slot_bytes,
            has_mirror=misses is not Misses.LOADED,
            telling=Telling(self.miss_counts.at(), self.chosen.at()) if self.miss_counts else None,
            handover=self.handover,
        )
        if self.handover:
            expert_pass = self.handover.around(builder, expert_pass, mixed, experts)
        routers = [
            (self.model.description.routers[later], ids) for later, ids in self.predicted.get(layer, ())
        ]
        predict(builder, mixed.routed_by, routers, expert_pass.chosen)
        return replace(expert_pass, predictions=tuple(transfers(builder.commands)))

    def _entries(self, storage: Storage, nbytes: int, layer: int) -> Region:
        """Returns a layer's part of a table with `nbytes` for each expert."""
        return storage.at(nbytes * self._firsts[layer], nbytes * self._experts[layer].count)

    def _body(self, shape: Shape) -> ProgramBuilder:
        """Writes the way of a window's rows through this stage's layers."""
        model = self.model
        builder, metadata = self._begin(shape)
        if self._verifies and shape.kind == "decode" and shape.rows > 1:
            metadata = replace(metadata, drafted=self.window.device("drafted"))
        if model.answers:
            self.sampling.remember(builder, metadata)
        forward = PagedForward(self.caches, builder, metadata)
        residual = self._first_rows(shape.rows)
        transferred = self.transferred.at(0, residual.floats.nbytes)
        if model.embeds:
            model.embed(builder, forward, residual)
        else:
            builder.commands.append(Copy(residual.floats, transferred))
        forward.prepare_tables(model.layers)
        model.run(builder, forward, residual)
        if not model.answers:
            builder.commands.append(Copy(transferred, residual.floats))
        if model.draft:
            model.draft.follow(builder, PagedForward(self.caches, builder, metadata), residual)
        return self._end(builder)

    def _draft(self, layer: DraftLayer, rows: int) -> ProgramBuilder:
        """Writes one guess of the draft layer for each chain."""
        chains = self.chains
        assert chains
        builder = ProgramBuilder(self._target, rows, chains.live)
        builder.tallies = self._tallies_by_layer()
        logits = layer.guess(builder, PagedForward(self.caches, builder, chains.rows, chains.seen))
        self._choose(builder, logits, chains.picks, chains.choices)
        chains.advance(builder, layer.ids, logits.width)
        return self._end(builder)

    def _around_drafts(self, layer: DraftLayer) -> dict[Shape, list[Command]]:
        """Writes the programs that start chains of guesses, and that change the layer's vocabulary."""
        assert self.chains
        starting, listing = (ProgramBuilder(self._target, 1, self.chains.live) for _ in range(2))
        self.chains.begin(starting, self.window.device("rows"), self.choices.at(), self.model.vocab_size)
        if not layer.shortlist:
            return {Shape(FIRST_GUESS, 1): starting.commands}
        layer.shortlist.fill(listing)
        return {Shape(FIRST_GUESS, 1): starting.commands, Shape(SHORTLIST, 1): listing.commands}

    def _begin(self, shape: Shape) -> tuple[ProgramBuilder, AttentionMetadata]:
        """Starts a program with the copy of the window's rows and page tables to the device."""
        window = self.window
        builder = ProgramBuilder(
            self._target,
            shape.rows,
            window.device("live"),
            prompt=shape.kind == "prompt",
            short=shape in self.short,
        )
        builder.tallies = self._tallies_by_layer()
        builder.commands.append(window.copy(shape.rows * ROW.itemsize))
        images = self.images.at() if self.images else None
        return builder, AttentionMetadata(window.device("rows"), window.device("tables"), images=images)

    def _tallies_by_layer(self) -> dict[int, Region]:
        return {layer: self._entries(self._tallies, 4, layer) for layer in self._experts}

    def _end(self, builder: ProgramBuilder) -> ProgramBuilder:
        """Ends a program with the copy of the experts' tallies to the host."""
        if self._experts:
            builder.commands.append(Copy(self.tallies.at(), self._tallies.at()))
        return builder

    def _first_rows(self, rows: int) -> Activations:
        whole = self._residual
        return replace(whole, floats=whole.floats.storage.at(0, 4 * rows * whole.stride))

    def _head(self, rows: int) -> list[Command]:
        """Writes the logits and the sampling for some rows of the residual that a body has left."""
        builder = ProgramBuilder(self._target, rows, self.picks.device("live"))
        builder.commands.append(self.picks.copy(rows * PICK.itemsize))
        logits = self.model.logits(builder, gather(builder, self._residual, self.picks.device("rows")))
        self._choose(builder, logits, self.picks.device("records"), self.choices.at())
        return without_unread(builder.commands)

    def _choose(self, builder: ProgramBuilder, logits: Activations, records: Region, choices: Region) -> None:
        picks = Picks(records, self.masks.at(), choices)
        self.sampling.choose(builder, logits, self.model.logit_gain, picks, self.window.device("tables"))
