// Computes activation(gate * input) * (up * input), stored as the next matmul's input. The matrix is `tiles` tiles
// of gate and as many of up, and a work-group takes two of each, which make one sub-block.
// Grid: (sub-blocks, jobs).
#define WHOLE_TILE
#define WG_TILES 4
#define ROWS CONSTANT(0, 1)  // 1 or JOB_ROWS
#include "common/gating.h"
#include "jobs.h"
#include "matmul_gpu.h"

// Multiplies as `matmul` does, and then joins gate and up.
// `following` counts the bytes after the matrix that the next launch will read.
KERNEL void gated(FORMS, MATMUL_READS(uint), GATING_POINTERS, MATMUL_NUMBERS, uint slices, uint dense_rows,
                  uint following, uint activation) {
    local Workspace space;
    Held held[DEPTH];
    allow_registers(96);
    Slice slice = own_slice(blocks, WG_TILES, slices);
    uint tile = slice.place / 2 * tiles + 2 * GRID(0) + slice.place % 2;
    slice.tile = tile_of(matrix, tile, blocks);
    if (ROWS > 1 && !jobs && GRID(1) * dense_rows >= *live) return;
    // As in `matmul`, a dense matrix's first weights are asked for before the input exists.
    if (jobs) fetch_tables(slots);
    else begin_slice(held, slice);
    await_inputs();

    JobRows job;
    if (!take_job(&job, &matrix, live, jobs, slots, offset, job_size(ROWS, jobs, dense_rows), ROWS > 1)) return;
    slice.tile = tile_of(matrix, tile, blocks);
    if (jobs) begin_slice(held, slice);
    multiply_job(&space, held, slice, job, input, fan_out, true);
    fetch_following(tile_of(matrix, 2 * tiles, blocks), following);
    wg_sync();
    if (LOCAL_ID >= JOB_ROWS * SUBBLOCK_LANES) return;
    uint r = SMALLER(LOCAL_ID / SUBBLOCK_LANES, job.count - 1);
    Vec gate = total_of(space.partials[r], slices, LOCAL_ID % SUBBLOCK_LANES);
    Vec up = total_of(space.partials[r], slices, LOCAL_ID % SUBBLOCK_LANES + SUBBLOCK_LANES);
    if (gate_biases) {
        uint at = vec_of(job.record->expert * GRID_SIZE(0) + GRID(0), 0);
        gate += CONST_VECS(gate_biases)[at], up += CONST_VECS(up_biases)[at];
    }
    uint subblock = output_row(job, r) * GRID_SIZE(0) + GRID(0);
    store_subblock(floats, rounded, halves, subblock, LOCAL_ID / SUBBLOCK_LANES < job.count,
                   (Share){{gated_unit(gate, up, activation, true)}});
}

EXPORT(WG_TILES)
