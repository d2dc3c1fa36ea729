// A mixer of the gated residual in two launches, for decode:
//
//     R += branch;   n = norm(R);   x = mean over streams of sigmoid(up * silu(down * n / streams)) * n
//
// The norm's factor is one number for each stream, so it can wait until after `down`, and no team needs a
// whole stream. Inputs lie in local memory as floats, whatever the weights' type.
#define WHOLE_TILE
#define ROWS CONSTANT(0, 1)  // 1 or JOB_ROWS
#include "activations.h"
#include "branch.h"
#include "weights.h"
#include "window.h"

// strata/ops/mixer.py agrees on these.
#define PIECE_SPANS 16  // of a stream, that a team of `lower` takes
#define TEAM_TILES 4
#define MAX_STREAMS 8
#define MAX_RANK 512

#define RUNS (TEAM / TILE)
#define PIECE_VECS (PIECE_SPANS * SPAN / VEC)
#define PIECE_RUNS (PIECE_VECS / TILE)  // each leaves a sum of squares
#define ROW_COUNT (ROWS == 1 ? 1 : *live)
#define EACH_ROW(r) EACH(r, JOB_ROWS, ROWS) if (r == 0 || r < count)
#define TOGETHER (IN_FLIGHT > 4 ? 5 : 1)  // spans

typedef Vec Inputs[JOB_ROWS][MAX_RANK / VEC];

// A run multiplies spans `first` up to `end` of a tile, whose inputs start at span `origin`.
INLINE void multiply(local float (*partials)[TEAM], global const uchar *tile, uint blocks, uint first, uint end,
                     local Inputs inputs, uint origin, uint count, uint together) {
    float sums[JOB_ROWS] = {0};
    ROLLED for (; first < end; first += together) EACH(i, TOGETHER, together) {
        // Past the end it repeats a span and drops the result: a branch would hold back the loads.
        uint span = SMALLER(first + i, end - 1);
        Block block = block_of(tile, blocks, span / BLOCK_SPANS, RUN_LANE);
        Vec weights[SPAN / VEC];
        decode_to_floats(weights, block, span % BLOCK_SPANS);
        EACH_ROW(r) {
            Vec sum = 0;
            EACH_WORD(w) sum = fma(weights[w], inputs[r][(span - origin) * (SPAN / VEC) + w], sum);
            sums[r] += first + i < end ? sum_of(sum) : 0;
        }
    }
    EACH_ROW(r) partials[r][MEMBER] = sums[r];
}

// `down` times a piece of weights * (R + branch), to sums[row][piece][stride]. It leaves R as it was.
// squares is [row][piece][PIECE_RUNS]. Grid: (groups of tiles, pieces of a stream, streams).
TEAM_KERNEL void lower(global float *sums, global float *squares, global const uchar *matrix,
                       global const float *residual, global const float *weights, BRANCH_POINTERS,
                       global const uint *live, uint spans, uint tiles, uint stride, BRANCH_NUMBERS) {
    local Inputs inputs;
    local float partials[JOB_ROWS][TEAM];
    enum { SLICES = RUNS / TEAM_TILES, SLICE_SPANS = PIECE_SPANS / SLICES };
    uint stream = GRID(2), streams = GRID_SIZE(2), blocks = streams * spans / BLOCK_SPANS;
    uint piece = stream * GRID_SIZE(1) + GRID(1), pieces = streams * GRID_SIZE(1);
    uint tile = GRID(0) * TEAM_TILES + RUN / SLICES, origin = stream * spans + GRID(1) * PIECE_SPANS;
    uint first = origin + RUN % SLICES * SLICE_SPANS, end = SMALLER(first + SLICE_SPANS, (stream + 1) * spans);
    global const uchar *bytes = tile_of(matrix, SMALLER(tile, tiles - 1), blocks);
    if (first < end) fetch_spans(block_of(bytes, blocks, first / BLOCK_SPANS, 0), first % BLOCK_SPANS, end - first);
    uint i = GRID(1) * PIECE_VECS + MEMBER % PIECE_VECS, vecs = spans * (SPAN / VEC), at = SMALLER(i, vecs - 1);
    Vec weight = CONST_VECS(weights)[stream * vecs + at];
    await_inputs();

    uint count = ROW_COUNT;
    ROLLED for (uint r = RUN / PIECE_RUNS; r < count; r += RUNS / PIECE_RUNS) {
        Vec x = CONST_VECS(residual)[(r * streams + stream) * vecs + at];
        if (terms) {
            float2 gains = GAINS(r, stream, streams);
            x = WITH_BRANCH(x, gains, r, at);
        }
        inputs[r][MEMBER % PIECE_VECS] = x * weight;
        float square = lanes_sum(i < vecs ? sum_of(x * x) : 0, TILE);
        if (squares && GRID(0) == 0 && RUN_LANE == 0)
            squares[(r * pieces + piece) * PIECE_RUNS + RUN % PIECE_RUNS] = square;
    }
    team_sync();
    multiply(partials, bytes, blocks, first, end, inputs, origin, count, SMALLER(TOGETHER, SLICE_SPANS));
    team_sync();
    if (tile >= tiles) return;
    for (uint r = RUN % SLICES; r < count; r += SLICES) {
        float sum = 0;
        UNROLL for (uint s = 0; s < SLICES; s++) sum += partials[r][(RUN / SLICES * SLICES + s) * TILE + RUN_LANE];
        sums[(r * pieces + piece) * stride + tile * TILE + RUN_LANE] = sum;
    }
}

// The rest, for one span of every stream. The columns of `sums` from `rank` on go to `low`, which so has the
// next branch's `inject`. Grid: (spans of a stream).
TEAM_KERNEL void raise(FORMS, global float *residual, global float *low, global const uchar *matrix,
                       global const float *sums, global const float *squares, global const float *weights,
                       BRANCH_POINTERS, global const uint *live, uint streams, uint rank, uint stride,
                       float epsilon, BRANCH_NUMBERS) {
    local Inputs inputs;
    local float partials[JOB_ROWS][TEAM], factors[JOB_ROWS * MAX_STREAMS];
    local Vec weighted[JOB_ROWS * MAX_STREAMS][SPAN_LANES];
    uint spans = GRID_SIZE(0), stream_pieces = divide_up(spans, PIECE_SPANS), pieces = streams * stream_pieces;
    uint slices = RUNS / (2 * streams), place = SMALLER(RUN / slices, 2 * streams - 1);
    uint blocks = rank / SPAN / BLOCK_SPANS, slice_spans = divide_up(rank / SPAN, slices);
    uint first = RUN % slices * slice_spans, end = SMALLER(first + slice_spans, rank / SPAN);
    global const uchar *bytes = tile_of(matrix, 2 * (place / 2 * spans + GRID(0)) + place % 2, blocks);
    if (first < end) fetch_spans(block_of(bytes, blocks, first / BLOCK_SPANS, 0), first % BLOCK_SPANS, end - first);
    await_inputs();

    // A line is a stream of a row. The team's halves take these two loops side by side.
    uint count = ROW_COUNT, lines = count * streams;
    ROLLED for (uint first_line = 0; first_line < lines; first_line += RUNS) {
        uint line = first_line + (RUN + RUNS / 2) % RUNS;
        float square = 0;
        if (line < lines)
            _Pragma("unroll 4") for (uint j = RUN_LANE; j < stream_pieces * PIECE_RUNS; j += TILE)
                square += squares[line * stream_pieces * PIECE_RUNS + j];
        square = lanes_sum(square, TILE);
        if (line < lines && RUN_LANE == 0) factors[line] = rsqrt(square / (spans * SPAN) + epsilon);
    }
    ROLLED for (uint line = MEMBER / SPAN_LANES; line < lines; line += TEAM_SPANS) {
        uint r = line / streams, stream = line % streams, i = vec_of(GRID(0), 0);
        Vec weight = CONST_VECS(weights)[vec_of(stream * spans + GRID(0), 0)];
        global Vec *own = AS_VECS(residual) + vec_of(line * spans + GRID(0), 0);
        Vec x = *own;
        if (terms) {
            float2 gains = GAINS(r, stream, streams);
            *own = x = WITH_BRANCH(x, gains, r, i);
        }
        weighted[line][MEMBER % SPAN_LANES] = x * weight;
    }
    team_sync();

    uint vecs = (GRID(0) ? rank : stride) / VEC;
    ROLLED for (uint item = MEMBER; item < count * vecs; item += TEAM) {
        uint r = item / vecs, i = item % vecs, line = r * streams, taken = 0;
        Vec sum = 0;
        ROLLED for (uint piece = 0; piece < pieces; piece += 2 * IN_FLIGHT) {
            Vec parts[2 * IN_FLIGHT] = {0};
            EACH(p, 2 * IN_FLIGHT, pieces - piece) parts[p] = CONST_VECS(sums + (r * pieces + piece + p) * stride)[i];
            EACH(p, 2 * IN_FLIGHT, pieces - piece) {
                sum = fma((Vec)factors[line], parts[p], sum);
                if (++taken == stream_pieces) line++, taken = 0;
            }
        }
        if (i < rank / VEC) inputs[r][i] = silu(sum * (1.0f / streams));
        else AS_VECS(low + r * stride)[i] = sum;
    }
    team_sync();
    multiply(partials, bytes, blocks, first, end, inputs, 0, count, TOGETHER);
    team_sync();

    if (MEMBER >= JOB_ROWS * SPAN_LANES) return;
    uint r = SMALLER(MEMBER / SPAN_LANES, count - 1), lane = MEMBER % SPAN_LANES;
    Vec mixed = 0;
    for (uint stream = 0; stream < streams; stream++) {
        local float *own = partials[r] + (2 * stream + lane / 4) * slices * TILE + lane % 4 * VEC;
        Vec gate = 0;
        for (uint s = 0; s < slices; s++, own += TILE) gate += (Vec)(own[0], own[1], own[2], own[3]);
        uint line = r * streams + stream;
        mixed = fma(sigmoid(gate), weighted[line][lane] * factors[line], mixed);
    }
    Share y = {{mixed * (1.0f / streams)}};
    store_span(floats, rounded, halves, r * spans + GRID(0), MEMBER / SPAN_LANES < count, y);
}
