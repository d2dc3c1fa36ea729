// Primitives for Arc cards. The CPU runtime executes these too, when it impersonates one.
#pragma once
#include "target_spirv.h"

#define SUB_GROUP 16
#define KERNEL kernel __attribute__((intel_reqd_sub_group_size(SUB_GROUP)))

uint __attribute__((overloadable, convergent)) intel_sub_group_shuffle_xor(uint value, uint mask);
uint __attribute__((overloadable, convergent)) intel_sub_group_block_read(global const uint *words);
int __attribute__((overloadable, const)) dot(char4 a, char4 b);

INLINE uint shuffle_xor(uint value, uint mask) { return intel_sub_group_shuffle_xor(value, mask); }

// sum + the dot product of two words of four signed bytes.
INLINE int dot4(uint a, uint b, int sum) { return sum + dot(as_char4(a), as_char4(b)); }

// A run is 16 neighbouring members. Told so, the compiler keeps what they share in one register.
#define RUN get_sub_group_id()
#define RUN_LANE get_sub_group_local_id()

// words[RUN_LANE], for an address that the whole run shares. Nothing writes there meanwhile.
INLINE uint run_word(global const uint *words) { return intel_sub_group_block_read(words); }

INLINE void team_sync(void) { barrier(CLK_LOCAL_MEM_FENCE); }

INLINE uint local_add(local uint *counter, uint amount) { return atomic_add(counter, amount); }
