// Operations across the lanes of vectors.
#ifndef CPU_VECTOR_ACROSS_H
#define CPU_VECTOR_ACROSS_H

#include "cpu/vector/vector.h"

// Lane i of the result is the sum of the lanes of x[i]. It overwrites `x`.
VEC_INLINE vec vec_sum_each(vec x[VEC_LANES]) {
#if defined(CPU_BUILD_AVX512)
    VEC_UNROLL
    for (int i = 0; i < 8; i++)
        x[i] = _mm512_unpacklo_ps(x[2 * i], x[2 * i + 1]) + _mm512_unpackhi_ps(x[2 * i], x[2 * i + 1]);
    VEC_UNROLL
    for (int i = 0; i < 4; i++)
        x[i] = _mm512_shuffle_ps(x[2 * i], x[2 * i + 1], 0x44) + _mm512_shuffle_ps(x[2 * i], x[2 * i + 1], 0xee);
    VEC_UNROLL
    for (int i = 0; i < 2; i++)
        x[i] = _mm512_shuffle_f32x4(x[2 * i], x[2 * i + 1], 0x88) + _mm512_shuffle_f32x4(x[2 * i], x[2 * i + 1], 0xdd);
    return _mm512_shuffle_f32x4(x[0], x[1], 0x88) + _mm512_shuffle_f32x4(x[0], x[1], 0xdd);
#elif defined(CPU_BUILD_AVX2)
    VEC_UNROLL
    for (int i = 0; i < 4; i++)
        x[i] = _mm256_unpacklo_ps(x[2 * i], x[2 * i + 1]) + _mm256_unpackhi_ps(x[2 * i], x[2 * i + 1]);
    VEC_UNROLL
    for (int i = 0; i < 2; i++)
        x[i] = _mm256_shuffle_ps(x[2 * i], x[2 * i + 1], 0x44) + _mm256_shuffle_ps(x[2 * i], x[2 * i + 1], 0xee);
    return _mm256_permute2f128_ps(x[0], x[1], 0x20) + _mm256_permute2f128_ps(x[0], x[1], 0x31);
#elif defined(CPU_BUILD_NEON)
    return vpaddq_f32(vpaddq_f32(x[0], x[1]), vpaddq_f32(x[2], x[3]));
#else
    vec_transpose(x);
    return (x[0] + x[1]) + (x[2] + x[3]);
#endif
}

#endif
