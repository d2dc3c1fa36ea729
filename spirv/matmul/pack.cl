// Rearranges rows as a GGUF holds them into tiles (see weights.h).
#include "common/device.h"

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

// Where a row's word `i` lies in a block of a tile, whose first `wide` words go in fours.
INLINE uint word_at(uint i, uint row, uint wide) { return i < wide ? (i / 4 * TILE + row) * 4 + i % 4 : i * TILE + row; }

#ifdef CPU
// A tile's packing on the CPU, a line of 16 words at a time.

typedef uint LooseWord __attribute__((aligned(2)));
typedef uint4 LooseFour __attribute__((aligned(2)));
typedef uint16 LooseLine __attribute__((aligned(32)));

INLINE uint4 masked_four(global const ushort *in, uint *starts, uint *keep, uint row) {
    return *(global const LooseFour *)(in + starts[row]) & keep[row];
}

// Four words of each of the four rows from `row` on.
INLINE Words line_of(global const ushort *in, uint *starts, uint *keep, uint row, uint quirks) {
    Words words = (Words)(masked_four(in, starts, keep, row), masked_four(in, starts, keep, row + 1),
                          masked_four(in, starts, keep, row + 2), masked_four(in, starts, keep, row + 3));
    return in_order(words, quirks);
}

// `rows` are those present. The others read the first again, and are masked.
INLINE void pack_lines(global ushort *lones, global LooseLine *lines, global const ushort *source, uint rows,
                       uint blocks, uint block_size, uint quirks) {
    uint words = block_size / 2, lone = block_size % 2, lone_last = quirks & LONE_LAST;
    uint starts[TILE], keep[TILE];
    UNROLL for (uint row = 0; row < TILE; row++) {
        starts[row] = row < rows ? row * blocks * block_size : 0;
        keep[row] = row < rows ? ~0u : 0;
    }
    ROLLED for (uint block = 0; block < blocks; block++, source += block_size, lones += TILE) {
        global const ushort *field = source + (lone_last ? block_size - 1 : 0);
        global const ushort *in = source + (lone && !lone_last);
        if (lone) UNROLL for (uint row = 0; row < TILE; row++) lones[row] = field[starts[row]] & keep[row];
        ROLLED for (uint four = 0; four < words / 4; four++, in += 8, lines += 4) {
            Words a = line_of(in, starts, keep, 0, quirks), b = line_of(in, starts, keep, 4, quirks);
            Words c = line_of(in, starts, keep, 8, quirks), d = line_of(in, starts, keep, 12, quirks);
            if (quirks & WIDE) {
                lines[0] = a, lines[1] = b, lines[2] = c, lines[3] = d;
            } else {
                lines[0] = (Words)(a.s048c, b.s048c, c.s048c, d.s048c);
                lines[1] = (Words)(a.s159d, b.s159d, c.s159d, d.s159d);
                lines[2] = (Words)(a.s26ae, b.s26ae, c.s26ae, d.s26ae);
                lines[3] = (Words)(a.s37bf, b.s37bf, c.s37bf, d.s37bf);
            }
        }
        ROLLED for (uint i = 0; i < words % 4; i++, in += 2, lines++) {
            Words line;
            UNROLL for (uint row = 0; row < TILE; row++)
                line[row] = *(global const LooseWord *)(in + starts[row]) & keep[row];
            *lines = in_order(line, quirks);
        }
    }
}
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
    for (uint item = LOCAL_ID; item < blocks * TILE; item += WG_SIZE) {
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
            out[word_at(i, row, wide)] = in_order(w, quirks);
        }
    }
#endif
}

// Packs one matrix. Grid: (tiles).
WG_KERNEL void pack(global ushort *restrict packed, global const ushort *restrict source, uint rows,
                    uint blocks, uint block_size, uint quirks) {
    pack_tile(packed, source, rows, blocks, block_size, quirks);
}

// Packs several matrices of one shape. A job is the address to pack to, and an offset in `source`.
// Grid: (tiles, jobs).
WG_KERNEL void pack_many(global const uchar *restrict source, global const ulong *restrict jobs, uint rows,
                         uint blocks, uint block_size, uint quirks) {
    global const ushort *from = (global const ushort *)(source + jobs[2 * GRID(1) + 1]);
    pack_tile((global ushort *)jobs[2 * GRID(1)], from, rows, blocks, block_size, quirks);
}

// `pack_many` for float weights whose rows end within a block, which is filled up with zeros. A row of the source
// has `row_size` units.
WG_KERNEL void pack_ragged(global const uchar *restrict source, global const ulong *restrict jobs, uint rows,
                           uint blocks, uint block_size, uint quirks, uint row_size) {
    global const ushort *from = (global const ushort *)(source + jobs[2 * GRID(1) + 1]);
    uint words = block_size / 2, wide = quirks & WIDE ? words : 0;
    global uint *out = (global uint *)jobs[2 * GRID(1)] + (ulong)GRID(0) * TILE * blocks * words;
    ROLLED for (uint row = 0; row < TILE; row++) {
        uint number = GRID(0) * TILE + row, present = number < rows ? row_size : 0;
        global const ushort *in = from + (ulong)number * row_size;
        ROLLED for (uint word = LOCAL_ID; word < blocks * words; word += WG_SIZE) {
            uint low = 2 * word < present ? in[2 * word] : 0, high = 2 * word + 1 < present ? in[2 * word + 1] : 0;
            out[word / words * words * TILE + word_at(word % words, row, wide)] = low | high << 16;
        }
    }
}

// Makes a packed matrix of those rows of another that `ids` names, TILE for each tile. Grid: (tiles).
WG_KERNEL void pick_rows(global ushort *restrict picked, global const ushort *restrict matrix,
                         global const uint *restrict ids, uint blocks, uint block_size, uint quirks) {
    uint lones = block_size % 2 * blocks * TILE, words = block_size / 2, wide = quirks & WIDE ? words / 4 * 4 : 0;
    ulong tile_size = TILE * blocks * block_size;
    global ushort *target = picked + GRID(0) * tile_size;
    ROLLED for (uint item = LOCAL_ID; item < blocks * TILE; item += WG_SIZE) {
        uint block = item / TILE, row = item % TILE, id = ids[GRID(0) * TILE + row];
        global const ushort *source = matrix + id / TILE * tile_size;
        if (lones) target[item] = source[block * TILE + id % TILE];
        global uint *out = (global uint *)(target + lones) + block * words * TILE;
        global const uint *in = (global const uint *)(source + lones) + block * words * TILE;
        ROLLED for (uint i = 0; i < words; i++) out[word_at(i, row, wide)] = in[word_at(i, id % TILE, wide)];
    }
}

EXPORT(TILE)
EXPORT(LONE_LAST)
EXPORT(TWO_BIT_RUNS)
EXPORT(WIDE)
