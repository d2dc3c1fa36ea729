// output = matrix * input, for a dense matrix or for each row's experts. Grid: (tiles, jobs).
//
// Dense: job j is rows j * DENSE_ROWS onwards. Routed: `jobs` is set, and the matrix lies
// `offset` bytes into the slot that `slots` gives for the job's expert; an expert with no slot is
// left for a later launch. A pair's output row is the pair, and its input row is pair / fan_out.
#define WHOLE_TILE
#define ROWS CONSTANT(0, 1)  // 1 or JOB_ROWS
#include "window.h"
#ifdef CPU
#include "product_cpu.h"
#define DENSE_ROWS (ROWS == 1 ? 1 : BATCH_ROWS)
#else
#include "multiply_gpu.h"
#define DENSE_ROWS ROWS
#endif

#define BLOCK_INPUT (BLOCK_SPANS * SPAN_INPUT)
// Rows past the count repeat the last.
#define INPUT_START(r) (OUTPUT_ROW(SMALLER(r, count - 1)) / fan_out * blocks * BLOCK_INPUT)

KERNEL void product(global float *restrict output, global const uchar *restrict matrix,
                    global const uint *restrict input, global const uint *restrict live,
                    global const Job *restrict jobs, global const ulong *restrict slots,
                    uint offset, uint fan_out, uint tiles, uint blocks, uint output_stride,
                    uint team_tiles, uint slices) {
    global const Job *job = jobs ? job_at(jobs, GRID(1), DENSE_ROWS) : 0;
    uint count = rows_of_job(&matrix, job, slots, offset, live, DENSE_ROWS);
    if (!count) return;
#define OUTPUT_ROW(r) (job ? job->pairs[r] : GRID(1) * DENSE_ROWS + (r))

#ifdef CPU
    uint starts[BATCH_ROWS];
    ROLLED for (uint r = 0; r < divide_up(count, GROUP) * GROUP; r++) starts[r] = INPUT_START(r);

    for (uint tile = GRID(0) * team_tiles; tile < SMALLER(tiles, (GRID(0) + 1) * team_tiles); tile++) {
        global const uchar *bytes = tile_of(matrix, tile, blocks);
        Real sums[BATCH_ROWS];
        if (ROWS == 1 || count == 1) sums[0] = tile_times_row(bytes, blocks, input + starts[0]);
        else tile_times_rows(sums, bytes, blocks, input, starts, count);
        ROLLED for (uint r = 0; r < (ROWS == 1 ? 1 : count); r++)
            AS_VECS(output + (ulong)OUTPUT_ROW(r) * output_stride)[tile] = sums[r];
    }
#else
#define MULTIPLY(b)                                                                                \
    multiply_block(sums, block_of(bytes, blocks, b, lane), input + (b) * BLOCK_INPUT, starts, count)
    uint starts[JOB_ROWS];
    EACH(r, JOB_ROWS, ROWS) starts[r] = INPUT_START(r);
    Real sums[JOB_ROWS];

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
                UNROLL for (uint i = 0; i < DEPTH; i++) MULTIPLY(b + i * slices);
        }
        ROLLED for (; b < blocks; b += slices) MULTIPLY(b);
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
