// Looks up token embeddings: output[row] = gain * the matrix's row for its token. Grid: (rows).
// An image's row is images[row] instead, as it is.
#define GPU_WG_SIZE 128  // with fewer, the largest codebooks would hold an A770 to half its threads
#include "weights.h"
#include "common/window.h"

WG_KERNEL void embed(global float *output, global const uchar *matrix, global const Row *rows,
                     global const float *images, global const uint *live, uint blocks, float gain) {
    local CodebookCopy copy;
    if (GRID(0) >= *live) return;
    if (rows[GRID(0)].image) {
        ulong vecs = blocks * BLOCK_SUBBLOCKS * 32 / VEC;
        ROLLED for (uint i = LOCAL_ID; i < vecs; i += WG_SIZE)
            AS_VECS(output)[GRID(0) * vecs + i] = CONST_VECS(images)[GRID(0) * vecs + i];
        return;
    }
    Codebook codebook = load_codebook(copy);
    await_codebook();
    uint token = rows[GRID(0)].token, subblocks = blocks * BLOCK_SUBBLOCKS;
    global const uchar *tile = tile_of(matrix, token / TILE, blocks);
    for (uint subblock = LOCAL_ID; subblock < subblocks; subblock += WG_SIZE) {
        Block block = block_of(tile, blocks, subblock / BLOCK_SUBBLOCKS, token % TILE);
        global float *out = output + ((ulong)GRID(0) * subblocks + subblock) * 32;
        float4 weights[8];
        decode_to_floats(weights, block, subblock % BLOCK_SUBBLOCKS, codebook);
        EACH_WORD(i) ((global float4 *)out)[i] = gain * weights[i];
    }
}
