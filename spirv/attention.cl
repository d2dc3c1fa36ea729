// Causal attention over the paged cache, a page at a time with a running softmax.
//
// Split s of a row takes its pages s, s + splits and so on, and leaves unnormalised `sums`
// [row][split][head][SIZE] with their `stats` (largest score, total weight); `merge` joins them.
// Which split takes a page depends on its position alone, so a row's companions change nothing.
#include "activations.h"
#include "window.h"

#define SIZE CONSTANT(0, 64)  // of a head
#define MAX_SIZE 256
#define GROUP CONSTANT(1, 1)  // query heads per KV head
#define TILE_QUERIES 16

#define ATTEND_PARAMETERS                                                                          \
    global float *restrict sums, global float2 *restrict stats, global const float *restrict queries, \
        global const ushort *restrict keys, global const ushort *restrict values,                  \
        global const uint *restrict pages, global const Row *restrict rows,                        \
        global const uint *restrict live, uint kv_heads, uint splits

// Where query `number` of a KV head lies among all heads, counting queries as [row][GROUP].
INLINE uint head_index(uint number, uint kv_head, uint kv_heads, uint split, uint splits) {
    return ((number / GROUP * splits + split) * kv_heads + kv_head) * GROUP + number % GROUP;
}

// attend_decode: rows of any sequences. Grid: (KV heads * splits, tiles of a row's queries, rows).
// attend_prompt: consecutive rows of one sequence. Grid: (KV heads * splits, tiles of all queries).
#ifdef CPU
#include "attention_cpu.h"
#else
#include "attention_gpu.h"
#endif

// Grid: (rows, teams per row).
TEAM_KERNEL void merge(global float *floats, global uint *rounded, global const float *sums,
                       global const float2 *stats, global const Row *rows, global const uint *live,
                       uint heads, uint splits) {
    if (GRID(0) >= *live) return;
    uint used = SMALLER(splits, rows[GRID(0)].position / PAGE + 1), spans = heads * (SIZE / SPAN);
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
        store_span(floats, rounded, GRID(0) * spans + span, mine, y);
    }
}
