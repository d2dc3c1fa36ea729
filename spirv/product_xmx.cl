// `product` for prompts, on matrix engines. A team takes 128 rows of the input, in fp16, through 128 rows
// of the matrix, which it decodes to fp16 a span at a time. Grid: (groups of 8 tiles, jobs).
#define GPU_TEAM 128
#include "tile.h"
#include "window.h"
#if SUB_GROUP >= 16
#define WHOLE_TILE
#endif
#include "weights.h"

#define ROWS 128  // of a job; strata/ops/products.py agrees
#define TILES (ROWS / SIDE)
// A sub-group holds DOWN x ACROSS tiles of sums. Its input tiles lie apart, so that all sub-groups share
// what a short job saves.
#define ACROSS (SUB_GROUP == 32 ? 4 : 2)
#define DOWN (SUB_GROUP / 2 / ACROSS)
#define INPUT_TILE(i) ((i) * (TILES / DOWN) + SUB_GROUP_ID % (TILES / DOWN))
#define WEIGHT_TILE(j) (SUB_GROUP_ID / (TILES / DOWN) * ACROSS + (j))
#define EACH_DOWN(i) UNROLL for (uint i = 0; i < DOWN; i++) if (INPUT_TILE(i) * SIDE < count)
#define EACH_ACROSS(j) UNROLL for (uint j = 0; j < ACROSS; j++)
#define EACH_FOURTH(i) UNROLL for (uint i = 0; i < 4; i++)

// One span of both operands.
typedef struct {
    Tile inputs[TILES][2], weights[TILES][2];
} Stage;

INLINE local uint4 *eight_of(local Tile (*tiles)[2], uint row, uint fourth) {
    return tile_eight(&tiles[row / SIDE][fourth / 2], row % SIDE, fourth % 2);
}

// A run asks for the bytes that its tile needs 16 spans from now.
INLINE void fetch_ahead(Block block, uint span, uint blocks) {
    enum { BYTES = TILE * 4 * BLOCK_WORDS / BLOCK_SPANS };
    if (RUN_LANE * 128 < BYTES && block.index + 16 / BLOCK_SPANS < blocks)
        fetch_early((global const uchar *)block.words + (span + 16) * BYTES + RUN_LANE * 128);
}

INLINE void decode_to_halves(uint4 *halves, Block block, uint span) {
#ifdef FLOAT_WEIGHTS
    UNROLL for (uint i = 0; i < 16; i++)
        halves[i / 4][i % 4] = half_pair((float2)(weight(block, 2 * i), weight(block, 2 * i + 1)));
#else
    Codes c = codes_of(block, span);
    EACH_WORD(i) {
        float4 four = weights_of(&c, i);
        halves[i / 2][i % 2 * 2] = half_pair(four.lo);
        halves[i / 2][i % 2 * 2 + 1] = half_pair(four.hi);
    }
#endif
}

TEAM_KERNEL void product(global float *restrict output, global const uchar *restrict matrix,
                         global const uint4 *restrict input, global const uint *restrict live,
                         global const Job *restrict jobs, global const ulong *restrict slots, uint offset,
                         uint fan_out, uint tiles, uint blocks, uint output_stride) {
    local Stage stages[2];
    local uint output_rows[ROWS];
    global const Job *job = jobs ? job_at(jobs, GRID(1), ROWS) : 0;
    uint count = rows_of_job(&matrix, job, slots, offset, live, ROWS), spans = blocks * BLOCK_SPANS;
    if (!count) return;
    uint own = SMALLER(MEMBER, count - 1);
    output_rows[MEMBER] = job ? job->pairs[own] : GRID(1) * ROWS + own;
    team_sync();

    // Four members copy a row's span, and each decodes one row of the matrix.
    uint starts[4];
    EACH_FOURTH(i) starts[i] = output_rows[i * 32 + MEMBER / 4] / fan_out * spans * 4 + MEMBER % 4;
    uint tile = GRID(0) * TILES + RUN;
    global const uchar *bytes = tile_of(matrix, SMALLER(tile, tiles - 1), blocks);

    Sums sums[DOWN][ACROSS] = {0};
    // Each turn brings in one span while it multiplies the one before.
    ROLLED for (uint span = 0; span <= spans; span++) {
        uint4 inputs[4], weights[4];
        uint next = SMALLER(span, spans - 1);
        EACH_FOURTH(i) inputs[i] = input[starts[i] + next * 4];
        Block block = block_of(bytes, blocks, next / BLOCK_SPANS, RUN_LANE);
        fetch_ahead(block, next % BLOCK_SPANS, blocks);

        local Stage *ready = stages + (span + 1) % 2, *filling = stages + span % 2;
        if (span) UNROLL for (uint k = 0; k < 2; k++) {
            Right right[ACROSS];
            EACH_ACROSS(j) right[j] = load_right(&ready->weights[WEIGHT_TILE(j)][k]);
            EACH_DOWN(i) {
                Left left = load_left(&ready->inputs[INPUT_TILE(i)][k]);
                EACH_ACROSS(j) multiply_tiles(&sums[i][j], left, right[j]);
            }
        }

        decode_to_halves(weights, block, next % BLOCK_SPANS);
        EACH_FOURTH(i) *eight_of(filling->weights, MEMBER, i) = weights[i];
        EACH_FOURTH(i) *eight_of(filling->inputs, i * 32 + MEMBER / 4, MEMBER % 4) = inputs[i];
        team_sync();
    }

    EACH_DOWN(i) EACH_ACROSS(j) if (GRID(0) * TILES + WEIGHT_TILE(j) < tiles) EACH_SUM(s) {
        uint row = INPUT_TILE(i) * SIDE + sum_row(s), first = (GRID(0) * TILES + WEIGHT_TILE(j)) * SIDE;
        if (row < count) output[(ulong)output_rows[row] * output_stride + first + sum_column(s)] = sums[i][j].at[s];
    }
}
