#include "cpu/kernels/softmax.h"

#include "cpu/vector/more_functions.h"

// The maximum may ignore a NaN, which still reaches every result through the sum.
VEC_INLINE vec maximum_of(const float *x, int64_t whole, int left) {
    vec even = vec_select(vec_first_lanes(left), vec_load_part(x + whole, left), vec_splat(-INFINITY)), odd = even;
    int64_t i = 0;
    for (; i + 2 * VEC_LANES <= whole; i += 2 * VEC_LANES) {
        even = vec_max(even, vec_load(x + i));
        odd = vec_max(odd, vec_load(x + i + VEC_LANES));
    }
    if (i < whole) even = vec_max(even, vec_load(x + i));
    return vec_splat(vec_reduce_max(vec_max(even, odd)));
}

// A sum of exp(x - maximum). For LogSoftmax, the terms that are exactly 1 are counted in `ones` and left out of `sum`.
// Otherwise they would round the small terms away, and a confident prediction would get a loss of exactly 0.
typedef struct powers {
    vec sum, ones;
} powers;

VEC_INLINE vec add_power(powers *total, vec difference, bool is_log) {
    vec power = vec_exp2_gradual(difference * VEC_LOG2E);
    vec one = vec_truth(vec_equal(difference, vec_zero()));
    total->sum += is_log ? power - one : power;
    if (is_log) total->ones += one;
    return power;
}

VEC_INLINE vec logarithm_of(powers total) {
    return vec_log1p(total.sum + (total.ones - 1.0f));
}

VEC_INLINE void contiguous_slice(const float *x, float *y, int64_t length, bool is_log) {
    int64_t whole = (length - 1) / VEC_LANES * VEC_LANES;
    int left = (int)(length - whole);
    vec greatest = maximum_of(x, whole, left), last = vec_load_part(x + whole, left) - greatest;
    powers total = {vec_zero(), vec_zero()};
    vec last_power = add_power(&total, vec_select(vec_first_lanes(left), last, vec_splat(-INFINITY)), is_log);
    for (int64_t i = 0; i < whole; i += VEC_LANES) {
        vec power = add_power(&total, vec_load(x + i) - greatest, is_log);
        if (!is_log) vec_store(y + i, power);
    }
    if (is_log) {
        vec logarithm =
            logarithm_of((powers){vec_splat(vec_reduce_add(total.sum)), vec_splat(vec_reduce_add(total.ones))});
        for (int64_t i = 0; i < whole; i += VEC_LANES) vec_store(y + i, vec_load(x + i) - greatest - logarithm);
        vec_store_part(y + whole, last - logarithm, left);
    } else {
        vec factor = vec_splat(1 / vec_reduce_add(total.sum));
        for (int64_t i = 0; i < whole; i += VEC_LANES) vec_store(y + i, vec_load(y + i) * factor);
        vec_store_part(y + whole, last_power * factor, left);
    }
}

static void contiguous(const cpu_softmax_slices *slices) {
    for (int64_t slice = 0; slice < slices->count; slice++) {
        const float *x = slices->source + slice * slices->source_stride;
        float *y = slices->target + slice * slices->target_stride;
        if (slices->is_log)
            contiguous_slice(x, y, slices->length, true);
        else
            contiguous_slice(x, y, slices->length, false);
    }
}

VEC_INLINE void strip(cpu_softmax_slices slices, int64_t first, int64_t count) {
    const float *x = slices.source + first;
    float *y = slices.target + first;
    vec greatest = vec_splat(-INFINITY);
    powers total = {vec_zero(), vec_zero()};
    for (int64_t i = 0; i < slices.length; i++)
        greatest = vec_max(greatest, vec_load_upto(x + i * slices.source_stride, count));
    for (int64_t i = 0; i < slices.length; i++) {
        vec difference = vec_load_upto(x + i * slices.source_stride, count) - greatest;
        vec power = add_power(&total, difference, slices.is_log);
        vec_store_upto(y + i * slices.target_stride, slices.is_log ? difference : power, count);
    }
    vec term = slices.is_log ? logarithm_of(total) : 1.0f / total.sum;
    for (int64_t i = 0; i < slices.length; i++) {
        vec value = vec_load_upto(y + i * slices.target_stride, count);
        vec_store_upto(y + i * slices.target_stride, slices.is_log ? value - term : value * term, count);
    }
}

static void interleaved(const cpu_softmax_slices *slices) {
    int64_t first = 0;
    for (; first + VEC_LANES <= slices->count; first += VEC_LANES) strip(*slices, first, VEC_LANES);
    if (first < slices->count) strip(*slices, first, slices->count - first);
}

const cpu_softmax_kernels CPU_KERNELS(softmax) = {contiguous, interleaved};
