// The kernels of attention_xmx.cl for sub-groups of 32 lanes, whose operands come from local memory.
//
// A work-group takes tiles of 16 queries of one KV head through stretches of cells. The queries stay in
// registers. Keys and values take turns in local memory, where the scores also go for their softmax.
#pragma once

#define CELL_TILES (STRETCH / SIDE)
#define HEAD_TILES (PADDED / SIDE)
#define HELD (STRETCH * PIECES / WG_SIZE)
#define SCORE_PITCH (STRETCH + 8)  // rows start in different banks

// Peers are the sub-groups that have the same tile of queries. They share the cells when they score,
// and also parts of the head if they outnumber the cells' tiles. Then they share the head's values.
// `tiles` is the number of tiles of queries in the work-group.
#define SUB_GROUPS (WG_SIZE / SUB_GROUP)
#define OWN_TILE(tiles) (SUB_GROUP_ID % tiles)
#define PEER(tiles) (SUB_GROUP_ID / tiles)
#define PEERS(tiles) (SUB_GROUPS / tiles)
#define PARTS(tiles) divide_up(PEERS(tiles), CELL_TILES)
#define MAX_LEFTS (SUB_GROUP / 2)
#define EACH_LEFT(j, tiles) EACH(j, MAX_LEFTS, HEAD_TILES / PARTS(tiles))
#define LEFT_TILE(j, tiles) (j * PARTS(tiles) + PEER(tiles) / CELL_TILES)
#define MAX_OUTPUTS (32 / SUB_GROUPS)
#define EACH_OUTPUT(j, tiles) EACH(j, MAX_OUTPUTS, divide_up(HEAD_TILES, PEERS(tiles)))
#define OUTPUT_TILE(j, tiles) (j * PEERS(tiles) + PEER(tiles))
#define QUERY_LANES(tiles) (WG_SIZE / SIDE / tiles)  // work-items that share a query's softmax
#define EACH_FOUR(j, tiles) EACH(j, 8, divide_up(STRETCH / 4, QUERY_LANES(tiles)))

// Tiles are set apart a little, so that a work-item's neighbours write to different banks.
#define TILE_START(index) ((index) * (sizeof(Tile) / 16) + (SUB_GROUP == 32 ? (index) / 2 : 2 * (index)))

typedef struct {
    local uint4 *heads;   // tiles [16 queries or cells][HEAD_TILES]
    local float *scores;  // [part][query][SCORE_PITCH]
    local Tile *weights;  // [16 queries][CELL_TILES]
    local float *fades;   // by query
} LocalMemory;

// The float4s that the scores of up to `tiles` tiles take.
#define SCORE_VECS(tiles) (LARGER((tiles) * SIDE * 72, SUB_GROUPS / 2 * SIDE * 40) / 4)

INLINE local Tile *head_tile(LocalMemory slm, uint down, uint across) {
    return (local Tile *)(slm.heads + (uint)TILE_START(down * HEAD_TILES + across));
}

INLINE local uint4 *head_piece(LocalMemory slm, uint row) {
    return tile_eight(head_tile(slm, row / SIDE, LOCAL_ID % PIECES / 2), row % SIDE, LOCAL_ID % 2);
}

INLINE uint2 halves_of(float4 v) { return (uint2)(half_pair(v.lo), half_pair(v.hi)); }

INLINE void put(LocalMemory slm, uint4 *held, uint bits) {
    EACH_HELD(j, HELD) {
        uint4 piece = held[j];
        if (bits < 16)
            piece = (uint4)(halves_of(quad_values(piece.lo, bits)), halves_of(quad_values(piece.hi, bits)));
        *head_piece(slm, held_cell(HELD, j)) = piece;
    }
}

INLINE void score(LocalMemory slm, Left *lefts, uint tiles) {
    local float *own = slm.scores + (PEER(tiles) / CELL_TILES * tiles + OWN_TILE(tiles)) * SIDE * SCORE_PITCH;
    ACROSS_LANES_LOOP for (uint turn = 0; turn < divide_up(CELL_TILES, PEERS(tiles)); turn++) {
        uint cells = turn * PEERS(tiles) + PEER(tiles) % CELL_TILES;
        Sums sums = {0};
        EACH_LEFT(j, tiles)
            multiply_tiles(&sums, lefts[j], load_right(head_tile(slm, cells, LEFT_TILE(j, tiles))));
        EACH_SUM(i) own[sum_row(i) * SCORE_PITCH + cells * SIDE + sum_column(i)] = sums.at[i];
    }
}

// Turns scores into weights; the work-item's query sees the stretch's first `reach` cells. `stat` is that
// query's largest score, and this work-item's part of its total.
INLINE float2 weigh(LocalMemory slm, float2 stat, int reach, uint tiles) {
    uint query = LOCAL_ID / QUERY_LANES(tiles), lane = LOCAL_ID % QUERY_LANES(tiles);
    bool has_cells = STRETCH >= 4 * QUERY_LANES(tiles) || 4 * lane < STRETCH;  // the widest heads leave lanes over
    local const float4 *own = (local const float4 *)(slm.scores + query * SCORE_PITCH) + lane;
    float4 scores[8], highest = stat.x;
    EACH_FOUR(j, tiles) {
        float4 four = own[j * QUERY_LANES(tiles)];
        EACH(part, SUB_GROUPS - 1, PARTS(tiles) - 1)
            four += own[(part + 1) * tiles * SIDE * SCORE_PITCH / 4 + j * QUERY_LANES(tiles)];
        int4 cells = as_int4(4 * (j * QUERY_LANES(tiles) + lane) + IOTA);
        scores[j] = cells < reach ? four : -INFINITY;
        if (WINDOW) scores[j] = cells + (int)WINDOW >= reach ? scores[j] : -INFINITY;
        if (!has_cells) scores[j] = -INFINITY;
        highest = LARGER(highest, scores[j]);
    }
    float top = max_of(highest);
    UNROLL for (uint mask = 1; mask < WG_SIZE / SIDE; mask *= 2) if (mask < QUERY_LANES(tiles)) {
        float other = exchange(top, mask);
        top = LARGER(top, other);
    }
    float fade = exp(stat.x - top), total = stat.y * fade;
    EACH_FOUR(j, tiles) {
        float4 weights = WEIGHT_GAIN * exp(scores[j] - top);
        uint cell = 4 * (j * QUERY_LANES(tiles) + lane);
        local Tile *tile = slm.weights + query / SIDE * CELL_TILES + cell / SIDE;
        if (has_cells) *(local uint2 *)tile_value(tile, query % SIDE, cell % SIDE) = halves_of(weights);
        total += sum_of(weights);
    }
    if (lane == 0) slm.fades[query] = fade;
    return (float2)(top, total);
}

INLINE void add_values(LocalMemory slm, Sums *output, uint tiles) {
    EACH_SUM(i) {
        float fade = slm.fades[OWN_TILE(tiles) * SIDE + sum_row(i)];
        EACH_OUTPUT(j, tiles) output[j].at[i] *= fade;
    }
    ACROSS_LANES_LOOP for (uint cells = 0; cells < CELL_TILES; cells++) {
        Left weights = load_left(slm.weights + OWN_TILE(tiles) * CELL_TILES + cells);
        EACH_OUTPUT(j, tiles) {
            Right values = load_right_across(head_tile(slm, cells, OUTPUT_TILE(j, tiles) % HEAD_TILES));
            multiply_tiles(output + j, weights, values);
        }
    }
}

// Takes queries `first` up to `end` at most. If `selected`, they are of one row.
INLINE void attend(ATTEND_PARAMETERS, LocalMemory slm, uint tiles, bool selected, uint first, uint end) {
    uint kv_head = GRID(0) / splits, split = GRID(0) % splits, count = SMALLER(end - first, tiles * SIDE);
    Row last = rows[(first + count - 1) / GROUP];
    uint seen = seen_from(last.position, kept), start = split * STRETCH;
    if (start >= seen) return;
    start = first_start(split, splits, STRETCH, hidden_from(rows[first / GROUP].position));
    uint query = LOCAL_ID / QUERY_LANES(tiles), number = first + SMALLER(query, count - 1);
    uint reach = seen_from(rows[number / GROUP].position, kept), entries[MAX_HELD] = {0};
    uint4 held[MAX_HELD];
    find_entries(pages, selection, kv_heads, splits, kept, entries, HELD, selected, last.table, start, seen);

    TIGHT_LOOP for (uint turn = 0; turn < tiles * SIDE * PIECES / WG_SIZE; turn++) {
        uint row = (turn * WG_SIZE + LOCAL_ID) / PIECES;
        ulong head = head_index(first + SMALLER(row, count - 1), kv_head, kv_heads, 0, 1);
        global const Vec *own = CONST_VECS(queries + head * SIZE) + LOCAL_ID % PIECES % (SIZE / PIECE) * 2;
        uint4 piece = (uint4)(halves_of(own[0]), halves_of(own[1]));
        *head_piece(slm, row) = LOCAL_ID % PIECES < SIZE / PIECE ? piece : 0;
    }
    if (ROOMY) fetch(held, keys, KEY_BITS, entries, HELD, selected, seen - start);
    wg_sync();
    Left lefts[MAX_LEFTS];
    EACH_LEFT(j, tiles) lefts[j] = load_left(head_tile(slm, OWN_TILE(tiles), LEFT_TILE(j, tiles)));

    float2 stat = (float2)(-FLT_MAX, 0);
    Sums output[MAX_OUTPUTS] = {0};
    // With registers to spare, what comes next is fetched while the last is used.
    ROLLED while (start < seen) {
        uint next = start + splits * STRETCH;
        if (!ROOMY) fetch(held, keys, KEY_BITS, entries, HELD, selected, seen - start);
        wg_sync();
        put(slm, held, KEY_BITS);
        if (ROOMY) fetch(held, values, VALUE_BITS, entries, HELD, selected, seen - start);
        if (ROOMY)
            find_entries(pages, selection, kv_heads, splits, kept, entries, HELD, selected, last.table, next,
                         seen);
        wg_sync();
        score(slm, lefts, tiles);
        if (!ROOMY) fetch(held, values, VALUE_BITS, entries, HELD, selected, seen - start);
        if (!ROOMY)
            find_entries(pages, selection, kv_heads, splits, kept, entries, HELD, selected, last.table, next,
                         seen);
        wg_sync();
        put(slm, held, VALUE_BITS);
        if (ROOMY) fetch(held, keys, KEY_BITS, entries, HELD, selected, seen - SMALLER(next, seen));
        stat = weigh(slm, stat, reach - start, tiles);
        wg_sync();
        add_values(slm, output, tiles);
        start = next;
    }

    UNROLL for (uint mask = 1; mask < WG_SIZE / SIDE; mask *= 2)
        if (mask < QUERY_LANES(tiles)) stat.y += exchange(stat.y, mask);
    if (LOCAL_ID % QUERY_LANES(tiles) == 0 && query < count)
        stats[head_index(number, kv_head, kv_heads, split, splits)] = stat;
    EACH_SUM(i) {
        uint row = OWN_TILE(tiles) * SIDE + sum_row(i);
        global float *own = sums + (ulong)head_index(first + row, kv_head, kv_heads, split, splits) * SIZE;
        EACH_OUTPUT(j, tiles) if (row < count && OUTPUT_TILE(j, tiles) < SIZE / SIDE)
            own[OUTPUT_TILE(j, tiles) * SIDE + sum_column(i)] = output[j].at[i];
    }
}

// Attends for rows that see all before them. Grid: (KV heads * splits, work-groups sharing all queries).
WG_KERNEL void attend_prompt(ATTEND_PARAMETERS, uint first_group) {
    local uint4 heads[TILE_START(32)];
    local float4 scores[SCORE_VECS(4)];
    local Tile weights[4 * 4];
    local float fades[4 * SIDE];
    LocalMemory slm = {heads, (local float *)scores, weights, fades};
    // The last rows have the most to do, so they start first.
    uint first = (first_group + GRID_SIZE(1) - 1 - GRID(1)) * SHARED_TILES * SIDE;
    uint end = rows_before(border, rows, *live) * GROUP;
    if (first < end)
        attend(sums, stats, queries, keys, values, pages, selection, rows, live, kv_heads, splits, kept,
               border, slm, SHARED_TILES, false, first, end);
}

#if MAX_SIZE == 256  // wider heads are never sparse
// Attends for rows with a selection each. Grid: (KV heads * splits, tiles of a row's queries, rows).
WG_KERNEL void attend_rows(ATTEND_PARAMETERS) {
    local uint4 heads[TILE_START(32)];
    local float4 scores[SCORE_VECS(1)];
    local Tile weights[4];
    local float fades[SIDE];
    LocalMemory slm = {heads, (local float *)scores, weights, fades};
    allow_registers(168);
    // Without a RATIO it is never launched, and only this is built: the CPU runtime refuses an empty kernel.
    if (!RATIO) stats[LOCAL_ID] = NAN;
    if (GRID(2) >= *live || rows[GRID(2)].position < border) return;
    uint first = GRID(2) * GROUP;
    if (RATIO)
        attend(sums, stats, queries, keys, values, pages, selection, rows, live, kv_heads, splits, kept,
               border, slm, 1, true, first + GRID(1) * SIDE, first + GROUP);
}
#endif
