// The sparse indexer: it scores each finished block of RATIO positions, and a row attends to the best.
//
// A block's key is pooled from raw keys, some of which may be older than the window. Those lie in
// `recent` [sequence][RECENT][SIZE + RECENT_TAIL], by position, each followed by its row's place for rope.
// Pooled keys are fp16, [cell / RATIO][SIZE], and are rotated as their block's first row is.
#include "rope.h"
#include "common/reductions.h"
#include "common/window.h"

#define SIZE CONSTANT(0, 128)
#define MAX_SIZE 256
#define HEADS CONSTANT(1, 4)
#define RATIO CONSTANT(2, 4)
#define RECENT (RATIO + JOB_ROWS)  // an open block outlives a whole window of rejected rows
#define RECENT_TAIL 16             // words after a raw key, which keep the next one aligned
#define VECS (SIZE / VEC)

INLINE uint blocks_before(Row row) { return (row.position + 1) / RATIO; }

INLINE uint first_cell(global const uint *pages, Row row, uint block) {
    return pages[row.table + block * RATIO / PAGE] * PAGE + block * RATIO % PAGE;
}

INLINE uint recent_start(Row row, uint table_entries, uint position) {
    return (row.table / table_entries * RECENT + position % RECENT) * (SIZE + RECENT_TAIL);
}

// Vec `i` of the mean of the raw keys that end at the work-group's row. Four are asked for at once.
INLINE Vec block_mean(global const float *k, global const float *recent, global const Row *rows, uint stride,
                      uint table_entries, uint i) {
    Row row = rows[GRID(0)];
    Vec mean = 0, raw[4];
    for (uint first = 0; first < RATIO; first += 4) {
        EACH(j, 4, RATIO) {
            uint back = first + j, number = GRID(0) - SMALLER(back, GRID(0));
            global const float *old = recent + recent_start(row, table_entries, row.position - back);
            global const float *fresh = k + (ulong)number * stride;
            bool in_window = back <= GRID(0) & rows[number].table == row.table;
            raw[j] = CONST_VECS(in_window ? fresh : old)[i];
        }
        EACH(j, 4, RATIO) mean = fma(raw[j], (Vec)(1.0f / RATIO), mean);
    }
    return mean;
}

// The place for rope of the first row of the block that ends at the work-group's row.
INLINE uint2 block_place(global const float *recent, global const Row *rows, uint table_entries) {
    Row row = rows[GRID(0)];
    uint back = RATIO - 1, number = GRID(0) - SMALLER(back, GRID(0));
    uint2 old = *(global const uint2 *)(recent + recent_start(row, table_entries, row.position - back) + SIZE);
    bool in_window = back <= GRID(0) & rows[number].table == row.table;
    return in_window ? place_of(rows[number]) : old;
}

// Norms and rotates a row's queries, if it has blocks to choose among, and the key of the block that it
// finishes. Grid: (rows, any number of work-groups sharing the heads and the key).
WG_KERNEL void prepare(global float *queries, global ushort *pooled, global const float *q,
                       global const float *k, global const float *recent, global const float *q_weights,
                       global const float *k_weights, global const ulong *inv_freqs, global const Row *rows,
                       global const uint *live, uint stride, uint table_entries, uint kept, uint rotary_dim,
                       uint adjacent, uint line_pairs, uint column_pairs, float gain, float epsilon) {
    local ReductionSpace space;
    local Vec head[MAX_SIZE / VEC];
    local float2 angles[MAX_SIZE / 2];
    if (GRID(0) >= *live) return;
    Row row = rows[GRID(0)];
    for (uint h = GRID(1); h <= HEADS; h += GRID_SIZE(1)) {
        bool query = h < HEADS;
        if (query ? blocks_before(row) <= kept : (row.position + 1) % RATIO) continue;
        uint2 place = query ? place_of(row) : block_place(recent, rows, table_entries);
        // The work-group's far end finds the angles while its near end waits for the head.
        for (uint pair = WG_SIZE - 1 - LOCAL_ID; pair < rotary_dim / 2; pair += WG_SIZE)
            angles[pair] = gain * angle_at(inv_freqs[pair], axis_position(place, pair, line_pairs, column_pairs));
        Vec squares = 0;
        for (uint i = LOCAL_ID; i < VECS; i += WG_SIZE) {
            Vec weight = CONST_VECS(query ? q_weights : k_weights)[i];
            Vec x = query ? CONST_VECS(q + (ulong)GRID(0) * stride)[h * VECS + i]
                          : block_mean(k, recent, rows, stride, table_entries, i);
            squares = fma(x, x, squares);
            head[i] = x * weight;
        }
        float scale = rsqrt(wg_sum(sum_of(squares), space) / SIZE + epsilon);

        local float *values = (local float *)head;
        for (uint pair = LOCAL_ID; pair < rotary_dim / 2; pair += WG_SIZE) {
            float2 angle = angles[pair];
            uint2 at = pair_indices(pair, rotary_dim, adjacent);
            float a = values[at.x], b = values[at.y];
            values[at.x] = a * angle.x - b * angle.y;
            values[at.y] = a * angle.y + b * angle.x;
        }
        wg_sync();
        for (uint i = LOCAL_ID; i < VECS; i += WG_SIZE) {
            if (query) AS_VECS(queries)[(GRID(0) * HEADS + h) * VECS + i] = head[i] * scale;
            else ((global HalfVec *)pooled)[(ulong)(row.cell / RATIO) * VECS + i] = to_half(head[i] * scale);
        }
    }
}

// Keeps the raw keys and places for rope of the window's last rows. Grid: (RECENT at most).
WG_KERNEL void remember(global float *recent, global const float *k, global const Row *rows,
                        global const uint *live, uint stride, uint table_entries) {
    if (GRID(0) >= *live) return;
    uint number = *live - 1 - GRID(0);
    global Vec *place = AS_VECS(recent + recent_start(rows[number], table_entries, rows[number].position));
    for (uint i = LOCAL_ID; i < VECS; i += WG_SIZE) place[i] = CONST_VECS(k + (ulong)number * stride)[i];
    if (LOCAL_ID == 0) *(global uint2 *)(place + VECS) = place_of(rows[number]);
}

#define TOGETHER 4  // heads that share one reading of a key

INLINE global const HalfVec *key_of(global const ushort *pooled, global const uint *pages, Row row,
                                    uint block) {
    return (global const HalfVec *)pooled + (ulong)(first_cell(pages, row, block) / RATIO) * VECS;
}

// `score`, for rows of any sequences, and `score_tiles`, for a prompt's, fill scores[row - first][block].
// A score is never NaN or negative, so scores order as their bits do.
// Grid: (work-groups sharing the blocks, rows or tiles of them).
#define SCORE_PARAMETERS                                                                           \
    global float *restrict scores, global const float *restrict queries,                           \
        global const ushort *restrict pooled, global const uint *restrict pages,                   \
        global const Row *restrict rows, global const uint *restrict live, uint first, uint stride, uint kept
#ifdef CPU
#include "indexer_cpu.h"
#else
#include "indexer_gpu.h"
#endif

// Fills selection[row][kept + 1] with the first cells of the `kept` best blocks, in order of position, and
// then of the open block. Ties go to the lower block. Grid: (rows from `first` on).
WG_KERNEL void choose(global uint *restrict selection, global const float *restrict scores,
                      global const uint *restrict pages, global const Row *restrict rows,
                      global const uint *restrict live, uint first, uint stride, uint kept) {
    local ReductionSpace space;
    local Choosing own;
    if (first + GRID(0) >= *live) return;
    Row row = rows[first + GRID(0)];
    uint blocks = blocks_before(row);
    scores += (ulong)GRID(0) * stride;
    selection += (ulong)(first + GRID(0)) * (kept + 1);
    if (LOCAL_ID == 0) selection[SMALLER(blocks, kept)] = row.cell / RATIO * RATIO;
    if (blocks <= kept) {
        for (uint block = LOCAL_ID; block < blocks; block += WG_SIZE)
            selection[block] = first_cell(pages, row, block);
        return;
    }
    list_best(selection, scores, pages, row, kept, &own, space);
}

EXPORT(STRETCH)
EXPORT(TILE_ROWS)
EXPORT(MAX_SIZE)
EXPORT(RECENT_TAIL)
