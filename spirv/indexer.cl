// The sparse indexer: it scores each finished block of RATIO positions, and a row attends to the best.
//
// A block's key is pooled from raw keys, some of which may be older than the window. Those lie in
// `recent` [sequence][RECENT][SIZE], by position. Pooled keys are fp16, [cell / RATIO][SIZE].
#include "rope.h"
#include "team.h"
#include "window.h"

#define SIZE CONSTANT(0, 128)
#define MAX_SIZE 256
#define HEADS CONSTANT(1, 4)
#define RATIO CONSTANT(2, 4)
#define RECENT (RATIO + JOB_ROWS)  // an open block outlives a whole window of rejected rows
#define VECS (SIZE / VEC)

INLINE uint blocks_before(Row row) { return (row.position + 1) / RATIO; }

INLINE uint first_cell(global const uint *pages, Row row, uint block) {
    return pages[row.table + block * RATIO / PAGE] * PAGE + block * RATIO % PAGE;
}

INLINE uint recent_start(Row row, uint table_entries, uint position) {
    return (row.table / table_entries * RECENT + position % RECENT) * SIZE;
}

// Norms and turns a row's queries, if it has blocks to choose among, and the key of the block that it
// finishes. Grid: (rows, any number of teams sharing the heads and the key).
TEAM_KERNEL void prepare(global float *queries, global ushort *pooled, global const float *q,
                         global const float *k, global const float *recent, global const float *q_weights,
                         global const float *k_weights, global const ulong *rates, global const Row *rows,
                         global const uint *live, uint stride, uint table_entries, uint kept, uint turned,
                         uint adjacent, float gain, float epsilon) {
    TEAM_SPACE(space);
    local Vec head[MAX_SIZE / VEC];
    if (GRID(0) >= *live) return;
    Row row = rows[GRID(0)];
    for (uint h = GRID(1); h <= HEADS; h += GRID_SIZE(1)) {
        bool query = h < HEADS;
        if (query ? blocks_before(row) <= kept : (row.position + 1) % RATIO) continue;
        Vec squares = 0;
        for (uint i = MEMBER; i < VECS; i += TEAM) {
            Vec x = query ? CONST_VECS(q + (ulong)GRID(0) * stride)[h * VECS + i] : 0;
            for (uint back = 0; back < (query ? 0 : RATIO); back++) {
                bool in_window = back <= GRID(0) && rows[GRID(0) - back].table == row.table;
                Vec raw;
                if (in_window) raw = CONST_VECS(k + (ulong)(GRID(0) - back) * stride)[i];
                else raw = CONST_VECS(recent + recent_start(row, table_entries, row.position - back))[i];
                x = fma(raw, (Vec)(1.0f / RATIO), x);
            }
            squares = fma(x, x, squares);
            head[i] = x * CONST_VECS(query ? q_weights : k_weights)[i];
        }
        float scale = rsqrt(team_sum(sum_of(squares), space) / SIZE + epsilon);

        local float *values = (local float *)head;
        for (uint pair = MEMBER; pair < turned / 2; pair += TEAM) {
            float2 angle = gain * angle_at(rates[pair], query ? row.position : row.position + 1 - RATIO);
            uint2 at = pair_places(pair, turned, adjacent);
            float a = values[at.x], b = values[at.y];
            values[at.x] = a * angle.x - b * angle.y;
            values[at.y] = a * angle.y + b * angle.x;
        }
        team_sync();
        for (uint i = MEMBER; i < VECS; i += TEAM) {
            if (query) AS_VECS(queries)[(GRID(0) * HEADS + h) * VECS + i] = head[i] * scale;
            else ((global HalfVec *)pooled)[(ulong)(row.cell / RATIO) * VECS + i] = to_half(head[i] * scale);
        }
    }
}

// Keeps the raw keys of the window's last rows. Grid: (RECENT at most).
TEAM_KERNEL void remember(global float *recent, global const float *k, global const Row *rows,
                          global const uint *live, uint stride, uint table_entries) {
    if (GRID(0) >= *live) return;
    uint number = *live - 1 - GRID(0);
    global Vec *place = AS_VECS(recent + recent_start(rows[number], table_entries, rows[number].position));
    for (uint i = MEMBER; i < VECS; i += TEAM) place[i] = CONST_VECS(k + (ulong)number * stride)[i];
}

#define TOGETHER 4  // heads that share one reading of a key

// The dot products of a key with the heads from `first` on, still to be summed across the vectors.
INLINE void multiply(Vec *dots, global const Vec *query, global const HalfVec *key, uint first) {
    UNROLL for (uint h = 0; h < TOGETHER; h++) dots[h] = 0;
    _Pragma("unroll 8") for (uint i = 0; i < VECS; i++) {
        Vec k = from_half(key[i]);
        EACH(h, TOGETHER, HEADS) dots[h] = fma(query[SMALLER(first + h, HEADS - 1) * VECS + i], k, dots[h]);
    }
}

INLINE global const HalfVec *key_of(global const ushort *pooled, global const uint *pages, Row row,
                                    uint block) {
    return (global const HalfVec *)pooled + (ulong)(first_cell(pages, row, block) / RATIO) * VECS;
}

#ifdef CPU
#include "sums_cpu.h"
#define STRETCH VEC  // blocks that a team scores at a time

INLINE void score_stretch(global float *scores, global const Vec *query, global const ushort *pooled,
                          global const uint *pages, Row row, uint start) {
    Vec total = 0;
    for (uint first = 0; first < HEADS; first += TOGETHER) {
        float8 parts[TOGETHER][VEC];
        ROLLED for (uint j = 0; j < VEC; j++) {
            Vec dots[TOGETHER];
            uint block = SMALLER(start + j, blocks_before(row) - 1);
            multiply(dots, query, key_of(pooled, pages, row, block), first);
            EACH(h, TOGETHER, HEADS) parts[h][j] = halved(dots[h]);
        }
        EACH(h, TOGETHER, HEADS - first) {
            Vec dots = sums_of_16(parts[h]);
            total += LARGER(dots, 0);
        }
    }
    *AS_VECS(scores + start) = total;
}
#else
#define STRETCH TEAM

INLINE void score_stretch(global float *scores, global const Vec *query, global const ushort *pooled,
                          global const uint *pages, Row row, uint start) {
    if (start + MEMBER >= blocks_before(row)) return;
    float total = 0;
    for (uint first = 0; first < HEADS; first += TOGETHER) {
        Vec dots[TOGETHER];
        multiply(dots, query, key_of(pooled, pages, row, start + MEMBER), first);
        EACH(h, TOGETHER, HEADS - first) total += LARGER(sum_of(dots[h]), 0);
    }
    scores[start + MEMBER] = total;
}
#endif

// Fills scores[row - first][block], never with NaN or a negative number. A team's `tile` rows take
// each stretch in turn, while its keys are in the cache. Grid: (teams sharing the blocks, tiles).
TEAM_KERNEL void score(global float *scores, global const float *queries, global const ushort *pooled,
                       global const uint *pages, global const Row *rows, global const uint *live, uint first,
                       uint tile, uint stride, uint kept) {
    uint low = first + GRID(1) * tile, high = SMALLER(low + tile, *live);
    if (low >= high) return;
    uint blocks = blocks_before(rows[high - 1]);  // a tile's rows are of one sequence
    if (blocks <= kept) return;
    for (uint start = GRID(0) * STRETCH; start < blocks; start += GRID_SIZE(0) * STRETCH)
        for (uint number = low; number < high; number++)
            if (blocks_before(rows[number]) > LARGER(kept, start))
                score_stretch(scores + (ulong)(number - first) * stride,
                              CONST_VECS(queries) + number * HEADS * VECS, pooled, pages, rows[number],
                              start);
}

// The bits of Vec `i` of the scores, which order as the scores do, and -1 past their end.
INLINE IntVec ranks(global const float *scores, uint i, uint blocks) {
    return i * VEC + IOTA < blocks ? ((global const IntVec *)scores)[i] : -1;
}

// Of the scores in Vecs `first`, `first + step` and so on below `end`, those that reach the bar.
INLINE uint reaching(global const float *scores, uint blocks, int bar, uint first, uint end, uint step) {
    IntVec count = 0;
    for (uint i = first; i < end; i += step) count -= ranks(scores, i, blocks) >= bar;
    return (uint)sum_of(CONVERT(count, Vec));
}

// Fills selection[row][kept + 1] with the first cells of the `kept` best blocks, in order of position, and
// then of the open block. Ties go to the lower block. Grid: (rows from `first` on).
TEAM_KERNEL void choose(global uint *selection, global const float *scores, global const uint *pages,
                        global const Row *rows, global const uint *live, uint first, uint stride, uint kept) {
    TEAM_SPACE(space);
    local uint2 counts[TEAM];
    if (first + GRID(0) >= *live) return;
    Row row = rows[first + GRID(0)];
    uint blocks = blocks_before(row), vecs = divide_up(blocks, VEC);
    scores += (ulong)GRID(0) * stride;
    selection += (ulong)(first + GRID(0)) * (kept + 1);
    if (MEMBER == 0) selection[SMALLER(blocks, kept)] = row.cell / RATIO * RATIO;
    if (blocks <= kept) {
        for (uint block = MEMBER; block < blocks; block += TEAM)
            selection[block] = first_cell(pages, row, block);
        return;
    }

    // A bar that at least `kept` scores reach and at most `kept` exceed, found a bit at a time.
    int bar = 0;
    ROLLED for (int bit = 1 << 30; bit; bit >>= 1) {
        uint count = team_sum(reaching(scores, blocks, bar | bit, MEMBER, vecs, TEAM), space);
        if (count >= kept) bar |= bit;
        if (count == kept) break;
    }

    // Each member takes consecutive blocks, and needs the numbers above and at the bar before them.
    uint share = divide_up(vecs, TEAM), low = MEMBER * share, high = SMALLER(low + share, vecs);
    uint above = reaching(scores, blocks, bar + 1, low, high, 1);
    counts[MEMBER] = (uint2)(above, reaching(scores, blocks, bar, low, high, 1) - above);
    uint ties = kept - team_sum(above, space);
    uint2 before = 0;
    ROLLED for (uint member = 0; member < MEMBER; member++) before += counts[member];
    uint place = before.x + SMALLER(before.y, ties);
    ties -= SMALLER(before.y, ties);
    for (uint block = low * VEC; block < SMALLER(high * VEC, blocks); block++) {
        int rank = as_int(scores[block]);
        if (rank < bar || (rank == bar && !ties)) continue;
        ties -= rank == bar;
        selection[place++] = first_cell(pages, row, block);
    }
}
