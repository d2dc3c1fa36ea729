// A team's share of a product on a GPU. A lane owns a row of the matrix, and `slices` runs of 16 lanes
// share a tile's blocks.
#pragma once
#include "jobs.h"
#include "multiply_gpu.h"
#include "partials.h"

// Small blocks are unrolled to keep as many loads in flight as one large block does.
#define SMALL_DEPTH (BLOCK_WORDS <= 4 ? 5 : BLOCK_WORDS <= 8 ? 4 : BLOCK_WORDS <= 2 * IN_FLIGHT ? 2 : 1)
#define DEPTH (BLOCK_SPANS > 2 ? 1 : SMALL_DEPTH)

// A run's work: every `step`th of a tile's blocks, from `first` on. `place` counts the team's tiles.
typedef struct {
    global const uchar *tile;
    uint blocks, first, step, place;
} Slice;

// Neighbouring runs take the same slice of different tiles, and so read the same input.
INLINE Slice own_slice(uint blocks, uint team_tiles, uint slices) {
    return (Slice){0, blocks, RUN / team_tiles, slices, RUN % team_tiles};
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

// Whether the slice has DEPTH blocks from `b` on, to take together.
INLINE bool has_group(Slice slice, uint b) {
    return (HOLDS | (DEPTH > 1) & (ROWS == 1)) && b + (DEPTH - 1) * slice.step < slice.blocks;
}

#define BLOCK(b) block_of(slice.tile, slice.blocks, b, RUN_LANE)

INLINE void hold_group(Held *held, Slice slice, uint b) {
    if (has_group(slice, b)) UNROLL for (uint i = 0; i < DEPTH; i++) hold(held[i], BLOCK(b + i * slice.step));
}

// What can be done before the input is known. The runs that share a tile ask for all that they do not hold.
INLINE void begin_slice(Held *held, Slice slice) {
    hold_group(held, slice, slice.first);
    if (!HOLDS || slice.blocks != DEPTH * slice.step)
        fetch_shared(slice.tile, slice.blocks * (TILE * BLOCK_BYTES), slice.first * TILE + RUN_LANE,
                     slice.step * TILE);
}

// `starts` are where the rows begin in `input`.
INLINE void multiply_slice(local Partials partials, Held *held, Slice slice, READABLE uint *input,
                           uint *starts, uint rows) {
#define MULTIPLY(block) multiply_block(sums, block, input + b * BLOCK_INPUT, starts, rows)
    Real sums[JOB_ROWS] = {0};
    uint b = slice.first;
    if (HOLDS | DEPTH > 1) ROLLED while (has_group(slice, b)) {
        UNROLL for (uint i = 0; i < DEPTH; i++, b += slice.step) MULTIPLY(HOLDS ? held_block(held[i]) : BLOCK(b));
        EACH_ROW(r, rows) sums[r] = by_now(sums[r]);
        hold_group(held, slice, b);
    }
    if (!HOLDS | DEPTH > 1) ROLLED for (; b < slice.blocks; b += slice.step) MULTIPLY(BLOCK(b));
    EACH_ROW(r, rows) partials[r][(slice.place * slice.step + slice.first) * TILE + RUN_LANE] = sums[r];
}

// These take the kernel's variables by name, after `begin_slice` and TAKE_JOB.
#define MULTIPLY_ROWS(rows, source, START)                                                         \
    do {                                                                                           \
        uint starts[JOB_ROWS];                                                                     \
        EACH(r, JOB_ROWS, ROOMY ? rows : ROWS) starts[r] = START(r);                               \
        multiply_slice(partials, held, slice, source, starts, rows);                               \
    } while (0)

#ifdef PTX
#include "product_staged.h"
#else
#define STAGE
#define MULTIPLY_JOB(has_tile) if (has_tile) MULTIPLY_ROWS(count, input, INPUT_START)
#endif

// Takes the job, and leaves each run's sums in `partials`. `number`, which may use `slice.place`, becomes the
// run's `tile`. The team must synchronise before it reads the sums.
#define RUN_JOB(team_tiles, number, has_tile)                                                      \
    local Partials partials;                                                                       \
    STAGE;                                                                                         \
    Held held[DEPTH];                                                                              \
    allow_registers(96);                                                                           \
    Slice slice = own_slice(blocks, team_tiles, slices);                                           \
    uint tile = number;                                                                            \
    slice.tile = tile_of(matrix, tile, blocks);                                                    \
    if (ROWS > 1 && !jobs && GRID(1) * dense_rows >= *live) return;                                \
    if (jobs) fetch_tables(slots);                                                                 \
    else if (has_tile) begin_slice(held, slice);                                                   \
    await_inputs();                                                                                \
    TAKE_JOB(JOB_SIZE);                                                                            \
    slice.tile = tile_of(matrix, tile, blocks);                                                    \
    if (jobs && has_tile) begin_slice(held, slice);                                                \
    MULTIPLY_JOB(has_tile)
