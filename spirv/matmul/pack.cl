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

typedef ushort LooseHalf __attribute__((aligned(1)));
typedef uint LooseWord __attribute__((aligned(1)));
typedef uint4 LooseFour __attribute__((aligned(1)));
typedef uint16 LooseLine __attribute__((aligned(16)));

INLINE uint4 masked_four(global const uchar *in, uint *starts, uint *keep, uint row) {
    return *(global const LooseFour *)(in + starts[row]) & keep[row];
}

// Four words of each of the four rows from `row` on.
INLINE Words line_of(global const uchar *in, uint *starts, uint *keep, uint row, uint quirks) {
    Words words = (Words)(masked_four(in, starts, keep, row), masked_four(in, starts, keep, row + 1),
                          masked_four(in, starts, keep, row + 2), masked_four(in, starts, keep, row + 3));
    return in_order(words, quirks);
}

// `rows` are those present. The others read the first again, and are masked.
INLINE void pack_lines(global uchar *lones, global LooseLine *lines, global const uchar *source, uint rows,
                       uint blocks, uint block_bytes, uint quirks) {
    uint words = block_bytes / 4, lone = block_bytes % 4, lone_last = quirks & LONE_LAST;
    uint starts[TILE], keep[TILE];
    UNROLL for (uint row = 0; row < TILE; row++) {
        starts[row] = row < rows ? row * blocks * block_bytes : 0;
        keep[row] = row < rows ? ~0u : 0;
    }
    ROLLED for (uint block = 0; block < blocks; block++, source += block_bytes, lones += TILE * lone) {
        global const uchar *field = source + (lone_last ? 4 * words : 0), *in = source + (lone_last ? 0 : lone);
        if (lone == 1) UNROLL for (uint row = 0; row < TILE; row++) lones[row] = field[starts[row]] & keep[row];
        if (lone == 2) UNROLL for (uint row = 0; row < TILE; row++)
            ((global ushort *)lones)[row] = *(global const LooseHalf *)(field + starts[row]) & keep[row];
        ROLLED for (uint four = 0; four < words / 4; four++, in += 16, lines += 4) {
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
        ROLLED for (uint i = 0; i < words % 4; i++, in += 4, lines++) {
            Words line;
            UNROLL for (uint row = 0; row < TILE; row++)
                line[row] = *(global const LooseWord *)(in + starts[row]) & keep[row];
            *lines = in_order(line, quirks);
        }
    }
}
#else
// Word `i` of a block in the file, which is aligned to two bytes unless its size is `odd`.
INLINE uint file_word(global const uchar *in, uint i, bool odd) {
    if (odd) return as_uint((uchar4)(in[4 * i], in[4 * i + 1], in[4 * i + 2], in[4 * i + 3]));
    return ((global const ushort *)in)[2 * i] | (uint)((global const ushort *)in)[2 * i + 1] << 16;
}
#endif

// Copies a lone field of so many bytes to entry `at`. `keep` masks it.
INLINE void put_lone(global uchar *lones, uint at, global const uchar *field, uint nbytes, uint keep) {
    if (nbytes == 1) lones[at] = *field & keep;
    if (nbytes == 2) ((global ushort *)lones)[at] = *(global const ushort *)field & keep;
}

// What a block has beyond whole words is a lone field, at its start or, with LONE_LAST, at its end. Rows past `rows`
// become zeros.
INLINE void pack_tile(global uchar *restrict packed, global const uchar *restrict source, uint rows,
                      uint blocks, uint block_bytes, uint quirks) {
    uint lone = block_bytes % 4;
    ulong tile_start = (ulong)GRID(0) * TILE * blocks * block_bytes;
    global uchar *lones = packed + tile_start;
    global uint *interleaved = (global uint *)(lones + lone * blocks * TILE);
#ifdef CPU
    pack_lines(lones, (global LooseLine *)interleaved, source + tile_start, rows - GRID(0) * TILE, blocks,
               block_bytes, quirks);
#else
    uint words = block_bytes / 4, lone_last = quirks & LONE_LAST;
    for (uint item = LOCAL_ID; item < blocks * TILE; item += WG_SIZE) {
        uint block = item / TILE, row = item % TILE;
        bool present = GRID(0) * TILE + row < rows;
        global const uchar *in = source + tile_start + (present ? row * blocks + block : 0) * block_bytes;
        uint keep = present ? ~0u : 0;
        put_lone(lones, item, in + (lone_last ? 4 * words : 0), lone, keep);
        in += lone_last ? 0 : lone;
        global uint *out = interleaved + block * words * TILE;
        uint wide = quirks & WIDE ? words / 4 * 4 : 0;
        for (uint i = 0; i < words; i++)
            out[word_at(i, row, wide)] = in_order(file_word(in, i, lone == 1) & keep, quirks);
    }
#endif
}

// Packs one matrix. Grid: (tiles).
WG_KERNEL void pack(global uchar *restrict packed, global const uchar *restrict source, uint rows,
                    uint blocks, uint block_bytes, uint quirks) {
    pack_tile(packed, source, rows, blocks, block_bytes, quirks);
}

// Packs several matrices of one shape. A job is the address to pack to, and an offset in `source`.
// Grid: (tiles, jobs).
WG_KERNEL void pack_many(global const uchar *restrict source, global const ulong *restrict jobs, uint rows,
                         uint blocks, uint block_bytes, uint quirks) {
    pack_tile((global uchar *)jobs[2 * GRID(1)], source + jobs[2 * GRID(1) + 1], rows, blocks, block_bytes, quirks);
}

// `pack_many` for float weights whose rows end within a block, which is filled up with zeros. A row of the source
// has `row_size` units of 16 bits.
WG_KERNEL void pack_ragged(global const uchar *restrict source, global const ulong *restrict jobs, uint rows,
                           uint blocks, uint block_bytes, uint quirks, uint row_size) {
    global const ushort *from = (global const ushort *)(source + jobs[2 * GRID(1) + 1]);
    uint words = block_bytes / 4, wide = quirks & WIDE ? words : 0;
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
WG_KERNEL void pick_rows(global uchar *restrict picked, global const uchar *restrict matrix,
                         global const uint *restrict ids, uint blocks, uint block_bytes, uint quirks) {
    uint lone = block_bytes % 4, lones = lone * blocks * TILE;
    uint words = block_bytes / 4, wide = quirks & WIDE ? words / 4 * 4 : 0;
    ulong tile_size = TILE * blocks * block_bytes;
    global uchar *target = picked + GRID(0) * tile_size;
    ROLLED for (uint item = LOCAL_ID; item < blocks * TILE; item += WG_SIZE) {
        uint block = item / TILE, row = item % TILE, id = ids[GRID(0) * TILE + row];
        global const uchar *source = matrix + id / TILE * tile_size;
        put_lone(target, item, source + (block * TILE + id % TILE) * lone, lone, ~0u);
        global uint *out = (global uint *)(target + lones) + block * words * TILE;
        global const uint *in = (global const uint *)(source + lones) + block * words * TILE;
        ROLLED for (uint i = 0; i < words; i++) out[word_at(i, row, wide)] = in[word_at(i, id % TILE, wide)];
    }
}

EXPORT(TILE)
EXPORT(LONE_LAST)
EXPORT(TWO_BIT_RUNS)
EXPORT(WIDE)
