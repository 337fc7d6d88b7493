// Moving between a row of bytes and the few vectors of 32-bit lanes that hold the same elements.
#ifndef CPU_VECTOR_NARROW_H
#define CPU_VECTOR_NARROW_H

#include "cpu/vector/bytes.h"

// Widens the first `count` of VEC_LANES bytes, and reads no others.
VEC_INLINE ivec ivec_load_bytes(const uint8_t *source, bool is_signed, int64_t count) {
#if defined(CPU_BUILD_AVX512)
    __m128i bytes = count >= VEC_LANES ? _mm_loadu_si128((const __m128i *)source)
                                       : _mm_maskz_loadu_epi8((__mmask16)((1u << count) - 1), source);
    return (ivec)(is_signed ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
#else
    uint8_t padded[VEC_LANES] = {0};
    if (count < VEC_LANES) source = memcpy(padded, source, (size_t)count);
#if defined(CPU_BUILD_AVX2)
    __m128i bytes = _mm_loadl_epi64((const __m128i *)source);
    return (ivec)(is_signed ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
    ivec wide = {source[0], source[1], source[2], source[3]};
    return is_signed ? (wide ^ 128) - 128 : wide;
#endif
#endif
}

// Widens twice as many unsigned bytes to 16 bits.
VEC_INLINE u16_vec u16_vec_load_bytes(const uint8_t *source) {
#if defined(CPU_BUILD_AVX512)
    return (u16_vec)_mm512_cvtepu8_epi16(_mm256_loadu_si256((const __m256i *)source));
#elif defined(CPU_BUILD_AVX2)
    return (u16_vec)_mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)source));
#else
    return (u16_vec){source[0], source[1], source[2], source[3], source[4], source[5], source[6], source[7]};
#endif
}

// The most vectors that narrow_to_bytes takes.
#if defined(CPU_BUILD_AVX512) || defined(CPU_BUILD_NEON)
#define VEC_NARROWED 4
#else
#define VEC_NARROWED 2
#endif

typedef uint8_t byte_row __attribute__((vector_size(VEC_NARROWED * VEC_LANES)));

typedef struct byte_limits {
    byte_row lowest, highest;
    uint8_t zero, flip;
} byte_limits;

VEC_INLINE void store_byte_row(uint8_t *target, byte_row row, int64_t count) {
    if (count == sizeof row) {
        memcpy(target, &row, sizeof row);
        return;
    }
#if defined(CPU_BUILD_AVX512)
    if (count <= VEC_LANES)
        _mm_mask_storeu_epi8(target, (__mmask16)((1u << count) - 1), _mm512_castsi512_si128((__m512i)row));
    else if (count <= 2 * VEC_LANES)
        _mm256_mask_storeu_epi8(target, (__mmask32)((1ull << count) - 1), _mm512_castsi512_si256((__m512i)row));
    else
        _mm512_mask_storeu_epi8(target, (1ull << count) - 1, (__m512i)row);
#else
    const byte_row spilled = row;
    if (count == sizeof row / 2)
        memcpy(target, &row, sizeof row / 2);
    else
        memcpy(target, &spilled, (size_t)count % sizeof row);
#endif
}

// The elements of `vectors` vectors as clamp(x + zero, 0, 255). A `zero` that is the constant 0 costs nothing.
VEC_INLINE byte_row saturate_to_bytes(const ivec *x, int vectors, uint8_t zero) {
    const bool adds = !__builtin_constant_p(zero) || zero;
#if defined(CPU_BUILD_AVX512)
    __m512i whole[VEC_NARROWED];
    VEC_UNROLL
    for (int v = 0; v < VEC_NARROWED; v++) whole[v] = (__m512i)x[v < vectors ? v : 0];
    __m512i low = _mm512_packs_epi32(whole[0], whole[1]), high = _mm512_packs_epi32(whole[2], whole[3]);
    if (adds) low = _mm512_adds_epi16(low, _mm512_set1_epi16(zero));
    if (adds) high = _mm512_adds_epi16(high, _mm512_set1_epi16(zero));
    const ivec order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return (byte_row)_mm512_permutexvar_epi32((__m512i)order, _mm512_packus_epi16(low, vectors > 2 ? high : low));
#elif defined(CPU_BUILD_AVX2)
    __m256i words = _mm256_packs_epi32((__m256i)x[0], (__m256i)x[vectors - 1]);
    if (adds) words = _mm256_adds_epi16(words, _mm256_set1_epi16(zero));
    __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    return (byte_row)_mm_shuffle_epi32(bytes, _MM_SHUFFLE(3, 1, 2, 0));
#elif defined(CPU_BUILD_NEON)
    int16x4_t words[VEC_NARROWED];
    VEC_UNROLL
    for (int v = 0; v < VEC_NARROWED; v++) words[v] = vqmovn_s32((int32x4_t)x[v < vectors ? v : 0]);
    int16x8_t low = vcombine_s16(words[0], words[1]), high = vcombine_s16(words[2], words[3]);
    if (adds) low = vqaddq_s16(low, vdupq_n_s16(zero));
    if (adds) high = vqaddq_s16(high, vdupq_n_s16(zero));
    return (byte_row)vcombine_u8(vqmovun_s16(low), vqmovun_s16(high));
#else
    byte_row row = {0};
    for (int v = 0; v < vectors; v++) {
        for (int lane = 0; lane < VEC_LANES; lane++) {
            const int64_t value = (int64_t)x[v][lane] + (adds ? zero : 0);
            row[v * VEC_LANES + lane] = (uint8_t)(value < 0 ? 0 : value < UINT8_MAX ? value : UINT8_MAX);
        }
    }
    return row;
#endif
}

// The same as clamp(x + zero, lowest, highest) ^ flip.
VEC_INLINE byte_row narrow_to_bytes(const ivec *x, int vectors, const byte_limits *limits) {
    byte_row row = saturate_to_bytes(x, vectors, limits->zero);
#if defined(CPU_BUILD_AVX512)
    row = (byte_row)_mm512_min_epu8(_mm512_max_epu8((__m512i)row, (__m512i)limits->lowest), (__m512i)limits->highest);
#elif defined(CPU_BUILD_AVX2)
    row = (byte_row)_mm_min_epu8(_mm_max_epu8((__m128i)row, (__m128i)limits->lowest), (__m128i)limits->highest);
#elif defined(CPU_BUILD_NEON)
    row = (byte_row)vminq_u8(vmaxq_u8((uint8x16_t)row, (uint8x16_t)limits->lowest), (uint8x16_t)limits->highest);
#else
    for (int i = 0; i < vectors * VEC_LANES; i++) {
        const uint8_t value = row[i] > limits->lowest[i] ? row[i] : limits->lowest[i];
        row[i] = value < limits->highest[i] ? value : limits->highest[i];
    }
#endif
    return row ^ limits->flip;
}

#endif
