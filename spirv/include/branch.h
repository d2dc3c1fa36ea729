// What a block adds to a row of the residual, or to each of its streams. See Branch in strata/ops/rowwise.py.
#pragma once
#include "device.h"

// All but `terms` are optional. With a stride of 0, every row gets the same term: a bias.
#define BRANCH_POINTERS                                                                            \
    global const float *terms, global const float *shares, global const float *shared,             \
        global const float *shared_gate, global const float *inject
#define BRANCH_NUMBERS uint fan_in, uint term_stride, uint gate_stride, uint inject_stride, float gain

// These two take the kernel's parameters above by name.
#define GAINS(row, stream, streams)                                                                \
    (float2)(inject ? gain * 2 * sigmoid(inject[(row) * inject_stride + (stream)] / (streams)) : gain, \
             shared ? sigmoid(shared_gate[(row) * gate_stride]) : 0)
#define WITH_BRANCH(value, gains, row, i)                                                          \
    fma((Vec)gains.x, sum_terms(terms, shares, fan_in, shared, gains.y, term_stride, row, i), value)

// Vec `i` of the sum of a row's `fan_in` terms, in order, each times its share, and then its shared term.
INLINE Vec sum_terms(global const float *terms, global const float *shares, uint fan_in,
                     global const float *shared, float shared_gain, uint stride, uint row, uint i) {
    Vec sum = 0, common = shared ? CONST_VECS(shared + (ulong)row * stride)[i] : 0;
    ROLLED for (uint first = row * fan_in, end = first + fan_in; first < end; first += IN_FLIGHT) {
        Vec values[IN_FLIGHT] = {0};
        float factors[IN_FLIGHT] = {0};
        EACH(t, IN_FLIGHT, end - first) {
            values[t] = CONST_VECS(terms + (ulong)(first + t) * stride)[i];
            factors[t] = shares ? shares[first + t] : 1;
        }
        UNROLL for (uint t = 0; t < IN_FLIGHT; t++) sum = fma((Vec)factors[t], values[t], sum);
    }
    return fma((Vec)shared_gain, common, sum);
}
