// What both loops of matmul_xmx.cl work from.
#pragma once

// F16 and F32 weights deserve more than fp16 inputs. So further passes over each sub-block add what rounding
// left of the input, and of an F32 weight.
#ifndef PASSES
#define PASSES 1
#endif

#define EACH_FOURTH(i) UNROLL for (uint i = 0; i < 4; i++)

typedef struct {
    global const uint4 *input;
    uint fan_out;
    uint first_group;          // of the job's rows, in an interleaved input
    global const uchar *tile;  // of the matrix, which this run decodes
    bool has_tile;             // a run past the matrix's end is given the last tile, and its sums are dropped
    uint blocks;
    uint first_block, end_block;  // the work-group's split of each sum
    Codebook codebook;
} Operands;

// The sums leave through local memory, a quarter of the rows at a time, which lines them up for wide stores
// and brings gate and up together.
#define QUARTER (ROWS / 4)
typedef float4 LeavingRow[ROWS / 4 + 2];  // the padding spreads a column over the banks
