// What changes between replays of a command list. strata/ops/records.py mirrors these layouts.
//
// Grids are sized for a shape's rows; `live` points to the number in use, and the rest exit.
#pragma once
#include "device.h"

#define PAGE 64      // tokens in a page of the KV cache
#define JOB_ROWS 8   // rows that share one reading of a matrix
#define MAX_EXPERTS 1024

// Calls ACTION with a number of rows that covers `count`. With registers to spare, that is one of a few
// literals: a test for each row would make every load wait for the row before.
#ifdef PTX
#define FOR_ROWS(count, ACTION)                                                                    \
    if (ROWS == 1 || (count) == 1) ACTION(1);                                                      \
    else if ((count) == 2) ACTION(2);                                                              \
    else if ((count) <= 4) ACTION(4);                                                              \
    else ACTION(JOB_ROWS)
#else
#define FOR_ROWS(count, ACTION) ACTION(count)
#endif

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
