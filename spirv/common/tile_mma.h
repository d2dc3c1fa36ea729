// Tiles on NVIDIA's tensor cores: two mma.m16n8k16 side by side.
#pragma once

#define READS_INTERLEAVED 0  // a matmul takes plain rows through local memory

// Eight rows fill the banks once. The padding does the same for a work-group that writes along rows.
typedef struct {
    uint4 eights[2][SIDE + 2];
} Tile;

typedef uint4 Left;
typedef uint4 Right;

// Values 8 * which onwards of a row.
INLINE local uint4 *tile_eight(local Tile *tile, uint row, uint which) { return &tile->eights[which][row]; }

INLINE uint sum_row(uint i) { return LANE / 4 + i / 2 % 2 * 8; }
INLINE uint sum_column(uint i) { return i / 4 * 8 + LANE % 4 * 2 + i % 2; }

// Four squares of 8 x 8, of which each lane names one row.
#define LOAD_SQUARES(how, row)                                                                     \
    ({                                                                                             \
        uint a, b, c, d;                                                                           \
        __asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];"   \
                       : "=r"(a), "=r"(b), "=r"(c), "=r"(d)                                        \
                       : "r"((uint)(ulong)(row))                                                   \
                       : "memory");                                                                \
        (uint4)(a, b, c, d);                                                                       \
    })

INLINE Left load_left(local const Tile *tile) {
    return LOAD_SQUARES("", &tile->eights[LANE / 16][LANE % 16]);
}

INLINE Right load_right(local const Tile *tile) {
    return LOAD_SQUARES("", &tile->eights[LANE / 8 % 2][LANE / 16 * 8 + LANE % 8]);
}

INLINE Right load_right_across(local const Tile *tile) {
    return LOAD_SQUARES(".trans", &tile->eights[LANE / 16][LANE % 16]);
}

INLINE void multiply_tiles(Sums *sums, Left left, Right right) {
    UNROLL for (uint band = 0; band < 2; band++) {
        float *s = sums->at + 4 * band;
        __asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                       "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                       : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3])
                       : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right[2 * band]),
                         "r"(right[2 * band + 1]));
    }
}

// A strip is two Sums, transposed, because here it is the left operand that has the layout of sums.
INLINE uint strip_row(uint i) { return sum_column(i % 8); }
INLINE uint strip_column(uint i) { return i / 8 * SIDE + sum_row(i % 8); }

#define STRIP_COLUMNS 4
#define COLUMN_LANES 4
INLINE uint column_slot(uint i) { return i / 8 * 2 + i / 2 % 2; }

INLINE void multiply_strip(Strip *sums, local const Tile *tile, uint8 right) {
    Right transposed = load_right(tile);
    UNROLL for (uint part = 0; part < 2; part++) {
        Sums own;
        EACH_SUM(i) own.at[i] = sums->at[8 * part + i];
        multiply_tiles(&own, part ? right.hi : right.lo, transposed);
        EACH_SUM(i) sums->at[8 * part + i] = own.at[i];
    }
}
