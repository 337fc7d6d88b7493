// Sampling an image at points that come from data, for GridSample and DeformConv, in float32 or float64.
//
// Points go in blocks. `locate` turns a block's coordinates into taps, with vectors along the points:
//
//               point 0  1  2 ...
//   tap 0       [ offset, weight ]      A linear sample in 2-D has four taps. One in the zero padding has a
//   tap 1       [ offset, weight ]      negative offset, and reads no pixel, so that no NaN reaches it.
//   ...
//
// Then `blend` or `pick` sums each point's taps in every channel. Coordinates are worked out in float64, so that
// a large image loses no accuracy. Offsets and strides count elements.
#ifndef CPU_KERNELS_SAMPLE_H
#define CPU_KERNELS_SAMPLE_H

#include "ops/nn/sample.h"

#define CPU_SAMPLE_POINTS 96          // in a block: a multiple of every vector, and of every GEMM tile's height
#define CPU_SAMPLE_MAX_SIZE 0x1000000 // of an axis, and of the magnitude of a base

typedef struct cpu_sample_taps {
    int64_t count, points;
    bool is_double;
    int32_t *offsets; // [count][CPU_SAMPLE_POINTS]
    void *weights;    // the same
} cpu_sample_taps;

// Places the taps in scratch memory of cpu_sample_taps_bytes.
static inline cpu_sample_taps cpu_sample_taps_in(void *scratch, int64_t count, bool is_double) {
    return (cpu_sample_taps){count, 0, is_double, scratch, (int32_t *)scratch + count * CPU_SAMPLE_POINTS};
}

static inline int64_t cpu_sample_taps_bytes(int64_t count) {
    return count * CPU_SAMPLE_POINTS * (int64_t)(sizeof(int32_t) + sizeof(double));
}

// The number of taps along each axis.
static inline int cpu_sample_width(int mode) {
    return mode == FR_SAMPLE_NEAREST ? 1 : mode == FR_SAMPLE_LINEAR ? 2 : 4;
}

// Point i is at values[i * value_stride] * scale + shift, plus bases[i] unless that is NULL.
typedef struct cpu_sample_axis {
    const void *values;
    int64_t value_stride;
    double scale, shift;
    const int32_t *bases; // CPU_SAMPLE_POINTS of them
    int32_t size, stride; // of the image; the stride is not negative
} cpu_sample_axis;

typedef struct cpu_sample_points {
    fr_sampling how;
    int rank;
    bool are_double; // the axes' values
    cpu_sample_axis axes[FR_MAX_RANK];
    const float *factors; // multiply each point's weights, unless this is NULL
    int64_t factor_stride;
} cpu_sample_points;

typedef struct cpu_sample_channels {
    const void *image;
    void *target;
    int64_t count;
    int64_t target_point;                // the stride between points, for `blend`
    int64_t image_stride, target_stride; // between channels, for `pick`
} cpu_sample_channels;

// One row of AffineGrid's result: coordinate d of point i is starts[d] + slopes[d] * places[i].
typedef struct cpu_affine_row {
    int rank;
    bool is_double;
    double starts[3], slopes[3];
    const double *places;
    int64_t points;
    void *target;
} cpu_affine_row;

typedef struct cpu_sample_kernels {
    // Fills the offsets and weights of `taps->points` points.
    void (*locate)(const cpu_sample_points *points, const cpu_sample_taps *taps);
    // From contiguous channels to contiguous channels, with vectors along them.
    void (*blend)(const cpu_sample_taps *taps, const cpu_sample_channels *channels);
    // From any layout to planes, an element at a time.
    void (*pick)(const cpu_sample_taps *taps, const cpu_sample_channels *channels);
    void (*affine_row)(const cpu_affine_row *row);
} cpu_sample_kernels;

#endif
