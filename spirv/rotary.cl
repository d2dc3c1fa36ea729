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

INLINE Vec normed(global const Vec *head, global const float *weights, float scale, uint i) {
    return weights ? head[i] * scale * CONST_VECS(weights)[i] : head[i];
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
    global const Vec *cosines = CONST_VECS(angles + GRID(0) * 2 * turned), *sines = cosines + turned / VEC;
    uint pairs = turned / 2 / VEC;
    for (uint h = GRID(1); h < heads + kv_heads; h += GRID_SIZE(1)) {
        bool query = h < heads;
        uint head = query ? h : h - heads;
        ulong start = (ulong)GRID(0) * stride + head * (query ? q_step : size);
        global const Vec *x = CONST_VECS((query ? q : k) + start);
        global const float *weights = query ? q_weights : k_weights;
        float scale = 1;
        if (weights) {
            Vec squares = 0;
            for (uint i = MEMBER; i < size / VEC; i += TEAM) squares = fma(x[i], x[i], squares);
            scale = rsqrt(team_sum(sum_of(squares), space) / size + epsilon);
        }
        for (uint i = MEMBER; i < size / VEC; i += TEAM) {
            Vec y = normed(x, weights, scale, i);
            if (i < 2 * pairs) {
                uint opposite = i < pairs ? i + pairs : i - pairs;
                Vec partner = adjacent ? swap_neighbours(y) : normed(x, weights, scale, opposite);
                y = fma(y, cosines[i], partner * sines[i]);
            }
            result[i] = y;
        }
        if (key_mix(KEY_BITS, size) > 1) mix(result, size, key_mix(KEY_BITS, size));
        if (query) {
            global Vec *own = AS_VECS(queries + ((ulong)GRID(0) * heads + head) * size);
            for (uint i = MEMBER; i < size / VEC; i += TEAM) own[i] = result[i] * query_gain;
            continue;
        }
        uint entry = entry_of(rows[GRID(0)].cell, head, kv_heads);
        store_entry(keys, KEY_BITS, size, entry, result);
        for (uint i = MEMBER; i < size / VEC; i += TEAM) result[i] = CONST_VECS(v + start)[i];
        if (value_mix(VALUE_BITS) > 1) mix(result, size, value_mix(VALUE_BITS));
        store_entry(values, VALUE_BITS, size, entry, result);
    }
}
