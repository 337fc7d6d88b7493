// Vectors of float64. `dvec` is as wide as `vec`, so it has half the lanes, and takes C's arithmetic operators. Each
// function does what its namesake in vector.h does.
#ifndef CPU_VECTOR_DOUBLES_H
#define CPU_VECTOR_DOUBLES_H

#include <math.h>

#include "cpu/vector/vector.h"

#define DVEC_LANES (VEC_LANES / 2)

typedef double dvec __attribute__((vector_size(sizeof(vec))));
// The same bits as unsigned integers, with C's operators.
typedef uint64_t dvec_bits __attribute__((vector_size(sizeof(vec))));

#define DVEC_SIGN (UINT64_C(1) << 63)

#if defined(CPU_BUILD_AVX512)
#define DVEC_X86(name) _mm512_##name
typedef __mmask8 dvec_mask;
#elif defined(CPU_BUILD_AVX2)
#define DVEC_X86(name) _mm256_##name
typedef dvec dvec_mask;
#else
typedef dvec_bits dvec_mask;
#endif

// Whether vec_fma and dvec_fma round only once.
#if defined(DVEC_X86) || defined(CPU_BUILD_NEON)
#define VEC_HAS_FMA 1
#else
#define VEC_HAS_FMA 0
#endif

VEC_INLINE dvec dvec_splat(double x) {
#if defined(DVEC_X86)
    return DVEC_X86(set1_pd)(x);
#else
    return (dvec){x, x};
#endif
}

VEC_INLINE dvec dvec_zero(void) {
    return dvec_splat(0);
}

VEC_INLINE dvec dvec_load(const double *source) {
    dvec v;
    memcpy(&v, source, sizeof v);
    return v;
}

VEC_INLINE void dvec_store(double *target, dvec v) {
    memcpy(target, &v, sizeof v);
}

VEC_INLINE dvec dvec_fma(dvec a, dvec b, dvec c) {
#if defined(DVEC_X86)
    return DVEC_X86(fmadd_pd)(a, b, c);
#elif defined(CPU_BUILD_NEON)
    return vfmaq_f64(c, a, b);
#else
    return a * b + c;
#endif
}

VEC_INLINE dvec_mask dvec_less(dvec a, dvec b) {
#if defined(CPU_BUILD_AVX512)
    return _mm512_cmp_pd_mask(a, b, _CMP_LT_OQ);
#elif defined(CPU_BUILD_AVX2)
    return _mm256_cmp_pd(a, b, _CMP_LT_OQ);
#else
    return (dvec_mask)(a < b);
#endif
}

VEC_INLINE dvec_mask dvec_equal(dvec a, dvec b) {
#if defined(CPU_BUILD_AVX512)
    return _mm512_cmp_pd_mask(a, b, _CMP_EQ_OQ);
#elif defined(CPU_BUILD_AVX2)
    return _mm256_cmp_pd(a, b, _CMP_EQ_OQ);
#else
    return (dvec_mask)(a == b);
#endif
}

VEC_INLINE dvec dvec_select(dvec_mask mask, dvec a, dvec b) {
#if defined(CPU_BUILD_AVX512)
    return _mm512_mask_blend_pd(mask, b, a);
#elif defined(CPU_BUILD_AVX2)
    return _mm256_blendv_pd(b, a, mask);
#else
    return (dvec)((mask & (dvec_bits)a) | (~mask & (dvec_bits)b));
#endif
}

// These two give `b` if either is NaN.
VEC_INLINE dvec dvec_max(dvec a, dvec b) {
#if defined(DVEC_X86)
    return DVEC_X86(max_pd)(a, b);
#else
    return dvec_select(dvec_less(b, a), a, b);
#endif
}

VEC_INLINE dvec dvec_min(dvec a, dvec b) {
#if defined(DVEC_X86)
    return DVEC_X86(min_pd)(a, b);
#else
    return dvec_select(dvec_less(a, b), a, b);
#endif
}

VEC_INLINE dvec dvec_clamp(dvec x, dvec low, dvec high) {
    return dvec_min(high, dvec_max(low, x));
}

VEC_INLINE dvec dvec_abs(dvec v) {
    return (dvec)((dvec_bits)v & ~DVEC_SIGN);
}

VEC_INLINE dvec dvec_with_sign(dvec magnitude, dvec sign) {
    return (dvec)((dvec_bits)magnitude | ((dvec_bits)sign & DVEC_SIGN));
}

VEC_INLINE dvec dvec_sqrt(dvec v) {
#if defined(DVEC_X86)
    return DVEC_X86(sqrt_pd)(v);
#elif defined(CPU_BUILD_NEON)
    return vsqrtq_f64(v);
#else
    return (dvec){sqrt(v[0]), sqrt(v[1])};
#endif
}

VEC_INLINE dvec dvec_round(dvec v) {
#if defined(CPU_BUILD_AVX512)
    return _mm512_roundscale_pd(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(CPU_BUILD_AVX2)
    return _mm256_round_pd(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(CPU_BUILD_NEON)
    return vrndnq_f64(v);
#else
    dvec size = dvec_abs(v), whole = dvec_splat(0x1p52);
    return dvec_with_sign(dvec_select(dvec_less(size, whole), (size + whole) - whole, size), v);
#endif
}

// Whether the mask holds in any lane.
VEC_INLINE bool dvec_any(dvec_mask mask) {
#if defined(CPU_BUILD_AVX512)
    return mask != 0;
#else
    return vec_any((ivec)mask);
#endif
}

// The lanes of `v` as two vectors, with the first lanes in halves[0].
VEC_INLINE void dvec_widen(vec v, dvec halves[2]) {
#if defined(CPU_BUILD_AVX512)
    halves[0] = _mm512_cvtps_pd(_mm512_castps512_ps256(v));
    halves[1] = _mm512_cvtps_pd(_mm512_extractf32x8_ps(v, 1));
#elif defined(CPU_BUILD_AVX2)
    halves[0] = _mm256_cvtps_pd(_mm256_castps256_ps128(v));
    halves[1] = _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1));
#else
    halves[0] = (dvec){v[0], v[1]};
    halves[1] = (dvec){v[2], v[3]};
#endif
}

// The reverse, which rounds to nearest.
VEC_INLINE vec dvec_narrow(dvec first, dvec second) {
#if defined(CPU_BUILD_AVX512)
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(first)), _mm512_cvtpd_ps(second), 1);
#elif defined(CPU_BUILD_AVX2)
    return _mm256_set_m128(_mm256_cvtpd_ps(second), _mm256_cvtpd_ps(first));
#else
    return (vec){(float)first[0], (float)first[1], (float)second[0], (float)second[1]};
#endif
}

#endif
