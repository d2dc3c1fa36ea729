// From a router's logits to jobs for the matmul kernel.
#include "common/interleaved.h"
#include "common/reductions.h"
#include "common/window.h"

#define LOTS 16
#define LOT_LANES (WG_SIZE == 1 ? 1 : WG_SIZE / LOTS)

INLINE uint count_above(ulong rank, local const ulong *ranks, uint count) {
    uint above = 0;
    _Pragma("unroll 8") for (uint i = 0; i < count; i++) above += ranks[i] > rank;
    return above;
}

typedef struct {
    global const float *logits;  // if weights are their sigmoids
    local const float *values;   // by which the experts were chosen
    float logit_gain, highest;
} Scoring;

INLINE float weight_of(Scoring s, uint expert) {
    return s.logits ? sigmoid(s.logit_gain * s.logits[expert]) : exp(s.values[expert] - s.highest);
}

// Takes a row's `chosen` best experts, best first, and gives them their shares. Grid: (rows).
// By default those are a softmax over the chosen logits, with any `biases`. With `sigmoids` they are each logit's own
// sigmoid, which `normalises` divides by their sum, and the biases only sway the choice. Last come both gains.
// With `jobs`, each pair also becomes a job of its own, and they need no grouping.
// With `tallies`, each choice is counted.
WG_KERNEL void route(global uint *ids, global float *shares, global Job *jobs, global uint *tallies,
                     global const float *logits, global const float *biases, global const float *expert_gains,
                     global const uint *live, uint experts, uint chosen, uint stride, uint sigmoids, uint normalises,
                     float logit_gain, float share_gain) {
    local ulong tops[LOTS], candidates[MAX_EXPERTS];
    local float values[MAX_EXPERTS];
    local uint count;
    local ushort best[MAX_EXPERTS];  // in 32 bits, local memory would hold an A770 to half its threads
    bool idle = GRID(0) >= *live;
    await_inputs();
    if (idle) {
        if (jobs)
            for (uint place = LOCAL_ID; place < chosen; place += WG_SIZE)
                jobs[GRID(0) * chosen + place] = (Job){0};
        return;
    }
    logits += (ulong)GRID(0) * stride;
    _Pragma("unroll 4") for (uint e = LOCAL_ID; e < experts; e += WG_SIZE) values[e] = logit_gain * logits[e];
    if (sigmoids || biases) ROLLED for (uint e = LOCAL_ID; e < experts; e += WG_SIZE)
        values[e] = (sigmoids ? sigmoid(values[e]) : values[e]) + (biases ? biases[e] : 0);

    // The experts are dealt into lots. Only those as good as the `chosen`th best lot's best can be chosen.
    for (uint turn = 0; turn < LOTS * LOT_LANES / WG_SIZE; turn++) {
        uint lot = turn + LOCAL_ID / LOT_LANES;
        ulong top = 0;
        for (uint e = lot * LOT_LANES + LOCAL_ID % LOT_LANES; e < experts; e += LOTS * LOT_LANES)
            top = LARGER(top, rank_of(values[e], e));
        top = lanes_max(top, LOT_LANES);
        if (LOCAL_ID % LOT_LANES == 0) tops[lot] = top;
    }
    if (LOCAL_ID == 0) count = 0;
    wg_sync();
    ulong bar = 0;
    for (uint turn = 0; turn < LOTS / LOT_LANES; turn++) {
        ulong top = tops[turn + LOCAL_ID % LOT_LANES];
        bar = count_above(top, tops, LOTS) == chosen - 1 ? top : bar;
    }
    bar = lanes_max(bar, LOT_LANES);
    for (uint e = LOCAL_ID; e < experts; e += WG_SIZE)
        if (rank_of(values[e], e) >= bar) candidates[local_add(&count, 1)] = rank_of(values[e], e);
    wg_sync();

    for (uint i = LOCAL_ID; i < count; i += WG_SIZE)
        best[count_above(candidates[i], candidates, count)] = index_of(candidates[i]);
    wg_sync();

    Scoring scoring = {sigmoids ? logits : 0, values, logit_gain, values[best[0]]};
    float total = 0;
    for (uint first = 0; first < chosen; first += LOT_LANES) {
        uint place = first + LOCAL_ID % LOT_LANES;
        total += lanes_sum(place < chosen ? weight_of(scoring, best[place]) : 0, LOT_LANES);
    }
    total = normalises ? total + 1e-20f : 1;
    for (uint place = LOCAL_ID; place < chosen; place += WG_SIZE) {
        uint pair = GRID(0) * chosen + place, expert = best[place];
        ids[pair] = expert;
        shares[pair] = weight_of(scoring, expert) / total * share_gain * (expert_gains ? expert_gains[expert] : 1);
        if (jobs) jobs[pair] = (Job){expert, 1, {pair}};
        if (tallies) atomic_add(tallies + expert, 1);
    }
}

// Groups pairs by expert into `job_count` jobs, the unused ones empty. Grid: one work-group.
// The order of the experts, and within each, varies from run to run and changes no result.
// With `first_groups`, each job is also given room for its rows in an interleaved input.
WG_KERNEL void group(global Job *jobs, global uint *first_groups, global const uint *ids,
                     global const uint *live, uint experts, uint chosen, uint job_count, uint job_rows) {
    // A place is job * job_rows + a row in it. At first they count each expert's pairs.
    local uint places[MAX_EXPERTS], used, used_groups;
    uint pairs = *live * chosen, batch[IN_FLIGHT];
    for (uint e = LOCAL_ID; e < experts; e += WG_SIZE) places[e] = 0;
    if (LOCAL_ID == 0) used = used_groups = 0;
    wg_sync();
    ROLLED for (uint first = LOCAL_ID; first < pairs; first += IN_FLIGHT * WG_SIZE) {
        UNROLL for (uint i = 0; i < IN_FLIGHT; i++) batch[i] = ids[SMALLER(first + i * WG_SIZE, pairs - 1)];
        EACH(i, IN_FLIGHT, divide_up(pairs - first, WG_SIZE)) local_add(&places[batch[i]], 1);
    }
    wg_sync();
    for (uint e = LOCAL_ID; e < experts; e += WG_SIZE) {
        uint count = places[e], first = count ? local_add(&used, divide_up(count, job_rows)) : 0;
        places[e] = first * job_rows;
        for (uint done = 0; done < count; done += job_rows) {
            global Job *job = job_at(jobs, first + done / job_rows, job_rows);
            job->expert = e;
            job->count = SMALLER(count - done, job_rows);
            if (first_groups)
                first_groups[first + done / job_rows] = local_add(&used_groups, divide_up(job->count, GROUP_ROWS));
        }
    }
    wg_sync();
    for (uint j = used + LOCAL_ID; j < job_count; j += WG_SIZE) job_at(jobs, j, job_rows)->count = 0;
    ROLLED for (uint first = LOCAL_ID; first < pairs; first += IN_FLIGHT * WG_SIZE) {
        UNROLL for (uint i = 0; i < IN_FLIGHT; i++) batch[i] = ids[SMALLER(first + i * WG_SIZE, pairs - 1)];
        EACH(i, IN_FLIGHT, divide_up(pairs - first, WG_SIZE)) {
            uint place = local_add(&places[batch[i]], 1);
            job_at(jobs, place / job_rows, job_rows)->pairs[place % job_rows] = first + i * WG_SIZE;
        }
    }
}

EXPORT(UNGROUPED_SPARSENESS)
