// A sub-block of a tile times rows of activations, on the CPU.
//
// A row's arithmetic is the same whatever its companions, so its result is too, to the bit.
#pragma once
#include "common/activations.h"
#include "weights.h"

#define GROUP 4  // rows whose sums fit in AVX2's registers
#define EACH_ROW(r, rows) EACH(r, GROUP, rows)

#ifdef GRID_TYPE
typedef StoredIndices BlockIndices[BLOCK_SUBBLOCKS];

// The first of a grid type's two passes: see types/grid_cpu.h. `prepare` makes the second.
INLINE Block with_indices(Block block, StoredIndices *indices) {
    Block storing = block;
    storing.stores_indices = true;
    ROLLED for (uint subblock = 0; subblock < BLOCK_SUBBLOCKS; subblock++) {
        storing.indices = indices + subblock;
        decode(storing, subblock);
    }
    block.indices = indices;
    return block;
}
#else
typedef char BlockIndices[1];

INLINE Block with_indices(Block block, BlockIndices indices) { return block; }
#endif

#ifdef FLOAT_WEIGHTS

#define SUBBLOCK_INPUT SUBBLOCK  // words

// A sub-block as the multiplication wants it.
typedef struct {
    Real weights[SUBBLOCK];
} Operand;

INLINE void prepare(Operand *operand, Block block, uint subblock) {
    UNROLL for (uint i = 0; i < SUBBLOCK; i++) operand->weights[i] = weight(block, i);
}

INLINE void multiply(Real *sums, Operand *operand, global const uint *input, uint *starts, uint rows) {
    // Short chains overlap, even for a lone row.
    UNROLL for (uint first = 0; first < SUBBLOCK; first += 8) {
        Real parts[GROUP];
        EACH_WORD(i) EACH_ROW(r, rows) {
            Real w = operand->weights[first + i], x = as_float((input + starts[r])[first + i]);
            parts[r] = i ? fma(w, x, parts[r]) : w * x;
        }
        EACH_ROW(r, rows) sums[r] += parts[r];
    }
}

#else

#define SUBBLOCK_INPUT SUBBLOCK_WORDS

// The instructions want unsigned codes. Without VNNI they add in 16 bits, which whole bytes
// would overflow, so those are multiplied a nibble at a time.
#define PLANES (CODE_BITS == 8 && !HAS_VNNI ? 2 : 1)
// Words whose products can be added in 16 bits: 2 * 127 * the largest code * SHORT_WORDS < 2^15.
#define SHORT_WORDS (CODE_BITS == 8 ? 8 : 128 >> CODE_BITS)

typedef struct {
    Word codes[CODE_BITS == 8 ? 2 : 1][8];  // the highest plane first
    Real scale[SCALES], offset[SCALES];
} Operand;

#define PLANE(bytes, plane) (PLANES == 1 ? (bytes) : (bytes) >> 4 - 4 * (plane) & 0x0f0f0f0fu)

INLINE void prepare(Operand *operand, Block block, uint subblock) {
#ifdef GRID_TYPE
    block.indices += subblock;
#endif
    Codes c = decode(block, subblock);
    EACH_WORD(i) EACH(plane, 2, PLANES) {
#if defined(LEVELS)
        operand->codes[plane][i] = pick_bytes(PLANE(LEVELS ^ 0x80808080u, plane), c.codes[i]);
#elif defined(SIGNED_CODES)
        operand->codes[plane][i] = PLANE(c.codes[i] ^ 0x80808080u, plane);
#else
        operand->codes[plane][i] = c.codes[i];
#endif
    }
#ifdef SIGNED_CODES
    c.offset[0] = 128 * c.scale[0];
#endif
    UNROLL for (uint h = 0; h < SCALES; h++) operand->scale[h] = c.scale[h], operand->offset[h] = c.offset[h];
}

// In each 16 bits, the products of two unsigned bytes and two signed ones, summed.
INLINE short16 dot2(uint8 plain, uint8 with_sign) {
    if (HAS_AVX2) return x86_pmaddubsw_256(__builtin_astype(plain, char32), __builtin_astype(with_sign, char32));
    short16 a = as_short16(plain), b = as_short16(with_sign);
    return (a & (short)255) * (b << 8 >> 8) + (a >> 8 & (short)255) * (b >> 8);
}

INLINE int8 add_neighbours(short16 v, short gain) {
    return HAS_AVX2 ? x86_pmaddwd_256(v, gain) : ((as_int8(v) << 16 >> 16) + (as_int8(v) >> 16)) * gain;
}

typedef struct {
    short16 low, high;
} Shorts;

INLINE void add_word(Whole *whole, Shorts *shorts, Word codes, uint x) {
    if (HAS_VNNI && HAS_AVX512) {
        *whole = x86_vpdpbusd_512(*whole, as_int16(codes), x);
    } else if (HAS_VNNI) {
        int8 low = x86_vpdpbusd_256(whole->lo, as_int8(codes.lo), x);
        *whole = (Whole)(low, x86_vpdpbusd_256(whole->hi, as_int8(codes.hi), x));
    } else {
        shorts->low += dot2(codes.lo, x), shorts->high += dot2(codes.hi, x);
    }
}

INLINE void widen(Whole *whole, Shorts *shorts, short gain) {
    if (!HAS_VNNI) *whole += (Whole)(add_neighbours(shorts->low, gain), add_neighbours(shorts->high, gain));
    shorts->low = shorts->high = 0;
}

// Adds to each row's whole `gain` times the dot product of one scale's words. With VNNI the gain is 1.
INLINE void dot_words(Whole *wholes, Word *codes, short gain, global const uint *input, uint *starts,
                      uint rows) {
    enum { WORDS = 8 / SCALES, RUN = SMALLER(SHORT_WORDS, WORDS), STEP = SMALLER(RUN, 2) };
    Shorts shorts[GROUP];
    EACH_ROW(r, rows) shorts[r].low = shorts[r].high = 0;
    if (rows == 1 || HAS_VNNI) {
        UNROLL for (uint i = 0; i < WORDS; i++) EACH_ROW(r, rows) {
            add_word(wholes + r, shorts + r, codes[i], (input + starts[r])[i]);
            if ((i + 1) % RUN == 0) widen(wholes + r, shorts + r, gain);
        }
        return;
    }
    // Unrolled, AVX2's rows would be scheduled one after another, and the codes would spill.
    ROLLED for (ulong first = 0; first < WORDS; first += RUN) {
        ROLLED for (ulong i = 0; i < RUN; i += STEP)
            EACH_ROW(r, rows) UNROLL for (ulong j = 0; j < STEP; j++)
                add_word(wholes + r, shorts + r, codes[first + i + j], (input + starts[r])[first + i + j]);
        EACH_ROW(r, rows) widen(wholes + r, shorts + r, gain);
    }
}

// Adds to a sum the product for scale `h`, given the dot product of its codes and the input's header.
INLINE Real add_product(Real sum, Operand *operand, uint h, Whole whole, global const float *header) {
    float input_sum = header[SCALES == 1 ? 3 : 1 + h];
#ifdef SIGNED_CODES
    if (CARD_LAYOUT) {
        // A card multiplies signed codes as they are, so the 128 that each has gained must leave no rounding.
        // If the input's scale is 0 this is nonsense, which that scale then cancels.
        uint input_codes = as_uint(input_sum / header[0] + ROUNDER) - as_uint(ROUNDER);
        whole = as_int16(as_uint16(whole) - 128 * input_codes);
        return fma(operand->scale[h] * header[0], CAST(whole, Real), sum);
    }
#endif
    sum = fma(operand->scale[h] * header[0], CAST(whole, Real), sum);
    return fma(-operand->offset[h], (Real)input_sum, sum);
}

INLINE void multiply(Real *sums, Operand *operand, global const uint *input, uint *starts, uint rows) {
    UNROLL for (uint h = 0; h < SCALES; h++) {
        Whole wholes[GROUP];
        EACH_ROW(r, rows) wholes[r] = 0;
        EACH(plane, 2, PLANES) {
            short gain = plane + 1 < PLANES ? 16 : 1;
            dot_words(wholes, operand->codes[plane] + h * 4, gain, input + SUBBLOCK_HEADER + h * 4, starts,
                      rows);
        }
        EACH_ROW(r, rows) {
            global const float *header = (global const float *)(input + starts[r]);
            sums[r] = add_product(sums[r], operand, h, wholes[r], header);
        }
    }
}

#endif
