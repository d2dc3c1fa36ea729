// The matrix engines' primitive: a sub-group multiplies two tiles of 16 x 16 fp16 values, with fp32 sums.
//
//     sums[m][n] += the sum over k of left[m][k] * right[k][n]
//
// Operands lie in local memory as Tiles, which are written through tile_eight and tile_value. Every lane
// of the sub-group must reach these, with the same arguments:
//
//     Left load_left(tile)            the tile's rows are m
//     Right load_right(tile)          its rows are n
//     Right load_right_across(tile)   its rows are k
//     multiply_tiles(&sums, left, right)
//
// A lane's sums.at[i] is the one at (sum_row(i), sum_column(i)). Everything else differs by engine.
// An impersonated card runs the XMX forms unchanged, with xmx_emulation.cl for the instruction.
#pragma once
#include "device.h"

#define SIDE 16
#define HELD_SUMS (SIDE * SIDE / SUB_GROUP)
#define EACH_SUM(i) UNROLL for (uint i = 0; i < HELD_SUMS; i++)

typedef union {
    float at[HELD_SUMS];
    float8 eights[HELD_SUMS / 8];  // held as scalars, an A770 would copy them around every instruction
} Sums;

// A strip is sums of 16 rows and SUB_GROUP columns, which can be a right operand without leaving their lanes.
// A lane's at[i] is the one at (strip_row(i), strip_column(i)), and word j of that operand is half_pair of
// at[2j] and at[2j + 1]. multiply_strip(&strip, tile, operand) takes a tile whose rows are m.
// A lane has sums of STRIP_COLUMNS columns, at[i] of number column_slot(i). COLUMN_LANES neighbours share each.
typedef union {
    float at[SIDE];
    float8 eights[2];
} Strip;

#include TILE_PRIMITIVES  // the target's header names them

INLINE local ushort *tile_value(local Tile *tile, uint row, uint column) {
    return (local ushort *)tile_eight(tile, row, column / 8) + column % 8;
}
