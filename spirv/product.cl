// output = matrix * input, for a dense matrix or for each row's experts. Grid: (tiles, jobs).
//
// Dense: job j is rows j * ROWS onwards of `matrix`. Routed: `jobs` is set, and the matrix lies
// `offset` bytes into the slot that `slots` gives for the job's expert; an expert with no slot is
// left for a later launch. A pair's output row is the pair, and its input row is pair / fan_out.
#define WHOLE_TILE
#include "multiply.h"

#define MULTIPLY(b, lane, starts, count)                                                           \
    multiply_block(sums, block_of(bytes, blocks, b, lane), input + (b) * BLOCK_INPUT, starts, count)

#ifdef CPU
// Rows whose sums fit in registers together.
#define WIDE (HAS_AVX512 ? 8 : 4)

// `count` must be a constant: a branch for each row would halve the width of the instructions.
INLINE void multiply_tile(Real *sums, global const uchar *bytes, uint blocks, global const uint *input,
                          uint *starts, uint count) {
    EACH_ROW(r, count) sums[r] = 0;
    ROLLED for (uint b = 0; b < blocks; b++) MULTIPLY(b, 0, starts, count);
}
#endif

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
#define INPUT_START(r) (OUTPUT_ROW(r) / fan_out * blocks * BLOCK_INPUT)
    uint starts[JOB_ROWS];
    Real sums[JOB_ROWS];

#ifdef CPU
    // A work-item streams through its tiles, 16 rows of the matrix to a vector.
    for (uint first = 0, taken; first < count; first += taken) {
        taken = ROWS > 1 && count - first > WIDE / 2 ? SMALLER(count - first, WIDE) : 1;
        EACH_ROW(r, WIDE) starts[r] = INPUT_START(first + SMALLER(r, taken - 1));
        for (uint tile = GRID(0) * team_tiles; tile < SMALLER(tiles, (GRID(0) + 1) * team_tiles); tile++) {
#define STORE(r) AS_VECS(output + (ulong)OUTPUT_ROW(first + r) * output_stride)[tile] = sums[r]
            if (taken == 1) {
                multiply_tile(sums, tile_of(matrix, tile, blocks), blocks, input, starts, 1);
                STORE(0);
            } else {
                multiply_tile(sums, tile_of(matrix, tile, blocks), blocks, input, starts, WIDE);
                EACH(r, JOB_ROWS, WIDE) if (r < taken) STORE(r);
            }
        }
    }
#else
    // A lane owns a row of the matrix, and `slices` runs of 16 lanes share a tile's blocks.
    local float partial[JOB_ROWS][GPU_TEAM];
    uint lane = RUN_LANE, slice = RUN % slices, tile = GRID(0) * team_tiles + RUN / slices;
    global const uchar *bytes = tile_of(matrix, tile, blocks);
    EACH_ROW(r, count) starts[r] = INPUT_START(r);
    EACH(r, JOB_ROWS, ROWS) sums[r] = 0;
    if (tile < tiles) {
        // Small blocks are unrolled to keep as many loads in flight as one large block does.
        enum { DEPTH = BLOCK_WORDS <= 8 ? 4 : 1 };
        uint b = slice;
        if (DEPTH > 1 && ROWS == 1) {
            ROLLED for (; b + (DEPTH - 1) * slices < blocks; b += DEPTH * slices)
                UNROLL for (uint i = 0; i < DEPTH; i++) MULTIPLY(b + i * slices, lane, starts, count);
        }
        ROLLED for (; b < blocks; b += slices) MULTIPLY(b, lane, starts, count);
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
