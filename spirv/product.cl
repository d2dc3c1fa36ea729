// output = matrix * input, for a dense matrix or for each row's experts. Grid: (tiles, jobs).
//
// Dense: job j is rows j * ROWS onwards of `matrix`. Routed: `jobs` is set, and the matrix lies
// `offset` bytes into the slot that `slots` gives for the job's expert; an expert with no slot is
// left for a later launch. A pair's output row is the pair, and its input row is pair / fan_out.
#define WHOLE_TILE
#include "multiply.h"

KERNEL void product(global float *restrict output, global const uchar *restrict matrix,
                    global const uint *restrict input, global const uint *restrict live,
                    global const Job *restrict jobs, global const ulong *restrict slots,
                    uint offset, uint fan_out, uint tiles, uint blocks, uint output_stride,
                    uint team_tiles, uint slices) {
    uint count, first_row = GRID(1) * ROWS;
    if (jobs) {
        count = jobs[GRID(1)].count;
        if (!count) return;
        ulong slot = slots[jobs[GRID(1)].expert];
        if (!slot) return;
        matrix = (global const uchar *)(slot + offset);
    } else {
        if (first_row >= *live) return;
        count = SMALLER(*live - first_row, ROWS);
    }
#define OUTPUT_ROW(r) (jobs ? jobs[GRID(1)].pairs[r] : first_row + (r))
#define MULTIPLY(b, lane, rows)                                                                    \
    multiply_block(sums, block_of(bytes, blocks, b, lane), input + (b) * BLOCK_INPUT, starts, rows)
    uint starts[JOB_ROWS];
    EACH(r, JOB_ROWS, ROWS) starts[r] = OUTPUT_ROW(SMALLER(r, count - 1)) / fan_out * blocks * BLOCK_INPUT;
    Real sums[JOB_ROWS];

#ifdef CPU
    // A work-item streams through its tiles, 16 rows of the matrix to a vector.
    for (uint tile = GRID(0) * team_tiles; tile < SMALLER(tiles, (GRID(0) + 1) * team_tiles); tile++) {
        global const uchar *bytes = tile_of(matrix, tile, blocks);
        EACH(r, JOB_ROWS, ROWS) sums[r] = 0;
        // Rows are padded to a constant: a branch for each would halve the width of the instructions.
#define MULTIPLY_TILE(rows) ROLLED for (uint b = 0; b < blocks; b++) MULTIPLY(b, 0, rows)
        if (ROWS == 1 || count == 1) MULTIPLY_TILE(1);
        else if (count == 2) MULTIPLY_TILE(2);
        else if (count <= 4) MULTIPLY_TILE(4);
        else MULTIPLY_TILE(JOB_ROWS);
        EACH_ROW(r, count) AS_VECS(output + (ulong)OUTPUT_ROW(r) * output_stride)[tile] = sums[r];
    }
#else
    // A lane owns a row of the matrix, and `slices` runs of 16 lanes share a tile's blocks.
    local float partial[JOB_ROWS][GPU_TEAM];
    uint lane = RUN_LANE, slice = RUN % slices, tile = GRID(0) * team_tiles + RUN / slices;
    global const uchar *bytes = tile_of(matrix, tile, blocks);
    EACH(r, JOB_ROWS, ROWS) sums[r] = 0;
    if (tile < tiles) {
        // Small blocks are unrolled to keep as many loads in flight as one large block does.
        enum { DEPTH = BLOCK_WORDS <= 8 ? 4 : 1 };
        uint b = slice;
        if (DEPTH > 1 && ROWS == 1) {
            ROLLED for (; b + (DEPTH - 1) * slices < blocks; b += DEPTH * slices)
                UNROLL for (uint i = 0; i < DEPTH; i++) MULTIPLY(b + i * slices, lane, count);
        }
        ROLLED for (; b < blocks; b += slices) MULTIPLY(b, lane, count);
    }
    EACH_ROW(r, count) partial[r][MEMBER] = sums[r];
    team_sync();
    if (tile >= tiles) return;
    for (uint r = slice; r < count; r += slices) {
        float sum = 0;
        for (uint s = 0; s < slices; s++) sum += partial[r][MEMBER + (s - slice) * TILE];
        output[(ulong)OUTPUT_ROW(r) * output_stride + tile * TILE + lane] = sum;
    }
#endif
}
