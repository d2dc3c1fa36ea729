// A GPU's attention for single rows. A work-group takes a row's queries of one KV head through stretches of
// cells. It asks for all of a stretch's keys and values at once, and they pass through local memory.
//
// An A770 has only 16 KiB of that for each of the eight work-groups that fill a core. So where the budget is
// not ROOMY, queries and keys go straight to the work-items that score them, and values pass in two loads.
#pragma once
#include "attention_fetch.h"
#include "common/budget_gpu.h"

#define MOST_QUERIES (MAX_SIZE > 256 ? 8 : 12)
#define QUERIES divide_up(GROUP, divide_up(GROUP, MOST_QUERIES))  // of a work-group
#define HELD 4
#define STRETCH (HELD * WG_SIZE / PIECES)
#define MAX_STRETCH 128
#define PITCH (PIECES + 1)  // odd, so that neighbouring cells lie in different banks

// With registers to spare, each stretch is fetched during the one before. In decode, a selection is so
// short that a work-group has only one.
#define AHEAD (RATIO == 0)

#define SLICE 4           // pieces of a key that a work-item scores
#define SOFTMAX_LANES 16  // of a query

// A work-item sums one quad of the values, for a bundle of queries, over a share of each stretch.
#define QUADS (PADDED / 4)
#define BUNDLES (QUERIES <= 4 ? 1 : QUERIES <= 8 ? 2 : 4)
#define BUNDLE divide_up(QUERIES, BUNDLES)
#define SHARES (WG_SIZE / QUADS / BUNDLES)
#define EACH_BUNDLED(j) EACH(j, 4, BUNDLE)

// Stands for LOCAL_ID where that is divided by a multiple of 16. A run then loads once for all its lanes.
#define RUN_START (16 * RUN)

#define LATE_VALUES (SIZE >= 256 && !RATIO)  // without room, they would spill while keys are scored
#define LOADS (ROOMY ? 1 : 2)  // in which a stretch's values pass through local memory
#define LOAD (STRETCH / LOADS)     // cells

#if ROOMY
typedef struct {
    uint4 pieces[HELD * WG_SIZE + MAX_STRETCH];  // [cell][PITCH]: keys, and then values
    float4 queries[MOST_QUERIES * MAX_SIZE / 4];
    union {
        float scores[MOST_QUERIES][WG_SIZE + SOFTMAX_LANES];   // [slice][cell]
        float weights[MOST_QUERIES][WG_SIZE + SOFTMAX_LANES];  // they replace the first slice
    };
    float fades[MOST_QUERIES];
} LocalMemory;
#else
typedef union {
    float scores[MOST_QUERIES][WG_SIZE + SOFTMAX_LANES];  // [slice][cell]
    struct {
        uint4 pieces[(HELD * WG_SIZE + MAX_STRETCH) / LOADS];  // [cell][PITCH], of values
        float weights[MOST_QUERIES][MAX_STRETCH];
        float fades[MOST_QUERIES];
    };
    float4 parts[4 * WG_SIZE];  // for join_shares
} LocalMemory;
#endif

INLINE void put(local LocalMemory *slm, uint4 *held) {
    EACH_HELD(j, HELD / LOADS) slm->pieces[held_cell(HELD / LOADS, j) * PITCH + LOCAL_ID % PIECES] = held[j];
}

#if ROOMY
INLINE void score_slices(local LocalMemory *slm) {
    uint first = RUN_START / STRETCH * SLICE;
    if (first >= SIZE / PIECE) return;
    float dots[MOST_QUERIES];
    EACH(j, MOST_QUERIES, QUERIES) dots[j] = 0;
    TIGHT_LOOP for (uint step = 0; step < SLICE; step++) {
        uint i = first + step;
        uint4 piece = slm->pieces[LOCAL_ID % STRETCH * PITCH + i];
        float4 low = quad_values(piece.lo, KEY_BITS), high = quad_values(piece.hi, KEY_BITS);
        EACH(j, MOST_QUERIES, QUERIES) {
            local const float4 *q = slm->queries + j * (SIZE / 4) + 2 * i;
            dots[j] = add_dot(high, q[1], add_dot(low, q[0], dots[j]));
        }
    }
    EACH(j, MOST_QUERIES, QUERIES) slm->scores[j][LOCAL_ID] = dots[j];
}
#else
// Scores a slice of the key at `entry`, for `count` queries.
INLINE void score_slices(local LocalMemory *slm, global const Vec *queries, uint count,
                         global const uchar *keys, uint entry) {
    uint first = RUN_START / STRETCH * SLICE;
    if (first >= SIZE / PIECE) return;
    float dots[MOST_QUERIES];
    EACH(j, MOST_QUERIES, QUERIES) dots[j] = 0;
    ROLLED for (uint step = 0; step < SLICE; step++) {
        uint4 piece = piece_of(keys, KEY_BITS, SIZE, entry, 0, first + step);
        float4 low = quad_values(piece.lo, KEY_BITS), high = quad_values(piece.hi, KEY_BITS);
        EACH(j, MOST_QUERIES, QUERIES) {
            uint query = GROUP % QUERIES ? SMALLER(j, count - 1) : j;
            global const float4 *q = queries + 2 * (first + step) + query * (SIZE / 4);
            dots[j] = add_dot(high, q[1], add_dot(low, q[0], dots[j]));
        }
    }
    EACH(j, MOST_QUERIES, QUERIES) slm->scores[j][LOCAL_ID] = dots[j];
}
#endif

// Turns scores into weights. `stat` is the query's largest score, and this work-item's part of its total.
INLINE float2 weigh(local LocalMemory *slm, float2 stat, int hidden, uint filled) {
    uint query = LOCAL_ID / SOFTMAX_LANES, lane = LOCAL_ID % SOFTMAX_LANES;
    local float *own = slm->scores[SMALLER(query, QUERIES - 1)] + lane;
    float scores[MAX_STRETCH / SOFTMAX_LANES], top = stat.x;
#define EACH_SCORE(j) EACH(j, MAX_STRETCH / SOFTMAX_LANES, STRETCH / SOFTMAX_LANES)
    EACH_SCORE(j) {
        float score = 0;
        if (query < QUERIES)
            EACH(slice, MAX_SIZE / PIECE / SLICE, SIZE / PIECE / SLICE)
                score += own[slice * STRETCH + j * SOFTMAX_LANES];
        scores[j] = lane + j * SOFTMAX_LANES < filled ? score : -INFINITY;
        if (WINDOW && (int)(lane + j * SOFTMAX_LANES) < hidden) scores[j] = -INFINITY;
        top = LARGER(top, scores[j]);
    }
    top = lanes_max(top, SOFTMAX_LANES);
    float fade = exp(stat.x - top), total = stat.y * fade;
    if (!ROOMY) wg_sync();  // the weights and the values take the scores' place
    own = slm->weights[SMALLER(query, QUERIES - 1)] + lane;
    if (query < QUERIES) {
        EACH_SCORE(j) total += own[j * SOFTMAX_LANES] = exp(scores[j] - top);
        if (lane == 0) slm->fades[query] = fade;
    }
    return (float2)(top, total);
}

INLINE uint bundled_query(uint j) { return RUN_START / QUADS % BUNDLES * BUNDLE + j; }

INLINE void add_values(local LocalMemory *slm, float4 *output, uint load) {
    if (load == 0) EACH_BUNDLED(j) output[j] *= slm->fades[SMALLER(bundled_query(j), QUERIES - 1)];
    uint first = RUN_START / QUADS / BUNDLES * (LOAD / SHARES);
    TIGHT_LOOP for (uint step = 0; step < LOAD / SHARES; step += 4) {
        local const uint2 *quads = (local const uint2 *)(slm->pieces + (first + step) * PITCH);
        float4 v[4];
        UNROLL for (uint i = 0; i < 4; i++)
            v[i] = quad_values(quads[2 * i * PITCH + LOCAL_ID % QUADS], VALUE_BITS);
        EACH_BUNDLED(j) {
            local const float *own = slm->weights[SMALLER(bundled_query(j), QUERIES - 1)] + load * LOAD;
            float4 weights = *(local const float4 *)(own + first + step);
            UNROLL for (uint i = 0; i < 4; i++) output[j] = fma((float4)weights[i], v[i], output[j]);
        }
    }
}

// Leaves the whole sums with the work-items of the first share.
INLINE void join_shares(local LocalMemory *slm, float4 *output) {
    local float4 *parts = (local float4 *)slm + LOCAL_ID;
    wg_sync();
    EACH_BUNDLED(j) parts[j * WG_SIZE] = output[j];
    wg_sync();
    if (LOCAL_ID < QUADS * BUNDLES)
        TIGHT_LOOP for (uint share = 1; share < SHARES; share++)
            EACH_BUNDLED(j) output[j] += parts[j * WG_SIZE + share * QUADS * BUNDLES];
}

// Attends for one row of any sequence, a stretch at a time.
WG_KERNEL void attend_rows(ATTEND_PARAMETERS) {
    local LocalMemory slm;
    allow_registers(128);
    if (GRID(2) >= *live) return;
    Row row = rows[GRID(2)];
    uint kv_head = GRID(0) / splits, split = GRID(0) % splits, seen = seen_from(row.position, kept);
    if (row.position < border || split * STRETCH >= seen) return;
    uint first = GRID(2) * GROUP + GRID(1) * QUERIES, count = SMALLER(GROUP - GRID(1) * QUERIES, QUERIES);

    global const Vec *own = CONST_VECS(queries + (ulong)head_index(first, kv_head, kv_heads, 0, 1) * SIZE);
    uint start = split * STRETCH, step = splits * STRETCH, entries[MAX_HELD] = {0};
    uint4 held_values[MAX_HELD];
    float2 stat = (float2)(-FLT_MAX, 0);
    float4 output[4] = {0};
#if ROOMY
#define EACH_QUERY_VEC(j) EACH(j, MOST_QUERIES * MAX_SIZE / 4 / WG_SIZE, divide_up(QUERIES * SIZE / 4, WG_SIZE))
    float4 q[MOST_QUERIES * MAX_SIZE / 4 / WG_SIZE];
    EACH_QUERY_VEC(j) q[j] = own[SMALLER(j * WG_SIZE + LOCAL_ID, count * (SIZE / 4) - 1)];

    uint4 held_keys[MAX_HELD];
    find_entries(pages, selection, kv_heads, splits, kept, entries, HELD, RATIO, row.table, start, seen);
    if (AHEAD) {
        fetch(held_keys, keys, KEY_BITS, entries, HELD, RATIO, seen - start);
        fetch(held_values, values, VALUE_BITS, entries, HELD, RATIO, seen - start);
        find_entries(pages, selection, kv_heads, splits, kept, entries, HELD, RATIO, row.table, start + step,
                     seen);
    }
    EACH_QUERY_VEC(j) slm.queries[j * WG_SIZE + LOCAL_ID] = q[j];

    for (; start < seen; start += step) {
        uint filled = seen - start, next_filled = filled - SMALLER(filled, step);
        if (!AHEAD) fetch(held_keys, keys, KEY_BITS, entries, HELD, RATIO, filled);
        if (!AHEAD) fetch(held_values, values, VALUE_BITS, entries, HELD, RATIO, filled);
        wg_sync();
        put(&slm, held_keys);
        if (AHEAD) fetch(held_keys, keys, KEY_BITS, entries, HELD, RATIO, next_filled);
        wg_sync();
        score_slices(&slm);
        wg_sync();
        put(&slm, held_values);
        if (AHEAD) fetch(held_values, values, VALUE_BITS, entries, HELD, RATIO, next_filled);
        find_entries(pages, selection, kv_heads, splits, kept, entries, HELD, RATIO, row.table,
                     start + (AHEAD ? 2 : 1) * step, seen);
        stat = weigh(&slm, stat, hidden_from(row.position) - start, filled);
        wg_sync();
        add_values(&slm, output, 0);
    }
#else
    for (; start < seen; start += step) {
        // Any key can stand for an unseen one, whose score `weigh` hides.
        uint at = start + LOCAL_ID % STRETCH < seen ? start + LOCAL_ID % STRETCH : 0;
        uint cell = RATIO ? selected_cell(selection, kept, GRID(2), at) : paged_cell(pages, row.table, at);
        find_entries(pages, selection, kv_heads, splits, kept, entries, HELD / 2, RATIO, row.table,
                     start, seen);
        if (!LATE_VALUES) fetch(held_values, values, VALUE_BITS, entries, HELD / 2, RATIO, seen - start);
        wg_sync();
        score_slices(&slm, own, count, keys, entry_of(cell, kv_head, kv_heads));
        if (LATE_VALUES) fetch(held_values, values, VALUE_BITS, entries, HELD / 2, RATIO, seen - start);
        find_entries(pages, selection, kv_heads, splits, kept, entries, HELD / 2, RATIO, row.table,
                     start + LOAD, seen);
        wg_sync();
        stat = weigh(&slm, stat, hidden_from(row.position) - start, seen - start);
        put(&slm, held_values);
        fetch(held_values, values, VALUE_BITS, entries, HELD / 2, RATIO, seen - SMALLER(start + LOAD, seen));
        wg_sync();
        add_values(&slm, output, 0);
        wg_sync();
        put(&slm, held_values);
        wg_sync();
        add_values(&slm, output, 1);
    }
#endif

    if (SHARES > 1) join_shares(&slm, output);
    stat.y = lanes_sum(stat.y, SOFTMAX_LANES);
    uint index = head_index(first, kv_head, kv_heads, split, splits);
    if (LOCAL_ID % SOFTMAX_LANES == 0 && LOCAL_ID / SOFTMAX_LANES < count)
        stats[index + LOCAL_ID / SOFTMAX_LANES] = stat;
    if (LOCAL_ID < QUADS * BUNDLES && LOCAL_ID % QUADS < SIZE / 4)
        EACH_BUNDLED(j) if (bundled_query(j) < count)
            AS_VECS(sums + (ulong)(index + bundled_query(j)) * SIZE)[LOCAL_ID % QUADS] = output[j];
}

EXPORT(MOST_QUERIES)
