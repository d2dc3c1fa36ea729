// Moves what a model keeps about a sequence between its own storages and one record in host memory.
#include "common/device.h"

// Copies `words` for each of `count` records. On a side with places, record i has the place that those give. On one
// without, the records lie `record_words` apart. Grid: (work-groups for one, records).
WG_KERNEL void carry(global uint4 *target, global const uint4 *source, global const uint *target_places,
                     global const uint *source_places, global const uint *count, uint words, uint record_words) {
    if (GRID(1) >= *count) return;
    ulong packed = (ulong)GRID(1) * record_words;
    target += target_places ? (ulong)target_places[GRID(1)] * words : packed;
    source += source_places ? (ulong)source_places[GRID(1)] * words : packed;
    uint share = divide_up(words, GRID_SIZE(0)), end = SMALLER(words, (GRID(0) + 1) * share);
    for (uint i = GRID(0) * share + LOCAL_ID; i < end; i += WG_SIZE) target[i] = source[i];
}

// Zeroes `count` words. Grid: (any).
WG_KERNEL void clear(global uint *target, uint count) {
    for (uint i = GRID(0) * WG_SIZE + LOCAL_ID; i < count; i += GRID_SIZE(0) * WG_SIZE) target[i] = 0;
}
