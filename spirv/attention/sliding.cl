// Tells the kernels of a layer with a sliding window where its rows lie. Grid: one work-group.
//
// Each sequence has a ring of `ring_pages` pages, in which page p of its text is number p % ring_pages. A placed row
// counts its position from the first page that it sees, so attention needs to hide only the start of that page.
// A Row's `table` is its sequence times `entries`.
#include "common/window.h"

INLINE uint first_page(uint position, uint window) { return (LARGER(position + 1, window) - window) / PAGE; }

// For decode, which works in the rings. Its page table lists each sequence's ring twice over.
WG_KERNEL void in_rings(global Row *placed, global const Row *rows, global const uint *live, uint window,
                        uint ring_pages, uint entries) {
    ROLLED for (uint i = LOCAL_ID; i < *live; i += WG_SIZE) {
        Row row = rows[i];
        uint ring = row.table / entries * ring_pages, first = first_page(row.position, window);
        row.cell = ring * PAGE + row.position % (ring_pages * PAGE);
        row.table = 2 * ring + first % ring_pages;
        row.position -= first * PAGE;
        placed[i] = row;
    }
}

// For a prompt's chunk, which would overrun its ring, and so works in pages of its own that lie in order. The ring's
// pages `loaded` are first copied to the start of those. In the end, its pages `kept` go to the ring's `stored`.
// `counts` has how many are loaded, and how many stored.
WG_KERNEL void in_order(global Row *placed, global uint *loaded, global uint *kept, global uint *stored,
                        global uint *counts, global const Row *rows, global const uint *live, uint window,
                        uint ring_pages, uint entries) {
    uint start = rows->position, end_page = divide_up(start + *live, PAGE);
    uint ring = rows->table / entries * ring_pages, first = first_page(start, window);
    uint first_kept = LARGER(start / PAGE + ring_pages, end_page) - ring_pages;
    ROLLED for (uint i = LOCAL_ID; i < *live; i += WG_SIZE) {
        uint position = start + i - first * PAGE;
        placed[i] = (Row){.position = position, .cell = position};
    }
    ROLLED for (uint i = LOCAL_ID; i < ring_pages; i += WG_SIZE) {
        loaded[i] = ring + (first + i) % ring_pages;
        kept[i] = first_kept + i - first;
        stored[i] = ring + (first_kept + i) % ring_pages;
    }
    if (LOCAL_ID == 0) counts[0] = divide_up(start, PAGE) - first, counts[1] = end_page - first_kept;
}
