// IQ4 and MXFP4: a nibble names one of sixteen levels. The build defines LEVELS, which has them as bytes, and CODEBOOK,
// which has an entry for each pair of nibbles: see tools/kernels/codebooks.py.
#pragma once
#include "parts.h"

#define SIGNED_CODES
#define CODE_BITS 8
#define ENTRY(pair) pair
static TABLE uint codebook_entries[] __attribute__((aligned(16))) = {CODEBOOK};

// The levels that a word's four low nibbles name, and those that its high nibbles do.
INLINE uint2 levels_of(Codebook codebook, uint nibbles) {
#if PERMUTES_BYTES
    return pick_by_nibbles(LEVELS, nibbles);
#else
    // An entry has the low nibble's level in bytes 0 and 1, and the high one's in bytes 2 and 3.
    uchar4 pairs = as_uchar4(nibbles);
    uint front = bitselect(codebook[pairs.x], codebook[pairs.y], 0xff00ff00u);
    uint back = bitselect(codebook[pairs.z], codebook[pairs.w], 0xff00ff00u);
    return (uint2)(bitselect(front, back << 16, 0xffff0000u), bitselect(front >> 16, back, 0xffff0000u));
#endif
}
