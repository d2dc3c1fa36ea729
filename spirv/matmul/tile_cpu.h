// What decoders need of the CPU, whose vectors hold a word of each of a tile's rows.
#pragma once

typedef uint4 __attribute__((aligned(4))) LooseFour;
typedef Word __attribute__((aligned(16))) LooseLine;

// Four words of a row, beside the same four of the row four further on.
INLINE uint8 two_rows(global const uint *words) {
    return (uint8)(*(global const LooseFour *)words, *(global const LooseFour *)(words + 16));
}

// Word `i` of eight rows that have four each. No shuffle crosses the halves of a register.
INLINE uint8 word_of_eight(global const uint *words, uint i) {
    if (!__builtin_constant_p(i)) {
        // The last load starts earlier, so as to end within the rows.
        uint8 a = two_rows(words + i), b = two_rows(words + i + 4), c = two_rows(words + i + 8);
        uint8 front = __builtin_shufflevector(a, b, 0, 0, 8, 8, 4, 4, 12, 12);
        uint8 back = __builtin_shufflevector(c, two_rows(words + i + 9), 0, 0, 11, 11, 4, 4, 15, 15);
        return __builtin_shufflevector(front, back, 0, 2, 8, 10, 4, 6, 12, 14);
    }
    // Half of a transposition, which neighbouring words share.
    uint8 pairs[2];
    UNROLL for (uint h = 0; h < 2; h++) {
        uint8 a = two_rows(words + 8 * h), b = two_rows(words + 8 * h + 4);
        pairs[h] = i < 2 ? __builtin_shufflevector(a, b, 0, 1, 8, 9, 4, 5, 12, 13)
                         : __builtin_shufflevector(a, b, 2, 3, 10, 11, 6, 7, 14, 15);
    }
    return i % 2 ? __builtin_shufflevector(pairs[0], pairs[1], 1, 3, 9, 11, 5, 7, 13, 15)
                 : __builtin_shufflevector(pairs[0], pairs[1], 0, 2, 8, 10, 4, 6, 12, 14);
}

// A block's word `index`, where its words lie in fours as a GPU's do.
INLINE Word card_word(Block block, uint index) {
    global const uint *words = block.words + index / 4 * 4 * TILE;
    if (!HAS_AVX512) return (Word)(word_of_eight(words, index % 4), word_of_eight(words + 32, index % 4));
    // This word and its neighbour, for eight rows at a time.
    global const LooseLine *lines = (global const LooseLine *)words;
    int16 places = as_int16(IOTA % 8 * 4 + IOTA / 8 + (index % 4 & 2));
    int16 front = x86_vpermi2d(as_int16(lines[0]), places, as_int16(lines[1]));
    int16 back = x86_vpermi2d(as_int16(lines[2]), places, as_int16(lines[3]));
    return as_uint16(x86_vpermi2d(front, as_int16(IOTA % 8 + IOTA / 8 * 16 + index % 2 * 8), back));
}

INLINE char64 as_bytes(Word w) { return __builtin_astype(w, char64); }

INLINE uint4 shuffle_16(uint4 w, uint4 indices) {
    return as_uint4(x86_pshufb_128(as_char16(w), as_char16(indices)));
}

INLINE uint8 shuffle_32(uint8 w, uint8 indices) {
    if (!HAS_AVX2) return (uint8)(shuffle_16(w.lo, indices.lo), shuffle_16(w.hi, indices.hi));
    return as_uint8(x86_pshufb_256(__builtin_astype(w, char32), __builtin_astype(indices, char32)));
}

// For each byte of `indices`, all below 16, that byte of the same 16 bytes of `w`.
INLINE Word shuffle_bytes(Word w, Word indices) {
    if (!HAS_AVX512) return (Word)(shuffle_32(w.lo, indices.lo), shuffle_32(w.hi, indices.hi));
    return as_uint16(x86_pshufb_512(as_bytes(w), as_bytes(indices)));
}

// For each byte of `indices`, all below 16, that byte of the table.
INLINE Word pick_bytes(uint4 table, Word indices) {
    return shuffle_bytes((Word)(table, table, table, table), indices);
}

// Each word's byte `index`, four times over.
INLINE Word repeated_byte(Word w, uint index) { return shuffle_bytes(w, (IOTA % 4 * 4 + index) * 0x01010101u); }

// The rest is only for HAS_VBMI.

// As `pick_bytes`, but whatever the high nibbles hold.
INLINE Word pick_by_low_nibbles(uint4 table, Word indices) {
    return as_uint16(x86_vpermb(as_bytes((Word)(table, table, table, table)), as_bytes(indices)));
}

// Byte i of the result starts at the bit of `w` that byte i of `starts` names. Bits past the word are noise.
INLINE Word bytes_at_bits(Word w, uint starts) {
    return as_uint16(x86_vpmultishiftqb(as_bytes(starts + IOTA % 2 * 0x20202020u), as_bytes(w)));
}
