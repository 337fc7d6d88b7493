#include "cpu/kernels/regions.h"

#include <math.h>

#include "cpu/vector/reals.h"

#define MAX_VECTORS 8

typedef struct form {
    cpu_bin_method method;
    bool is_double, is_strided;
} form;

// Computes `vectors` vectors of a bin, from word `at` on. If there is one, it may be partial.
VEC_INLINE void pool_vectors(const cpu_bin_row *p, form f, const cpu_bin_side *columns, int64_t at, int vectors,
                             int64_t left, float *target) {
    const bool from_zero = f.method == CPU_BIN_SUM || p->rows->has_zero || columns->has_zero;
    const float *image = p->image + (f.is_strided ? (at >> f.is_double) * p->channel_stride : at);
    vec totals[MAX_VECTORS];
    VEC_FOR (v, MAX_VECTORS, vectors) totals[v] = real_splat(from_zero ? 0 : -INFINITY, f.is_double);
    for (const cpu_bin_tap *y = p->rows->taps; y < p->rows->taps + p->rows->count; y++) {
        const vec row_weight = real_splat_at(&y->weight, 0, f.is_double);
        for (const cpu_bin_tap *x = columns->taps; x < columns->taps + columns->count; x++) {
            const float *pixel = image + y->offset + x->offset;
            const vec weight = real_multiply(row_weight, real_splat_at(&x->weight, 0, f.is_double), f.is_double);
            const vec least = real_multiply(real_splat_at(&y->least_weight, 0, f.is_double),
                                            real_splat_at(&x->least_weight, 0, f.is_double), f.is_double);
            VEC_FOR (v, MAX_VECTORS, vectors) {
                const vec value = f.is_strided ? real_load_strided(pixel, p->channel_stride, left, f.is_double)
                                               : vec_load_upto(pixel + v * VEC_LANES, left);
                if (f.method == CPU_BIN_SUM) {
                    totals[v] = real_fma(value, weight, totals[v], f.is_double);
                } else if (f.method == CPU_BIN_MAX) {
                    totals[v] = real_max(value, totals[v], f.is_double);
                } else {
                    totals[v] = real_max(real_multiply(value, weight, f.is_double), totals[v], f.is_double);
                    totals[v] = real_max(real_multiply(value, least, f.is_double), totals[v], f.is_double);
                }
            }
        }
    }
    VEC_FOR (v, MAX_VECTORS, vectors) vec_store_upto(target + at + v * VEC_LANES, totals[v], left);
}

VEC_INLINE void pool_bins(const cpu_bin_row *p, cpu_bin_method method, bool is_double) {
    const form contiguous = {method, is_double, false}, strided = {method, is_double, true};
    for (int64_t bin = 0; bin < p->bins; bin++) {
        const cpu_bin_side *columns = &p->columns[bin];
        float *target = p->target + bin * p->target_stride;
        int64_t at = 0;
        if (p->channel_stride) {
            for (; at < p->length; at += VEC_LANES) pool_vectors(p, strided, columns, at, 1, p->length - at, target);
            continue;
        }
        for (; method == CPU_BIN_SUM && at + MAX_VECTORS * VEC_LANES <= p->length; at += MAX_VECTORS * VEC_LANES)
            pool_vectors(p, contiguous, columns, at, MAX_VECTORS, VEC_LANES, target);
        for (; at + 4 * VEC_LANES <= p->length; at += 4 * VEC_LANES)
            pool_vectors(p, contiguous, columns, at, 4, VEC_LANES, target);
        for (; at < p->length; at += VEC_LANES) pool_vectors(p, contiguous, columns, at, 1, p->length - at, target);
    }
}

VEC_INLINE void pool_bins_of(const cpu_bin_row *p, bool is_double) {
    switch (p->method) {
    case CPU_BIN_SUM: pool_bins(p, CPU_BIN_SUM, is_double); break;
    case CPU_BIN_WEIGHTED_MAX: pool_bins(p, CPU_BIN_WEIGHTED_MAX, is_double); break;
    case CPU_BIN_MAX: pool_bins(p, CPU_BIN_MAX, is_double); break;
    }
}

static void pool_row(const cpu_bin_row *row) {
    const cpu_bin_row p = *row;
    if (p.is_double)
        pool_bins_of(&p, true);
    else
        pool_bins_of(&p, false);
}

const cpu_regions_kernels CPU_KERNELS(regions) = {pool_row};
