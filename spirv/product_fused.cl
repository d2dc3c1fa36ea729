// silu(gate * input) * (up * input), stored as the next product's input. The matrix is `tiles` tiles of gate
// and as many of up, and a team takes two of each, which make one span. Grid: (spans, jobs).
#define WHOLE_TILE
#define ROWS CONSTANT(0, 1)  // 1 or JOB_ROWS
#include "jobs.h"
#include "product_gpu.h"

// `following` counts the bytes after the matrix that the next launch will read.
KERNEL void gated(FORMS, PRODUCT_READS(uint), PRODUCT_NUMBERS, uint slices, uint dense_rows, uint following) {
    RUN_JOB(4, slice.place / 2 * tiles + 2 * GRID(0) + slice.place % 2, true);
    fetch_following(tile_of(matrix, 2 * tiles, blocks), following);
    team_sync();
    if (MEMBER >= JOB_ROWS * SPAN_LANES) return;
    uint r = SMALLER(MEMBER / SPAN_LANES, count - 1);
    Vec gate = total_of(partials[r], slices, MEMBER % SPAN_LANES);
    Vec up = total_of(partials[r], slices, MEMBER % SPAN_LANES + SPAN_LANES);
    uint span = OUTPUT_ROW(r) * GRID_SIZE(0) + GRID(0);
    store_span(floats, rounded, halves, span, MEMBER / SPAN_LANES < count, (Share){{silu(gate) * up}});
}
