// A tile times a batch of rows, on the CPU: 16 rows of the matrix to a vector.
//
// With CARD_LAYOUT it adds in a card's order: blocks are dealt into `slices` sums, which are added in turn.
#pragma once
#include "jobs.h"
#include "multiply_cpu.h"

#define BATCH_ROWS 64  // rows that share one decoding of a tile
#define SUBBLOCK_BYTES (TILE * BLOCK_BYTES / BLOCK_SUBBLOCKS)
#define PREFETCH_BYTES (TILE * BLOCK_BYTES + 4096)  // a block is read out of order
// Sub-blocks that are decoded at once. With more, a narrow window waits for memory and multiplies by turns.
#define STRETCH (BLOCK_SUBBLOCKS == 1 && sizeof(Operand) > 1024 ? 4 : 8)
#define MOST_SLICES (GPU_WG_SIZE / TILE)
// Sub-blocks in one turn of a lone row's loop. Neighbours share words, and the shifts that tell them apart.
#ifdef GRID_TYPE
#define TOGETHER 1
#else
#define TOGETHER SMALLER(BLOCK_SUBBLOCKS, 2)
#endif

// A work-group's tiles, from `first` up to `end`, counted through those of a range of jobs that have work.
typedef struct {
    uint first_job, end_job, first, end;
} Stint;

// Beside a card, few of a decode step's jobs are the CPU's. Without `wg_tiles`, their tiles are dealt evenly among
// all the work-groups, so that each thread starts with an equal share, and streams through it.
INLINE Stint own_stint(global const Job *jobs, global const ulong *slots, uint job_rows, uint tiles,
                       uint wg_tiles) {
    if (!CARD_LAYOUT || wg_tiles) return (Stint){GRID(1), GRID(1) + 1, GRID(0) * wg_tiles, (GRID(0) + 1) * wg_tiles};
    ulong total = 0;
    ROLLED for (uint index = 0; index < GRID_SIZE(1); index++) {
        global const Job *job = job_at(jobs, index, job_rows);
        if (job->count && slots[job->expert]) total += tiles;
    }
    uint work_group = GRID(1) * GRID_SIZE(0) + GRID(0), work_groups = GRID_SIZE(1) * GRID_SIZE(0);
    return (Stint){0, GRID_SIZE(1), total * work_group / work_groups, total * (work_group + 1) / work_groups};
}

// Where a stream of prefetches stands when `block` is reached. Its lead grows along a tile, by the size
// of the next tile's lone fields.
INLINE global const char *ahead_of(Block block) {
    return (global const char *)block.words + block.index * (TILE * (BLOCK_BYTES % 4)) + PREFETCH_BYTES;
}

INLINE uint next_slice(uint slice, uint slices) { return slice + 1 < slices ? slice + 1 : 0; }

// Adds one row's partial sums, which lie `stride` apart.
INLINE Real total_of(Real *partials, uint slices, uint stride) {
    Real sum = partials[0];
    ROLLED for (uint slice = 1; slice < slices; slice++) sum += partials[slice * stride];
    return sum;
}

// The loops stay rolled: unrolled, a block outgrows the instruction cache.
INLINE Real tile_times_row(global const uchar *tile, uint blocks, uint slices, global const uint *input) {
    Real sum = 0, partials[MOST_SLICES];
    if (CARD_LAYOUT) ROLLED for (uint slice = 0; slice < slices; slice++) partials[slice] = 0;
    uint start = 0;
    ROLLED for (uint b = 0, slice = 0; b < blocks; b++, slice = next_slice(slice, slices)) {
        BlockIndices indices;
        Block block = with_indices(block_of(tile, blocks, b, 0), indices);
        if (CARD_LAYOUT) sum = partials[slice];
        ROLLED for (uint first = 0; first < BLOCK_SUBBLOCKS; first += TOGETHER) {
            UNROLL for (uint i = 0; i < TOGETHER; i++, input += SUBBLOCK_INPUT) {
                // Asking for a whole block at once stalls the core.
                UNROLL for (uint line = 0; line < SUBBLOCK_BYTES; line += 64)
                    fetch_early(ahead_of(block) + (first + i) * SUBBLOCK_BYTES + line);
                Operand operand;
                prepare(&operand, block, first + i);
                multiply(&sum, &operand, input, &start, 1);
            }
        }
        if (CARD_LAYOUT) partials[slice] = sum;
    }
    return CARD_LAYOUT ? total_of(partials, slices, 1) : sum;
}

INLINE void prepare_block(Operand *operands, Block block) {
    BlockIndices indices;
    block = with_indices(block, indices);
    ROLLED for (uint subblock = 0; subblock < BLOCK_SUBBLOCKS; subblock++) prepare(operands + subblock, block, subblock);
}

typedef struct {
    global const char *next, *due;
    uint pace;  // bytes that fall due with each multiplication
} Prefetcher;

INLINE void multiply_stretch(Real *sums, Operand *operands, uint subblocks, global const uint *input,
                             uint *starts, uint rows, Prefetcher *ahead) {
    Real held[GROUP];
    uint held_starts[GROUP];
    EACH_ROW(r, rows) held[r] = sums[r], held_starts[r] = starts[r];
    ROLLED for (uint subblock = 0; subblock < subblocks; subblock++) {
        ahead->due += ahead->pace;
        ROLLED for (; ahead->next < ahead->due; ahead->next += 64) fetch_early(ahead->next);
        multiply(held, operands + subblock, input + subblock * SUBBLOCK_INPUT, held_starts, rows);
    }
    EACH_ROW(r, rows) sums[r] = held[r];
}

// `starts` is padded to a whole group: a branch for each row would halve the width of the instructions.
INLINE void multiply_groups(Real *sums, Operand *operands, uint subblocks, global const uint *input,
                            uint *starts, uint count, Prefetcher *ahead) {
    ROLLED for (uint r = 0; r < count; r += GROUP) {
        if (count - r > 2) multiply_stretch(sums + r, operands, subblocks, input, starts + r, GROUP, ahead);
        else multiply_stretch(sums + r, operands, subblocks, input, starts + r, 2, ahead);
    }
}

INLINE void tile_times_rows(Real *sums, global const uchar *tile, uint blocks, global const uint *input,
                            uint *starts, uint count) {
    uint groups = divide_up(count, GROUP);
    ROLLED for (uint r = 0; r < groups * GROUP; r++) sums[r] = 0;
    _Static_assert(STRETCH % BLOCK_SUBBLOCKS == 0, "a stretch is whole blocks");
    ROLLED for (uint first = 0; first < blocks * BLOCK_SUBBLOCKS; first += STRETCH) {
        Operand operands[STRETCH];
        uint subblocks = SMALLER(blocks * BLOCK_SUBBLOCKS - first, STRETCH);
        ROLLED for (uint at = 0; at < subblocks; at += BLOCK_SUBBLOCKS)
            prepare_block(operands + at, block_of(tile, blocks, (first + at) / BLOCK_SUBBLOCKS, 0));
        // The next stretch arrives while this one is multiplied.
        global const char *next = ahead_of(block_of(tile, blocks, first / BLOCK_SUBBLOCKS, 0));
        next += STRETCH * SUBBLOCK_BYTES - TILE * BLOCK_BYTES;
        Prefetcher ahead = {next, next, divide_up(SUBBLOCK_BYTES, groups)};
        multiply_groups(sums, operands, subblocks, input + first * SUBBLOCK_INPUT, starts, count, &ahead);
    }
}

// The same in a card's order, for up to JOB_ROWS rows. Each block has another slice, so it is a stretch alone.
INLINE void tile_times_rows_in_slices(Real *sums, global const uchar *tile, uint blocks, uint slices,
                                      global const uint *input, uint *starts, uint count) {
    Real partials[MOST_SLICES * JOB_ROWS];
    uint groups = divide_up(count, GROUP);
    ROLLED for (uint slice = 0; slice < slices; slice++)
        ROLLED for (uint r = 0; r < groups * GROUP; r++) partials[slice * JOB_ROWS + r] = 0;
    ROLLED for (uint b = 0, slice = 0; b < blocks; b++, slice = next_slice(slice, slices)) {
        Operand operands[BLOCK_SUBBLOCKS];
        Block block = block_of(tile, blocks, b, 0);
        prepare_block(operands, block);
        Prefetcher ahead = {ahead_of(block), ahead_of(block), divide_up(SUBBLOCK_BYTES, groups)};
        multiply_groups(partials + slice * JOB_ROWS, operands, BLOCK_SUBBLOCKS,
                        input + b * BLOCK_SUBBLOCKS * SUBBLOCK_INPUT, starts, count, &ahead);
    }
    ROLLED for (uint r = 0; r < count; r++) sums[r] = total_of(partials + r, slices, JOB_ROWS);
}

EXPORT(BATCH_ROWS)
