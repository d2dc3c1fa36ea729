// silu(gate * input) * (up * input), stored as the next product's input. The matrix is `tiles` tiles of gate
// and as many of up, and a team takes two of each, which make one span. Grid: (spans, jobs).
#define WHOLE_TILE
#define ROWS CONSTANT(0, 1)  // 1 or JOB_ROWS
#include "jobs.h"
#include "product_gpu.h"

// `following` counts the bytes after the matrix that the next launch will read.
KERNEL void gated(FORMS, PRODUCT_READS(uint), PRODUCT_NUMBERS, uint slices, uint dense_rows, uint following) {
    local Partials partials;
    STAGE;
    Held held[DEPTH];
    allow_registers(96);
    Slice slice = own_slice(blocks, 4, slices);
    uint tile = slice.place / 2 * tiles + 2 * GRID(0) + slice.place % 2;
    slice.tile = tile_of(matrix, tile, blocks);
    if (ROWS > 1 && !jobs && GRID(1) * dense_rows >= *live) return;
    if (jobs) fetch_tables(slots);
    else begin_slice(held, slice);
    await_inputs();
    TAKE_JOB(JOB_SIZE);
    slice.tile = tile_of(matrix, tile, blocks);
    if (jobs) begin_slice(held, slice);
    MULTIPLY_JOB(true);
    fetch_following(tile_of(matrix, 2 * tiles, blocks), following);
    team_sync();
    if (MEMBER >= JOB_ROWS * SPAN_LANES) return;
    uint r = SMALLER(MEMBER / SPAN_LANES, count - 1);
    Vec gate = total_of(partials[r], slices, MEMBER % SPAN_LANES);
    Vec up = total_of(partials[r], slices, MEMBER % SPAN_LANES + SPAN_LANES);
    uint span = OUTPUT_ROW(r) * GRID_SIZE(0) + GRID(0);
    store_span(floats, rounded, halves, span, MEMBER / SPAN_LANES < count, (Share){{silu(gate) * up}});
}
