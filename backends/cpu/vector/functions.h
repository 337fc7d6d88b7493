// Elementary functions on vectors. Each is within a few units in the last place unless it says otherwise, and
// treats NaN and infinities as the C library does. The coefficients are minimax fits.
#ifndef CPU_VECTOR_FUNCTIONS_H
#define CPU_VECTOR_FUNCTIONS_H

#include "cpu/vector/vector.h"
#include "ops/activation.h"

#define VEC_LOG2E 1.44269504f
#define VEC_LN2 0.693147181f
#define VEC_SQRT2 1.41421356f
#define VEC_2_OVER_PI 0.636619772f

// The functions whose names end in `_each` take up to this many vectors. They interleave the evaluations, so that the
// chains of dependent instructions overlap.
#define VEC_MAX_BATCH 8

// The coefficients go from the highest power to the lowest.
VEC_INLINE void vec_polynomial_each(vec *x, int n, const float *coefficients, int count) {
    vec sums[VEC_MAX_BATCH];
    VEC_UNROLL
    for (int i = 0; i < count; i++) {
        vec coefficient = vec_splat(coefficients[i]);
        VEC_UNROLL
        for (int v = 0; v < n; v++) sums[v] = i ? vec_fma(sums[v], x[v], coefficient) : coefficient;
    }
    VEC_UNROLL
    for (int v = 0; v < n; v++) x[v] = sums[v];
}

VEC_INLINE vec vec_polynomial(vec x, const float *coefficients, int count) {
    vec_polynomial_each(&x, 1, coefficients, count);
    return x;
}

// Adding this to a number rounds it to a whole one, and leaves that one's biased exponent in the lowest bits.
#define VEC_EXPONENT_ROUNDER (0x1.8p23f + 127.0f)

// 2^n, given n + VEC_EXPONENT_ROUNDER. It is 0 for n = -127, and infinity for n = 128.
VEC_INLINE vec vec_power_of_rounded(vec rounded) {
    typedef uint32_t bits __attribute__((vector_size(sizeof(vec))));
    return (vec)((bits)rounded << 23);
}

// Splits `unit` times 2^(x + extra) into two factors: one replaces x, and the other is a power of two. It is 0 where
// x + extra is below -126.5. That sum may be up to 128.
VEC_INLINE void vec_exp2_factors(vec *x, vec *powers, int n, int extra, float unit) {
    const float terms[] = {0.00132647271f * unit, 0.00967151286f * unit, 0.0555073375f * unit,
                           0.240222421f * unit,   0.693146978f * unit,   unit};
    const float rounder = VEC_EXPONENT_ROUNDER + (float)extra;
    VEC_UNROLL
    for (int v = 0; v < n; v++) {
        x[v] = vec_max(vec_splat(VEC_SCALE_FLOOR - (float)extra), x[v]);
        vec rounded = x[v] + rounder;
        x[v] -= rounded - rounder;
        powers[v] = vec_power_of_rounded(rounded);
    }
    vec_polynomial_each(x, n, terms, 6);
}

VEC_INLINE void vec_exp2_shifted(vec *x, int n, int extra, float unit) {
    vec powers[VEC_MAX_BATCH];
    vec_exp2_factors(x, powers, n, extra, unit);
    VEC_UNROLL
    for (int v = 0; v < n; v++) x[v] *= powers[v];
}

// 2^x for x up to 127, with 0 for nearly all results below the normal range. Use it for a term that is added to 1,
// where such a result would be rounded away anyway. Some processors take a hundred times as long to multiply a
// subnormal number.
VEC_INLINE void vec_exp2_each(vec *x, int n) {
    vec_exp2_shifted(x, n, 0, 1);
}

VEC_INLINE vec vec_exp2(vec x) {
    vec_exp2_each(&x, 1);
    return x;
}

// 2^x for x up to 103, with subnormal results.
VEC_INLINE vec vec_exp2_gradual(vec x) {
    vec_exp2_shifted(&x, 1, 24, 0x1p-24f);
    return x;
}

// 2^(x + 24) for x up to 103. It is a normal number wherever 2^x is at least a subnormal one.
VEC_INLINE void vec_exp2_lifted_each(vec *x, int n) {
    vec_exp2_shifted(x, n, 24, 1);
}

// 2^(x + VEC_RAISED_BITS), which may be infinity. It is 0 for nearly all results below the normal range, and may be
// NaN for an x of +infinity.
#define VEC_RAISED_BITS 64
VEC_INLINE void vec_exp2_raised_each(vec *x, int n) {
#if defined(CPU_BUILD_AVX512)
    const float unit = 0x1p64f; // the polynomial fits 2^x from 0 to 1
    const float terms[] = {0.0018671459f * unit, 0.00901699679f * unit, 0.0557999371f * unit,
                           0.240164444f * unit,  0.693151312f * unit,   unit};
    vec exponents[VEC_MAX_BATCH];
    VEC_UNROLL
    for (int v = 0; v < n; v++) {
        exponents[v] = _mm512_roundscale_ps(x[v], _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
        x[v] -= exponents[v];
    }
    vec_polynomial_each(x, n, terms, 6);
    VEC_UNROLL
    for (int v = 0; v < n; v++) {
        __mmask16 is_normal = _mm512_cmp_ps_mask(exponents[v], vec_splat(-126.0f - VEC_RAISED_BITS), _CMP_NLT_UQ);
        x[v] = _mm512_maskz_scalef_ps(is_normal, x[v], exponents[v]);
    }
#else
    VEC_UNROLL
    for (int v = 0; v < n; v++) x[v] = vec_min(vec_splat(128.0f - VEC_RAISED_BITS), x[v]);
    vec_exp2_shifted(x, n, VEC_RAISED_BITS, 1);
#endif
}

// (1 + 2^x) / 2^down. It is infinity where 2^(x - down) is over 2^127.5.
VEC_INLINE vec vec_exp2_plus_one(vec x, int down) {
    vec power;
    x = vec_min(vec_splat(128.0f + (float)down), x);
    vec_exp2_factors(&x, &power, 1, -down, 1);
    return vec_fma(x, power, vec_splat(1.0f / (float)(1 << down)));
}

// The relative error grows with -x, to 2e-6 at -30. Scaling both terms of the quotient lets it reach the subnormal
// numbers.
VEC_INLINE vec vec_sigmoid(vec x) {
    return 0x1p-24f / vec_exp2_plus_one(x * -VEC_LOG2E, 24);
}

// It is h / (h + 1), where h is (e^2|x| - 1) / 2. With |x| = n ln(2) / 2 + rest, h is 2^n times the h of the rest, plus
// (2^n - 1) / 2. So nothing cancels near 0.
VEC_INLINE vec vec_tanh(vec x) {
    static const float terms[] = {0.044424098f, 0.133864275f, 0.333337597f, 0.666661746f, 0.999999963f};
    vec size = vec_min(vec_splat(10.0f), vec_abs(x));
    vec rounded = vec_fma(size, vec_splat(2 * VEC_LOG2E), vec_splat(VEC_EXPONENT_ROUNDER));
    vec rest = vec_fma(rounded - VEC_EXPONENT_ROUNDER, vec_splat(-VEC_LN2 / 2), size);
    vec power = vec_power_of_rounded(rounded), small = vec_fma(vec_polynomial(rest, terms, 5), rest * rest, rest);
    vec h = vec_fma(small, power, vec_fma(power, vec_splat(0.5f), vec_splat(-0.5f)));
    return vec_with_sign(h / (h + 1.0f), x);
}

// The probability that a standard normal variable exceeds x >= 0, with an absolute error below 1e-7.
VEC_INLINE void vec_normal_tail_each(vec *x, int n) {
#if defined(CPU_BUILD_AVX512)
    // Column i is a polynomial in x - i * width, for the x that are nearest to that multiple. The last one is 0.
    static const float terms[6][VEC_LANES] = {
        {-0.009699044f, -0.006126971f, 0.0012959514f, 0.005820516f, 0.0051368955f, 0.001946224f, -4.6512572e-04f,
         -0.001148606f, -8.5061876e-04f, -4.1229776e-04f, -1.4852553e-04f, -4.1739055e-05f, -9.376916e-06f,
         -1.7084947e-06f, -2.548395e-07f, 0},
        {-8.269841e-05f, -0.017457882f, -0.022541912f, -0.014554336f, -0.0026567616f, 0.0047510527f, 0.0060716467f,
         0.00421598f, 0.0020892282f, 7.9705194e-04f, 2.4198937e-04f, 5.9525053e-05f, 1.1993734e-05f, 1.9939419e-06f,
         2.7490688e-07f, 0},
        {0.06649996f, 0.05111526f, 0.016240597f, -0.015355585f, -0.029128516f, -0.026408894f, -0.016842885f,
         -0.008263722f, -0.0032345243f, -0.0010290551f, -2.6906605e-04f, -5.823287e-05f, -1.0483282e-05f,
         -1.5753724e-06f, -1.9814205e-07f, 0},
        {-4.625523e-07f, 0.074614026f, 0.11650439f, 0.115678325f, 0.08656331f, 0.05148837f, 0.02492727f, 0.009947662f,
         0.0032970412f, 9.120012e-04f, 2.1123922e-04f, 4.1066534e-05f, 6.712632e-06f, 9.237693e-07f, 1.0713877e-07f, 0},
        {-0.39894226f, -0.3673434f, -0.28678665f, -0.18983229f, -0.106538296f, -0.05069509f, -0.02045269f,
         -0.006996147f, -0.0020290408f, -4.9893634e-04f, -1.0402088e-04f, -1.8387176e-05f, -2.755663e-06f,
         -3.5014705e-07f, -3.7721083e-08f, 0},
        {0.5f, 0.34227946f, 0.2082524f, 0.11146955f, 0.052081276f, 0.021114817f, 0.007394606f, 0.0022293008f,
         5.7702535e-04f, 1.2796612e-04f, 2.4275081e-05f, 3.933935e-06f, 5.440505e-07f, 6.4154285e-08f, 6.445861e-09f,
         0}};
    const float width = 0.40625f, rounder = 0x1p23f;
    vec columns[VEC_MAX_BATCH], sums[VEC_MAX_BATCH];
    VEC_UNROLL
    for (int v = 0; v < n; v++) {
        x[v] = vec_min(vec_splat((VEC_LANES - 1) * width), x[v]);
        columns[v] = vec_fma(x[v], vec_splat(1 / width), vec_splat(rounder));
        x[v] = vec_fma(columns[v] - rounder, vec_splat(-width), x[v]);
    }
    VEC_UNROLL
    for (int i = 0; i < 6; i++) {
        VEC_UNROLL
        for (int v = 0; v < n; v++) {
            vec coefficient = _mm512_permutexvar_ps((__m512i)columns[v], vec_load(terms[i]));
            sums[v] = i ? vec_fma(sums[v], x[v], coefficient) : coefficient;
        }
    }
    VEC_UNROLL
    for (int v = 0; v < n; v++) x[v] = sums[v];
#else
    // The polynomial fits the base-2 logarithm, and keeps falling beyond the range that it was fitted on.
    static const float terms[] = {-9.93280852e-07f, 1.7348432e-05f, -8.43097769e-05f,
                                  -0.000369666408f, 0.00734154924f, -0.0526650727f,
                                  -0.459162106f,    -1.15110923f,   -1.0f};
    vec_polynomial_each(x, n, terms, 9);
    vec_exp2_each(x, n);
#endif
}

VEC_INLINE void vec_gelu_each(vec *x, int n) {
    vec tails[VEC_MAX_BATCH];
    VEC_UNROLL
    for (int v = 0; v < n; v++) tails[v] = vec_abs(x[v]);
    vec_normal_tail_each(tails, n);
    VEC_UNROLL
    for (int v = 0; v < n; v++) x[v] *= vec_select(vec_less(x[v], vec_zero()), tails[v], 1.0f - tails[v]);
}

VEC_INLINE vec vec_gelu(vec x) {
    vec_gelu_each(&x, 1);
    return x;
}

// (1 + tanh u) / 2 is the sigmoid of 2u.
VEC_INLINE vec vec_gelu_tanh(vec x) {
    const float root_of_2_over_pi = 0.797884561f, cubic = 0.044715f;
    const float factor = -2 * root_of_2_over_pi * VEC_LOG2E;
    return x / vec_exp2_plus_one(x * vec_fma(x * x, vec_splat(factor * cubic), vec_splat(factor)), 0);
}

VEC_INLINE vec vec_clamp(vec x, vec low, vec high) {
    return vec_min(high, vec_max(low, x));
}

// Either form of GELU with an absolute error below 2e-4, in under half the instructions. The polynomials keep rising
// beyond the range that they were fitted on.
VEC_INLINE void vec_rough_gelu_each(vec *x, int n, bool is_tanh) {
    static const float terms[2][7] = {{2.7597386e-08f, -1.84332302e-06f, 5.28192443e-05f, -0.00086169683f,
                                       0.00901058145f, -0.0651308596f, 0.398339775f},
                                      {3.39923571e-08f, -2.15320066e-06f, 5.86589458e-05f, -0.000914975598f,
                                       0.00924407362f, -0.0655201602f, 0.398396298f}};
    vec sums[VEC_MAX_BATCH];
    VEC_UNROLL
    for (int v = 0; v < n; v++) sums[v] = x[v] * x[v];
    vec_polynomial_each(sums, n, terms[is_tanh], 7);
    VEC_UNROLL
    for (int v = 0; v < n; v++) x[v] *= vec_clamp(vec_fma(sums[v], x[v], vec_splat(0.5f)), vec_zero(), vec_splat(1));
}

// With a constant `kind` this compiles to that case alone.
VEC_INLINE vec vec_activate(vec x, fr_activation_kind kind, vec alpha, vec beta) {
    switch (kind) {
    case FR_ACT_IDENTITY: return x;
    case FR_ACT_CLAMP: return vec_clamp(x, alpha, beta);
    case FR_ACT_LEAKY_RELU: return vec_select(vec_less(x, vec_zero()), x * alpha, x);
    case FR_ACT_HARD_SIGMOID: return vec_clamp(vec_fma(x, alpha, beta), vec_zero(), vec_splat(1.0f));
    case FR_ACT_HARD_SWISH: return x * vec_clamp(vec_fma(x, alpha, beta), vec_zero(), vec_splat(1.0f));
    case FR_ACT_SIGMOID: return vec_sigmoid(x);
    case FR_ACT_SWISH: return x * vec_sigmoid(x * alpha);
    case FR_ACT_TANH: return vec_tanh(x);
    case FR_ACT_GELU: return vec_gelu(x);
    case FR_ACT_GELU_TANH: return vec_gelu_tanh(x);
    }
    return x;
}

VEC_INLINE void vec_activate_each(vec *x, int n, fr_activation_kind kind, vec alpha, vec beta) {
    if (kind == FR_ACT_GELU) {
        vec_gelu_each(x, n);
        return;
    }
    VEC_UNROLL
    for (int v = 0; v < n; v++) x[v] = vec_activate(x[v], kind, alpha, beta);
}

#endif
