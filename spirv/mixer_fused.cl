// A mixer of the gated residual for decode, in two launches for one row and three for several:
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
#include "budget_gpu.h"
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
#define EACH_ROW(r) EACH(r, JOB_ROWS, ROOMY ? JOB_ROWS : ROWS) if (r == 0 || r < count)
#if IN_FLIGHT > 4
#define EACH_STREAM(s) EACH(s, MAX_STREAMS, STREAMS)
#else
#define EACH_STREAM(s) ROLLED for (uint s = 0; s < STREAMS; s++)
#endif

typedef Vec Inputs[JOB_ROWS][MAX_RANK / VEC];

// A run's work: `most` spans of a tile from `first` on, but none from `end` on. Neighbouring runs take
// the same spans of different tiles, and so read the same inputs. `place` is that of its partial sums, in runs.
typedef struct {
    global const uchar *tile;
    uint blocks, first, most, end, place;
} Slice;

#define BATCH (IN_FLIGHT / 2)  // spans whose loads are in flight together
#define HOLDS_SPANS (HOLDS && BLOCK_SPANS == 1 && BLOCK_WORDS <= 16)
#define EACH_OF_BATCH(i) EACH(i, BATCH, slice.most)

// Past the end it repeats a span: a branch would hold back the loads.
INLINE uint span_at(Slice slice, uint index) { return SMALLER(slice.first + index, slice.end - 1); }

INLINE Block block_at(Slice slice, uint index) {
    return block_of(slice.tile, slice.blocks, span_at(slice, index) / BLOCK_SPANS, RUN_LANE);
}

// What can be done before the inputs are known.
INLINE void begin(Held *held, Slice slice) {
    if (HOLDS_SPANS) EACH_OF_BATCH(i) hold(held[i], block_at(slice, i));
    if (HOLDS_SPANS && slice.most <= BATCH || slice.first >= slice.end) return;
    Block block = block_of(slice.tile, slice.blocks, slice.first / BLOCK_SPANS, 0);
    fetch_spans(block, slice.first % BLOCK_SPANS, SMALLER(slice.most, slice.end - slice.first));
}

// The inputs start at span `origin`.
INLINE void multiply(local Partials partials, Held *held, Slice slice, local Inputs inputs, uint origin,
                     uint count) {
    float sums[JOB_ROWS] = {0};
    ROLLED for (uint done = 0; done < slice.most; done += BATCH) {
        if (HOLDS_SPANS && slice.most > BATCH && done) EACH_OF_BATCH(i) hold(held[i], block_at(slice, done + i));
        EACH_OF_BATCH(i) {
            uint span = span_at(slice, done + i);
            float weight = done + i < slice.most && slice.first + done + i < slice.end;
            Vec weights[SPAN_LANES];
            Block block = HOLDS_SPANS ? held_block(held[i]) : block_at(slice, done + i);
            decode_to_floats(weights, block, span % BLOCK_SPANS);
            EACH_ROW(r) {
                Vec sum = 0;
                EACH_WORD(w) sum = fma(weights[w], inputs[r][(span - origin) * SPAN_LANES + w], sum);
                sums[r] = fma(weight, sum_of(sum), sums[r]);
            }
        }
    }
    EACH_ROW(r) partials[r][slice.place * TILE + RUN_LANE] = sums[r];
}

#define MULTIPLY(rows) multiply(partials, held, slice, inputs, origin, rows)

// A team takes two rows at a time, of up to MAX_RANK inputs. Rows past the count repeat the last.
#define ROW_VECS (MAX_RANK / VEC)
#define EACH_TURN(t) EACH(t, JOB_ROWS / 2, divide_up(ROWS, 2))
#define TURN_ROW(t) (2 * (t) + RUN / (ROW_VECS / TILE))
#define SOURCE_ROW(t) SMALLER(TURN_ROW(t), count - 1)

// With several rows, every team would read all the experts' results again, so the host adds those first.
#define ONLY_PLAIN_BRANCHES if (ROWS > 1) shares = shared = 0

// `down` times a piece of weights * (R + branch), to sums[row][stream][piece][stride], and that piece's
// sum of squares. It leaves R as it was. Grid: (groups of tiles, pieces of a stream, streams).
TEAM_KERNEL void lower(global float *sums, global float *squares, global const uchar *matrix,
                       global const float *residual, global const float *weights, BRANCH_POINTERS,
                       global const uint *live, uint tiles, uint stride, BRANCH_NUMBERS) {
    local Inputs inputs;
    local Partials partials;
    local float run_squares[JOB_ROWS][PIECE_RUNS];
    allow_registers(168);
    ONLY_PLAIN_BRANCHES;
    enum { SLICES = RUNS / TEAM_TILES, SLICE_SPANS = PIECE_SPANS / SLICES };
    uint stream = GRID(2), blocks = STREAMS * SPANS / BLOCK_SPANS, vecs = SPANS * SPAN_LANES;
    uint origin = stream * SPANS + GRID(1) * PIECE_SPANS, share = RUN / TEAM_TILES, own_tile = RUN % TEAM_TILES;
    global const uchar *tile = tile_of(matrix, SMALLER(GRID(0) * TEAM_TILES + own_tile, tiles - 1), blocks);
    uint first = origin + share * SLICE_SPANS, end = (stream + 1) * SPANS;
    Slice slice = {tile, blocks, first, SLICE_SPANS, end, own_tile * SLICES + share};
    Held held[BATCH];
    begin(held, slice);
    uint i = GRID(1) * PIECE_VECS + MEMBER % PIECE_VECS, at = SMALLER(i, vecs - 1), count = ROW_COUNT;
    Vec weight = CONST_VECS(weights)[stream * vecs + at];
    await_inputs();

    if (TURN_ROW(0) < ROWS) {
        Vec x[JOB_ROWS / 2];
        EACH_TURN(t) x[t] = CONST_VECS(residual)[(SOURCE_ROW(t) * STREAMS + stream) * vecs + at];
        if (terms) EACH_TURN(t) x[t] = WITH_BRANCH(x[t], SOURCE_ROW(t), stream, STREAMS, at);
        EACH_TURN(t) {
            inputs[TURN_ROW(t)][MEMBER % PIECE_VECS] = x[t] * weight;
            float square = lanes_sum(i < vecs ? sum_of(x[t] * x[t]) : 0, TILE);
            if (RUN_LANE == 0) run_squares[TURN_ROW(t)][RUN % PIECE_RUNS] = square;
        }
    }
    team_sync();
    FOR_ROWS(count, MULTIPLY);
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

// The norm's factor for a line, which is a stream of a row.
INLINE float factor_of(global const float *squares, uint line, float epsilon) {
    float square = 0;
    EACH(p, MAX_PIECES, PIECES) square += squares[line * PIECES + p];
    float mean = square * (1.0f / (SPANS * SPAN)) + epsilon;
#ifdef PTX
    return rsqrt(mean);
#else
    return 1 / sqrt(mean);  // `join` and `raise` must agree, and OpenCL's rsqrt may round either way
#endif
}

// Vec `i` of a row's whole product with `down`. The first RANK columns become the inputs of `up`, and the
// others are the next branch's `inject`.
INLINE Vec joined(global const float *sums, global const float *squares, uint row, uint i, uint stride,
                  float epsilon) {
    Vec sum = 0;
    EACH_STREAM(stream) {
        uint line = row * STREAMS + stream;
        Vec part = 0;
        EACH(p, MAX_PIECES, PIECES) part += CONST_VECS(sums + (line * PIECES + p) * stride)[i];
        sum = fma((Vec)factor_of(squares, line, epsilon), part, sum);
    }
    return i < RANK / VEC ? silu(sum * (1.0f / STREAMS)) : sum;
}

// For several rows, what each team of `raise` does for itself with one. Grid: (rows).
TEAM_KERNEL void join(global float *low, global const float *sums, global const float *squares,
                      global const uint *live, uint stride, float epsilon) {
    allow_registers(128);
    bool idle = GRID(0) >= *live || MEMBER >= stride / VEC;
    await_inputs();
    if (!idle) AS_VECS(low + GRID(0) * stride)[MEMBER] = joined(sums, squares, GRID(0), MEMBER, stride, epsilon);
}

// The rest, for one span of every stream. `low` gets or has each row's `inject`. Grid: (SPANS).
TEAM_KERNEL void raise(FORMS, global float *residual, global float *low, global const uchar *matrix,
                       global const float *sums, global const float *squares, global const float *weights,
                       BRANCH_POINTERS, global const uint *live, uint stride, float epsilon, BRANCH_NUMBERS) {
    local Inputs inputs;
    local Partials partials;
    local Vec normed[JOB_ROWS * MAX_STREAMS][SPAN_LANES];
    allow_registers(168);
    ONLY_PLAIN_BRANCHES;
    uint slices = UP_SLICES, share = RUN / 2 % slices, own_tile = RUN / 2 / slices * 2 + RUN % 2;
    uint blocks = RANK / SPAN / BLOCK_SPANS, origin = 0, count = ROW_COUNT, lane = MEMBER % SPAN_LANES;
    uint span = SMALLER(own_tile / 2, STREAMS - 1) * SPANS + GRID(0);
    global const uchar *tile = tile_of(matrix, 2 * span + RUN % 2, blocks);
    Slice slice = {tile, blocks, share * UP_SPANS, UP_SPANS, RANK / SPAN, own_tile * slices + share};
    Held held[BATCH];
    begin(held, slice);
    fetch_early(weights + span * SPAN);
    await_inputs();

    Vec lows[JOB_ROWS / 2];
    uint i = SMALLER(MEMBER % ROW_VECS, RANK / VEC - 1);
    if (ROWS > 1) EACH_TURN(t) lows[t] = CONST_VECS(low + SOURCE_ROW(t) * stride)[i];
    // With one row, the team's last members take this loop while its first join the sums.
    ROLLED for (uint line = (TEAM - 1 - MEMBER) / SPAN_LANES; line < count * STREAMS; line += TEAM_SPANS) {
        uint r = ROWS == 1 ? 0 : line / STREAMS, stream = line - r * STREAMS;
        global Vec *own = AS_VECS(residual) + vec_of(line * SPANS + GRID(0), 0);
        Vec x = *own, weight = CONST_VECS(weights)[vec_of(stream * SPANS + GRID(0), 0)];
        float factor = factor_of(squares, line, epsilon);
        if (terms) *own = x = WITH_BRANCH(x, r, stream, STREAMS, vec_of(GRID(0), 0));
        normed[line][lane] = x * weight * factor;
    }
    if (ROWS > 1) {
        EACH_TURN(t) inputs[TURN_ROW(t)][MEMBER % ROW_VECS] = lows[t];
    } else if (MEMBER < stride / VEC) {
        Vec sum = joined(sums, squares, 0, MEMBER, stride, epsilon);
        if (MEMBER < RANK / VEC) inputs[0][MEMBER] = sum;
        else if (GRID(0) == 0) AS_VECS(low)[MEMBER] = sum;
    }
    team_sync();
    FOR_ROWS(count, MULTIPLY);
    team_sync();

    if (MEMBER >= JOB_ROWS * SPAN_LANES) return;
    uint r = SMALLER(MEMBER / SPAN_LANES, count - 1);
    Vec mixed = 0;
    EACH_STREAM(stream) {
        Vec gate = sigmoid(total_of(partials[r], slices, stream * SPAN_LANES + lane));
        mixed = fma(gate, normed[r * STREAMS + stream][lane], mixed);
    }
    Share y = {{mixed * (1.0f / STREAMS)}};
    store_span(floats, rounded, halves, r * SPANS + GRID(0), MEMBER / SPAN_LANES < count, y);
}
