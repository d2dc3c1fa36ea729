// Lone scale. Words 0-3: codes.
#include "levels.h"
#define SIGNED_CODES
#define CODE_BITS 8
#define BLOCK_SPANS 1
#define BLOCK_BYTES 18

INLINE Codes decode(Block block, uint span) {
    Codes c;
    pick_levels(&c, block, 0);
    c.scale[0] = lone_half(block);
    return c;
}
