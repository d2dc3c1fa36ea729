// What joins a feed-forward block's gate and up. See Gating in strata/ops/rowwise.py.
#pragma once
#include "device.h"

enum { SILU, GELU, CLAMPED_SILU };

#define CLAMP 7.0f  // gpt-oss's

// Experts may have biases, as [expert][hidden].
#define GATING_POINTERS global const float *gate_biases, global const float *up_biases

// Returns activation(gate) * up. If `repeatable`, it has the same bits on every device.
INLINE Vec gated_unit(Vec gate, Vec up, uint activation, bool repeatable) {
    Vec logit = gate;  // each activation is the gate times a sigmoid
    if (activation == GELU) logit = gate * fma(gate * gate, (Vec)0.0713548163f, (Vec)1.59576912f);
    if (activation == CLAMPED_SILU) {
        gate = gate > CLAMP ? CLAMP : gate;
        up = (up > CLAMP ? CLAMP : up < -CLAMP ? -CLAMP : up) + 1;
        logit = 1.702f * gate;
    }
    return (repeatable ? times_sigmoid(gate, logit) : gate / (1 + exp(-logit))) * up;
}
