// From a router's logits to jobs for the product kernel.
#define GPU_TEAM 64
#include "team.h"
#include "window.h"

#define MAX_EXPERTS 1024

// Takes a row's `chosen` best experts, best first, and a softmax over them. Grid: (rows).
// With `jobs`, each pair also becomes a job of its own, which saves grouping a lone row.
TEAM_KERNEL void route(global uint *ids, global float *shares, global Job *jobs, global const float *logits,
                       global const uint *live, uint experts, uint chosen, uint stride) {
    TEAM_SPACE(space);
    if (GRID(0) >= *live) return;
    logits += (ulong)GRID(0) * stride;
    uint first = GRID(0) * chosen;
    ulong previous = ~0ul;
    float top = 0, total = 0;
    for (uint pair = first; pair < first + chosen; pair++) {
        ulong best = 0;
        for (uint e = MEMBER; e < experts; e += TEAM) {
            ulong rank = rank_of(logits[e], e);
            best = rank < previous ? LARGER(best, rank) : best;
        }
        previous = team_max(best, space);
        if (MEMBER) continue;
        uint expert = index_of(previous);
        if (pair == first) top = logits[expert];
        ids[pair] = expert;
        total += shares[pair] = exp(logits[expert] - top);
        if (jobs) {
            jobs[pair] = (Job){expert, 1, {pair}};
        }
    }
    if (MEMBER == 0)
        for (uint pair = first; pair < first + chosen; pair++) shares[pair] /= total;
}

// Groups pairs by expert into `job_count` jobs, the unused ones empty. Grid: one team.
// The order within an expert varies from run to run, and changes no result.
TEAM_KERNEL void group(global Job *jobs, global const uint *ids, global const uint *live, uint experts,
                       uint chosen, uint job_count, uint job_rows) {
    local uint counts[MAX_EXPERTS], places[MAX_EXPERTS + 1];  // a place is job * job_rows + row in it
    uint pairs = *live * chosen;
    for (uint e = MEMBER; e < experts; e += TEAM) counts[e] = 0;
    team_sync();
    for (uint pair = MEMBER; pair < pairs; pair += TEAM) local_add(&counts[ids[pair]], 1);
    team_sync();
    if (MEMBER == 0) {
        places[0] = 0;
        for (uint e = 0; e < experts; e++)
            places[e + 1] = places[e] + divide_up(counts[e], job_rows) * job_rows;
    }
    team_sync();
    for (uint e = MEMBER; e < experts; e += TEAM) {
        for (uint done = 0; done < counts[e]; done += job_rows) {
            global Job *job = job_at(jobs, (places[e] + done) / job_rows, job_rows);
            job->expert = e;
            job->count = SMALLER(counts[e] - done, job_rows);
        }
    }
    for (uint j = places[experts] / job_rows + MEMBER; j < job_count; j += TEAM)
        job_at(jobs, j, job_rows)->count = 0;
    team_sync();
    for (uint pair = MEMBER; pair < pairs; pair += TEAM) {
        uint place = local_add(&places[ids[pair]], 1);
        job_at(jobs, place / job_rows, job_rows)->pairs[place % job_rows] = pair;
    }
}
