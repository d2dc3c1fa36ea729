// output = matrix * input, for a dense matrix or for each row's experts. Grid: (groups of tiles, jobs).
#define WHOLE_TILE
#define ROWS CONSTANT(0, 1)  // 1 or JOB_ROWS
#include "jobs.h"
#ifdef CPU
#include "product_cpu.h"
#else
#include "product_gpu.h"
#endif

KERNEL void product(global float *restrict output, PRODUCT_READS(uint), PRODUCT_NUMBERS, uint output_stride,
                    uint team_tiles, uint slices, uint dense_rows, uint following) {
#ifdef CPU
    TAKE_JOB(ROWS == 1 ? 1 : BATCH_ROWS);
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
    RUN_JOB(team_tiles, GRID(0) * team_tiles + slice.place, tile < tiles);
    fetch_following(tile_of(matrix, tiles, blocks), following);
    team_sync();
    ROLLED for (uint r = slice.first * 4 + RUN_LANE / 4; tile < tiles && r < count; r += 4 * slices)
        AS_VECS(output + (ulong)OUTPUT_ROW(r) * output_stride)[tile * 4 + RUN_LANE % 4] =
            total_of(partials[r], slices, slice.place * 4 + RUN_LANE % 4);
#endif
}
