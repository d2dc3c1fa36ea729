// Lone factor. For each span, a word of four indices, then one of 28 signs and a 4-bit scale.
#define CODE_BITS 7
#define BLOCK_SPANS 8
#define BLOCK_BYTES 66
#include "grid.h"

INLINE Codes decode(Block block, uint span) {
    Codes c;
    UNROLL for (uint i = 0; i < 4; i++) eight_weights(c.codes + 2 * i, byte_of(word(block, 2 * span), i));
    Word rest = word(block, 2 * span + 1);
    apply_signs(&c, packed_signs(rest));
    c.scale[0] = lone_half(block) * 0.125f * real(rest >> 27 | 1);
    c.offset[0] = 64 * c.scale[0];
    return c;
}
