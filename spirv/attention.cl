// Causal attention over the paged cache, a page at a time with a running softmax.
//
// A row sees its own position and all before it or, if RATIO is not 0, the blocks of RATIO cells in its
// `selection` (see indexer.cl), which are then what is cut into pages.
//
// Split s of a row takes its pages s, s + splits and so on, and leaves unnormalised `sums`
// [row][split][head][SIZE] with their `stats` (largest score, total weight); `merge` joins them.
// Which split takes a page depends on its position alone, so a row's companions change nothing.
#include "activations.h"
#include "cache.h"

#define SIZE CONSTANT(0, 64)  // of a head
#define MAX_SIZE 256
#define GROUP CONSTANT(1, 1)  // query heads per KV head
#define RATIO CONSTANT(2, 0)
#define KEY_BITS CONSTANT(3, 16)
#define VALUE_BITS CONSTANT(4, 16)
#define TILE_QUERIES 16

#define KEY(entry, i) cached(keys, KEY_BITS, SIZE, entry, i)
#define VALUE(entry, i) cached(values, VALUE_BITS, SIZE, entry, i)

// `kept` is the most blocks in a selection. A prompt's rows before position `border` are for
// attend_prompt, and the others for attend_rows.
#define ATTEND_PARAMETERS                                                                          \
    global float *restrict sums, global float2 *restrict stats, global const float *restrict queries, \
        global const uchar *restrict keys, global const uchar *restrict values,                    \
        global const uint *restrict pages, global const uint *restrict selection,                  \
        global const Row *restrict rows, global const uint *restrict live, uint kv_heads, uint splits, \
        uint kept, uint border
#define ATTEND_ARGUMENTS                                                                           \
    sums, stats, queries, keys, values, pages, selection, rows, live, kv_heads, splits, kept, border

// The number of cells that a row sees.
INLINE uint seen_from(uint position, uint kept) {
    return RATIO ? SMALLER(position + 1, kept * RATIO + ((position + 1) & (RATIO - 1))) : position + 1;
}

// Cell `index` of those that row `number` sees.
INLINE uint selected_cell(global const uint *selection, uint kept, uint number, uint index) {
    return selection[(ulong)number * (kept + 1) + index / LARGER(RATIO, 1)] + (index & (RATIO - 1));
}

INLINE uint rows_before(uint border, global const Row *rows, uint live) {
    return SMALLER(live, border - SMALLER(border, rows->position));
}

// Where query `number` of a KV head lies among all heads, counting queries as [row][GROUP].
INLINE uint head_index(uint number, uint kv_head, uint kv_heads, uint split, uint splits) {
    return ((number / GROUP * splits + split) * kv_heads + kv_head) * GROUP + number % GROUP;
}

// attend_rows: rows of any sequences. Grid: (KV heads * splits, tiles of a row's queries, rows).
// attend_prompt: consecutive rows of one sequence. Grid: (KV heads * splits, tiles of all queries).
#ifdef CPU
#include "attention_cpu.h"
#else
#include "attention_gpu.h"
#endif

// Undoes the Hadamard transform of a span of values.
INLINE Share unmixed(Share y) {
    float *x = (float *)y.part;
    UNROLL for (uint step = 1; step < SPAN / SPAN_LANES; step *= 2)
        UNROLL for (uint i = 0; i < SPAN / SPAN_LANES; i++) if (!(i & step)) {
            float a = x[i], b = x[i + step];
            x[i] = a + b;
            x[i + step] = a - b;
        }
#ifndef CPU
    UNROLL for (uint mask = 1; mask < SPAN_LANES; mask *= 2)
        UNROLL for (uint i = 0; i < VEC; i++) x[i] = exchange(x[i], mask) + (MEMBER & mask ? -x[i] : x[i]);
#endif
    EACH_PART(p) y.part[p] *= M_SQRT1_2_F / 4;
    return y;
}

// With `gates`, [row][head][2 * SIZE], each value is multiplied by its gate's sigmoid.
// Grid: (rows, teams per row).
TEAM_KERNEL void merge(FORMS, global const float *sums,
                       global const float2 *stats, global const float *gates, global const Row *rows,
                       global const uint *live, uint heads, uint splits, uint kept, uint gate_stride) {
    if (GRID(0) >= *live) return;
    uint used = SMALLER(splits, divide_up(seen_from(rows[GRID(0)].position, kept), PAGE));
    uint spans = heads * (SIZE / SPAN);
    sums += (ulong)GRID(0) * splits * spans * SPAN;
    stats += GRID(0) * splits * heads;
    EACH_SPAN(span, mine, spans, GRID(1), GRID_SIZE(1)) {
        global const float2 *stat = stats + span / (SIZE / SPAN);
        float top = stat[0].x, total = 0;
        for (uint s = 1; s < used; s++) top = LARGER(top, stat[s * heads].x);
        Share y;
        EACH_PART(p) y.part[p] = 0;
        for (uint s = 0; s < used; s++) {
            float share = used == 1 ? 1 : exp(stat[s * heads].x - top);
            total = fma(share, stat[s * heads].y, total);
            EACH_PART(p)
                y.part[p] = fma((Vec)share, CONST_VECS(sums)[vec_of(s * spans + span, p)], y.part[p]);
        }
        EACH_PART(p) y.part[p] *= 1 / total;
        if (value_mix(VALUE_BITS) == SPAN) y = unmixed(y);
        if (gates) {
            global const float *gate = gates + (ulong)GRID(0) * gate_stride + span / (SIZE / SPAN) * SIZE;
            EACH_PART(p) y.part[p] /= 1 + exp(-CONST_VECS(gate)[vec_of(span, p)]);
        }
        store_span(floats, rounded, halves, GRID(0) * spans + span, mine, y);
    }
}
