// Operations across the lanes of vectors.
#ifndef CPU_VECTOR_ACROSS_H
#define CPU_VECTOR_ACROSS_H

#include "cpu/vector/vector.h"

VEC_INLINE vec vec_add_or_max(vec a, vec b, bool is_max) {
    return is_max ? vec_max(a, b) : a + b;
}

// Lane i of the result is the sum of the lanes of x[i], or their maximum if none is NaN. It overwrites `x`.
VEC_INLINE vec vec_reduce_each(vec x[VEC_LANES], bool is_max) {
#if defined(CPU_BUILD_AVX512)
    VEC_UNROLL
    for (int i = 0; i < 8; i++)
        x[i] = vec_add_or_max(_mm512_unpacklo_ps(x[2 * i], x[2 * i + 1]), _mm512_unpackhi_ps(x[2 * i], x[2 * i + 1]),
                              is_max);
    VEC_UNROLL
    for (int i = 0; i < 4; i++)
        x[i] = vec_add_or_max(_mm512_shuffle_ps(x[2 * i], x[2 * i + 1], 0x44),
                              _mm512_shuffle_ps(x[2 * i], x[2 * i + 1], 0xee), is_max);
    VEC_UNROLL
    for (int i = 0; i < 2; i++)
        x[i] = vec_add_or_max(_mm512_shuffle_f32x4(x[2 * i], x[2 * i + 1], 0x88),
                              _mm512_shuffle_f32x4(x[2 * i], x[2 * i + 1], 0xdd), is_max);
    return vec_add_or_max(_mm512_shuffle_f32x4(x[0], x[1], 0x88), _mm512_shuffle_f32x4(x[0], x[1], 0xdd), is_max);
#elif defined(CPU_BUILD_AVX2)
    VEC_UNROLL
    for (int i = 0; i < 4; i++)
        x[i] = vec_add_or_max(_mm256_unpacklo_ps(x[2 * i], x[2 * i + 1]), _mm256_unpackhi_ps(x[2 * i], x[2 * i + 1]),
                              is_max);
    VEC_UNROLL
    for (int i = 0; i < 2; i++)
        x[i] = vec_add_or_max(_mm256_shuffle_ps(x[2 * i], x[2 * i + 1], 0x44),
                              _mm256_shuffle_ps(x[2 * i], x[2 * i + 1], 0xee), is_max);
    return vec_add_or_max(_mm256_permute2f128_ps(x[0], x[1], 0x20), _mm256_permute2f128_ps(x[0], x[1], 0x31), is_max);
#else
#if defined(CPU_BUILD_NEON)
    if (!is_max) return vpaddq_f32(vpaddq_f32(x[0], x[1]), vpaddq_f32(x[2], x[3]));
#endif
    vec_transpose(x);
    return vec_add_or_max(vec_add_or_max(x[0], x[1], is_max), vec_add_or_max(x[2], x[3], is_max), is_max);
#endif
}

VEC_INLINE vec vec_sum_each(vec x[VEC_LANES]) {
    return vec_reduce_each(x, false);
}

#endif
