// NVIDIA's MULTIPLY_JOB, for product_gpu.h.
//
// Loads of the inputs limit a product of several rows, and take half as long from local memory. Rows
// that do not fit there take turns.
#pragma once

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
