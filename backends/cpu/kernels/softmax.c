#include "cpu/kernels/softmax.h"

#include "cpu/vector/more_functions.h"

// The greatest may pass over a NaN, which then reaches every result through the sum.
VEC_INLINE vec greatest_of(const float *x, int64_t whole, int left) {
    vec even = vec_select(vec_first_lanes(left), vec_load_part(x + whole, left), vec_splat(-INFINITY)), odd = even;
    int64_t i = 0;
    for (; i + 2 * VEC_LANES <= whole; i += 2 * VEC_LANES) {
        even = vec_max(even, vec_load(x + i));
        odd = vec_max(odd, vec_load(x + i + VEC_LANES));
    }
    if (i < whole) even = vec_max(even, vec_load(x + i));
    return vec_splat(vec_largest(vec_max(even, odd)));
}

VEC_INLINE vec raised(vec x, vec greatest) {
    return vec_exp2_gradual((x - greatest) * VEC_LOG2E);
}

VEC_INLINE void contiguous_line(const float *x, float *y, int64_t length, bool is_log) {
    int64_t whole = (length - 1) / VEC_LANES * VEC_LANES;
    int left = (int)(length - whole);
    vec greatest = greatest_of(x, whole, left), last = vec_load_part(x + whole, left);
    vec last_power = vec_select(vec_first_lanes(left), raised(last, greatest), vec_zero()), sums = last_power;
    for (int64_t i = 0; i < whole; i += VEC_LANES) {
        vec power = raised(vec_load(x + i), greatest);
        if (!is_log) vec_store(y + i, power);
        sums += power;
    }
    if (is_log) {
        vec logarithm = vec_log(vec_splat(vec_sum(sums)));
        for (int64_t i = 0; i < whole; i += VEC_LANES) vec_store(y + i, vec_load(x + i) - greatest - logarithm);
        vec_store_part(y + whole, last - greatest - logarithm, left);
    } else {
        vec factor = vec_splat(1 / vec_sum(sums));
        for (int64_t i = 0; i < whole; i += VEC_LANES) vec_store(y + i, vec_load(y + i) * factor);
        vec_store_part(y + whole, last_power * factor, left);
    }
}

static void contiguous(const cpu_softmax_lines *lines) {
    for (int64_t line = 0; line < lines->count; line++) {
        const float *x = lines->source + line * lines->source_stride;
        float *y = lines->target + line * lines->target_stride;
        if (lines->is_log)
            contiguous_line(x, y, lines->length, true);
        else
            contiguous_line(x, y, lines->length, false);
    }
}

VEC_INLINE void strip(cpu_softmax_lines lines, int64_t first, int64_t count) {
    const float *x = lines.source + first;
    float *y = lines.target + first;
    vec greatest = vec_splat(-INFINITY), sum = vec_zero();
    for (int64_t i = 0; i < lines.length; i++)
        greatest = vec_max(greatest, vec_load_upto(x + i * lines.source_stride, count));
    for (int64_t i = 0; i < lines.length; i++) {
        vec value = vec_load_upto(x + i * lines.source_stride, count), power = raised(value, greatest);
        vec_store_upto(y + i * lines.target_stride, lines.is_log ? value - greatest : power, count);
        sum += power;
    }
    vec term = lines.is_log ? vec_log(sum) : 1.0f / sum;
    for (int64_t i = 0; i < lines.length; i++) {
        vec value = vec_load_upto(y + i * lines.target_stride, count);
        vec_store_upto(y + i * lines.target_stride, lines.is_log ? value - term : value * term, count);
    }
}

static void side_by_side(const cpu_softmax_lines *lines) {
    int64_t first = 0;
    for (; first + VEC_LANES <= lines->count; first += VEC_LANES) strip(*lines, first, VEC_LANES);
    if (first < lines->count) strip(*lines, first, lines->count - first);
}

const cpu_softmax_kernels CPU_KERNELS(softmax) = {contiguous, side_by_side};
