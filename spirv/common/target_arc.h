// Primitives for Arc cards. The CPU runtime executes these too, when it impersonates one.
#pragma once
#include "target_spirv.h"

#ifndef SUB_GROUP  // the A770's XMX needs 8
#define SUB_GROUP 16
#endif
#define SUB_GROUP_ID get_sub_group_id()
#define LANE get_sub_group_local_id()
#define allow_registers(count)
#define KERNEL kernel __attribute__((intel_reqd_sub_group_size(SUB_GROUP)))

// The budget. An A770 has 64 registers a lane, and hides latency with threads instead. Its compiler also takes
// a partial unroll hint for none, and unrolls in full.
#define ROOMY 0
#define IN_FLIGHT 2
#define MOST_HELD_WORDS(rows) ((rows) == 1 ? 32 : 21)
#define HOLDS_GRID_BLOCKS 1
#define TIGHT_LOOP ROLLED
#define SHORT_LOOP ROLLED
#define ACROSS_LANES_LOOP ROLLED

#define TILE_PRIMITIVES "tile_xmx.h"
#define LOCAL_CODEBOOKS 1
#define CODEBOOK_SPACE local
#define PERMUTES_BYTES 0
#define UNGROUPED_SPARSENESS 0  // never: to read a shared expert twice costs more than a launch

uint __attribute__((overloadable, convergent)) intel_sub_group_shuffle_xor(uint value, uint mask);
uint __attribute__((overloadable, convergent)) intel_sub_group_block_read(global const uint *words);
uint4 __attribute__((overloadable, convergent)) intel_sub_group_block_read4(global const uint *words);
uint __attribute__((overloadable, convergent)) intel_sub_group_shuffle(uint value, uint lane);
int __attribute__((overloadable, const)) dot(char4 a, char4 b);

INLINE uint shuffle_xor(uint value, uint mask) { return intel_sub_group_shuffle_xor(value, mask); }

// The value that one lane has, which the compiler then knows to be the same for the whole sub-group.
INLINE uint from_lane(uint value, uint lane) { return intel_sub_group_shuffle(value, lane); }

// sum + the dot product of two words of four signed bytes.
INLINE int dot4(uint a, uint b, int sum) { return sum + dot(as_char4(a), as_char4(b)); }

// A run is 16 neighbouring work-items. Told so, the compiler keeps what they share in one register.
#define RUN (SUB_GROUP_ID / (16 / SUB_GROUP))
#define RUN_LANE (SUB_GROUP_ID % (16 / SUB_GROUP) * SUB_GROUP + LANE)

// words[RUN_LANE], for an address that the whole run shares. Nothing writes there meanwhile.
INLINE uint run_word(global const uint *words) { return intel_sub_group_block_read(words); }

// Four such words, which lie 16 apart, in one message.
INLINE uint4 run_words(global const uint *words) { return intel_sub_group_block_read4(words); }

// Loads all four, so that neighbours share the load.
INLINE uint one_of_four(global const uint4 *address, uint i) {
    uint4 four = *address;
    return i & 2 ? i & 1 ? four.w : four.z : i & 1 ? four.y : four.x;
}

INLINE float4 from_bytes(uint word) { return CONVERT(as_char4(word), float4); }
INLINE uint half_pair(float2 v) { return as_uint(CONVERT(v, half2)); }

// Level Zero has no way to start a launch ahead of its barrier, and no prefetch that every card obeys.
INLINE void fetch_early(global const void *address) {}
#define fetch_shared(start, nbytes, item, items) ((void)(start), (void)(nbytes), (void)(item), (void)(items))
INLINE void await_inputs(void) {}

#define READABLE global const

// Other threads hide the wait for a copy.
INLINE void copy_early(local uint4 *target, global const uint4 *source) { *target = *source; }
INLINE void await_copies(void) {}

INLINE float by_now(float value) { return value; }

INLINE void wg_sync(void) { barrier(CLK_LOCAL_MEM_FENCE); }

INLINE uint local_add(local uint *counter, uint amount) { return atomic_add(counter, amount); }
