// Causal attention over the paged cache, a stretch of cells at a time with a running softmax.
//
// A row sees its own position and all before it or, if RATIO is not 0, the blocks of RATIO cells in its
// `selection` (see indexer.cl), which are then what is cut into stretches. A WINDOW hides the oldest.
//
// Split s of a row takes its stretches s, s + splits and so on, and leaves unnormalised `sums`
// [row][split][head][SIZE] with their `stats` (largest score, total weight); `merge` joins them.
// Which split takes a cell depends on its position alone, so a row's companions change nothing.
#include "common/activations.h"
#include "common/interleaved.h"
#include "attention.h"

#define TILE_QUERIES 16

// attend_rows: rows of any sequences. Grid: (KV heads * splits, tiles of a row's queries, rows).
// attend_prompt: consecutive rows of one sequence. Grid: (KV heads * splits, tiles of all queries).
// Several launches of that may share the tiles, each from its `first_group` of the grid's second axis on.
#ifdef CPU
#include "attention_cpu.h"
#else
#include "attention_prompt_gpu.h"
#include "attention_rows_gpu.h"
#endif

// Undoes the Hadamard transform of a sub-block of values.
INLINE Share unmixed(Share y) {
    float *x = (float *)y.part;
    UNROLL for (uint step = 1; step < SUBBLOCK / SUBBLOCK_LANES; step *= 2)
        UNROLL for (uint i = 0; i < SUBBLOCK / SUBBLOCK_LANES; i++) if (!(i & step)) {
            float a = x[i], b = x[i + step];
            x[i] = a + b;
            x[i + step] = a - b;
        }
#ifndef CPU
    UNROLL for (uint mask = 1; mask < SUBBLOCK_LANES; mask *= 2)
        UNROLL for (uint i = 0; i < VEC; i++) x[i] = exchange(x[i], mask) + (LOCAL_ID & mask ? -x[i] : x[i]);
#endif
    EACH_PART(p) y.part[p] *= M_SQRT1_2_F / 4;
    return y;
}

// With `gates`, [row][head][2 * SIZE], each value is multiplied by its gate's sigmoid. The kernel that
// filled `sums` had stretches of `shared_stretch` cells before `border`, and of `stretch` from there on, and gave
// its largest score the weight `weight_gain`. `sinks` has a score for each head, of a cell whose value is zero.
#define MERGE_PARAMETERS                                                                           \
    FORMS, global const float *sums, global const float2 *stats,                                   \
        global const float *gates, global const float *sinks, global const Row *rows,              \
        global const uint *live, uint heads, uint splits, uint kept, uint border,                  \
        uint shared_stretch, uint stretch, uint gate_stride, float weight_gain

INLINE Share gates_of(global const float *gates, uint gate_stride, uint subblock) {
    Share gate = {0};
    ulong start = (ulong)GRID(0) * gate_stride + subblock / (SIZE / SUBBLOCK) * SIZE;
    if (gates) EACH_PART(p) gate.part[p] = CONST_VECS(gates + start)[vec_of(subblock, p)];
    return gate;
}

INLINE Share finished(Share y, float total, bool gated, Share gate) {
    EACH_PART(p) y.part[p] *= 1 / total;
    if (value_mix(VALUE_BITS) == SUBBLOCK) y = unmixed(y);
    if (gated) EACH_PART(p) y.part[p] /= 1 + exp(-gate.part[p]);
    return y;
}

// Joins the splits of each row into its result, as a matmul's input. Grid: (rows, work-groups per row).
WG_KERNEL void merge(global HalfVec *interleaved, MERGE_PARAMETERS) {
    if (GRID(0) >= *live) return;
    uint position = rows[GRID(0)].position, subblocks = heads * (SIZE / SUBBLOCK);
    uint row_stretch = position < border ? shared_stretch : stretch;
    uint used = SMALLER(splits, divide_up(seen_from(position, kept), row_stretch));
    sums += (ulong)GRID(0) * splits * subblocks * SUBBLOCK;
    stats += GRID(0) * splits * heads;
    EACH_SUBBLOCK(first, subblock, mine, subblocks, GRID(1), GRID_SIZE(1)) {
        Share y = {0}, gate = gates_of(gates, gate_stride, subblock);
        global const float2 *stat = stats + subblock / (SIZE / SUBBLOCK);
        float top = stat[0].x, total = 0;
        for (uint s = 1; s < used; s++) top = LARGER(top, stat[s * heads].x);
        for (uint s = 0; s < used; s++) {
            float share = used == 1 ? 1 : exp(stat[s * heads].x - top);
            total = fma(share, stat[s * heads].y, total);
            EACH_PART(p)
                y.part[p] = fma((Vec)share, CONST_VECS(sums)[vec_of(s * subblocks + subblock, p)], y.part[p]);
        }
        if (sinks) total = fma(weight_gain, exp(sinks[subblock / (SIZE / SUBBLOCK)] - top), total);
        y = finished(y, total, gates != 0, gate);
        store_subblock(floats, rounded, halves, GRID(0) * subblocks + subblock, mine, y);
        store_interleaved(interleaved, GRID(0), subblocks, subblock, mine, y);
    }
}

#ifndef CPU
#define MAX_SPLITS 160
EXPORT(MAX_SPLITS)
#define EACH_SPLIT(j) UNROLL for (uint j = 0; j < MAX_SPLITS / WG_SUBBLOCKS; j++)

// `merge` for few rows of many splits: a work-group shares the splits of one sub-block.
// Grid: (rows, sub-blocks).
WG_KERNEL void merge_wide(MERGE_PARAMETERS) {
    local ReductionSpace space;
    local Vec parts[WG_SIZE];
    local float totals[WG_SUBBLOCKS];
    if (GRID(0) >= *live) return;
    uint position = rows[GRID(0)].position, subblocks = GRID_SIZE(1), subblock = GRID(1);
    uint row_stretch = position < border ? shared_stretch : stretch;
    uint covered = SMALLER(splits * row_stretch, seen_from(position, kept));
    sums += (ulong)GRID(0) * splits * subblocks * SUBBLOCK;
    stats += GRID(0) * splits * heads + subblock / (SIZE / SUBBLOCK);

    Share y = {0}, gate = gates_of(gates, gate_stride, subblock);
    float2 stat[MAX_SPLITS / WG_SUBBLOCKS];
    Vec sum[MAX_SPLITS / WG_SUBBLOCKS];
    EACH_SPLIT(j) {
        uint s = j * WG_SUBBLOCKS + LOCAL_ID / SUBBLOCK_LANES;
        bool used = s * row_stretch < covered;
        stat[j] = used ? stats[s * heads] : (float2)(-FLT_MAX, 0);
        sum[j] = used ? CONST_VECS(sums)[vec_of(s * subblocks + subblock, 0)] : 0;
    }
    float top = -FLT_MAX, total = 0;
    EACH_SPLIT(j) top = LARGER(top, stat[j].x);
    top = wg_max(top, space);
    EACH_SPLIT(j) {
        float share = exp(stat[j].x - top);
        total = fma(share, stat[j].y, total);
        y.part[0] = fma((Vec)share, sum[j], y.part[0]);
    }
    parts[LOCAL_ID] = y.part[0];
    if (LOCAL_ID % SUBBLOCK_LANES == 0) totals[LOCAL_ID / SUBBLOCK_LANES] = total;
    wg_sync();
    if (LOCAL_ID >= SUB_GROUP) return;
    y.part[0] = total = 0;
    TIGHT_LOOP for (uint i = 0; i < WG_SUBBLOCKS; i++) {
        y.part[0] += parts[i * SUBBLOCK_LANES + LOCAL_ID % SUBBLOCK_LANES];
        total += totals[i];
    }
    if (sinks) total = fma(weight_gain, exp(sinks[subblock / (SIZE / SUBBLOCK)] - top), total);
    y = finished(y, total, gates != 0, gate);
    store_subblock(floats, rounded, halves, GRID(0) * subblocks + subblock, LOCAL_ID < SUBBLOCK_LANES, y);
}
#endif

EXPORT(TILE_QUERIES)
