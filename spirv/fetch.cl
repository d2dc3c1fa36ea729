// Brings the experts that a decode window chose from the mirror, which is mapped host memory, or else the
// results that the CPU has computed from them.
// Tables have an entry for each expert of the layer. Only those of the chosen are written, and read.
#include "device.h"

#define IN_MIRROR 1ul  // the low bit of a place
#define REPEATED 1ul   // the source of a pair whose expert an earlier pair has
#define LOADS 4

// `hits` gets the addresses of the experts on the device, and 0 for the rest. `sources` gets the address in
// the mirror that each pair must fetch, or 0. Grid: one team.
TEAM_KERNEL void locate(global ulong *hits, global ulong *sources, global const ulong *places,
                        global const uint *ids, global const uint *live, uint chosen) {
    ROLLED for (uint pair = MEMBER; pair < *live * chosen; pair += TEAM) {
        uint expert = ids[pair], earlier = 0;
        ulong place = places[expert];
        ROLLED for (uint other = 0; other < pair; other++) earlier += ids[other] == expert;
        sources[pair] = earlier ? REPEATED : place & IN_MIRROR ? place - IN_MIRROR : 0;
        if (!earlier) hits[expert] = place & IN_MIRROR ? 0 : place;
    }
}

// Copies each source to its pair's slot in `staging`. `misses` gets those addresses, and `slots` gets
// them and the hits'. Grid: (teams for one expert, pairs).
TEAM_KERNEL void fetch(global uint4 *staging, global ulong *misses, global ulong *slots, global const ulong *hits,
                       global const ulong *sources, global const uint *ids, global const uint *live, uint chosen,
                       uint slot_bytes) {
    uint pair = GRID(1), count = slot_bytes / sizeof(uint4), stride = GRID_SIZE(0) * TEAM;
    if (pair >= *live * chosen) return;
    ulong source = sources[pair];
    if (source == REPEATED) return;
    global uint4 *slot = staging + (ulong)pair * count;
    if (GRID(0) + MEMBER == 0) {
        uint expert = ids[pair];
        misses[expert] = source ? (ulong)slot : 0;
        slots[expert] = source ? (ulong)slot : hits[expert];
    }
    if (!source) return;
    global const uint4 *from = (global const uint4 *)source;
    // A CPU's teams take a stretch each. A card's take turns, so that their loads are neighbours.
    uint share = divide_up(count, GRID_SIZE(0)), step = TEAM == 1 ? 1 : stride;
    uint start = TEAM == 1 ? GRID(0) * share : GRID(0) * TEAM + MEMBER;
    uint end = TEAM == 1 ? SMALLER(count, start + share) : count;
    ROLLED for (uint first = start; first < end; first += LOADS * step) {
        uint4 loaded[LOADS];
        UNROLL for (uint i = 0; i < LOADS; i++) if (first + i * step < end) loaded[i] = from[first + i * step];
        UNROLL for (uint i = 0; i < LOADS; i++) if (first + i * step < end) slot[first + i * step] = loaded[i];
    }
}

// Copies the rows of the pairs that the CPU has `computed`. Grid: (pairs).
TEAM_KERNEL void collect(global uint4 *results, global const uint4 *from, global const uint *computed,
                         global const uint *live, uint chosen, uint row_bytes) {
    uint pair = GRID(0), count = row_bytes / sizeof(uint4);
    if (pair >= *live * chosen || !computed[pair]) return;
    ROLLED for (uint i = MEMBER; i < count; i += TEAM) results[pair * count + i] = from[pair * count + i];
}
