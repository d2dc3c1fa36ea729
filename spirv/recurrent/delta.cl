// The gated delta rule (see delta.h). A work-group takes a strip of a state, and a CPU vector or a GPU run
// holds one of its lines.
#include "delta.h"

#ifdef CPU
typedef float16 Line;
#define LANES 1
#define RUNS 1
#define RUN 0
#define RUN_LANE 0
#define COLUMN IOTA
#define CHAINS (HAS_AVX512 ? 8 : 4)  // independent sums, to hide the latency of fma
#else
typedef float Line;
#define LANES STRIP
#define RUNS (WG_SIZE / STRIP)
#define COLUMN RUN_LANE
#define CHAINS 1
#endif

// This work-item's part of the 16 floats at an address, and of line `i` of an array.
#define AT(address) ((global Line *)(address))[RUN_LANE]
#define LINE(array, i) (array)[(i) * LANES + RUN_LANE]

INLINE Line sum_of_runs(Line value, local Line *parts) {
    if (RUNS == 1) return value;
    wg_sync();
    LINE(parts, RUN) = value;
    wg_sync();
    value = 0;
    UNROLL for (uint run = 0; run < RUNS; run++) value += LINE(parts, run);
    return value;
}

// Advances the states through a decode window.
// The work-group of a sequence's first row takes all its rows in turn.
// Grid: (value heads, work-groups sharing the strips, rows).
WG_KERNEL void recur(global float *restrict output, global float *state, DRAFT_WRITES,
                     global const float *restrict qkv, GATE_POINTERS, global const Row *rows,
                     global const uint *drafted, global const uint *live, uint stride, uint key_heads,
                     uint entries, GATE_NUMBERS) {
    local Line parts[RUNS * LANES];
    uint head = GRID(0), first = GRID(2);
    if (first >= *live || (first && rows[first - 1].table == rows[first].table)) return;
    uint end = first + 1;
    while (end < *live && rows[end].table == rows[first].table) end++;

    for (uint row = first; row < end; row++) {
        global const float *q = qkv + row * stride + key_head_of(head, key_heads) * SIZE, *k = q + key_heads * SIZE;
        global const float *v = qkv + row * stride + (2 * key_heads + head) * SIZE;
        float beta = beta_of(gates, gate_stride, row, head);
        float decay = exp(gamma_of(gates, rates, biases, gate_stride, gamma_start, row, head));
        bool fresh = rows[row].position == 0;
        bool draft = is_draft_row(drafted, row), after_draft = row > first && is_draft_row(drafted, row - 1);
        global float *note = journal + note_start(rows[row].table / entries, rows[row].position);
        if (draft && GRID(1) == 0) {
            for (uint d = LOCAL_ID; d < SIZE; d += WG_SIZE) note[d] = k[d];
            if (LOCAL_ID == 0) note[NOTED_DECAY] = decay;
        }
        for (uint strip = GRID(1); strip < SIZE / STRIP; strip += GRID_SIZE(1)) {
            global float *own = strip_of(state, rows[first], entries, strip);
            global float *next = draft ? draft_state_strip(draft_state, first, strip) : own,
            *s = after_draft ? next : own;
            Line known = 0, read = 0;
            if (fresh) for (uint d = RUN; d < SIZE; d += RUNS) AT(s + d * STRIP) = 0;
            for (uint d = RUN; d < SIZE; d += RUNS) known = fma(AT(s + d * STRIP), (Line)k[d], known);
            Line change = beta * (AT(v + strip * STRIP) - decay * sum_of_runs(known, parts));
            if (draft && RUN == 0) AT(note + NOTED_CHANGE + strip * STRIP) = change;
            for (uint d = RUN; d < SIZE; d += RUNS) {
#ifdef CPU
                fetch_early(s + (SIZE + d) * STRIP);
#endif
                Line line = AT(next + d * STRIP) = fma(change, (Line)k[d], decay * AT(s + d * STRIP));
                read = fma(line, (Line)q[d], read);
            }
            read = sum_of_runs(read, parts) * rsqrt((float)SIZE);
            if (RUN == 0) AT(output + (row * GRID_SIZE(0) + head) * SIZE + strip * STRIP) = read;
        }
    }
}

// Takes each sequence's state through its accepted drafts: `accepted` has their first position and their count.
// Grid: (value heads, work-groups sharing the state, sequences).
WG_KERNEL void settle(global float *restrict state, global const float *restrict journal,
                      global const uint2 *accepted) {
    uint first = accepted[GRID(2)].x, count = accepted[GRID(2)].y;
    if (!count) return;
    global Vec *s = AS_VECS(state + (ulong)(GRID(2) * GRID_SIZE(0) + GRID(0)) * SIZE * SIZE);
    for (uint i = GRID(1) * WG_SIZE + LOCAL_ID; i < SIZE * SIZE / VEC; i += GRID_SIZE(1) * WG_SIZE) {
        uint line = i * VEC / STRIP, column = line / SIZE * STRIP + i * VEC % STRIP;
        Vec values = s[i];
        ROLLED for (uint position = first; position < first + count; position++) {
            global const float *note = journal + note_start(GRID(2), position);
            Vec change = *CONST_VECS(note + NOTED_CHANGE + column);
            values = fma(change, (Vec)note[line % SIZE], note[NOTED_DECAY] * values);
        }
        s[i] = values;
    }
}

// A work-item has CHAINS consecutive lines of `count` at a time, from `first` on.
#define EACH_BATCH(first, count) \
    ROLLED for (uint first = RUN * CHAINS; first < (count); first += RUNS * CHAINS)
#define EACH_CHAIN(c) EACH(c, 8, CHAINS)

// sums[c] += the sum over j < depth of matrix[c * down + j * across] * line j.
INLINE void accumulate(Line *sums, global const float *matrix, uint down, uint across,
                       local const Line *lines, uint depth) {
    _Pragma("unroll 4") for (uint j = 0; j < depth; j++)
        EACH_CHAIN(c) sums[c] = fma((Line)matrix[c * down + j * across], LINE(lines, j), sums[c]);
}

// Fills a prompt's Steps, which hold all that does not depend on the state.
// Rows past `live` have zeros in `qkv`, and get beta = gamma = 0. Grid: (value heads, groups of STEPS rows).
WG_KERNEL void prepare(global Steps *restrict steps, global const float *restrict qkv, GATE_POINTERS,
                       global const uint *live, uint stride, uint key_heads, GATE_NUMBERS) {
    local Line keys[MAX_SIZE * LANES];
    local Line below[STEPS * LANES];
    local Line running[LANES];
    local float beta[STEPS], gamma[STEPS];
    uint head = GRID(0), start = GRID(1) * STEPS;
    if (start >= *live) return;
    global Steps *out = steps + GRID(1) * GRID_SIZE(0) + head;
    global const float *q = qkv + (ulong)start * stride + key_head_of(head, key_heads) * SIZE, *k = q + key_heads * SIZE;
    local float *sums = (local float *)running;

    for (uint i = LOCAL_ID; i < STEPS; i += WG_SIZE) {
        beta[i] = start + i < *live ? beta_of(gates, gate_stride, start + i, head) : 0;
        gamma[i] = start + i < *live ? gamma_of(gates, rates, biases, gate_stride, gamma_start, start + i,
                                                head) : 0;
    }
    for (uint i = RUN; i < STEPS; i += RUNS)
        for (uint d = RUN_LANE; d < SIZE; d += LANES)
            ((local float *)keys)[d * STEPS + i] = k[i * stride + d];
    wg_sync();
    for (uint i = LOCAL_ID; i < STEPS; i += WG_SIZE) {
        float before = 0, after = 0;
        for (uint j = 0; j < STEPS; j++) {
            before += j <= i ? gamma[j] : 0;
            after += j <= i ? 0 : gamma[j];
        }
        sums[i] = before;
        out->kept[i] = exp(before);
        out->left[i] = exp(after);
    }
    wg_sync();

    EACH_BATCH(first, STEPS) {
        Line with_keys[8], with_queries[8];
        EACH_CHAIN(c) with_keys[c] = with_queries[c] = 0;
        accumulate(with_keys, k + first * stride, stride, 1, keys, SIZE);
        accumulate(with_queries, q + first * stride, stride, 1, keys, SIZE);
        EACH_CHAIN(c) {
            uint i = first + c;
            Line fade = exp(COLUMN <= i ? sums[i] - LINE(running, 0) : -INFINITY);
            LINE(below, i) = beta[i] * with_keys[c] * fade;
            AT(out->reach + i * STEPS) = with_queries[c] * fade;
        }
    }
    wg_sync();

    // Forward substitution, a column to a lane. The keys are no longer needed, and lend their space.
    if (RUN) return;
    ROLLED for (uint i = 0; i < STEPS; i++) {
        Line line = COLUMN == i ? (Line)beta[i] : 0;
        for (uint j = 0; j < i; j++)
            line = fma((Line)-((local float *)below)[i * STEPS + j], LINE(keys, j), line);
        AT(out->solve + i * STEPS) = LINE(keys, i) = line;
    }
}

// Takes a strip of a state through a prompt's Steps.
// `output` has whole groups of STEPS rows. Grid: (value heads, strips).
WG_KERNEL void scan(global float *restrict output, global float *restrict state,
                    global const float *restrict qkv, global const Steps *restrict steps,
                    global const Row *rows, global const uint *live, uint stride, uint key_heads,
                    uint entries) {
    local Line s[MAX_SIZE * LANES];
    local Line surprise[STEPS * LANES];
    local Line change[STEPS * LANES];
    local Line lasting[STEPS * LANES];
    uint head = GRID(0), column = GRID(1) * STRIP;
    global float *stored = strip_of(state, rows[0], entries, GRID(1));
    for (uint d = RUN; d < SIZE; d += RUNS) LINE(s, d) = rows[0].position ? AT(stored + d * STRIP) : 0;

    for (uint start = 0; start < *live; start += STEPS) {
        global const Steps *in = steps + start / STEPS * GRID_SIZE(0) + head;
        global const float *q = qkv + (ulong)start * stride + key_head_of(head, key_heads) * SIZE;
        global const float *k = q + key_heads * SIZE;
        global const float *v = qkv + (ulong)start * stride + (2 * key_heads + head) * SIZE + column;
        global float *out = output + ((ulong)start * GRID_SIZE(0) + head) * SIZE + column;
        Line sums[8];
        wg_sync();
        EACH_BATCH(first, STEPS) {
            EACH_CHAIN(c) sums[c] = 0;
            accumulate(sums, k + first * stride, stride, 1, s, SIZE);
            EACH_CHAIN(c)
                LINE(surprise, first + c) = AT(v + (first + c) * stride) - in->kept[first + c] * sums[c];
        }
        wg_sync();
        EACH_BATCH(first, STEPS) {
            EACH_CHAIN(c) sums[c] = 0;
            accumulate(sums, in->solve + first * STEPS, STEPS, 1, surprise, STEPS);
            EACH_CHAIN(c) LINE(change, first + c) = sums[c];
            EACH_CHAIN(c) LINE(lasting, first + c) = in->left[first + c] * sums[c];
        }
        wg_sync();
        EACH_BATCH(first, STEPS) {
            EACH_CHAIN(c) sums[c] = 0;
            accumulate(sums, q + first * stride, stride, 1, s, SIZE);
            EACH_CHAIN(c) sums[c] *= in->kept[first + c];
            accumulate(sums, in->reach + first * STEPS, STEPS, 1, change, STEPS);
            EACH_CHAIN(c) AT(out + (first + c) * GRID_SIZE(0) * SIZE) = sums[c] * rsqrt((float)SIZE);
        }
        wg_sync();
        EACH_BATCH(first, SIZE) {
            EACH_CHAIN(c) sums[c] = in->kept[STEPS - 1] * LINE(s, first + c);
            accumulate(sums, k + first, 1, stride, lasting, STEPS);
            EACH_CHAIN(c) LINE(s, first + c) = sums[c];
        }
    }
    for (uint d = RUN; d < SIZE; d += RUNS) AT(stored + d * STRIP) = LINE(s, d);
}

// Writes the norm of each head, times sigmoid(gate), or silu(gate). Grid: (rows, work-groups per row).
WG_KERNEL void finish(FORMS, global const float *input,
                      global const float *gate, global const float *weights, global const uint *live,
                      uint subblocks, uint gate_stride, uint with_silu, float epsilon) {
    if (GRID(0) >= *live) return;
    global const Vec *x = CONST_VECS(input + (ulong)GRID(0) * subblocks * SUBBLOCK);
    EACH_SUBBLOCK(first, subblock, mine, subblocks, GRID(1), GRID_SIZE(1)) {
        uint within = subblock % (SIZE / SUBBLOCK);
        Vec squares = 0;
        for (uint other = 0; other < SIZE / SUBBLOCK; other++) EACH_PART(p) {
            Vec part = x[vec_of(subblock - within + other, p)];
            squares = fma(part, part, squares);
        }
        float scale = rsqrt(lanes_sum(sum_of(squares), SUBBLOCK_LANES) / SIZE + epsilon);
        Share y;
        EACH_PART(p) {
            Vec z = CONST_VECS(gate + (ulong)GRID(0) * gate_stride)[vec_of(subblock, p)];
            y.part[p] = x[vec_of(subblock, p)] * scale * CONST_VECS(weights)[vec_of(within, p)] * sigmoid(z);
            if (with_silu) y.part[p] *= z;
        }
        store_subblock(floats, rounded, halves, GRID(0) * subblocks + subblock, mine, y);
    }
}
