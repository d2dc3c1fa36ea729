// Operations on whole rows. Grid: (rows, teams per row). Widths count spans and strides floats.
#include "activations.h"

// Vec `i` of the sum of this row's `fan_in` terms, in order, each times its share if there are shares.
// With a stride of 0, every row gets the same term: a bias.
INLINE Vec sum_terms(global const float *terms, global const float *shares, uint fan_in, uint stride,
                     uint i) {
    Vec sum = 0;
    for (uint term = GRID(0) * fan_in; term < (GRID(0) + 1) * fan_in; term++)
        sum = fma((Vec)(shares ? shares[term] : 1), CONST_VECS(terms + (ulong)term * stride)[i], sum);
    return sum;
}

// RMS norm. With `terms`, it first does to its input what `add` does. One team per row.
TEAM_KERNEL void norm(global float *floats, global uint *rounded, global float *input,
                      global const float *weights, global const float *terms, global const float *shares,
                      global const uint *live, uint spans, float epsilon, uint fan_in, uint term_stride,
                      float gain) {
    TEAM_SPACE(space);
    if (GRID(0) >= *live) return;
    global Vec *x = AS_VECS(input + (ulong)GRID(0) * spans * SPAN);
    Vec squares = 0;
    for (uint i = MEMBER; i < spans * (SPAN / VEC); i += TEAM) {
        if (terms) x[i] = fma((Vec)gain, sum_terms(terms, shares, fan_in, term_stride, i), x[i]);
        squares = fma(x[i], x[i], squares);
    }
    float scale = rsqrt(team_sum(sum_of(squares), space) / (spans * SPAN) + epsilon);
    EACH_SPAN(span, mine, spans, 0, 1) {
        Share y;
        EACH_PART(p) y.part[p] = x[vec_of(span, p)] * scale * CONST_VECS(weights)[vec_of(span, p)];
        store_span(floats, rounded, GRID(0) * spans + span, mine, y);
    }
}

// silu(gate) * up. Each row of the window has `fan_out` rows here.
TEAM_KERNEL void swiglu(global float *floats, global uint *rounded, global const float *gate,
                        global const float *up, global const uint *live, uint fan_out, uint spans,
                        uint stride) {
    if (GRID(0) >= *live * fan_out) return;
    ulong start = (ulong)GRID(0) * stride;
    EACH_SPAN(span, mine, spans, GRID(1), GRID_SIZE(1)) {
        Share y;
        EACH_PART(p) {
            Vec g = CONST_VECS(gate + start)[vec_of(span, p)];
            y.part[p] = g / (1 + exp(-g)) * CONST_VECS(up + start)[vec_of(span, p)];
        }
        store_span(floats, rounded, GRID(0) * spans + span, mine, y);
    }
}

// target += gain * the sum of a row's terms.
TEAM_KERNEL void add(global float *target, global const float *terms, global const float *shares,
                     global const uint *live, uint fan_in, uint spans, uint stride, uint term_stride,
                     float gain) {
    if (GRID(0) >= *live) return;
    global Vec *x = AS_VECS(target + (ulong)GRID(0) * stride);
    for (uint i = GRID(1) * TEAM + MEMBER; i < spans * (SPAN / VEC); i += GRID_SIZE(1) * TEAM)
        x[i] = fma((Vec)gain, sum_terms(terms, shares, fan_in, term_stride, i), x[i]);
}

// output[row] = input[chosen[row]].
TEAM_KERNEL void gather(global float *output, global const float *input, global const uint *chosen,
                        global const uint *live, uint spans) {
    if (GRID(0) >= *live) return;
    uint vecs = spans * (SPAN / VEC);
    for (uint i = GRID(1) * TEAM + MEMBER; i < vecs; i += GRID_SIZE(1) * TEAM)
        AS_VECS(output)[GRID(0) * vecs + i] = CONST_VECS(input)[(ulong)chosen[GRID(0)] * vecs + i];
}
