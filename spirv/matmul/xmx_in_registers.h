// The loop of matmul_xmx.cl that decodes weights straight into the right operand, for engines on which a lane
// holds a column of that. No weight leaves its lane's registers, the left operand is one block read of an
// interleaved input, and sub-groups never wait for each other.
//
// A run takes one tile of the matrix through all the job's rows. If it is two sub-groups, they take turns at
// the groups of rows, and both decode the whole tile: with half a tile each they would read the input twice as
// often, which is more than the cache delivers. So a step is one group of rows for each sub-group of the run.
#pragma once

#define STEP_ROWS (GROUP_ROWS * BANDS)
#define STEPS (ROWS / STEP_ROWS)
#define QUARTER_STEPS (STEPS / 4)
#define OWN_GROUP (SUB_GROUP_ID % BANDS)  // of each step
#define OWN_COLUMN(band) (LANE * BANDS + (band))  // neighbours, so that one load serves both
#define EACH_BAND(band) UNROLL for (uint band = 0; band < BANDS; band++)

// An input for several passes has the remainders of each sub-block behind it.
#define GROUP_BYTES (16 * GROUP_EIGHTS)
#define SUBBLOCK_BYTES (GROUP_BYTES * (PASSES == 1 ? 1 : 2))

// Where registers allow, a block is loaded during the multiplications of the one before. Otherwise each
// sub-block loads the words that it needs.
#define HOLDS_BLOCKS (BANDS == 1 && BLOCK_SUBBLOCKS < 8)

// What the loop will read so many blocks or sub-blocks later is asked into the last-level cache.
#define BLOCKS_AHEAD (1 + 8 / BLOCK_SUBBLOCKS)
#define INPUTS_AHEAD 4
#define LINE_BYTES 64

// Four steps at a time are multiplied without a branch, so that their loads are in flight together. Steps that
// are left over use the sums of the last four: first a pair, then a single one.
#define PAIR_SUMS (STEPS - 4)
#define SINGLE_SUMS (STEPS - 2)

typedef float8 StepSums[BANDS];
typedef StepSums JobSums[STEPS];
typedef uint Buffers[1];  // it needs none

// A sub-block of this sub-group's rows of the input. Offsets are in bytes, and have 32 bits, since
// an A770 has no wider addition.
typedef struct {
    global const uchar *all;
    uint start;
    uint stride;  // between steps
    uint steps;
} Inputs;

// Adds the products of `count` steps, from `first` on. `right` has both halves of the sub-block.
INLINE void multiply_steps(StepSums *sums, Inputs inputs, Right *right, uint first, uint count) {
    UNROLL for (uint k = 0; k < 2; k++) {
        EightRows left[4];
        EACH(i, 4, count) {
            uint at = inputs.start + (first + i) * inputs.stride;
            left[i] = load_eight_rows((global const uint4 *)(inputs.all + at + k * (GROUP_BYTES / 2)));
        }
        EACH_BAND(band) EACH(i, 4, count)
            sums[i][band] = multiply_eight_rows(sums[i][band], left[i], right[k].bands[band]);
    }
}

INLINE void multiply_subblock(JobSums sums, Inputs inputs, Right *right) {
    uint steps = inputs.steps;
    UNROLL for (uint first = 0; first < PAIR_SUMS; first += 4)
        if (first + 4 <= steps) multiply_steps(sums + first, inputs, right, first, 4);
    if (steps == STEPS) {
        multiply_steps(sums + PAIR_SUMS, inputs, right, PAIR_SUMS, 4);
    } else {
        if (steps & 2) multiply_steps(sums + PAIR_SUMS, inputs, right, steps & ~3, 2);
        if (steps & 1) multiply_steps(sums + SINGLE_SUMS, inputs, right, steps - 1, 1);
    }
}

INLINE Block own_block(Operands operands, uint index, uint band) {
    return block_of(operands.tile, operands.blocks, index, OWN_COLUMN(band));
}

// Decodes a sub-block of the lane's rows, which are in these blocks.
INLINE void decode_rows(float4 weights[BANDS][8], Block blocks[BANDS], uint subblock, Codebook codebook) {
#ifdef FLOAT_WEIGHTS
    EACH_BAND(band) decode_to_floats(weights[band], blocks[band], 0, codebook);
#else
    // Each sub-block has code of its own, in which shifts and indices are literals. Unrolling the whole loop
    // would do that too, but would make it four times as long.
    Codes codes[BANDS];
#define CASE(literal) EACH_BAND(band) codes[band] = codes_of(blocks[band], literal, codebook); break
    switch (subblock) {
#if BLOCK_SUBBLOCKS == 8
    case 7: CASE(7);
    case 6: CASE(6);
    case 5: CASE(5);
    case 4: CASE(4);
    case 3: CASE(3);
    case 2: CASE(2);
#endif
#if BLOCK_SUBBLOCKS > 1
    case 1: CASE(1);
#endif
    default: CASE(0);
    }
    EACH_BAND(band) codes_to_floats(weights[band], codes[band]);
#endif
}

// Rounds them to both halves of the sub-block's operand, or gives what that leaves of them.
INLINE void round_rows(Right *right, float4 weights[BANDS][8], bool remainder) {
    EACH_BAND(band) UNROLL for (uint k = 0; k < 2; k++) {
        float4 *fours = weights[band] + 4 * k;
        right[k].bands[band] = as_int8((uint8)(rounded_eight(fours[0], fours[1], remainder),
                                               rounded_eight(fours[2], fours[3], remainder)));
    }
}

// A run asks for the words of one of its tile's blocks.
INLINE void prefetch_block(Operands operands, uint index) {
    enum { LINES = BLOCK_WORDS * TILE * 4 / LINE_BYTES };
    global const uint *words = block_of(operands.tile, operands.blocks, index, 0).words;
    UNROLL for (uint line = 0; line < LINES; line += TILE)
        prefetch(words + SMALLER(line + RUN_LANE, LINES - 1) * (LINE_BYTES / 4), 1);
}

// And for what the loop does not ask for: the tile's lone fields, and the first blocks.
INLINE void prefetch_start(Operands operands) {
    uint lone_bytes = operands.blocks * TILE * (BLOCK_BYTES % 4), block_bytes = TILE * BLOCK_WORDS * 4;
    uint nbytes = lone_bytes + SMALLER(operands.end_block - operands.first_block, BLOCKS_AHEAD) * block_bytes;
    ROLLED for (uint at = RUN_LANE * LINE_BYTES; at < nbytes; at += TILE * LINE_BYTES) {
        uint skipped = at < lone_bytes ? 0 : operands.first_block * block_bytes;
        prefetch((global const uint *)(operands.tile + at + skipped), 1);
    }
}

INLINE void multiply_job(JobSums sums, local Buffers buffers, Operands operands, local const uint *output_rows,
                         uint count) {
    uint first = operands.first_block * BLOCK_SUBBLOCKS, stride = operands.blocks * BLOCK_SUBBLOCKS * SUBBLOCK_BYTES;
    uint blocks = operands.end_block, subblocks = blocks * BLOCK_SUBBLOCKS;
    Inputs inputs = {(global const uchar *)operands.input,
                     (operands.first_group + OWN_GROUP) * stride + first * SUBBLOCK_BYTES, BANDS * stride,
                     divide_up(count, STEP_ROWS)};
    // A sub-block of the job has a cache line for each work-item.
    uint own_group = operands.first_group + SMALLER(LOCAL_ID, count - 1) / GROUP_ROWS;
    uint own_line = own_group * stride + LOCAL_ID % GROUP_ROWS * LINE_BYTES;
    prefetch_start(operands);
    await_codebook();
    if (!operands.has_tile) return;

    Held held;
    if (HOLDS_BLOCKS) hold(held, own_block(operands, operands.first_block, 0));
    ROLLED for (uint subblock = first; subblock < subblocks; subblock++) {
        uint ahead = SMALLER(subblock + INPUTS_AHEAD, subblocks - 1);
        UNROLL for (uint part = 0; part < SUBBLOCK_BYTES; part += GROUP_BYTES)
            prefetch((global const uint *)(inputs.all + (own_line + ahead * SUBBLOCK_BYTES + part)), 1);

        uint index = subblock / BLOCK_SUBBLOCKS;
        Block own[BANDS];
        EACH_BAND(band) own[band] = HOLDS_BLOCKS ? held_block(held) : own_block(operands, index, band);
        float4 weights[BANDS][8];
        decode_rows(weights, own, subblock % BLOCK_SUBBLOCKS, operands.codebook);
        Right right[2], remainder[2];
        round_rows(right, weights, false);
        if (PASSES == 3) round_rows(remainder, weights, true);
        if (subblock % BLOCK_SUBBLOCKS == BLOCK_SUBBLOCKS - 1) {
            if (HOLDS_BLOCKS) hold(held, own_block(operands, SMALLER(index + 1, blocks - 1), 0));
            prefetch_block(operands, SMALLER(index + BLOCKS_AHEAD, blocks - 1));
        }

        multiply_subblock(sums, inputs, right);
        if (PASSES == 3) multiply_subblock(sums, inputs, remainder);
        if (PASSES > 1) {
            inputs.start += GROUP_BYTES;
            multiply_subblock(sums, inputs, right);
        }
        inputs.start += GROUP_BYTES;
    }
}

// Puts the sums of `count` steps from `first` on in local memory, if they belong to this quarter.
INLINE void hand_over_steps(local LeavingRow *rows, StepSums *sums, uint quarter, uint first, uint count) {
    if (first / QUARTER_STEPS != quarter) return;
    rows += first % QUARTER_STEPS * STEP_ROWS + OWN_GROUP * GROUP_ROWS;
    EACH(i, 4, count) EACH_BAND(band) UNROLL for (uint r = 0; r < GROUP_ROWS; r++)
        ((local float *)rows[i * STEP_ROWS + r])[RUN * TILE + OWN_COLUMN(band)] = sums[i][band][r];
}

INLINE void hand_over(local LeavingRow *rows, JobSums sums, uint quarter, uint count) {
    uint steps = divide_up(count, STEP_ROWS), first = quarter * QUARTER_STEPS;
    if (first < (steps & ~3)) {
        hand_over_steps(rows, sums + first, quarter, first, QUARTER_STEPS);
    } else {
        if (steps & 2) hand_over_steps(rows, sums + PAIR_SUMS, quarter, steps & ~3, 2);
        if (steps & 1) hand_over_steps(rows, sums + SINGLE_SUMS, quarter, steps - 1, 1);
    }
}
