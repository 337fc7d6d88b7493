// The elementary functions that only element-wise chains and reductions need. See functions.h.
#ifndef CPU_VECTOR_MORE_FUNCTIONS_H
#define CPU_VECTOR_MORE_FUNCTIONS_H

#include <math.h>

#include "cpu/vector/functions.h"

// 1 where the mask holds, and 0 elsewhere.
VEC_INLINE vec vec_truth(vec_mask mask) {
    return vec_select(mask, vec_splat(1.0f), vec_zero());
}

// Gives NaN if either operand is NaN.
VEC_INLINE vec vec_max_or_nan(vec a, vec b) {
    return vec_select(vec_equal(a, a), vec_max(a, b), a);
}

VEC_INLINE vec vec_exp(vec x) {
    static const float terms[] = {0.0013814602f, 0.00836871534f, 0.0416683879f, 0.166665206f, 0.499999934f, 1, 1};
    x = vec_min(vec_splat(89.0f), vec_max(vec_splat(-104.0f), x));
    const float rounder = VEC_EXPONENT_ROUNDER + 127.0f; // leaves the sum of two biased exponents
    vec rounded = vec_fma(x, vec_splat(VEC_LOG2E), vec_splat(rounder)), whole = rounded - rounder;
    // Cody-Waite reduction: ln 2 is split in two, and the first part has so few bits that its product is exact.
    vec rest = vec_fma(whole, vec_splat(2.12194440e-4f), vec_fma(whole, vec_splat(-0.693359375f), x));
#if defined(CPU_BUILD_AVX512)
    return _mm512_scalef_ps(vec_polynomial(rest, terms, 7), whole);
#else
    typedef uint32_t bits __attribute__((vector_size(sizeof(vec))));
    bits half = (bits)rounded >> 1; // scaling in two steps can reach infinity and the subnormal numbers
    return vec_polynomial(rest, terms, 7) * (vec)(half << 23) * (vec)(((bits)rounded - half) << 23);
#endif
}

// It is 1 - 2^(n + rest), where the first polynomial times |x| is that exponent. The second times the rest is
// 2^rest - 1, so nothing cancels near 0.
VEC_INLINE vec vec_erf(vec x) {
    static const float exponent_terms[] = {-5.87223001e-05f, 0.000549616393f, -0.0018057392f, -0.000296999251f,
                                           0.0278755013f,    -0.148329897f,   -0.918443454f,  -1.62790709f};
    static const float power_terms[] = {0.000154035216f, 0.00133907407f, 0.00961823749f,
                                        0.0555035742f,   0.240226498f,   0.693147188f};
    vec size = vec_min(vec_splat(4.0f), vec_abs(x)), slope = vec_polynomial(size, exponent_terms, 8);
    vec rounded = vec_fma(slope, size, vec_splat(VEC_EXPONENT_ROUNDER)), power = vec_power_of_rounded(rounded);
    vec rest = vec_fma(slope, size, VEC_EXPONENT_ROUNDER - rounded);
    return vec_with_sign(vec_fma(-(rest * power), vec_polynomial(rest, power_terms, 6), 1.0f - power), x);
}

// Splits a positive number into m * 2^exponent with m within a factor of sqrt(2) of 1, and returns m.
VEC_INLINE vec vec_split_near_one(vec x, vec *exponent) {
    const int32_t root_of_half = 0x3f3504f3;
    vec_mask subnormal = vec_less(x, vec_splat(0x1p-126f));
    ivec shifted = (ivec)vec_abs(vec_select(subnormal, x * 0x1p24f, x)) - root_of_half;
    *exponent = __builtin_convertvector(shifted >> 23, vec) - vec_select(subnormal, vec_splat(24.0f), vec_zero());
    return (vec)((shifted & 0x7fffff) + root_of_half);
}

// The logarithm of m is twice the inverse hyperbolic tangent of (m - 1) / (m + 1).
VEC_INLINE vec vec_log(vec x) {
    static const float terms[] = {2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3};
    vec e, m = vec_split_near_one(x, &e), s = (m - 1.0f) / (m + 1.0f), square = s * s;
    vec result = vec_fma(e, vec_splat(VEC_LN2), vec_fma(vec_polynomial(square, terms, 4) * square, s, s + s));
    result = vec_select(vec_less(x, vec_splat(INFINITY)), result, x);
    result = vec_select(vec_less(x, vec_zero()), vec_splat(NAN), result);
    return vec_select(vec_equal(x, vec_zero()), vec_splat(-INFINITY), result);
}

// e^x - 1.
VEC_INLINE vec vec_expm1(vec x) {
    static const float terms[] = {1.0f / 5040, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1};
    return vec_select(vec_less(vec_abs(x), vec_splat(0.4f)), vec_polynomial(x, terms, 7) * x, vec_exp(x) - 1.0f);
}

// log(1 + x). `lost` corrects for the rounding of 1 + x. It is NaN at -1 and at infinity, and is then left out.
VEC_INLINE vec vec_log1p(vec x) {
    vec sum = 1.0f + x, lost = (x - (sum - 1.0f)) / sum;
    vec result = vec_log(sum) + vec_select(vec_equal(lost, lost), lost, vec_zero());
    return vec_select(vec_equal(sum, vec_splat(1.0f)), x, result);
}

// Up to here, vec_sine has an absolute error below 2e-7.
#define VEC_SINE_LIMIT 8192.0f

// sin(x + quarters * pi / 2).
VEC_INLINE vec vec_sine(vec x, float quarters) {
    static const float sine_terms[] = {1.0f / 362880, -1.0f / 5040, 1.0f / 120, -1.0f / 6};
    static const float cosine_terms[] = {1.0f / 40320, -1.0f / 720, 1.0f / 24, -0.5f, 1};
    vec whole = vec_round(x * VEC_2_OVER_PI);
    // Cody-Waite reduction: pi / 2 is split in three, and the first two parts have so few bits that their products are
    // exact.
    vec rest = vec_fma(whole, vec_splat(-0x1.92p0f), x);
    rest = vec_fma(whole, vec_splat(-0x1.4442d2p-24f), vec_fma(whole, vec_splat(-0x1.fb4p-12f), rest));
    vec square = rest * rest;
    ivec sine = (ivec)vec_fma(vec_polynomial(square, sine_terms, 4) * square, rest, rest);
    ivec cosine = (ivec)vec_polynomial(square, cosine_terms, 5);
    ivec quadrant = (ivec)(whole + (0x1.8p23f + quarters)); // the addition leaves the integer in the lowest bits
    ivec is_odd = (quadrant & 1) != 0, is_opposite = (quadrant & 2) != 0;
    return (vec)(((cosine & is_odd) | (sine & ~is_odd)) ^ (is_opposite & INT32_MIN));
}

#endif
