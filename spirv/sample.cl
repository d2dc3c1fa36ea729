// Chooses tokens without sorting: temperature, then top-k, top-p and min-p, as transformers orders them.
//
// A token's gap is how far its logit lies below the best. Each filter narrows the largest gap
// allowed, keeping all ties at its edge, and a chunk whose best logit is beyond it is skipped.
#include "histogram.h"
#include "noise.h"

#define CHUNK_LANES (TEAM == 1 ? 1 : 16)
#define LANE_TOKENS (CHUNK / CHUNK_LANES)
#define MAX_LISTED 1024
#define MAX_NEAR 256
#define UNLISTED (MAX_LISTED + 1)
#define BINS 256
#define LIKELY_NUCLEUS 160  // chunks

typedef struct {
    Scored list[MAX_LISTED];  // tokens with their gaps, in no order
    uint near[MAX_NEAR];      // chunks
    uint listed, near_count;
    uint bins[BINS];
    Crossing crossing;
    ulong space[TEAM == 1 ? 1 : TEAM / 16];
} Desk;

typedef struct {
    global const float *logits;
    global const float *tops;  // of each chunk
    uint chunks;
    float best;
    uint listed;  // the length of a list that has every candidate, or UNLISTED
} Field;

// A GPU's member asks for several items before it waits for any. Past the last, that one repeats.
#define BATCH (TEAM == 1 ? 1 : 4)
#define EACH_BATCH(first, count) ROLLED for (uint first = 0; first < (count); first += BATCH * TEAM)
#define EACH_ITEM(j, item, first, count)                                                           \
    UNROLL for (uint j = 0, item; item = SMALLER(first + j * TEAM + MEMBER, (count) - 1), j < BATCH; j++)
#define REPEATED(j, first, count) (first + j * TEAM + MEMBER >= (count))

// Runs the statement for the tokens whose `gap` is within the limit.
#define FOR_CANDIDATES(field, limit, ...)                                                          \
    if (field.listed != UNLISTED) {                                                                \
        ROLLED for (uint place = MEMBER; place < field.listed; place += TEAM) {                    \
            __attribute__((unused)) uint token = desk->list[place].token;                          \
            float gap = desk->list[place].value;                                                   \
            if (gap <= (limit)) __VA_ARGS__;                                                       \
        }                                                                                          \
    } else {                                                                                       \
        ROLLED for (uint chunk = MEMBER / CHUNK_LANES; chunk < field.chunks; chunk += TEAM / CHUNK_LANES) \
            if (field.best - field.tops[chunk] <= (limit))                                         \
                ROLLED for (uint step = 0; step < LANE_TOKENS; step++) {                           \
                    uint token = chunk * CHUNK + MEMBER % CHUNK_LANES * LANE_TOKENS + step;        \
                    float gap = field.best - field.logits[token];                                  \
                    if (gap <= (limit)) __VA_ARGS__;                                               \
                }                                                                                  \
    }

INLINE Field survey(global const float *logits, global const float *tops, uint chunks, local Desk *desk) {
    float best = -FLT_MAX;
    EACH_BATCH(first, chunks) EACH_ITEM(j, chunk, first, chunks) best = LARGER(tops[chunk], best);
    return (Field){logits, tops, chunks, team_max(best, desk->space), UNLISTED};
}

// The sum of exp(-gap * coldness) over all tokens, from that of each chunk.
INLINE float whole_mass(Field field, global const float *masses, float coldness, local Desk *desk) {
    float mass = 0;
    EACH_BATCH(first, field.chunks) EACH_ITEM(j, chunk, first, field.chunks) {
        float part = masses[chunk] * exp((field.tops[chunk] - field.best) * coldness);
        mass += REPEATED(j, first, field.chunks) ? 0 : part;
    }
    return team_sum(mass, desk->space);
}

// Lists the tokens within the limit if they are few, which spares the later passes the vocabulary.
INLINE uint shortlist(Field field, float limit, local Desk *desk) {
    team_sync();
    if (MEMBER == 0) desk->listed = desk->near_count = 0;
    team_sync();
    ROLLED for (uint chunk = MEMBER; chunk < field.chunks; chunk += TEAM)
        if (field.best - field.tops[chunk] <= limit) {
            uint place = local_add(&desk->near_count, 1);
            if (place < MAX_NEAR) desk->near[place] = chunk;
        }
    team_sync();
    uint near = desk->near_count, vecs = near <= MAX_NEAR ? near * (CHUNK / VEC) : 0;
    EACH_BATCH(first, vecs) {
        Vec gaps[BATCH];
#define NEAR_VEC(i) (desk->near[i / (CHUNK / VEC)] * (CHUNK / VEC) + i % (CHUNK / VEC))
        EACH_ITEM(j, i, first, vecs) gaps[j] = field.best - CONST_VECS(field.logits)[NEAR_VEC(i)];
        EACH_ITEM(j, i, first, vecs) UNROLL for (uint part = 0; part < VEC; part++)
            if (gaps[j][part] <= limit && !REPEATED(j, first, vecs)) {
                uint place = local_add(&desk->listed, 1);
                if (place >= MAX_LISTED) continue;
                desk->list[place].token = NEAR_VEC(i) * VEC + part;
                desk->list[place].value = gaps[j][part];
            }
    }
    team_sync();
    return vecs ? SMALLER(desk->listed, UNLISTED) : UNLISTED;
}

typedef enum { CHUNKS, TOKENS, MASS } Measure;

// The smallest gap, up to `limit`, within which the measure reaches `wanted`; for chunks, a little more.
// Gaps are not negative, so their bits order as they do, and it is found a byte at a time. Mass is counted
// in integers, as unit * exp(-gap * coldness), so that the order of the additions cannot matter.
INLINE float narrow(Field field, float limit, Measure measure, uint wanted, float coldness, float unit,
                    local Desk *desk) {
    uint low = 0;
    ROLLED for (int shift = 24; shift >= (measure == CHUNKS ? 16 : 0); shift -= 8) {
        clear_bins(desk->bins, BINS);
#define COUNT(amount) if (as_uint(gap) >= low) local_add(desk->bins + (as_uint(gap) >> shift & 255), amount)
        if (measure == CHUNKS) {
            ROLLED for (uint chunk = MEMBER; chunk < field.chunks; chunk += TEAM) {
                float gap = field.best - field.tops[chunk];
                if (gap <= limit) COUNT(1);
            }
        } else {
            FOR_CANDIDATES(field, limit,
                           COUNT(measure == TOKENS ? 1 : (uint)(unit * exp(-gap * coldness) + 0.5f)))
        }
        Crossing found = find_crossing(desk->bins, BINS, wanted, &desk->crossing, desk->space);
        wanted = found.wanted;
        low |= found.bin << shift;
        limit = as_float(SMALLER(as_uint(limit), low | (1u << shift) - 1));
    }
    return limit;
}

INLINE uint first_best(Field field, local Desk *desk) {
    ulong winner = rank_of(-INFINITY, 0);
    FOR_CANDIDATES(field, 0, winner = LARGER(winner, rank_of(0, token)))
    return index_of(team_max(winner, desk->space));
}

// The race among the winners of the chunks.
INLINE uint final_heat(Field field, global const uint *winners, global const Pick *pick, local Desk *desk) {
    ulong winner = rank_of(-INFINITY, 0);
    uint2 key = noise_key(pick);
    bool cold = greedy(pick);
    float coldness = 1 / pick->temperature;
    EACH_BATCH(first, field.chunks) EACH_ITEM(j, chunk, first, field.chunks) {
        uint token = winners[chunk];
        float gap = field.best - field.logits[token];
        ulong rank = rank_of(cold ? -gap : race_score(gap, coldness, uniform_noise(key, token)), token);
        winner = gap <= FLT_MAX ? LARGER(winner, rank) : winner;
    }
    return index_of(team_max(winner, desk->space));
}

INLINE uint filtered_draw(Field field, global const float *masses, global const Pick *pick,
                          local Desk *desk) {
    float coldness = 1 / pick->temperature, limit = SMALLER(REACH * pick->temperature, FLT_MAX);
    float edge = pick->min_p > 0 ? fabs(log(pick->min_p)) * pick->temperature : FLT_MAX;
    if (pick->top_p >= 1) limit = SMALLER(limit, edge);  // only top-p weighs the tokens beyond it
    // k chunks hold at least k tokens, which spares most chunks the second search. Top-p alone tries the
    // best few, since a model's mass usually lies there.
    uint few = pick->top_k ? pick->top_k : pick->top_p < 1 ? LIKELY_NUCLEUS : 0;
    float whole_limit = limit;
    if (few) limit = narrow(field, limit, CHUNKS, few, 0, 0, desk);
    field.listed = shortlist(field, limit, desk);
    if (pick->top_k) limit = narrow(field, limit, TOKENS, pick->top_k, 0, 0, desk);
    if (pick->top_p < 1) {
        ulong mass = 0;
        FOR_CANDIDATES(field, limit, mass += (ulong)(0x1p40f * exp(-gap * coldness)))
        float within = 0x1p-40f * team_sum(mass, desk->space);
        float total = pick->top_k ? within : whole_mass(field, masses, coldness, desk);
        if (!pick->top_k && within < 1.001f * pick->top_p * total) {
            limit = whole_limit;
            field.listed = UNLISTED;
        }
        uint wanted = pick->top_p * 0x1p31f;
        limit = narrow(field, limit, MASS, LARGER(wanted, 1), coldness, 0x1p31f / total, desk);
    }
    limit = SMALLER(limit, edge);

    ulong winner = rank_of(-INFINITY, 0);
    uint2 key = noise_key(pick);
    float bar = INFINITY;  // a little above this member's smallest noise / probability so far
    FOR_CANDIDATES(field, limit, {
        float u = uniform_noise(key, token);
        if (u * (1 + gap * coldness) <= bar) {  // a lower bound, which spares the logarithms
            float score = race_score(gap, coldness, u), ratio = 1.01f * exp(-score);
            winner = LARGER(winner, rank_of(score, token));
            bar = SMALLER(bar, ratio);
        }
    })
    return index_of(team_max(winner, desk->space));
}

// Grid: (picks).
TEAM_KERNEL void choose(global Choice *restrict choices, global const float *restrict raw,
                        global const float *restrict adjusted, global const float *restrict summaries,
                        global const Pick *restrict picks, global const uint *restrict live, uint chunks) {
    local Desk own;
    local Desk *desk = &own;
    if (GRID(0) >= *live) return;
    global const Pick *pick = picks + GRID(0);
    global Choice *choice = choices + GRID(0);
    raw += GRID(0) * chunks * CHUNK;
    adjusted += GRID(0) * chunks * CHUNK;
    summaries += GRID(0) * SUMMARIES * chunks;

    // One NaN or infinity among the logits makes the normaliser NaN, which the host reports.
    Field model = survey(raw, summaries + RAW_TOP * chunks, chunks, desk);
    float normaliser = log(whole_mass(model, summaries + RAW_MASS * chunks, 1, desk));

    uint chosen = pick->forced;
    if (chosen == NO_TOKEN) {
        Field field = survey(adjusted, summaries + ADJUSTED_TOP * chunks, chunks, desk);
        if (filtered(pick)) chosen = filtered_draw(field, summaries + TEMPERED_MASS * chunks, pick, desk);
        else if (TEAM == 1 & greedy(pick)) chosen = first_best(field, desk);
        else chosen = final_heat(field, (global const uint *)summaries + WINNER * chunks, pick, desk);
    }
    if (MEMBER == 0) choice->chosen = (Scored){chosen, raw[chosen] - model.best - normaliser};

    if (!pick->top_count) return;
    float limit = narrow(model, FLT_MAX, CHUNKS, pick->top_count, 0, 0, desk);
    model.listed = shortlist(model, limit, desk);
    ulong previous = ~0ul;
    for (uint number = 0; number < pick->top_count; number++) {
        ulong best = rank_of(-INFINITY, 0);
        FOR_CANDIDATES(model, limit, {
            ulong rank = rank_of(raw[token], token);
            best = rank < previous ? LARGER(best, rank) : best;
        })
        previous = team_max(best, desk->space);
        uint token = index_of(previous);
        if (MEMBER == 0) choice->top[number] = (Scored){token, raw[token] - model.best - normaliser};
    }
}
