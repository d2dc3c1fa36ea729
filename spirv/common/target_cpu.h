// Primitives for x86-64 processors, and the few OpenCL built-ins that the kernels use.
#pragma once
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#include "math_cpu.h"

#define KERNEL kernel
#define local private  // a work-group is one work-item, so its stack will do
#define TABLE constant  // the address space of look-up tables

#define IN_FLIGHT 1
#define LOCAL_CODEBOOKS 0
#define CODEBOOK_SPACE constant
#define PERMUTES_BYTES 0  // of a scalar
#define UNGROUPED_SPARSENESS 0  // never
#define allow_registers(count)

// A specialisation constant. The driver defines this function when it compiles the module.
__attribute__((const)) uint constant_value(uint id, uint fallback);
#define CONSTANT(id, fallback) constant_value(id, fallback)

// tools/kernels/cpu_twin.py turns a call of this into a load from the pool's Grid.
__attribute__((const)) uint grid_word(uint index);
#define get_group_id(axis) grid_word(axis)
#define get_num_groups(axis) grid_word(3 + (axis))
#define get_local_id(axis) 0

// The driver sets this from the processor's features: see Isa in strata/bridge/cpu/processor.py. The branches
// that it rules out are dropped before instruction selection, which would abort on a missing instruction.
#define ISA CONSTANT(100, 0)
#define HAS_AVX2 (ISA >= 1)  // with FMA and F16C
#define HAS_VNNI (ISA == 2 | ISA >= 4)
#define HAS_AVX512 (ISA >= 3)
#define HAS_VBMI (ISA >= 5)

typedef char char32 __attribute__((ext_vector_type(32)));
typedef char char64 __attribute__((ext_vector_type(64)));

char16 x86_pshufb_128(char16, char16) __asm("llvm.x86.ssse3.pshuf.b.128");  // every ISA has this one
char32 x86_pshufb_256(char32, char32) __asm("llvm.x86.avx2.pshuf.b");
char64 x86_pshufb_512(char64, char64) __asm("llvm.x86.avx512.pshuf.b.512");
short16 x86_pmaddubsw_256(char32, char32) __asm("llvm.x86.avx2.pmadd.ub.sw");
int8 x86_pmaddwd_256(short16, short16) __asm("llvm.x86.avx2.pmadd.wd");
int8 x86_vpdpbusd_256(int8, int8, int8) __asm("llvm.x86.avx512.vpdpbusd.256");  // AVX-VNNI's too
int16 x86_vpdpbusd_512(int16, int16, int16) __asm("llvm.x86.avx512.vpdpbusd.512");
int16 x86_vpermi2d(int16 first, int16 indices, int16 second) __asm("llvm.x86.avx512.vpermi2var.d.512");
char64 x86_vpermb(char64 table, char64 indices) __asm("llvm.x86.avx512.permvar.qi.512");
char64 x86_vpermi2b(char64 first, char64 indices, char64 second) __asm("llvm.x86.avx512.vpermi2var.qi.512");
char64 x86_vpmultishiftqb(char64 starts, char64 bits) __asm("llvm.x86.avx512.pmultishift.qb.512");

// Without F16C, LLVM would convert halves by calling functions that no C library has.
#define HALF_CONVERSIONS(n)                                                                        \
    OVERLOAD float##n from_half(ushort##n bits) {                                                  \
        if (HAS_AVX2) return CONVERT(as_half##n(bits), float##n);                                  \
        uint##n wide = CONVERT(bits, uint##n), magnitude = (wide & 0x7fff) << 13;                  \
        uint##n finite = as_uint##n(as_float##n(magnitude) * 0x1p112f);                            \
        return as_float##n((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | wide >> 15 << 31); \
    }                                                                                              \
    OVERLOAD ushort##n to_half(float##n v) {                                                       \
        if (HAS_AVX2) return as_ushort##n(CONVERT(v, half##n));                                    \
        uint##n magnitude = as_uint##n(fabs(v));                                                   \
        /* Beside 0.5 a float's last place is a subnormal half's, so the addition rounds. */       \
        uint##n small = as_uint##n(fabs(v) + 0.5f) - as_uint(0.5f);                                \
        uint##n normal = magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1) >> 13;            \
        uint##n bits = magnitude < 113 << 23 ? small : normal > 0x7c00 ? 0x7c00 : normal;          \
        return CONVERT((v != v ? 0x7e00 : bits) | as_uint##n(v) >> 31 << 15, ushort##n);           \
    }
HALF_CONVERSIONS(4)
HALF_CONVERSIONS(16)
OVERLOAD float from_half(ushort bits) { return from_half((ushort4)bits).x; }

// Asks for a cache line that will be read soon. The address need not be valid.
INLINE void fetch_early(global const void *address) { __builtin_prefetch((const void *)(ulong)address); }

INLINE void fetch_shared(global const void *start, uint nbytes, uint item, uint items) {
    ROLLED for (uint at = item * 128; at < nbytes; at += items * 128)
        fetch_early((global const uchar *)start + at);
}

INLINE float4 from_bytes(uint word) { return CONVERT(as_char4(word), float4); }

INLINE void await_inputs(void) {}
INLINE void wg_sync(void) {}

INLINE uint local_add(local uint *counter, uint amount) {
    *counter += amount;
    return *counter - amount;
}

#define atomic_add __sync_fetch_and_add
#define atomic_or __sync_fetch_and_or
OVERLOAD uint bitselect(uint a, uint b, uint from_b) { return a & ~from_b | b & from_b; }
