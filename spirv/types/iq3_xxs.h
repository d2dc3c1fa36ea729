// Lone factor. Words 0-15: indices. Words 16-23: for each span, 28 signs and a 4-bit scale.
#define CODE_BITS 6
#define BLOCK_SPANS 8
#define BLOCK_BYTES 98
#include "grid.h"

INLINE Codes decode(Block block, uint span) {
    Codes c;
    EACH_WORD(i) c.codes[i] = four_weights(byte_of(word(block, 2 * span + i / 4), i % 4));
    Word rest = word(block, 16 + span);
    apply_signs(&c, packed_signs(rest));
    c.scale[0] = lone_half(block) * 0.5f * real(rest >> 27 | 1);
    c.offset[0] = 32 * c.scale[0];
    return c;
}
