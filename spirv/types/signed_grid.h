// IQ2 and IQ3: a grid of magnitudes, and a sign for each weight.
#pragma once
#include "grid.h"

// In each byte, the code for a rank in bits 0-2, negated by bit 3.
INLINE Word code_of(Word nibbles);

// Mirrors about the middle code, 2^(CODE_BITS - 1), the bytes whose nibble is negative.
INLINE Word mirrored(Word codes, Word nibbles) {
    Word negative = bits(nibbles, 3, 1, 0);
    return (codes ^ (negative << CODE_BITS) - negative) + negative;
}

// `signs` has a bit for each of the span's weights.
INLINE void set_codes(Codes *c, Word *entries, Word signs) {
    EACH_WORD(i) {
        // Each nibble keeps its own bit of the eight, which adding 7 carries to its top.
        Word own = byte_of(signs, i / 2) * 0x01010101u & 0x88442211u;
        Word nibbles = bits(entries[i / 2] | own + 0x77777777u & 0x88888888u, i % 2 * 4, 4, 0);
#if defined(WHOLE_TILE) && defined(CPU)
        c->codes[i] = pick_bytes(code_of(IOTA * 0x04040404u + 0x03020100u).s0123, nibbles);
#else
        c->codes[i] = code_of(nibbles);
#endif
    }
}

// Each byte holds seven signs. The eighth makes the number of minuses even.
INLINE Word with_parity(Word signs) {
    Word parity = signs ^ signs >> 4;
    parity ^= parity >> 2;
    return signs | bits(parity ^ parity >> 1, 0, 1, 7);
}

// The signs of the XXS types: four fields of seven bits.
INLINE Word packed_signs(Word w) {
    return with_parity(w & 0x7f | w << 1 & 0x7f00 | w << 2 & 0x7f0000 | w << 3 & 0x7f000000);
}
