// Chooses tokens without sorting: temperature, then top-k, top-p and min-p, as transformers orders them.
//
// A token's gap is how far its logit lies below the best. Each filter narrows the largest gap
// allowed, keeping all ties at its edge, and a chunk whose best logit is beyond it is skipped.
#include "picks.h"

#define CHUNK_LANES (TEAM == 1 ? 1 : 16)
// In units of the temperature. A token further down is 2^-40 as likely as the best, and is never drawn.
#define REACH 27.7f

typedef struct {
    global const float *logits;
    global const float *tops;  // of each chunk
    uint chunks;
    float best;
} Field;

#define EACH_CANDIDATE(token, gap, field, limit)                                                   \
    for (uint chunk = MEMBER / CHUNK_LANES; chunk < field.chunks; chunk += TEAM / CHUNK_LANES)     \
        if (field.best - field.tops[chunk] <= (limit))                                             \
            for (uint token = chunk * CHUNK + MEMBER % CHUNK_LANES; token < (chunk + 1) * CHUNK;   \
                 token += CHUNK_LANES)                                                             \
                for (float gap = field.best - field.logits[token], once = 1; once; once = 0)       \
                    if (gap <= (limit))

INLINE Field survey(global const float *logits, global const float *tops, uint chunks, local ulong *space) {
    float best = -FLT_MAX;
    for (uint chunk = MEMBER; chunk < chunks; chunk += TEAM) best = LARGER(best, tops[chunk]);
    return (Field){logits, tops, chunks, team_max(best, space)};
}

typedef enum { CHUNKS, TOKENS, MASS } Measure;

// The smallest gap, up to `limit`, within which the measure reaches `wanted`. Gaps are not
// negative, so their bits order as they do, and it is found a byte at a time. Mass is counted in
// integers, as unit * exp(-gap * coldness), so that the order of the additions cannot matter.
INLINE float narrow(Field field, float limit, Measure measure, uint wanted, float coldness, float unit,
                    local uint *bins) {
    uint low = 0;
    ROLLED for (int shift = 24; shift >= 0; shift -= 8) {
        team_sync();
        for (uint bin = MEMBER; bin < 256; bin += TEAM) bins[bin] = 0;
        team_sync();
#define COUNT(gap, amount) if (as_uint(gap) >= low) local_add(bins + (as_uint(gap) >> shift & 255), amount)
        if (measure == CHUNKS) {
            for (uint chunk = MEMBER; chunk < field.chunks; chunk += TEAM) {
                float gap = field.best - field.tops[chunk];
                if (gap <= limit) COUNT(gap, 1);
            }
        } else {
            EACH_CANDIDATE(token, gap, field, limit)
                COUNT(gap, measure == TOKENS ? 1 : (uint)(unit * exp(-gap * coldness) + 0.5f));
        }
        team_sync();
        uint bin = 0;
        for (; bin < 255 && bins[bin] < wanted; bin++) wanted -= bins[bin];
        low |= bin << shift;
        limit = as_float(SMALLER(as_uint(limit), low | (1u << shift) - 1));
    }
    return limit;
}

INLINE uint scramble(uint x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
}

// Between 0 and 1, and a function of seed, position and token alone.
INLINE float uniform_noise(uint2 key, uint token) {
    return (scramble(scramble(token ^ key.x) + key.y) + 0.5f) * 0x1p-32f;
}

INLINE float exponential(float u) {
    // The winners are the small values, where 1 - u would lose the digits that matter.
    return u < 0.01f ? u * (1 + u * (0.5f + u / 3)) : -log(1 - SMALLER(u, 0x1.fffffep-1f));
}

INLINE uint draw(Field field, global const Pick *pick, local uint *bins, local ulong *space) {
    ulong winner = rank_of(-INFINITY, 0);
    if (pick->temperature == 0 || pick->top_k == 1) {
        EACH_CANDIDATE(token, gap, field, 0) winner = LARGER(winner, rank_of(0, token));
        return index_of(team_max(winner, space));
    }

    float coldness = 1 / pick->temperature, limit = SMALLER(REACH * pick->temperature, FLT_MAX);
    if (pick->top_k) {
        // k chunks hold at least k tokens, which spares most chunks the second search.
        limit = narrow(field, limit, CHUNKS, pick->top_k, 0, 0, bins);
        limit = narrow(field, limit, TOKENS, pick->top_k, 0, 0, bins);
    }
    if (pick->top_p < 1) {
        float mass = 0;
        EACH_CANDIDATE(token, gap, field, limit) mass += exp(-gap * coldness);
        uint wanted = pick->top_p * 0x1p31f;
        float unit = 0x1p31f / team_sum(mass, space);
        limit = narrow(field, limit, MASS, LARGER(wanted, 1), coldness, unit, bins);
    }
    if (pick->min_p > 0) {
        float edge = fabs(log(pick->min_p)) * pick->temperature;
        limit = SMALLER(limit, edge);
    }

    // The largest probability / noise is distributed as the probabilities are.
    uint mixed = scramble(pick->seed_low + scramble(pick->position + 0x9e3779b9u));
    uint2 key = (uint2)(mixed, scramble(pick->seed_high + scramble(mixed + pick->position)));
    float bar = INFINITY;  // a little above this member's smallest noise / probability so far
    EACH_CANDIDATE(token, gap, field, limit) {
        float u = uniform_noise(key, token);
        if (u * (1 + gap * coldness) > bar) continue;  // a lower bound, which spares the logarithms
        float score = -gap * coldness - log(exponential(u));
        winner = LARGER(winner, rank_of(score, token));
        float ratio = 1.01f * exp(-score);
        bar = SMALLER(bar, ratio);
    }
    return index_of(team_max(winner, space));
}

// Grid: (picks).
TEAM_KERNEL void choose(global Choice *choices, global const float *raw, global const float *adjusted,
                        global const float *summaries, global const Pick *picks, global const uint *live,
                        uint chunks) {
    TEAM_SPACE(space);
    local uint bins[256];
    if (GRID(0) >= *live) return;
    global const Pick *pick = picks + GRID(0);
    global Choice *choice = choices + GRID(0);
    raw += GRID(0) * chunks * CHUNK;
    adjusted += GRID(0) * chunks * CHUNK;
    summaries += GRID(0) * SUMMARIES * chunks;

    // One NaN or infinity among the logits makes the normaliser NaN, which the host reports.
    Field model = survey(raw, summaries + RAW_TOP * chunks, chunks, space);
    float mass = 0;
    for (uint chunk = MEMBER; chunk < chunks; chunk += TEAM)
        mass += summaries[RAW_MASS * chunks + chunk] * exp(model.tops[chunk] - model.best);
    float normaliser = log(team_sum(mass, space));

    uint chosen = pick->forced;
    if (chosen == NO_TOKEN)
        chosen = draw(survey(adjusted, summaries + ADJUSTED_TOP * chunks, chunks, space), pick, bins, space);
    if (MEMBER == 0) choice->chosen = (Scored){chosen, raw[chosen] - model.best - normaliser};

    if (!pick->top_count) return;
    float limit = narrow(model, FLT_MAX, CHUNKS, pick->top_count, 0, 0, bins);
    ulong previous = ~0ul;
    for (uint place = 0; place < pick->top_count; place++) {
        ulong best = rank_of(-INFINITY, 0);
        EACH_CANDIDATE(token, gap, model, limit) {
            ulong rank = rank_of(raw[token], token);
            best = rank < previous ? LARGER(best, rank) : best;
        }
        previous = team_max(best, space);
        uint token = index_of(previous);
        if (MEMBER == 0) choice->top[place] = (Scored){token, raw[token] - model.best - normaliser};
    }
}
