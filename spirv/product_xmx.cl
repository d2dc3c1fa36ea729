// `product` for prompts, on matrix engines. A team takes 128 rows of the input, in fp16, through 128 rows
// of the matrix, which it decodes to fp16 a span at a time. Grid: (groups of 8 tiles, jobs).
#define GPU_TEAM 128
#include "jobs.h"
#include "tile.h"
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
#define EACH_DOWN(i) UNROLL for (uint i = 0; i < DOWN; i++)
#define EACH_ACROSS(j) UNROLL for (uint j = 0; j < ACROSS; j++)
#define EACH_FOURTH(i) UNROLL for (uint i = 0; i < 4; i++)

#ifdef ARC
#define HALVES_LOOP ROLLED
#else
#define HALVES_LOOP UNROLL
#endif

// One span of both operands.
typedef struct {
    Tile inputs[TILES][2], weights[TILES][2];
} Stage;

INLINE local uint4 *eight_of(local Tile (*tiles)[2], uint row, uint fourth) {
    return tile_eight(&tiles[row / SIDE][fourth / 2], row % SIDE, fourth % 2);
}

TEAM_KERNEL void product(global float *restrict output, PRODUCT_READS(uint4), PRODUCT_NUMBERS,
                         uint output_stride) {
    local union {
        Stage stages[2];
        float4 sums[ROWS / DOWN][ROWS / 4 + 2];
    } space;
    local uint output_rows[ROWS];
    TAKE_JOB(ROWS);
    uint spans = blocks * BLOCK_SPANS;
    output_rows[MEMBER] = OUTPUT_ROW(MEMBER);
    team_sync();

    // Four members copy a row's span, and each decodes one row of the matrix.
    uint starts[4];
    EACH_FOURTH(i) starts[i] = output_rows[i * 32 + MEMBER / 4] / fan_out * spans * 4 + MEMBER % 4;
    uint tile = GRID(0) * TILES + RUN;
    global const uchar *bytes = tile_of(matrix, SMALLER(tile, tiles - 1), blocks);

    uint4 inputs[4];
    EACH_FOURTH(i) inputs[i] = input[starts[i]];
    Sums sums[DOWN][ACROSS] = {0};
    ROLLED for (uint span = 0; span < spans; span++) {
        local Stage *stage = space.stages + span % 2;  // a slow sub-group may still be reading the other
        Block block = block_of(bytes, blocks, span / BLOCK_SPANS, RUN_LANE);
        if (span % 8 == 0 && span + 16 <= spans) fetch_spans(block, 8, 8);
        float4 weights[8];
        decode_to_floats(weights, block, span % BLOCK_SPANS);
        EACH_FOURTH(i) {
            float4 low = weights[2 * i], high = weights[2 * i + 1];
            *eight_of(stage->weights, MEMBER, i) =
                (uint4)(half_pair(low.lo), half_pair(low.hi), half_pair(high.lo), half_pair(high.hi));
        }
        EACH_FOURTH(i) *eight_of(stage->inputs, i * 32 + MEMBER / 4, MEMBER % 4) = inputs[i];
        EACH_FOURTH(i) inputs[i] = input[starts[i] + SMALLER(span + 1, spans - 1) * 4];
        team_sync();

        HALVES_LOOP for (uint k = 0; k < 2; k++) {
            Right right[ACROSS];
            EACH_ACROSS(j) right[j] = load_right(&stage->weights[WEIGHT_TILE(j)][k]);
            EACH_DOWN(i) if (INPUT_TILE(i) * SIDE < count) {
                Left left = load_left(&stage->inputs[INPUT_TILE(i)][k]);
                EACH_ACROSS(j) multiply_tiles(&sums[i][j], left, right[j]);
            }
        }
    }

    // The sums leave through local memory, which lines them up for wide stores.
    EACH_DOWN(i) {
        team_sync();
        EACH_ACROSS(j) EACH_SUM(s) {
            local float *row = (local float *)space.sums[INPUT_TILE(0) * SIDE + sum_row(s)];
            row[WEIGHT_TILE(j) * SIDE + sum_column(s)] = sums[i][j].at[s];
        }
        team_sync();
        uint first = i * (ROWS / DOWN), column = GRID(0) * (ROWS / 4) + MEMBER % 32;
        ROLLED for (uint row = MEMBER / 32; row < ROWS / DOWN; row += TEAM / 32)
            if (first + row < count && column < tiles * (TILE / 4))
                AS_VECS(output + (ulong)output_rows[first + row] * output_stride)[column] =
                    space.sums[row][MEMBER % 32];
    }
}
