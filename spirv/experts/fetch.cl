// Brings the experts that a decode window chose from the mirror, which is mapped host memory, or else the
// results that the CPU has computed from them.
// Tables have an entry for each expert of the layer. Only those of the chosen are written, and read.
#include "common/window.h"

// The low bits of an address.
#define IN_MIRROR 1ul
#define HAS_HOME 2ul   // an empty slot on the card awaits this expert, which keeps it once it is fetched

#define REPEATED 1ul   // the source of a pair whose expert an earlier pair has
#define LOADS 4

// Where a pair's expert lies, unless an earlier pair has it. An awaited one is in the mirror too.
enum { ON_DEVICE, AWAITED, MIRRORED, ABSENT, REPEAT };

INLINE uint first_pair_with(global const uint *ids, uint pair) {
    uint first = pair;
    ROLLED for (uint other = pair; other--;) first = ids[other] == ids[pair] ? other : first;
    return first;
}

// Sorts the chosen experts by who computes them. Grid: one work-group.
//
// `hits` gets the addresses of the experts on the device, and 0 for the rest. `sources` gets the address in
// the mirror that each pair must fetch, or 0. Of n experts in the mirror the first `link_counts[n]` are
// fetched, or all if that is null. Those with a home come first, and one of them is fetched in any case, or a
// slow link would never change what the card holds. The CPU gets the others' addresses in `cpu_addresses`, and
// `on_cpu` marks their pairs. Unless `counts` is null, the host gets a MissCounts there (see
// strata/ops/fetch.py), and the ids in `told_ids`.
WG_KERNEL void locate(global ulong *hits, global ulong *sources, global ulong *cpu_addresses,
                      global uint *on_cpu, global uint4 *counts, global uint *told_ids,
                      global const ulong *addresses, global const uint *link_counts, global const uint *ids,
                      global const uint *live, uint chosen) {
    local uchar places[JOB_ROWS * MAX_EXPERTS];
    uint pairs = *live * chosen;
    ROLLED for (uint pair = LOCAL_ID; pair < pairs; pair += WG_SIZE) {
        ulong address = sources[pair] = addresses[ids[pair]];
        uint place = address & HAS_HOME ? AWAITED : address & IN_MIRROR ? MIRRORED : address ? ON_DEVICE : ABSENT;
        places[pair] = first_pair_with(ids, pair) < pair ? REPEAT : place;
    }
    wg_sync();
    ROLLED for (uint pair = LOCAL_ID; pair < pairs; pair += WG_SIZE) {
        uint expert = ids[pair], first = first_pair_with(ids, pair);
        uint on_device = 0, awaited = 0, mirrored = 0, absent = 0, before = 0, own = places[first];
        ROLLED for (uint other = 0; other < pairs; other++) {
            uint place = places[other];
            if (place == ON_DEVICE) on_device++;
            if (place == AWAITED) awaited++;
            if (place == AWAITED || place == MIRRORED) mirrored++;
            if (place == ABSENT) absent++;
            if (place == own && other < first) before++;
        }
        if (own == MIRRORED) before += awaited;
        uint fetched = link_counts ? link_counts[mirrored] : mirrored;
        if (awaited && !fetched) fetched = 1;
        bool is_mirrored = own == AWAITED || own == MIRRORED, is_fetched = is_mirrored && before < fetched;
        ulong source = sources[pair] & ~IN_MIRROR, address = source & ~HAS_HOME;
        sources[pair] = first < pair ? REPEATED : is_fetched ? source : 0;
        if (first == pair) hits[expert] = is_mirrored ? 0 : address;
        if (link_counts) {
            on_cpu[pair] = is_mirrored && !is_fetched;
            if (first == pair) cpu_addresses[expert] = is_mirrored && !is_fetched ? address : 0;
        }
        if (counts) {
            told_ids[pair] = expert;
            if (pair == 0) *counts = (uint4)(on_device, fetched, mirrored - fetched, absent);
        }
    }
}

// Copies each source to its pair's slot in `spare_slots`, or else to the slot that `homes` names, which then
// becomes the expert's entry in `addresses`. `misses` gets the copies' addresses, and `slots` gets them and
// the hits'. Grid: (work-groups for one expert, pairs).
WG_KERNEL void fetch(global uint4 *spare_slots, global ulong *misses, global ulong *slots,
                     global ulong *addresses, global const ulong *homes, global const ulong *hits,
                     global const ulong *sources, global const uint *ids, global const uint *live, uint chosen,
                     uint slot_bytes) {
    uint pair = GRID(1), count = slot_bytes / sizeof(uint4), stride = GRID_SIZE(0) * WG_SIZE;
    if (pair >= *live * chosen) return;
    ulong source = sources[pair];
    if (source == REPEATED) return;
    uint expert = ids[pair];
    ulong home = source & HAS_HOME ? homes[expert] : 0;
    global uint4 *slot = home ? (global uint4 *)home : spare_slots + (ulong)pair * count;
    if (GRID(0) + LOCAL_ID == 0) {
        if (home) addresses[expert] = home;
        misses[expert] = source ? (ulong)slot : 0;
        slots[expert] = source ? (ulong)slot : hits[expert];
    }
    if (!source) return;
    global const uint4 *from = (global const uint4 *)(source & ~HAS_HOME);
    // A CPU's work-groups take a stretch each. A card's take turns, so that their loads are neighbours.
    uint share = divide_up(count, GRID_SIZE(0)), step = WG_SIZE == 1 ? 1 : stride;
    uint start = WG_SIZE == 1 ? GRID(0) * share : GRID(0) * WG_SIZE + LOCAL_ID;
    uint end = WG_SIZE == 1 ? SMALLER(count, start + share) : count;
    ROLLED for (uint first = start; first < end; first += LOADS * step) {
        uint4 loaded[LOADS];
        UNROLL for (uint i = 0; i < LOADS; i++) if (first + i * step < end) loaded[i] = from[first + i * step];
        UNROLL for (uint i = 0; i < LOADS; i++) if (first + i * step < end) slot[first + i * step] = loaded[i];
    }
}

// Copies the rows of the pairs that were `on_cpu`. Grid: (pairs).
WG_KERNEL void collect(global uint4 *results, global const uint4 *source, global const uint *on_cpu,
                       global const uint *live, uint chosen, uint row_bytes) {
    uint pair = GRID(0), count = row_bytes / sizeof(uint4);
    if (pair >= *live * chosen || !on_cpu[pair]) return;
    ROLLED for (uint i = LOCAL_ID; i < count; i += WG_SIZE) results[pair * count + i] = source[pair * count + i];
}

EXPORT(IN_MIRROR)
EXPORT(HAS_HOME)
EXPORT(REPEATED)
