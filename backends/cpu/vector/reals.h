// For kernels that serve float32 and float64 with one body. A `vec` then holds either, as the constant `is_double`
// says, and lengths and strides count 32-bit words.
#ifndef CPU_VECTOR_REALS_H
#define CPU_VECTOR_REALS_H

#include "cpu/vector/doubles.h"

VEC_INLINE vec real_splat(double x, bool is_double) {
    return is_double ? (vec)dvec_splat(x) : vec_splat((float)x);
}

// Element `index` of an array, in every lane.
VEC_INLINE vec real_splat_at(const void *reals, int64_t index, bool is_double) {
    return is_double ? real_splat(((const double *)reals)[index], true) : vec_splat(((const float *)reals)[index]);
}

VEC_INLINE vec real_multiply(vec a, vec b, bool is_double) {
    return is_double ? (vec)((dvec)a * (dvec)b) : a * b;
}

VEC_INLINE vec real_fma(vec a, vec b, vec c, bool is_double) {
    return is_double ? (vec)dvec_fma((dvec)a, (dvec)b, (dvec)c) : vec_fma(a, b, c);
}

// `b` if either is NaN.
VEC_INLINE vec real_max(vec a, vec b, bool is_double) {
    return is_double ? (vec)dvec_max((dvec)a, (dvec)b) : vec_max(a, b);
}

// Loads up to `left` words, from elements that lie `stride` words apart.
VEC_INLINE vec real_load_strided(const float *source, int64_t stride, int64_t left, bool is_double) {
    vec v = vec_zero();
    VEC_UNROLL
    for (int i = 0; i < VEC_LANES; i++)
        if (i < left) v[i] = is_double ? source[i / 2 * stride + i % 2] : source[i * stride];
    return v;
}

#endif
