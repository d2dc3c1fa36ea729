// What the IQ2 types share. A code is 64 plus or minus 8, 25 or 43.
#pragma once
#define CODE_BITS 7
#define GRID_WEIGHTS 8
#define POSITIVE(ranks) (0x48484848u + 17 * ((ranks) & 0x03030303u) + ((ranks) >> 1 & 0x01010101u))
#include "signed_grid.h"

// From the low four bits of `field`.
INLINE void set_scale(Codes *c, uint h, Block block, Word field) {
    c->scale[h] = lone_half(block) * 0.125f * real(field << 1 & 30 | 1);
    c->offset[h] = 64 * c->scale[h];
}
