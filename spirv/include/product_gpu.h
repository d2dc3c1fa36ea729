// A team's share of a product on a GPU. A lane owns a row of the matrix, and `slices` runs of 16 lanes
// share a tile's blocks.
#pragma once
#include "multiply_gpu.h"
#include "partials.h"

// Small blocks are unrolled to keep as many loads in flight as one large block does.
#define SMALL_DEPTH (BLOCK_WORDS <= 4 ? 5 : BLOCK_WORDS <= 8 ? 4 : BLOCK_WORDS <= 2 * IN_FLIGHT ? 2 : 1)
#define DEPTH (BLOCK_SPANS > 2 ? 1 : SMALL_DEPTH)

// The runs that share a tile ask for all of it.
INLINE void fetch_tile(global const uchar *tile, uint blocks, uint slices) {
    fetch_shared(tile, blocks * (TILE * BLOCK_BYTES), RUN % slices * TILE + RUN_LANE, slices * TILE);
}

// The first team asks for the tables on the way to an expert's weights.
INLINE void fetch_tables(global const ulong *slots) {
    if (GRID(0) || GRID(1)) return;
    fetch_shared(slots, 8 * MAX_EXPERTS, MEMBER, get_local_size(0));
#if defined(GRID_TYPE) && defined(PTX)
    fetch_shared(grid, sizeof(grid), MEMBER, get_local_size(0));
#endif
}

// A job's teams ask for the bytes from `start` on that the next launch will read.
INLINE void fetch_following(global const uchar *start, uint nbytes) {
    fetch_shared(start, nbytes, GRID(0) * get_local_size(0) + MEMBER, GRID_SIZE(0) * get_local_size(0));
}

// `starts` are where the job's rows begin in `input`.
INLINE void multiply_slice(local Partials partials, global const uchar *tile, uint blocks, uint slices,
                           global const uint *input, uint *starts, uint count) {
#define MULTIPLY(b)                                                                                \
    multiply_block(sums, block_of(tile, blocks, b, RUN_LANE), input + (b) * BLOCK_INPUT, starts, count)
    Real sums[JOB_ROWS] = {0};
    uint b = RUN % slices;
    if ((DEPTH > 1) & (ROWS == 1)) {
        ROLLED for (; b + (DEPTH - 1) * slices < blocks; b += DEPTH * slices)
            UNROLL for (uint i = 0; i < DEPTH; i++) MULTIPLY(b + i * slices);
    }
    ROLLED for (; b < blocks; b += slices) MULTIPLY(b);
    EACH_ROW(r, count) partials[r][MEMBER] = sums[r];
}
