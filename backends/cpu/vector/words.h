// Integer vectors whose 32-bit lanes each hold two int16, and dot products of those.
#ifndef CPU_VECTOR_WORDS_H
#define CPU_VECTOR_WORDS_H

#include "cpu/vector/bytes.h"

#if defined(CPU_BUILD_AVX512) || defined(CPU_BUILD_AVX2)
#define VEC_IS_X86 1
#else
#define VEC_IS_X86 0
#endif

VEC_INLINE void uvec_store(void *target, uvec v) {
    memcpy(target, &v, sizeof v);
}

// Rounds to the nearest integer, ties to even.
VEC_INLINE ivec vec_to_int(vec v) {
#if defined(CPU_BUILD_AVX512)
    return (ivec)_mm512_cvtps_epi32(v);
#elif defined(CPU_BUILD_AVX2)
    return (ivec)_mm256_cvtps_epi32(v);
#elif defined(CPU_BUILD_NEON)
    return (ivec)vcvtnq_s32_f32(v);
#else
    return __builtin_convertvector(vec_round(v), ivec);
#endif
}

VEC_INLINE vec vec_from_int(ivec v) {
    return __builtin_convertvector(v, vec);
}

// VEC_LANES int16 values.
VEC_INLINE vec vec_load_i16(const int16_t *source) {
#if defined(CPU_BUILD_AVX512)
    return _mm512_cvtepi32_ps(_mm512_cvtepi16_epi32(_mm256_loadu_si256((const __m256i *)source)));
#elif defined(CPU_BUILD_AVX2)
    return _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(_mm_loadu_si128((const __m128i *)source)));
#else
    int16_t values[VEC_LANES];
    memcpy(values, source, sizeof values);
    return (vec){values[0], values[1], values[2], values[3]};
#endif
}

// The lanes of `first` and then those of `second`, which all fit in 16 bits.
VEC_INLINE uvec narrow_to_i16(ivec first, ivec second) {
#if defined(CPU_BUILD_AVX512)
    return (uvec)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7),
                                          _mm512_packs_epi32((__m512i)first, (__m512i)second));
#elif defined(CPU_BUILD_AVX2)
    return (uvec)_mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)first, (__m256i)second), 0xd8);
#else
    return (uvec)__builtin_shufflevector((i16_vec)first, (i16_vec)second, 0, 2, 4, 6, 8, 10, 12, 14);
#endif
}

// A *pair vector* has two int16 for each lane, in the order that add_dot_words wants. That is side by side, but NEON
// has all the first ones and then all the second ones.
VEC_INLINE uvec join_pairs(ivec first, ivec second) {
#if defined(CPU_BUILD_NEON)
    return narrow_to_i16(first, second);
#else
    return ((uvec)first & 0xffff) | (uvec)second << 16;
#endif
}

// The first (0) or second (1) of each pair.
VEC_INLINE ivec half_of_pairs(uvec pairs, int which) {
#if defined(CPU_BUILD_NEON)
    return (ivec)(which ? vmovl_high_s16((int16x8_t)pairs) : vmovl_s16(vget_low_s16((int16x8_t)pairs)));
#else
    return (ivec)(pairs << (which ? 0 : 16)) >> 16;
#endif
}

// Adds the dot product of each pair with the word that fills `words`. Sums wrap.
VEC_INLINE uvec add_dot_words(uvec sum, uvec words, uvec pairs) {
#if VEC_IS_X86
    uvec products; // may take the register of an operand that is not needed again
    __asm__ volatile("vpmaddwd %2, %1, %0" : "=v"(products) : "v"(words), "v"(pairs));
    __asm__ volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(products));
    return sum;
#elif defined(CPU_BUILD_NEON)
    int32x4_t half = vmlal_laneq_s16((int32x4_t)sum, vget_low_s16((int16x8_t)pairs), (int16x8_t)words, 0);
    return (uvec)vmlal_high_laneq_s16(half, (int16x8_t)pairs, (int16x8_t)words, 1);
#else
    return sum + (uvec)(half_of_pairs(words, 0) * half_of_pairs(pairs, 0)) +
           (uvec)(half_of_pairs(words, 1) * half_of_pairs(pairs, 1));
#endif
}

// The same in one instruction, which needs CPU_HAS_AVX512_VNNI or CPU_HAS_AVX_VNNI.
VEC_INLINE uvec add_dot_words_vnni(uvec sum, uvec words, uvec pairs) {
#if defined(CPU_BUILD_AVX512)
    __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(words), "v"(pairs));
    return sum;
#elif defined(CPU_BUILD_AVX2)
    __asm__ volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(words), "x"(pairs));
    return sum;
#else
    return add_dot_words(sum, words, pairs);
#endif
}

#if VEC_IS_X86
// Either of those, with `pairs` as an operand in memory.
VEC_INLINE uvec add_dot_words_at(uvec sum, uvec words, const uint32_t *pairs, bool has_vnni) {
    const uvec *operand = (const uvec *)pairs;
    uvec products;
    if (!has_vnni)
        __asm__ volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
                         : "+v"(sum), "=&v"(products)
                         : "v"(words), "m"(*operand));
    else if (VEC_LANES == 16)
        __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(words), "m"(*operand));
    else
        __asm__ volatile("%{vex%} vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(words), "m"(*operand));
    return sum;
}
#endif

// These three stay in the order in which they are written, so that the compiler does not start more of them than
// there are registers for.
VEC_INLINE uvec uvec_load_in_order(const uint32_t *source) {
    uvec v = uvec_load(source);
#if VEC_IS_X86
    __asm__ volatile("" : "+v"(v));
#endif
    return v;
}

VEC_INLINE uvec uvec_splat_in_order(const uint32_t *word) {
#if VEC_IS_X86
    uvec v;
    __asm__ volatile("vbroadcastss %1, %0" : "=v"(v) : "m"(*(const char(*)[4])word));
    return v;
#else
    return uvec_splat(word);
#endif
}

VEC_INLINE uvec add_i16_in_order(uvec a, uvec b) {
#if VEC_IS_X86
    uvec sum;
    __asm__ volatile("vpaddw %2, %1, %0" : "=v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return (uvec)((u16_vec)a + (u16_vec)b);
#endif
}

#endif
