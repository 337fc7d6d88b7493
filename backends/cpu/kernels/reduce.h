// Reducing lines of a tensor to one number each.
#ifndef CPU_KERNELS_REDUCE_H
#define CPU_KERNELS_REDUCE_H

#include <stdbool.h>
#include <stdint.h>

// The greatest and the least are NaN if any term is.
typedef enum cpu_reduction {
    CPU_SUM,
    CPU_SUM_OF_SQUARES,
    CPU_SUM_OF_ABS,
    CPU_PRODUCT,
    CPU_MAX,
    CPU_MIN,
} cpu_reduction;

// `count` lines of `length` elements. If they lie side by side, `stride` leads along them; otherwise each is
// contiguous, and it leads from one to the next.
typedef struct cpu_reduced_slices {
    cpu_reduction kind;
    const float *source;
    int64_t count, length, stride;
    bool interleaved;
} cpu_reduced_slices;

typedef struct cpu_reduce_kernels {
    // With `accumulate`, what `totals` holds goes into the result.
    void (*reduce)(const cpu_reduced_slices *slices, bool accumulate, float *totals);
    // Where each line's greatest or least element is, first or last. NaN wins. Lines are shorter than 2^24.
    void (*locate)(const cpu_reduced_slices *slices, bool takes_last, int64_t *places);
    void (*divide)(float *totals, int64_t count, float divisor);
    // The least and the greatest of 0 and a run, passing over NaN.
    void (*extent)(const float *source, int64_t length, float extremes[2]);
    // The least and the greatest absolute value in a run, passing over 0 and NaN; infinity and 0 if none is left.
    void (*magnitudes)(const float *source, int64_t length, float *smallest, float *largest);
} cpu_reduce_kernels;

#endif
