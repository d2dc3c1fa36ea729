"""Matrix products, the embedding look-up, and the packing that prepares a matrix for both."""

from dataclasses import dataclass
from itertools import accumulate, groupby

from strata.ops.catalogue import PACKING_QUIRKS, Target
from strata.ops.program import KernelId, Region
from strata.ops.records import JOB_ROWS, TILE, divide_up
from strata.ops.step import Rows, Step
from strata.ops.weights import Matrix, Slab, Stack

# Weights that a CPU work-item streams: long enough for the prefetcher, short enough to share out.
_CPU_RUN_BYTES = 128 << 10
_CPU_BATCH_ROWS = 64  # BATCH_ROWS in product_cpu.h
_XMX_ROWS = 128  # ROWS in product_xmx.cl
_GPU_RUNS = 16  # runs of TILE lanes in the largest team


@dataclass(frozen=True)
class Jobs:
    """The routed work of one layer; see Job in window.h."""

    records: Region
    count: int
    slots: Region
    chosen: int  # experts per row


def project(step: Step, x: Rows, matrix: Matrix) -> list[Rows]:
    """One result for each slab of the matrix."""
    return _multiply(step, x, matrix, matrix.storage.at(), None)


def project_routed(step: Step, x: Rows, stack: Stack, jobs: Jobs) -> list[Rows]:
    """Like `project`, with a row of results for each pair of a window row and a chosen expert."""
    return _multiply(step, x, stack, None, jobs)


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


def pack_kernel(target: Target) -> KernelId:
    return target.kernel("pack", "pack")


def pack_numbers(slab: Slab) -> tuple[int, ...]:
    """The pack kernel's arguments after its two pointers."""
    return slab.rows, slab.blocks, slab.row_bytes // slab.blocks // 2, PACKING_QUIRKS.get(slab.type.name, 0)


def job_rows(step: Step) -> int:
    """The most rows that share one reading of a matrix."""
    if _on_matrix_engines(step):
        return _XMX_ROWS
    return 1 if step.rows == 1 else _CPU_BATCH_ROWS if step.target.cpu else JOB_ROWS


def _on_matrix_engines(step: Step) -> bool:
    return step.prompt and step.target.trusts("product_xmx")


def _multiply(step: Step, x: Rows, stack: Stack, memory: Region | None, jobs: Jobs | None) -> list[Rows]:
    *firsts, width = accumulate((slab.tiles * TILE for slab in stack.slabs), initial=0)
    output = step.new_rows("product", width, jobs.chosen if jobs else 1)
    job_count = jobs.count if jobs else divide_up(step.rows, job_rows(step))

    for _, run in groupby(enumerate(stack.slabs), key=lambda entry: entry[1].type):
        indices, slabs = zip(*run, strict=True)
        slab, offset, tiles = slabs[0], stack.offsets[indices[0]], sum(slab.tiles for slab in slabs)
        numbers = [offset, output.fan_out // x.fan_out, tiles, slab.blocks, width]
        if _on_matrix_engines(step):
            kernel = step.target.kernel("product_xmx", "product", weights=slab.type.name)
            values, team_tiles, team = x.halves, _XMX_ROWS // TILE, None
        else:
            kernel = step.target.kernel(
                "product", "product", min(job_rows(step), JOB_ROWS), weights=slab.type.name
            )
            team_tiles, slices = _share_out(step, slab)
            values = x.floats if slab.type.block_weights == 1 else x.rounded
            team = 1 if step.target.cpu else TILE * team_tiles * slices
            numbers += [team_tiles, slices]
        step.launch(
            kernel,
            [divide_up(tiles, team_tiles), job_count],
            [output.floats.skip(4 * firsts[indices[0]])],
            [
                memory.skip(offset) if memory else None,
                values,
                step.live,
                jobs.records if jobs else None,
                jobs.slots if jobs else None,
            ],
            *numbers,
            team=team,
        )
    return [output.columns(first, slab.rows) for first, slab in zip(firsts, stack.slabs, strict=True)]


def _share_out(step: Step, slab: Slab) -> tuple[int, int]:
    """Tiles per team, and the slices that a tile's blocks are dealt into.

    Slices fix the order of a sum, so in decode they must not depend on the window's rows.
    """
    if step.target.cpu:
        return max(1, _CPU_RUN_BYTES // (TILE * slab.row_bytes)), 1
    if step.prompt:
        slices = 2 if slab.blocks > 1 else 1
    else:
        slices = divide_up(slab.blocks, divide_up(slab.blocks, _GPU_RUNS))
    return max(1, _GPU_RUNS // 2 // slices), slices
