// Functions that give the same bits on every device, for a scalar as for each lane of a vector.
//
// A card's own exponential and division are approximations, each its own. These use only operations that
// IEEE 754 defines exactly, so an expert's result does not depend on whether the card or the CPU computed it.
#pragma once

#define ROUNDER 0x1.8p23f  // adding this leaves a float's nearest integer, in two's complement, in its low bits
// ln 2 in two parts. The first is so short that its product with any exponent is exact.
#define LN2_HIGH 0x1.62e4p-1f
#define LN2_LOW 0x1.7f7d1cp-20f

#define REPEATABLE_FUNCTIONS(n)                                                                    \
    /* 2^k * e^r, with |r| <= ln 2 / 2, by Taylor's series. Below 2^-125 it is 0: subnormals are slow. */ \
    OVERLOAD float##n repeatable_exp(float##n x) {                                                 \
        float##n within = x < -86.6f ? -86.6f : x > 89 ? 89 : x;                                   \
        float##n shifted = fma(within, (float##n)M_LOG2E_F, (float##n)ROUNDER);                    \
        float##n k = shifted - ROUNDER;                                                            \
        float##n r = fma(k, (float##n)-LN2_LOW, fma(k, (float##n)-LN2_HIGH, within));              \
        float##n sum = fma(r, (float##n)(1.0f / 5040), (float##n)(1.0f / 720));                    \
        sum = fma(sum, r, (float##n)(1.0f / 120));                                                 \
        sum = fma(sum, r, (float##n)(1.0f / 24));                                                  \
        sum = fma(sum, r, (float##n)(1.0f / 6));                                                   \
        sum = fma(sum, r, (float##n)0.5f);                                                         \
        sum = fma(fma(sum, r, (float##n)1), r, (float##n)1);                                       \
        /* By way of 2^(k - 1), since 2^128 is no float. */                                        \
        return x < -86.6f ? 0 : 2 * sum * as_float##n(as_uint##n(shifted) + 126 << 23);            \
    }                                                                                              \
    /* For x from 2^-126 to 2^125. The guess is within 5%, and each step of Newton's squares the error. */ \
    OVERLOAD float##n reciprocal(float##n x) {                                                     \
        float##n guess = as_float##n(0x7ef311c7u - as_uint##n(x));                                 \
        UNROLL for (uint step = 0; step < 3; step++) guess = fma(fma(-x, guess, (float##n)1), guess, guess); \
        return guess;                                                                              \
    }                                                                                              \
    OVERLOAD float##n times_sigmoid(float##n x, float##n logit) {                                  \
        return logit < -80 ? 0 : x * reciprocal(1 + repeatable_exp(-logit));                       \
    }                                                                                              \
    OVERLOAD float##n repeatable_silu(float##n x) { return times_sigmoid(x, x); }

REPEATABLE_FUNCTIONS()
#ifdef CPU
REPEATABLE_FUNCTIONS(16)
#else
REPEATABLE_FUNCTIONS(4)
#endif
