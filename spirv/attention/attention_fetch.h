// How a GPU's work-group fetches a stretch of cells: each work-item takes the same piece of `held` neighbours.
#pragma once
#include "attention.h"

// How a GPU reads the KV cache: in pieces of 8 values, which stay undecoded while they wait.
//
// Each half of a piece is a quad: four fp16 values, or four codes plus 128 and then their scale.

#define PIECE 8

// Piece `i` of the entry that lies `skipped` after `entry`, in the same page.
INLINE uint4 piece_of(global const uchar *cache, uint bits, uint size, uint entry, uint skipped, uint i) {
    uint run = scale_run(bits, size), at = bits == 4 ? i / 4 * 16 + i % 2 * 8 : i * bits;
    // The skip comes last, where it is an instruction's constant offset.
    global const uchar *start = cache + codes_start(bits, size, entry) + at + skipped * (size * bits / 8);
    if (bits == 16) return *(global const uint4 *)start;
    global const ushort *scales = (global const ushort *)(cache + scales_start(bits, size, entry));
    uint scale = (scales + i * PIECE / run)[skipped * (size / run)];
    uint2 codes = *(global const uint2 *)start;
    codes = bits == 8 ? codes ^ 0x80808080u : (codes >> i / 2 % 2 * 4 & 0x0f0f0f0fu) + 0x78787878u;
    return (uint4)(codes.x, scale, codes.y, scale);
}

// A quad of zero bits gives zeros.
INLINE float4 quad_values(uint2 quad, uint bits) {
    if (bits == 16) return from_half(as_ushort4(quad));
    // A byte in the low bits of 2^23 is a float already, and conversions are slow.
    float4 codes = as_float4((uint4)quad.x >> 8 * IOTA & 255 | 0x4b000000u) - (0x1p23f + 128);
    return codes * from_half((ushort)quad.y);
}

#define PADDED (SIZE <= 64 ? 64 : SIZE <= 128 ? 128 : MAX_SIZE)
#define PIECES (PADDED / PIECE)
#define MAX_HELD 8
#define EACH_HELD(j, held) EACH(j, MAX_HELD, held)

INLINE uint held_cell(uint held, uint j) { return LOCAL_ID / PIECES * held + j; }

// Cells that follow one another in the cache need only the entry of the first.
INLINE bool follows(uint j, bool selected) { return (j & (selected ? RATIO - 1 : ~0u)) != 0; }

// Finds the cache entries of the cells that this work-item will hold.
// If `selected`, the cells are those of row GRID(2). Those that it does not see are not to be read.
INLINE void find_entries(global const uint *restrict pages, global const uint *restrict selection,
                         uint kv_heads, uint splits, uint kept, uint *entries, uint held, bool selected,
                         uint table, uint start, uint seen) {
    EACH_HELD(j, held) if (!follows(j, selected)) {
        uint at = start + held_cell(held, j) < seen ? start + held_cell(held, j) : 0;
        uint cell = selected ? selected_cell(selection, kept, GRID(2), at) : paged_cell(pages, table, at);
        entries[j] = entry_of(cell, GRID(0) / splits, kv_heads);
    }
}

// Loads this work-item's piece of each of those entries.
// Cells past the first `filled` may hold anything, NaN included, so zeros stand for them.
INLINE void fetch(uint4 *pieces, global const uchar *cache, uint bits, uint *entries, uint held,
                  bool selected, uint filled) {
    int own = LOCAL_ID % PIECES < SIZE / PIECE ? filled - held_cell(held, 0) : 0;
    uint entry = 0, skipped = 0;
    EACH_HELD(j, held) {
        entry = follows(j, selected) ? entry : entries[j];
        skipped = follows(j, selected) ? skipped + 1 : 0;
        pieces[j] = 0;
        if ((int)j < own) pieces[j] = piece_of(cache, bits, SIZE, entry, skipped, LOCAL_ID % PIECES);
    }
}
