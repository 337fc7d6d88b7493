// The vector interface that every kernel is written over. Files in kernels/ are compiled once for each
// instruction set, with CPU_ISA naming it.
//
// `vec` is VEC_LANES floats, and takes C's arithmetic operators. Each instruction set's header supplies:
//   VEC_LANES
//   vec_splat(x), vec_load(p), vec_store(p, v)       pointers need no alignment
//   vec_load_part(p, n), vec_store_part(p, v, n)     0 <= n <= VEC_LANES; other lanes load as 0, memory untouched
//   vec_load_f16(p)                                 VEC_LANES float16 values
//   vec_fma(a, b, c)                                 a * b + c, rounded once where the hardware can
//   vec_max(a, b), vec_min(a, b)                     `b` if either is NaN, so put data that must propagate last
//   vec_less(a, b), vec_equal(a, b)                  a vec_mask, false for NaN
//   vec_select(mask, a, b), vec_sqrt(v), vec_round(v) (ties to even)
//   vec_scale2(v, n)                                 v * 2^n for whole n from VEC_SCALE_FLOOR, which gives 0, to 127
//   vec_reduce_add(v), vec_reduce_max(v)                       over the lanes
//   vec_transpose(rows)                              VEC_LANES vectors, in place
#ifndef CPU_VECTOR_VECTOR_H
#define CPU_VECTOR_VECTOR_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

// VEC_UNROLL fully unrolls the next loop, whose trip count is a small constant, so that arrays of vectors stay in
// registers. Under the sanitizers, instrumenting all those copies would take the compiler many minutes.
#if defined(CPU_BUILD_COMPACT)
#define VEC_INLINE static inline
#define VEC_UNROLL
#else
#define VEC_INLINE static inline __attribute__((always_inline))
#if defined(__clang__)
#define VEC_UNROLL _Pragma("unroll")
#else
#define VEC_UNROLL _Pragma("GCC unroll 32")
#endif
#endif

// An unrolled loop from 0 to `count` - 1, where `count` becomes a constant only by inlining. Clang unrolls before it
// inlines, so it needs the constant bound `most` to keep arrays of vectors in registers.
// NOLINTNEXTLINE(bugprone-macro-parentheses): `i` is the name of a variable
#define VEC_FOR(i, most, count) VEC_UNROLL for (int i = 0; i < (most); i++) if (i < (count))

#define VEC_SCALE_FLOOR (-127.0f)

#if defined(CPU_BUILD_AVX512)
#include "cpu/vector/avx512.h"
#elif defined(CPU_BUILD_AVX2)
#include "cpu/vector/avx2.h"
#elif defined(CPU_BUILD_NEON)
#include "cpu/vector/neon.h"
#else
#include "cpu/vector/portable.h"
#endif

// The same bits as 32-bit integers, with C's operators.
typedef int32_t ivec __attribute__((vector_size(VEC_LANES * 4)));

// The name of this instruction set's copy of a table of kernels: fr_cpu_gemm_avx2.
#define CPU_KERNELS(family) CPU_JOIN(fr_cpu_##family##_, CPU_ISA)
#define CPU_JOIN(a, b) CPU_JOIN_EXPANDED(a, b)
#define CPU_JOIN_EXPANDED(a, b) a##b
// Begins the definition of a micro-kernel that kernel_table.c lists, such as fr_cpu_gemm_4x3_avx2. Its parameters
// follow.
#define CPU_MICROKERNEL(signature, name, rows, vectors)             \
    cpu_##signature##_fn CPU_MICROKERNEL_NAME(name, rows, vectors); \
    void CPU_MICROKERNEL_NAME(name, rows, vectors)
#define CPU_MICROKERNEL_NAME(name, rows, vectors) CPU_JOIN(fr_cpu_##name##_##rows##x##vectors##_, CPU_ISA)

VEC_INLINE vec vec_zero(void) {
    return vec_splat(0.0f);
}

VEC_INLINE vec vec_abs(vec v) {
    return (vec)((ivec)v & INT32_MAX);
}

// `magnitude`, which is not negative, with the sign of `sign`.
VEC_INLINE vec vec_with_sign(vec magnitude, vec sign) {
    return (vec)((ivec)magnitude | ((ivec)sign & INT32_MIN));
}

// Loads or stores as many of the `left` elements as fit in a vector.
VEC_INLINE vec vec_load_upto(const float *source, int64_t left) {
    return left >= VEC_LANES ? vec_load(source) : vec_load_part(source, (int)left);
}

VEC_INLINE void vec_store_upto(float *target, vec v, int64_t left) {
    if (left >= VEC_LANES)
        vec_store(target, v);
    else
        vec_store_part(target, v, (int)left);
}

// True in the first `count` lanes.
VEC_INLINE vec_mask vec_first_lanes(int64_t count) {
    static const float lanes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vec_less(vec_load(lanes), vec_splat((float)count));
}

// Lane i of the result is lane i ^ distance of `v`, for a distance below VEC_EXCHANGE_LANES.
#if defined(CPU_BUILD_AVX512) || defined(CPU_BUILD_AVX2)
#define VEC_EXCHANGE_LANES VEC_LANES
#else
#define VEC_EXCHANGE_LANES 1
#endif
VEC_INLINE vec vec_exchange(vec v, int distance) {
#if defined(CPU_BUILD_AVX512)
    return _mm512_permutexvar_ps((__m512i)((ivec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} ^ distance), v);
#elif defined(CPU_BUILD_AVX2)
    return _mm256_permutevar8x32_ps(v, (__m256i)((ivec){0, 1, 2, 3, 4, 5, 6, 7} ^ distance));
#else
    (void)distance;
    return v;
#endif
}

// A bit for each lane that is not 0, which a NaN is not.
VEC_INLINE unsigned vec_nonzero_bits(vec v) {
#if defined(CPU_BUILD_AVX512)
    return _mm512_cmp_ps_mask(v, vec_zero(), _CMP_NEQ_UQ);
#elif defined(CPU_BUILD_AVX2)
    return (unsigned)_mm256_movemask_ps(_mm256_cmp_ps(v, vec_zero(), _CMP_NEQ_UQ));
#else
    unsigned bits = 0;
    for (int lane = 0; lane < VEC_LANES; lane++) bits |= (unsigned)(v[lane] != 0) << lane;
    return bits;
#endif
}

// vec_load for a value that is used several times. Otherwise the compiler may load it again in each instruction.
VEC_INLINE vec vec_load_once(const float *source) {
    vec v = vec_load(source);
#if defined(CPU_BUILD_AVX512) || defined(CPU_BUILD_AVX2)
    __asm__("" : "+v"(v));
#endif
    return v;
}

// vec_fma(a, b, sum), kept in the register of `sum`. Left to choose among x86's three forms in an unrolled loop that
// needs every register, the compiler moves sums about and spills some.
VEC_INLINE vec vec_fma_in_place(vec sum, vec a, vec b) {
#if defined(CPU_BUILD_AVX2) || defined(CPU_BUILD_AVX512)
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return vec_fma(a, b, sum);
#endif
}

// Whether any bit is set.
VEC_INLINE bool vec_any(ivec bits) {
#if defined(CPU_BUILD_AVX512)
    return _mm512_test_epi32_mask((__m512i)bits, (__m512i)bits);
#elif defined(CPU_BUILD_AVX2)
    return !_mm256_testz_si256((__m256i)bits, (__m256i)bits);
#else
    return (bits[0] | bits[1]) | (bits[2] | bits[3]);
#endif
}

// Whether any lane is other than 0. NaN counts.
VEC_INLINE bool vec_any_nonzero(vec v) {
    return vec_any((ivec)vec_abs(v));
}

VEC_INLINE ivec vec_int_max(ivec a, ivec b) {
#if defined(CPU_BUILD_AVX512)
    return (ivec)_mm512_max_epi32((__m512i)a, (__m512i)b);
#elif defined(CPU_BUILD_AVX2)
    return (ivec)_mm256_max_epi32((__m256i)a, (__m256i)b);
#else
    return b ^ ((a ^ b) & (a > b));
#endif
}

// Prefetches a line into L2. The address need not be valid.
VEC_INLINE void vec_prefetch(uintptr_t address) {
    __builtin_prefetch((const void *)address, 0, 2);
}

// The same into L1.
VEC_INLINE void vec_prefetch_l1(uintptr_t address) {
    __builtin_prefetch((const void *)address, 0, 3);
}

#endif
