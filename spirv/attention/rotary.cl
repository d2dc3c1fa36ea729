// Rotary position embedding, and the way into the KV cache.
#ifndef MAX_SIZE
#define MAX_SIZE 256
#endif
#define GPU_WG_SIZE (MAX_SIZE / 4)
#include "cache.h"
#include "common/activations.h"
#include "rope.h"

#define KEY_BITS CONSTANT(0, 16)
#define VALUE_BITS CONSTANT(1, 16)

// The orthonormal Hadamard transform of each `run` values, a power of two. It is its own inverse.
INLINE void mix(local Vec *head, uint size, uint run) {
    local float *x = (local float *)head;
    ROLLED for (uint step = 1; step < run; step *= 2) {
        wg_sync();
        for (uint pair = LOCAL_ID; pair < size / 2; pair += WG_SIZE) {
            uint low = 2 * pair - (pair & (step - 1));
            float a = x[low], b = x[low + step];
            x[low] = (a + b) * M_SQRT1_2_F;
            x[low + step] = (a - b) * M_SQRT1_2_F;
        }
    }
    wg_sync();
}

INLINE IntVec nearest(Vec x, float least, float most) {
    x = SMALLER(x, most);
    x = LARGER(x, least) + ROUNDER;
    return __builtin_astype(x, IntVec) - as_int(ROUNDER);
}

// Stores a head from local memory in the cache. Work-item m holds its Vecs m, m + WG_SIZE and so on.
INLINE void store_entry(global uchar *cache, uint bits, uint size, uint entry, local const Vec *head) {
    global uchar *codes = cache + codes_start(bits, size, entry);
    if (bits == 16) {
        for (uint i = LOCAL_ID; i < size / VEC; i += WG_SIZE) ((global HalfVec *)codes)[i] = to_half(head[i]);
        return;
    }
    wg_sync();
    uint run = scale_run(bits, size);
    for (uint i = LOCAL_ID; i < size / VEC; i += WG_SIZE) {
        uint at = i * VEC;
        Vec highs = 0, lows = 0;
        for (uint j = 0; j < run / VEC; j++) {
            Vec x = head[at / run * (run / VEC) + j];
            highs = LARGER(highs, x);
            lows = LARGER(lows, -x);
        }
        // Four bits reach down to -8 but only up to 7, so the extreme value is given the negative end.
        float high = max_of(highs), low = max_of(lows);
        float exact = bits == 8 ? LARGER(high, low) / 127 : (high > low ? -high : low) / 8;
        HalfVec stored = to_half((Vec)exact);
        float scale = from_half(stored.x), inverse = scale == 0 ? 0 : 1 / scale;
        if (at % run == 0) ((global ushort *)(cache + scales_start(bits, size, entry)))[at / run] = stored.x;
        if (bits == 8) {
            ((global CharVec *)codes)[i] = CONVERT(nearest(head[i] * inverse, -127, 127), CharVec);
        } else if (at % 32 < 16) {
            IntVec first = nearest(head[i] * inverse, -8, 7) + 8;
            IntVec second = nearest(head[i + 16 / VEC] * inverse, -8, 7) + 8;
            *(global UcharVec *)(codes + at / 32 * 16 + at % 16) = CONVERT(first | second << 4, UcharVec);
        }
    }
    wg_sync();
}

#ifndef WITHOUT_ANGLES
// Fills angles[row][cosine, sine][rotary_dim]. The sine has the sign that its value's partner needs.
// Grid: (rows).
WG_KERNEL void angles(global float *output, global const ulong *inv_freqs, global const Row *rows,
                      global const uint *live, uint rotary_dim, uint adjacent, uint line_pairs, uint column_pairs,
                      float gain) {
    if (GRID(0) >= *live) return;
    global float *cosines = output + GRID(0) * 2 * rotary_dim, *sines = cosines + rotary_dim;
    for (uint pair = LOCAL_ID; pair < rotary_dim / 2; pair += WG_SIZE) {
        uint position = axis_position(place_of(rows[GRID(0)]), pair, line_pairs, column_pairs);
        float2 angle = gain * angle_at(inv_freqs[pair], position);
        uint2 at = pair_indices(pair, rotary_dim, adjacent);
        cosines[at.x] = cosines[at.y] = angle.x;
        sines[at.x] = -angle.y;
        sines[at.y] = angle.y;
    }
}
#endif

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
                        uint rotary_dim, uint i) {
    uint pairs = rotary_dim / 2 / VEC, at = SMALLER(i, 2 * pairs - 1);
    uint opposite = at < pairs ? at + pairs : at - pairs;
    return (Inputs){CONST_VECS(head)[i],        weights ? CONST_VECS(weights)[i] : 1,
                    CONST_VECS(head)[opposite], weights ? CONST_VECS(weights)[opposite] : 1,
                    CONST_VECS(angles)[at],     CONST_VECS(angles + rotary_dim)[at]};
}

// On a GPU, `early` is the work-item's Vec of the head.
INLINE float inverse_rms(global const float *head, Vec early, uint size, float epsilon, local ReductionSpace space) {
    Vec squares = 0;
    for (uint i = LOCAL_ID; i < size / VEC; i += WG_SIZE) {
        Vec part = WG_SIZE == 1 ? CONST_VECS(head)[i] : early;
        squares = fma(part, part, squares);
    }
    return rsqrt(wg_sum(sum_of(squares), space) / size + epsilon);
}

// Norms (where there are weights) and rotates each head of q and k. Queries go to `queries`, times
// `query_gain`; keys and values go to the cache. With `norms_values`, those get a norm without weights.
// Grid: (rows, any number of work-groups sharing the heads).
WG_KERNEL void rotate(global float *queries, global uchar *keys, global uchar *values,
                      global const float *q, global const float *k, global const float *v,
                      global const float *q_weights, global const float *k_weights,
                      global const float *angles, global const Row *rows, global const uint *live,
                      uint stride, uint q_step, uint heads, uint kv_heads, uint size, uint rotary_dim,
                      uint adjacent, uint norms_values, float epsilon, float query_gain) {
    local ReductionSpace space;
    local Vec result[MAX_SIZE / VEC];
    if (GRID(0) >= *live) return;
    angles += GRID(0) * 2 * rotary_dim;
    uint cell = rows[GRID(0)].cell;
    for (uint h = GRID(1); h < heads + kv_heads; h += GRID_SIZE(1)) {
        bool query = h < heads;
        uint head = query ? h : h - heads;
        ulong start = (ulong)GRID(0) * stride + head * (query ? q_step : size);
        global const float *x = (query ? q : k) + start, *weights = query ? q_weights : k_weights;
        // A GPU's work-item has one Vec at most, and asks for all that it needs before it waits for any.
        uint own = SMALLER(LOCAL_ID, size / VEC - 1);
        Inputs early = inputs_of(x, weights, angles, rotary_dim, own);
        Vec early_value = query ? 0 : CONST_VECS(v + start)[own];
        float scale = weights ? inverse_rms(x, early.x, size, epsilon, space) : 1;
        for (uint i = LOCAL_ID; i < size / VEC; i += WG_SIZE) {
            Inputs in = WG_SIZE == 1 ? inputs_of(x, weights, angles, rotary_dim, i) : early;
            Vec y = in.x * scale * in.weight;
            if (i < rotary_dim / VEC) {
                Vec partner = adjacent ? swap_neighbours(y) : in.partner * scale * in.partner_weight;
                y = fma(y, in.cosine, partner * in.sine);
            }
            result[i] = y;
        }
        if (key_mix(KEY_BITS, size) > 1) mix(result, size, key_mix(KEY_BITS, size));
        if (query) {
            global Vec *place = AS_VECS(queries + ((ulong)GRID(0) * heads + head) * size);
            for (uint i = LOCAL_ID; i < size / VEC; i += WG_SIZE) place[i] = result[i] * query_gain;
            continue;
        }
        uint entry = entry_of(cell, head, kv_heads);
        store_entry(keys, KEY_BITS, size, entry, result);
        scale = norms_values ? inverse_rms(v + start, early_value, size, epsilon, space) : 1;
        for (uint i = LOCAL_ID; i < size / VEC; i += WG_SIZE)
            result[i] = scale * (WG_SIZE == 1 ? CONST_VECS(v + start)[i] : early_value);
        if (value_mix(VALUE_BITS) > 1) mix(result, size, value_mix(VALUE_BITS));
        store_entry(values, VALUE_BITS, size, entry, result);
    }
}

EXPORT(MAX_SIZE)
