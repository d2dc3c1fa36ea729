// What a block adds to a row of the residual, or to each of its streams. See Branch in strata/ops/rowwise.py.
#pragma once
#include "common/device.h"

// All but `terms` are optional; without `shares` there is one term.
// With a stride of 0, every row gets the same term: a bias.
#define BRANCH_POINTERS                                                                            \
    global const float *terms, global const float *shares, global const float *shared,             \
        global const float *shared_gate, global const float *inject
#define BRANCH_NUMBERS uint fan_in, uint term_stride, uint gate_stride, uint inject_stride, float gain

// The parameters above, as a kernel hands them on.
typedef struct {
    global const float *terms, *shares, *shared, *shared_gate, *inject;
    uint fan_in, term_stride, gate_stride, inject_stride;
    float gain;
} Branch;

// Returns value + what the branch adds to Vec `i` of a row's stream.
// Terms are added in order. No load waits behind a branch or a result: where one has nothing to read, it
// reads a term again, and is given no weight.
INLINE Vec with_branch(Vec value, Branch b, uint row, uint stream, uint streams, uint i) {
    global const Vec *own = CONST_VECS(b.terms + (ulong)row * b.fan_in * b.term_stride) + i;
    float inject_logit = *(b.inject ? b.inject + row * b.inject_stride + stream : b.terms);
    float shared_logit = *(b.shared_gate ? b.shared_gate + row * b.gate_stride : b.terms);
    Vec sum = 0, common = *(b.shared ? CONST_VECS(b.shared + (ulong)row * b.term_stride) + i : own);
    if (!b.shares) sum = *own;
    else ROLLED for (uint first = 0; first < b.fan_in; first += IN_FLIGHT)
        UNROLL for (uint t = 0; t < IN_FLIGHT; t++) {
            uint term = SMALLER(first + t, b.fan_in - 1);
            float share = b.shares[row * b.fan_in + term];
            sum = fma((Vec)(first + t < b.fan_in ? share : 0), own[term * (b.term_stride / VEC)], sum);
        }
    if (b.shared) sum = fma((Vec)(b.shared_gate ? sigmoid(shared_logit) : 1), common, sum);
    return fma((Vec)(b.inject ? b.gain * 2 * sigmoid(inject_logit / streams) : b.gain), sum, value);
}
