// The loop of matmul_xmx.cl that passes both operands through local memory, for engines whose operands are
// spread over the lanes. Each work-item decodes one row of the matrix, and each sub-group multiplies a rectangle
// of the work-group's tiles. The input is plain rows: floats if there are several PASSES, and otherwise fp16.
#pragma once

// A sub-group holds DOWN x ACROSS tiles of sums. Its input tiles lie apart, so that all sub-groups share
// what a short job saves.
#define ACROSS 4
#define DOWN 4
#define INPUT_TILE(i) ((i) * (TILES / DOWN) + SUB_GROUP_ID % (TILES / DOWN))
#define WEIGHT_TILE(j) (SUB_GROUP_ID / (TILES / DOWN) * ACROSS + (j))
#define EACH_DOWN(i) UNROLL for (uint i = 0; i < DOWN; i++)
#define EACH_ACROSS(j) UNROLL for (uint j = 0; j < ACROSS; j++)

typedef Sums JobSums[DOWN][ACROSS];

// One sub-block of both operands.
typedef struct {
    Tile inputs[TILES][2], weights[TILES][2];
} Buffer;

// One is filled while the other is read.
typedef Buffer Buffers[2];

// A work-item's part of a buffer: a fourth of four rows of the input, and one row of the matrix.
typedef struct {
    uint4 inputs[4], weights[4];
} Load;

// A turn is one pass over one sub-block. `starts` count eights of values.
INLINE void load_inputs(Load *load, global const uint4 *input, uint *starts, uint turn, uint quarters) {
    EACH(i, 4, quarters) {
        uint at = starts[i] + turn / PASSES * 4;
        load->inputs[i] = PASSES == 1 ? input[at] : rounded_input(input, at, turn % PASSES == 1);
    }
}

INLINE void load_weights(Load *load, Operands operands, uint turn) {
    uint subblock = turn / PASSES;
    Block block = block_of(operands.tile, operands.blocks, subblock / BLOCK_SUBBLOCKS, RUN_LANE);
    float4 weights[8];
    decode_to_floats(weights, block, subblock % BLOCK_SUBBLOCKS, operands.codebook);
    EACH_FOURTH(i) load->weights[i] = rounded_eight(weights[2 * i], weights[2 * i + 1], turn % PASSES == 2);
}

INLINE local uint4 *eight_of(local Tile (*tiles)[2], uint row, uint fourth) {
    return tile_eight(&tiles[row / SIDE][fourth / 2], row % SIDE, fourth % 2);
}

INLINE void store(local Buffer *buffer, Load *load, uint quarters) {
    EACH(i, 4, quarters) *eight_of(buffer->inputs, i * QUARTER + LOCAL_ID / 4, LOCAL_ID % 4) = load->inputs[i];
    EACH_FOURTH(i) *eight_of(buffer->weights, LOCAL_ID, i) = load->weights[i];
    wg_sync();
}

INLINE void multiply(JobSums sums, local const Buffer *buffer, uint quarters) {
    SHORT_LOOP for (uint k = 0; k < 2; k++) {
        Right right[ACROSS];
        EACH_ACROSS(j) right[j] = load_right(&buffer->weights[WEIGHT_TILE(j)][k]);
        EACH(i, DOWN, quarters) {
            Left left = load_left(&buffer->inputs[INPUT_TILE(i)][k]);
            EACH_ACROSS(j) multiply_tiles(&sums[i][j], left, right[j]);
        }
    }
}

INLINE void multiply_turns(JobSums sums, local Buffers buffers, Operands operands, uint *starts,
                           uint quarters) {
    uint subblocks = operands.end_block * BLOCK_SUBBLOCKS, turns = subblocks * PASSES;
    uint first = operands.first_block * BLOCK_SUBBLOCKS * PASSES;
    Load load;
    load_inputs(&load, operands.input, starts, first, quarters);
    load_weights(&load, operands, first);
    store(buffers + first % 2, &load, quarters);
    ROLLED for (uint turn = first; turn < turns; turn++) {
        uint subblock = turn / PASSES, next = SMALLER(turn + 1, turns - 1);
        if ((turn - first) % (8 * PASSES) == 0 && subblock + 8 < subblocks)
            fetch_subblocks(block_of(operands.tile, operands.blocks, subblock / BLOCK_SUBBLOCKS, 0), 8,
                            SMALLER(subblocks - subblock - 8, 8));
        load_inputs(&load, operands.input, starts, next, quarters);
        load_weights(&load, operands, next);
        multiply(sums, buffers + turn % 2, quarters);
        store(buffers + (turn + 1) % 2, &load, quarters);
    }
}

// The compiler weaves the decoding in among the multiplications, if no branch or loop is in the way, so each
// length of job gets a loop of its own.
INLINE void multiply_job(JobSums sums, local Buffers buffers, Operands operands, local const uint *output_rows,
                         uint count) {
    uint subblocks = operands.blocks * BLOCK_SUBBLOCKS, starts[4];
    fetch_subblocks(block_of(operands.tile, operands.blocks, operands.first_block, 0), 0,
                    SMALLER((operands.end_block - operands.first_block) * BLOCK_SUBBLOCKS, 8));
    wg_sync();
    EACH_FOURTH(i)
        starts[i] = output_rows[i * QUARTER + LOCAL_ID / 4] / operands.fan_out * subblocks * 4 + LOCAL_ID % 4;
    UNROLL for (uint quarters = 1; quarters <= 4; quarters++)
        if (divide_up(count, QUARTER) == quarters) multiply_turns(sums, buffers, operands, starts, quarters);
}

INLINE void hand_over(local LeavingRow *rows, JobSums sums, uint quarter, uint count) {
    EACH_ACROSS(j) EACH_SUM(s) {
        local float *row = (local float *)rows[INPUT_TILE(0) * SIDE + sum_row(s)];
        row[WEIGHT_TILE(j) * SIDE + sum_column(s)] = sums[quarter][j].at[s];
    }
}
