"""The mixers of a gated residual, which has several streams."""

from dataclasses import dataclass
from functools import partial

from strata.ops.products import job_rows, project
from strata.ops.records import SPAN, TILE, divide_up
from strata.ops.rowwise import Branch, add, branch_numbers, branch_pointers, mix_streams, norm, silu
from strata.ops.step import Rows, Step
from strata.ops.weights import Matrix, Vector

# As in spirv/mixer_fused.cl.
_PIECE_SPANS = 16
_TEAM_TILES = 4
_MAX_STREAMS = 8
_MAX_WIDTH = 4096
_MAX_RANK = 512


@dataclass(frozen=True)
class Mixer:
    streams: int
    weights: Vector  # of the norm
    epsilon: float
    down: Matrix  # and inject, if there is one
    up: Matrix

    def __call__(self, step: Step, residual: Rows, pending: Branch | None) -> tuple[Rows, Rows | None]:
        """Adds `pending` to the residual. Returns a block's input, and `inject` for the block's branch."""
        fits = self.streams <= _MAX_STREAMS and self.down.slabs[0].rows <= _MAX_RANK
        fits &= residual.width <= self.streams * _MAX_WIDTH
        if fits and not step.prompt and step.target.trusts("mixer_fused"):
            return self._fused(step, residual, pending)
        normed = norm(step, residual, self.weights, self.epsilon, pending, self.streams)
        low, *inject = project(step, normed, self.down)
        (gates,) = project(step, silu(step, low, 1 / self.streams), self.up)
        return mix_streams(step, normed, gates, self.streams), inject[0] if inject else None

    def _fused(self, step: Step, residual: Rows, pending: Branch | None) -> tuple[Rows, Rows | None]:
        spans, rank, stride = residual.spans // self.streams, self.down.slabs[0].rows, self.down.tiles * TILE
        pieces = divide_up(spans, _PIECE_SPANS)
        rows, slices = job_rows(step), _MAX_STREAMS // self.streams
        constants = rows, self.streams, spans, rank, slices, divide_up(rank // SPAN, slices)
        if rows > 1 and pending and (pending.shares or pending.shared):
            add(step, residual, pending)
            pending = None
        sums = step.scratch("mixer sums", 4 * step.rows * self.streams * pieces * stride)
        squares = step.scratch("mixer squares", 4 * step.rows * self.streams * pieces)
        common = [self.weights.storage.at(), *branch_pointers(pending), step.live]
        for run in self.down.runs:
            step.launch(
                step.target.kernel("mixer_fused", "lower", *constants, weights=run.slab.type.name),
                [divide_up(run.tiles, _TEAM_TILES), pieces, self.streams],
                [sums.skip(4 * TILE * run.first_tile), None if run.first_tile else squares],
                [self.down.storage.at(run.offset, run.nbytes), residual.floats, *common],
                *(run.tiles, stride, *branch_numbers(pending)),
            )
        x, low = step.new_input("mixed", spans * SPAN), step.new_rows("mixer low", stride)
        up = partial(step.target.kernel, "mixer_fused", weights=self.up.slabs[0].type.name)
        if rows > 1:
            reads = [sums, squares, step.live]
            step.launch(up("join", *constants), [step.rows], [low.floats], reads, stride, self.epsilon)
        step.launch(
            up("raise", *constants),
            [spans],
            [*x.forms, residual.floats, low.floats],
            [self.up.storage.at(), sums, squares, *common],
            *(stride, self.epsilon, *branch_numbers(pending)),
        )
        return x, low.columns(rank, self.streams) if stride > rank else None
