// AVX2 with FMA and F16C. See vector.h.
#ifndef CPU_VECTOR_AVX2_H
#define CPU_VECTOR_AVX2_H

#include <immintrin.h>

#define CPU_ISA avx2
#define VEC_LANES 8

typedef float vec __attribute__((vector_size(32)));
typedef __m256 vec_mask;

VEC_INLINE vec vec_splat(float x) {
    return _mm256_set1_ps(x);
}

VEC_INLINE vec vec_load(const float *source) {
    return _mm256_loadu_ps(source);
}

VEC_INLINE void vec_store(float *target, vec v) {
    _mm256_storeu_ps(target, v);
}

VEC_INLINE __m256i avx2_first_lanes(int count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

VEC_INLINE vec vec_load_part(const float *source, int count) {
    return _mm256_maskload_ps(source, avx2_first_lanes(count));
}

VEC_INLINE void vec_store_part(float *target, vec v, int count) {
    _mm256_maskstore_ps(target, avx2_first_lanes(count), v);
}

VEC_INLINE vec vec_load_f16(const uint16_t *source) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)source));
}

VEC_INLINE vec vec_fma(vec a, vec b, vec c) {
    return _mm256_fmadd_ps(a, b, c);
}

VEC_INLINE vec vec_max(vec a, vec b) {
    return _mm256_max_ps(a, b);
}

VEC_INLINE vec vec_min(vec a, vec b) {
    return _mm256_min_ps(a, b);
}

VEC_INLINE vec_mask vec_less(vec a, vec b) {
    return _mm256_cmp_ps(a, b, _CMP_LT_OQ);
}

VEC_INLINE vec_mask vec_equal(vec a, vec b) {
    return _mm256_cmp_ps(a, b, _CMP_EQ_OQ);
}

VEC_INLINE vec vec_select(vec_mask mask, vec a, vec b) {
    return _mm256_blendv_ps(b, a, mask);
}

VEC_INLINE vec vec_sqrt(vec v) {
    return _mm256_sqrt_ps(v);
}

VEC_INLINE vec vec_round(vec v) {
    return _mm256_round_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

VEC_INLINE vec vec_scale2(vec v, vec n) {
    __m256i biased = _mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127));
    return v * _mm256_castsi256_ps(_mm256_slli_epi32(biased, 23));
}

VEC_INLINE float vec_reduce_add(vec v) {
    __m128 half = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    half += _mm_movehl_ps(half, half);
    return _mm_cvtss_f32(half + _mm_movehdup_ps(half));
}

VEC_INLINE float vec_reduce_max(vec v) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ps(half, _mm_movehdup_ps(half)));
}

VEC_INLINE void vec_transpose(vec rows[VEC_LANES]) {
    vec t[8];
    VEC_UNROLL
    for (int i = 0; i < 8; i += 4) { // 4x4 blocks inside each 128-bit lane
        vec a = _mm256_unpacklo_ps(rows[i], rows[i + 1]), b = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
        vec c = _mm256_unpacklo_ps(rows[i + 2], rows[i + 3]), d = _mm256_unpackhi_ps(rows[i + 2], rows[i + 3]);
        t[i] = _mm256_shuffle_ps(a, c, 0x44);
        t[i + 1] = _mm256_shuffle_ps(a, c, 0xee);
        t[i + 2] = _mm256_shuffle_ps(b, d, 0x44);
        t[i + 3] = _mm256_shuffle_ps(b, d, 0xee);
    }
    VEC_UNROLL
    for (int i = 0; i < 4; i++) { // then the blocks themselves
        rows[i] = _mm256_permute2f128_ps(t[i], t[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(t[i], t[i + 4], 0x31);
    }
}

#endif
