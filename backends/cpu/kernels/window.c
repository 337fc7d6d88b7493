#include "cpu/kernels/window.h"

#include "cpu/kernels/element_types.h"
#include "cpu/vector/formats.h"
#include "cpu/vector/reals.h"

// Calls `loop` with the run's stride, as a constant if it is a usual one.
#define WITH_STRIDE(loop, p, ...)   \
    if ((p).stride == 1)            \
        loop(&(p), 1, __VA_ARGS__); \
    else if ((p).stride == 2)       \
        loop(&(p), 2, __VA_ARGS__); \
    else                            \
        loop(&(p), (p).stride, __VA_ARGS__)

#define POOLED_TYPES(X) CPU_FLOAT_TYPES(X) X(i8, int8_t, FERRULE_INT8, ) X(u8, uint8_t, FERRULE_UINT8, )

// The choices are made with masks, since a branch on them could not be predicted.
#define DEFINE_GREATEST(name, T, ...)                                                                       \
    VEC_INLINE void greatest_##name(const cpu_tap_run *p, int64_t stride, bool has_indices) {               \
        VEC_LOOP                                                                                            \
        for (int64_t i = 0; i < p->count; i++) {                                                            \
            const T x = ((const T *)p->source)[i * stride], best = ((const T *)p->results)[i];              \
            const T greater = x > best ? x : best;                                                          \
            ((T *)p->results)[i] = isunordered((double)x, 0.0) ? x : greater;                               \
            if (!has_indices) continue;                                                                     \
            const int64_t so_far = p->indices[i];                                                           \
            const int64_t wins = -(int64_t)(!(x <= best) & !isunordered((double)best, 0.0)) | so_far >> 63; \
            p->indices[i] = so_far ^ ((so_far ^ (p->index + i * p->index_step)) & wins);                    \
        }                                                                                                   \
    }                                                                                                       \
    static void keep_greatest_##name(const cpu_tap_run *run) {                                              \
        const cpu_tap_run p = *run;                                                                         \
        if (p.indices) {                                                                                    \
            WITH_STRIDE(greatest_##name, p, true);                                                          \
        } else {                                                                                            \
            WITH_STRIDE(greatest_##name, p, false);                                                         \
        }                                                                                                   \
    }
POOLED_TYPES(DEFINE_GREATEST)

#define DEFINE_POWERS(name, T, ...)                                                                                    \
    VEC_INLINE void powers_##name(const cpu_tap_run *p, int64_t stride, int power) {                                   \
        VEC_LOOP                                                                                                       \
        for (int64_t i = 0; i < p->count; i++) {                                                                       \
            const double x = ((const T *)p->source)[i * stride];                                                       \
            ((double *)p->results)[i] += power == 0 ? x : power == 1 ? fabs(x) : power == 2 ? x * x : fabs(x * x * x); \
        }                                                                                                              \
    }                                                                                                                  \
    static void add_powers_##name(const cpu_tap_run *run) {                                                            \
        const cpu_tap_run p = *run;                                                                                    \
        if (p.power == 0) {                                                                                            \
            powers_##name(&p, p.stride, 0);                                                                            \
        } else if (p.power == 1) {                                                                                     \
            powers_##name(&p, p.stride, 1);                                                                            \
        } else if (p.power == 2) {                                                                                     \
            WITH_STRIDE(powers_##name, p, 2);                                                                          \
        } else if (p.power == 3) {                                                                                     \
            powers_##name(&p, p.stride, 3);                                                                            \
        } else {                                                                                                       \
            for (int64_t i = 0; i < p.count; i++)                                                                      \
                ((double *)p.results)[i] += pow(fabs((double)((const T *)p.source)[i * p.stride]), p.power);           \
        }                                                                                                              \
    }
CPU_FLOAT_TYPES(DEFINE_POWERS)

VEC_INLINE void add_rows_as(const cpu_tap_rows *p, bool is_double) {
    const int64_t words = 1 + is_double, length = p->count * words;
    for (int64_t row = 0; row < p->rows; row++) {
        const float *source = (const float *)p->source + row * length;
        float *target = (float *)p->target + row * p->target_row * words;
        for (int64_t i = 0; p->stride == 1 && i < length; i += VEC_LANES)
            vec_store(target + i, real_fma(vec_load_upto(source + i, length - i), real_splat(1, is_double),
                                           vec_load(target + i), is_double));
        for (int64_t i = 0; p->stride != 1 && i < p->count; i++) {
            if (is_double)
                ((double *)target)[i * p->stride] += ((const double *)source)[i];
            else
                target[i * p->stride] += source[i];
        }
    }
}

static void add_rows(const cpu_tap_rows *rows) {
    const cpu_tap_rows p = *rows;
    if (p.is_double)
        add_rows_as(&p, true);
    else
        add_rows_as(&p, false);
}

#define GREATEST(name, T, dtype, ...) [dtype] = keep_greatest_##name,
#define POWERS(name, T, dtype, ...) [dtype] = add_powers_##name,
const cpu_window_kernels CPU_KERNELS(window) = {{POOLED_TYPES(GREATEST)}, {CPU_FLOAT_TYPES(POWERS)}, add_rows};
