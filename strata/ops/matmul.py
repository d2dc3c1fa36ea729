"""Matrix multiplication, the embedding look-up, and the packing that prepares a matrix for both.

A tile is 16 rows of a matrix. A job is the rows of the input that share one reading of it. On a GPU a run of
16 lanes takes a tile, or one of the slices that a tile's blocks are dealt into. See spirv/matmul/.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from strata.ops.builder import Activations, Interleaved, ProgramBuilder
from strata.ops.catalogue import Target, has_grid
from strata.ops.manifest import Arguments, exported
from strata.ops.program import KernelId, Region
from strata.ops.records import GROUP_ROWS, JOB_ROWS, SUBBLOCK, TILE, divide_up
from strata.ops.rowwise import SWIGLU, Gating, mix_streams, sum_splits, swiglu
from strata.ops.weights import Matrix, Slab, SlabGroup, Stack

FLOAT32_RESULTS = ("F16", "F32")  # the weight types whose results a prompt keeps in float32
_CPU_BATCH_ROWS = exported("matmul", "BATCH_ROWS")
_XMX_ROWS = exported("matmul_xmx", "ROWS")
_MIXED_STREAMS = (2, 4)  # that a work-group on matrix engines can join
_GATED_TILES = exported("matmul_fused", "WG_TILES")
_GPU_RUNS = exported("matmul", "GPU_WG_SIZE") // TILE  # in the largest work-group
_CPU_RUN_BYTES = 32 << 10  # of weights for a CPU work-item: a thread that ends early waits for one such
_HELPER_WORK_GROUPS = 8  # for each thread of a CPU beside a card
_UNIT_RUNS = 24  # that keep one Xe-core or multiprocessor busy
_UNIT_WORK_GROUPS = 3  # so many are shared out evenly enough
_LEAST_SPLIT_SUBBLOCKS = 10  # a shorter split would spend most of its time starting and writing its sums
_SLICE_BYTES = 256  # of a row; with more, the tiles that a card has begun would outgrow its cache


@dataclass(frozen=True)
class Jobs:
    """One layer's pairs of a row and a chosen expert, grouped by expert. See Job in window.h."""

    records: Region
    count: int
    rows: int  # that a record has room for
    slots: Region  # uint64 [experts]: each one's address, or 0
    chosen: int  # experts per row
    ids: Region  # uint32 [rows][chosen]: each pair's expert
    first_groups: Region | None = None  # uint32 [count]: where each job's rows start, if they are interleaved

    @property
    def experts(self) -> int:
        return self.slots.nbytes // 8


class PackShape(NamedTuple):
    """The numbers that a pack kernel takes, under their names there."""

    rows: int
    blocks: int  # in a row
    block_bytes: int
    quirks: int


def project(
    builder: ProgramBuilder, x: Activations, matrix: Matrix, *, halves: bool = False
) -> list[Activations]:
    """Multiplies the matrix by each row of x. Returns one result for each slab, all with one stride.

    `halves` says that the reader can take fp16. Results from matrix engines then have that form too, which
    saturates, and their floats are written only if something reads them. Other results have floats alone.
    """
    return _multiply(builder, x, matrix.runs, matrix.storage.at(), halves=halves)


def project_apart(
    builder: ProgramBuilder, x: Activations, matrix: Matrix, *, halves: bool = False
) -> list[Activations]:
    """Multiplies as `project` does, but into separate memory for each type, so that launches can overlap."""
    return [
        y for run in matrix.runs for y in _multiply(builder, x, [run], matrix.storage.at(), halves=halves)
    ]


def project_routed(
    builder: ProgramBuilder, x: Activations, stack: Stack, jobs: Jobs, *, halves: bool = False
) -> list[Activations]:
    """Multiplies by experts' matrices, with a row of results for each pair of a row and a chosen expert."""
    return _multiply(builder, x, stack.runs, jobs, halves=halves)


def project_gated(
    builder: ProgramBuilder,
    x: Activations,
    gate_up: Stack,
    weights: Region | Jobs,
    following: int = 0,
    gating: Gating = SWIGLU,
) -> Activations:
    """Computes activation(gate · x) * (up · x), in one launch where that is faster.

    `weights` is a dense matrix's memory, or the jobs that lead to each expert's. The next matmul will read
    `following` bytes from behind the matrix, which a card may prefetch.
    """
    run, *others = gate_up.runs
    if builder.on_matrix_engines and not others and _splits(builder, run, weights) == 1:
        y = replace(builder.new_input("hidden", run.slab.rows, _fan_out(weights)), rounded=None)
        y = replace(y, interleaved=_new_interleaved(builder, y.width, weights))
        _launch_on_engines(builder, x, y, run, weights, parts=2, gating=gating)
        return y
    fuses = not builder.prompt and _fuses_gate(builder.target.card or builder.target, gate_up, weights)
    most_slices = _GPU_RUNS // _GATED_TILES if fuses else _GPU_RUNS
    if builder.target.cpu or not fuses:
        gate, up = _multiply(builder, x, gate_up.runs, weights, following, most_slices=most_slices)
        return swiglu(builder, gate, up, gating, weights.ids if isinstance(weights, Jobs) else None)
    y = builder.new_input("hidden", run.slab.rows, _fan_out(weights))
    slices = _slices(builder.target, run, weights, most_slices)
    rows, jobs = _jobs(builder, weights, y.subblocks)
    builder.launch(
        builder.target.kernel("matmul_fused", "gated", run.slab.type.name, ROWS=_most_rows(builder, weights)),
        [y.subblocks, jobs],
        **y.forms,
        **_weight_arguments(run, weights),
        **gating.arguments,
        input=decode_form(x, run),
        live=builder.live,
        fan_out=y.fan_out // x.fan_out,
        tiles=run.slab.tiles,
        slices=slices,
        dense_rows=rows,
        following=following,
        work_group_size=TILE * _GATED_TILES * slices,
        moved=_moved(builder, x, y.fan_out, run, weights),
    )
    return y


def project_mixing(
    builder: ProgramBuilder, x: Activations, gates: Matrix, values: Activations, streams: int
) -> Activations:
    """Computes the mean over streams of sigmoid(gates · x) * values.

    On matrix engines that is one launch, which reads the values in fp16 and stores no gate.
    """
    (run,) = gates.runs
    halves = values.interleaved_groups if builder.interleaves else values.halves
    if not (halves and streams in _MIXED_STREAMS and _may_round(builder, [run])):
        (logits,) = project(builder, x, gates)
        return mix_streams(builder, values, logits, streams)
    y = builder.with_interleaved(replace(builder.new_input("mixed", values.width // streams), rounded=None))
    _launch_on_engines(builder, x, y, run, gates.storage.at(), parts=streams, streams=halves)
    return y


def embed(
    builder: ProgramBuilder,
    rows: Region,
    table: Matrix,
    output: Activations,
    gain: float = 1.0,
    *,
    images: Region | None = None,
) -> None:
    """Fills the output with `gain` times the table's row for the token of each Row record.

    The row of an image is instead the same row of `images`.
    """
    (slab,) = table.slabs
    builder.launch(
        builder.target.kernel("embed", "embed", slab.type.name),
        [builder.rows],
        output=output.floats,
        matrix=table.storage.at(),
        rows=rows,
        images=images,
        live=builder.live,
        blocks=slab.blocks,
        gain=gain,
        moved=builder.rows * (slab.row_bytes + 4 * slab.columns),
    )


def pack_kernel(target: Target, *, many: bool = False) -> KernelId:
    """Returns the kernel that tiles one matrix, or `many` of one shape. Both are in one module."""
    return target.kernel("pack", "pack_many" if many else "pack")


def pack_shape(target: Target, slab: Slab) -> PackShape:
    block_bytes = slab.packed_row_bytes // slab.blocks
    return PackShape(slab.rows, slab.blocks, block_bytes, target.packing_quirks(slab.type.name))


def job_rows(builder: ProgramBuilder) -> int:
    """Returns the most rows that share one reading of a matrix."""
    if builder.on_matrix_engines:
        return _XMX_ROWS
    if builder.rows == 1:
        return 1
    return _CPU_BATCH_ROWS if builder.target.cpu and not builder.target.card else JOB_ROWS


def decode_form(x: Activations, run: SlabGroup) -> Region | None:
    """Returns the form of its input that a matmul reads, unless it is on the matrix engines."""
    return x.floats if run.slab.type.block_weights == 1 else x.rounded


def _fuses_gate(target: Target, gate_up: Stack, weights: Region | Jobs) -> bool:
    """Whether a decode step computes gate, up and their product in one launch."""
    run, *others = gate_up.runs
    # A fused work-group that looks weights up in a grid is long, and a card shares out a few of those badly.
    work_groups = run.slab.rows // SUBBLOCK * _fan_out(weights)
    starved = has_grid(run.slab.type.name) and work_groups < _UNIT_WORK_GROUPS * target.units
    return target.trusts("matmul_fused") and not (others or starved)


def _keeps_float32(run: SlabGroup) -> bool:
    """Whether the weights are of a type whose products keep float32's accuracy on matrix engines."""
    return run.slab.type.name in ("F16", "F32")


def _may_round(builder: ProgramBuilder, runs: Sequence[SlabGroup]) -> bool:
    """Whether a matmul rounds its operands to fp16, so that fp16 around it costs little more accuracy."""
    return builder.on_matrix_engines and all(run.slab.type.name not in FLOAT32_RESULTS for run in runs)


def _multiply(
    builder: ProgramBuilder,
    x: Activations,
    runs: Sequence[SlabGroup],
    weights: Region | Jobs,
    following: int = 0,
    *,
    halves: bool = False,
    most_slices: int = _GPU_RUNS,
) -> list[Activations]:
    """Launches a matmul for each weight type. `weights` and `following` are as in `project_gated`."""
    target = builder.target
    slabs = [slab for run in runs for slab in run.slabs]
    *firsts, width = accumulate((slab.tiles * TILE for slab in slabs), initial=0)
    output = builder.new_rows("matmul", width, _fan_out(weights))
    if halves and _may_round(builder, runs):
        output = replace(builder.new_input("matmul", width, output.fan_out), rounded=None)
    for run in runs:
        part = output.columns(TILE * (run.first_tile - runs[0].first_tile), TILE * run.tiles)
        if builder.on_matrix_engines:
            if (splits := _splits(builder, run, weights)) == 1:
                x = _launch_on_engines(builder, x, part, run, weights)
            else:
                sums = builder.new_rows("sums of splits", splits * part.width)
                x = _launch_on_engines(builder, x, sums, run, weights, splits=splits)
                sum_splits(builder, part, sums)
            continue
        group_tiles, slices = _share_out(builder, run, weights, most_slices)
        work_groups = divide_up(run.tiles, group_tiles)
        if target.card and isinstance(weights, Jobs) and builder.rows <= JOB_ROWS:
            # See own_stint in matmul_cpu.h.
            group_tiles, work_groups = 0, divide_up(_HELPER_WORK_GROUPS * target.units, weights.count)
        rows, jobs = _jobs(builder, weights, work_groups)
        constants = {"ROWS": min(_most_rows(builder, weights), JOB_ROWS)}
        if target.cpu:
            constants["CARD_LAYOUT"] = target.card is not None
        builder.launch(
            target.kernel("matmul", "matmul", run.slab.type.name, **constants),
            [work_groups, jobs],
            **_weight_arguments(run, weights),
            output=part.floats,
            input=decode_form(x, run),
            live=builder.live,
            fan_out=output.fan_out // x.fan_out,
            tiles=run.tiles,
            output_stride=width,
            dense_rows=rows,
            wg_tiles=group_tiles,
            slices=slices,
            following=following if run is runs[-1] else 0,
            work_group_size=1 if target.cpu else TILE * group_tiles * slices,
            moved=_moved(builder, x, output.fan_out, run, weights),
        )
    return [output.columns(first, slab.rows) for first, slab in zip(firsts, slabs, strict=True)]


def _launch_on_engines(
    builder: ProgramBuilder,
    x: Activations,
    y: Activations,
    run: SlabGroup,
    weights: Region | Jobs,
    *,
    parts: int = 1,
    streams: Region | None = None,
    splits: int = 1,
    gating: Gating = SWIGLU,
) -> Activations:
    """Fills y on the matrix engines. Returns x with any form that was made for this, for the next to use.

    Several `parts` of the matrix are joined into one result, and several `splits` each leave their own, as
    spirv/matmul/matmul_xmx.cl describes.
    """
    first_groups = _first_groups(weights)
    if not builder.interleaves:
        source = x.floats if _keeps_float32(run) else x.halves
    elif _keeps_float32(run):
        source = _interleave(builder, x, weights, split=True).groups
    else:
        interleaved = x.interleaved
        if not interleaved or interleaved.first_groups != first_groups:
            interleaved = _interleave(builder, x, weights, split=False)
        x, source = replace(x, interleaved=interleaved), interleaved.groups
    work_groups = divide_up(run.tiles, _XMX_ROWS // TILE)
    rows, jobs = _jobs(builder, weights, work_groups * splits)
    # An interleaved input has a row for each pair, and for float32's accuracy two values for each.
    inputs = (y.fan_out if builder.interleaves else x.fan_out) * x.width
    row_bytes = (4 if _keeps_float32(run) else 2) * inputs + (2 if y.halves else 4) * y.fan_out * y.width
    row_bytes += 2 * parts * y.width if streams else 0
    builder.launch(
        builder.target.kernel("matmul_xmx", "matmul", run.slab.type.name),
        [work_groups, jobs, splits],
        **_weight_arguments(run, weights),
        floats=y.floats,
        halves=y.halves,
        interleaved=y.interleaved_groups,
        input=source,
        live=builder.live,
        first_groups=first_groups,
        fan_out=y.fan_out // x.fan_out,
        tiles=run.tiles // parts,
        output_stride=y.stride,
        dense_rows=rows,
        parts=parts,
        streams=streams,
        **gating.arguments,
        moved=_weight_bytes(builder, run, weights) + builder.rows * row_bytes,
    )
    return x


def _splits(builder: ProgramBuilder, run: SlabGroup, weights: Region | Jobs) -> int:
    """Returns among how many work-groups a matmul on matrix engines shares each sum (split-K).

    A narrow matrix, or a short prompt, would otherwise leave most of the card idle.
    """
    if isinstance(weights, Jobs):
        return 1
    work_groups = divide_up(run.tiles, _XMX_ROWS // TILE) * divide_up(builder.rows, _XMX_ROWS)
    filling = _UNIT_WORK_GROUPS * builder.target.units // work_groups
    wanted = max(1, min(filling, run.slab.columns // SUBBLOCK // _LEAST_SPLIT_SUBBLOCKS))
    return divide_up(run.slab.blocks, divide_up(run.slab.blocks, wanted))  # so that none is empty


def _interleave(
    builder: ProgramBuilder, x: Activations, weights: Region | Jobs, *, split: bool
) -> Interleaved:
    """Copies x for an Arc's matrix engines. If `split`, each float becomes an fp16 and its remainder."""
    values = 2 * x.width if split else x.width
    interleaved = _new_interleaved(builder, values, weights)
    assert interleaved
    jobs = weights if isinstance(weights, Jobs) else None
    builder.launch(
        builder.target.kernel("interleave", "interleave"),
        [_XMX_ROWS // GROUP_ROWS, jobs.count if jobs else divide_up(builder.rows, _XMX_ROWS)],
        output=interleaved.groups,
        input=x.floats if split else x.halves,
        live=builder.live,
        jobs=jobs.records if jobs else None,
        slots=jobs.slots if jobs else None,
        first_groups=interleaved.first_groups,
        fan_out=_fan_out(weights) // x.fan_out,
        subblocks=x.subblocks,
        split=split,
        moved=2 * builder.rows * values * (x.fan_out + _fan_out(weights)),
    )
    return interleaved


def _new_interleaved(builder: ProgramBuilder, width: int, weights: Region | Jobs) -> Interleaved | None:
    """Returns room for the rows of all jobs, if matmuls read that form."""
    groups = None
    if isinstance(weights, Jobs):
        pairs = builder.rows * weights.chosen
        groups = min(pairs, pairs // GROUP_ROWS + weights.experts)  # each can leave one group part full
    room = builder.new_interleaved("interleaved", width, groups)
    return Interleaved(room, _first_groups(weights)) if room else None


def _first_groups(weights: Region | Jobs) -> Region | None:
    return weights.first_groups if isinstance(weights, Jobs) else None


def _weight_arguments(run: SlabGroup, weights: Region | Jobs) -> Arguments:
    """Returns the arguments by which every matmul finds its weights."""
    layout: Arguments = {"offset": run.offset, "blocks": run.slab.blocks}
    if isinstance(weights, Jobs):
        return layout | {"matrix": None, "jobs": weights.records, "slots": weights.slots}
    return layout | {"matrix": weights.skip(run.offset), "jobs": None, "slots": None}


def _fan_out(weights: Region | Jobs) -> int:
    """Returns the rows of results for each row of the window."""
    return weights.chosen if isinstance(weights, Jobs) else 1


def _most_rows(builder: ProgramBuilder, weights: Region | Jobs) -> int:
    return weights.rows if isinstance(weights, Jobs) else job_rows(builder)


def _jobs(builder: ProgramBuilder, weights: Region | Jobs, work_groups: int) -> tuple[int, int]:
    """Returns the rows of a job, which has so many work-groups, and the number of jobs.

    A matrix too small to fill a card is read once for every few rows, mostly from its cache.
    """
    rows, units = _most_rows(builder, weights), builder.target.units
    if isinstance(weights, Jobs):
        return rows, weights.count
    if builder.on_matrix_engines:
        # Each job decodes the weights anew, which pays only on a unit that would be idle.
        while rows > _XMX_ROWS // 4 and work_groups * divide_up(builder.rows, rows // 2) <= units:
            rows //= 2
    elif not (builder.prompt or builder.target.cpu):
        while rows > 1 and work_groups * (JOB_ROWS // rows) < _UNIT_WORK_GROUPS * units:
            rows //= 2
    return rows, divide_up(builder.rows, rows)


def _moved(
    builder: ProgramBuilder, x: Activations, fan_out: int, run: SlabGroup, weights: Region | Jobs
) -> int:
    """Returns a launch's bytes for the profile: inputs, results and weights."""
    row_bytes = 2 * x.fan_out * x.width + 4 * fan_out * run.tiles * TILE
    return _weight_bytes(builder, run, weights) + builder.rows * row_bytes


def _weight_bytes(builder: ProgramBuilder, run: SlabGroup, weights: Region | Jobs) -> int:
    """Returns the bytes of the matrix, or of as many experts' as could be chosen."""
    matrices = min(builder.rows * weights.chosen, weights.experts) if isinstance(weights, Jobs) else 1
    return matrices * run.nbytes


def _share_out(
    builder: ProgramBuilder, run: SlabGroup, weights: Region | Jobs, most_slices: int
) -> tuple[int, int]:
    """Returns the tiles of a work-group, and the slices that a tile's blocks are dealt into."""
    target = builder.target
    if target.cpu:
        slices = _slices(target.card, run, weights, most_slices) if target.card else 1
        return max(1, _CPU_RUN_BYTES // (TILE * run.slab.row_bytes)), slices
    slices = min(2, run.slab.blocks) if builder.prompt else _slices(target, run, weights, most_slices)
    # With fewer runs in a work-group, local memory would hold an A770 below full occupancy.
    tiles = divide_up(_GPU_RUNS // 2, slices)
    if slices < _GPU_RUNS // 2 and tiles * slices % 2:
        tiles += 1  # an odd number of runs would leave half of a 32-wide sub-group idle
    return tiles, slices


def _slices(card: Target, run: SlabGroup, weights: Region | Jobs, most: int) -> int:
    """Returns how many runs share a tile's blocks in a GPU's decode (split-K), up to `most`.

    Slices fix the order of a sum, so their number must not depend on the window's rows.
    """
    blocks = run.slab.blocks
    filling = divide_up(_UNIT_RUNS * card.units, run.tiles * _fan_out(weights))
    wanted = min(most, max(filling, divide_up(run.slab.row_bytes, _SLICE_BYTES)))
    for count in (wanted, wanted + 1, wanted - 1):
        if 1 < count <= most and blocks % count == 0:
            return count  # equal slices end together
    return divide_up(blocks, divide_up(blocks, wanted))
