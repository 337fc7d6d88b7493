// Operations across the lanes of vectors.
#ifndef CPU_VECTOR_ACROSS_H
#define CPU_VECTOR_ACROSS_H

#include "cpu/vector/vector.h"

// VEC_ADD_INTEGERS takes the lanes' bits as integers, whose sum wraps.
typedef enum vec_fold { VEC_ADD, VEC_MAX, VEC_ADD_INTEGERS } vec_fold;

VEC_INLINE vec vec_combine(vec a, vec b, vec_fold how) {
    typedef uint32_t bits __attribute__((vector_size(sizeof(vec))));
    return how == VEC_ADD ? a + b : how == VEC_MAX ? vec_max(a, b) : (vec)((bits)a + (bits)b);
}

// Lane i of the result is the sum of the lanes of x[i], or their maximum if none is NaN. It overwrites `x`.
VEC_INLINE vec vec_fold_each(vec x[VEC_LANES], vec_fold how) {
#if defined(CPU_BUILD_AVX512)
    VEC_UNROLL
    for (int i = 0; i < 8; i++)
        x[i] = vec_combine(_mm512_unpacklo_ps(x[2 * i], x[2 * i + 1]), _mm512_unpackhi_ps(x[2 * i], x[2 * i + 1]), how);
    VEC_UNROLL
    for (int i = 0; i < 4; i++)
        x[i] = vec_combine(_mm512_shuffle_ps(x[2 * i], x[2 * i + 1], 0x44),
                           _mm512_shuffle_ps(x[2 * i], x[2 * i + 1], 0xee), how);
    VEC_UNROLL
    for (int i = 0; i < 2; i++)
        x[i] = vec_combine(_mm512_shuffle_f32x4(x[2 * i], x[2 * i + 1], 0x88),
                           _mm512_shuffle_f32x4(x[2 * i], x[2 * i + 1], 0xdd), how);
    return vec_combine(_mm512_shuffle_f32x4(x[0], x[1], 0x88), _mm512_shuffle_f32x4(x[0], x[1], 0xdd), how);
#elif defined(CPU_BUILD_AVX2)
    VEC_UNROLL
    for (int i = 0; i < 4; i++)
        x[i] = vec_combine(_mm256_unpacklo_ps(x[2 * i], x[2 * i + 1]), _mm256_unpackhi_ps(x[2 * i], x[2 * i + 1]), how);
    VEC_UNROLL
    for (int i = 0; i < 2; i++)
        x[i] = vec_combine(_mm256_shuffle_ps(x[2 * i], x[2 * i + 1], 0x44),
                           _mm256_shuffle_ps(x[2 * i], x[2 * i + 1], 0xee), how);
    return vec_combine(_mm256_permute2f128_ps(x[0], x[1], 0x20), _mm256_permute2f128_ps(x[0], x[1], 0x31), how);
#else
#if defined(CPU_BUILD_NEON)
    if (how == VEC_ADD) return vpaddq_f32(vpaddq_f32(x[0], x[1]), vpaddq_f32(x[2], x[3]));
#endif
    vec_transpose(x);
    return vec_combine(vec_combine(x[0], x[1], how), vec_combine(x[2], x[3], how), how);
#endif
}

VEC_INLINE vec vec_reduce_each(vec x[VEC_LANES], bool is_max) {
    return vec_fold_each(x, is_max ? VEC_MAX : VEC_ADD);
}

VEC_INLINE vec vec_sum_each(vec x[VEC_LANES]) {
    return vec_reduce_each(x, false);
}

#endif
