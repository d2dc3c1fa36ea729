// IQ4_NL and IQ4_XS: a nibble picks one of 16 levels. The build defines CODEBOOK: see tools/codebooks.py.
#pragma once
#include "parts.h"

// Codes from the four words at `first`.
INLINE void pick_levels(Codes *c, Block block, uint first) {
    EACH_WORD(i) c->codes[i] = pick_bytes((uint4)(CODEBOOK), nibbles(block, first, i));
}
