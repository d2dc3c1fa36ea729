// Attention's CPU shapes. One row has few queries, so vectors run along a head; rows that see the
// same cells have many, so each takes a lane and nothing is summed across a vector.
#pragma once
#include "common/sums_cpu.h"

#define VECS (SIZE / VEC)
#define EACH_VEC(i) EACH(i, MAX_SIZE / VEC, VECS)

// A pass holds the sums of TOGETHER queries in registers, WIDE Vecs of each when it adds up values.
#define MAX_SUMS 12
#define SUMS (HAS_AVX512 ? MAX_SUMS : MAX_SUMS / 2)
#define TILE_SIZE SMALLER(GROUP, TILE_QUERIES)
#define TOGETHER divide_up(TILE_SIZE, divide_up(TILE_SIZE, SUMS))
#define WIDE (4 * TOGETHER <= SUMS && VECS % 4 == 0 ? 4 : 2 * TOGETHER <= SUMS ? 2 : 1)
#define MAX_PADDED 18  // a tile's queries, in whole passes
#define EACH_QUERY(j) EACH(j, MAX_SUMS, TOGETHER)

// The cache entries of a page of what row `number` sees. Past the last, which may be followed by
// anything, NaN included, it repeats.
INLINE void find_entries(global const uint *restrict pages, global const uint *restrict selection,
                         global const Row *restrict rows, uint kv_heads, uint splits, uint kept,
                         UintVec *entries, uint number, uint page, uint seen) {
    uint kv_head = GRID(0) / splits, last = SMALLER(seen - page * PAGE, PAGE) - 1;
    if (RATIO) {
        for (uint i = 0; i < PAGE; i++) {
            uint cell = selected_cell(selection, kept, number, page * PAGE + SMALLER(i, last));
            ((uint *)entries)[i] = entry_of(cell, kv_head, kv_heads);
        }
    } else {
        uint first = entry_of(pages[rows[number].table + page] * PAGE, kv_head, kv_heads);
        for (uint run = 0; run < PAGE / VEC; run++) entries[run] = first + SMALLER(run * VEC + IOTA, last);
    }
}

INLINE void fetch_entry(global const uchar *cache, uint bits, uint entry) {
    EACH(line, MAX_SIZE / 32, divide_up(SIZE * bits / 8, 64))
        fetch_early(cache + codes_start(bits, SIZE, entry) + 64 * line);
    if (bits < 16) fetch_early(cache + scales_start(bits, SIZE, entry));
}

// Turns a query's scores into weights, updates its `stat`, and returns how much its earlier sums fade.
INLINE float weigh(Vec *scores, float2 *stat, int hidden, uint filled) {
    Vec highest = stat->x, total = 0;
    if (WINDOW && hidden > 0) for (uint run = 0; run < divide_up(filled, VEC); run++)
        scores[run] = run * VEC + IOTA < (uint)hidden ? -INFINITY : scores[run];
    for (uint run = 0; run < divide_up(filled, VEC); run++) highest = LARGER(highest, scores[run]);
    float top = max_of(highest), fade = exp(stat->x - top);
    for (uint run = 0; run < divide_up(filled, VEC); run++)
        total += scores[run] = run * VEC + IOTA < filled ? exp(scores[run] - top) : 0;
    *stat = (float2)(top, fma(stat->y, fade, sum_of(total)));
    return fade;
}

// Attends for one row of any sequence, a page at a time.
WG_KERNEL void attend_rows(ATTEND_PARAMETERS) {
    if (GRID(2) >= *live || rows[GRID(2)].position < border) return;
    uint kv_head = GRID(0) / splits, split = GRID(0) % splits, seen = seen_from(rows[GRID(2)].position, kept);
    if (split * PAGE >= seen) return;
    uint first = GRID(2) * GROUP + GRID(1) * TILE_QUERIES;
    uint count = SMALLER(GROUP - GRID(1) * TILE_QUERIES, TILE_QUERIES);
    global const Vec *own = CONST_VECS(queries + (ulong)head_index(first, kv_head, kv_heads, 0, 1) * SIZE);

    Vec q[MAX_PADDED * MAX_SIZE / VEC], output[MAX_PADDED * MAX_SIZE / VEC];
    float2 stat[MAX_PADDED];
    for (uint query = 0; query < divide_up(count, TOGETHER) * TOGETHER; query++) {
        for (uint i = 0; i < VECS; i++) {
            q[query * VECS + i] = own[SMALLER(query, count - 1) * VECS + i];
            output[query * VECS + i] = 0;
        }
        stat[query] = (float2)(-FLT_MAX, 0);
    }

    UintVec found[2][PAGE / VEC];
    find_entries(pages, selection, rows, kv_heads, splits, kept, found[0], GRID(2), split, seen);
    for (uint page = split, turn = 0; page * PAGE < seen; page += splits, turn ^= 1) {
        uint filled = SMALLER(seen - page * PAGE, PAGE);
        uint *entries = (uint *)found[turn], *next = (uint *)found[turn ^ 1];
        uint next_page = (page + splits) * PAGE < seen ? page + splits : page;
        find_entries(pages, selection, rows, kv_heads, splits, kept, found[turn ^ 1], GRID(2), next_page, seen);

        for (uint query = 0; query < count; query += TOGETHER) {
            Vec scores[MAX_SUMS][PAGE / VEC];
            for (uint run = 0; run < divide_up(filled, VEC); run++) {
                float8 parts[MAX_SUMS][VEC];
                ROLLED for (uint lane = 0; lane < VEC; lane++) {
                    uint cell = run * VEC + lane;
                    // The first pass fetches this page's values, and the last the next page's keys.
                    if (query == 0) fetch_entry(values, VALUE_BITS, entries[cell]);
                    if (query + TOGETHER >= count) fetch_entry(keys, KEY_BITS, next[cell]);
                    Vec dots[MAX_SUMS];
                    EACH_QUERY(j) dots[j] = 0;
                    ROLLED for (uint pair = 0; pair < VECS; pair += 2) EACH(i, 2, 2) {
                        Vec key = cached(keys, KEY_BITS, SIZE, entries[cell], pair + i);
                        EACH_QUERY(j) dots[j] = fma(q[(query + j) * VECS + pair + i], key, dots[j]);
                    }
                    EACH_QUERY(j) parts[j][lane] = halved(dots[j]);
                }
                ROLLED for (uint j = 0; j < TOGETHER; j++) scores[j][run] = sums_of_16(parts[j]);
            }

            float fades[MAX_SUMS], *weights = (float *)scores;
            int hidden = hidden_from(rows[GRID(2)].position) - page * PAGE;
            ROLLED for (uint j = 0; j < TOGETHER; j++) fades[j] = weigh(scores[j], stat + query + j, hidden, filled);

            ROLLED for (uint start = 0; start < VECS; start += WIDE) {
                Vec *out = output + query * VECS + start, chain[MAX_SUMS][4];
                EACH_QUERY(j) EACH(i, 4, WIDE) chain[j][i] = out[j * VECS + i] * fades[j];
                ROLLED for (uint cell = 0; cell < filled; cell++) EACH(i, 4, WIDE) {
                    Vec value = cached(values, VALUE_BITS, SIZE, entries[cell], start + i);
                    EACH_QUERY(j) chain[j][i] = fma((Vec)weights[j * PAGE + cell], value, chain[j][i]);
                }
                EACH_QUERY(j) EACH(i, 4, WIDE) out[j * VECS + i] = chain[j][i];
            }
        }
    }

    uint index = head_index(first, kv_head, kv_heads, split, splits);
    for (uint i = 0; i < count * VECS; i++) AS_VECS(sums + (ulong)index * SIZE)[i] = output[i];
    for (uint query = 0; query < count; query++) stats[index + query] = stat[query];
}

// Independent sums in flight: enough to hide the latency of fma, few enough to stay in registers.
#define CHAINS (HAS_AVX512 ? 8 : 4)

// out[i] = out[i] * fade + sum over j < depth of matrix[i * down + j * across] * in[j], for i < count.
INLINE void accumulate(Vec *out, Vec fade, float *matrix, uint down, uint across, Vec *in,
                       uint count, uint depth) {
    for (uint first = 0; first < count; first += CHAINS) {
        Vec chain[8];
        EACH(i, 8, CHAINS) chain[i] = out[first + i] * fade;
        _Pragma("unroll 2") for (uint j = 0; j < depth; j++)
            EACH(i, 8, CHAINS) chain[i] = fma((Vec)matrix[(first + i) * down + j * across], in[j], chain[i]);
        EACH(i, 8, CHAINS) out[first + i] = chain[i];
    }
}

// Attends for a tile of a prompt's queries, with one in each lane.
WG_KERNEL void attend_prompt(ATTEND_PARAMETERS, uint first_group) {
    uint first = (first_group + GRID(1)) * TILE_QUERIES, kv_head = GRID(0) / splits, split = GRID(0) % splits;
    uint end = rows_before(border, rows, *live) * GROUP;
    if (first >= end) return;
    uint count = SMALLER(end - first, TILE_QUERIES);
    Row last = rows[(first + count - 1) / GROUP];

    Vec q[MAX_SIZE], output[MAX_SIZE], scores[PAGE], widened[PAGE * MAX_SIZE / VEC];
    UintVec positions;
    for (uint lane = 0; lane < VEC; lane++) {
        uint number = first + SMALLER(lane, count - 1);
        global const float *own = queries + (ulong)head_index(number, kv_head, kv_heads, 0, 1) * SIZE;
        for (uint d = 0; d < SIZE; d++) ((float *)q)[d * VEC + lane] = own[d];
        positions[lane] = rows[number / GROUP].position;
    }
    for (uint d = 0; d < SIZE; d++) output[d] = 0;

    Vec top = -FLT_MAX, total = 0;
    uint first_page = first_start(split, splits, PAGE, hidden_from(positions[0])) / PAGE;
    for (uint page = first_page; page <= last.position / PAGE; page += splits) {
        uint start = entry_of(pages[last.table + page] * PAGE, kv_head, kv_heads);
        uint filled = SMALLER(last.position + 1 - page * PAGE, PAGE);
        uint padded = divide_up(filled, CHAINS) * CHAINS;
        for (uint cell = 0; cell < padded; cell++)
            EACH_VEC(i) widened[cell * VECS + i] = cached(keys, KEY_BITS, SIZE, start + cell, i);
        for (uint cell = 0; cell < padded; cell++) scores[cell] = 0;
        accumulate(scores, 1, (float *)widened, SIZE, 1, q, padded, SIZE);

        Vec new_top = top;
        for (uint cell = 0; cell < filled; cell++) {
            scores[cell] = page * PAGE + cell <= positions ? scores[cell] : -INFINITY;
            if (WINDOW) scores[cell] = page * PAGE + cell + WINDOW > positions ? scores[cell] : -INFINITY;
            new_top = LARGER(new_top, scores[cell]);
        }
        Vec fade = exp(top - new_top);
        top = new_top;
        total *= fade;
        for (uint cell = 0; cell < filled; cell++) total += scores[cell] = exp(scores[cell] - top);

        for (uint cell = 0; cell < filled; cell++)
            EACH_VEC(i) widened[cell * VECS + i] = cached(values, VALUE_BITS, SIZE, start + cell, i);
        accumulate(output, fade, (float *)widened, 1, SIZE, scores, SIZE, filled);
    }

    for (uint lane = 0; lane < count; lane++) {
        uint index = head_index(first + lane, kv_head, kv_heads, split, splits);
        for (uint d = 0; d < SIZE; d++) sums[(ulong)index * SIZE + d] = ((float *)output)[d * VEC + lane];
        stats[index] = (float2)(top[lane], total[lane]);
    }
}
