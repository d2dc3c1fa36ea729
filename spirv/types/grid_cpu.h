// Look-ups in a grid for all of a tile's rows at once, on the CPU. grid.h includes this.
//
// Places lie in fours here: the first word of a four has the low byte of each of its indices, the second has
// their other bits, also a byte each, and the rest are unused.
#pragma once

#define GRID_ENTRIES (sizeof(codebook_entries) / sizeof(Entry))

// Byte i of the result has the `count` bits from bit `from + i * stride`. The four lie within 16 bits.
INLINE Word fields_as_bytes(Word w, uint from, uint stride, uint count) {
    uint mask = ((1u << count) - 1) * 0x01010101u;
    if (HAS_VBMI) return bytes_at_bits(w, from * 0x01010101u + stride * 0x03020100u) & mask;
    w = w >> from & (1u << 4 * stride) - 1;
    w |= w << 16 - 2 * stride;
    if (stride > 2) w &= ((1u << 2 * stride) - 1) * 0x00010001u;
    return (w | w << 8 - stride) & mask;
}

INLINE void read_places(Word *places, uint entries, Block block, uint first, Word high, uint stride, uint count) {
    UNROLL for (uint i = 0; i < entries; i += 4) {
        places[i] = word(block, first + i / 4);
        places[i + 1] = count ? fields_as_bytes(high, i * stride, stride, count) : 0;
    }
}

INLINE Word place_of(Word index) { return index; }

// Puts four places from `place_of` into the form above.
INLINE void join_places(Word *places) {
    Word even = places[0] | places[2] << 16, odd = places[1] | places[3] << 16;
    places[0] = even & 0x00ff00ffu | odd << 8 & 0xff00ff00u;
    places[1] = even >> 8 & 0x00ff00ffu | odd & 0xff00ff00u;
}

// Gather instructions are slower than plain loads on AMD's processors, and on Intel's that are patched against
// Downfall. So indices go to memory, and are read from there as scalars. `volatile` keeps the compiler from
// extracting each from its vector instead, which is slower.
//
// A load that closely follows its store waits for it, so a block is decoded twice. The first pass only stores its
// indices, and the second only loads them. The compiler drops from each pass what the other is for.
typedef union StoredIndices {
    volatile Word words[2][2];
    volatile ushort byte_pairs[2][2 * TILE][2];  // [four][row][pair], for a grid of 256 entries; half is unused
    volatile uint short_pairs[2][TILE][2];       // for a larger one, with rows in the order of UNPACKED
} StoredIndices;

// What an unpacking instruction takes from two vectors of 64 bytes: half of every 16, in turns.
#define TURNS_OF_4(at) at, at + 64, at + 1, at + 65, at + 2, at + 66, at + 3, at + 67
#define TURNS_OF_8(at) TURNS_OF_4(at), TURNS_OF_4(at + 4)
#define UNPACKED(at) TURNS_OF_8(at), TURNS_OF_8(at + 16), TURNS_OF_8(at + 32), TURNS_OF_8(at + 48)

// Stores a sub-block's `count` places, 4 or 8.
INLINE void store_indices(StoredIndices *indices, const Word *places, uint count) {
    EACH(four, 2, count / 4) {
        char64 low = as_bytes(places[4 * four]), high = as_bytes(places[4 * four + 1]);
        if (GRID_ENTRIES <= 256) {
            indices->words[four][0] = as_uint16(low);
        } else {
            indices->words[four][0] = as_uint16(__builtin_shufflevector(low, high, UNPACKED(0)));
            indices->words[four][1] = as_uint16(__builtin_shufflevector(low, high, UNPACKED(8)));
        }
    }
}

typedef struct {
    uint first, second;
} IndexPair;

// A row's indices 2 * pair and 2 * pair + 1. One load brings both, since loads and stores are the limit.
INLINE IndexPair stored_pair(const StoredIndices *indices, uint row, uint pair) {
    if (GRID_ENTRIES <= 256) {
        uint both = indices->byte_pairs[pair / 2][row][pair % 2];
        return (IndexPair){both & 0xff, both >> 8};
    }
    uint both = indices->short_pairs[pair / 2][row / 2 % 2 * 8 + row / 4 * 2 + row % 2][pair % 2];
    return (IndexPair){both & 0xffff, both >> 16};
}

// Replaces places with their entries, four of them.
INLINE void look_up(Block block, Word *places, uint count) {
    if (block.stores_indices) return store_indices(block.indices, places, 4);
    TABLE volatile uint *entries = codebook_entries;  // or the compiler might make gathers after all
    UNROLL for (uint row = 0; row < TILE; row++) UNROLL for (uint pair = 0; pair < 2; pair++) {
        IndexPair indices = stored_pair(block.indices, row, pair);
        places[2 * pair][row] = entries[indices.first];
        places[2 * pair + 1][row] = entries[indices.second];
    }
}
