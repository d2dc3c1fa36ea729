// How a GPU reads the KV cache: in pieces of 8 values, which stay undecoded while they wait.
//
// Each half of a piece is a quad: four fp16 values, or four codes plus 128 and then their scale.
#pragma once
#include "cache.h"

#define PIECE 8

// Piece `i` of the entry that lies `skipped` after `entry`, in the same page.
INLINE uint4 piece_of(global const uchar *cache, uint bits, uint size, uint entry, uint skipped, uint i) {
    uint run = scale_run(bits, size), at = bits == 4 ? i / 4 * 16 + i % 2 * 8 : i * bits;
    // The skip comes last, where it is an instruction's constant offset.
    global const uchar *start = cache + codes_start(bits, size, entry) + at + skipped * (size * bits / 8);
    if (bits == 16) return *(global const uint4 *)start;
    global const ushort *scales = (global const ushort *)(cache + scales_start(bits, size, entry));
    uint scale = (scales + i * PIECE / run)[skipped * (size / run)];
    uint2 codes = *(global const uint2 *)start;
    codes = bits == 8 ? codes ^ 0x80808080u : (codes >> i / 2 % 2 * 4 & 0x0f0f0f0fu) + 0x78787878u;
    return (uint4)(codes.x, scale, codes.y, scale);
}

// A quad of zero bits gives zeros.
INLINE float4 quad_values(uint2 quad, uint bits) {
    if (bits == 16) return from_half(as_ushort4(quad));
    // A byte in the low bits of 2^23 is a float already, and conversions are slow.
    float4 codes = as_float4((uint4)quad.x >> 8 * IOTA & 255 | 0x4b000000u) - (0x1p23f + 128);
    return codes * from_half((ushort)quad.y);
}
