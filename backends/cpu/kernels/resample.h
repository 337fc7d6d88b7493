// Weighted sums of contiguous runs, for Resize and for the col2im stage of ConvTranspose.
#ifndef CPU_KERNELS_RESAMPLE_H
#define CPU_KERNELS_RESAMPLE_H

#include <stdint.h>

#include "graph/tensor.h"

// Where runs are single elements, the kernel takes this many rows at once.
#define CPU_RESAMPLE_ROWS 4

// At each position p and row r, the run at target + p * target_step + r * target_row becomes the sum, over taps t, of
// weights[p * taps + t] times the run at source + offsets[p * taps + t] + r * source_row.
typedef struct cpu_resample {
    int64_t positions, taps, rows, length;
    int64_t element_size;
    ferrule_dtype source_dtype; // the target's; or bytes, for a target of float32 in runs of over one element
    const int64_t *offsets;
    const void *weights, *source;
    void *target;
    int64_t source_row, target_row, target_step;
} cpu_resample;

// Adds each of `count` runs to another, after multiplying it element by element by `weights` unless that is NULL.
typedef struct cpu_scatter_add {
    int64_t count, length;
    const float *source, *weights;
    float *target;
    int64_t source_stride, target_stride;
} cpu_scatter_add;

typedef void cpu_convert_fn(const void *source, int64_t count, void *target);

typedef struct cpu_resample_kernels {
    // In float32 or float64.
    void (*resample)(const cpu_resample *resample);
    // Copies the runs of one tap, with no weights. An element has 1, 2, 4 or 8 bytes.
    void (*pick)(const cpu_resample *resample);
    // For each integer type. Bytes are resampled in float32, and the others in float64. The way back rounds to the
    // nearest, and saturates.
    cpu_convert_fn *to_reals[FR_DTYPE_COUNT], *from_reals[FR_DTYPE_COUNT];
    void (*scatter_add)(const cpu_scatter_add *scatter_add);
} cpu_resample_kernels;

#endif
