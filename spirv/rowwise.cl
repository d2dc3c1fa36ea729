// Operations on whole rows. Grid: (rows, teams per row). Widths count spans and strides floats.
#include "activations.h"
#include "branch.h"

// RMS norm of each stream. With `terms`, it first does to its input what `add` does.
// Grid: (streams, rows), so that a row's teams find its terms in the cache.
TEAM_KERNEL void norm(FORMS, global float *input,
                      global const float *weights, BRANCH_POINTERS, global const uint *live, uint spans,
                      float epsilon, BRANCH_NUMBERS) {
    TEAM_SPACE(space);
    if (GRID(1) >= *live) return;
    uint start = (GRID(1) * GRID_SIZE(0) + GRID(0)) * spans;
    global Vec *x = AS_VECS(input + (ulong)start * SPAN);
    Vec squares = 0;
    for (uint i = MEMBER; i < spans * (SPAN / VEC); i += TEAM) {
        if (terms) x[i] = WITH_BRANCH(x[i], GRID(1), GRID(0), GRID_SIZE(0), i);
        squares = fma(x[i], x[i], squares);
    }
    float scale = rsqrt(team_sum(sum_of(squares), space) / (spans * SPAN) + epsilon);
    weights += GRID(0) * spans * SPAN;
    EACH_SPAN(span, mine, spans, 0, 1) {
        Share y;
        EACH_PART(p) y.part[p] = x[vec_of(span, p)] * scale * CONST_VECS(weights)[vec_of(span, p)];
        store_span(floats, rounded, halves, start + span, mine, y);
    }
}

// Grid: (rows, teams per stream, streams).
TEAM_KERNEL void add(global float *target, BRANCH_POINTERS, global const uint *live, uint spans, uint stride,
                     BRANCH_NUMBERS) {
    allow_registers(96);
    bool idle = GRID(0) >= *live;
    await_inputs();
    if (idle) return;
    global Vec *x = AS_VECS(target + (ulong)GRID(0) * stride + GRID(2) * spans * SPAN);
    for (uint i = GRID(1) * TEAM + MEMBER; i < spans * (SPAN / VEC); i += GRID_SIZE(1) * TEAM)
        x[i] = WITH_BRANCH(x[i], GRID(0), GRID(2), GRID_SIZE(2), i);
}

// silu(gain * gate) * up, of which either factor may be absent. Each row of the window has `fan_out` here.
TEAM_KERNEL void swiglu(FORMS, global const float *gate,
                        global const float *up, global const uint *live, uint fan_out, uint spans,
                        uint stride, float gain) {
    if (GRID(0) >= *live * fan_out) return;
    ulong start = (ulong)GRID(0) * stride;
    EACH_SPAN(span, mine, spans, GRID(1), GRID_SIZE(1)) {
        Share y;
        EACH_PART(p) {
            y.part[p] = gate ? silu(gain * CONST_VECS(gate + start)[vec_of(span, p)]) : 1;
            if (up) y.part[p] *= CONST_VECS(up + start)[vec_of(span, p)];
        }
        store_span(floats, rounded, halves, GRID(0) * spans + span, mine, y);
    }
}

// The mean over streams of sigmoid(gates) * input.
TEAM_KERNEL void mix_streams(FORMS, global const float *input,
                             global const float *gates, global const uint *live, uint spans, uint streams) {
    if (GRID(0) >= *live) return;
    ulong start = (ulong)GRID(0) * streams * spans * SPAN;
    EACH_SPAN(span, mine, spans, GRID(1), GRID_SIZE(1)) {
        Share y;
        EACH_PART(p) {
            Vec sum = 0;
            for (uint stream = 0; stream < streams; stream++) {
                uint i = vec_of(stream * spans + span, p);
                sum = fma(sigmoid(CONST_VECS(gates + start)[i]), CONST_VECS(input + start)[i], sum);
            }
            y.part[p] = sum * (1.0f / streams);
        }
        store_span(floats, rounded, halves, GRID(0) * spans + span, mine, y);
    }
}

// Each stream of output[row] = input[chosen[row]], or input[row]. Grid: (rows, teams per stream, streams).
TEAM_KERNEL void gather(global float *output, global const float *input, global const uint *chosen,
                        global const uint *live, uint spans) {
    if (GRID(0) >= *live) return;
    ulong vecs = spans * (SPAN / VEC), source = chosen ? chosen[GRID(0)] : GRID(0);
    for (uint i = GRID(1) * TEAM + MEMBER; i < vecs; i += GRID_SIZE(1) * TEAM)
        AS_VECS(output)[(GRID(0) * GRID_SIZE(2) + GRID(2)) * vecs + i] = CONST_VECS(input)[source * vecs + i];
}
