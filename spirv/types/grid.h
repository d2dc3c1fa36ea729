// Types whose codes index a grid of 4 or 8 weights. The build defines CODEBOOK: see tools/codebooks.py.
#pragma once

static TABLE uint grid[] __attribute__((aligned(8))) = {CODEBOOK};

#if defined(WHOLE_TILE) && defined(CPU)

// Plain loads beat the gather instructions. Volatile keeps the indices in memory, whence they
// load faster than they are extracted from a register.
#define SPILL(indices, index) volatile union { Word all; uint lanes[TILE]; } indices = {index}

INLINE Word four_weights(Word index) {
    SPILL(indices, index);
    Word found;
    UNROLL for (uint row = 0; row < TILE; row++) found[row] = grid[indices.lanes[row]];
    return found;
}

INLINE void eight_weights(Word *codes, Word index) {
    SPILL(indices, index);
    ulong16 found;
    UNROLL for (uint row = 0; row < TILE; row++) found[row] = ((TABLE ulong *)grid)[indices.lanes[row]];
    codes[0] = (Word)(as_uint16(found.lo).even, as_uint16(found.hi).even);
    codes[1] = (Word)(as_uint16(found.lo).odd, as_uint16(found.hi).odd);
}

#else

INLINE Word four_weights(Word index) { return grid[index]; }

INLINE void eight_weights(Word *codes, Word index) {
    uint2 found = ((TABLE uint2 *)grid)[index];
    codes[0] = found.x;
    codes[1] = found.y;
}

#endif

// Bits 4i to 4i+3 of `signs`, each as the lowest bit of one byte.
INLINE Word sign_bits(Word signs, uint i) { return (signs >> 4 * i & 15) * 0x00204081u & 0x01010101u; }

// Mirrors about the middle code, 2^(CODE_BITS - 1), each code whose bit is set in `signs`.
INLINE void apply_signs(Codes *c, Word signs) {
    EACH_WORD(i) {
        Word negative = sign_bits(signs, i);
        c->codes[i] = (c->codes[i] ^ (negative << CODE_BITS) - negative) + negative;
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

// IQ2_XS and IQ2_S: a 4-bit scale for every 16 weights, from word `first` on.
INLINE void half_span_scales(Codes *c, Block block, uint first, uint span) {
    UNROLL for (uint h = 0; h < 2; h++) {
        Word scale = word(block, first + span / 4) >> span % 4 * 8 + h * 4 & 15;
        c->scale[h] = lone_half(block) * 0.125f * real(2 * scale + 1);
        c->offset[h] = 64 * c->scale[h];
    }
}
