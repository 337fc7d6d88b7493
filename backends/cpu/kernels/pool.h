// Pooling, one axis after another: the rows under a window are joined into one, and then the window slides along it.
#ifndef CPU_KERNELS_POOL_H
#define CPU_KERNELS_POOL_H

#include <stdbool.h>
#include <stdint.h>

// Part of one row of the result. Pixels are `channels` contiguous elements: one, if the image is in planes.
typedef struct cpu_pool_row {
    bool is_max;
    int64_t channels;

    // The rows under the window form a grid, and each has `pixels` inside the image.
    const void *source;
    int64_t pixels, source_stride;
    int64_t planes, plane_stride, rows, row_stride;
    int64_t before, after; // pixels of padding

    int64_t outputs, kernel, stride, dilation;
    void *target;
    int64_t target_stride;
    // An average is the sum divided by the product of `divisor` and the output's entry in `divisors`.
    float divisor;
    const float *divisors;

    void *joined; // room for the padded row, and a vector more
} cpu_pool_row;

typedef struct cpu_pool_kernels {
    void (*floats)(const cpu_pool_row *row);
    // These find only the greatest.
    void (*signed_bytes)(const cpu_pool_row *row);
    void (*unsigned_bytes)(const cpu_pool_row *row);
} cpu_pool_kernels;

#endif
