// `matmul` for prompts, on matrix engines. A work-group takes up to 128 rows of the input, in fp16, through 128
// rows of the matrix, which it decodes to fp16 a sub-block at a time. Grid: (groups of 8 tiles, jobs, splits).
#define GPU_WG_SIZE 128
#include "common/budget_gpu.h"
#include "common/gating.h"
#include "common/interleaved.h"
#include "common/tile.h"
#include "jobs.h"
#include "rounding.h"
#if SUB_GROUP >= 16
#define WHOLE_TILE
#endif
#include "weights.h"

#define ROWS 128  // of a job
#define TILES (ROWS / SIDE)
#include "xmx_operands.h"

// Either loop has `multiply_job` fill a sub-group's JobSums, and `hand_over` put a quarter of them in local memory.
#ifdef LANES_HOLD_COLUMNS
#include "xmx_in_registers.h"
#else
#include "xmx_in_local.h"
#endif

// Where the results go. Any form may be null.
typedef struct {
    global float *floats;
    global ushort *halves;
    global HalfVec *interleaved;
    local const uint *rows;  // in the first two forms, for each row of the job
    uint first_group;        // in the last
    uint stride, tiles;
    uint part_bits;                 // the matrix has 1 << part_bits parts, which are joined
    global const HalfVec *streams;  // that they are the gates of, or null
    global const float *gate_biases, *up_biases;  // of the job's expert, or null
    uint activation;
} Output;

#define MAX_STREAMS 4

// Returns the mean over streams of sigmoid(sums) * streams, for four columns of a row. `fours` sums lie between
// one stream's and the next's. The streams are in the form in which this card's matmuls read their input.
INLINE Vec mean_of_streams(Output output, local const float4 *sums, uint fours, uint row, uint column) {
    uint count = 1 << output.part_bits, width = output.tiles * (TILE / 4);
    HalfVec values[MAX_STREAMS];
    UNROLL for (uint s = 0; s < MAX_STREAMS; s++) {
        uint four = (s & count - 1) * width + column;  // a load behind a branch would wait for the one before
#ifdef LANES_HOLD_COLUMNS
        values[s] = output.streams[interleaved_four_at(row, count * width / (SUBBLOCK / 4), four)];
#else
        values[s] = output.streams[row * count * width + four];
#endif
    }
    Vec sum = 0;
    EACH(s, MAX_STREAMS, count) sum = fma(sigmoid(sums[s * fours]), from_half(values[s]), sum);
    return sum * (1.0f / count);
}

// Writes so many of the job's rows from `first` on, which lie in `sums`.
INLINE void write_rows(Output output, local const LeavingRow *sums, uint first, uint count) {
    uint shift = 5 - output.part_bits, fours = 1 << shift;  // of a row, that the work-group has
    uint own = LOCAL_ID & fours - 1, column = GRID(0) * fours + own;
    if (column >= output.tiles * (TILE / 4)) return;
    Vec gate_bias = 0, up_bias = 0;
    if (output.gate_biases)
        gate_bias = CONST_VECS(output.gate_biases)[column], up_bias = CONST_VECS(output.up_biases)[column];
    ROLLED for (uint r = LOCAL_ID >> shift; r < count; r += WG_SIZE >> shift) {
        ulong start = (ulong)output.rows[first + r] * output.stride;
        Vec four = sums[r][own];
        if (output.streams) four = mean_of_streams(output, sums[r] + own, fours, output.rows[first + r], column);
        else if (output.part_bits)
            four = gated_unit(four + gate_bias, sums[r][own + fours] + up_bias, output.activation, false);
        if (output.floats) AS_VECS(output.floats + start)[column] = four;
        if (!output.halves && !output.interleaved) continue;
        HalfVec rounded = to_half(within_half(four));
        if (output.halves) ((global HalfVec *)(output.halves + start))[column] = rounded;
        if (output.interleaved) {
            uint row = output.first_group * GROUP_ROWS + first + r;
            output.interleaved[interleaved_four_at(row, output.stride / SUBBLOCK, column)] = rounded;
        }
    }
}

// Multiplies a job of `dense_rows` rows at most, or of as many as its record has. In the interleaved form, a
// routed job's rows are the groups from `first_groups[job]` on.
// The matrix is 1, 2 or 4 `parts` of `tiles` tiles, and a work-group takes equally many tiles of each. With
// `streams`, a part gives each stream's gates, and the result is the mean of the gated streams. Otherwise two parts
// are gate and up, and the result is activation(gate * input) * (up * input).
// A matrix of one part may have several splits (split-K), none of them empty. Each sums a stretch of the blocks,
// and leaves `floats` as [row][split][column], for `sum_splits` in rowwise.cl.
WG_KERNEL void matmul(global float *restrict floats, global ushort *restrict halves,
                      global HalfVec *restrict interleaved, MATMUL_READS(uint4),
                      global const uint *restrict first_groups, global const HalfVec *restrict streams,
                      GATING_POINTERS, MATMUL_NUMBERS, uint output_stride, uint dense_rows, uint parts,
                      uint activation) {
    local struct {
        CodebookCopy codebook;  // first, so that a look-up has no offset to add
        union {
            Buffers buffers;
            LeavingRow sums[QUARTER];
        };
        uint output_rows[ROWS];
    } space;
    JobRows job;
    if (!take_job(&job, &matrix, live, jobs, slots, offset, job_size(ROWS, jobs, dense_rows), true)) return;
    space.output_rows[LOCAL_ID] = output_row(job, LOCAL_ID);
    uint first_group = first_groups ? first_groups[GRID(1)] : job.first / GROUP_ROWS;
    uint part_bits = parts / 2, part_tiles = TILES >> part_bits;
    uint tile = GRID(0) * part_tiles + (RUN & part_tiles - 1), first_tile = (RUN << part_bits) / TILES * tiles;
    uint split_blocks = divide_up(blocks, GRID_SIZE(2)), first_block = GRID(2) * split_blocks;
    Operands operands = {
        .input = input,
        .fan_out = fan_out,
        .first_group = first_group,
        .tile = tile_of(matrix, first_tile + SMALLER(tile, tiles - 1), blocks),
        .has_tile = tile < tiles,
        .blocks = blocks,
        .first_block = first_block,
        .end_block = SMALLER(first_block + split_blocks, blocks),
        .codebook = load_codebook(space.codebook),
    };
    JobSums sums = {0};
    multiply_job(sums, space.buffers, operands, space.output_rows, job.count);

    floats += GRID(2) * tiles * TILE;
    if (gate_biases) gate_biases += job.record->expert * tiles * TILE, up_biases += job.record->expert * tiles * TILE;
    Output output = {floats, halves,    interleaved, space.output_rows, first_group, output_stride,
                     tiles,  part_bits, streams,     gate_biases,       up_biases,   activation};
    EACH(quarter, 4, divide_up(job.count, QUARTER)) {
        wg_sync();
        hand_over(space.sums, sums, quarter, job.count);
        wg_sync();
        write_rows(output, space.sums, quarter * QUARTER, SMALLER(job.count - quarter * QUARTER, QUARTER));
    }
}

EXPORT(ROWS)

EXPORT(READS_INTERLEAVED)
