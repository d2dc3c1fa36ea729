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

#define PREFETCH_BYTES (TILE * BLOCK_BYTES + 768)  // a block is read out of order

// A span's share of the weights that lie ahead. Asking for a whole block at once stalls the core.
INLINE void fetch_ahead(Block block, uint span) {
#ifdef CPU
    enum { SHARE = TILE * BLOCK_BYTES / BLOCK_SPANS };
    // The lead grows along a tile, by the size of the next tile's lone fields.
    global const char *ahead = (global const char *)block.words + block.index * (TILE * (BLOCK_BYTES % 4));
    UNROLL for (uint line = 0; line < SHARE; line += 64)
        fetch_early(ahead + span * SHARE + PREFETCH_BYTES + line);
#endif
}

#ifdef FLOAT_WEIGHTS

#define BLOCK_INPUT SPAN  // words

INLINE void multiply_block(Real *sums, Block block, global const uint *input, uint *starts, uint count) {
    fetch_ahead(block, 0);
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

#define BLOCK_INPUT (BLOCK_SPANS * SPAN_WORDS)

#ifdef SIGNED_CODES
#define SIGNED 1
#else
#define SIGNED 0
#endif

#ifdef CPU

// VNNI wants unsigned weights, so signed codes are raised by 128 and given an offset.
#define RAISED (SIGNED && HAS_VNNI)

// In each 16 bits, the products of two unsigned bytes and two signed ones, summed.
INLINE short16 dot2(uint8 plain, uint8 with_sign) {
    if (HAS_AVX2) {
        short8 low = x86_pmaddubsw(as_char16(plain.lo), as_char16(with_sign.lo));
        return (short16)(low, x86_pmaddubsw(as_char16(plain.hi), as_char16(with_sign.hi)));
    }
    short16 a = as_short16(plain), b = as_short16(with_sign);
    return (a & (short)255) * (b << 8 >> 8) + (a >> 8 & (short)255) * (b >> 8);
}

// Signed codes meet the input's positive and negative parts in turn.
INLINE short16 dot2_codes(uint8 codes, uint input) {
    if (!SIGNED) return dot2(codes, input);
    char16 x = as_char16((uint4)input), positive = x > (char16)0 ? x : (char16)0;
    uint4 plus = as_uint4(positive), minus = as_uint4(positive - x);
    return dot2((uint8)(plus, plus), codes) - dot2((uint8)(minus, minus), codes);
}

INLINE int8 add_neighbours(short16 v) {
    return HAS_AVX2 ? x86_pmaddwd(v, 1) : (as_int8(v) << 16 >> 16) + (as_int8(v) >> 16);
}

// Words whose products can be added in 16 bits: 2 * 127 * the largest code * SHORT_WORDS < 2^15.
#define SHORT_WORDS (128 >> CODE_BITS - SIGNED)

INLINE Whole dot_words(Word *codes, global const uint *input, uint count) {
    Whole sum = 0;
    short16 low = 0, high = 0;
    EACH(i, 8, count) {
        if (HAS_VNNI) {
            sum = x86_vpdpbusd(sum, as_int16(codes[i] ^ (SIGNED ? 0x80808080u : 0)), input[i]);
            continue;
        }
        low += dot2_codes(codes[i].lo, input[i]);
        high += dot2_codes(codes[i].hi, input[i]);
        if ((i + 1) % SHORT_WORDS == 0 || i + 1 == count) {
            sum += (Whole)(add_neighbours(low), add_neighbours(high));
            low = high = 0;
        }
    }
    return sum;
}

#else

#define RAISED 0

INLINE Whole dot_words(Word *codes, global const uint *input, uint count) {
    Whole sum = 0;
    UNROLL for (uint i = 0; i < count; i += 4) {
        uint4 x = *(global const uint4 *)(input + i);
        UNROLL for (uint j = 0; j < 4; j++) sum = dot4(codes[i + j], x[j], sum);
    }
    return sum;
}

#endif

INLINE void multiply_span(Real *sums, Block block, uint span, global const uint *input, uint *starts,
                          uint count) {
    fetch_ahead(block, span);
    Codes c = decode(block, span);
    EACH_ROW(r, count) {
        global const uint *x = input + starts[r] + span * SPAN_WORDS;
        float4 header = *(global const float4 *)x;
        UNROLL for (uint h = 0; h < SCALES; h++) {
            Whole whole = dot_words(c.codes + h * 4, x + SPAN_HEADER + h * 4, 8 / SCALES);
            sums[r] = fma(c.scale[h] * header.x, CAST(whole, Real), sums[r]);
            Real total = header[SCALES == 1 ? 3 : 1 + h];
            if (!SIGNED || RAISED) sums[r] = fma(SIGNED ? -128 * c.scale[h] : -c.offset[h], total, sums[r]);
        }
    }
}

INLINE void multiply_block(Real *sums, Block block, global const uint *input, uint *starts, uint count) {
#define MULTIPLY_SPAN(span) multiply_span(sums, block, span, input, starts, count)
    // Unrolled, a block outgrows the CPU's instruction cache, and for eight rows an A770's registers.
    if (TEAM == 1 || ROWS > 1) ROLLED for (uint span = 0; span < BLOCK_SPANS; span++) MULTIPLY_SPAN(span);
    else UNROLL for (uint span = 0; span < BLOCK_SPANS; span++) MULTIPLY_SPAN(span);
}

#endif
