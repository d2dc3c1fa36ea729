// silu(gate * input) * (up * input), stored as the next product's input. The matrix is `tiles` tiles of gate
// and as many of up, and a team takes two of each, which make one span. Grid: (spans, jobs).
#define WHOLE_TILE
#define ROWS CONSTANT(0, 1)  // 1 or JOB_ROWS
#include "jobs.h"
#include "product_gpu.h"

// `following` counts the bytes after the matrix that the next launch will read.
KERNEL void gated(FORMS, PRODUCT_READS(uint), PRODUCT_NUMBERS, uint slices, uint following) {
    local Partials partials;
    allow_registers(96);
    uint place = RUN / slices, tile = place / 2 * tiles + 2 * GRID(0) + place % 2;
    if (jobs) fetch_tables(slots);
    else fetch_tile(tile_of(matrix, tile, blocks), blocks, slices);
    await_inputs();
    TAKE_JOB(ROWS);
    uint starts[JOB_ROWS];
    EACH(r, JOB_ROWS, ROWS) starts[r] = INPUT_START(r);
    if (jobs) fetch_tile(tile_of(matrix, tile, blocks), blocks, slices);
    multiply_slice(partials, tile_of(matrix, tile, blocks), blocks, slices, input, starts, count);
    fetch_following(tile_of(matrix, 2 * tiles, blocks), following);
    team_sync();
    if (MEMBER >= JOB_ROWS * SPAN_LANES) return;
    uint r = SMALLER(MEMBER / SPAN_LANES, count - 1);
    Vec gate = total_of(partials[r], slices, MEMBER % SPAN_LANES);
    Vec up = total_of(partials[r], slices, MEMBER % SPAN_LANES + SPAN_LANES);
    uint span = OUTPUT_ROW(r) * GRID_SIZE(0) + GRID(0);
    store_span(floats, rounded, halves, span, MEMBER / SPAN_LANES < count, (Share){{silu(gate) * up}});
}
