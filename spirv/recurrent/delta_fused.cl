// A delta net's decode step in one launch: `convolve`, `recur` and `finish`, with a work-group for each head
// of up to 128.
#include "common/budget_gpu.h"
#include "convolution.h"
#include "delta.h"

#define MAX_FUSED_SIZE 128  // with more, local memory would hold an Arc below full occupancy
#define MAX_VECS (MAX_FUSED_SIZE / VEC)
#define VECS (SIZE / VEC)
// A sweep takes 8 strips, with 32 work-items each: one for each Vec of 8 lines. So it has SIZE / 8 turns.
#define SWEEP_STRIPS (WG_SIZE / 32)
#define EACH_STRIP(strip) ROLLED for (uint strip = LOCAL_ID / 32; strip < SIZE / STRIP; strip += SWEEP_STRIPS)
#define TURNS (!ROOMY ? 2 : SIZE % 128 == 0 ? 16 : 4)
#define EACH_BATCH(first) ROLLED for (uint first = 0; first < SIZE / 8; first += TURNS)
#define EACH_TURN(t) EACH(t, 16, TURNS)
// One batch of one sweep is the whole state, which then stays in registers from row to row.
#define RESIDENT (ROOMY && SIZE == 128)

// a . b, in every work-item.
INLINE float dot_heads(local const Vec *a, local const Vec *b) {
    Vec sum = 0;
    EACH(i, MAX_VECS / 16, divide_up(VECS, 16)) if (VECS % 16 == 0 || 16 * i + RUN_LANE < VECS)
        sum = fma(a[16 * i + RUN_LANE], b[16 * i + RUN_LANE], sum);
    return lanes_sum(sum_of(sum), 16);
}

// The sum of four lines' lanes in a run.
INLINE Vec sum_of_lines(Vec v) {
    UNROLL for (uint mask = 4; mask < 16; mask *= 2)
        UNROLL for (uint i = 0; i < VEC; i++) v[i] += exchange(v[i], mask);
    return v;
}

// A row's inputs to the recurrence. Its output takes the place of v.
enum { Q, K, V, PARTS };
typedef struct {
    Vec parts[PARTS][MAX_VECS];
    float beta, decay, q_scale, k_scale, agreement;
} Prepared;

// Advances the states and the convolution through a decode window, and writes the gated output.
// The work-group of a sequence's first row takes all its rows, and only the recurrence takes them in turn.
// Grid: (value heads, rows).
WG_KERNEL void advance(FORMS, global float *state, global float *ring, DRAFT_WRITES, global const float *qkv,
                       global const float *tap_weights, GATE_POINTERS, global const float *output_gate,
                       global const float *norm_weights, global const Row *rows, global const uint *drafted,
                       global const uint *live, uint stride, uint key_heads, uint entries, uint length,
                       uint taps, GATE_NUMBERS, uint output_gate_stride, uint with_silu, float epsilon) {
    local Prepared prepared[JOB_ROWS];
    local Vec known[2][MAX_VECS], read[2][MAX_VECS], changes[MAX_VECS];
    allow_registers(128);
    uint head = GRID(0), first = GRID(1), width = (2 * key_heads + GRID_SIZE(0)) * SIZE;
    if (first >= *live || (first && rows[first - 1].table == rows[first].table)) return;
    uint count = 1;
    while (first + count < *live && rows[first + count].table == rows[first].table) count++;
    global Vec *s = AS_VECS(strip_of(state, rows[first], entries, 0));
    Vec lines[16] = {0};
    fetch_shared(s, 4 * SIZE * SIZE, LOCAL_ID, WG_SIZE);
    float rate = rates[head], bias = biases[head];

    // Each work-item will write one Vec of the output. The first rows go to the last work-items, which have
    // nothing to convolve in a short window, and so can find their gains meanwhile.
    uint output_row = JOB_ROWS - 1 - LOCAL_ID / MAX_VECS, output_vec = LOCAL_ID % MAX_VECS % VECS;
    Vec gain = CONST_VECS(norm_weights)[output_vec];

    ROLLED for (uint done = 0; done < count * PARTS * VECS; done += WG_SIZE) {
        uint line = (done + LOCAL_ID) / VECS, own = (done + LOCAL_ID) % VECS, part = line % PARTS;
        uint r = SMALLER(line / PARTS, count - 1), row = first + r, position = rows[row].position;
        uint key_head = key_head_of(head, key_heads);
        uint channel = (part * key_heads + (part == V ? head : key_head)) * VECS + own;
        global Vec *kept = AS_VECS(ring + ring_index(rows[row], 0, entries, length, width));
        global const Vec *earlier[MAX_TAPS];
        UNROLL for (uint back = 0; back < MAX_TAPS; back++) {
            earlier[back] = input_before(qkv, ring, rows, row, back, stride, entries, length, width);
            if (back) fetch_early(earlier[back] + channel);
            fetch_early(CONST_VECS(tap_weights + SMALLER(back, taps - 1) * width) + channel);
        }
        await_inputs();

        if (RESIDENT && !done && rows[first].position)
            EACH_TURN(t) lines[t] = s[LOCAL_ID / 32 * SIZE * 4 + t * 32 + LOCAL_ID % 32];
        if (line / PARTS < count) {
            Vec latest = earlier[0][channel];
            uint reached = SMALLER(taps, position + 1);
            prepared[r].parts[part][own] = convolved(earlier, tap_weights, width, taps, reached, channel);
            if (part == V || head == value_head_of(key_head, 0, key_heads)) kept[channel] = latest;
        }
    }
    if (output_row < count) {
        uint row = first + output_row;
        global const float *own_gates = gates + row * gate_stride + gate_column(head);
        float2 logits = (float2)(own_gates[0], own_gates[gamma_start]);
        Vec z = CONST_VECS(output_gate + row * output_gate_stride)[head * VECS + output_vec];
        gain *= with_silu ? silu(z) : sigmoid(z);
        if (LOCAL_ID % MAX_VECS == 0) {
            prepared[output_row].beta = sigmoid(logits.x);
            prepared[output_row].decay = exp(rate * softplus(logits.y + bias));
        }
    }
    wg_sync();

    // q and k are not yet of length 1. A run measures those of a row.
    local Prepared *measured = prepared + SMALLER(RUN, count - 1);
    float q_scale = rsqrt(dot_heads(measured->parts[Q], measured->parts[Q]) + 1e-6f) * rsqrt((float)SIZE);
    float k_scale = rsqrt(dot_heads(measured->parts[K], measured->parts[K]) + 1e-6f);
    float agreement = dot_heads(measured->parts[Q], measured->parts[K]);
    if (RUN < count && RUN_LANE == 0)
        measured->q_scale = q_scale, measured->k_scale = k_scale, measured->agreement = agreement;

    ROLLED for (uint r = 0; r < count; r++) {
        local Prepared *now = prepared + r;
        uint row = first + r, position = rows[row].position;
        bool is_draft = is_draft_row(drafted, row);
        // The output needs only the old state: S^T q gains (k . q) change.
        local const float *q = (local float *)now->parts[Q] + LOCAL_ID % 32 / 4, *k = q + MAX_FUSED_SIZE;
        EACH_STRIP(strip) {
            Vec with_k = 0, with_q = 0;
            if (position) EACH_BATCH(batch) EACH_TURN(t) {
                Vec line = RESIDENT ? lines[t] : s[strip * SIZE * 4 + (batch + t) * 32 + LOCAL_ID % 32];
                with_k = fma(line, (Vec)k[(batch + t) * 8], with_k);
                with_q = fma(line, (Vec)q[(batch + t) * 8], with_q);
            }
            with_k = sum_of_lines(with_k);
            with_q = sum_of_lines(with_q);
            if (RUN_LANE < 4) {
                known[RUN % 2][strip * 4 + RUN_LANE] = with_k;
                read[RUN % 2][strip * 4 + RUN_LANE] = with_q;
            }
        }
        wg_sync();
        float decay = now->decay;
        if (LOCAL_ID < VECS) {
            local Vec *v = now->parts[V] + LOCAL_ID;
            Vec missing = *v - decay * now->k_scale * (known[0][LOCAL_ID] + known[1][LOCAL_ID]);
            Vec change = changes[LOCAL_ID] = now->k_scale * now->beta * missing;
            if (is_draft) {
                global float *note = journal + note_start(rows[row].table / entries, position);
                AS_VECS(note)[LOCAL_ID] = now->parts[K][LOCAL_ID];
                AS_VECS(note + NOTED_CHANGE)[LOCAL_ID] = change;
                if (LOCAL_ID == 0) note[NOTED_DECAY] = decay;
            }
            *v = now->q_scale * fma((Vec)now->agreement, change,
                                    decay * (read[0][LOCAL_ID] + read[1][LOCAL_ID]));
        }
        wg_sync();

        if (is_draft && r + 1 == count) break;
        // A work-item reads back only what it wrote itself.
        global Vec *next = is_draft ? AS_VECS(draft_state_strip(draft_state, first, 0)) : s;
        EACH_STRIP(strip) EACH_BATCH(batch) {
            uint start = strip * SIZE * 4 + batch * 32 + LOCAL_ID % 32;
            Vec change = changes[strip * 4 + LOCAL_ID % 4];
            if (!RESIDENT) EACH_TURN(t) lines[t] = position ? s[start + t * 32] : 0;
            EACH_TURN(t) lines[t] = fma(change, (Vec)k[(batch + t) * 8], decay * lines[t]);
            if (!RESIDENT || !is_draft) EACH_TURN(t) next[start + t * 32] = lines[t];
        }
        s = next;
    }

    uint r = SMALLER(output_row, count - 1);
    local const Vec *output = prepared[r].parts[V];
    Share y = {{output[output_vec] * rsqrt(dot_heads(output, output) / SIZE + epsilon) * gain}};
    uint subblock = ((first + r) * GRID_SIZE(0) + head) * (SIZE / SUBBLOCK) + output_vec / SUBBLOCK_LANES;
    store_subblock(floats, rounded, halves, subblock, output_row < count && LOCAL_ID % MAX_VECS < VECS, y);
}

EXPORT(MAX_FUSED_SIZE)
