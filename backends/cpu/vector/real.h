// Vectors of one floating-point type, for code that is written once for float32 and float64. A source file defines
// CPU_REAL_BITS as 32 or 64 before it includes this. `real` is then `vec` or `dvec`, and real_exp is vec_exp or
// dvec_exp.
#ifndef CPU_VECTOR_REAL_H
#define CPU_VECTOR_REAL_H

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
#define real_store REAL(store)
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

// As dvec_unsigned_power.
VEC_INLINE vec vec_unsigned_power(vec x, vec y) {
    dvec bases[2], exponents[2];
    dvec_widen(x, bases);
    dvec_widen(y, exponents);
    return dvec_narrow(dvec_exp(exponents[0] * dvec_log(bases[0])), dvec_exp(exponents[1] * dvec_log(bases[1])));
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
