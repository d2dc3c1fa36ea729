// What the kernels that turn heads share.
#pragma once
#include "device.h"

// (cosine, sine). A rate is in 2^-64 turns per position, so wrapping reduces the angle exactly.
INLINE float2 angle_at(ulong rate, uint position) {
    float half_turns = (int)(rate * position >> 32) * 0x1p-31f;
    return (float2)(cospi(half_turns), sinpi(half_turns));
}

// Where the two values of a pair lie in a head.
INLINE uint2 pair_places(uint pair, uint turned, uint adjacent) {
    return adjacent ? (uint2)(2 * pair, 2 * pair + 1) : (uint2)(pair, pair + turned / 2);
}
