// Primitives for NVIDIA cards, and the few OpenCL built-ins that the kernels use.
#pragma once

#define SUB_GROUP 32
#define SUB_GROUP_ID ((uint)__nvvm_read_ptx_sreg_tid_x() / 32)
#define LANE ((uint)__nvvm_read_ptx_sreg_tid_x() % 32)
#define KERNEL kernel

// The budget. There are registers to trade for latency.
#define ROOMY 1
#define IN_FLIGHT 10
#define MOST_HELD_WORDS(rows) 64
#define HOLDS_GRID_BLOCKS 0  // their look-ups need the registers
#define TIGHT_LOOP _Pragma("unroll 4")
#define SHORT_LOOP _Pragma("unroll 8")
#define ACROSS_LANES_LOOP  // clang cannot unroll one of unknown length, so it is left to the driver

#define TILE_PRIMITIVES "tile_mma.h"
#define LOCAL_CODEBOOKS 0
#define CODEBOOK_SPACE global
#define PERMUTES_BYTES 1
// A decode window's pairs are not grouped by expert if there are so many experts for each pair. Few then share
// one, and an H200 reads those twice sooner than it launches `group`.
#define UNGROUPED_SPARSENESS 4

// Left alone, the compiler saves registers by waiting for one load before it starts the next.
// tools/kernels/build_kernels.py turns this into the kernel's allowance.
#define allow_registers(count) __asm volatile("// registers " #count)

// The driver replaces the number after the comment before it compiles the PTX.
#define CONSTANT(id, fallback) CONSTANT_TEXT(id, fallback)
#define CONSTANT_TEXT(id, fallback)                                                                \
    ({                                                                                             \
        uint value;                                                                                \
        __asm("mov.u32 %0, /*constant " #id "*/ " #fallback ";" : "=r"(value));                    \
        value;                                                                                     \
    })

INLINE uint shuffle_xor(uint value, uint mask) {
    return __nvvm_shfl_sync_bfly_i32(~0u, value, mask, 31);
}

INLINE int dot4(uint a, uint b, int sum) {
    __asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

// Look-up tables avoid constant memory, which serves a warp one address at a time.
#define TABLE global const

// The bytes of the table that a word's low nibbles name, and those that its high nibbles do. prmt picks
// among eight bytes, by four nibbles.
INLINE uint2 pick_by_nibbles(uint4 table, uint nibbles) {
    uint within = nibbles & 0x77777777, which = 0x32103210 | nibbles >> 1 & 0x44444444;
    uint2 picked;
    UNROLL for (uint i = 0; i < 2; i++, within >>= 16, which >>= 16) {
        uint first = __nvvm_prmt(table.x, table.y, within), second = __nvvm_prmt(table.z, table.w, within);
        picked[i] = __nvvm_prmt(first, second, which);
    }
    return (uint2)(__nvvm_prmt(picked.x, picked.y, 0x6420), __nvvm_prmt(picked.x, picked.y, 0x7531));
}

#define RUN ((uint)__nvvm_read_ptx_sreg_tid_x() / 16)
#define RUN_LANE ((uint)__nvvm_read_ptx_sreg_tid_x() % 16)

INLINE uint run_word(global const uint *words) { return words[RUN_LANE]; }

INLINE uint4 run_words(global const uint *words) {
    return (uint4)(run_word(words), run_word(words + 16), run_word(words + 32), run_word(words + 48));
}

// Loads all four, so that neighbours share the load, unless choosing among them would go through memory.
INLINE uint one_of_four(global const uint4 *address, uint i) {
    uint4 four = *address;
    return __builtin_constant_p(i) ? four[i] : ((global const uint *)address)[i];
}

// In assembly because LLVM 15's back end fails on vectors of half.
OVERLOAD float from_half(ushort bits) {
    float value;
    __asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
OVERLOAD ushort to_half(float value) {
    ushort bits;
    __asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#define ON_FOUR(name, v) name(v.x), name(v.y), name(v.z), name(v.w)
OVERLOAD float4 from_half(ushort4 v) { return (float4)(ON_FOUR(from_half, v)); }
OVERLOAD ushort4 to_half(float4 v) { return (ushort4)(ON_FOUR(to_half, v)); }

INLINE uint half_pair(float2 v) {
    uint bits;
    __asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(v.x), "f"(v.y));
    return bits;
}

// Four signed bytes. Conversion is slow, so each is put in the low bits of the float 2^23.
INLINE float4 from_bytes(uint word) {
    uint4 floats;
    UNROLL for (uint i = 0; i < 4; i++) floats[i] = __nvvm_prmt(word ^ 0x80808080u, 0x4b000000, 0x7650 + i);
    return as_float4(floats) - (0x1p23f + 128);
}

// Asks for 128 bytes that will be read soon.
INLINE void fetch_early(global const void *address) {
    __asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

// Some work-items together ask for bytes that will be read soon.
INLINE void fetch_shared(global const void *start, uint nbytes, uint item, uint items) {
    ROLLED for (uint at = item * 128; at < nbytes; at += items * 128)
        fetch_early((global const uchar *)start + at);
}

// The driver may start a launch ahead of its barrier, up to this point. Until then, read only
// constants and the window's records.
INLINE void await_inputs(void) { __asm volatile("// await inputs" : : : "memory"); }

// Either space: the compiler finds out which once it has inlined the reader.
#define READABLE const

// The copy passes through no register, and has landed after `await_copies`.
INLINE void copy_early(local uint4 *target, global const uint4 *source) {
    __asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "l"(target), "l"(source) : "memory");
}
INLINE void await_copies(void) { __asm volatile("cp.async.wait_all;" : : : "memory"); }

// Keeps the compiler from putting off a sum, and holding all its terms meanwhile.
INLINE float by_now(float value) {
    __asm volatile("" : "+f"(value));
    return value;
}

INLINE void wg_sync(void) { __syncthreads(); }

INLINE uint local_add(local uint *counter, uint amount) { return __sync_fetch_and_add(counter, amount); }

#define BY_AXIS(name, axis)                                                                        \
    (axis == 0   ? __nvvm_read_ptx_sreg_##name##_x()                                               \
     : axis == 1 ? __nvvm_read_ptx_sreg_##name##_y()                                               \
                 : __nvvm_read_ptx_sreg_##name##_z())
#define get_local_id(axis) BY_AXIS(tid, axis)
#define get_local_size(axis) BY_AXIS(ntid, axis)
#define get_group_id(axis) BY_AXIS(ctaid, axis)
#define get_num_groups(axis) BY_AXIS(nctaid, axis)
#define atomic_add __sync_fetch_and_add
#define atomic_or __sync_fetch_and_or

#define UNARY(name, expression)                                                                    \
    OVERLOAD float name(float x) { return expression; }                                            \
    OVERLOAD float4 name(float4 v) { return (float4)(ON_FOUR(name, v)); }
UNARY(exp, __nvvm_ex2_approx_ftz_f(x * M_LOG2E_F))
UNARY(exp2, __nvvm_ex2_approx_ftz_f(x))
UNARY(log, __nvvm_lg2_approx_f(x) * M_LN2_F)
UNARY(sinpi, __nvvm_sin_approx_f(x * M_PI_F))
UNARY(cospi, __nvvm_cos_approx_f(x * M_PI_F))
UNARY(rsqrt, __nvvm_rsqrt_approx_ftz_f(x))
UNARY(fabs, __builtin_fabsf(x))
#define repeatable_rsqrt rsqrt

OVERLOAD float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
OVERLOAD float4 fma(float4 a, float4 b, float4 c) {
    return (float4)(fma(a.x, b.x, c.x), fma(a.y, b.y, c.y), fma(a.z, b.z, c.z), fma(a.w, b.w, c.w));
}
