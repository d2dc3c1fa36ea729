// A vision tower's attention on matrix engines, in which every patch sees every other.
//
// Everything is transposed, so that a query is a column: scores = keys * queries, and results = values * weights.
// Scores then become the next product's right operand without leaving their lanes, and on XMX a lane has a whole
// query, whose softmax needs no other lane. Keys and values are as `split_heads` in vision.cl leaves them `across`.
#define GPU_WG_SIZE 128
#include "attention/cache.h"
#include "common/reductions.h"
#include "common/tile.h"

#define SIZE CONSTANT(0, 64)  // of a head, filled up to whole tiles
#define HEAD_TILES (SIZE / SIDE)
#define MAX_HEAD_TILES 8
#define STRETCH 32  // keys
#define KEY_TILES (STRETCH / SIDE)
#define QUERIES WG_SIZE

#define EACH_OF_HEAD(t) EACH(t, MAX_HEAD_TILES, HEAD_TILES)
#define EACH_OF_STRETCH(s) UNROLL for (uint s = 0; s < KEY_TILES; s++)
#define EACH_OF_STRIP(i) UNROLL for (uint i = 0; i < SIDE; i++)
#define EACH_COLUMN(c) UNROLL for (uint c = 0; c < STRIP_COLUMNS; c++)

// A weight is 2^(score - base). The base moves only when a weight would pass 2^MOST_BITS, and then so that the
// largest is 2^GAIN_BITS. So sums are seldom rescaled, and small weights stay out of fp16's subnormals.
#define GAIN_BITS 8
#define MOST_BITS 15

typedef struct {
    Tile keys[KEY_TILES][MAX_HEAD_TILES];    // a tile's rows are keys
    Tile values[KEY_TILES][MAX_HEAD_TILES];  // and here its columns are
} Stretch;

// Starts to copy the stretch from key `first` on. Sizes count eights of values.
INLINE void fetch(local Stretch *stretch, global const uint4 *keys, global const uint4 *values, uint first,
                  uint heads) {
    uint page = entry_of(first, GRID(1), heads) / PAGE, key_eights = SIZE / 8;
    keys += (page * PAGE + first % PAGE) * key_eights;
    values += page * PAGE * key_eights + first % PAGE / 8;
    EACH(turn, STRETCH * MAX_HEAD_TILES * 2 / WG_SIZE, divide_up(STRETCH * key_eights, WG_SIZE)) {
        uint item = turn * WG_SIZE + LOCAL_ID;
        if (item >= STRETCH * key_eights) continue;
        uint key = item / key_eights, eight = item % key_eights;
        copy_early(tile_eight(&stretch->keys[key / SIDE][eight / 2], key % SIDE, eight % 2), keys + item);
        uint row = item / (STRETCH / 8), along = item % (STRETCH / 8);
        copy_early(tile_eight(&stretch->values[along / 2][row / SIDE], row % SIDE, along % 2),
                   values + row * (PAGE / 8) + along);
    }
}

// Turns scores into weights, and adds them to this lane's part of each query's total. It rescales what has been
// summed so far, if a base has to move.
INLINE void weigh(Strip *scores, float *bases, float *totals, Strip *output) {
    float tops[STRIP_COLUMNS];
    bool moves = false;
    EACH_COLUMN(c) tops[c] = -FLT_MAX;
    EACH_OF_STRETCH(s) EACH_OF_STRIP(i) tops[column_slot(i)] = __builtin_fmaxf(tops[column_slot(i)], scores[s].at[i]);
    EACH_COLUMN(c) {
        tops[c] = lanes_max(tops[c], COLUMN_LANES);
        moves |= tops[c] > bases[c] + MOST_BITS;
    }
    if (moves) {
        float fades[STRIP_COLUMNS];
        EACH_COLUMN(c) {
            float base = LARGER(bases[c], tops[c] - GAIN_BITS);
            fades[c] = exp2(bases[c] - base);
            bases[c] = base;
            totals[c] *= fades[c];
        }
        EACH_OF_HEAD(t) EACH_OF_STRIP(i) output[t].at[i] *= fades[column_slot(i)];
    }
    EACH_OF_STRETCH(s) EACH_OF_STRIP(i)
        totals[column_slot(i)] += scores[s].at[i] = exp2(scores[s].at[i] - bases[column_slot(i)]);
}

// Queries and results are [patch][head][SIZE]. Grid: (patches / QUERIES, heads).
WG_KERNEL void attend(global float *restrict results, global const float *restrict queries,
                      global const uint4 *restrict keys, global const uint4 *restrict values,
                      global const uint *restrict live) {
    local Stretch stretches[2];  // one is filled while the other is read
    allow_registers(248);
    uint count = *live, heads = GRID_SIZE(1), first_query = GRID(0) * QUERIES + SUB_GROUP_ID * SUB_GROUP;
    if (GRID(0) * QUERIES >= count) return;
    fetch(stretches, keys, values, 0, heads);

    uint8 own[MAX_HEAD_TILES];
    EACH_OF_HEAD(t) UNROLL for (uint j = 0; j < SIDE / 2; j++) {
        uint patch = SMALLER(first_query + strip_column(2 * j), count - 1);
        global const float *pair = queries + (patch * heads + GRID(1)) * SIZE + t * SIDE + strip_row(2 * j);
        own[t][j] = half_pair(*(global const float2 *)pair * M_LOG2E_F);
    }

    Strip output[MAX_HEAD_TILES] = {0};
    float bases[STRIP_COLUMNS], totals[STRIP_COLUMNS] = {0};
    EACH_COLUMN(c) bases[c] = -0x1p100f;
    ROLLED for (uint first = 0; first < count; first += STRETCH) {
        local const Stretch *stretch = stretches + first / STRETCH % 2;
        await_copies();
        wg_sync();
        if (first + STRETCH < count)
            fetch(stretches + (first / STRETCH + 1) % 2, keys, values, first + STRETCH, heads);

        Strip scores[KEY_TILES] = {0};
        EACH_OF_HEAD(t) EACH_OF_STRETCH(s) multiply_strip(scores + s, &stretch->keys[s][t], own[t]);
        if (first + STRETCH > count) EACH_OF_STRETCH(s) EACH_OF_STRIP(i)
            scores[s].at[i] = first + s * SIDE + strip_row(i) < count ? scores[s].at[i] : -INFINITY;
        weigh(scores, bases, totals, output);
        EACH_OF_STRETCH(s) {
            uint8 weights;
            UNROLL for (uint j = 0; j < SIDE / 2; j++)
                weights[j] = half_pair((float2)(scores[s].at[2 * j], scores[s].at[2 * j + 1]));
            EACH_OF_HEAD(t) multiply_strip(output + t, &stretch->values[s][t], weights);
        }
    }

    EACH_COLUMN(c) totals[c] = 1 / lanes_sum(totals[c], COLUMN_LANES);
    EACH_OF_HEAD(t) UNROLL for (uint i = 0; i < SIDE; i += 2) {
        uint patch = first_query + strip_column(i);
        global float *pair = results + (patch * heads + GRID(1)) * SIZE + t * SIDE + strip_row(i);
        if (patch < count)
            *(global float2 *)pair = (float2)(output[t].at[i], output[t].at[i + 1]) * totals[column_slot(i)];
    }
}

EXPORT(QUERIES)
EXPORT(SIDE)
