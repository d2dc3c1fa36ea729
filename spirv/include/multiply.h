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

#define PREFETCH_BYTES 4096

// A span's share of the weights that lie ahead. Asking for a whole block at once stalls the core.
INLINE void fetch_ahead(Block block, uint span) {
#ifdef CPU
    enum { WORDS = (BLOCK_WORDS + BLOCK_SPANS - 1) / BLOCK_SPANS };
    UNROLL for (uint i = 0; i < WORDS; i++)
        fetch_early(block.words + (span * WORDS + i) * TILE + PREFETCH_BYTES / 4);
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

// The processor wants unsigned weights, so signed codes are raised by 128 and given an offset.
#define RAISED SIGNED

// In each 16 bits, two unsigned codes times the two bytes that `input` has there, summed.
INLINE short16 dot2(uint8 codes, uint input) {
    uint8 x = input;
    if (HAS_AVX2) {
        short8 low = x86_pmaddubsw(as_char16(codes.lo), as_char16(x.lo));
        return (short16)(low, x86_pmaddubsw(as_char16(codes.hi), as_char16(x.hi)));
    }
    short16 w = as_short16(codes), y = as_short16(x);
    return (w & (short)255) * (y << 8 >> 8) + (w >> 8 & (short)255) * (y >> 8);
}

INLINE int8 add_neighbours(short16 v, short gain) {
    return HAS_AVX2 ? x86_pmaddwd(v, gain) : gain * ((as_int8(v) << 16 >> 16) + (as_int8(v) >> 16));
}

// Over `size` bits of each code, from bit `from` on. Sums stay in 16 bits for as many words as cannot
// overflow: 2 * 127 * (2^size - 1) * 2^(7 - size) < 2^15.
INLINE Whole dot_bits(Word *codes, global const uint *input, uint count, uint from, uint size) {
    Whole sum = 0;
    short16 low = 0, high = 0;
    EACH(i, 8, count) {
        Word part = size == CODE_BITS ? codes[i] : bits(codes[i], from, size, 0) ^ (from ? 0x08080808u : 0);
        low += dot2(part.lo, input[i]);
        high += dot2(part.hi, input[i]);
        if ((i + 1) % (1 << 7 - size) == 0 || i + 1 == count) {
            sum += (Whole)(add_neighbours(low, 1 << from), add_neighbours(high, 1 << from));
            low = high = 0;
        }
    }
    return sum;
}

INLINE Whole dot_words(Word *codes, global const uint *input, uint count) {
    if (!HAS_VNNI && SIGNED) return dot_bits(codes, input, count, 0, 4) + dot_bits(codes, input, count, 4, 4);
    if (!HAS_VNNI) return dot_bits(codes, input, count, 0, CODE_BITS);
    Whole sum = 0;
    EACH(i, 8, count) sum = x86_vpdpbusd(sum, as_int16(codes[i] ^ (SIGNED ? 0x80808080u : 0)), input[i]);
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
