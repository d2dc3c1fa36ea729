// The codes of IQ2 and IQ3 for all of a tile's rows at once, on the CPU. signed_grid.h includes this.
//
// Entries are ranks. With its sign as a fourth bit, each then picks its code from a table of sixteen.
#pragma once
#include "grid.h"

INLINE uint4 signed_codes(void) {
    Word every = IOTA * 0x04040404u + 0x03020100u;
    return (NEGATED(POSITIVE(bits(every, 0, 3, 0)), bits(every, 3, 1, 0))).s0123;
}

// With VBMI, the grid is two planes of bytes. Each byte has the ranks of two of an entry's first four weights,
// a nibble each, and those of IQ2's other four lie above them in the same nibbles.
#define NIBBLE(ranks, i) ((ranks) >> 8 * (i) & 7 | (ranks) >> 8 * (i) + 2 & 12)
#undef ENTRY
#define ENTRY(ranks) NIBBLE(ranks, 0) | NIBBLE(ranks, 1) << 4
static TABLE uchar front_plane[] __attribute__((aligned(64))) = {CODEBOOK};
#undef ENTRY
#define ENTRY(ranks) NIBBLE(ranks, 2) | NIBBLE(ranks, 3) << 4
static TABLE uchar back_plane[] __attribute__((aligned(64))) = {CODEBOOK};

// Looks 64 indices up at once in each 128 entries of a plane, and chooses among those by the remaining bits.
INLINE Word look_up_plane(TABLE uchar *plane, const Word *four) {
    TABLE volatile char64 *lines = (TABLE volatile char64 *)plane;  // held in registers, they would spill
    char64 low = as_bytes(four[0]), high = as_bytes(four[1]), found[GRID_ENTRIES / 256];
    UNROLL for (uint i = 0; i < GRID_ENTRIES / 256; i++, lines += 4)
        found[i] = low < (char)0 ? x86_vpermi2b(lines[2], low, lines[3]) : x86_vpermi2b(lines[0], low, lines[1]);
    UNROLL for (uint bit = 1; bit < GRID_ENTRIES / 256; bit *= 2)
        UNROLL for (uint i = 0; i < GRID_ENTRIES / 256; i += 2 * bit)
            found[i] = (high & (char)bit) != (char)0 ? found[i + bit] : found[i];
    return as_uint16(found[0]);
}

// Makes four words of codes, `step` apart, of byte i of each plane and the four low bits of byte i of `signs`.
INLINE void spread_planes(Word *codes, uint step, Word front, Word back, Word signs) {
    // For each four signs, the first two as the top bits of two nibbles, and then the last two.
    front = front & 0x77777777u | pick_by_low_nibbles((uint4)0x88800800u, signs);
    back = back & 0x77777777u | pick_by_low_nibbles((uint4)(0, 0x08080808u, 0x80808080u, 0x88888888u), signs);
    Word even = front & 0x00ff00ffu | back << 8 & 0xff00ff00u, odd = front >> 8 & 0x00ff00ffu | back & 0xff00ff00u;
    EACH_EIGHT(i) {
        Word nibbles = bytes_at_bits(i % 2 ? odd : even, 0x0c080400u + i / 2 * 0x10101010u);
        codes[i * step] = pick_by_low_nibbles(signed_codes(), nibbles);
    }
}

INLINE void set_codes_by_planes(Codes *c, Word *places, Word signs) {
#if GRID_WEIGHTS == 4
    UNROLL for (uint h = 0; h < 2; h++) {
        Word front = look_up_plane(front_plane, places + 4 * h), back = look_up_plane(back_plane, places + 4 * h);
        spread_planes(c->codes + 4 * h, 1, front, back, bytes_at_bits(signs, 0x0c080400u + h * 0x10101010u));
    }
#else
    Word front = look_up_plane(front_plane, places), back = look_up_plane(back_plane, places);
    UNROLL for (uint h = 0; h < 2; h++)
        spread_planes(c->codes + h, 2, front >> 2 * h, back >> 2 * h, signs >> 4 * h);
#endif
}

#if GRID_WEIGHTS == 4
#undef ENTRY
#define ENTRY(ranks) (ranks) << 4
static TABLE uint raised_entries[] = {CODEBOOK};

// Replaces the first four places with pairs of entries, which then look as IQ2's do.
INLINE void look_up_pairs(Block block, Word *places) {
    if (block.stores_indices) return store_indices(block.indices, places, 8);
    union {  // a pair is joined in a scalar register, and reaches a vector soonest through memory
        volatile Word word;
        volatile uint rows[TILE];
    } found[4];
    EACH_EIGHT(pair) UNROLL for (uint row = 0; row < TILE; row++) {
        IndexPair indices = stored_pair(block.indices, row, pair);
        found[pair].rows[row] = codebook_entries[indices.first] | raised_entries[indices.second];
    }
    EACH_EIGHT(pair) places[pair] = found[pair].word;
}
#endif

// `places` are of the sub-block's entries, and `signs` has a bit for each of its weights.
INLINE void set_codes(Codes *c, Block block, Word *places, Word signs) {
    if (HAS_VBMI && block.stores_indices) return;  // its indices stay in registers, so it needs no first pass
    if (HAS_VBMI) return set_codes_by_planes(c, places, signs);
#if GRID_WEIGHTS == 4
    look_up_pairs(block, places);
#else
    look_up(block, places, 4);
#endif
    EACH_WORD(i) {
        // Each nibble keeps its own bit of the eight, which adding 7 carries to its top.
        Word own = repeated_byte(signs, i / 2) & 0x88442211u;
        Word nibbles = bits(places[i / 2] | own + 0x77777777u & 0x88888888u, i % 2 * 4, 4, 0);
        c->codes[i] = pick_bytes(signed_codes(), nibbles);
    }
}
