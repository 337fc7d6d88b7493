// For kernels that serve float32 and float64 with one body. A `vec` then holds either, as the constant `is_double`
// says, and lengths and strides count 32-bit words.
#ifndef CPU_VECTOR_REALS_H
#define CPU_VECTOR_REALS_H

#include "cpu/vector/vector.h"

typedef double real_doubles __attribute__((vector_size(sizeof(vec))));
typedef int64_t real_bits __attribute__((vector_size(sizeof(vec))));

VEC_INLINE vec real_splat(double x, bool is_double) {
    return is_double ? (vec)(x - (real_doubles){0}) : vec_splat((float)x);
}

// Element `index` of an array, in every lane.
VEC_INLINE vec real_splat_at(const void *reals, int64_t index, bool is_double) {
    return is_double ? real_splat(((const double *)reals)[index], true) : vec_splat(((const float *)reals)[index]);
}

VEC_INLINE vec real_multiply(vec a, vec b, bool is_double) {
    return is_double ? (vec)((real_doubles)a * (real_doubles)b) : a * b;
}

VEC_INLINE vec real_fma(vec a, vec b, vec c, bool is_double) {
    return is_double ? (vec)((real_doubles)a * (real_doubles)b + (real_doubles)c) : vec_fma(a, b, c);
}

// `b` if either is NaN.
VEC_INLINE vec real_max(vec a, vec b, bool is_double) {
    if (!is_double) return vec_max(a, b);
    const real_bits is_greater = (real_bits)((real_doubles)a > (real_doubles)b);
    return (vec)(((real_bits)a & is_greater) | ((real_bits)b & ~is_greater));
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
