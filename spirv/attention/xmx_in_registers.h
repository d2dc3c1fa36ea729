// The kernels of attention_xmx.cl for XMX, which decode keys and values straight into its right operand.
//
// A team of PADDED / 4 work-items takes one tile of 16 queries through rounds of cells. Each member scores
// two neighbouring cells of a round, and then sums four of the head's values over all of them. So every byte
// of the cache is decoded once, by the lane that multiplies it. The left operands, queries and weights, lie
// in local memory: one sub-group has too few registers for the sums of a whole head, so its team must share
// the weights.
//
// The teams of a work-group share only its barriers. It may take more tiles than the grid counts on, and then
// the work-groups that are left over end at once.
#pragma once

#define MEMBERS (PADDED / 4)
#define TEAMS (WG_SIZE / MEMBERS)
#define TEAM_SUB_GROUPS (MEMBERS / SUB_GROUP)
#define TEAM (SUB_GROUP_ID / TEAM_SUB_GROUPS)
#define FIRST_MEMBER (SUB_GROUP_ID % TEAM_SUB_GROUPS * SUB_GROUP)  // of this sub-group
#define MEMBER (FIRST_MEMBER + LANE)
#define ROUND (2 * MEMBERS)  // cells
#define TURN LARGER(ROUND, STRETCH)  // the cells that a split takes before the next one has its turn
#define OWN_QUAD SMALLER(MEMBER, SIZE / 4 - 1)  // of a head's values

#define KEY_RUN (KEY_BITS == 16 ? 32 : scale_run(KEY_BITS, SIZE))  // its codes take 64 bytes at most
#define VALUE_RUN scale_run(VALUE_BITS, SIZE)
#define MAX_RUNS 8  // see scale_run
// Where all of a sub-group's values share a cell's scale, it multiplies the cell's weights instead.
#define SCALES_WEIGHTS (VALUE_BITS < 16 && VALUE_RUN >= 4 * SUB_GROUP)
#define LEAST_HALF 0x1p-24f
#define MAX_GAIN (0x1p14f / WEIGHT_GAIN / LEAST_HALF)  // see fitting_gain

#define EACH_QUERY(q) UNROLL for (uint q = 0; q < SIDE; q++)
#define EACH_OF_TWO(c) UNROLL for (uint c = 0; c < 2; c++)
#define EACH_OF_FOUR(i) UNROLL for (uint i = 0; i < 4; i++)

// In a Strip each lane has a number for each query. In a Spread the whole sub-group has: that of query q is
// at[q / SUB_GROUP] in lane q % SUB_GROUP.
typedef struct {
    float at[SIDE / SUB_GROUP];
} Spread;
#define EACH_SPREAD(i) UNROLL for (uint i = 0; i < SIDE / SUB_GROUP; i++)

// An Arc has 32 KiB for each of the four work-groups that fill a core.
typedef struct {
    Tile queries[WG_SIZE * 4 / SIDE];  // [team][16 of a head's values]
    Tile weights[WG_SIZE * 2 / SIDE];  // [team][16 cells]
    float8 offsets[WG_SIZE * 4 / 32][2];  // [team][run][query]: see put_offsets
    ulong starts[WG_SIZE * 2];         // [team][cell]: where its values lie in the cache
    uint scales[MAX_RUNS][WG_SIZE] __attribute__((aligned(32)));  // [run][team][two cells], of their values
    float parts[WG_SIZE / SUB_GROUP][SIDE];  // [sub-group][query]: see across_team
} LocalMemory;

// What a team attends for. One with no queries has only the barriers to join.
typedef struct {
    uint kv_head, kv_heads;
    uint first, count;  // of its queries, counted as [row][GROUP]
    uint seen;          // the cells that the last of them sees
    uint table;         // of their sequence
} Task;

INLINE ushort half_product(ushort a, ushort b) { return as_ushort((half)(as_half(a) * as_half(b))); }
INLINE ushort half_difference(ushort a, ushort b) { return as_ushort((half)(as_half(a) - as_half(b))); }
INLINE float inverse_power(float power_of_two) { return as_float((254 << 23) - as_uint(power_of_two)); }

INLINE float of_query(Spread spread, uint q) {
    return as_float(from_lane(as_uint(spread.at[q / SUB_GROUP]), q % SUB_GROUP));
}

// Each query's sum over the lanes, or its largest number. At each step a lane hands half of the queries that
// it still has to a partner, which takes a quarter of the exchanges that a reduction for each query would.
INLINE Spread across_lanes(Strip strip, bool largest) {
    Spread spread;
    EACH_SPREAD(i) {
        float *own = strip.at + i * SUB_GROUP;
        UNROLL for (uint mask = SUB_GROUP / 2; mask; mask /= 2) EACH(q, SUB_GROUP / 2, mask) {
            float low = own[q], high = own[q + mask];
            float kept = LANE & mask ? high : low, given = exchange(LANE & mask ? low : high, mask);
            own[q] = largest ? fmax(kept, given) : kept + given;
        }
        spread.at[i] = own[0];
    }
    return spread;
}

// As multiply_strip, for a left operand that is used again.
INLINE void multiply_held(Strip *sums, Left left, int8 right) {
    EACH_OF_TWO(i)
        sums->eights[i] = intel_sub_group_f16_f16_matrix_mad_k16(left.rows[i], right, sums->eights[i]);
}

// The team's queries, for values 16 * step onwards of a run of the keys.
INLINE local const Tile *query_tile(local const LocalMemory *slm, uint run, uint step) {
    return slm->queries + TEAM * (PADDED / SIDE) + run * (KEY_RUN / SIDE) + step;
}

INLINE void put_queries(local LocalMemory *slm, global const float *queries, Task task) {
    local Tile *tile = slm->queries + LOCAL_ID / 4;
    ROLLED for (uint first = 0; first < SIDE; first += 4) EACH_OF_FOUR(i) {
        uint number = task.first + SMALLER(first + i, task.count - 1);
        ulong head = head_index(number, task.kv_head, task.kv_heads, 0, 1);
        Vec quad = CONST_VECS(queries + head * SIZE)[OWN_QUAD];
        if (KEY_BITS < 16) quad = quad.xzyw;  // as key_column has them
        uint2 halves = (uint2)(half_pair(quad.lo), half_pair(quad.hi));
        *(local uint2 *)tile_value(tile, first + i, LOCAL_ID % 4 * 4) = halves;
    }
}

// Conversions are slow, but a code that is put in the low bits of an fp16 power of two is a number already.
// It is too large by this much, which is taken from the sums afterwards.
INLINE float code_offset(uint bits) { return bits == 8 ? 1024 + 128 : 64 + 8; }

// Makes such numbers of the two codes that start at bits `at` and `at` + 16 of a word.
INLINE uint offset_codes(uint word, uint at, uint bits) {
    if (bits == 8) return word >> at & 0x00ff00ff ^ 0x64806480;
    return (at ? word >> at - 4 : word << 4) & 0x00f000f0 | 0x54005400;
}

// The right operand for values 16 * step onwards of a key's run, without its scale. Taking codes two at a
// time swaps the middle two of every four.
INLINE int8 key_column(const uint *words, uint step) {
    int8 column;
    EACH_OF_FOUR(i) EACH_OF_TWO(j)
        column[2 * i + j] = KEY_BITS == 16  ? words[step % 2 * 8 + 2 * i + j]
                            : KEY_BITS == 8 ? offset_codes(words[4 * step + i], 8 * j, 8)
                                            : offset_codes(words[step / 2 * 4 + i], 8 * j + step % 2 * 4, 4);
    return column;
}

// Finds what the codes' offset adds to each query's score in each run, as the instruction itself sums it.
INLINE void put_offsets(local LocalMemory *slm) {
    ROLLED for (uint run = FIRST_MEMBER / SUB_GROUP; run < SIZE / KEY_RUN; run += TEAM_SUB_GROUPS) {
        Strip sums = {0};
        int8 right = half_pair((float2)(-code_offset(KEY_BITS)));
        EACH(step, 4, KEY_RUN / SIDE) multiply_held(&sums, load_left(query_tile(slm, run, step)), right);
        if (LANE == 0) EACH_OF_TWO(i) slm->offsets[TEAM * (PADDED / 32) + run][i] = sums.eights[i];
    }
}

// Adds the scores of this lane's two cells, a run of the head at a time. A run's scale multiplies its scores.
INLINE void score(Strip *scores, local const LocalMemory *slm, global const uchar *keys, uint *entries) {
    global const uint8 *codes[2];
    global const ushort *scales[2];
    EACH_OF_TWO(c) {
        codes[c] = (global const uint8 *)(keys + codes_start(KEY_BITS, SIZE, entries[c]));
        scales[c] = (global const ushort *)(keys + scales_start(KEY_BITS, SIZE, entries[c]));
    }
    ROLLED for (uint run = 0; run < SIZE / KEY_RUN; run++) {
        union {
            uint words[16];
            uint8 eights[2];
        } held[2];
        float scale[2];
        EACH_OF_TWO(c) {
            uint eights = KEY_RUN * KEY_BITS / 256;
            if (!eights) held[c].eights[0].lo = ((global const uint4 *)codes[c])[run];
            else EACH(i, 2, eights) held[c].eights[i] = codes[c][run * eights + i];
            scale[c] = KEY_BITS == 16 ? 1 : from_half(scales[c][run]);
        }
        Strip sums[2];
        EACH_OF_TWO(c) EACH_OF_TWO(i) sums[c].eights[i] = slm->offsets[TEAM * (PADDED / 32) + run][i];
        EACH(step, 4, KEY_RUN / SIDE) {
            Left left = load_left(query_tile(slm, run, step));
            EACH_OF_TWO(c) {
                int8 right = key_column(held[c].words, step);
                if (KEY_BITS == 16) multiply_held(scores + c, left, right);
                else multiply_held(sums + c, left, right);
            }
        }
        if (KEY_BITS < 16)
            EACH_OF_TWO(c) EACH_QUERY(q) scores[c].at[q] = fma(sums[c].at[q], scale[c], scores[c].at[q]);
    }
}

// Tells the team where the values of this lane's cells lie, and their scales. Only the first `filled` of the
// two are seen. The others may hold anything, NaN included, so their scales are zeros.
INLINE void put_values_places(local LocalMemory *slm, global const uchar *values, uint *entries, int filled) {
    EACH_OF_TWO(c) slm->starts[2 * LOCAL_ID + c] = codes_start(VALUE_BITS, SIZE, entries[c]);
    if (VALUE_BITS == 16) return;
    ushort2 scales[MAX_RUNS];
    EACH_OF_TWO(c) {
        global const uchar *own = values + scales_start(VALUE_BITS, SIZE, entries[c]);
        EACH(run, MAX_RUNS, SIZE / VALUE_RUN)  // two to a load, where they are aligned for it
            scales[run][c] = SIZE / VALUE_RUN % 2 ? ((global const ushort *)own)[run]
                                                  : as_ushort2(((global const uint *)own)[run / 2])[run % 2];
    }
    uint mask = filled > 1 ? ~0u : filled > 0 ? 0xffff : 0;
    EACH(run, MAX_RUNS, SIZE / VALUE_RUN) slm->scales[run][LOCAL_ID] = as_uint(scales[run]) & mask;
}

// Loads this lane's four values of 16 cells, from number `first` of slm->starts. Codes take only the first
// word.
INLINE void load_values(uint2 *quads, local const LocalMemory *slm, global const uchar *values, uint first,
                        bool selected) {
    values += VALUE_BITS == 4 ? OWN_QUAD / 8 * 16 + OWN_QUAD % 4 * 4 : OWN_QUAD * VALUE_BITS / 2;
    global const uchar *own = values;
    UNROLL for (uint cell = 0; cell < SIDE; cell++) {
        own = follows(cell, selected) ? own + SIZE * VALUE_BITS / 8 : values + slm->starts[first + cell];
        quads[cell] = VALUE_BITS == 16 ? *(global const uint2 *)own : *(global const uint *)own;
    }
}

// The right operand for value `i` of the four, without its scales.
INLINE int8 value_column(const uint2 *quads, uint i) {
    int8 column;
    UNROLL for (uint pair = 0; pair < SIDE / 2; pair++) {
        uint2 even = quads[2 * pair], odd = quads[2 * pair + 1];
        if (VALUE_BITS == 16) {
            column[pair] = as_uint((ushort2)(as_ushort4(even)[i], as_ushort4(odd)[i]));
            continue;
        }
        uint both = as_uint((ushort2)(as_ushort2(even.x)[i / 2], as_ushort2(odd.x)[i / 2]));
        if (VALUE_BITS == 4) both >>= OWN_QUAD & 4;
        column[pair] = offset_codes(both, i % 2 * 8, VALUE_BITS);
    }
    return column;
}

// Turns a column of codes into the values themselves, given each cell's scale.
INLINE int8 scaled_column(int8 column, ushort16 scales) {
    ushort16 halves = as_ushort16(column);
    ushort offset = half_pair((float2)code_offset(VALUE_BITS));
    UNROLL for (uint k = 0; k < SIDE; k++)
        halves[k] = half_product(half_difference(halves[k], offset), scales[k]);
    return as_int8(halves);
}

// Multiplies the weights of each of 16 cells by its scale, and by `gain`, a power of two.
INLINE Left scaled_weights(Left weights, local const uint *scales, float gain) {
#if SUB_GROUP == 8
    ushort2 own = as_ushort2(scales[LANE]);
    own = as_ushort2(half_pair((float2)(from_half(own.x), from_half(own.y)) * gain));
    EACH_OF_TWO(i) UNROLL for (uint m = 0; m < 8; m++) {
        ushort2 pair = as_ushort2(weights.rows[i][m]);
        weights.rows[i][m] = as_int((ushort2)(half_product(pair.x, own.x), half_product(pair.y, own.y)));
    }
#else
    ushort own = half_pair((float2)(from_half(((local const ushort *)scales)[LANE]) * gain));
    EACH_OF_TWO(i) UNROLL for (uint m = 0; m < 8; m++)
        weights.rows[i][m] = half_product(weights.rows[i][m], own);
#endif
    return weights;
}

// A large power of two that keeps a weight times any scale of the round's first `filled` cells within fp16.
INLINE float fitting_gain(local const uint *scales, uint filled) {
    float largest = 0;
    EACH(i, MAX_SIZE / 4 / SUB_GROUP, TEAM_SUB_GROUPS) if (2 * i * SUB_GROUP < filled) {
        ushort2 pair = as_ushort2(scales[i * SUB_GROUP + LANE]);
        largest = fmax(largest, fmax(fabs(from_half(pair.x)), fabs(from_half(pair.y))));
    }
    float power = as_float(as_uint(lanes_max(largest, SUB_GROUP)) & 0x7f800000);  // over half of any scale
    return 0x1p14f / WEIGHT_GAIN * inverse_power(fmax(power, LEAST_HALF));
}

// The scales of this lane's values in the team's cells, two to a word.
INLINE local const uint *value_scales(local const LocalMemory *slm) {
    uint quad = SCALES_WEIGHTS ? SMALLER(FIRST_MEMBER, SIZE / 4 - 1) : OWN_QUAD;
    return slm->scales[quad * 4 / VALUE_RUN] + TEAM * MEMBERS;
}

// Adds 16 cells of the round, from `first` on. Past the first `count` of them, fp16 values are taken for
// zeros.
INLINE void add_cells(Strip *output, Strip *offsets, float gain, local const LocalMemory *slm,
                      global const uchar *values, uint first, uint count, bool selected) {
    uint2 quads[SIDE];
    load_values(quads, slm, values, TEAM * ROUND + first, selected);
    UNROLL for (uint cell = 0; cell < SIDE; cell++) quads[cell] = cell < count ? quads[cell] : 0;
    Left weights = load_left(slm->weights + (TEAM * ROUND + first) / SIDE);
    local const uint *scales = value_scales(slm) + first / 2;
    if (SCALES_WEIGHTS) {
        weights = scaled_weights(weights, scales, gain);
        multiply_held(offsets, weights, half_pair((float2)code_offset(VALUE_BITS)));
    }
    EACH_OF_FOUR(i) {
        int8 right = value_column(quads, i);
        if (VALUE_BITS < 16 && !SCALES_WEIGHTS)
            right = scaled_column(right, as_ushort16(*(local const uint8 *)scales));
        multiply_held(output + i, weights, right);
    }
}

// Fades the sums of this lane's four values, and adds the round's first `filled` cells. The sums are `gain`
// times too large, and this returns the new gain.
INLINE float add_values(Strip *output, float gain, Spread fade, local const LocalMemory *slm,
                        global const uchar *values, uint filled, bool selected) {
    if (SCALES_WEIGHTS) {
        float before = gain;
        gain = fmin(gain, fitting_gain(value_scales(slm), filled));
        EACH_SPREAD(i) fade.at[i] *= gain * inverse_power(before);
    }
    EACH_QUERY(q) EACH_OF_FOUR(i) output[i].at[q] *= of_query(fade, q);

    Strip offsets = {0};
    uint whole = VALUE_BITS == 16 ? filled / SIDE * SIDE : filled;  // a code with no scale is a zero already
    ROLLED for (uint first = 0; first < ROUND; first += SIDE)
        if (first < whole) add_cells(output, &offsets, gain, slm, values, first, SIDE, selected);
    if (whole < filled) add_cells(output, &offsets, gain, slm, values, whole, filled - whole, selected);
    // Left in for long, the offsets would crowd out the sums' last bits.
    if (SCALES_WEIGHTS) EACH_QUERY(q) EACH_OF_FOUR(i) output[i].at[q] -= offsets.at[q];
    return gain;
}

// Finds the cache entries of the task's cells `own` and `own` + 1. One that it does not see gets a harmless
// entry.
INLINE void find_pair(uint *entries, global const uint *pages, global const uint *selection, uint kept,
                      Task task, uint own, bool selected) {
    EACH_OF_TWO(c) {
        uint at = own + c < task.seen ? own + c : 0;
        uint cell = selected ? selected_cell(selection, kept, task.first / GROUP, at)
                             : paged_cell(pages, task.table, at);
        entries[c] = follows(c, selected) ? entries[0] + 1 : entry_of(cell, task.kv_head, task.kv_heads);
    }
}

// Takes away the scores that a query must not see, of the sub-group's cells from `first` on.
// Without a selection the task's rows are consecutive, and each sees one cell more than the one before.
INLINE void hide_unseen(Strip *scores, Task task, uint first, bool selected) {
    uint last_row = (task.first + task.count - 1) / GROUP;
    uint later_rows = selected ? 0 : last_row - task.first / GROUP;
    bool in_window = first >= hidden_from(task.seen - 1);
    if (task.count && in_window && first + 2 * SUB_GROUP + later_rows <= task.seen) return;
    EACH_QUERY(q) {
        later_rows = selected ? 0 : last_row - SMALLER((task.first + q) / GROUP, last_row);
        EACH_OF_TWO(c) {
            uint at = first + 2 * LANE + c + later_rows;
            scores[c].at[q] = at < task.seen && at >= hidden_from(task.seen - 1) ? scores[c].at[q] : -INFINITY;
        }
    }
}

// Each query's sum over the team, or its largest number. It has a barrier, and needs another before the next
// call.
INLINE Spread across_team(local LocalMemory *slm, Strip strip, bool largest) {
    Spread spread = across_lanes(strip, largest);
    EACH_SPREAD(i) slm->parts[SUB_GROUP_ID][i * SUB_GROUP + LANE] = spread.at[i];
    wg_sync();
    EACH_SPREAD(i) EACH(peer, MAX_SIZE / 4 / SUB_GROUP, TEAM_SUB_GROUPS) {
        float part = slm->parts[TEAM * TEAM_SUB_GROUPS + peer][i * SUB_GROUP + LANE];
        spread.at[i] = peer == 0 ? part : largest ? fmax(spread.at[i], part) : spread.at[i] + part;
    }
    return spread;
}

// Turns a round's scores into the team's weights, and returns how much all earlier weights fade. `top` is
// each query's largest score so far, and `totals` is this lane's part of its total weight. It has a barrier.
INLINE Spread weigh(local LocalMemory *slm, const Strip *scores, Spread *top, Strip *totals) {
    Strip larger;
    EACH_QUERY(q) larger.at[q] = fmax(scores[0].at[q], scores[1].at[q]);
    Spread largest = across_team(slm, larger, true), fade;
    EACH_SPREAD(i) {
        float before = top->at[i];
        top->at[i] = fmax(before, largest.at[i]);
        fade.at[i] = exp2((before - top->at[i]) * M_LOG2E_F);
    }
    local uint *own = (local uint *)(slm->weights + LOCAL_ID / 8) + LOCAL_ID % 8;  // a Tile is row-major on XMX
    EACH_QUERY(q) {
        float2 weights;
        EACH_OF_TWO(c) weights[c] = exp2(fma(scores[c].at[q] - of_query(*top, q), M_LOG2E_F, WEIGHT_GAIN_BITS));
        own[q * (SIDE / 2)] = half_pair(weights);
        totals->at[q] = fma(totals->at[q], of_query(fade, q), weights.x + weights.y);
    }
    return fade;
}

INLINE uint next_round(uint start, uint splits) {
    start += ROUND;
    return start % TURN ? start : start + (splits - 1) * TURN;
}

// Takes each team through its task. None of them sees the first `hidden` cells, or any past the first `most`.
INLINE void attend(ATTEND_PARAMETERS, local LocalMemory *slm, bool selected, Task task, uint hidden, uint most) {
    uint split = GRID(0) % splits;
    // A turn may be longer than a stretch. A split that `merge` reads but that has no turn leaves zeros.
    if (split * STRETCH >= most) return;
    if (task.count) put_queries(slm, queries, task);
    wg_sync();
    if (KEY_BITS < 16 && task.count) put_offsets(slm);
    wg_sync();

    Strip output[4] = {0}, totals = {0};
    float gain = SCALES_WEIGHTS ? MAX_GAIN : 1;
    Spread top;
    EACH_SPREAD(i) top.at[i] = -FLT_MAX;
    uint start = first_start(split, splits, TURN, hidden);
    ROLLED for (; start < most; start = next_round(start, splits)) {
        uint first = start + 2 * FIRST_MEMBER, own = first + 2 * LANE, entries[2] = {0};
        Strip scores[2] = {0};
        if (first < task.seen) {
            find_pair(entries, pages, selection, kept, task, own, selected);
            score(scores, slm, keys, entries);
        }
        hide_unseen(scores, task, first, selected);
        Spread fade = weigh(slm, scores, &top, &totals);
        if (first < task.seen) put_values_places(slm, values, entries, task.seen - own);
        wg_sync();
        uint filled = SMALLER(task.seen - SMALLER(start, task.seen), ROUND);
        gain = add_values(output, gain, fade, slm, values, filled, selected);
    }

    Spread total = across_team(slm, totals, false);
    EACH_SPREAD(i) if (FIRST_MEMBER == 0 && i * SUB_GROUP + LANE < task.count) {
        uint head = head_index(task.first + i * SUB_GROUP + LANE, task.kv_head, kv_heads, split, splits);
        stats[head] = (float2)(top.at[i], total.at[i]);
    }
    if (MEMBER < SIZE / 4) EACH_QUERY(q) if (q < task.count) {
        ulong head = head_index(task.first + q, task.kv_head, kv_heads, split, splits);
        Vec quad = (Vec)(output[0].at[q], output[1].at[q], output[2].at[q], output[3].at[q]);
        AS_VECS(sums + head * SIZE)[MEMBER] = quad * inverse_power(gain);
    }
}

// The teams take neighbouring tiles through the same cells, which they find in the cache for one another.
WG_KERNEL void attend_prompt(ATTEND_PARAMETERS, uint first_group) {
    local LocalMemory slm;
    // The last rows have the most to do, so they start first.
    uint first = (first_group + GRID_SIZE(1) - 1 - GRID(1)) * TEAMS * SIDE;
    uint end = SMALLER(rows_before(border, rows, *live) * GROUP, first + TEAMS * SIDE);
    if (first >= end) return;
    Task task = {GRID(0) / splits, kv_heads, .first = first + TEAM * SIDE, .table = rows->table};
    if (task.first < end) {
        task.count = SMALLER(end - task.first, SIDE);
        task.seen = rows[(task.first + task.count - 1) / GROUP].position + 1;
    }
    attend(sums, stats, queries, keys, values, pages, selection, rows, live, kv_heads, splits, kept, border,
           &slm, false, task, hidden_from(rows[first / GROUP].position), rows[(end - 1) / GROUP].position + 1);
}

#if MAX_SIZE == 256  // wider heads are never sparse
// The teams take the same tile of neighbouring rows.
WG_KERNEL void attend_rows(ATTEND_PARAMETERS) {
    local LocalMemory slm;
    // Without a RATIO it is never launched, and only this is built: the CPU runtime refuses an empty kernel.
    if (!RATIO) stats[LOCAL_ID] = NAN;
    uint first = GRID(2) * TEAMS, end = SMALLER(*live, first + TEAMS), row = first + TEAM;
    if (!RATIO || first >= end || rows[end - 1].position < border) return;
    Task task = {GRID(0) / splits, kv_heads, .first = row * GROUP + GRID(1) * SIDE};
    if (row < end && rows[row].position >= border) {
        task.count = SMALLER(GROUP - GRID(1) * SIDE, SIDE);
        task.seen = seen_from(rows[row].position, kept);
    }
    attend(sums, stats, queries, keys, values, pages, selection, rows, live, kv_heads, splits, kept, border,
           &slm, true, task, 0, (kept + 1) * RATIO - 1);
}
#endif
