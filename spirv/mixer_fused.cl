// A mixer of the gated residual in two launches, for decode:
//
//     R += branch;   n = norm(R);   x = mean over streams of sigmoid(up * silu(down * n / streams)) * n
//
// The norm's factor is one number for each stream, so it can wait until after `down`, and no team needs a
// whole stream. Inputs lie in local memory as floats, whatever the weights' type.
#define WHOLE_TILE
#define ROWS CONSTANT(0, 1)  // 1 or JOB_ROWS
#define STREAMS CONSTANT(1, 4)
#define SPANS CONSTANT(2, 80)  // of a stream
#define RANK CONSTANT(3, 320)
// NVIDIA's compiler does not fold a division by such a constant, so the host gives these quotients too.
#define UP_SLICES CONSTANT(4, 2)  // runs for each tile of `up`
#define UP_SPANS CONSTANT(5, 5)   // that each of them takes
#include "activations.h"
#include "branch.h"
#include "partials.h"
#include "weights.h"

// strata/ops/mixer.py agrees on these.
#define PIECE_SPANS 16  // of a stream, that a team of `lower` takes
#define TEAM_TILES 4
#define MAX_STREAMS 8
#define MAX_PIECES 8
#define MAX_RANK 512

#define RUNS (TEAM / TILE)
#define PIECES divide_up(SPANS, PIECE_SPANS)
#define PIECE_VECS (PIECE_SPANS * SPAN_LANES)
#define PIECE_RUNS (PIECE_VECS / TILE)
#define ROW_COUNT (ROWS == 1 ? 1 : *live)
#define EACH_ROW(r) EACH(r, JOB_ROWS, ROWS) if (r == 0 || r < count)
#if IN_FLIGHT > 4
#define EACH_STREAM(s) EACH(s, MAX_STREAMS, STREAMS)
#else
#define EACH_STREAM(s) ROLLED for (uint s = 0; s < STREAMS; s++)
#endif

typedef Vec Inputs[JOB_ROWS][MAX_RANK / VEC];

// A run multiplies `most` spans of a tile from `first` on, but none from `end` on. The inputs start at span
// `origin`.
INLINE void multiply(local Partials partials, global const uchar *tile, uint blocks, uint first, uint most,
                     uint end, local Inputs inputs, uint origin, uint count) {
    float sums[JOB_ROWS] = {0};
    uint together = ROWS == 1 ? SMALLER(most, IN_FLIGHT / 2) : 1;
    ROLLED for (uint done = 0; done < most; done += together) EACH(i, IN_FLIGHT / 2, together) {
        // Past the end it repeats a span with no weight: a branch would hold back the loads.
        uint span = SMALLER(first + done + i, end - 1);
        float weight = done + i < most && first + done + i < end;
        Vec weights[SPAN_LANES];
        decode_to_floats(weights, block_of(tile, blocks, span / BLOCK_SPANS, RUN_LANE), span % BLOCK_SPANS);
        EACH_ROW(r) {
            Vec sum = 0;
            EACH_WORD(w) sum = fma(weights[w], inputs[r][(span - origin) * SPAN_LANES + w], sum);
            sums[r] = fma(weight, sum_of(sum), sums[r]);
        }
    }
    EACH_ROW(r) partials[r][MEMBER] = sums[r];
}

INLINE void fetch(global const uchar *tile, uint blocks, uint first, uint most, uint end) {
    Block block = block_of(tile, blocks, first / BLOCK_SPANS, 0);
    if (first < end) fetch_spans(block, first % BLOCK_SPANS, SMALLER(most, end - first));
}

// `down` times a piece of weights * (R + branch), to sums[row][stream][piece][stride], and that piece's
// sum of squares. It leaves R as it was. Grid: (groups of tiles, pieces of a stream, streams).
TEAM_KERNEL void lower(global float *sums, global float *squares, global const uchar *matrix,
                       global const float *residual, global const float *weights, BRANCH_POINTERS,
                       global const uint *live, uint tiles, uint stride, BRANCH_NUMBERS) {
    local Inputs inputs;
    local Partials partials;
    local float run_squares[JOB_ROWS][PIECE_RUNS];
    allow_registers(128);
    enum { SLICES = RUNS / TEAM_TILES, SLICE_SPANS = PIECE_SPANS / SLICES };
    uint stream = GRID(2), blocks = STREAMS * SPANS / BLOCK_SPANS, vecs = SPANS * SPAN_LANES;
    uint origin = stream * SPANS + GRID(1) * PIECE_SPANS, first = origin + RUN % SLICES * SLICE_SPANS;
    uint own_tile = SMALLER(GRID(0) * TEAM_TILES + RUN / SLICES, tiles - 1);
    global const uchar *tile = tile_of(matrix, own_tile, blocks);
    fetch(tile, blocks, first, SLICE_SPANS, (stream + 1) * SPANS);
    uint i = GRID(1) * PIECE_VECS + MEMBER % PIECE_VECS, at = SMALLER(i, vecs - 1);
    Vec weight = CONST_VECS(weights)[stream * vecs + at];
    await_inputs();

    uint count = ROW_COUNT;
    ROLLED for (uint r = RUN / PIECE_RUNS; r < count; r += RUNS / PIECE_RUNS) {
        Vec x = CONST_VECS(residual)[(r * STREAMS + stream) * vecs + at];
        if (terms) x = WITH_BRANCH(x, r, stream, STREAMS, at);
        inputs[r][MEMBER % PIECE_VECS] = x * weight;
        float square = lanes_sum(i < vecs ? sum_of(x * x) : 0, TILE);
        if (RUN_LANE == 0) run_squares[r][RUN % PIECE_RUNS] = square;
    }
    team_sync();
    multiply(partials, tile, blocks, first, SLICE_SPANS, (stream + 1) * SPANS, inputs, origin, count);
    team_sync();

    uint r = RUN % JOB_ROWS, piece = (r * STREAMS + stream) * PIECES + GRID(1);
    uint column = GRID(0) * TILE + RUN_LANE;
    if (r >= count) return;
    if (RUN < JOB_ROWS) {
        if (column < 4 * tiles)
            AS_VECS(sums + piece * stride)[column] = total_of(partials[r], SLICES, RUN_LANE);
    } else if (squares && column == 0) {
        float square = 0;
        UNROLL for (uint run = 0; run < PIECE_RUNS; run++) square += run_squares[r][run];
        squares[piece] = square;
    }
}

// The rest, for one span of every stream. The columns of `sums` from RANK on go to `low`, which so has the
// next branch's `inject`. Grid: (SPANS).
TEAM_KERNEL void raise(FORMS, global float *residual, global float *low, global const uchar *matrix,
                       global const float *sums, global const float *squares, global const float *weights,
                       BRANCH_POINTERS, global const uint *live, uint stride, float epsilon, BRANCH_NUMBERS) {
    local Inputs inputs;
    local Partials partials;
    local float factors[JOB_ROWS * MAX_STREAMS];  // a line is a stream of a row
    local Vec weighted[JOB_ROWS * MAX_STREAMS][SPAN_LANES];
    allow_registers(128);
    uint slices = UP_SLICES, place = SMALLER(RUN / slices, 2 * STREAMS - 1), lane = MEMBER % SPAN_LANES;
    uint blocks = RANK / SPAN / BLOCK_SPANS, first = RUN % slices * UP_SPANS;
    global const uchar *tile = tile_of(matrix, 2 * (place / 2 * SPANS + GRID(0)) + place % 2, blocks);
    fetch(tile, blocks, first, UP_SPANS, RANK / SPAN);
    fetch_early(weights + (place / 2 * SPANS + GRID(0)) * SPAN);
    await_inputs();

    // The team's last members take this loop while its first take the next.
    uint count = ROW_COUNT;
    ROLLED for (uint line = (TEAM - 1 - MEMBER) / SPAN_LANES; line < count * STREAMS; line += TEAM_SPANS) {
        uint r = ROWS == 1 ? 0 : line / STREAMS, stream = line - r * STREAMS;
        global Vec *own = AS_VECS(residual) + vec_of(line * SPANS + GRID(0), 0);
        Vec x = *own, weight = CONST_VECS(weights)[vec_of(stream * SPANS + GRID(0), 0)];
        if (terms) *own = x = WITH_BRANCH(x, r, stream, STREAMS, vec_of(GRID(0), 0));
        weighted[line][lane] = x * weight;
    }
    uint vecs = (RANK + TILE) / VEC;
    ROLLED for (uint item = MEMBER; item < count * vecs; item += TEAM) {
        uint r = ROWS == 1 ? 0 : item / vecs, i = SMALLER(item - r * vecs, stride / VEC - 1);
        Vec sum = 0;
        EACH_STREAM(stream) {
            uint first = (r * STREAMS + stream) * PIECES;
            Vec part = 0;
            float square = 0;
            EACH(p, MAX_PIECES, PIECES) {
                part += CONST_VECS(sums + (first + p) * stride)[i];
                square += squares[first + p];
            }
            float factor = rsqrt(square * (1.0f / (SPANS * SPAN)) + epsilon);
            sum = fma((Vec)factor, part, sum);
            if (i == 0) factors[r * STREAMS + stream] = factor;
        }
        if (item - r * vecs < RANK / VEC) inputs[r][i] = silu(sum * (1.0f / STREAMS));
        else if (GRID(0) == 0 && RANK < stride) AS_VECS(low + r * stride)[i] = sum;
    }
    team_sync();
    multiply(partials, tile, blocks, first, UP_SPANS, RANK / SPAN, inputs, 0, count);
    team_sync();

    if (MEMBER >= JOB_ROWS * SPAN_LANES) return;
    uint r = SMALLER(MEMBER / SPAN_LANES, count - 1);
    Vec mixed = 0;
    EACH_STREAM(stream) {
        Vec gate = sigmoid(total_of(partials[r], slices, stream * SPAN_LANES + lane));
        mixed = fma(gate, weighted[r * STREAMS + stream][lane] * factors[r * STREAMS + stream], mixed);
    }
    Share y = {{mixed * (1.0f / STREAMS)}};
    store_span(floats, rounded, halves, r * SPANS + GRID(0), MEMBER / SPAN_LANES < count, y);
}
