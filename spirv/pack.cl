// Rearranges rows as a GGUF holds them into tiles (see weights.h).
#include "device.h"

#define TILE 16

enum { LONE_LAST = 1, TWO_BIT_RUNS = 2, WIDE = 4 };  // strata/ops/catalogue.py says which types have these

#ifdef CPU
typedef uint16 Words;
#else
typedef uint Words;
#endif

// Exchanges the bits of `mask` with those `distance` above them.
INLINE Words swap_bits(Words w, uint mask, uint distance) {
    Words differing = (w ^ w >> distance) & mask;
    return w ^ differing ^ differing << distance;
}

// Runs of two bits are transposed 4 x 4, after which a shift and a mask give four neighbours as bytes.
INLINE Words in_order(Words w, uint quirks) {
    return quirks & TWO_BIT_RUNS ? swap_bits(swap_bits(w, 0x00cc00cc, 6), 0x0000f0f0, 12) : w;
}

#ifdef CPU
#include "pack_cpu.h"
#endif

// Sizes count 16-bit units, the alignment of a block in the file. A block of odd size has a lone
// fp16 field, at its start or, with LONE_LAST, at its end. Rows past `rows` become zeros.
INLINE void pack_tile(global ushort *restrict packed, global const ushort *restrict source, uint rows,
                      uint blocks, uint block_size, uint quirks) {
    uint lone = block_size % 2;
    ulong tile_start = (ulong)GRID(0) * TILE * blocks * block_size;
    global ushort *lones = packed + tile_start;
    global uint *interleaved = (global uint *)(lones + lone * blocks * TILE);
#ifdef CPU
    pack_lines(lones, (global LooseLine *)interleaved, source + tile_start, rows - GRID(0) * TILE, blocks,
               block_size, quirks);
#else
    uint words = block_size / 2, lone_last = quirks & LONE_LAST;
    for (uint item = MEMBER; item < blocks * TILE; item += TEAM) {
        uint block = item / TILE, row = item % TILE;
        bool present = GRID(0) * TILE + row < rows;
        global const ushort *in = source + tile_start + (present ? row * blocks + block : 0) * block_size;
        uint keep = present ? ~0u : 0;
        if (lone) lones[item] = in[lone_last ? block_size - 1 : 0] & keep;
        in += lone && !lone_last;
        global uint *out = interleaved + block * words * TILE;
        uint wide = quirks & WIDE ? words / 4 * 4 : 0;
        for (uint i = 0; i < words; i++) {
            uint w = (in[2 * i] | (uint)in[2 * i + 1] << 16) & keep;
            out[i < wide ? (i / 4 * TILE + row) * 4 + i % 4 : i * TILE + row] = in_order(w, quirks);
        }
    }
#endif
}

// Grid: (tiles).
TEAM_KERNEL void pack(global ushort *restrict packed, global const ushort *restrict source, uint rows,
                      uint blocks, uint block_size, uint quirks) {
    pack_tile(packed, source, rows, blocks, block_size, quirks);
}

// Matrices of one shape. A job is the address to pack to, and an offset in `source`. Grid: (tiles, jobs).
TEAM_KERNEL void pack_many(global const uchar *restrict source, global const ulong *restrict jobs, uint rows,
                           uint blocks, uint block_size, uint quirks) {
    global const ushort *from = (global const ushort *)(source + jobs[2 * GRID(1) + 1]);
    pack_tile((global ushort *)jobs[2 * GRID(1)], from, rows, blocks, block_size, quirks);
}
