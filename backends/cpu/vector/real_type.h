// Vectors of one floating-point type, for code that is written once for float32 and float64. A source file defines
// CPU_REAL_BITS as 32 or 64 before it includes this. `real` is then `vec` or `dvec`, and real_exp is vec_exp or
// dvec_exp.
#ifndef CPU_VECTOR_REAL_TYPE_H
#define CPU_VECTOR_REAL_TYPE_H

#include "cpu/vector/double_functions.h"
#include "cpu/vector/more_functions.h"

#if CPU_REAL_BITS == 64
typedef double real_number;
typedef dvec real;
typedef dvec_mask real_mask;
#define REAL(name) dvec_##name
#define REAL_BY_TYPE(for_float32, for_float64) for_float64
#else
typedef float real_number;
typedef vec real;
typedef vec_mask real_mask;
#define REAL(name) vec_##name
#define REAL_BY_TYPE(for_float32, for_float64) for_float32
#endif

#define real_abs REAL(abs)
#define real_activate REAL(activate)
#define real_clamp REAL(clamp)
#define real_cos REAL(cos)
#define real_equal REAL(equal)
#define real_erf REAL(erf)
#define real_exp REAL(exp)
#define real_expm1 REAL(expm1)
#define real_fma REAL(fma)
#define real_less REAL(less)
#define real_load REAL(load)
#define real_log REAL(log)
#define real_log1p REAL(log1p)
#define real_max REAL(max)
#define real_min REAL(min)
#define real_polynomial REAL(polynomial)
#define real_round REAL(round)
#define real_select REAL(select)
#define real_sin REAL(sin)
#define real_sqrt REAL(sqrt)
#define real_tan REAL(tan)
#define real_unsigned_power REAL(unsigned_power)
#define real_with_sign REAL(with_sign)

VEC_INLINE real real_splat(double x) {
    return REAL(splat)((real_number)x);
}

// These float32 functions go through float64, since they need more bits on the way than their results have.

VEC_INLINE vec vec_tan(vec x) {
    dvec halves[2];
    dvec_widen(x, halves);
    return dvec_narrow(dvec_tan(halves[0]), dvec_tan(halves[1]));
}

// (m * 2^exponent)^y to about 28 bits, for m near 1. The polynomials are Taylor's.
VEC_INLINE dvec dvec_short_power(dvec m, dvec exponent, dvec y) {
    static const double log_terms[] = {2 * M_LOG2E / 11, 2 * M_LOG2E / 9, 2 * M_LOG2E / 7,
                                       2 * M_LOG2E / 5,  2 * M_LOG2E / 3, 2 * M_LOG2E};
    static const double exp_terms[] = {1.0 / 40320, 1.0 / 5040, 1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 0.5, 1, 1};
    dvec s = (m - 1.0) / (m + 1.0), limit = dvec_splat(200);
    dvec bits = dvec_clamp(y * dvec_fma(DVEC_POLYNOMIAL(s * s, log_terms), s, exponent), -limit, limit);
    dvec rounded = bits + (0x1.8p52 + 1023), rest = (bits - (rounded - (0x1.8p52 + 1023))) * M_LN2;
    return DVEC_POLYNOMIAL(rest, exp_terms) * (dvec)((dvec_bits)rounded << 52);
}

// As dvec_unsigned_power.
VEC_INLINE vec vec_unsigned_power(vec x, vec y) {
    vec exponent, m = vec_split_near_one(x, &exponent);
    exponent = vec_select(vec_less(x, vec_splat(INFINITY)), exponent, x);
    exponent = vec_select(vec_equal(x, vec_zero()), vec_splat(-INFINITY), exponent);
    dvec ms[2], exponents[2], ys[2];
    dvec_widen(m, ms);
    dvec_widen(exponent, exponents);
    dvec_widen(y, ys);
    return dvec_narrow(dvec_short_power(ms[0], exponents[0], ys[0]), dvec_short_power(ms[1], exponents[1], ys[1]));
}

static __attribute__((noinline, unused)) vec vec_sine_of_large(vec x, bool is_cosine) {
    dvec halves[2];
    dvec_widen(x, halves);
    for (int i = 0; i < 2; i++) halves[i] = is_cosine ? dvec_cos(halves[i]) : dvec_sin(halves[i]);
    return dvec_narrow(halves[0], halves[1]);
}

// A lane's result does not depend on whether its neighbours are large.
VEC_INLINE vec vec_sine_of_any(vec x, bool is_cosine) {
    vec_mask is_large = vec_less(vec_splat(VEC_SINE_LIMIT), vec_abs(x));
    vec result = vec_sine(x, is_cosine);
    if (__builtin_expect(!vec_any((ivec)vec_truth(is_large)), 1)) return result;
    return vec_select(is_large, vec_sine_of_large(x, is_cosine), result);
}

VEC_INLINE vec vec_sin(vec x) {
    return vec_select(vec_equal(x, vec_zero()), x, vec_sine_of_any(x, false));
}

VEC_INLINE vec vec_cos(vec x) {
    return vec_sine_of_any(x, true);
}

#endif
