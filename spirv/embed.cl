// output[row] = gain * the matrix's row for its token. Grid: (rows).
#define GPU_TEAM 64
#include "weights.h"
#include "window.h"

TEAM_KERNEL void embed(global float *output, global const uchar *matrix, global const Row *rows,
                       global const uint *live, uint blocks, float gain) {
    if (GRID(0) >= *live) return;
    uint token = rows[GRID(0)].token, spans = blocks * BLOCK_SPANS;
    global const uchar *tile = tile_of(matrix, token / TILE, blocks);
    for (uint span = MEMBER; span < spans; span += TEAM) {
        Block block = block_of(tile, blocks, span / BLOCK_SPANS, token % TILE);
        global float *out = output + ((ulong)GRID(0) * spans + span) * 32;
        float4 weights[8];
        decode_to_floats(weights, block, span % BLOCK_SPANS);
        EACH_WORD(i) ((global float4 *)out)[i] = gain * weights[i];
    }
}
