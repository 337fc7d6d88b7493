// Weighted sums of contiguous runs of floats, for Resize and for the col2im stage of ConvTranspose.
#ifndef CPU_KERNELS_RESAMPLE_H
#define CPU_KERNELS_RESAMPLE_H

#include <stdint.h>

// Where runs are single elements, the kernel takes this many rows at once.
#define CPU_RESAMPLE_ROWS 4

// At each position p and row r, the run at target + p * target_step + r * target_row becomes the sum, over taps t, of
// weights[p * taps + t] times the run at source + offsets[p * taps + t] + r * source_row.
typedef struct cpu_resample {
    int64_t positions, taps, rows, length;
    const int64_t *offsets;
    const float *weights, *source;
    float *target;
    int64_t source_row, target_row, target_step;
} cpu_resample;

// Adds each of `count` runs to another, after multiplying it element by element by `weights` unless that is NULL.
typedef struct cpu_scatter_add {
    int64_t count, length;
    const float *source, *weights;
    float *target;
    int64_t source_stride, target_stride;
} cpu_scatter_add;

typedef struct cpu_resample_kernels {
    void (*resample)(const cpu_resample *resample);
    void (*scatter_add)(const cpu_scatter_add *scatter_add);
} cpu_resample_kernels;

#endif
