// Means and variances, and normalising by them. Deviations are squared after the mean is taken off, so a large
// mean costs no accuracy, and a constant run has exactly its value as its mean.
#ifndef CPU_KERNELS_NORMALISE_H
#define CPU_KERNELS_NORMALISE_H

#include <stdbool.h>
#include <stdint.h>

// target = (source - mean) / sqrt(variance + epsilon) * scale + bias, along each row.
typedef struct cpu_norm_rows {
    int64_t rows, length;
    const float *source, *scale, *bias; // the last two have `length` elements, or are NULL
    float *target;
    int64_t source_stride, target_stride;
    float epsilon;
    bool centred; // otherwise the mean counts as 0
} cpu_norm_rows;

typedef struct cpu_normalise_kernels {
    void (*rows)(const cpu_norm_rows *rows);
    // These give the mean and the sum of squared deviations from it: of one run, or of each column of a matrix.
    void (*run_moments)(const float *source, int64_t length, float *mean, float *squares);
    void (*column_moments)(const float *source, int64_t stride, int64_t rows, int64_t columns, float *means,
                           float *squares);
} cpu_normalise_kernels;

#endif
