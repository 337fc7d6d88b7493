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

// `unit` times 2^(x + extra), for x up to 127 - extra. It is 0 where x + extra is below -126.5.
VEC_INLINE void vec_exp2_shifted(vec *x, int n, int extra, float unit) {
    const float terms[] = {0.00132647271f * unit, 0.00967151286f * unit, 0.0555073375f * unit,
                           0.240222421f * unit,   0.693146978f * unit,   unit};
    // Adding this rounds x to a whole number, and leaves that number's biased exponent in the lowest bits.
    const float rounder = 0x1.8p23f + 127.0f + (float)extra;
    typedef uint32_t bits __attribute__((vector_size(sizeof(vec))));
    vec rounded[VEC_MAX_BATCH];
    VEC_UNROLL
    for (int v = 0; v < n; v++) {
        x[v] = vec_max(vec_splat(VEC_SCALE_FLOOR - (float)extra), x[v]);
        rounded[v] = x[v] + rounder;
        x[v] -= rounded[v] - rounder;
    }
    vec_polynomial_each(x, n, terms, 6);
    VEC_UNROLL
    for (int v = 0; v < n; v++) x[v] *= (vec)((bits)rounded[v] << 23);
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

// 2^(x + VEC_RAISED_BITS), which may be infinity. What would be subnormal is 0, or under twice the least normal number.
// An infinite x may give NaN.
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
        exponents[v] = vec_max(exponents[v], vec_splat(-126.0f - VEC_RAISED_BITS));
    }
    vec_polynomial_each(x, n, terms, 6);
    VEC_UNROLL
    for (int v = 0; v < n; v++) x[v] = _mm512_scalef_ps(x[v], exponents[v]);
#else
    VEC_UNROLL
    for (int v = 0; v < n; v++) x[v] = vec_min(vec_splat(128.0f - VEC_RAISED_BITS), x[v]);
    vec_exp2_shifted(x, n, VEC_RAISED_BITS, 1);
#endif
}

VEC_INLINE vec vec_exp(vec x) {
    static const float terms[] = {0.0013814602f, 0.00836871534f, 0.0416683879f, 0.166665206f, 0.499999934f, 1, 1};
    x = vec_min(vec_splat(89.0f), vec_max(vec_splat(-104.0f), x));
    vec whole = vec_round(x * VEC_LOG2E);
    // Cody-Waite reduction: ln 2 is split in two, and the first part has so few bits that its product is exact.
    vec rest = vec_fma(whole, vec_splat(2.12194440e-4f), vec_fma(whole, vec_splat(-0.693359375f), x));
    vec half = vec_round(whole * 0.5f); // scaling in two steps can reach infinity and the subnormal numbers
    return vec_scale2(vec_scale2(vec_polynomial(rest, terms, 7), half), whole - half);
}

// The sigmoid of x, where `small` is e^-|x|.
VEC_INLINE vec vec_sigmoid_from(vec x, vec small) {
    vec one = vec_splat(1.0f);
    return vec_select(vec_less(x, vec_zero()), small, one) / (one + small);
}

// The relative error grows with -x, to 2e-6 at -30.
VEC_INLINE vec vec_sigmoid(vec x) {
    return vec_sigmoid_from(x, vec_exp2_gradual(vec_abs(x) * -VEC_LOG2E));
}

VEC_INLINE vec vec_tanh(vec x) {
    static const float terms[] = {0.0164375742f, -0.0526718101f, 0.13320725f, -0.333329466f};
    vec size = vec_abs(x), square = x * x, small = vec_exp2(size * (-2 * VEC_LOG2E));
    vec near_zero = vec_fma(vec_polynomial(square, terms, 4) * square, size, size);
    return vec_with_sign(vec_select(vec_less(size, vec_splat(0.55f)), near_zero, (1.0f - small) / (1.0f + small)), x);
}

// The probability that a standard normal variable exceeds x >= 0, with an absolute error below 1e-7. The polynomial
// fits its base-2 logarithm, and keeps falling beyond the range that it was fitted on.
VEC_INLINE void vec_normal_tail_each(vec *x, int n) {
    static const float terms[] = {-9.93280852e-07f, 1.7348432e-05f, -8.43097769e-05f,
                                  -0.000369666408f, 0.00734154924f, -0.0526650727f,
                                  -0.459162106f,    -1.15110923f,   -1.0f};
    vec_polynomial_each(x, n, terms, 9);
    vec_exp2_each(x, n);
}

VEC_INLINE vec vec_erf(vec x) {
    static const float terms[] = {0.00471800185f, -0.026757191f, 0.112828229f, -0.376126086f, 1.12837917f};
    vec size = vec_abs(x);
    vec near_zero = vec_polynomial(x * x, terms, 5) * size;
    vec tail = size * VEC_SQRT2;
    vec_normal_tail_each(&tail, 1);
    vec far = vec_fma(tail, vec_splat(-2.0f), vec_splat(1.0f));
    return vec_with_sign(vec_select(vec_less(size, vec_splat(0.5f)), near_zero, far), x);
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
    vec twice = x * vec_fma(x * x, vec_splat(2 * root_of_2_over_pi * cubic), vec_splat(2 * root_of_2_over_pi));
    return x * vec_sigmoid_from(twice, vec_exp2(vec_abs(twice) * -VEC_LOG2E));
}

VEC_INLINE vec vec_clamp(vec x, vec low, vec high) {
    return vec_min(high, vec_max(low, x));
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
