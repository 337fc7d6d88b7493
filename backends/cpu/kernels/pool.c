#include "cpu/kernels/pool.h"

#include "cpu/vector/formats.h"
#include "cpu/vector/more_functions.h"

// Vectors that are worked on together.
#define WAYS 4

VEC_INLINE vec neutral(bool is_max) {
    return vec_splat(is_max ? -INFINITY : 0);
}

// A grid of runs, to be joined element by element.
typedef struct run_grid {
    int64_t outer, outer_stride, inner, inner_stride;
} run_grid;

VEC_INLINE void join_vectors(bool is_max, const float *source, run_grid grid, float factor, float *target, int vectors,
                             int64_t left) {
    vec totals[WAYS];
    VEC_UNROLL
    for (int k = 0; k < vectors; k++) totals[k] = neutral(is_max);
    for (int64_t i = 0; i < grid.outer; i++) {
        for (int64_t j = 0; j < grid.inner; j++) {
            VEC_UNROLL
            for (int k = 0; k < vectors; k++) {
                vec term = vec_load_upto(source + i * grid.outer_stride + j * grid.inner_stride + k * VEC_LANES, left);
                totals[k] = is_max ? vec_max_or_nan(term, totals[k]) : totals[k] + term;
            }
        }
    }
    VEC_UNROLL
    for (int k = 0; k < vectors; k++)
        vec_store_upto(target + k * VEC_LANES, is_max ? totals[k] : totals[k] * factor, left);
}

// `target` may be `source`.
VEC_INLINE void join_runs(bool is_max, const float *source, run_grid grid, int64_t length, float factor,
                          float *target) {
    int64_t i = 0;
    for (; i + WAYS * VEC_LANES <= length; i += WAYS * VEC_LANES)
        join_vectors(is_max, source + i, grid, factor, target + i, WAYS, VEC_LANES);
    for (; i < length; i += VEC_LANES) join_vectors(is_max, source + i, grid, factor, target + i, 1, length - i);
}

VEC_INLINE void pad(bool is_max, float *target, int64_t length) {
    for (int64_t i = 0; i < length; i += VEC_LANES) vec_store(target + i, neutral(is_max));
}

VEC_INLINE void pick_every(bool is_max, const cpu_pool_row *p, int64_t stride) {
    const float *joined = p->joined, *factors = p->factors;
    float *target = p->target;
    VEC_LOOP
    for (int64_t i = 0; i < p->outputs; i++) target[i] = is_max ? joined[i * stride] : joined[i * stride] * factors[i];
}

VEC_INLINE void pool_row_as(bool is_max, const cpu_pool_row *p) {
    int64_t channels = p->channels;
    run_grid rows = {p->planes, p->plane_stride, p->rows, p->row_stride},
             taps = {1, 0, p->kernel, p->dilation * channels};
    float *inside = p->joined + p->before * channels;
    pad(is_max, p->joined, p->before * channels);
    bool has_gaps = p->source_stride != channels;
    for (int64_t i = 0; i < (has_gaps ? p->pixels : 1); i++)
        join_runs(is_max, p->source + i * p->source_stride, rows, has_gaps ? channels : p->pixels * channels, p->factor,
                  inside + i * channels);
    pad(is_max, inside + p->pixels * channels, p->after * channels);

    if (channels > 1 || p->target_stride != 1) {
        for (int64_t i = 0; i < p->outputs; i++)
            join_runs(is_max, p->joined + i * p->stride * channels, taps, channels, is_max ? 1 : p->factors[i],
                      p->target + i * p->target_stride);
        return;
    }
    // In a plane it is quicker to pool at every place, and then keep those that the stride lands on.
    join_runs(is_max, p->joined, taps, (p->outputs - 1) * p->stride + 1, 1, p->joined);
    if (p->stride == 1)
        pick_every(is_max, p, 1);
    else if (p->stride == 2)
        pick_every(is_max, p, 2);
    else
        pick_every(is_max, p, p->stride);
}

static void pool_row(const cpu_pool_row *row) {
    const cpu_pool_row p = *row;
    if (p.is_max)
        pool_row_as(true, &p);
    else
        pool_row_as(false, &p);
}

const cpu_pool_kernels CPU_KERNELS(pool) = {pool_row};
