// Convolution of an image that has few channels and is stored in planes, as the first layer of a network reads it. The
// result is channels-last.
//
// It is the GEMM of gemm.h, on the same panels. There each row of a tile needs a register for its address, and the runs
// of a filter would be only a few elements long. Here a tile is neighbouring pixels, whose inputs are a constant
// distance apart, so it can be as tall as the vector registers allow:
//
//   input + offsets[k]
//   v
//   [ a0  .  a1  .  a2  .  a3 ... ]     With a stride of 2, pixel i adds a_i times row k of the panel.
#ifndef CPU_KERNELS_PLANAR_H
#define CPU_KERNELS_PLANAR_H

#include "cpu/kernels/gemm.h"

#define CPU_PLANAR_MAX_STRIDE 2
#define CPU_PLANAR_MIN_PIXELS 14 // the tallest tile

// One row of the result, and one panel of the filters.
typedef struct cpu_planar_row {
    const float *input;     // with its padding
    const int64_t *offsets; // for each row of the panel
    int64_t K, stride;
    const float *panel;
    const float *bias; // NULL, or readable in whole vectors
    float *output;
    int64_t pixels, pixel_stride, channels;
    fr_activation activation; // see cpu_planar_applies
    // The memory that the caller will read next. Its prefetches are spread over the tiles.
    uintptr_t prefetch;
    int64_t prefetch_bytes;
} cpu_planar_row;

// Whether the kernel can apply this activation itself.
static inline bool cpu_planar_applies(fr_activation_kind kind) {
    return kind == FR_ACT_IDENTITY || kind == FR_ACT_CLAMP || kind == FR_ACT_HARD_SWISH;
}

typedef struct cpu_planar_kernels {
    void (*convolve)(const cpu_planar_row *row);
} cpu_planar_kernels;

#endif
