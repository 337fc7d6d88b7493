#include "cpu/kernels/normalise.h"

#include <math.h>

#include "cpu/vector/typed.h"

// The number of independent accumulators, which hide the latency of an addition.
#define WAYS 4
#define PREFETCH_ROWS 2
#define LINE_BYTES 64

VEC_INLINE vec add_deviation(ferrule_dtype type, vec sum, vec deviation, bool squared) {
    return squared ? tvec_fma(type, deviation, deviation, sum) : tvec_add(type, sum, deviation);
}

// This and the next give their result in every lane.
VEC_INLINE vec sum_deviations(ferrule_dtype type, const char *x, int64_t length, vec from, bool squared) {
    const int64_t lanes = tvec_lanes(type);
    vec sums[WAYS] = {0};
    for (; length >= WAYS * lanes; length -= WAYS * lanes, x += WAYS * TVEC_BYTES)
        VEC_FOR (k, WAYS, WAYS)
            sums[k] = add_deviation(type, sums[k], tvec_subtract(type, tvec_load(x + k * TVEC_BYTES), from), squared);
    for (; length >= lanes; length -= lanes, x += TVEC_BYTES)
        sums[0] = add_deviation(type, sums[0], tvec_subtract(type, tvec_load(x), from), squared);
    if (length) {
        const vec deviation = tvec_subtract(type, tvec_load_upto(type, x, length), from);
        sums[1] = add_deviation(type, sums[1], tvec_and(tvec_first_lanes(type, length), deviation), squared);
    }
    return tvec_total(type, tvec_add(type, tvec_add(type, sums[0], sums[1]), tvec_add(type, sums[2], sums[3])));
}

VEC_INLINE vec mean_of(ferrule_dtype type, const char *x, int64_t length, vec share) {
    const vec first = tvec_broadcast(type, x);
    return tvec_add(type, first, tvec_multiply(type, sum_deviations(type, x, length, first, false), share));
}

VEC_INLINE vec reciprocal(ferrule_dtype type, vec v) {
    return tvec_divide(type, tvec_of(type, 1), v);
}

// `at` is in bytes from the start of the row.
VEC_INLINE void store_normalised(ferrule_dtype type, const cpu_norm_rows *p, const char *x, char *y, int64_t at,
                                 int64_t left, vec mean, vec factor) {
    vec value = tvec_multiply(type, tvec_subtract(type, tvec_load_upto(type, x + at, left), mean), factor);
    const vec scale = p->scale ? tvec_load_upto(type, (const char *)p->scale + at, left) : tvec_of(type, 1);
    value = p->bias ? tvec_fma(type, value, scale, tvec_load_upto(type, (const char *)p->bias + at, left))
                    : tvec_multiply(type, value, scale);
    tvec_store_upto(type, y + at, value, left);
}

// Takes `count` rows through each stage together, so that one row's reduction overlaps the other's.
VEC_INLINE void normalise_some(ferrule_dtype type, const cpu_norm_rows *p, int64_t first, int count, vec share) {
    const int64_t size = tvec_size(type), x_step = p->source_stride * size, y_step = p->target_stride * size;
    const char *source = (const char *)p->source + first * x_step;
    vec means[2], factors[2];
    VEC_FOR (r, 2, count) means[r] = p->centred ? mean_of(type, source + r * x_step, p->length, share) : vec_zero();
    VEC_FOR (r, 2, count) {
        const vec variance =
            tvec_multiply(type, sum_deviations(type, source + r * x_step, p->length, means[r], true), share);
        factors[r] = reciprocal(type, tvec_sqrt(type, tvec_add(type, variance, tvec_of(type, p->epsilon))));
    }
    VEC_FOR (r, 2, count) {
        const char *x = source + r * x_step;
        char *y = (char *)p->target + (first + r) * y_step;
        int64_t at = 0;
        for (; at + LINE_BYTES <= p->length * size; at += LINE_BYTES) {
            // Rows are read in one pass and written in another, so the hardware's prefetcher would fetch in fits and
            // starts.
            vec_prefetch_l1((uintptr_t)x + PREFETCH_ROWS * x_step + at);
            vec_prefetch_l1((uintptr_t)y + PREFETCH_ROWS * y_step + at);
            VEC_FOR (k, 4, LINE_BYTES / TVEC_BYTES)
                store_normalised(type, p, x, y, at + k * TVEC_BYTES, tvec_lanes(type), means[r], factors[r]);
        }
        for (; at < p->length * size; at += TVEC_BYTES)
            store_normalised(type, p, x, y, at, p->length - at / size, means[r], factors[r]);
    }
}

VEC_INLINE void normalise_as(ferrule_dtype type, const cpu_norm_rows *rows) {
    const cpu_norm_rows p = *rows;
    const vec share = reciprocal(type, tvec_of(type, (double)p.length));
    int64_t row = 0;
    for (; row + 2 <= p.rows; row += 2) normalise_some(type, &p, row, 2, share);
    if (row < p.rows) normalise_some(type, &p, row, 1, share);
}

static void normalise_rows(const cpu_norm_rows *rows) {
    if (rows->is_double)
        normalise_as(FERRULE_FLOAT64, rows);
    else
        normalise_as(FERRULE_FLOAT32, rows);
}

VEC_INLINE void run_moments_as(ferrule_dtype type, const void *source, int64_t length, void *mean, void *squares) {
    const vec found = mean_of(type, source, length, reciprocal(type, tvec_of(type, (double)length)));
    tvec_store_first(type, mean, found);
    tvec_store_first(type, squares, sum_deviations(type, source, length, found, true));
}

static void run_moments(bool is_double, const void *source, int64_t length, void *mean, void *squares) {
    if (is_double)
        run_moments_as(FERRULE_FLOAT64, source, length, mean, squares);
    else
        run_moments_as(FERRULE_FLOAT32, source, length, mean, squares);
}

// The moments of a strip of columns that is `vectors` wide. Each vector has `left` lanes, or all of them.
VEC_INLINE void strip_moments(ferrule_dtype type, const char *x, int64_t step, int64_t rows, int vectors, int64_t left,
                              char *means, char *squares) {
    vec from[WAYS], sums[WAYS];
    VEC_FOR (k, WAYS, vectors) from[k] = tvec_load_upto(type, x + k * TVEC_BYTES, left);
    VEC_FOR (squared, 2, 2) {
        VEC_FOR (k, WAYS, vectors) sums[k] = vec_zero();
        for (int64_t row = 0; row < rows; row++) {
            VEC_FOR (k, WAYS, vectors) {
                const vec term = tvec_load_upto(type, x + row * step + k * TVEC_BYTES, left);
                sums[k] = add_deviation(type, sums[k], tvec_subtract(type, term, from[k]), squared);
            }
        }
        VEC_FOR (k, WAYS, vectors) {
            if (!squared) from[k] = tvec_add(type, from[k], tvec_divide(type, sums[k], tvec_of(type, (double)rows)));
            tvec_store_upto(type, (squared ? squares : means) + k * TVEC_BYTES, squared ? sums[k] : from[k], left);
        }
    }
}

VEC_INLINE void column_moments_as(ferrule_dtype type, const char *x, int64_t stride, int64_t rows, int64_t columns,
                                  char *means, char *squares) {
    const int64_t size = tvec_size(type), lanes = tvec_lanes(type), step = stride * size, bytes = columns * size;
    int64_t at = 0;
    for (; at + WAYS * TVEC_BYTES <= bytes; at += WAYS * TVEC_BYTES)
        strip_moments(type, x + at, step, rows, WAYS, lanes, means + at, squares + at);
    for (; at + 2 * TVEC_BYTES <= bytes; at += 2 * TVEC_BYTES)
        strip_moments(type, x + at, step, rows, 2, lanes, means + at, squares + at);
    for (; at < bytes; at += TVEC_BYTES)
        strip_moments(type, x + at, step, rows, 1, columns - at / size, means + at, squares + at);
}

static void column_moments(bool is_double, const void *source, int64_t stride, int64_t rows, int64_t columns,
                           void *means, void *squares) {
    if (is_double)
        column_moments_as(FERRULE_FLOAT64, source, stride, rows, columns, means, squares);
    else
        column_moments_as(FERRULE_FLOAT32, source, stride, rows, columns, means, squares);
}

const cpu_normalise_kernels CPU_KERNELS(normalise) = {normalise_rows, run_moments, column_moments};
