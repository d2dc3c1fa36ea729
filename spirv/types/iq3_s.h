// Lone factor. Words 0-15: low bytes of indices. Words 16-17: their ninth bits. Words 18-25: signs.
// Word 26: scales. The levels are the odd numbers from -15 to 15, so a code is (level + 15) / 2.
#define CODE_BITS 4
#define BLOCK_SPANS 8
#define BLOCK_BYTES 110
#include "grid.h"

INLINE Codes decode(Block block, uint span) {
    Codes c;
    Word high = byte_of(word(block, 16 + span / 4), span % 4);
    EACH_WORD(i) {
        Word index = byte_of(word(block, 2 * span + i / 4), i % 4) | high << 8 - i & 0x100;
        c.codes[i] = four_weights(index) ^ sign_bits(word(block, 18 + span), i) * 15;
    }
    c.scale[0] = lone_half(block) * real(4 * (word(block, 26) >> 4 * span & 15) + 2);
    c.offset[0] = 7.5f * c.scale[0];
    return c;
}
