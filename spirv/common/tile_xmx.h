// Tiles on Intel's XMX, as cl_intel_subgroup_matrix_multiply_accumulate lays them out. One instruction takes
// 8 rows and SUB_GROUP columns. A lane holds one column of the right operand and of the sums, and of each
// row on the left the k of its own number: a pair of them if the sub-group has 8 lanes.
#pragma once

#define LANES_HOLD_COLUMNS
#define READS_INTERLEAVED 1  // a matmul loads its left operands from global memory: see interleaved.h
#define BANDS (SIDE / SUB_GROUP)  // of columns

#if SUB_GROUP == 8
typedef int8 EightRows;
#else
typedef short8 EightRows;
#endif

#define ACROSS_LANES __attribute__((overloadable, convergent))
float8 ACROSS_LANES intel_sub_group_f16_f16_matrix_mad_k16(EightRows left, int8 right, float8 sums);
uint8 ACROSS_LANES intel_sub_group_block_read8(local const uint *words);
ushort8 ACROSS_LANES intel_sub_group_block_read_us8(local const ushort *halves);
uint8 ACROSS_LANES intel_sub_group_block_read8(global const uint *words);
ushort8 ACROSS_LANES intel_sub_group_block_read_us8(global const ushort *halves);

// One instruction's left operand, from 8 rows of 16 values that lie together.
INLINE EightRows load_eight_rows(global const uint4 *rows) {
#if SUB_GROUP == 8
    return as_int8(intel_sub_group_block_read8((global const uint *)rows));
#else
    return as_short8(intel_sub_group_block_read_us8((global const ushort *)rows));
#endif
}

// One instruction. Each lane gives its own column, and gets that column's sums.
INLINE float8 multiply_eight_rows(float8 sums, EightRows left, int8 column) {
    return intel_sub_group_f16_f16_matrix_mad_k16(left, column, sums);
}

typedef struct {
    uint4 eights[SIDE][2];
} Tile;

typedef struct {
    EightRows rows[2];
} Left;

typedef struct {
    int8 bands[BANDS];
} Right;

// Values 8 * which onwards of a row.
INLINE local uint4 *tile_eight(local Tile *tile, uint row, uint which) { return &tile->eights[row][which]; }

INLINE uint sum_row(uint i) { return i % SIDE; }
INLINE uint sum_column(uint i) { return i / SIDE * SUB_GROUP + LANE; }

INLINE Left load_left(local const Tile *tile) {
    Left left;
    UNROLL for (uint i = 0; i < 2; i++) {
#if SUB_GROUP == 8
        left.rows[i] = as_int8(intel_sub_group_block_read8((local const uint *)tile->eights[8 * i]));
#else
        left.rows[i] = as_short8(intel_sub_group_block_read_us8((local const ushort *)tile->eights[8 * i]));
#endif
    }
    return left;
}

INLINE Right load_right(local const Tile *tile) {
    Right right;
    UNROLL for (uint band = 0; band < BANDS; band++) {
        local const uint4 *row = tile->eights[band * SUB_GROUP + LANE];
        right.bands[band] = as_int8((uint8)(row[0], row[1]));
    }
    return right;
}

INLINE Right load_right_across(local const Tile *tile) {
    ushort8 parts[2 * BANDS];  // together, the lane's values as [k][band]
    UNROLL for (uint i = 0; i < 2 * BANDS; i++)
        parts[i] = intel_sub_group_block_read_us8((local const ushort *)tile + i * 8 * SUB_GROUP);
    Right right;
    UNROLL for (uint band = 0; band < BANDS; band++) {
        ushort16 column;
        UNROLL for (uint k = 0; k < SIDE; k++) column[k] = parts[k * BANDS / 8][(k * BANDS + band) % 8];
        right.bands[band] = as_int8(column);
    }
    return right;
}

INLINE void multiply_tiles(Sums *sums, Left left, Right right) {
    UNROLL for (uint i = 0; i < 2 * BANDS; i++)
        sums->eights[i] =
            intel_sub_group_f16_f16_matrix_mad_k16(left.rows[i % 2], right.bands[i / 2], sums->eights[i]);
}

INLINE uint strip_row(uint i) { return i; }
INLINE uint strip_column(uint i) { return LANE; }

#define STRIP_COLUMNS 1
#define COLUMN_LANES 1
INLINE uint column_slot(uint i) { return 0; }

INLINE void multiply_strip(Strip *sums, local const Tile *tile, uint8 right) {
    Left left = load_left(tile);
    UNROLL for (uint i = 0; i < 2; i++)
        sums->eights[i] = intel_sub_group_f16_f16_matrix_mad_k16(left.rows[i], as_int8(right), sums->eights[i]);
}
