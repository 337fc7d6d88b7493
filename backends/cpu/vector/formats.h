// Elements that are not float32.
#ifndef CPU_VECTOR_FORMATS_H
#define CPU_VECTOR_FORMATS_H

#include "cpu/vector/vector.h"

// Has the compiler vectorise the next loop, whose rounds are independent. It serves where lanes change width.
#define VEC_LOOP _Pragma("omp simd")

// Rounds to the nearest float16, ties to even.
VEC_INLINE void vec_store_half(uint16_t *target, vec v) {
#if defined(CPU_BUILD_AVX512)
    _mm256_storeu_si256((__m256i *)target, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(CPU_BUILD_AVX2)
    _mm_storeu_si128((__m128i *)target, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(CPU_BUILD_NEON)
    vst1_u16(target, vreinterpret_u16_f16(vcvt_f16_f32(v)));
#else
    for (int i = 0; i < VEC_LANES; i++) target[i] = fr_float_to_half(v[i]);
#endif
}

VEC_INLINE vec vec_load_half_upto(const uint16_t *source, int64_t left) {
    if (left >= VEC_LANES) return vec_load_half(source);
    uint16_t padded[VEC_LANES] = {0};
    memcpy(padded, source, (size_t)left * sizeof *source);
    return vec_load_half(padded);
}

VEC_INLINE void vec_store_half_upto(uint16_t *target, vec v, int64_t left) {
    uint16_t padded[VEC_LANES];
    vec_store_half(left >= VEC_LANES ? target : padded, v);
    if (left < VEC_LANES) memcpy(target, padded, (size_t)left * sizeof *target);
}

#endif
