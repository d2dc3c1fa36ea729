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
// Loads of the inputs limit a product of several rows, and take half as long from local memory. Rows
// that do not fit there take turns.
#define STAGED_WORDS 7680  // eight of Flash-Next's rows, rounded
#define STAGE local uint4 staged[STAGED_WORDS / 4]
#define STAGED_START(r) (SMALLER(r, count - 1) * blocks * BLOCK_INPUT)
#define FROM_STAGE(rows) MULTIPLY_ROWS(rows, (local const uint *)staged, STAGED_START)

INLINE void stage_row(local uint4 *target, global const uint *row, uint words) {
    ROLLED for (uint i = MEMBER; i < words / 4; i += get_local_size(0))
        copy_early(target + i, (global const uint4 *)row + i);
}

#define MULTIPLY_JOB(has_tile)                                                                     \
    if (count * blocks * BLOCK_INPUT <= STAGED_WORDS) {                                            \
        ROLLED for (uint r = 0; r < count; r++)                                                    \
            stage_row(staged + STAGED_START(r) / 4, input + INPUT_START(r), blocks * BLOCK_INPUT); \
        await_copies();                                                                            \
        team_sync();                                                                               \
        if (has_tile) { FOR_ROWS(count, FROM_STAGE); }                                             \
    } else if (has_tile) ROLLED for (uint r = 0; r < count; r++) {                                 \
        uint start = INPUT_START(r);                                                               \
        if (r) hold_group(held, slice, slice.first);                                               \
        multiply_slice(partials + r, held, slice, input, &start, 1);                               \
    }
#else
#define STAGE
#define MULTIPLY_JOB(has_tile) if (has_tile) MULTIPLY_ROWS(count, input, INPUT_START)
#endif

// The rows that a job takes: a routed one as many as its record has room for.
#define JOB_SIZE (ROWS == 1 | jobs != 0 ? ROWS : dense_rows)
