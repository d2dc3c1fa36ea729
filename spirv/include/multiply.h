// One block of a tile times up to ROWS rows of activations.
//
// A row's arithmetic is the same whatever its companions, so its result is too, to the bit.
#pragma once
#include "activations.h"
#include "weights.h"
#include "window.h"

#define ROWS CONSTANT(0, 1)
// Row 0 needs no test, which leaves the one-row kernel free of branches.
#define EACH_ROW(r, count) EACH(r, JOB_ROWS, ROWS) if (r == 0 || r < (count))

#ifdef FLOAT_WEIGHTS

#define INPUT_WORDS SPAN

INLINE void multiply_block(Real *sums, Block block, global const uint *input, uint *starts, uint count) {
    // Eight weights at a time fit in registers, and their short chains overlap.
    UNROLL for (uint first = 0; first < SPAN; first += 8) {
        Real weights[8];
        EACH_WORD(i) weights[i] = weight(block, first + i);
        EACH_ROW(r, count) {
            float8 x = *(global const float8 *)(input + starts[r] + first);
            Real sum = weights[0] * x[0];
            EACH_WORD(i) if (i) sum = fma(weights[i], (Real)x[i], sum);
            sums[r] += sum;
        }
    }
}

#else

#define INPUT_WORDS SPAN_WORDS

#ifdef SIGNED_CODES
#define SIGNED 1
#else
#define SIGNED 0
#endif

#ifdef CPU

// VNNI wants unsigned weights, so signed codes are raised by 128 and given an offset.
#define RAISED (SIGNED && HAS_VNNI)

// Each lane's two 16-bit halves times those of `pair`, summed.
INLINE int8 dot2(short16 codes, uint pair) {
    short16 other = as_short16((uint8)pair);
    if (HAS_AVX2) return x86_pmaddwd(codes, other);
    int16 products = CONVERT(codes * other, int16);
    return products.even + products.odd;
}

INLINE int8 dot4_in_pairs(uint8 codes, global const uint *input) {
    short16 both = as_short16(codes);
    if (SIGNED) return dot2(both << 8 >> 8, input[0]) + dot2(both >> 8, input[8]);
    return dot2(as_short16(codes & 0x00ff00ffu), input[0]) + dot2(as_short16(codes >> 8 & 0x00ff00ffu), input[8]);
}

INLINE Whole dot_words(Word *codes, global const uint *input, uint first, uint count) {
    Whole sum = 0;
    UNROLL for (uint i = first; i < first + count; i++) {
        if (HAS_VNNI) sum = x86_vpdpbusd(sum, as_int16(codes[i] ^ (SIGNED ? 0x80808080u : 0)), input[i]);
        else sum += (Whole)(dot4_in_pairs(codes[i].lo, input + i), dot4_in_pairs(codes[i].hi, input + i));
    }
    return sum;
}

#else

#define RAISED 0

INLINE Whole dot_words(Word *codes, global const uint *input, uint first, uint count) {
    Whole sum = 0;
    UNROLL for (uint i = first; i < first + count; i += 4) {
        uint4 x = *(global const uint4 *)(input + i);
        UNROLL for (uint j = 0; j < 4; j++) sum = dot4(codes[i + j], x[j], sum);
    }
    return sum;
}

#endif

INLINE void multiply_span(Real *sums, Codes c, global const uint *input, uint *starts, uint count) {
    EACH_ROW(r, count) {
        global const uint *x = input + starts[r];
        float4 header = *(global const float4 *)x;
        UNROLL for (uint h = 0; h < SCALES; h++) {
            Whole whole = dot_words(c.codes, x + SPAN_HEADER, h * 4, 8 / SCALES);
            sums[r] = fma(c.scale[h] * header.x, CAST(whole, Real), sums[r]);
            Real total = header[SCALES == 1 ? 3 : 1 + h];
            if (!SIGNED || RAISED) sums[r] = fma(SIGNED ? -128 * c.scale[h] : -c.offset[h], total, sums[r]);
        }
    }
}

INLINE void multiply_block(Real *sums, Block block, global const uint *input, uint *starts, uint count) {
#define MULTIPLY_SPAN(span) multiply_span(sums, decode(block, span), input + span * SPAN_WORDS, starts, count)
    // A whole block for eight rows needs more registers than an A770 has.
    if (TEAM > 1 && ROWS > 1) ROLLED for (uint span = 0; span < BLOCK_SPANS; span++) MULTIPLY_SPAN(span);
    else UNROLL for (uint span = 0; span < BLOCK_SPANS; span++) MULTIPLY_SPAN(span);
}

#endif
