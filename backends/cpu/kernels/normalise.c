#include "cpu/kernels/normalise.h"

#include <math.h>

#include "cpu/kernels/tiles.h"
#include "cpu/vector/vector.h"

// The number of independent accumulators, which hide the latency of an addition.
#define WAYS 4
#define PREFETCH_ROWS 2

VEC_INLINE vec add_deviation(vec sum, vec deviation, bool squared) {
    return squared ? vec_fma(deviation, deviation, sum) : sum + deviation;
}

VEC_INLINE float sum_deviations(const float *x, int64_t length, float from, bool squared) {
    vec sums[WAYS] = {0};
    int64_t i = 0;
    for (; i + WAYS * VEC_LANES <= length; i += WAYS * VEC_LANES) {
        VEC_UNROLL
        for (int k = 0; k < WAYS; k++)
            sums[k] = add_deviation(sums[k], vec_load(x + i + k * VEC_LANES) - from, squared);
    }
    for (; i + VEC_LANES <= length; i += VEC_LANES) sums[0] = add_deviation(sums[0], vec_load(x + i) - from, squared);
    if (i < length) {
        vec deviation = vec_load_part(x + i, (int)(length - i)) - from;
        sums[1] = add_deviation(sums[1], vec_select(vec_first_lanes(length - i), deviation, vec_zero()), squared);
    }
    return vec_reduce_add((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

VEC_INLINE float mean_of(const float *x, int64_t length) {
    return x[0] + sum_deviations(x, length, x[0], false) * (1 / (float)length);
}

// Rows are read in one pass and written in another, so the hardware's prefetcher would fetch in fits and starts.
VEC_INLINE void prefetch_line(const cpu_norm_rows *p, int64_t row, int64_t i) {
    vec_prefetch_l1((uintptr_t)p->source + (row * p->source_stride + i) * sizeof(float));
    vec_prefetch_l1((uintptr_t)p->target + (row * p->target_stride + i) * sizeof(float));
}

VEC_INLINE void store_normalised(const cpu_norm_rows *p, int64_t row, int64_t i, int64_t left, float mean,
                                 float factor) {
    vec value = (vec_load_upto(p->source + row * p->source_stride + i, left) - mean) * factor;
    vec scale = p->scale ? vec_load_upto(p->scale + i, left) : vec_splat(1.0f);
    value = p->bias ? vec_fma(value, scale, vec_load_upto(p->bias + i, left)) : value * scale;
    vec_store_upto(p->target + row * p->target_stride + i, value, left);
}

// Takes `count` rows through each stage together, so that one row's reduction overlaps the other's.
VEC_INLINE void normalise_some(const cpu_norm_rows *p, int64_t first, int count) {
    float means[2], factors[2];
    VEC_UNROLL
    for (int r = 0; r < count; r++)
        means[r] = p->centred ? mean_of(p->source + (first + r) * p->source_stride, p->length) : 0;
    VEC_UNROLL
    for (int r = 0; r < count; r++) {
        float squares = sum_deviations(p->source + (first + r) * p->source_stride, p->length, means[r], true);
        factors[r] = 1 / sqrtf(squares * (1 / (float)p->length) + p->epsilon);
    }
    VEC_UNROLL
    for (int r = 0; r < count; r++) {
        int64_t i = 0;
        for (; i + LINE_FLOATS <= p->length; i += LINE_FLOATS) {
            prefetch_line(p, first + r + PREFETCH_ROWS, i);
            VEC_UNROLL
            for (int k = 0; k < LINE_FLOATS; k += VEC_LANES)
                store_normalised(p, first + r, i + k, VEC_LANES, means[r], factors[r]);
        }
        for (; i < p->length; i += VEC_LANES) store_normalised(p, first + r, i, p->length - i, means[r], factors[r]);
    }
}

static void normalise_rows(const cpu_norm_rows *rows) {
    const cpu_norm_rows p = *rows;
    int64_t row = 0;
    for (; row + 2 <= p.rows; row += 2) normalise_some(&p, row, 2);
    if (row < p.rows) normalise_some(&p, row, 1);
}

static void run_moments(const float *source, int64_t length, float *mean, float *squares) {
    *mean = mean_of(source, length);
    *squares = sum_deviations(source, length, *mean, true);
}

// The moments of a strip of columns that is `vectors` wide. Each vector has `left` lanes, or all of them.
VEC_INLINE void strip_moments(const float *x, int64_t stride, int64_t rows, int vectors, int64_t left, float *means,
                              float *squares) {
    vec from[WAYS], sums[WAYS];
    VEC_UNROLL
    for (int k = 0; k < vectors; k++) from[k] = vec_load_upto(x + k * VEC_LANES, left);
    VEC_UNROLL
    for (int squared = 0; squared < 2; squared++) {
        VEC_UNROLL
        for (int k = 0; k < vectors; k++) sums[k] = vec_zero();
        for (int64_t row = 0; row < rows; row++) {
            VEC_UNROLL
            for (int k = 0; k < vectors; k++)
                sums[k] =
                    add_deviation(sums[k], vec_load_upto(x + row * stride + k * VEC_LANES, left) - from[k], squared);
        }
        VEC_UNROLL
        for (int k = 0; k < vectors; k++) {
            if (!squared) from[k] += sums[k] / (float)rows;
            vec_store_upto((squared ? squares : means) + k * VEC_LANES, squared ? sums[k] : from[k], left);
        }
    }
}

static void column_moments(const float *source, int64_t stride, int64_t rows, int64_t columns, float *means,
                           float *squares) {
    int64_t i = 0;
    for (; i + WAYS * VEC_LANES <= columns; i += WAYS * VEC_LANES)
        strip_moments(source + i, stride, rows, WAYS, VEC_LANES, means + i, squares + i);
    for (; i + 2 * VEC_LANES <= columns; i += 2 * VEC_LANES)
        strip_moments(source + i, stride, rows, 2, VEC_LANES, means + i, squares + i);
    for (; i < columns; i += VEC_LANES) strip_moments(source + i, stride, rows, 1, columns - i, means + i, squares + i);
}

const cpu_normalise_kernels CPU_KERNELS(normalise) = {normalise_rows, run_moments, column_moments};
