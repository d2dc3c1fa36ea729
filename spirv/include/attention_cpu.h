// Attention's CPU shapes. Decoding has few queries, so vectors run along a head; a prompt has
// many, so each takes a lane and nothing is summed across a vector.
#pragma once

#define VECS (SIZE / VEC)
#define EACH_VEC(i) EACH(i, MAX_SIZE / VEC, VECS)

INLINE Vec cached(global const ushort *page, uint index) {
    return from_half(((global const HalfVec *)page)[index]);
}

// Element i is the sum of vector i. Overwrites the vectors.
INLINE Vec sums_of_16(Vec *v) {
    UNROLL for (uint count = 8; count; count /= 2) EACH(i, 8, count) {
        Vec a = v[2 * i], b = v[2 * i + 1];
        v[i] = (Vec)(a.even, b.even) + (Vec)(a.odd, b.odd);
    }
    return v[0];
}

TEAM_KERNEL void attend_decode(ATTEND_PARAMETERS) {
    if (GRID(2) >= *live) return;
    uint kv_head = GRID(0) / splits, split = GRID(0) % splits;
    uint first = GRID(2) * GROUP + GRID(1) * TILE_QUERIES;
    uint count = SMALLER(GROUP - GRID(1) * TILE_QUERIES, TILE_QUERIES);
    Row row = rows[GRID(2)];
    uint index = head_index(first, kv_head, kv_heads, split, splits);
    queries += (ulong)head_index(first, kv_head, kv_heads, 0, 1) * SIZE;

    for (uint page = split; page <= row.position / PAGE; page += splits) {
        ulong start = cache_index(pages[row.table + page] * PAGE, kv_head, kv_heads, SIZE);
        uint filled = SMALLER(row.position + 1 - page * PAGE, PAGE);
        uint next = page + splits <= row.position / PAGE ? page + splits : page;
        ulong next_start = cache_index(pages[row.table + next] * PAGE, kv_head, kv_heads, SIZE);
        for (uint query = 0; query < count; query++) {
            Vec q[MAX_SIZE / VEC], scores[PAGE / VEC], highest = -INFINITY;
            EACH_VEC(i) q[i] = CONST_VECS(queries)[query * VECS + i];
            for (uint run = 0; run < divide_up(filled, VEC); run++) {
                Vec dots[VEC];
                UNROLL for (uint j = 0; j < VEC; j++) {
                    uint cell = run * VEC + j;
                    // The first query fetches this page's values, and the last the next page's keys.
                    if (query == 0)
                        EACH_VEC(i) if (i % 2) fetch_early(values + start + (cell * VECS + i) * VEC);
                    if (query == count - 1)
                        EACH_VEC(i) if (i % 2) fetch_early(keys + next_start + (cell * VECS + i) * VEC);
                    dots[j] = 0;
                    EACH_VEC(i) dots[j] = fma(q[i], cached(keys + start, cell * VECS + i), dots[j]);
                }
                // Cells past the position may hold anything, NaN included.
                scores[run] = run * VEC + IOTA < filled ? sums_of_16(dots) : -INFINITY;
                highest = LARGER(highest, scores[run]);
            }

            bool fresh = page == split;
            float2 stat = fresh ? (float2)(-FLT_MAX, 0) : stats[index + query];
            float page_top = max_of(highest), top = LARGER(stat.x, page_top), fade = exp(stat.x - top);
            Vec total = 0, output[MAX_SIZE / VEC];
            for (uint run = 0; run < divide_up(filled, VEC); run++)
                total += scores[run] = exp(scores[run] - top);
            stats[index + query] = (float2)(top, fma(stat.y, fade, sum_of(total)));

            global Vec *kept = AS_VECS(sums + (ulong)(index + query) * SIZE);
            EACH_VEC(i) output[i] = fresh ? 0 : kept[i] * fade;
            for (uint cell = 0; cell < filled; cell++) {
                Vec weight = ((float *)scores)[cell];
                EACH_VEC(i) output[i] = fma(weight, cached(values + start, cell * VECS + i), output[i]);
            }
            EACH_VEC(i) kept[i] = output[i];
        }
    }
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

TEAM_KERNEL void attend_prompt(ATTEND_PARAMETERS) {
    uint first = GRID(1) * TILE_QUERIES, kv_head = GRID(0) / splits, split = GRID(0) % splits;
    if (first >= *live * GROUP) return;
    uint count = SMALLER(*live * GROUP - first, TILE_QUERIES);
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
    for (uint page = split; page <= last.position / PAGE; page += splits) {
        ulong start = cache_index(pages[last.table + page] * PAGE, kv_head, kv_heads, SIZE);
        uint filled = SMALLER(last.position + 1 - page * PAGE, PAGE);
        uint padded = divide_up(filled, CHAINS) * CHAINS;
        for (uint i = 0; i < padded * VECS; i++) widened[i] = cached(keys + start, i);
        for (uint cell = 0; cell < padded; cell++) scores[cell] = 0;
        accumulate(scores, 1, (float *)widened, SIZE, 1, q, padded, SIZE);

        Vec new_top = top;
        for (uint cell = 0; cell < filled; cell++) {
            scores[cell] = page * PAGE + cell <= positions ? scores[cell] : -INFINITY;
            new_top = LARGER(new_top, scores[cell]);
        }
        Vec fade = exp(top - new_top);
        top = new_top;
        total *= fade;
        for (uint cell = 0; cell < filled; cell++) total += scores[cell] = exp(scores[cell] - top);

        for (uint i = 0; i < filled * VECS; i++) widened[i] = cached(values + start, i);
        accumulate(output, fade, (float *)widened, 1, SIZE, scores, SIZE, filled);
    }

    for (uint lane = 0; lane < count; lane++) {
        uint index = head_index(first + lane, kv_head, kv_heads, split, splits);
        for (uint d = 0; d < SIZE; d++) sums[(ulong)index * SIZE + d] = ((float *)output)[d * VEC + lane];
        stats[index] = (float2)(top[lane], total[lane]);
    }
}
