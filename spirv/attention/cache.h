// The KV cache: [page][KV head], each holding PAGE entries of a head's size. `bits` is 16, 8 or 4.
//
// Below 16 bits the entries' codes are followed by their fp16 scales. An 8-bit value is scale * code.
// A 4-bit value is scale * (code - 8), and 16 bytes hold 32 of them, the first 16 in the low nibbles.
//
// Rounding suffers from outliers, so a Hadamard transform spreads them first. Queries get the same
// one as keys, which leaves their products alone; that of values is undone after they are summed.
#pragma once
#include "common/window.h"

typedef char CharVec __attribute__((ext_vector_type(VEC)));
typedef uchar UcharVec __attribute__((ext_vector_type(VEC)));

// The lengths that are transformed together; 1 leaves a head as it is.
INLINE uint key_mix(uint bits, uint size) { return bits == 4 ? size & -size : 1; }
INLINE uint value_mix(uint bits) { return bits == 4 ? 32 : 1; }

// Values that share a scale. A head has eight such runs at most.
INLINE uint scale_run(uint bits, uint size) { return (bits == 8 || size > 256) && size % 64 == 0 ? 64 : 32; }

INLINE uint entry_of(uint cell, uint head, uint heads) {
    return (cell / PAGE * heads + head) * PAGE + cell % PAGE;
}

// In bytes.
INLINE ulong codes_start(uint bits, uint size, uint entry) {
    uint scale_bytes = bits == 16 ? 0 : 2 * size / scale_run(bits, size);
    return (ulong)entry * (size * bits / 8) + (ulong)(entry / PAGE) * (PAGE * scale_bytes);
}

INLINE ulong scales_start(uint bits, uint size, uint entry) {
    return codes_start(bits, size, entry / PAGE * PAGE) + PAGE * size * bits / 8 +
           entry % PAGE * (2 * size / scale_run(bits, size));
}

// Vec `i` of an entry.
INLINE Vec cached(global const uchar *cache, uint bits, uint size, uint entry, uint i) {
    global const uchar *codes = cache + codes_start(bits, size, entry);
    if (bits == 16) return from_half(((global const HalfVec *)codes)[i]);
    global const ushort *scales = (global const ushort *)(cache + scales_start(bits, size, entry));
    uint at = i * VEC;
    float scale = from_half(scales[at / scale_run(bits, size)]);
    if (bits == 8) return CONVERT(((global const CharVec *)codes)[i], Vec) * scale;
    IntVec bytes = CONVERT(*(global const UcharVec *)(codes + at / 32 * 16 + at % 16), IntVec);
    return fma(CONVERT(bytes >> (int)(at / 16 % 2 * 4) & 15, Vec), (Vec)scale, (Vec)(-8 * scale));
}
