// A delta net's prompt on matrix engines, for heads of up to 128. delta.h has the equations.
//
// `prepare` does all that does not depend on the state, the convolution included, and leaves it as tiles.
// `scan` keeps a head's state in registers, in float32, takes it through those tiles, and gates the output.
#define GPU_WG_SIZE 128
#include "common/interleaved.h"
#include "common/results.h"
#include "common/tile.h"
#include "convolution.h"
#include "delta.h"

// Whether the inputs are fp16. If not, an operand is two pieces, its rounding to fp16 and what that left, and
// three products give float32's accuracy.
#define HALVES CONSTANT(2, 1)
#define PIECES (HALVES ? 1 : 2)
#define EACH_PIECE(piece) EACH(piece, 2, PIECES)

#define MAX_TILED_SIZE 128
#define MAX_TILES (MAX_TILED_SIZE / SIDE)
#define TILES (SIZE / SIDE)  // along a head
#define EACH_TILE(t) EACH(t, MAX_TILES, TILES)
#define EACH_FOURTH(i) UNROLL for (uint i = 0; i < 4; i++)
#define EACH_HELD(i) UNROLL for (uint i = 0; i < SIDE; i++)

// What `prepare` leaves for a group of STEPS rows. A tile in global memory is 16 rows of two uint4.
//
//     keys     [group][key head][piece][K, Q, K transposed][TILES] tiles
//     mixers   [group][value head][piece][solve, reach] tiles
//     fades    [group][value head][kept, left][STEPS] floats
//     values   [group][value head][SIZE][STEPS], in the type of the inputs
enum { KEYS, QUERIES, KEYS_ACROSS, KEY_KINDS };
enum { SOLVE, REACH, MIXER_KINDS };
enum { KEPT, LEFT, FADE_KINDS };
#define TILE_EIGHTS (2 * SIDE)
#define KEY_EIGHTS (KEY_KINDS * TILES * TILE_EIGHTS)  // of one piece
#define MIXER_EIGHTS (MIXER_KINDS * TILE_EIGHTS)
#define COLUMN_EIGHTS (2 * PIECES)  // of the values

// Returns what rounding to fp16 leaves of the values.
INLINE Vec remainder_of(Vec x) { return x - from_half(to_half(x)); }

// Returns one piece of 16 values, as pairs of fp16. They saturate.
INLINE uint8 piece_of(const Vec *values, uint piece) {
    uint8 pairs;
    EACH_FOURTH(i) {
        Vec x = __builtin_elementwise_max(__builtin_elementwise_min(values[i], (Vec)65504), (Vec)-65504);
        if (piece) x = remainder_of(x);
        pairs[2 * i] = half_pair(x.lo);
        pairs[2 * i + 1] = half_pair(x.hi);
    }
    return pairs;
}

// The convolution's inputs for one row of a prompt.
typedef struct {
    global const void *qkv;
    global const float *ring, *weights;
    Row record;
    uint row, stride, width, entries, length, taps;
} Taps;

// Writes silu of the convolution for 16 channels of one row, from `channel` on.
INLINE void convolve_across(Vec *y, Taps from, uint channel) {
    Vec inputs[MAX_TAPS][4];
    UNROLL for (uint back = 0; back < MAX_TAPS; back++) {
        ulong start = (ulong)(from.row - SMALLER(back, from.row)) * from.stride + channel;
        EACH_FOURTH(i) inputs[back][i] = result_at(from.qkv, HALVES, start, i);
    }
    UNROLL for (uint back = 1; back < MAX_TAPS; back++) if (back > from.row) {
        global const float *kept = from.ring + ring_index(from.record, back, from.entries, from.length, from.width);
        bool exists = back < from.taps && back <= from.record.position;
        EACH_FOURTH(i) inputs[back][i] = exists ? CONST_VECS(kept + channel)[i] : 0;
    }
    EACH_FOURTH(i) y[i] = 0;
    EACH(back, MAX_TAPS, from.taps) {
        global const Vec *factors = CONST_VECS(from.weights + (from.taps - 1 - back) * from.width + channel);
        EACH_FOURTH(i) y[i] = fma(factors[i], inputs[back][i], y[i]);
    }
    EACH_FOURTH(i) y[i] = silu(y[i]);
}

// Writes silu of the convolution for one channel of 16 rows. Those past `count` repeat the last one's input.
INLINE void convolve_down(Vec *y, Taps from, uint channel, uint count) {
    float inputs[MAX_TAPS - 1 + STEPS], factors[MAX_TAPS];  // inputs[MAX_TAPS - 1] is that of the first row
    UNROLL for (uint i = 0; i < MAX_TAPS - 1 + STEPS; i++) {
        uint row = SMALLER(LARGER(from.row + i, MAX_TAPS - 1) - (MAX_TAPS - 1), count - 1);
        inputs[i] = one_result_at(from.qkv, HALVES, (ulong)row * from.stride, channel);
    }
    if (from.row == 0) UNROLL for (uint back = 1; back < MAX_TAPS; back++) {
        global const float *kept = from.ring + ring_index(from.record, back, from.entries, from.length, from.width);
        inputs[MAX_TAPS - 1 - back] = back < from.taps && back <= from.record.position ? kept[channel] : 0;
    }
    UNROLL for (uint back = 0; back < MAX_TAPS; back++)
        factors[back] = back < from.taps ? from.weights[(from.taps - 1 - back) * from.width + channel] : 0;
    EACH_HELD(i) {
        float sum = 0;
        UNROLL for (uint back = 0; back < MAX_TAPS; back++)
            sum = fma(factors[back], inputs[MAX_TAPS - 1 + i - back], sum);
        y[i / 4][i % 4] = silu(sum);
    }
}

// Stores each piece of one value of a mixer.
INLINE void store_mixer(global uint4 *mixers, uint kind, uint row, uint column, float value) {
    EACH_PIECE(piece) {
        global ushort *tile = (global ushort *)(mixers + piece * MIXER_EIGHTS + kind * TILE_EIGHTS);
        tile[row * SIDE + column] = to_half(piece ? remainder_of((Vec)value) : (Vec)value).x;
    }
}

// Writes one column of a value head's mixers, and its fades. `products` are K K^T and Q K^T.
// D only scales the rows and columns of a triangular matrix, so the inverse is found without it.
INLINE void solve_column(global uint4 *mixers, global float *fades, local const float (*products)[SIDE][SIDE],
                         local const float *beta, local const float *gamma, uint column) {
    float inverse[STEPS], before = 0, after = 0;  // sums of gamma: up to the column's row, and from there to i
    UNROLL for (uint i = 0; i < STEPS; i++) {
        before += i <= column ? gamma[i] : 0;
        after += i <= column ? 0 : gamma[i];
        float fade = i < column ? 0 : exp(after), sum = i == column;
        EACH(j, STEPS, i) sum = fma(-products[KEYS][i][j], inverse[j], sum);
        inverse[i] = beta[i] * sum;
        store_mixer(mixers, SOLVE, i, column, inverse[i] * fade);
        store_mixer(mixers, REACH, i, column, products[QUERIES][i][column] * fade);
    }
    fades[KEPT * STEPS + column] = exp(before);
    fades[LEFT * STEPS + column] = exp(after);
}

// Prepares a group of rows for one key head and its value heads. Rows past `live` get k = q = 0 and
// beta = gamma = 0, so they change nothing. Grid: (key heads, groups of STEPS rows).
WG_KERNEL void prepare(global uint4 *restrict keys, global uint4 *restrict mixers, global float *restrict fades,
                       global uint4 *restrict values, global const void *qkv, global const float *ring,
                       global const float *tap_weights, GATE_POINTERS, global const Row *rows,
                       global const uint *live, uint stride, uint heads, uint entries, uint length, uint taps,
                       GATE_NUMBERS) {
    local Tile tiles[2][2][MAX_TILES];  // [piece][K, Q]
    local float products[2][SIDE][SIDE], beta[WG_SIZE / SIDE][STEPS], gamma[WG_SIZE / SIDE][STEPS];
    uint key_heads = GRID_SIZE(0), start = GRID(1) * STEPS, count = *live;
    if (start >= count) return;
    keys += (ulong)(GRID(1) * key_heads + GRID(0)) * PIECES * KEY_EIGHTS;

    // A work-item has one row of one tile. Those past the head's end repeat its last tile, and store nothing.
    uint line = LOCAL_ID / MAX_TILES, tile = SMALLER(LOCAL_ID % MAX_TILES, TILES - 1);
    uint row = SMALLER(start + line, count - 1), width = (2 * key_heads + heads) * SIZE;
    bool mine = LOCAL_ID % MAX_TILES < TILES;
    Taps from = {qkv, ring, tap_weights, rows[row], row, stride, width, entries, length, taps};
    ROLLED for (uint kind = KEYS; kind <= QUERIES; kind++) {
        Vec y[4], squares = 0;
        convolve_across(y, from, ((kind == KEYS ? key_heads : 0) + GRID(0)) * SIZE + tile * SIDE);
        EACH_FOURTH(i) squares = fma(y[i], y[i], squares);
        float scale = rsqrt(lanes_sum(mine ? sum_of(squares) : 0, MAX_TILES) + 1e-6f);
        EACH_FOURTH(i) y[i] *= start + line < count ? scale : 0;
        if (mine) EACH_PIECE(piece) {
            uint8 pairs = piece_of(y, piece);
            global uint4 *stored = keys + piece * KEY_EIGHTS + (kind * TILES + tile) * TILE_EIGHTS + 2 * line;
            *tile_eight(&tiles[piece][kind][tile], line, 0) = stored[0] = pairs.lo;
            *tile_eight(&tiles[piece][kind][tile], line, 1) = stored[1] = pairs.hi;
        }
    }
    // Of the values it has one column, as a lane of `scan` does.
    from.record = rows[start];
    from.row = start;
    if (LOCAL_ID < SIZE) ROLLED for (uint n = 0; n * key_heads < heads; n++) {
        uint head = value_head_of(GRID(0), n, key_heads);
        Vec y[4];
        convolve_down(y, from, (2 * key_heads + head) * SIZE + LOCAL_ID, count);
        global uint4 *stored = values + ((ulong)(GRID(1) * heads + head) * SIZE + LOCAL_ID) * COLUMN_EIGHTS;
        if (HALVES) {
            uint8 pairs = piece_of(y, 0);
            stored[0] = pairs.lo;
            stored[1] = pairs.hi;
        } else {
            EACH_FOURTH(i) stored[i] = as_uint4(y[i]);
        }
    }
    wg_sync();

    if (SUB_GROUP_ID <= QUERIES) {
        Sums sums = {0};
        ROLLED for (uint t = 0; t < TILES; t++)
            EACH_PIECE(left) EACH(right, 2, PIECES - left)
                multiply_tiles(&sums, load_left(&tiles[left][SUB_GROUP_ID][t]), load_right(&tiles[right][KEYS][t]));
        EACH_SUM(i) products[SUB_GROUP_ID][sum_row(i)][sum_column(i)] = sums.at[i];
    }
    if (LOCAL_ID < SIZE) EACH_PIECE(piece) {
        local Tile *own = &tiles[piece][KEYS][RUN];
        uint8 pairs;
        UNROLL for (uint i = 0; i < 8; i++)
            pairs[i] = *tile_value(own, 2 * i, RUN_LANE) | (uint)*tile_value(own, 2 * i + 1, RUN_LANE) << 16;
        global uint4 *stored = keys + piece * KEY_EIGHTS + KEYS_ACROSS * TILES * TILE_EIGHTS + 2 * LOCAL_ID;
        stored[0] = pairs.lo;
        stored[1] = pairs.hi;
    }

    // A run takes a value head, and a lane one of its columns.
    ROLLED for (uint first = 0; first * key_heads < heads; first += WG_SIZE / SIDE) {
        uint head = value_head_of(GRID(0), first + RUN, key_heads), own = start + RUN_LANE;
        bool has_head = (first + RUN) * key_heads < heads, used = has_head && own < count;
        beta[RUN][RUN_LANE] = used ? beta_of(gates, gate_stride, own, head) : 0;
        gamma[RUN][RUN_LANE] = used ? gamma_of(gates, rates, biases, gate_stride, gamma_start, own, head) : 0;
        wg_sync();
        ulong step = GRID(1) * heads + head;
        if (has_head)
            solve_column(mixers + step * PIECES * MIXER_EIGHTS, fades + step * FADE_KINDS * STEPS, products,
                         beta[RUN], gamma[RUN], RUN_LANE);
        wg_sync();
    }
}

// A group of rows in local memory.
typedef struct {
    Tile keys[2][KEY_KINDS * MAX_TILES], mixers[2][MIXER_KINDS];  // by piece
    float fades[FADE_KINDS][STEPS];
} Group;

// A work-item's part of a Group, on its way there.
#define MAX_TURNS (KEY_KINDS * MAX_TILES * TILE_EIGHTS / WG_SIZE)
#define EACH_TURN(turn) EACH(turn, MAX_TURNS, divide_up(KEY_EIGHTS, WG_SIZE))
typedef struct {
    uint4 keys[2][MAX_TURNS], mixers;
    float fade;
} Load;

// Returns 0, since no group has so high a number. A compiler cannot know that, and so does not compute an address
// that has this in it ahead of the loop. An A770 has no registers to keep many.
INLINE uint zero_in(uint group) { return group >> 31; }
INLINE uint item_in(uint group) { return (LOCAL_ID + zero_in(group)) % WG_SIZE; }

INLINE void load_group(Load *load, global const uint4 *keys, global const uint4 *mixers, global const float *fades,
                       uint group, uint key_heads) {
    uint item = item_in(group), step = group * GRID_SIZE(0) + GRID(0);
    keys += (group * key_heads + key_head_of(GRID(0), key_heads)) * PIECES * KEY_EIGHTS;
    EACH_PIECE(piece) EACH_TURN(turn)
        load->keys[piece][turn] = keys[piece * KEY_EIGHTS + (turn * WG_SIZE + item) % KEY_EIGHTS];
    load->mixers = mixers[step * PIECES * MIXER_EIGHTS + item % (PIECES * MIXER_EIGHTS)];
    load->fade = fades[step * FADE_KINDS * STEPS + item % (FADE_KINDS * STEPS)];
}

INLINE void store_group(local Group *place, const Load *load, uint group) {
    uint item = item_in(group), tile = item / TILE_EIGHTS, row = item / 2 % SIDE, which = item % 2;
    // Where a head is short, the last turn leaves copies in tiles that nothing reads.
    EACH_PIECE(piece) EACH_TURN(turn)
        *tile_eight(&place->keys[piece][turn * (WG_SIZE / TILE_EIGHTS) + tile], row, which) = load->keys[piece][turn];
    *tile_eight(&place->mixers[tile / MIXER_KINDS][tile % MIXER_KINDS], row, which) = load->mixers;
    if (item < FADE_KINDS * STEPS) place->fades[item / STEPS][item % STEPS] = load->fade;
}

// A strip as a right operand.
typedef struct {
    uint8 pieces[2];
} Operand;

INLINE Operand operand_of(const Strip *strip) {
    Vec values[4];
    EACH_HELD(i) values[i / 4][i % 4] = strip->at[i];
    Operand operand;
    EACH_PIECE(piece) operand.pieces[piece] = piece_of(values, piece);
    return operand;
}

// Adds the product of a tile, whose pieces are `rounded` and `remainder`, and an operand.
INLINE void add_product(Strip *sums, local const Tile *rounded, local const Tile *remainder, const Operand *right) {
    EACH_PIECE(piece) multiply_strip(sums, rounded, right->pieces[piece]);
    if (!HALVES) multiply_strip(sums, remainder, right->pieces[0]);
}

INLINE void add_keys(Strip *sums, local const Group *group, uint kind, uint t, const Operand *right) {
    add_product(sums, &group->keys[0][kind * TILES + t], &group->keys[1][kind * TILES + t], right);
}

INLINE void add_mixer(Strip *sums, local const Group *group, uint kind, const Operand *right) {
    add_product(sums, &group->mixers[0][kind], &group->mixers[1][kind], right);
}

// The column of a head that a lane's at[i] is in.
INLINE uint column_of(uint i) { return SUB_GROUP_ID * SUB_GROUP + strip_column(i); }

// Takes a sub-group's columns of the state through a group of rows, and returns their output.
INLINE Strip advance(Strip *state, local const Group *group, global const uint4 *values) {
    Strip surprise, known = {0}, read = {0}, change = {0};
    UNROLL for (uint i = 0; i < SIDE; i += 2) {
        global const uint4 *column = values + column_of(i) * COLUMN_EIGHTS;
        float2 two;
        if (HALVES) {
            uint pair = ((global const uint *)column)[strip_row(i) / 2];
            two = (float2)(from_half((ushort)pair), from_half((ushort)(pair >> 16)));
        } else {
            two = ((global const float2 *)column)[strip_row(i) / 2];
        }
        surprise.at[i] = two.x;
        surprise.at[i + 1] = two.y;
    }
    EACH_TILE(t) {
        Operand lines = operand_of(state + t);
        add_keys(&known, group, KEYS, t, &lines);
        add_keys(&read, group, QUERIES, t, &lines);
    }
    EACH_HELD(i) {
        float kept = group->fades[KEPT][strip_row(i)];
        surprise.at[i] = fma(-kept, known.at[i], surprise.at[i]);
        read.at[i] *= kept;
    }
    Operand right = operand_of(&surprise);
    add_mixer(&change, group, SOLVE, &right);
    right = operand_of(&change);
    add_mixer(&read, group, REACH, &right);
    EACH_HELD(i) change.at[i] *= group->fades[LEFT][strip_row(i)];
    right = operand_of(&change);
    EACH_TILE(t) {
        EACH_HELD(i) state[t].at[i] *= group->fades[KEPT][STEPS - 1];
        add_keys(state + t, group, KEYS_ACROSS, t, &right);
    }
    return read;
}

// Where at[i] of a lane's strip `t` lies in a head's stored state.
INLINE global float *state_value(global float *stored, uint t, uint i) {
    global float *column = stored + (column_of(i) / STRIP * SIZE * STRIP + column_of(i) % STRIP);
    return column + (t * SIDE + strip_row(i)) * STRIP;
}

#define EACH_HEAD_SUBBLOCK(b) EACH(b, MAX_TILED_SIZE / SUBBLOCK, SIZE / SUBBLOCK)

// Takes a head's state through a prompt, and writes the norm of its output times sigmoid(gate), or silu(gate).
// A sub-group holds SUB_GROUP columns of the state. Grid: (value heads).
WG_KERNEL void scan(FORMS, global HalfVec *interleaved, global float *restrict state, global const uint4 *keys,
                    global const uint4 *mixers, global const float *fades, global const uint4 *values,
                    global const void *output_gate, global const float *norm_weights, global const Row *rows,
                    global const uint *live, uint key_heads, uint entries, uint output_gate_stride, uint with_silu,
                    float epsilon) {
    // The output takes the room of the keys' second piece. Where that is in use, it costs two more barriers.
    local union {
        Group group;
        struct {
            Tile first_piece[KEY_KINDS * MAX_TILES];
            Vec output[STEPS][MAX_TILED_SIZE / VEC + 1];
        };
    } space;
    local Vec weights[MAX_TILED_SIZE / VEC];  // from global memory, a compiler would keep them in registers
    allow_registers(255);
    if (LOCAL_ID < SIZE / VEC) weights[LOCAL_ID] = CONST_VECS(norm_weights)[LOCAL_ID];
    uint count = *live;
    bool holds = SIZE == WG_SIZE || SUB_GROUP_ID * SUB_GROUP < SIZE;
    global float *stored = strip_of(state, rows[0], entries, 0);
    Strip held[MAX_TILES] = {0};
    if (holds && rows[0].position) EACH_TILE(t) EACH_HELD(i) held[t].at[i] = *state_value(stored, t, i);

    // The next group's loads fly during this one's products, unless two pieces leave no registers for that.
    Load load;
    if (HALVES) load_group(&load, keys, mixers, fades, 0, key_heads);
    ROLLED for (uint group = 0; group * STEPS < count; group++) {
        if (!HALVES) load_group(&load, keys, mixers, fades, group, key_heads);
        store_group(&space.group, &load, group);
        wg_sync();
        if (HALVES) load_group(&load, keys, mixers, fades, SMALLER(group + 1, (count - 1) / STEPS), key_heads);
        Strip read;
        ulong step = group * GRID_SIZE(0) + GRID(0);
        if (holds) read = advance(held, &space.group, values + step * SIZE * COLUMN_EIGHTS);

        uint line = item_in(group) / SUBBLOCK_LANES, row = SMALLER(group * STEPS + line, count - 1);
        bool mine = group * STEPS + line < count;
        Vec gate[MAX_TILED_SIZE / SUBBLOCK], squares = 0;
        EACH_HEAD_SUBBLOCK(b)
            gate[b] = result_at(output_gate, HALVES, (ulong)row * output_gate_stride + GRID(0) * SIZE, vec_of(b, 0));
        if (!HALVES) wg_sync();
        if (holds) EACH_HELD(i) ((local float *)space.output[strip_row(i)])[column_of(i)] = read.at[i];
        wg_sync();
        // The output still lacks its factor of 1 / sqrt(SIZE).
        local const Vec *x = space.output[line];
        EACH_HEAD_SUBBLOCK(b) squares = fma(x[vec_of(b, 0)], x[vec_of(b, 0)], squares);
        float scale = rsqrt(lanes_sum(sum_of(squares), SUBBLOCK_LANES) / SIZE + epsilon * SIZE);
        EACH_HEAD_SUBBLOCK(b) {
            uint own = b + zero_in(group);
            Share y = {{x[vec_of(b, 0)] * scale * weights[vec_of(own, 0)] * sigmoid(gate[b])}};
            if (with_silu) y.part[0] *= gate[b];
            uint subblocks = GRID_SIZE(0) * (SIZE / SUBBLOCK), subblock = GRID(0) * (SIZE / SUBBLOCK) + own;
            store_subblock(floats, rounded, halves, row * subblocks + subblock, mine, y);
            store_interleaved(interleaved, row, subblocks, subblock, mine, y);
        }
        if (!HALVES) wg_sync();
    }
    if (holds) EACH_TILE(t) EACH_HELD(i) *state_value(stored, t, i) = held[t].at[i];
}

EXPORT(MAX_TILED_SIZE)
EXPORT(KEY_KINDS)
EXPORT(MIXER_KINDS)
EXPORT(FADE_KINDS)
