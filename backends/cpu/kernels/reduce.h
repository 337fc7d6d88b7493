// Reducing one-dimensional slices of a tensor to one number each.
#ifndef CPU_KERNELS_REDUCE_H
#define CPU_KERNELS_REDUCE_H

#include <stdbool.h>
#include <stdint.h>

#include "ferrule/ferrule.h"

// CPU_MAX and CPU_MIN give NaN if any element is NaN, and are the only ones for booleans. Integers wrap.
typedef enum cpu_reduction {
    CPU_SUM,
    CPU_SUM_OF_SQUARES,
    CPU_SUM_OF_ABS,
    CPU_PRODUCT,
    CPU_MAX,
    CPU_MIN,
    CPU_WIDE_SUM, // of 32-bit integers, into 64-bit totals
} cpu_reduction;

// `count` slices of `length` elements, in one of the two layouts that slices.h draws. `stride` is between the elements
// of a slice if they are interleaved, and otherwise between slices.
typedef struct cpu_reduced_slices {
    cpu_reduction kind;
    ferrule_dtype dtype;
    const void *source;
    int64_t count, length, stride;
    bool interleaved;
} cpu_reduced_slices;

typedef struct cpu_reduce_kernels {
    // With `accumulate`, the results are combined with what `totals` already holds.
    void (*reduce)(const cpu_reduced_slices *slices, bool accumulate, void *totals);
    // ArgMax or ArgMin: the first or last index of each slice's extreme. A NaN counts as the extreme.
    void (*arg_extreme)(const cpu_reduced_slices *slices, bool takes_last, int64_t *indices);
    // Makes means of sums of floats or of 64-bit integers. A reciprocal would not give 1 as the mean of 41 ones.
    void (*divide)(ferrule_dtype dtype, void *totals, int64_t count, int64_t terms);
    // The minimum and the maximum of the elements and 0, ignoring NaN.
    void (*min_max)(const float *source, int64_t length, float extremes[2]);
    // The smallest and the largest absolute value, ignoring 0 and NaN. If nothing is left, they are infinity and 0.
    void (*magnitudes)(const float *source, int64_t length, float *smallest, float *largest);
    // Converts 16-bit floats, int8 or uint8 elements to float32, and subtracts `centre` from each.
    void (*widen)(const void *source, ferrule_dtype dtype, int64_t length, float centre, float *target);
    // The largest absolute value, or NaN if there is one.
    float (*largest)(const float *source, int64_t length);
} cpu_reduce_kernels;

#endif
