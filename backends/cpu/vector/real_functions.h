// Functions that are written once for float32 and float64; see real_type.h. Each is within a few units in the last
// place, and treats NaN, infinities and the sign of 0 as the C library does. The coefficients are Chebyshev fits.
#ifndef CPU_VECTOR_REAL_FUNCTIONS_H
#define CPU_VECTOR_REAL_FUNCTIONS_H

#include "cpu/vector/real_type.h"

#define REAL_POLYNOMIAL(x, terms) real_polynomial(x, terms, (int)(sizeof(terms) / sizeof(real_number)))
#define REAL_ZERO real_splat(0)
#define REAL_ONE real_splat(1)
#define REAL_HALF real_splat(0.5)

// ---- Exact functions ----

// These give NaN if either operand is NaN, and `a` if the two are equal.
VEC_INLINE real real_max_or_nan(real a, real b) {
    return real_select(real_equal(b, b), real_max(b, a), b);
}

VEC_INLINE real real_min_or_nan(real a, real b) {
    return real_select(real_equal(b, b), real_min(b, a), b);
}

VEC_INLINE real real_floor(real x) {
    real nearest = real_round(x);
    return real_select(real_less(x, nearest), nearest - REAL_ONE, nearest);
}

static __attribute__((noinline, unused)) real real_fmod_by_lanes(real a, real b) {
    for (size_t i = 0; i < sizeof(real) / sizeof(real_number); i++) a[i] = REAL_BY_TYPE(fmodf, fmod)(a[i], b[i]);
    return a;
}

// The remainder with the sign of `a`. While the rounded quotient is small enough to tell whole numbers apart, its floor
// is right or one too large, and either way one fused multiply-add gives an exact rest.
VEC_INLINE real real_fmod(real a, real b) {
    real size = real_abs(a), divisor = real_abs(b), quotient = size / divisor;
    real is_hard = real_select(real_less(quotient, real_splat(REAL_BY_TYPE(0x1p23, 0x1p52))), REAL_ZERO, REAL_ONE);
    if (!VEC_HAS_FMA || vec_any((ivec)is_hard)) return real_fmod_by_lanes(a, b);
    real rest = real_fma(-real_floor(quotient), divisor, size);
    rest = real_select(real_less(rest, REAL_ZERO), rest + divisor, rest);
    return real_select(real_less(size, divisor), a, real_with_sign(rest, a));
}

// The remainder with the sign of `b`.
VEC_INLINE real real_modulo(real a, real b) {
    real rest = real_fmod(a, b);
    real_mask signs_differ = real_less(real_with_sign(REAL_ONE, b) * rest, REAL_ZERO);
    rest = real_select(real_equal(rest, REAL_ZERO), real_with_sign(REAL_ZERO, b), rest);
    return real_select(signs_differ, rest + b, rest);
}

// ---- Powers ----

VEC_INLINE real real_pow(real x, real y) {
    real size = real_abs(x), half = y * REAL_HALF;
    real result = real_select(real_equal(size, REAL_ONE), REAL_ONE, real_unsigned_power(size, y));
    real of_whole = real_select(real_equal(real_round(half), half), result, real_with_sign(result, x));
    real finite = real_select(real_less(size, real_splat(INFINITY)), x, REAL_ZERO);
    real of_fraction = real_select(real_less(finite, REAL_ZERO), real_splat(NAN), result);
    result = real_select(real_equal(real_round(y), y), of_whole, of_fraction);
    return real_select(real_equal(y, REAL_ZERO), REAL_ONE, result);
}

// pow(x, 0.5) differs from the square root in two cases: it takes -infinity to infinity, and -0 to 0.
VEC_INLINE real real_pow_one_half(real x) {
    return real_select(real_equal(x, real_splat(-INFINITY)), real_splat(INFINITY), real_abs(real_sqrt(x)));
}

// ---- Inverse circular functions ----

// Identities for angles of pi / 4 and pi / 2 bring the argument within tan(pi / 8) of 0.
VEC_INLINE real real_atan(real x) {
#if CPU_REAL_BITS == 64
    static const double terms[] = {-0.019175404711104935, 0.03923044778479309,  -0.050854078345894844,
                                   0.05858140904866328,   -0.06664510525508936, 0.07692183125376892,
                                   -0.0909090457530649,   0.11111111015187018,  -0.14285714284665682,
                                   0.19999999999995516,   -0.3333333333333333};
#else
    static const float terms[] = {-0.0645171887f, 0.107436683f, -0.142639498f, 0.199995403f, -0.333333318f};
#endif
    real size = real_abs(x);
    real_mask is_middle = real_less(real_splat(M_SQRT2 - 1), size), is_large = real_less(real_splat(M_SQRT2 + 1), size);
    real t = real_select(is_large, -REAL_ONE, real_select(is_middle, size - REAL_ONE, size)) /
             real_select(is_large, size, real_select(is_middle, size + REAL_ONE, REAL_ONE));
    real angle = real_select(is_large, real_splat(M_PI_2), real_select(is_middle, real_splat(M_PI_4), REAL_ZERO));
    real square = t * t;
    return real_with_sign(angle + real_fma(REAL_POLYNOMIAL(square, terms) * square, t, t), x);
}

// The inverse sine of `size` if that is at most a half. Otherwise half of its inverse cosine, which is the inverse sine
// of sqrt((1 - size) / 2).
VEC_INLINE real real_small_angle(real size, real_mask is_large) {
#if CPU_REAL_BITS == 64
    static const double terms[] = {
        0.028757851367421566, -0.014851887071247204, 0.01740087944269402,  0.005457506718640358, 0.01032281435018578,
        0.011479177415184906, 0.013971212973552933,  0.017352392720869973, 0.02237217294214989,  0.030381944138531247,
        0.04464285714635543,  0.07499999999998433,   0.16666666666666669};
#else
    static const float terms[] = {0.0380850236f, 0.0265545422f, 0.0450013801f, 0.0749885507f, 0.166666724f};
#endif
    real square = real_min(size * size, real_fma(size, -REAL_HALF, REAL_HALF));
    real sine = real_select(is_large, real_sqrt(square), size);
    return real_fma(REAL_POLYNOMIAL(square, terms) * square, sine, sine);
}

VEC_INLINE real real_asin(real x) {
    real_mask is_large = real_less(REAL_HALF, real_abs(x));
    real angle = real_small_angle(real_abs(x), is_large);
    return real_with_sign(real_select(is_large, real_fma(angle, real_splat(-2), real_splat(M_PI_2)), angle), x);
}

VEC_INLINE real real_acos(real x) {
    real_mask is_large = real_less(REAL_HALF, real_abs(x));
    real angle = real_with_sign(real_small_angle(real_abs(x), is_large), x);
    real start = real_select(real_less(x, REAL_ZERO), real_splat(M_PI), REAL_ZERO);
    return real_select(is_large, real_fma(angle, real_splat(2), start), real_splat(M_PI_2) - angle);
}

// ---- Hyperbolic functions ----

// Beyond this, e^x may overflow where half of it does not. It is then found as the square of e^(x / 2).
#define REAL_NEAR_OVERFLOW real_splat(REAL_BY_TYPE(80, 700))
// Beyond this, x^2 may overflow, and 1 is nothing beside it.
#define REAL_HUGE real_splat(0x1p28)

VEC_INLINE real real_sinh(real x) {
    real size = real_abs(x);
    real_mask is_large = real_less(REAL_NEAR_OVERFLOW, size);
    real grown = real_expm1(real_select(is_large, size * REAL_HALF, size));
    real small = (grown + grown / (grown + REAL_ONE)) * REAL_HALF;
    return real_with_sign(real_select(is_large, grown * REAL_HALF * grown, small), x);
}

VEC_INLINE real real_cosh(real x) {
    real size = real_abs(x);
    real_mask is_large = real_less(REAL_NEAR_OVERFLOW, size);
    real power = real_exp(real_select(is_large, size * REAL_HALF, size)), half = power * REAL_HALF;
    return real_select(is_large, half * power, half + REAL_HALF / power);
}

// log(1 + y), where y is computed from x without cancellation; or log(2x) if x is huge.
VEC_INLINE real real_inverse_hyperbolic(real x, real y) {
    real_mask is_huge = real_less(REAL_HUGE, x);
    return real_log1p(real_select(is_huge, x - REAL_ONE, y)) + real_select(is_huge, real_splat(M_LN2), REAL_ZERO);
}

VEC_INLINE real real_asinh(real x) {
    real size = real_abs(x), square = x * x;
    return real_with_sign(real_inverse_hyperbolic(size, size + square / (REAL_ONE + real_sqrt(REAL_ONE + square))), x);
}

VEC_INLINE real real_acosh(real x) {
    real above = x - REAL_ONE, result = real_inverse_hyperbolic(x, above + real_sqrt(above * (x + REAL_ONE)));
    return real_select(real_less(x, REAL_ONE), real_splat(NAN), result);
}

VEC_INLINE real real_atanh(real x) {
    real size = real_abs(x);
    return real_with_sign(real_log1p((size + size) / (REAL_ONE - size)) * REAL_HALF, x);
}

// ---- Activations ----

VEC_INLINE real real_softplus(real x) {
    return real_max(REAL_ZERO, x) + real_log1p(real_exp(-real_abs(x)));
}

// x * tanh(softplus(x)), where tanh(log(1 + e)) = n / (n + 2) for n = e * (e + 2).
VEC_INLINE real real_mish(real x) {
    real two = real_splat(2), e = real_exp(real_min(real_splat(20), x)), n = e * (e + two);
    return x * (n / (n + two));
}

#endif
