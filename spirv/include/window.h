// What changes between replays of a command list. strata/ops/records.py mirrors these layouts.
//
// Grids are sized for a shape's rows; `live` points to the number in use, and the rest exit.
#pragma once
#include "device.h"

#define PAGE 64      // tokens in a page of the KV cache
#define JOB_ROWS 8   // rows that share one reading of a matrix

typedef struct {
    uint token;
    uint position;
    uint table;  // where its sequence's page table starts, in entries
    uint cell;   // page * PAGE + place in the page
} Row;

// Rows for one expert. A pair is row * experts per row + the rank of the choice.
typedef struct {
    uint expert;
    uint count;     // 0: nothing to do
    uint pairs[1];  // as many as the product that reads it takes at once
} Job;

#define job_at(jobs, index, rows) ((__typeof__(jobs))((global uint *)(jobs) + (index) * (2 + (rows))))

// The rows of a product's job, which is number GRID(1) and has `most` at most. Dense, it has no record.
// Routed, the matrix lies `offset` bytes into its expert's slot; without one it is left for a later launch.
INLINE uint rows_of_job(global const uchar *restrict *matrix, global const Job *job, global const ulong *slots,
                        uint offset, global const uint *live, uint most) {
    if (!job) return *live > GRID(1) * most ? SMALLER(*live - GRID(1) * most, most) : 0;
    uint count = job->count, expert = job->expert;
    if (!count) return 0;
    *matrix = (global const uchar *)(slots[expert] + offset);
    return slots[expert] ? count : 0;
}
