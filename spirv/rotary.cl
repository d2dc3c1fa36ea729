// Rotary position embedding, and the way into the KV cache.
#define GPU_TEAM 64
#include "cache_store.h"
#include "rope.h"

#define MAX_SIZE 256
#define KEY_BITS CONSTANT(0, 16)
#define VALUE_BITS CONSTANT(1, 16)

// Fills angles[row][cosine, sine][turned]. The sine has the sign that its value's partner needs.
// Grid: (rows).
TEAM_KERNEL void angles(global float *output, global const ulong *rates, global const Row *rows,
                        global const uint *live, uint turned, uint adjacent, float gain) {
    if (GRID(0) >= *live) return;
    global float *cosines = output + GRID(0) * 2 * turned, *sines = cosines + turned;
    for (uint pair = MEMBER; pair < turned / 2; pair += TEAM) {
        float2 angle = gain * angle_at(rates[pair], rows[GRID(0)].position);
        uint2 at = pair_places(pair, turned, adjacent);
        cosines[at.x] = cosines[at.y] = angle.x;
        sines[at.x] = -angle.y;
        sines[at.y] = angle.y;
    }
}

INLINE Vec swap_neighbours(Vec v) {
    Vec swapped;
    swapped.even = v.odd;
    swapped.odd = v.even;
    return swapped;
}

// What one Vec of a head is made from. Its partner holds the other values of its pairs.
typedef struct {
    Vec x, weight, partner, partner_weight, cosine, sine;
} Inputs;

INLINE Inputs inputs_of(global const float *head, global const float *weights, global const float *angles,
                        uint turned, uint i) {
    uint pairs = turned / 2 / VEC, at = SMALLER(i, 2 * pairs - 1);
    uint opposite = at < pairs ? at + pairs : at - pairs;
    return (Inputs){CONST_VECS(head)[i],        weights ? CONST_VECS(weights)[i] : 1,
                    CONST_VECS(head)[opposite], weights ? CONST_VECS(weights)[opposite] : 1,
                    CONST_VECS(angles)[at],     CONST_VECS(angles + turned)[at]};
}

// Norms (where there are weights) and turns each head of q and k. Queries go to `queries`, times
// `query_gain`; keys and values go to the cache. Grid: (rows, any number of teams sharing the heads).
TEAM_KERNEL void rotate(global float *queries, global uchar *keys, global uchar *values,
                        global const float *q, global const float *k, global const float *v,
                        global const float *q_weights, global const float *k_weights,
                        global const float *angles, global const Row *rows, global const uint *live,
                        uint stride, uint q_step, uint heads, uint kv_heads, uint size, uint turned,
                        uint adjacent, float epsilon, float query_gain) {
    TEAM_SPACE(space);
    local Vec result[MAX_SIZE / VEC];
    if (GRID(0) >= *live) return;
    angles += GRID(0) * 2 * turned;
    uint cell = rows[GRID(0)].cell;
    for (uint h = GRID(1); h < heads + kv_heads; h += GRID_SIZE(1)) {
        bool query = h < heads;
        uint head = query ? h : h - heads;
        ulong start = (ulong)GRID(0) * stride + head * (query ? q_step : size);
        global const float *x = (query ? q : k) + start, *weights = query ? q_weights : k_weights;
        // A GPU's member has one Vec at most, and asks for all that it needs before it waits for any.
        uint own = SMALLER(MEMBER, size / VEC - 1);
        Inputs early = inputs_of(x, weights, angles, turned, own);
        Vec early_value = query ? 0 : CONST_VECS(v + start)[own];
        float scale = 1;
        if (weights) {
            Vec squares = 0;
            for (uint i = MEMBER; i < size / VEC; i += TEAM) {
                Vec part = TEAM == 1 ? CONST_VECS(x)[i] : early.x;
                squares = fma(part, part, squares);
            }
            scale = rsqrt(team_sum(sum_of(squares), space) / size + epsilon);
        }
        for (uint i = MEMBER; i < size / VEC; i += TEAM) {
            Inputs in = TEAM == 1 ? inputs_of(x, weights, angles, turned, i) : early;
            Vec y = in.x * scale * in.weight;
            if (i < turned / VEC) {
                Vec partner = adjacent ? swap_neighbours(y) : in.partner * scale * in.partner_weight;
                y = fma(y, in.cosine, partner * in.sine);
            }
            result[i] = y;
        }
        if (key_mix(KEY_BITS, size) > 1) mix(result, size, key_mix(KEY_BITS, size));
        if (query) {
            global Vec *place = AS_VECS(queries + ((ulong)GRID(0) * heads + head) * size);
            for (uint i = MEMBER; i < size / VEC; i += TEAM) place[i] = result[i] * query_gain;
            continue;
        }
        uint entry = entry_of(cell, head, kv_heads);
        store_entry(keys, KEY_BITS, size, entry, result);
        for (uint i = MEMBER; i < size / VEC; i += TEAM)
            result[i] = TEAM == 1 ? CONST_VECS(v + start)[i] : early_value;
        if (value_mix(VALUE_BITS) > 1) mix(result, size, value_mix(VALUE_BITS));
        store_entry(values, VALUE_BITS, size, entry, result);
    }
}
