// The records that describe a window, which change between replays of a command list.
// strata/ops/records.py has their layouts for the host, and a test holds it to the manifest.
//
// Grids are sized for a shape's rows; `live` points to the number in use, and the rest exit.
#pragma once
#include "device.h"

#define PAGE 64      // tokens in a page of the KV cache
#define JOB_ROWS 8   // rows that share one reading of a matrix
#define MAX_EXPERTS 1024

// One token of the window.
typedef struct {
    uint token;
    uint position;       // its index in the sequence, which the causal mask, pages and rings go by
    uint table;          // where its sequence's page table starts, in entries
    uint cell;           // page * PAGE + place in the page
    uint rope_position;  // what RoPE rotates it by: its position, less what the images before it have saved
    uint image;          // 0 for text. Otherwise IMAGE_ROW | its line in the image << 16 | its column
} Row;

#define IMAGE_ROW 0x80000000u

// Rows for one expert. A pair is row * experts per row + the rank of the choice.
typedef struct {
    uint expert;
    uint count;     // 0: nothing to do
    uint pairs[1];  // as many as the matmul that reads it takes at once
} Job;

#define job_at(jobs, index, rows) ((__typeof__(jobs))((global uint *)(jobs) + (index) * (2 + (rows))))

EXPORT(PAGE)
EXPORT(JOB_ROWS)
EXPORT(IMAGE_ROW)
EXPORT(MAX_EXPERTS)
