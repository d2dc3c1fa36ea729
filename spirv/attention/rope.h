// What the kernels that rotate heads share.
#pragma once
#include "common/window.h"

// (cosine, sine). An inverse frequency is in 2^-64 turns per position, so wrapping reduces the angle exactly.
INLINE float2 angle_at(ulong inv_freq, uint position) {
    float half_turns = (int)(inv_freq * position >> 32) * 0x1p-31f;
    return (float2)(cospi(half_turns), sinpi(half_turns));
}

// Interleaved M-RoPE: the position that a pair turns by, for a Row's `rope_position` and `image`. Of each three
// pairs, the second adds the line in the image and the third the column, until each axis has had its count of pairs.
INLINE uint axis_position(uint2 place, uint pair, uint line_pairs, uint column_pairs) {
    uint line = (place.y & ~IMAGE_ROW) >> 16, column = place.y & 0xffff, axis = pair % 3;
    return place.x + (axis == 1 & pair < 3 * line_pairs ? line : axis == 2 & pair < 3 * column_pairs ? column : 0);
}

INLINE uint2 place_of(Row row) { return (uint2)(row.rope_position, row.image); }

// Where the two values of a pair lie in a head.
INLINE uint2 pair_indices(uint pair, uint rotary_dim, uint adjacent) {
    return adjacent ? (uint2)(2 * pair, 2 * pair + 1) : (uint2)(pair, pair + rotary_dim / 2);
}
