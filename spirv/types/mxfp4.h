// Lone byte: the scale's exponent. Words 0-3: codes, which name twice the values of E2M1.
#include "levels.h"
#define BLOCK_SUBBLOCKS 1
#define BLOCK_BYTES 17

INLINE Codes decode(Block block, uint subblock) {
    Codes c;
    EACH_WORD(i) c.codes[i] = nibbles(block, 0, i);
    c.scale[0] = 0.5f * __builtin_astype(lone_byte(block) << 23, Real);  // so 2^-128 becomes 0
    return c;
}
