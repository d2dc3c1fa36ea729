// What the IQ2 types share. A code is 64 plus or minus 8, 25 or 43.
#pragma once
#define CODE_BITS 7
#include "signed_grid.h"

INLINE Word code_of(Word nibbles) {
    return mirrored(0x48484848u + 17 * bits(nibbles, 0, 2, 0) + bits(nibbles, 1, 1, 0), nibbles);
}

// From the low four bits of `field`.
INLINE void set_scale(Codes *c, uint h, Block block, Word field) {
    c->scale[h] = lone_half(block) * 0.125f * real(field << 1 & 30 | 1);
    c->offset[h] = 64 * c->scale[h];
}
