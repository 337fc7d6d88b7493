// Means and variances, and normalising by them. The variance takes a second pass after the mean is known, so a large
// mean costs no accuracy. The mean is summed relative to the first element, so it is exact for constant data.
#ifndef CPU_KERNELS_NORMALISE_H
#define CPU_KERNELS_NORMALISE_H

#include <stdbool.h>
#include <stdint.h>

// target = (source - mean) / sqrt(variance + epsilon) * scale + bias, along each row.
typedef struct cpu_norm_rows {
    int64_t rows, length;
    const void *source, *scale, *bias; // the last two have `length` elements, or are NULL
    void *target;
    int64_t source_stride, target_stride;
    float epsilon;
    bool centred;   // if false, the mean is taken as 0, which gives RMS normalisation
    bool is_double; // all the elements are float64, and not float32
} cpu_norm_rows;

typedef struct cpu_normalise_kernels {
    void (*rows)(const cpu_norm_rows *rows);
    // These give the mean and the sum of squared deviations from it: of one run, or of each column of a matrix.
    void (*run_moments)(bool is_double, const void *source, int64_t length, void *mean, void *squares);
    void (*column_moments)(bool is_double, const void *source, int64_t stride, int64_t rows, int64_t columns,
                           void *means, void *squares);
} cpu_normalise_kernels;

#endif
