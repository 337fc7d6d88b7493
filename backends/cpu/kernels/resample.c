#include "cpu/kernels/resample.h"

#include "cpu/kernels/element_types.h"
#include "cpu/vector/formats.h"
#include "cpu/vector/reals.h"

// `source`, `target` and `left` count 32-bit words.
VEC_INLINE void resample_vector(const cpu_resample *p, int64_t first_tap, int64_t taps, bool is_double,
                                const float *source, float *target, int64_t left) {
    vec sum = vec_zero();
    for (int64_t t = 0; t < taps; t++) {
        const vec term = vec_load_upto(source + p->offsets[first_tap + t] * (1 + is_double), left);
        const vec weight = real_splat_at(p->weights, first_tap + t, is_double);
        sum = t ? real_fma(term, weight, sum, is_double) : real_multiply(term, weight, is_double);
    }
    vec_store_upto(target, sum, left);
}

VEC_INLINE void resample_runs(const cpu_resample *p, int64_t taps, bool is_double) {
    const int64_t words = 1 + is_double, length = p->length * words;
    for (int64_t position = 0; position < p->positions; position++) {
        for (int64_t row = 0; row < p->rows; row++) {
            const float *source = (const float *)p->source + row * p->source_row * words;
            float *target = (float *)p->target + (position * p->target_step + row * p->target_row) * words;
            int64_t i = 0;
            for (; i + VEC_LANES <= length; i += VEC_LANES)
                resample_vector(p, position * taps, taps, is_double, source + i, target + i, VEC_LANES);
            if (i < length) resample_vector(p, position * taps, taps, is_double, source + i, target + i, length - i);
        }
    }
}

VEC_INLINE void resample_bytes(const cpu_resample *p, bool is_signed) {
    for (int64_t position = 0; position < p->positions; position++) {
        const int64_t *offsets = p->offsets + position * p->taps;
        const float *weights = (const float *)p->weights + position * p->taps;
        for (int64_t row = 0; row < p->rows; row++) {
            const uint8_t *source = (const uint8_t *)p->source + row * p->source_row;
            float *target = (float *)p->target + position * p->target_step + row * p->target_row;
            for (int64_t i = 0; i < p->length; i += VEC_LANES) {
                vec sum = vec_zero();
                for (int64_t t = 0; t < p->taps; t++)
                    sum = vec_fma(vec_load_bytes_upto(source + offsets[t] + i, is_signed, p->length - i),
                                  vec_splat(weights[t]), sum);
                vec_store_upto(target + i, sum, p->length - i);
            }
        }
    }
}

// Runs of one element go `rows` rows at once, so that they share the loads of offsets and weights.
#define DEFINE_RESAMPLE(name, T, ...)                                                                                \
    VEC_INLINE void resample_elements_##name(const cpu_resample *p, int64_t taps, int64_t first, int rows) {         \
        for (int64_t position = 0; position < p->positions; position++) {                                            \
            T sums[CPU_RESAMPLE_ROWS];                                                                               \
            for (int64_t t = 0; t < taps; t++) {                                                                     \
                const T *source = (const T *)p->source + first * p->source_row + p->offsets[position * taps + t];    \
                const T weight = ((const T *)p->weights)[position * taps + t];                                       \
                VEC_UNROLL                                                                                           \
                for (int r = 0; r < rows; r++) sums[r] = (t ? sums[r] : -0.0f) + weight * source[r * p->source_row]; \
            }                                                                                                        \
            VEC_UNROLL                                                                                               \
            for (int r = 0; r < rows; r++)                                                                           \
                ((T *)p->target)[(first + r) * p->target_row + position * p->target_step] = sums[r];                 \
        }                                                                                                            \
    }                                                                                                                \
    VEC_INLINE void resample_##name(const cpu_resample *p, int64_t taps) {                                           \
        if (p->length > 1) {                                                                                         \
            resample_runs(p, taps, sizeof(T) == sizeof(double));                                                     \
            return;                                                                                                  \
        }                                                                                                            \
        int64_t row = 0;                                                                                             \
        for (; row + CPU_RESAMPLE_ROWS <= p->rows; row += CPU_RESAMPLE_ROWS)                                         \
            resample_elements_##name(p, taps, row, CPU_RESAMPLE_ROWS);                                               \
        for (; row < p->rows; row++) resample_elements_##name(p, taps, row, 1);                                      \
    }
CPU_FLOAT_TYPES(DEFINE_RESAMPLE)

static void resample(const cpu_resample *given) {
    const cpu_resample p = *given;
    if (p.taps < 1) return;
    if (p.source_dtype == FERRULE_UINT8)
        resample_bytes(&p, false);
    else if (p.source_dtype == FERRULE_INT8)
        resample_bytes(&p, true);
    else if (p.source_dtype == FERRULE_FLOAT64)
        resample_f64(&p, p.taps);
    else if (p.taps == 1)
        resample_f32(&p, 1);
    else if (p.taps == 2)
        resample_f32(&p, 2);
    else
        resample_f32(&p, p.taps);
}

// Copies the runs of some rows, which are `size` to 2 * `size` bytes long, as two parts that may overlap. A `size` of 0
// stands for any length.
VEC_INLINE void pick_rows(const cpu_resample *p, int64_t first, int rows, int64_t size, int64_t bytes) {
    const int64_t source_row = p->source_row * p->element_size, target_row = p->target_row * p->element_size;
    for (int64_t position = 0; position < p->positions; position++) {
        const char *source = (const char *)p->source + p->offsets[position] * p->element_size + first * source_row;
        char *target = (char *)p->target + position * p->target_step * p->element_size + first * target_row;
        VEC_FOR (r, CPU_RESAMPLE_ROWS, rows) {
            memcpy(target + r * target_row, source + r * source_row, (size_t)(size ? size : bytes));
            if (size && bytes > size)
                memcpy(target + r * target_row + bytes - size, source + r * source_row + bytes - size, (size_t)size);
        }
    }
}

VEC_INLINE void pick_runs(const cpu_resample *p, int64_t size, int64_t bytes) {
    int64_t row = 0;
    for (; size == bytes && row + CPU_RESAMPLE_ROWS <= p->rows; row += CPU_RESAMPLE_ROWS)
        pick_rows(p, row, CPU_RESAMPLE_ROWS, size, size);
    for (; row < p->rows; row++) pick_rows(p, row, 1, size, bytes);
}

static void pick(const cpu_resample *given) {
    const cpu_resample p = *given;
    const int64_t bytes = p.length * p.element_size;
    if (bytes < 2)
        pick_runs(&p, 1, 1);
    else if (bytes < 4)
        pick_runs(&p, 2, bytes);
    else if (bytes < 8)
        pick_runs(&p, 4, bytes);
    else if (bytes <= 16)
        pick_runs(&p, 8, bytes);
    else
        pick_runs(&p, 0, bytes);
}

// The greatest 64-bit integer is rounded up as a double, so it is not converted back.
#define DEFINE_CONVERSIONS(name, T, dtype, W, lowest, highest)                                              \
    static void to_reals_##name(const void *source, int64_t count, void *target) {                          \
        VEC_LOOP                                                                                            \
        for (int64_t i = 0; i < count; i++) {                                                               \
            if (sizeof(T) == 1)                                                                             \
                ((float *)target)[i] = (float)((const T *)source)[i];                                       \
            else                                                                                            \
                ((double *)target)[i] = (double)((const T *)source)[i];                                     \
        }                                                                                                   \
    }                                                                                                       \
    static void from_reals_##name(const void *source, int64_t count, void *target) {                        \
        if (sizeof(T) == 1) {                                                                               \
            round_to_bytes(source, count, (float)(lowest), target);                                         \
            return;                                                                                         \
        }                                                                                                   \
        for (int64_t i = 0; i < count; i++) {                                                               \
            const double x = rint(((const double *)source)[i]);                                             \
            ((T *)target)[i] = x >= (double)(highest) ? (highest) : x > (double)(lowest) ? (T)x : (lowest); \
        }                                                                                                   \
    }

static void round_to_bytes(const float *source, int64_t count, float lowest, uint8_t *target) {
    for (int64_t i = 0; i < count; i += VEC_LANES) {
        const vec x = vec_max(vec_round(vec_load_upto(source + i, count - i)), vec_splat(lowest));
        vec_store_bytes_upto(target + i, vec_min(x, vec_splat(lowest + UINT8_MAX)), count - i);
    }
}

CPU_INTEGER_TYPES(DEFINE_CONVERSIONS)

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

#define TO_REALS(name, T, dtype, ...) [dtype] = to_reals_##name,
#define FROM_REALS(name, T, dtype, ...) [dtype] = from_reals_##name,
const cpu_resample_kernels CPU_KERNELS(resample) = {
    resample, pick, {CPU_INTEGER_TYPES(TO_REALS)}, {CPU_INTEGER_TYPES(FROM_REALS)}, scatter_add};
