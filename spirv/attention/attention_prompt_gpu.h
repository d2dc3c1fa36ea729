// A prompt's attention on a GPU without matrix engines: a work-group takes 16 queries of one KV head through
// pages of 64 keys.
#pragma once
#include "common/budget_gpu.h"

#define QUERY_LANES (WG_SIZE / TILE_QUERIES)         // work-items that share a query's softmax and output
#define KEY_QUERIES (TILE_QUERIES / (WG_SIZE / PAGE))  // queries that a work-item scores against its key
#define PART 256  // values of a head whose sums fit the registers. A wider head takes a pass for each part
#define EACH_OUTPUT(j, quad)                                                                       \
    EACH(j, PART / 4 / QUERY_LANES, divide_up(SMALLER(SIZE, PART) / 4, QUERY_LANES))               \
        if (SIZE % PART == 0 || (SIZE < PART && (j + 1) * QUERY_LANES <= SIZE / 4) || j * QUERY_LANES + quad < SIZE / 4)

// Wide queries would take so much local memory that few work-groups fit a core, so they are read in place.
#define STAGES_QUERIES (MAX_SIZE <= PART)

typedef struct {
#if STAGES_QUERIES
    float4 queries[TILE_QUERIES][MAX_SIZE / 4];
#endif
    float scores[TILE_QUERIES][PAGE + 1];
} Tile;

// Vecs 2 * i and 2 * i + 1 of a key.
INLINE float8 key_pair(global const uchar *keys, uint entry, uint i) {
    if (KEY_BITS < 16)
        return (float8)(cached(keys, KEY_BITS, SIZE, entry, 2 * i),
                        cached(keys, KEY_BITS, SIZE, entry, 2 * i + 1));
    ushort8 halves = as_ushort8(((global const uint4 *)(keys + codes_start(16, SIZE, entry)))[i]);
    return (float8)(from_half(halves.lo), from_half(halves.hi));
}

// Attends for a tile of a prompt's queries, with a running softmax over the pages.
WG_KERNEL void attend_prompt(ATTEND_PARAMETERS, uint first_group) {
    local Tile tile;
    uint first = (first_group + GRID(1)) * TILE_QUERIES, end = rows_before(border, rows, *live) * GROUP;
    if (first >= end) return;
    uint kv_head = GRID(0) / splits, split = GRID(0) % splits;
    uint count = SMALLER(end - first, TILE_QUERIES);
    Row last = rows[(first + count - 1) / GROUP];
    uint most = seen_from(last.position, kept);
    if (split * PAGE >= most) return;

    uint query = LOCAL_ID / QUERY_LANES, lane = LOCAL_ID % QUERY_LANES;
    uint number = first + SMALLER(query, count - 1), reach = seen_from(rows[number / GROUP].position, kept);
#if STAGES_QUERIES
    global const Vec *own = CONST_VECS(queries + (ulong)head_index(number, kv_head, kv_heads, 0, 1) * SIZE);
    for (uint i = lane; i < SIZE / 4; i += QUERY_LANES) tile.queries[query][i] = own[i];
#endif

    ROLLED for (uint part = 0; part < divide_up(SIZE, PART); part++) {
        uint quad = part * (PART / 4) + lane;  // the first that this work-item sums
        float top = -FLT_MAX, total = 0;
        float4 output[PART / 4 / QUERY_LANES] = {0};
        uint first_page = first_start(split, splits, PAGE, hidden_from(rows[first / GROUP].position)) / PAGE;
        for (uint page = first_page; page * PAGE < most; page += splits) {
            uint start = entry_of(pages[last.table + page] * PAGE, kv_head, kv_heads);
            // Cells past the last position may hold anything, NaN included, so they are never read.
            uint filled = SMALLER(most - page * PAGE, PAGE);
            wg_sync();

            uint key = LOCAL_ID % PAGE, scored = LOCAL_ID / PAGE * KEY_QUERIES;
            if (key < filled && scored < count) {
                float dots[KEY_QUERIES] = {0};
                TIGHT_LOOP for (uint i = 0; i < SIZE / 8; i++) {
                    float8 k = key_pair(keys, start + key, i);
                    UNROLL for (uint j = 0; j < KEY_QUERIES; j++) {
#if STAGES_QUERIES
                        local const float4 *q = &tile.queries[scored + j][2 * i];
#else
                        uint head = head_index(first + SMALLER(scored + j, count - 1), kv_head, kv_heads, 0, 1);
                        global const float4 *q = CONST_VECS(queries) + head * (SIZE / 4) + 2 * i;
#endif
                        dots[j] = add_dot(k.hi, q[1], add_dot(k.lo, q[0], dots[j]));
                    }
                }
                UNROLL for (uint j = 0; j < KEY_QUERIES; j++) tile.scores[scored + j][key] = dots[j];
            }
            wg_sync();

            float4 scores;
            UNROLL for (uint j = 0; j < 4; j++) {
                uint at = page * PAGE + lane + j * QUERY_LANES;
                bool seen = query < count && at < reach && at >= hidden_from(reach - 1);
                scores[j] = seen ? tile.scores[query][lane + j * QUERY_LANES] : -INFINITY;
            }
            float page_top = lanes_max(max_of(scores), QUERY_LANES), new_top = LARGER(top, page_top);
            float fade = exp(top - new_top);
            top = new_top;
            scores = exp(scores - top);
            total = fma(total, fade, lanes_sum(sum_of(scores), QUERY_LANES));
            UNROLL for (uint j = 0; j < 4; j++) tile.scores[query][lane + j * QUERY_LANES] = scores[j];
            wg_sync();

            EACH_OUTPUT(j, quad) output[j] *= fade;
            _Pragma("unroll 4") for (uint cell = 0; cell < (query < count ? filled : 0); cell++) {
                float4 weight = tile.scores[query][cell];
                EACH_OUTPUT(j, quad)
                    output[j] = fma(weight, cached(values, VALUE_BITS, SIZE, start + cell, j * QUERY_LANES + quad),
                                    output[j]);
            }
        }

        uint index = head_index(number, kv_head, kv_heads, split, splits);
        if (query < count) {
            EACH_OUTPUT(j, quad) AS_VECS(sums + (ulong)index * SIZE)[j * QUERY_LANES + quad] = output[j];
            if (lane == 0) stats[index] = (float2)(top, total);
        }
        if (SIZE > PART) wg_sync();  // without it, the CPU runtime cannot vectorise the loop
    }
}
