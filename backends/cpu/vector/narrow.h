// Moving between a row of bytes and the few vectors of 32-bit lanes that hold the same elements.
#ifndef CPU_VECTOR_NARROW_H
#define CPU_VECTOR_NARROW_H

#include "cpu/vector/formats.h"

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

// The most vectors that vec_store_rounded takes.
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
    _mm512_mask_storeu_epi8(target, (1ull << count) - 1, (__m512i)row);
#else
    const byte_row spilled = row;
    if (count == sizeof row / 2)
        memcpy(target, &row, sizeof row / 2);
    else
        memcpy(target, &spilled, (size_t)count % sizeof row);
#endif
}

// Far outside the range of a byte, whatever its zero point.
#define BEYOND_BYTES 1024.0f

// Stores the first `count` elements of `vectors` vectors as clamp(round(x) + zero, lowest, highest) ^ flip. Ties go to
// even, and NaN gives the lowest.
VEC_INLINE void vec_store_rounded(uint8_t *target, const vec *x, int vectors, const byte_limits *limits,
                                  int64_t count) {
    // x86 converts NaN and anything too large to the least integer, so only the upper end needs a limit there.
#if defined(CPU_BUILD_AVX512)
    __m512i whole[VEC_NARROWED];
    VEC_UNROLL
    for (int v = 0; v < VEC_NARROWED; v++)
        whole[v] = _mm512_cvtps_epi32(vec_min(vec_splat(BEYOND_BYTES), x[v < vectors ? v : 0]));
    const __m512i zero = _mm512_set1_epi16(limits->zero);
    __m512i low = _mm512_adds_epi16(_mm512_packs_epi32(whole[0], whole[1]), zero);
    __m512i high = vectors > 2 ? _mm512_adds_epi16(_mm512_packs_epi32(whole[2], whole[3]), zero) : low;
    const ivec order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    __m512i bytes = _mm512_permutexvar_epi32((__m512i)order, _mm512_packus_epi16(low, high));
    byte_row row = (byte_row)_mm512_min_epu8(_mm512_max_epu8(bytes, (__m512i)limits->lowest), (__m512i)limits->highest);
#elif defined(CPU_BUILD_AVX2)
    __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(vec_min(vec_splat(BEYOND_BYTES), x[0])),
                                       _mm256_cvtps_epi32(vec_min(vec_splat(BEYOND_BYTES), x[vectors - 1])));
    words = _mm256_adds_epi16(words, _mm256_set1_epi16(limits->zero));
    __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    bytes = _mm_shuffle_epi32(bytes, _MM_SHUFFLE(3, 1, 2, 0));
    byte_row row = (byte_row)_mm_min_epu8(_mm_max_epu8(bytes, (__m128i)limits->lowest), (__m128i)limits->highest);
#elif defined(CPU_BUILD_NEON)
    int16x4_t words[VEC_NARROWED];
    VEC_UNROLL
    for (int v = 0; v < VEC_NARROWED; v++)
        words[v] = vqmovn_s32(vcvtnq_s32_f32(vec_max(x[v < vectors ? v : 0], vec_splat(-BEYOND_BYTES))));
    const int16x8_t zero = vdupq_n_s16(limits->zero);
    uint8x16_t bytes = vcombine_u8(vqmovun_s16(vqaddq_s16(vcombine_s16(words[0], words[1]), zero)),
                                   vqmovun_s16(vqaddq_s16(vcombine_s16(words[2], words[3]), zero)));
    byte_row row = (byte_row)vminq_u8(vmaxq_u8(bytes, (uint8x16_t)limits->lowest), (uint8x16_t)limits->highest);
#else
    byte_row row = {0};
    for (int v = 0; v < vectors; v++) {
        vec whole = vec_round(vec_min(vec_max(x[v], vec_splat(-BEYOND_BYTES)), vec_splat(BEYOND_BYTES)));
        for (int lane = 0, i = v * VEC_LANES; lane < VEC_LANES; lane++, i++) {
            int value = (int)whole[lane] + limits->zero;
            value = value > limits->lowest[i] ? value : limits->lowest[i];
            row[i] = (uint8_t)(value < limits->highest[i] ? value : limits->highest[i]);
        }
    }
#endif
    store_byte_row(target, row ^ limits->flip, count);
}

#endif
