// Convolutions with only a few results in a group, such as a blur, an FIR filter, or a network's last layer. A GEMM
// puts the results in its lanes, so most would be idle. These kernels fill them in other ways.
//
// *Row* convolution reads planes, and its vectors run along a row of pixels. A padded copy of the input puts every tap
// at a fixed offset. With a stride, each row of the copy is split into phases, so that the pixels stay contiguous:
//
//   input row, stride 2     [ a0 a1 a2 a3 a4 a5 ]   ->   [ a0 a2 a4 | a1 a3 a5 ]
//
// *Dot* convolution reads a channels-last image in place, and its vectors run along the channels. Each result is a dot
// product, whose lanes are summed at the end.
#ifndef CPU_KERNELS_NARROW_CONV_H
#define CPU_KERNELS_NARROW_CONV_H

#include <stdint.h>

// Some rows of each of a group's results.
typedef struct cpu_conv_row {
    const float *input;     // readable in whole vectors
    const int64_t *offsets; // of each of the K taps
    int64_t K, results, pixels;
    int64_t rows, input_row, output_row;
    const float *weights; // [results][K]
    const float *bias;    // or NULL
    float *output;
    int64_t plane_stride; // of the output
} cpu_conv_row;

// One phase of some rows of a plane. Each target row is `before` zeros, `count` pixels that lie `stride` apart in the
// source, and zeros up to `length`. Up to a vector after that may be overwritten too.
typedef struct cpu_phase_copy {
    const float *source;
    float *target;
    int64_t rows, source_row, target_row;
    int64_t before, count, stride, length;
} cpu_phase_copy;

// Pixels in a row whose windows have the same taps inside the image. Those are `planes` planes of `rows` rows of `runs`
// runs of `length` floats. Each stride has a twin for the weights.
typedef struct cpu_conv_dots {
    const float *input, *weights;
    int64_t pixels, pixel_stride, results, result_weights;
    int64_t planes, plane_stride, plane_weights;
    int64_t rows, row_stride, row_weights;
    int64_t runs, run_stride, run_weights;
    int64_t length;
    int64_t ahead;             // from a pixel's window to the part of the image to prefetch; 0 for none
    const float *scale, *bias; // for each result, or NULL
    float *output;
    int64_t output_stride;
} cpu_conv_dots;

typedef struct cpu_narrow_conv_kernels {
    void (*row)(const cpu_conv_row *row);
    void (*copy_phase)(const cpu_phase_copy *copy);
    void (*dots)(const cpu_conv_dots *dots);
} cpu_narrow_conv_kernels;

#endif
