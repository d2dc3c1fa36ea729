// Lone factor. Words 0-7: low bytes of indices. Words 8-15: signs. Words 16-17: two more bits of each
// index. Words 18-19: scales.
#define TWO_SCALES
#define CODE_BITS 7
#define BLOCK_SPANS 8
#define BLOCK_BYTES 82
#include "grid.h"

INLINE Codes decode(Block block, uint span) {
    Codes c;
    Word high = byte_of(word(block, 16 + span / 4), span % 4);
    UNROLL for (uint i = 0; i < 4; i++)
        eight_weights(c.codes + 2 * i, byte_of(word(block, span), i) | high << 8 - 2 * i & 0x300);
    apply_signs(&c, word(block, 8 + span));
    half_span_scales(&c, block, 18, span);
    return c;
}
