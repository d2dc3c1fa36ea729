// Lone factor. Words 0-15: in each half, a 9-bit index and seven signs. Words 16-17: scales.
#define TWO_SCALES
#define CODE_BITS 7
#define BLOCK_SPANS 8
#define BLOCK_BYTES 74
#include "grid.h"

INLINE Codes decode(Block block, uint span) {
    Codes c;
    Word signs = 0;
    UNROLL for (uint i = 0; i < 4; i++) {
        Word field = word(block, 2 * span + i / 2) >> i % 2 * 16;
        eight_weights(c.codes + 2 * i, field & 511);
        signs |= (field >> 9 & 127) << 8 * i;
    }
    apply_signs(&c, with_parity(signs));
    half_span_scales(&c, block, 16, span);
    return c;
}
