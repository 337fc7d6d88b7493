#include "cpu/kernels/resample.h"

#include "cpu/vector/vector.h"

VEC_INLINE void resample_vector(const float *source, const int64_t *offsets, const float *weights, int64_t taps,
                                float *target, int64_t left) {
    vec sum = vec_load_upto(source + offsets[0], left) * weights[0];
    for (int64_t t = 1; t < taps; t++)
        sum = vec_fma(vec_load_upto(source + offsets[t], left), vec_splat(weights[t]), sum);
    vec_store_upto(target, sum, left);
}

VEC_INLINE void resample_runs(const cpu_resample *p, int64_t taps) {
    for (int64_t position = 0; position < p->positions; position++) {
        const int64_t *offsets = p->offsets + position * taps;
        const float *weights = p->weights + position * taps;
        for (int64_t row = 0; row < p->rows; row++) {
            const float *source = p->source + row * p->source_row;
            float *target = p->target + position * p->target_step + row * p->target_row;
            int64_t i = 0;
            for (; i + VEC_LANES <= p->length; i += VEC_LANES)
                resample_vector(source + i, offsets, weights, taps, target + i, VEC_LANES);
            if (i < p->length) resample_vector(source + i, offsets, weights, taps, target + i, p->length - i);
        }
    }
}

// For runs of one element. It takes `rows` rows at once, so that they share the loads of offsets and weights.
VEC_INLINE void resample_elements(const cpu_resample *p, int64_t taps, int64_t first, int rows) {
    for (int64_t position = 0; position < p->positions; position++) {
        float sums[CPU_RESAMPLE_ROWS];
        for (int64_t t = 0; t < taps; t++) {
            const float *source = p->source + first * p->source_row + p->offsets[position * taps + t];
            float weight = p->weights[position * taps + t];
            VEC_UNROLL
            for (int r = 0; r < rows; r++) sums[r] = (t ? sums[r] : -0.0f) + weight * source[r * p->source_row];
        }
        VEC_UNROLL
        for (int r = 0; r < rows; r++) p->target[(first + r) * p->target_row + position * p->target_step] = sums[r];
    }
}

VEC_INLINE void resample_with(const cpu_resample *p, int64_t taps) {
    if (p->length > 1) {
        resample_runs(p, taps);
        return;
    }
    int64_t row = 0;
    for (; row + CPU_RESAMPLE_ROWS <= p->rows; row += CPU_RESAMPLE_ROWS)
        resample_elements(p, taps, row, CPU_RESAMPLE_ROWS);
    for (; row < p->rows; row++) resample_elements(p, taps, row, 1);
}

static void resample(const cpu_resample *given) {
    const cpu_resample p = *given;
    if (p.taps == 1)
        resample_with(&p, 1);
    else if (p.taps == 2)
        resample_with(&p, 2);
    else if (p.taps > 2)
        resample_with(&p, p.taps);
}

VEC_INLINE void scatter_add_vector(const cpu_scatter_add *p, int64_t run, int64_t i, int64_t left) {
    float *target = p->target + run * p->target_stride + i;
    vec term = vec_load_upto(p->source + run * p->source_stride + i, left), sum = vec_load_upto(target, left);
    vec_store_upto(target, p->weights ? vec_fma(term, vec_load_upto(p->weights + i, left), sum) : sum + term, left);
}

// Short runs are added element by element, because a masked load stalls on an earlier store that its vector overlaps.
static void scatter_add(const cpu_scatter_add *given) {
    const cpu_scatter_add p = *given;
    enum { MIN_VECTOR_RUN = 4 };
    if (p.length < MIN_VECTOR_RUN) {
        for (int64_t i = 0; i < p.length; i++) {
            float weight = p.weights ? p.weights[i] : 1;
            for (int64_t run = 0; run < p.count; run++)
                p.target[run * p.target_stride + i] += weight * p.source[run * p.source_stride + i];
        }
        return;
    }
    for (int64_t run = 0; run < p.count; run++) {
        int64_t i = 0;
        for (; i + VEC_LANES <= p.length; i += VEC_LANES) scatter_add_vector(&p, run, i, VEC_LANES);
        if (i < p.length) scatter_add_vector(&p, run, i, p.length - i);
    }
}

const cpu_resample_kernels CPU_KERNELS(resample) = {resample, scatter_add};
