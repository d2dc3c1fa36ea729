// How a GPU's team fetches a stretch of cells: each member takes the same piece of `held` neighbours.
#pragma once
#include "attention.h"
#include "cache_pieces.h"

#define PADDED (SIZE <= 64 ? 64 : SIZE <= 128 ? 128 : 256)
#define PIECES (PADDED / PIECE)
#define MAX_HELD 8
#define EACH_HELD(j, held) EACH(j, MAX_HELD, held)

INLINE uint held_cell(uint held, uint j) { return MEMBER / PIECES * held + j; }

// Cells that follow one another in the cache need only the entry of the first.
INLINE bool follows(uint j, bool selected) { return (j & (selected ? RATIO - 1 : ~0u)) != 0; }

// If `selected`, the cells are those of row GRID(2). Those that it does not see are not to be read.
INLINE void find_entries(ATTEND_PARAMETERS, uint *entries, uint held, bool selected, uint table, uint start,
                         uint seen) {
    EACH_HELD(j, held) if (!follows(j, selected)) {
        uint at = start + held_cell(held, j) < seen ? start + held_cell(held, j) : 0;
        uint cell = selected ? selected_cell(selection, kept, GRID(2), at) : paged_cell(pages, table, at);
        entries[j] = entry_of(cell, GRID(0) / splits, kv_heads);
    }
}

// Cells past the first `filled` may hold anything, NaN included, so zeros stand for them.
INLINE void fetch(uint4 *pieces, global const uchar *cache, uint bits, uint *entries, uint held,
                  bool selected, uint filled) {
    int own = MEMBER % PIECES < SIZE / PIECE ? filled - held_cell(held, 0) : 0;
    uint entry = 0, skipped = 0;
    EACH_HELD(j, held) {
        entry = follows(j, selected) ? entry : entries[j];
        skipped = follows(j, selected) ? skipped + 1 : 0;
        pieces[j] = 0;
        if ((int)j < own) pieces[j] = piece_of(cache, bits, SIZE, entry, skipped, MEMBER % PIECES);
    }
}
