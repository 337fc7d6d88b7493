// Loading and storing vectors of floats as float16, bfloat16, int8 or uint8.
#ifndef CPU_VECTOR_FORMATS_H
#define CPU_VECTOR_FORMATS_H

#include <stdbool.h>

#include "cpu/vector/vector.h"

// Tells the compiler to vectorise the next loop, whose iterations are independent. It is for loops that mix element
// widths, which `vec` cannot express.
#define VEC_LOOP _Pragma("omp simd")

// Rounds to the nearest float16, ties to even.
VEC_INLINE void vec_store_f16(uint16_t *target, vec v) {
#if defined(CPU_BUILD_AVX512)
    _mm256_storeu_si256((__m256i *)target, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(CPU_BUILD_AVX2)
    _mm_storeu_si128((__m128i *)target, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(CPU_BUILD_NEON)
    vst1_u16(target, vreinterpret_u16_f16(vcvt_f16_f32(v)));
#else
    for (int i = 0; i < VEC_LANES; i++) target[i] = fr_float_to_float16(v[i]);
#endif
}

// VEC_LANES bfloat16 values.
VEC_INLINE vec vec_load_bf16(const uint16_t *source) {
#if defined(CPU_BUILD_AVX512)
    return (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)source)), 16);
#elif defined(CPU_BUILD_AVX2)
    return (vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)source)), 16);
#elif defined(CPU_BUILD_NEON)
    return (vec)vshll_n_u16(vld1_u16(source), 16);
#else
    typedef uint32_t words __attribute__((vector_size(sizeof(vec))));
    return (vec)((words){source[0], source[1], source[2], source[3]} << 16);
#endif
}

// VEC_LANES bytes, as int8 or uint8.
VEC_INLINE vec vec_load_bytes(const uint8_t *source, bool is_signed) {
#if defined(CPU_BUILD_AVX512)
    __m128i bytes = _mm_loadu_si128((const __m128i *)source);
    return _mm512_cvtepi32_ps(is_signed ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
#elif defined(CPU_BUILD_AVX2)
    __m128i bytes = _mm_loadl_epi64((const __m128i *)source);
    return _mm256_cvtepi32_ps(is_signed ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
    ivec wide = {source[0], source[1], source[2], source[3]};
    return __builtin_convertvector(is_signed ? (wide ^ 128) - 128 : wide, vec);
#endif
}

// Stores the low byte of each lane, which is a whole number from -128 to 255.
VEC_INLINE void vec_store_bytes(uint8_t *target, vec v) {
    ivec wide = __builtin_convertvector(v, ivec);
#if defined(CPU_BUILD_AVX512)
    _mm_storeu_si128((__m128i *)target, _mm512_cvtepi32_epi8((__m512i)wide));
#elif defined(CPU_BUILD_AVX2)
    __m256i halves = _mm256_shuffle_epi8((__m256i)wide, _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64((__m128i *)target,
                     _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
#else
    for (int i = 0; i < VEC_LANES; i++) target[i] = (uint8_t)wide[i];
#endif
}

VEC_INLINE vec vec_load_bytes_upto(const uint8_t *source, bool is_signed, int64_t left) {
    if (left >= VEC_LANES) return vec_load_bytes(source, is_signed);
    uint8_t padded[VEC_LANES] = {0};
    memcpy(padded, source, (size_t)left);
    return vec_load_bytes(padded, is_signed);
}

VEC_INLINE void vec_store_bytes_upto(uint8_t *target, vec v, int64_t left) {
    uint8_t padded[VEC_LANES];
    vec_store_bytes(left >= VEC_LANES ? target : padded, v);
    if (left < VEC_LANES) memcpy(target, padded, (size_t)left);
}

VEC_INLINE vec vec_load_f16_upto(const uint16_t *source, int64_t left) {
    if (left >= VEC_LANES) return vec_load_f16(source);
    uint16_t padded[VEC_LANES] = {0};
    memcpy(padded, source, (size_t)left * sizeof *source);
    return vec_load_f16(padded);
}

VEC_INLINE void vec_store_f16_upto(uint16_t *target, vec v, int64_t left) {
    uint16_t padded[VEC_LANES];
    vec_store_f16(left >= VEC_LANES ? target : padded, v);
    if (left < VEC_LANES) memcpy(target, padded, (size_t)left * sizeof *target);
}

VEC_INLINE vec vec_load_bf16_upto(const uint16_t *source, int64_t left) {
    if (left >= VEC_LANES) return vec_load_bf16(source);
    uint16_t padded[VEC_LANES] = {0};
    memcpy(padded, source, (size_t)left * sizeof *source);
    return vec_load_bf16(padded);
}

// Rounds to the nearest bfloat16, ties to even. A NaN is made quiet, so that dropping its low bits leaves a NaN.
VEC_INLINE vec vec_round_to_bf16(vec v) {
    typedef uint32_t words __attribute__((vector_size(sizeof(vec))));
    words bits = (words)v, is_nan = (words)((bits & 0x7fffffffu) > 0x7f800000u);
    words rounded = bits + 0x7fffu + (bits >> 16 & 1u);
    return (vec)(((is_nan & (bits | 0x400000u)) | (~is_nan & rounded)) & 0xffff0000u);
}

VEC_INLINE void vec_store_bf16_upto(uint16_t *target, vec v, int64_t left) {
    typedef int16_t halves __attribute__((vector_size(sizeof(vec) / 2)));
    halves narrow = __builtin_convertvector((ivec)vec_round_to_bf16(v) >> 16, halves);
    if (left >= VEC_LANES)
        memcpy(target, &narrow, sizeof narrow);
    else
        memcpy(target, &narrow, (size_t)left * sizeof *target);
}

#endif
