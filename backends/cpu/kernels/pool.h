// Max and average pooling, done separably. The input rows under a window are first reduced into one row buffer, and
// then the window slides along that buffer:
//
//   input rows              [ p0 p1 p2 p3 p4 ]              each p is `channels` contiguous elements
//   under the window        [ p0 p1 p2 p3 p4 ]
//                                   |  maximum or sum, down each column
//   row buffer     [ before | p0 p1 p2 p3 p4 | after ]      padded with -infinity or 0
//   outputs         \___ y0 ___/  \___ y1 ___/  . . .       `kernel` taps each, `stride` pixels apart
#ifndef CPU_KERNELS_POOL_H
#define CPU_KERNELS_POOL_H

#include <stdbool.h>
#include <stdint.h>

// value = (byte - zero) * scale[channel]
typedef struct cpu_byte_values {
    const float *scale; // readable in whole vectors
    float zero;
    bool is_signed;
} cpu_byte_values;

// Part of a row of the result. An image in planes (NCHW) is pooled a plane at a time, with `channels` set to 1.
typedef struct cpu_pool_row {
    bool is_max;
    int64_t channels;

    // The input rows under the window: `rows` in each of `planes`, which is 1 unless the pooling is 3-D. Each row has
    // `pixels` pixels that are not padding.
    const void *source;
    int64_t pixels, source_stride;
    int64_t planes, plane_stride, rows, row_stride;
    int64_t before, after; // pixels of padding

    // A plane's rows are short, so several of them go through each stage together. They are `source_line` and
    // `target_line` apart, and `pitch` apart in the buffer, which is a multiple of `stride`. Otherwise `lines` is 0.
    int64_t lines, source_line, target_line, pitch;

    int64_t outputs, kernel, stride, dilation;
    void *target;
    int64_t target_stride;
    // An average is the sum divided by the product of `divisor` and the output's entry in `divisors`.
    float divisor;
    const float *divisors;

    // For averages of bytes: the source's values, and the result's. `to.scale` is NULL if the result is floats.
    cpu_byte_values from, to;

    void *buffer; // room for the padded row, or twice for all the lines, and a vector more
} cpu_pool_row;

typedef struct cpu_pool_kernels {
    void (*floats)(const cpu_pool_row *row);
    // These do max pooling only.
    void (*signed_bytes)(const cpu_pool_row *row);
    void (*unsigned_bytes)(const cpu_pool_row *row);
    // For channels last. It rounds as DequantizeLinear, `floats` and QuantizeLinear would.
    void (*average_bytes)(const cpu_pool_row *row);
} cpu_pool_kernels;

#endif
