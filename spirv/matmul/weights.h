// Matrices as they lie on the device, and the vocabulary that decoders are written in.
//
// A tile is 16 rows, interleaved a 32-bit word at a time: [block][word][row]. So a lane, of a GPU
// or of a CPU vector, owns a row, every load is aligned and contiguous, and no sum crosses lanes.
// A GPU's lane loads 16 bytes at once, so there a block's words go in fours, [four][row][4], while they
// last. Grid types stay as they are, since a sub-block of theirs needs words of many fours.
// A block whose size is no multiple of four has one lone field, an fp16 or a byte; those come first in the tile,
// as [block][row]. A tile takes exactly the bytes that its rows take in the file.
//
// TYPE names a decoder in types/. It defines BLOCK_SUBBLOCKS (32 weights each) and BLOCK_BYTES, and
//   decode(block, sub-block) -> Codes   for a quantised type, or
//   weight(block, index) -> Real   with FLOAT_WEIGHTS.
// A quantised type defines CODE_BITS, which is below 8 unless it has SIGNED_CODES (and so no offset).
// It may define TWO_SCALES: one per 16 weights. With LEVELS, sixteen bytes, `decode` gives indices of those.
// The IQ types read a codebook, which a kernel gets from `load_codebook`: see codebook.h.
#pragma once
#include "common/device.h"

#define TILE 16

// With WHOLE_TILE, a CPU vector or a GPU run reads all of a tile's rows at once.
#if defined(WHOLE_TILE) && defined(CPU)
typedef uint16 Word;
typedef int16 Whole;
typedef float16 Real;
typedef ushort16 Short;
typedef uchar16 Byte;
#define CAST CONVERT
#define CARD_LAYOUT CONSTANT(1, 0)  // the weights were packed for a GPU, whose bits the results must have
#else
typedef uint Word;
typedef int Whole;
typedef float Real;
typedef ushort Short;
typedef uchar Byte;
#define CAST(value, Type) ((Type)(value))
#endif

typedef CODEBOOK_SPACE const uint *Codebook;

typedef struct {
    global const uint *words;
    global const uchar *lone;
    uint row, index;
    bool is_held;  // its words are in `held`: see `hold`
    const uint *held;
    Codebook codebook;
#ifdef CPU
    union StoredIndices *indices;  // a grid type's, one for each sub-block. `decode` must be given its own
    bool stores_indices;           // in the first of two passes: see types/grid_cpu.h
#endif
} Block;

// The block's word `index`, counted without its lone field.
INLINE Word word(Block block, uint index);

INLINE Real lone_half(Block block) {
    if (block.is_held) return from_half((Short)block.held[0]);
    return from_half(((global const Short *)block.lone)[block.row]);
}
INLINE Word lone_byte(Block block) {
    return block.is_held ? (Word)block.held[0] : CAST(((global const Byte *)block.lone)[block.row], Word);
}
INLINE Real low_half(Word w) { return from_half(CAST(w, Short)); }
INLINE Real high_half(Word w) { return low_half(w >> 16); }
INLINE Real real(Word w) { return CAST(__builtin_astype(w, Whole), Real); }
INLINE Word byte_of(Word w, uint index) { return w >> 8 * index & 255; }
INLINE Real signed_byte(Word w, uint index) {
    return CAST(__builtin_astype(w << (24 - 8 * index), Whole) >> 24, Real);
}

// From each of a word's four bytes, `count` bits starting at bit `from`, moved to start at bit `to`.
INLINE Word bits(Word w, uint from, uint count, uint to) {
#ifdef CPU  // its loops stay rolled, and would choose the direction at run time
    if (!__builtin_constant_p(from)) return (w >> from & ((1u << count) - 1) * 0x01010101u) << to;
#endif
    return (from >= to ? w >> (from - to) : w << (to - from)) & ((1u << count) - 1 << to) * 0x01010101u;
}

#if defined(WHOLE_TILE) && defined(CPU)
#include "tile_cpu.h"
#endif

// 32 weights, each scale * code - offset. Only TWO_SCALES types set the second scale and offset.
typedef struct {
    Word codes[8];  // four bytes each
    Real scale[2];
    Real offset[2];
} Codes;

#define EACH_WORD(i) UNROLL for (uint i = 0; i < 8; i++)

#include TYPE
#include "codebook.h"

#define BLOCK_WORDS (BLOCK_BYTES / 4)
#ifdef TWO_SCALES
#define SCALES 2
#else
#define SCALES 1
#endif

INLINE Word word(Block block, uint index) {
    if (block.is_held) return block.held[1 + index];
#if !defined(CPU) && !defined(GRID_TYPE)
    if (BLOCK_WORDS % 4 == 0 | index < BLOCK_WORDS / 4 * 4)
        return one_of_four((global const uint4 *)block.words + index / 4 * TILE + block.row, index % 4);
#elif defined(WHOLE_TILE) && !defined(GRID_TYPE)
    if (CARD_LAYOUT && BLOCK_WORDS % 4 == 0 | index < BLOCK_WORDS / 4 * 4) return card_word(block, index);
#endif
#if !defined(WHOLE_TILE)
    return block.words[index * TILE + block.row];
#elif defined(CPU)
    typedef Word Loose __attribute__((aligned(16)));
    return *(global const Loose *)(block.words + index * TILE);
#else
    return run_word(block.words + index * TILE);
#endif
}

#if !defined(WHOLE_TILE) || !defined(CPU)

// A lane's part of a block in registers: its lone field, then its words. Only constants may index them.
typedef uint Held[1 + BLOCK_WORDS];

// Reads a whole block at once, so that all its loads are in flight together.
INLINE void hold(uint *held, Block block) {
    if (BLOCK_BYTES % 4 == 1) held[0] = block.lone[block.row];
    if (BLOCK_BYTES % 4 == 2) held[0] = ((global const ushort *)block.lone)[block.row];
#if defined(GRID_TYPE) && defined(WHOLE_TILE)
    UNROLL for (uint i = 0; i < BLOCK_WORDS / 4; i++) {
        uint4 four = run_words(block.words + 4 * i * TILE);
        UNROLL for (uint j = 0; j < 4; j++) held[1 + 4 * i + j] = four[j];
    }
    UNROLL for (uint i = BLOCK_WORDS / 4 * 4; i < BLOCK_WORDS; i++) held[1 + i] = word(block, i);
#else
    UNROLL for (uint i = 0; i < BLOCK_WORDS; i++) held[1 + i] = word(block, i);
#endif
}

INLINE Block held_block(const uint *held) { return (Block){.is_held = true, .held = held}; }

#ifndef FLOAT_WEIGHTS
// `decode`, with any indices replaced by their levels.
INLINE Codes codes_of(Block block, uint subblock, Codebook codebook) {
    block.codebook = codebook;
    Codes c = decode(block, subblock);
#ifdef LEVELS
    UNROLL for (uint i = 0; i < 4; i++) {
        uint2 levels = levels_of(codebook, c.codes[i] | c.codes[i + 4] << 4);  // the word as loaded
        c.codes[i] = levels.x;
        c.codes[i + 4] = levels.y;
    }
#endif
    return c;
}

INLINE void codes_to_floats(float4 *weights, Codes c) {
    EACH_WORD(i) {
        float4 scale = c.scale[i / 4 % SCALES], codes = from_bytes(c.codes[i]);
#ifdef SIGNED_CODES
        weights[i] = scale * codes;
#else
        weights[i] = fma(scale, codes, (float4)-c.offset[i / 4 % SCALES]);
#endif
    }
}
#endif

// The 32 weights of a sub-block of one row.
INLINE void decode_to_floats(float4 *weights, Block block, uint subblock, Codebook codebook) {
#ifdef FLOAT_WEIGHTS
    UNROLL for (uint i = 0; i < 32; i++) weights[i / 4][i % 4] = weight(block, i);
#else
    codes_to_floats(weights, codes_of(block, subblock, codebook));
#endif
}
#endif

#ifndef CPU
// A run asks for about the bytes of `count` sub-blocks of its tile, which may reach into later blocks.
INLINE void fetch_subblocks(Block block, uint subblock, uint count) {
    enum { BYTES = TILE * 4 * BLOCK_WORDS / BLOCK_SUBBLOCKS };
    fetch_shared((global const uchar *)block.words + subblock * BYTES, count * BYTES, RUN_LANE, TILE);
}
#endif

INLINE global const uchar *tile_of(global const uchar *matrix, uint tile, uint blocks) {
    return matrix + (ulong)tile * blocks * (TILE * BLOCK_BYTES);
}

INLINE Block block_of(global const uchar *tile, uint blocks, uint index, uint row) {
    global const uint *words = (global const uint *)(tile + blocks * (TILE * (BLOCK_BYTES % 4)));
    global const uchar *lone = tile + index * (TILE * (BLOCK_BYTES % 4));
    return (Block){words + index * (BLOCK_WORDS * TILE), lone, row, index};
}

EXPORT(TILE)
