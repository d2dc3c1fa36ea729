// What a block adds to a row of the residual, or to each of its streams. See Branch in strata/ops/rowwise.py.
#pragma once
#include "device.h"

// All but `terms` are optional; without `shares` there is one term.
// With a stride of 0, every row gets the same term: a bias.
#define BRANCH_POINTERS                                                                            \
    global const float *terms, global const float *shares, global const float *shared,             \
        global const float *shared_gate, global const float *inject
#define BRANCH_NUMBERS uint fan_in, uint term_stride, uint gate_stride, uint inject_stride, float gain

// value + what the branch adds to Vec `i` of a row's stream. It takes the kernel's parameters above by name.
#define WITH_BRANCH(value, row, stream, streams, i)                                                \
    with_branch(value, terms, shares, shared, shared_gate, inject, fan_in, term_stride, gate_stride, \
                inject_stride, gain, row, stream, streams, i)

// Terms are added in order. No load waits behind a branch or a result: where one has nothing to read, it
// reads a term again, and is given no weight.
INLINE Vec with_branch(Vec value, BRANCH_POINTERS, BRANCH_NUMBERS, uint row, uint stream, uint streams,
                       uint i) {
    global const Vec *own = CONST_VECS(terms + (ulong)row * fan_in * term_stride) + i;
    float inject_logit = *(inject ? inject + row * inject_stride + stream : terms);
    float shared_logit = *(shared ? shared_gate + row * gate_stride : terms);
    Vec sum = 0, common = *(shared ? CONST_VECS(shared + (ulong)row * term_stride) + i : own);
    if (!shares) sum = *own;
    else ROLLED for (uint first = 0; first < fan_in; first += IN_FLIGHT)
        UNROLL for (uint t = 0; t < IN_FLIGHT; t++) {
            uint term = SMALLER(first + t, fan_in - 1);
            float share = shares[row * fan_in + term];
            sum = fma((Vec)(first + t < fan_in ? share : 0), own[term * (term_stride / VEC)], sum);
        }
    if (shared) sum = fma((Vec)sigmoid(shared_logit), common, sum);
    return fma((Vec)(inject ? gain * 2 * sigmoid(inject_logit / streams) : gain), sum, value);
}
