// Elementary functions on vectors of float64. Each is within a few units in the last place over its whole range,
// subnormal results included, and treats NaN, infinities and the sign of 0 as the C library does. The coefficients are
// Chebyshev fits.
#ifndef CPU_VECTOR_DOUBLE_FUNCTIONS_H
#define CPU_VECTOR_DOUBLE_FUNCTIONS_H

#include "cpu/vector/doubles.h"
#include "ops/activation.h"

// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
#define DVEC_LN2_HIGH 0x1.62e42ffp-1
#define DVEC_LN2_LOW (-0x1.718432a1b0e26p-35)

// ---- Parts ----

// The coefficients go from the highest power to the lowest, and there are at least two. The odd and the even powers
// are summed apart, which halves the chain of dependent instructions.
VEC_INLINE dvec dvec_polynomial(dvec x, const double *coefficients, int count) {
    dvec square = x * x, sums[2] = {dvec_splat(coefficients[0]), dvec_splat(coefficients[1])};
    VEC_UNROLL
    for (int i = 2; i < count; i++) sums[i % 2] = dvec_fma(sums[i % 2], square, dvec_splat(coefficients[i]));
    return dvec_fma(sums[count % 2], x, sums[1 - count % 2]);
}
#define DVEC_POLYNOMIAL(x, terms) dvec_polynomial(x, terms, (int)(sizeof(terms) / sizeof(double)))

// The first 26 bits of each number, of which any product is exact.
VEC_INLINE dvec dvec_leading_bits(dvec x) {
    return (dvec)((dvec_bits)x & UINT64_C(0xfffffffff8000000));
}

// What rounding took from `product`, which is a * b.
VEC_INLINE dvec dvec_product_error(dvec a, dvec b, dvec product) {
    if (VEC_HAS_FMA) return dvec_fma(a, b, -product);
    dvec a_high = dvec_leading_bits(a), a_low = a - a_high, b_high = dvec_leading_bits(b), b_low = b - b_high;
    return (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low;
}

// ---- Exponentials ----

// Adding this to a number rounds it to a whole one, and leaves that plus twice the exponent's bias in the lowest bits.
#define DVEC_EXPONENT_ROUNDER (0x1.8p52 + 2046)

// e^x - 1 - x, for x within ln(2) / 2 of 0.
VEC_INLINE dvec dvec_exp_beyond_linear(dvec x) {
    static const double terms[] = {2.090854243448216e-09,
                                   2.5105259538448494e-08,
                                   2.7557293986929106e-07,
                                   2.7557255297969643e-06,
                                   2.480158730105748e-05,
                                   0.0001984126987490126,
                                   0.0013888888888896644,
                                   0.008333333333326112,
                                   0.041666666666666644,
                                   0.1666666666666667,
                                   0.5};
    return DVEC_POLYNOMIAL(x, terms) * (x * x);
}

// v * 2^n, given n + DVEC_EXPONENT_ROUNDER. Scaling in two steps can reach infinity and the subnormal numbers.
VEC_INLINE dvec dvec_scale_by_rounded(dvec v, dvec rounded) {
#if defined(CPU_BUILD_AVX512)
    return _mm512_scalef_pd(v, rounded - DVEC_EXPONENT_ROUNDER);
#else
    dvec_bits half = (dvec_bits)rounded >> 1;
    return v * (dvec)(half << 52) * (dvec)(((dvec_bits)rounded - half) << 52);
#endif
}

VEC_INLINE dvec dvec_exp(dvec x) {
    x = dvec_clamp(x, dvec_splat(-746), dvec_splat(710));
    dvec rounded = dvec_fma(x, dvec_splat(M_LOG2E), dvec_splat(DVEC_EXPONENT_ROUNDER));
    dvec whole = rounded - DVEC_EXPONENT_ROUNDER;
    dvec rest = dvec_fma(whole, dvec_splat(-DVEC_LN2_LOW), dvec_fma(whole, dvec_splat(-DVEC_LN2_HIGH), x));
    return dvec_scale_by_rounded(1.0 + (rest + dvec_exp_beyond_linear(rest)), rounded);
}

// e^(high + low), for `high` within 1000 of 0 and a tiny `low`. Before its last rounding it is right to a fraction of a
// unit in the last place, so a result that float64 can hold comes out exactly.
VEC_INLINE dvec dvec_exp_of_sum(dvec high, dvec low) {
    dvec rounded = dvec_fma(high, dvec_splat(M_LOG2E), dvec_splat(DVEC_EXPONENT_ROUNDER));
    dvec whole = rounded - DVEC_EXPONENT_ROUNDER;
    high = dvec_fma(whole, dvec_splat(-DVEC_LN2_HIGH), high);
    low = dvec_fma(whole, dvec_splat(-DVEC_LN2_LOW), low);
    dvec sum = 1.0 + high, lost = (1.0 - sum) + high;
    return dvec_scale_by_rounded(sum + ((lost + low) + dvec_exp_beyond_linear(high + low)), rounded);
}

// With x = n ln(2) + rest, e^x - 1 is 2^n (e^rest - 1) + (2^n - 1). Half of that is computed, since 2^n may overflow.
VEC_INLINE dvec dvec_expm1(dvec x) {
    dvec kept = dvec_clamp(x, dvec_splat(-40), dvec_splat(710));
    dvec rounded = dvec_fma(kept, dvec_splat(M_LOG2E), dvec_splat(DVEC_EXPONENT_ROUNDER));
    dvec whole = rounded - DVEC_EXPONENT_ROUNDER, half_power = (dvec)(((dvec_bits)rounded - 1024) << 52);
    dvec rest = dvec_fma(whole, dvec_splat(-DVEC_LN2_LOW), dvec_fma(whole, dvec_splat(-DVEC_LN2_HIGH), kept));
    dvec half = dvec_fma(rest + dvec_exp_beyond_linear(rest), half_power, half_power - 0.5);
    return dvec_select(dvec_less(dvec_abs(x), dvec_splat(0x1p-54)), x, half + half);
}

VEC_INLINE dvec dvec_tanh(dvec x) {
    dvec size = dvec_min(dvec_splat(20), dvec_abs(x)), grown = dvec_expm1(size + size);
    return dvec_with_sign(grown / (grown + 2.0), x);
}

VEC_INLINE dvec dvec_sigmoid(dvec x) {
    dvec small = dvec_exp(-dvec_abs(x));
    return dvec_select(dvec_less(x, dvec_zero()), small, dvec_splat(1)) / (1.0 + small);
}

// ---- Logarithms and powers ----

// Splits a positive number into m * 2^exponent with m within a factor of sqrt(2) of 1, and returns m - 1. The logarithm
// of m is twice the inverse hyperbolic tangent of (m - 1) / (m + 1).
VEC_INLINE dvec dvec_split_near_one(dvec x, dvec *exponent) {
    const uint64_t one = UINT64_C(0x3ff0000000000000), root_of_half = UINT64_C(0x3fe6a09e667f3bcd);
    dvec_mask subnormal = dvec_less(x, dvec_splat(0x1p-1022));
    dvec_bits shifted = (dvec_bits)dvec_select(subnormal, x * 0x1p54, x) + (one - root_of_half);
    dvec biased = (dvec)(shifted >> 52 | (dvec_bits)dvec_splat(0x1p52));
    *exponent = biased - dvec_select(subnormal, dvec_splat(0x1p52 + 1023 + 54), dvec_splat(0x1p52 + 1023));
    return (dvec)((shifted & ((UINT64_C(1) << 52) - 1)) + root_of_half) - 1.0;
}

VEC_INLINE dvec dvec_log(dvec x) {
    static const double terms[] = {0.14616585424888623, 0.15331710618210773, 0.18182889455674947, 0.22222211130259878,
                                   0.2857142862600327,  0.39999999999899444, 0.666666666666667};
    dvec exponent, f = dvec_split_near_one(x, &exponent), s = f / (f + 2.0), square = s * s;
    // 2s is f - s * f, which keeps the rounding of s out of the largest term.
    dvec small = dvec_fma(s, dvec_fma(DVEC_POLYNOMIAL(square, terms), square, -f), exponent * DVEC_LN2_LOW);
    dvec result = dvec_fma(exponent, dvec_splat(DVEC_LN2_HIGH), f + small);
    result = dvec_select(dvec_less(x, dvec_splat(INFINITY)), result, x);
    result = dvec_select(dvec_less(x, dvec_zero()), dvec_splat(NAN), result);
    return dvec_select(dvec_equal(x, dvec_zero()), dvec_splat(-INFINITY), result);
}

// log(1 + x). `lost` corrects for the rounding of 1 + x. It is NaN at -1 and at infinity, and is then left out.
VEC_INLINE dvec dvec_log1p(dvec x) {
    dvec sum = 1.0 + x, lost = (x - (sum - 1.0)) / sum;
    dvec result = dvec_log(sum) + dvec_select(dvec_equal(lost, lost), lost, dvec_zero());
    return dvec_select(dvec_equal(sum, dvec_splat(1)), x, result);
}

// The logarithm of a positive, finite number to about 63 bits, as the sum of the result and `*low`. Each name that ends
// in `_low` is what its namesake lacks.
VEC_INLINE dvec dvec_long_log(dvec x, dvec *low) {
    static const double terms[] = {0.11723178623876518, 0.11706236339491206, 0.1333480469384731,  0.1538459496251843,
                                   0.18181818335392802, 0.22222222221655885, 0.28571428571429364, 0.4};
    const dvec two_thirds = dvec_splat(2.0 / 3), two_thirds_low = dvec_splat(0x1.5555555555555p-55);
    dvec exponent, f = dvec_split_near_one(x, &exponent), inverse = 1.0 / (f + 2.0), s = f * inverse, sf = s * f;
    dvec s_low = (((f - 2.0 * s) - sf) - dvec_product_error(s, f, sf)) * inverse;
    dvec square = s * s, cube = square * s, cubic = cube * two_thirds;
    dvec cube_low = dvec_fma(dvec_product_error(s, s, square), s, dvec_product_error(square, s, cube));
    dvec rest = dvec_fma(cube_low, two_thirds, dvec_product_error(cube, two_thirds, cubic));
    rest = dvec_fma(s_low + s_low, dvec_fma(square, square, square + 1.0),
                    dvec_fma(exponent, dvec_splat(DVEC_LN2_LOW), rest));
    rest = dvec_fma(cube, dvec_fma(DVEC_POLYNOMIAL(square, terms), square, two_thirds_low), rest);
    // The terms are added from the largest down, so the error of each sum is found exactly.
    dvec whole = exponent * DVEC_LN2_HIGH, first = whole + (s + s), second = first + cubic;
    rest += ((whole - first) + (s + s)) + ((first - second) + cubic);
    dvec high = second + rest;
    *low = (second - high) + rest;
    return high;
}

// x^y for x >= 0. The caller sees to 1^y and x^0, which may give NaN here.
VEC_INLINE dvec dvec_unsigned_power(dvec x, dvec y) {
    dvec low, high = dvec_long_log(x, &low);
    high = dvec_select(dvec_less(x, dvec_splat(INFINITY)), high, x);
    high = dvec_select(dvec_equal(x, dvec_zero()), dvec_splat(-INFINITY), high);
    dvec product = y * high, limit = dvec_splat(1000);
    low = dvec_fma(y, low, dvec_product_error(y, high, product));
    low = dvec_select(dvec_less(dvec_abs(product), limit), low, dvec_zero());
    return dvec_exp_of_sum(dvec_clamp(product, -limit, limit), low);
}

// ---- Circular functions ----

// Replaces the lanes of `results` whose argument is too large for dvec_quarter_turns with the C library's.
#define DVEC_SINE_LIMIT 0x1p20
static __attribute__((noinline, unused)) dvec dvec_with_large_angles(dvec results, dvec x, double (*function)(double)) {
    for (int i = 0; i < DVEC_LANES; i++)
        if (fabs(x[i]) > DVEC_SINE_LIMIT) results[i] = function(x[i]);
    return results;
}

// With x = n pi / 2 + rest, gives the sine and the cosine of the rest, and returns n in the lowest bits.
VEC_INLINE dvec_bits dvec_quarter_turns(dvec x, dvec *sine, dvec *cosine) {
    static const double sine_terms[] = {1.5918115263265974e-10,  -2.505113165023518e-08, 2.7557316101617874e-06,
                                        -0.00019841269836756774, 0.008333333333330948,   -0.16666666666666666};
    static const double cosine_terms[] = {-1.1382623647474604e-11, 2.087614614655861e-09,  -2.7557317271145144e-07,
                                          2.480158729876456e-05,   -0.0013888888888887398, 0.041666666666666664};
    // Cody-Waite reduction: pi / 2 is split in four, and the products of the first three parts are exact.
    static const double parts[] = {0x1.921fb544p0, 0x1.0b4611a6p-34, 0x1.3198a2ep-69, 0x1.b839a252049c1p-104};
    dvec rounded = dvec_fma(x, dvec_splat(M_2_PI), dvec_splat(0x1.8p52)), whole = rounded - 0x1.8p52, rest = x;
    VEC_UNROLL
    for (int i = 0; i < 4; i++) rest = dvec_fma(whole, dvec_splat(-parts[i]), rest);
    dvec square = rest * rest;
    *sine = dvec_with_sign(dvec_abs(dvec_fma(DVEC_POLYNOMIAL(square, sine_terms) * square, rest, rest)), rest);
    *cosine =
        dvec_fma(dvec_fma(DVEC_POLYNOMIAL(square, cosine_terms), square, dvec_splat(-0.5)), square, dvec_splat(1));
    return (dvec_bits)rounded;
}

// The sine of an angle that is `quarters` quarter turns past the one whose sine and cosine are given.
VEC_INLINE dvec dvec_turned_sine(dvec sine, dvec cosine, dvec_bits quarters) {
    dvec_bits is_odd = -(quarters & 1);
    return (dvec)((((dvec_bits)cosine & is_odd) | ((dvec_bits)sine & ~is_odd)) ^ (quarters << 62 & DVEC_SIGN));
}

VEC_INLINE dvec dvec_at_any_angle(dvec results, dvec x, double (*function)(double)) {
    bool has_large = dvec_any(dvec_less(dvec_splat(DVEC_SINE_LIMIT), dvec_abs(x)));
    return __builtin_expect(has_large, 0) ? dvec_with_large_angles(results, x, function) : results;
}

VEC_INLINE dvec dvec_sin(dvec x) {
    dvec sine, cosine;
    dvec_bits quarters = dvec_quarter_turns(x, &sine, &cosine);
    return dvec_at_any_angle(dvec_turned_sine(sine, cosine, quarters), x, sin);
}

VEC_INLINE dvec dvec_cos(dvec x) {
    dvec sine, cosine;
    dvec_bits quarters = dvec_quarter_turns(x, &sine, &cosine);
    return dvec_at_any_angle(dvec_turned_sine(sine, cosine, quarters + 1), x, cos);
}

VEC_INLINE dvec dvec_tan(dvec x) {
    dvec sine, cosine;
    dvec_bits quarters = dvec_quarter_turns(x, &sine, &cosine);
    dvec quotient = dvec_turned_sine(sine, cosine, quarters) / dvec_turned_sine(sine, cosine, quarters + 1);
    return dvec_at_any_angle(quotient, x, tan);
}

// ---- The normal distribution, and activations ----

// The probability that a standard normal variable exceeds x >= 0. The polynomial fits that times (1 + x) e^(x^2 / 2).
VEC_INLINE dvec dvec_normal_tail(dvec x) {
    static const double terms[] = {
        -2.7701481656827913e-10, 1.6294822123482363e-11,  4.305928346122364e-09,  2.6641470506077205e-09,
        -3.132082028087379e-08,  -2.4964749749793523e-08, 1.9716412822314452e-07, 1.2687978435110762e-07,
        -1.3083296242531128e-06, -6.989850792867112e-08,  9.06032311426407e-06,   -9.896216310883174e-06,
        -5.36077545074153e-05,   0.00018233416164045794,  7.791634836196445e-06,  -0.00167607234514747,
        0.006522000662944827,    -0.015170415402641402,   0.024536963244022193,   -0.026401042966293736,
        0.010002352385218209,    0.031030368425963278,    -0.09155228183400893,   0.46151582985003775};
    x = dvec_min(dvec_splat(39), x);
    dvec half = x * -0.5, exponent = half * x;
    dvec factor = DVEC_POLYNOMIAL((x - 5.0) / (x + 5.0), terms) / (1.0 + x);
    return factor * dvec_exp_of_sum(exponent, dvec_product_error(half, x, exponent));
}

VEC_INLINE dvec dvec_erf(dvec x) {
    static const double terms[] = {-7.795898827002142e-10, 1.3720064546777686e-08, -1.6208483801871705e-07,
                                   1.6447424703317362e-06, -1.492473690741966e-05, 0.00012055294904839707,
                                   -0.0008548325975389692, 0.0052239776071164225,  -0.02686617064323777,
                                   0.11283791670945006,    -0.37612638903183543,   0.12837916709551256};
    dvec size = dvec_abs(x), near_zero = dvec_fma(DVEC_POLYNOMIAL(x * x, terms), size, size);
    dvec far = dvec_fma(dvec_normal_tail(dvec_min(dvec_splat(7), size) * M_SQRT2), dvec_splat(-2), dvec_splat(1));
    return dvec_with_sign(dvec_select(dvec_less(size, dvec_splat(1)), near_zero, far), x);
}

VEC_INLINE dvec dvec_gelu(dvec x) {
    dvec tail = dvec_normal_tail(dvec_abs(x));
    return x * dvec_select(dvec_less(x, dvec_zero()), tail, 1.0 - tail);
}

// (1 + tanh u) / 2 is the sigmoid of 2u. The relative error grows with -u, which is rounded.
VEC_INLINE dvec dvec_gelu_tanh(dvec x) {
    const double factor = M_2_SQRTPI * M_SQRT2, cubic = 0.044715;
    return x * dvec_sigmoid(x * dvec_fma(x * x, dvec_splat(factor * cubic), dvec_splat(factor)));
}

// With a constant `kind` this compiles to that case alone.
VEC_INLINE dvec dvec_activate(dvec x, fr_activation_kind kind, dvec alpha, dvec beta) {
    switch (kind) {
    case FR_ACT_IDENTITY: return x;
    case FR_ACT_CLAMP: return dvec_clamp(x, alpha, beta);
    case FR_ACT_LEAKY_RELU: return dvec_select(dvec_less(x, dvec_zero()), x * alpha, x);
    case FR_ACT_HARD_SIGMOID: return dvec_clamp(x * alpha + beta, dvec_zero(), dvec_splat(1));
    case FR_ACT_HARD_SWISH: return x * dvec_clamp(x * alpha + beta, dvec_zero(), dvec_splat(1));
    case FR_ACT_SIGMOID: return dvec_sigmoid(x);
    case FR_ACT_SWISH: return x * dvec_sigmoid(x * alpha);
    case FR_ACT_TANH: return dvec_tanh(x);
    case FR_ACT_GELU: return dvec_gelu(x);
    case FR_ACT_GELU_TANH: return dvec_gelu_tanh(x);
    }
    return x;
}

#endif
