// Lone factor. Words 0-7: low bytes of indices. Words 8-11: for each span, three more bits of its four
// indices, a 3-bit scale, and the sign of the eighth that is added to every weight.
#define CODE_BITS 2
#define BLOCK_SPANS 8
#define BLOCK_BYTES 50
#include "grid.h"

INLINE Codes decode(Block block, uint span) {
    Codes c;
    Word rest = word(block, 8 + span / 2) >> span % 2 * 16;
    UNROLL for (uint i = 0; i < 4; i++)
        eight_weights(c.codes + 2 * i, byte_of(word(block, span), i) | (rest >> 3 * i & 7) << 8);
    c.scale[0] = lone_half(block) * real(rest >> 11 & 14 | 1);
    c.offset[0] = c.scale[0] * (0.875f + 0.25f * real(rest >> 15 & 1));
    return c;
}
