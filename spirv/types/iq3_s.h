// Lone factor. Words 0-15: low bytes of indices. Words 16-17: their ninth bits. Words 18-25: signs.
// Word 26: scales. The levels are the odd numbers from -15 to 15, so a code is (level + 15) / 2.
#define CODE_BITS 4
#define BLOCK_SPANS 8
#define BLOCK_BYTES 110
#include "signed_grid.h"

INLINE Word code_of(Word nibbles) { return nibbles ^ 0x08080808u ^ 7 * bits(nibbles, 3, 1, 0); }

INLINE Codes decode(Block block, uint span) {
    Codes c;
    Word entries[8], high = word(block, 16 + span / 4) >> span % 4 * 8;
    EACH_WORD(i) entries[i] = byte_of(word(block, 2 * span + i / 4), i % 4) | high << 8 - i & 0x100;
    look_up_halves(entries);
    set_codes(&c, entries, word(block, 18 + span));
    c.scale[0] = lone_half(block) * real(4 * (word(block, 26) >> 4 * span & 15) + 2);
    c.offset[0] = 7.5f * c.scale[0];
    return c;
}
