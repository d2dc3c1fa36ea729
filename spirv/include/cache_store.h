// The way into the KV cache, from a head in local memory. Member m holds its Vecs m, m + TEAM and so on.
#pragma once
#include "activations.h"
#include "cache.h"

// The orthonormal Hadamard transform of each `run` values, a power of two. It is its own inverse.
INLINE void mix(local Vec *head, uint size, uint run) {
    local float *x = (local float *)head;
    ROLLED for (uint step = 1; step < run; step *= 2) {
        team_sync();
        for (uint pair = MEMBER; pair < size / 2; pair += TEAM) {
            uint low = 2 * pair - (pair & (step - 1));
            float a = x[low], b = x[low + step];
            x[low] = (a + b) * M_SQRT1_2_F;
            x[low + step] = (a - b) * M_SQRT1_2_F;
        }
    }
    team_sync();
}

INLINE IntVec nearest(Vec x, float least, float most) {
    x = SMALLER(x, most);
    x = LARGER(x, least) + ROUNDER;
    return __builtin_astype(x, IntVec) - as_int(ROUNDER);
}

INLINE void store_entry(global uchar *cache, uint bits, uint size, uint entry, local const Vec *head) {
    global uchar *codes = cache + codes_start(bits, size, entry);
    if (bits == 16) {
        for (uint i = MEMBER; i < size / VEC; i += TEAM) ((global HalfVec *)codes)[i] = to_half(head[i]);
        return;
    }
    team_sync();
    uint run = scale_run(bits, size);
    for (uint i = MEMBER; i < size / VEC; i += TEAM) {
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
    team_sync();
}
