// A product's job: the rows that share one reading of a matrix. It is number GRID(1).
//
// Dense, it has no record, and is the next `most` rows of the window. Routed, the matrix lies `offset` bytes
// into the slot of the job's expert, and one without a slot is left for a later launch. A pair's output row
// is the pair, and its input row is pair / fan_out.
#pragma once
#include "window.h"

#define PRODUCT_READS(Input)                                                                       \
    global const uchar *restrict matrix, global const Input *restrict input,                       \
        global const uint *restrict live, global const Job *restrict jobs, global const ulong *restrict slots
#define PRODUCT_NUMBERS uint offset, uint fan_out, uint tiles, uint blocks

// The rows that a card's job takes: a routed one as many as its record has room for.
#define JOB_SIZE (ROWS == 1 | jobs != 0 ? ROWS : dense_rows)

// Sets `job` and `count`, and points `matrix` at the weights, or returns from the kernel.
#define TAKE_JOB(most)                                                                             \
    global const Job *job = jobs ? job_at(jobs, GRID(1), most) : 0;                                \
    uint first_row = GRID(1) * (most), count = 1;                                                  \
    if (job) {                                                                                     \
        uint expert = job->expert;                                                                 \
        if (ROWS > 1) count = job->count;                                                          \
        if (!job->count || !slots[expert]) return;                                                 \
        matrix = (global const uchar *)(slots[expert] + offset);                                   \
    } else if (ROWS > 1) {                                                                         \
        if (first_row >= *live) return;                                                            \
        count = SMALLER(*live - first_row, most);                                                  \
    }

// Rows past the count repeat the last.
#define OUTPUT_ROW(r) (job ? job->pairs[SMALLER(r, count - 1)] : first_row + SMALLER(r, count - 1))
#define BLOCK_INPUT (BLOCK_SPANS * SPAN_INPUT)
#define INPUT_START(r) (OUTPUT_ROW(r) / fan_out * blocks * BLOCK_INPUT)
