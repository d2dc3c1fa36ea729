// Operations on whole rows. Grid: (rows, work-groups per row). Widths count sub-blocks and strides floats.
#include "common/activations.h"
#include "common/gating.h"
#include "common/interleaved.h"
#include "branch.h"

// Writes the RMS norm of each stream. With `terms`, it first does to its input what `add` does.
// Grid: (streams, rows), so that a row's work-groups find its terms in the cache.
WG_KERNEL void norm(FORMS, global HalfVec *interleaved, global float *input,
                    global const float *weights, BRANCH_POINTERS, global const uint *live, uint subblocks,
                    float epsilon, BRANCH_NUMBERS) {
    local ReductionSpace space;
    if (GRID(1) >= *live) return;
    Branch branch = {terms, shares, shared, shared_gate, inject,
                     fan_in, term_stride, gate_stride, inject_stride, gain};
    uint start = (GRID(1) * GRID_SIZE(0) + GRID(0)) * subblocks;
    global Vec *x = AS_VECS(input + (ulong)start * SUBBLOCK);
    Vec squares = 0;
    for (uint i = LOCAL_ID; i < subblocks * (SUBBLOCK / VEC); i += WG_SIZE) {
        if (terms) x[i] = with_branch(x[i], branch, GRID(1), GRID(0), GRID_SIZE(0), i);
        squares = fma(x[i], x[i], squares);
    }
    float scale = rsqrt(wg_sum(sum_of(squares), space) / (subblocks * SUBBLOCK) + epsilon);
    weights += GRID(0) * subblocks * SUBBLOCK;
    EACH_SUBBLOCK(first, subblock, mine, subblocks, 0, 1) {
        Share y;
        EACH_PART(p) y.part[p] = x[vec_of(subblock, p)] * scale * CONST_VECS(weights)[vec_of(subblock, p)];
        store_subblock(floats, rounded, halves, start + subblock, mine, y);
        store_interleaved(interleaved, GRID(1), GRID_SIZE(0) * subblocks, GRID(0) * subblocks + subblock, mine, y);
    }
}

// Adds a branch to each stream of the target. Grid: (rows, work-groups per stream, streams).
WG_KERNEL void add(global float *target, BRANCH_POINTERS, global const uint *live, uint subblocks, uint stride,
                   BRANCH_NUMBERS) {
    allow_registers(96);
    bool idle = GRID(0) >= *live;
    await_inputs();
    if (idle) return;
    Branch branch = {terms, shares, shared, shared_gate, inject,
                     fan_in, term_stride, gate_stride, inject_stride, gain};
    global Vec *x = AS_VECS(target + (ulong)GRID(0) * stride + GRID(2) * subblocks * SUBBLOCK);
    for (uint i = GRID(1) * WG_SIZE + LOCAL_ID; i < subblocks * (SUBBLOCK / VEC); i += GRID_SIZE(1) * WG_SIZE)
        x[i] = with_branch(x[i], branch, GRID(0), GRID(2), GRID_SIZE(2), i);
}

// Sets each row of the target to its branch's RMS norm, plus what it had if it `adds`, and all that times `*scale`,
// if there is one. The branch may be the target itself. Grid: (rows).
WG_KERNEL void norm_branch(global float *target, global const float *weights, global const float *scale,
                           BRANCH_POINTERS, global const uint *live, uint subblocks, uint stride, uint adds,
                           float epsilon, BRANCH_NUMBERS) {
    local ReductionSpace space;
    if (GRID(0) >= *live) return;
    Branch branch = {terms, shares, shared, shared_gate, inject,
                     fan_in, term_stride, gate_stride, inject_stride, gain};
    global Vec *x = AS_VECS(target + (ulong)GRID(0) * stride);
    Vec squares = 0;
    for (uint i = LOCAL_ID; i < subblocks * (SUBBLOCK / VEC); i += WG_SIZE) {
        Vec value = with_branch(0, branch, GRID(0), 0, 1, i);
        squares = fma(value, value, squares);
    }
    float inverse = rsqrt(wg_sum(sum_of(squares), space) / (subblocks * SUBBLOCK) + epsilon);
    for (uint i = LOCAL_ID; i < subblocks * (SUBBLOCK / VEC); i += WG_SIZE) {
        Vec normed = with_branch(0, branch, GRID(0), 0, 1, i) * inverse * CONST_VECS(weights)[i];
        x[i] = (adds ? x[i] + normed : normed) * (scale ? *scale : 1);
    }
}

// Writes activation(gain * gate) * up, of which either factor may be absent. Each row of the window has `fan_out`
// here. With biases, `ids` has each one's expert.
WG_KERNEL void swiglu(FORMS, global const float *gate, global const float *up, GATING_POINTERS,
                      global const uint *ids, global const uint *live, uint fan_out, uint subblocks, uint stride,
                      uint activation, float gain) {
    if (GRID(0) >= *live * fan_out) return;
    ulong start = (ulong)GRID(0) * stride;
    EACH_SUBBLOCK(first, subblock, mine, subblocks, GRID(1), GRID_SIZE(1)) {
        Share y;
        EACH_PART(p) {
            y.part[p] = up ? CONST_VECS(up + start)[vec_of(subblock, p)] : 1;
            if (!gate) continue;
            Vec own = gain * CONST_VECS(gate + start)[vec_of(subblock, p)];
            if (gate_biases) {
                uint at = vec_of(ids[GRID(0)] * subblocks + subblock, p);
                own += CONST_VECS(gate_biases)[at], y.part[p] += CONST_VECS(up_biases)[at];
            }
            y.part[p] = gated_unit(own, y.part[p], activation, true);
        }
        store_subblock(floats, rounded, halves, GRID(0) * subblocks + subblock, mine, y);
    }
}

// Writes each row's sum of its `fan_in` shares times the rows of a table that its `ids` name.
WG_KERNEL void mix_rows(global float *output, global const float *table, global const uint *ids,
                        global const float *shares, global const uint *live, uint subblocks, uint fan_in) {
    if (GRID(0) >= *live) return;
    uint vecs = subblocks * (SUBBLOCK / VEC);
    for (uint i = GRID(1) * WG_SIZE + LOCAL_ID; i < vecs; i += GRID_SIZE(1) * WG_SIZE) {
        Vec sum = 0;
        ROLLED for (uint pair = GRID(0) * fan_in; pair < (GRID(0) + 1) * fan_in; pair++)
            sum = fma((Vec)shares[pair], CONST_VECS(table)[ids[pair] * vecs + i], sum);
        AS_VECS(output)[(ulong)GRID(0) * vecs + i] = sum;
    }
}

// Sets x to cap * tanh(x / cap), over the whole stride of each row.
WG_KERNEL void soft_cap(global float *x, global const uint *live, uint stride, float cap) {
    if (GRID(0) >= *live) return;
    global Vec *row = AS_VECS(x + (ulong)GRID(0) * stride);
    for (uint i = GRID(1) * WG_SIZE + LOCAL_ID; i < stride / VEC; i += GRID_SIZE(1) * WG_SIZE)
        row[i] = cap - 2 * cap / (1 + exp(row[i] * (2 / cap)));
}

// Writes the mean over streams of sigmoid(gates) * input.
WG_KERNEL void mix_streams(FORMS, global const float *input,
                           global const float *gates, global const uint *live, uint subblocks, uint streams) {
    if (GRID(0) >= *live) return;
    ulong start = (ulong)GRID(0) * streams * subblocks * SUBBLOCK;
    EACH_SUBBLOCK(first, subblock, mine, subblocks, GRID(1), GRID_SIZE(1)) {
        Share y;
        EACH_PART(p) {
            Vec sum = 0;
            for (uint stream = 0; stream < streams; stream++) {
                uint i = vec_of(stream * subblocks + subblock, p);
                sum = fma(sigmoid(CONST_VECS(gates + start)[i]), CONST_VECS(input + start)[i], sum);
            }
            y.part[p] = sum * (1.0f / streams);
        }
        store_subblock(floats, rounded, halves, GRID(0) * subblocks + subblock, mine, y);
    }
}

// Copies input[chosen[row]], or without `chosen` input[row], to each stream of output[row].
// Grid: (rows, work-groups per stream, streams).
WG_KERNEL void gather(global float *output, global const float *input, global const uint *chosen,
                      global const uint *live, uint subblocks) {
    if (GRID(0) >= *live) return;
    ulong vecs = subblocks * (SUBBLOCK / VEC), source = chosen ? chosen[GRID(0)] : GRID(0);
    for (uint i = GRID(1) * WG_SIZE + LOCAL_ID; i < vecs; i += GRID_SIZE(1) * WG_SIZE)
        AS_VECS(output)[(GRID(0) * GRID_SIZE(2) + GRID(2)) * vecs + i] = CONST_VECS(input)[source * vecs + i];
}

// Adds up what a matmul's splits have left, [row][split][width], into either form or both. The width counts floats.
WG_KERNEL void sum_splits(global float *floats, global ushort *halves, global const float *parts,
                          global const uint *live, uint width, uint splits, uint stride) {
    if (GRID(0) >= *live) return;
    parts += (ulong)GRID(0) * splits * width;
    ulong start = (ulong)GRID(0) * stride;
    for (uint i = GRID(1) * WG_SIZE + LOCAL_ID; i < width / VEC; i += GRID_SIZE(1) * WG_SIZE) {
        Vec sum = 0;
        _Pragma("unroll 4") for (uint split = 0; split < splits; split++) sum += CONST_VECS(parts + split * width)[i];
        if (floats) AS_VECS(floats + start)[i] = sum;
        if (halves) ((global HalfVec *)(halves + start))[i] = to_half(within_half(sum));
    }
}

EXPORT(SILU)
EXPORT(GELU)
EXPORT(CLAMPED_SILU)
