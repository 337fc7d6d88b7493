// AVX-512 (F, BW, DQ and VL). See vector.h.
#ifndef CPU_VECTOR_AVX512_H
#define CPU_VECTOR_AVX512_H

#include <immintrin.h>

#define CPU_ISA avx512
#define VEC_LANES 16

typedef float vec __attribute__((vector_size(64)));
typedef __mmask16 vec_mask;

VEC_INLINE vec vec_splat(float x) {
    return _mm512_set1_ps(x);
}

VEC_INLINE vec vec_load(const float *source) {
    return _mm512_loadu_ps(source);
}

VEC_INLINE void vec_store(float *target, vec v) {
    _mm512_storeu_ps(target, v);
}

VEC_INLINE vec vec_load_part(const float *source, int count) {
    return _mm512_maskz_loadu_ps((__mmask16)((1u << count) - 1), source);
}

VEC_INLINE void vec_store_part(float *target, vec v, int count) {
    _mm512_mask_storeu_ps(target, (__mmask16)((1u << count) - 1), v);
}

VEC_INLINE vec vec_load_f16(const uint16_t *source) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)source));
}

VEC_INLINE vec vec_fma(vec a, vec b, vec c) {
    return _mm512_fmadd_ps(a, b, c);
}

VEC_INLINE vec vec_max(vec a, vec b) {
    return _mm512_max_ps(a, b);
}

VEC_INLINE vec vec_min(vec a, vec b) {
    return _mm512_min_ps(a, b);
}

VEC_INLINE vec_mask vec_less(vec a, vec b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
}

VEC_INLINE vec_mask vec_equal(vec a, vec b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ);
}

VEC_INLINE vec vec_select(vec_mask mask, vec a, vec b) {
    return _mm512_mask_blend_ps(mask, b, a);
}

VEC_INLINE vec vec_sqrt(vec v) {
    return _mm512_sqrt_ps(v);
}

VEC_INLINE vec vec_round(vec v) {
    return _mm512_roundscale_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

VEC_INLINE vec vec_scale2(vec v, vec n) {
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(n, vec_splat(VEC_SCALE_FLOOR), _CMP_NEQ_UQ), v, n);
}

VEC_INLINE float vec_reduce_add(vec v) {
    return _mm512_reduce_add_ps(v);
}

VEC_INLINE float vec_reduce_max(vec v) {
    return _mm512_reduce_max_ps(v);
}

VEC_INLINE void vec_transpose(vec rows[VEC_LANES]) {
    vec t[16];
    VEC_UNROLL
    for (int i = 0; i < 16; i += 4) { // 4x4 blocks inside each 128-bit lane
        vec a = _mm512_unpacklo_ps(rows[i], rows[i + 1]), b = _mm512_unpackhi_ps(rows[i], rows[i + 1]);
        vec c = _mm512_unpacklo_ps(rows[i + 2], rows[i + 3]), d = _mm512_unpackhi_ps(rows[i + 2], rows[i + 3]);
        t[i] = _mm512_shuffle_ps(a, c, 0x44);
        t[i + 1] = _mm512_shuffle_ps(a, c, 0xee);
        t[i + 2] = _mm512_shuffle_ps(b, d, 0x44);
        t[i + 3] = _mm512_shuffle_ps(b, d, 0xee);
    }
    VEC_UNROLL
    for (int i = 0; i < 4; i++) { // then the blocks themselves
        vec a = _mm512_shuffle_f32x4(t[i], t[i + 4], 0x88), b = _mm512_shuffle_f32x4(t[i], t[i + 4], 0xdd);
        vec c = _mm512_shuffle_f32x4(t[i + 8], t[i + 12], 0x88), d = _mm512_shuffle_f32x4(t[i + 8], t[i + 12], 0xdd);
        rows[i] = _mm512_shuffle_f32x4(a, c, 0x88);
        rows[i + 4] = _mm512_shuffle_f32x4(b, d, 0x88);
        rows[i + 8] = _mm512_shuffle_f32x4(a, c, 0xdd);
        rows[i + 12] = _mm512_shuffle_f32x4(b, d, 0xdd);
    }
}

#endif
