// Inputs of matrix products. A producer stores each span of 32 values in the forms that have a reader:
// floats for float weights, 8 bits with one scale for quantised weights, and fp16 for matrix engines.
#pragma once
#include "team.h"

#define SPAN 32

// A rounded span is these words: scale; scale * the sum of its first 16 codes, of its last 16 and
// of all; then the codes.
#define SPAN_HEADER 4
#define SPAN_WORDS 12
#ifdef CPU
#define SPAN_LANES 1
#else
#define SPAN_LANES 8
#endif
#define SPAN_VECS (SPAN / VEC / SPAN_LANES)
#define TEAM_SPANS (TEAM / SPAN_LANES)

// One member's share of a span.
typedef struct {
    Vec part[SPAN_VECS];
} Share;

#define EACH_PART(p) UNROLL for (uint p = 0; p < SPAN_VECS; p++)

// The index of a member's part of a span, in Vecs.
INLINE uint vec_of(uint span, uint part) { return span * (SPAN / VEC) + MEMBER % SPAN_LANES + part; }

// Shares a row's spans among `teams` teams. Members past the end repeat the last span with
// `mine` false, because rounding needs whole sub-groups.
#define EACH_SPAN(span, mine, spans, team, teams)                                                  \
    for (uint first = (team) * TEAM_SPANS, span, mine;                                             \
         span = first + MEMBER / SPAN_LANES, mine = span < (spans), span = mine ? span : (spans) - 1, \
         first < (spans);                                                                          \
         first += (teams) * TEAM_SPANS)

// Adding this leaves a float's nearest integer, in two's complement, in its low bits.
#define ROUNDER 12582912.0f

// Saturates at fp16's range. NaN stays NaN.
INLINE Vec within_half(Vec x) { return x > 65504 ? 65504 : x < -65504 ? -65504 : x; }

#define FORMS global float *floats, global uint *rounded, global ushort *halves

// `span` counts through all rows.
INLINE void store_span(FORMS, uint span, bool mine, Share values) {
    if (floats && mine) EACH_PART(p) AS_VECS(floats)[vec_of(span, p)] = values.part[p];
    if (halves && mine)
        EACH_PART(p) ((global HalfVec *)halves)[vec_of(span, p)] = to_half(within_half(values.part[p]));
    if (!rounded) return;

    Vec magnitude = fabs(values.part[0]);
    EACH_PART(p) magnitude = LARGER(fabs(values.part[p]), magnitude);
    float largest = lanes_max(max_of(magnitude), SPAN_LANES);
    float scale = largest * (1.0f / 127), inverse = largest > 1e-30f ? 127 / largest : 0;

    UintVec codes[SPAN_VECS];
    float sums[SPAN_VECS];
    EACH_PART(p) {
        Vec shifted = values.part[p] * inverse + ROUNDER;
        codes[p] = __builtin_astype(shifted, UintVec);
        sums[p] = sum_of(shifted - ROUNDER);
    }

    global uint *words = rounded + (ulong)span * SPAN_WORDS;
#ifdef CPU
    float low = sums[0], high = sums[1];
    EACH_PART(p) ((global uchar16 *)(words + SPAN_HEADER))[p] = CONVERT(codes[p], uchar16);
#else
    float low = lanes_sum(sums[0], SPAN_LANES / 2), high = exchange(low, SPAN_LANES / 2);
    if (mine) words[SPAN_HEADER + MEMBER % SPAN_LANES] = as_uint(CONVERT(codes[0], uchar4));
#endif
    if (mine && MEMBER % SPAN_LANES == 0)
        *(global float4 *)words = scale * (float4)(1, low, high, low + high);
}
