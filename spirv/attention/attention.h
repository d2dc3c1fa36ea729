// What the attention kernels share: their constants, their parameters and what a row sees.
#pragma once
#include "cache.h"

#define SIZE CONSTANT(0, 64)  // of a head
#ifndef MAX_SIZE
#define MAX_SIZE 256
#endif
#define GROUP CONSTANT(1, 1)  // query heads per KV head
#define RATIO CONSTANT(2, 0)
#define KEY_BITS CONSTANT(3, 16)
#define VALUE_BITS CONSTANT(4, 16)
#define WINDOW CONSTANT(5, 0)  // the positions that a row sees at most, with its own; 0 for all. It excludes a RATIO

// The parameters of attend_prompt and attend_rows.
// `kept` is the most blocks in a selection. A prompt's rows before position `border` see all that
// precedes them and share its reading, and the others are taken singly.
#define ATTEND_PARAMETERS                                                                          \
    global float *restrict sums, global float2 *restrict stats, global const float *restrict queries, \
        global const uchar *restrict keys, global const uchar *restrict values,                    \
        global const uint *restrict pages, global const uint *restrict selection,                  \
        global const Row *restrict rows, global const uint *restrict live, uint kv_heads, uint splits, \
        uint kept, uint border

// The number of cells that a row sees.
INLINE uint seen_from(uint position, uint kept) {
    return RATIO ? SMALLER(position + 1, kept * RATIO + ((position + 1) & (RATIO - 1))) : position + 1;
}

// The number of the first of those that its window hides. They are read all the same, and must be finite.
INLINE uint hidden_from(uint position) { return WINDOW ? LARGER(position + 1, WINDOW) - WINDOW : 0; }

// Where the first of a split's stretches starts that is not wholly among the `hidden` cells.
INLINE uint first_start(uint split, uint splits, uint stretch, uint hidden) {
    return (WINDOW ? divide_up(LARGER(hidden / stretch, split) - split, splits) * splits + split : split) * stretch;
}

// Cell `index` of those that row `number` sees.
INLINE uint selected_cell(global const uint *selection, uint kept, uint number, uint index) {
    return selection[(ulong)number * (kept + 1) + index / LARGER(RATIO, 1)] + (index & (RATIO - 1));
}

INLINE uint paged_cell(global const uint *pages, uint table, uint position) {
    return pages[table + position / PAGE] * PAGE + position % PAGE;
}

INLINE uint rows_before(uint border, global const Row *rows, uint live) {
    return SMALLER(live, border - SMALLER(border, rows->position));
}

// Where query `number` of a KV head lies among all heads, counting queries as [row][GROUP].
INLINE uint head_index(uint number, uint kv_head, uint kv_heads, uint split, uint splits) {
    return ((number / GROUP * splits + split) * kv_heads + kv_head) * GROUP + number % GROUP;
}

EXPORT(MAX_SIZE)
