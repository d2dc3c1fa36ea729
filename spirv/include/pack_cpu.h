// A tile's packing on the CPU, a line of 16 words at a time.
#pragma once

typedef uint LooseWord __attribute__((aligned(2)));
typedef uint4 LooseFour __attribute__((aligned(2)));
typedef uint16 LooseLine __attribute__((aligned(32)));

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
#define FOUR(row) (*(global const LooseFour *)(in + starts[row]) & keep[row])
#define LINE(row) in_order((Words)(FOUR(row), FOUR(row + 1), FOUR(row + 2), FOUR(row + 3)), quirks)
            Words a = LINE(0), b = LINE(4), c = LINE(8), d = LINE(12);
#define COLUMN(lanes) (Words)(a.lanes, b.lanes, c.lanes, d.lanes)
            if (quirks & WIDE) {
                lines[0] = a, lines[1] = b, lines[2] = c, lines[3] = d;
            } else {
                lines[0] = COLUMN(s048c), lines[1] = COLUMN(s159d);
                lines[2] = COLUMN(s26ae), lines[3] = COLUMN(s37bf);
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
