"""Matrix products, the embedding look-up, and the packing that prepares a matrix for both."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from strata.ops.catalogue import Target, has_grid
from strata.ops.program import KernelId, Region
from strata.ops.records import JOB_ROWS, SPAN, TILE, divide_up
from strata.ops.rowwise import swiglu
from strata.ops.step import Rows, Step
from strata.ops.weights import Matrix, Run, Slab, Stack

# Weights that a CPU work-item streams: long enough for the prefetcher, short enough to share out.
_CPU_RUN_BYTES = 128 << 10
_CPU_BATCH_ROWS = 64  # BATCH_ROWS in product_cpu.h
_XMX_ROWS = 128  # ROWS in product_xmx.cl
_GPU_RUNS = 16  # runs of TILE lanes in the largest team
_UNIT_RUNS = 24  # that keep one Xe-core or multiprocessor busy
_UNIT_TEAMS = 3  # so many are shared out evenly enough
_SLICE_BYTES = 256  # of a row; with more, the tiles that a card has begun would outgrow its cache
_GATED_TILES = 4  # of a team in product_fused.cl


@dataclass(frozen=True)
class Jobs:
    """The routed work of one layer; see Job in window.h."""

    records: Region
    count: int
    rows: int  # that a record has room for
    slots: Region
    chosen: int  # experts per row


def project(step: Step, x: Rows, matrix: Matrix) -> list[Rows]:
    """One result for each slab of the matrix, all with one stride."""
    return _multiply(step, x, matrix.runs, matrix.storage.at())


def project_apart(step: Step, x: Rows, matrix: Matrix) -> list[Rows]:
    """Like `project`, but each type's results have memory of their own, so that the launches can overlap."""
    return [y for run in matrix.runs for y in _multiply(step, x, [run], matrix.storage.at())]


def project_routed(step: Step, x: Rows, stack: Stack, jobs: Jobs) -> list[Rows]:
    """Like `project`, with a row of results for each pair of a window row and a chosen expert."""
    return _multiply(step, x, stack.runs, jobs)


def project_gated(step: Step, x: Rows, gate_up: Stack, place: Region | Jobs, following: int = 0) -> Rows:
    """silu(gate · x) * (up · x). The next product will read `following` bytes from behind the matrix."""
    run, *others = gate_up.runs
    # A fused team is long where it looks weights up in a grid, and a card shares out a few of those badly.
    teams = run.slab.rows // SPAN * _fan_out(place)
    starved = has_grid(run.slab.type.name) and teams < _UNIT_TEAMS * step.target.units
    if others or starved or step.prompt or not step.target.trusts("product_fused"):
        return swiglu(step, *_multiply(step, x, gate_up.runs, place, following))
    y = step.new_input("hidden", run.slab.rows, _fan_out(place))
    slices = _slices(step, run, place, _GPU_RUNS // _GATED_TILES)
    rows, jobs = _jobs(step, place, y.spans)
    step.launch(
        step.target.kernel("product_fused", "gated", _most_rows(step, place), weights=run.slab.type.name),
        [y.spans, jobs],
        y.forms,
        _reads(step, decode_form(x, run), run, place),
        *(run.offset, y.fan_out // x.fan_out, run.slab.tiles, run.slab.blocks, slices, rows, following),
        team=TILE * _GATED_TILES * slices,
        moved=_moved(step, x, y.fan_out, run, place),
    )
    return y


def embed(step: Step, rows: Region, table: Matrix, output: Rows, gain: float = 1.0) -> None:
    (slab,) = table.slabs
    kernel = step.target.kernel("embed", "embed", weights=slab.type.name)
    step.launch(
        kernel,
        [step.rows],
        [output.floats],
        [table.storage.at(), rows, step.live],
        slab.blocks,
        gain,
        moved=step.rows * (slab.row_bytes + 4 * slab.columns),
    )


def pack_kernel(target: Target, *, many: bool = False) -> KernelId:
    """Both are in one module."""
    return replace(target.kernel("pack", "pack_many" if many else "pack"), indirect=many)


def pack_numbers(target: Target, slab: Slab) -> tuple[int, ...]:
    """A pack kernel's arguments after its two pointers."""
    return slab.rows, slab.blocks, slab.row_bytes // slab.blocks // 2, target.packing_quirks(slab.type.name)


def job_rows(step: Step) -> int:
    """The most rows that share one reading of a matrix."""
    if _on_matrix_engines(step):
        return _XMX_ROWS
    return 1 if step.rows == 1 else _CPU_BATCH_ROWS if step.target.cpu else JOB_ROWS


def _on_matrix_engines(step: Step) -> bool:
    return step.prompt and step.target.trusts("product_xmx")


def _multiply(
    step: Step, x: Rows, runs: Sequence[Run], place: Region | Jobs, following: int = 0
) -> list[Rows]:
    """`place` is a dense matrix's memory, or the jobs that lead to each expert's."""
    slabs = [slab for run in runs for slab in run.slabs]
    *firsts, width = accumulate((slab.tiles * TILE for slab in slabs), initial=0)
    output = step.new_rows("product", width, _fan_out(place))
    for run in runs:
        weights = run.slab.type.name
        numbers = [run.offset, output.fan_out // x.fan_out, run.tiles, run.slab.blocks, width]
        team_tiles, slices = _share_out(step, run, place)
        rows, jobs = _jobs(step, place, teams := divide_up(run.tiles, team_tiles))
        if _on_matrix_engines(step):
            kernel = step.target.kernel("product_xmx", "product", weights=weights)
            values, team = x.floats if weights in ("F16", "F32") else x.halves, None
            numbers += [rows]
        else:
            constants = [min(_most_rows(step, place), JOB_ROWS), *[1] * step.target.beside_card]
            kernel = step.target.kernel("product", "product", *constants, weights=weights)
            values, team = decode_form(x, run), 1 if step.target.cpu else TILE * team_tiles * slices
            numbers += [team_tiles, slices, rows, following if run is runs[-1] else 0]
        step.launch(
            kernel,
            [teams, jobs],
            [output.floats.skip(4 * TILE * (run.first_tile - runs[0].first_tile))],
            _reads(step, values, run, place),
            *numbers,
            team=team,
            moved=_moved(step, x, output.fan_out, run, place),
        )
    return [output.columns(first, slab.rows) for first, slab in zip(firsts, slabs, strict=True)]


def _fan_out(place: Region | Jobs) -> int:
    return place.chosen if isinstance(place, Jobs) else 1


def _most_rows(step: Step, place: Region | Jobs) -> int:
    return place.rows if isinstance(place, Jobs) else job_rows(step)


def _jobs(step: Step, place: Region | Jobs, teams: int) -> tuple[int, int]:
    """The rows of a job, which has so many teams, and the number of jobs.

    A matrix too small to fill a card is read once for every few rows, mostly from its cache.
    """
    rows = _most_rows(step, place)
    if isinstance(place, Jobs):
        return rows, place.count
    if _on_matrix_engines(step):
        # Each job decodes the weights anew, which pays only on a unit that would be idle.
        while rows > _XMX_ROWS // 4 and teams * divide_up(step.rows, rows // 2) <= step.target.units:
            rows //= 2
    elif not (step.prompt or step.target.cpu):
        while rows > 1 and teams * (JOB_ROWS // rows) < _UNIT_TEAMS * step.target.units:
            rows //= 2
    return rows, divide_up(step.rows, rows)


def decode_form(x: Rows, run: Run) -> Region | None:
    """What a product reads of its input, unless it is on the matrix engines."""
    return x.floats if run.slab.type.block_weights == 1 else x.rounded


def _reads(step: Step, values: Region | None, run: Run, place: Region | Jobs) -> list[Region | None]:
    """PRODUCT_READS in spirv/include/jobs.h."""
    if isinstance(place, Jobs):
        return [None, values, step.live, place.records, place.slots]
    return [place.skip(run.offset), values, step.live, None, None]


def _moved(step: Step, x: Rows, fan_out: int, run: Run, place: Region | Jobs) -> int:
    """Each matrix once, if no two pairs need share an expert, and the inputs and results."""
    matrices = min(step.rows * fan_out, place.slots.nbytes // 8) if isinstance(place, Jobs) else 1
    return matrices * run.nbytes + step.rows * (2 * x.fan_out * x.width + 4 * fan_out * run.tiles * TILE)


def _share_out(step: Step, run: Run, place: Region | Jobs) -> tuple[int, int]:
    """Tiles per team, and the slices that a tile's blocks are dealt into."""
    if step.target.cpu:
        return max(1, _CPU_RUN_BYTES // (TILE * run.slab.row_bytes)), 1
    if _on_matrix_engines(step):
        return _XMX_ROWS // TILE, 1
    slices = min(2, run.slab.blocks) if step.prompt else _slices(step, run, place, _GPU_RUNS)
    tiles = max(1, _GPU_RUNS // 2 // slices)
    # An odd number of runs would leave half of a 32-wide sub-group idle.
    return tiles + (tiles * slices % 2 if slices < _GPU_RUNS // 2 else 0), slices


def _slices(step: Step, run: Run, place: Region | Jobs, most: int) -> int:
    """They fix the order of a sum, so they must not depend on the window's rows."""
    filling = divide_up(_UNIT_RUNS * step.target.units, run.tiles * _fan_out(place))
    blocks, wanted = run.slab.blocks, min(most, max(filling, divide_up(run.slab.row_bytes, _SLICE_BYTES)))
    # Equal slices end together.
    near = (count for count in (wanted, wanted + 1, wanted - 1) if 1 < count <= most and blocks % count == 0)
    return next(near, divide_up(blocks, divide_up(blocks, wanted)))
