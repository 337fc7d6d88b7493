// Depthwise convolution of channels-last images. A tile is one vector of channels at several neighbouring output
// pixels. Each input vector of a row is loaded once, and used for every tap that falls on it:
//
//   input row   x0  x1  x2  x3  x4 ...      each x, w and y is one vector of channels
//   y0 +=       w0  w1  w2
//   y1 +=           w0  w1  w2
//   y2 +=               w0  w1  w2
//
// The kernel also takes grouped convolutions whose groups are so narrow that a vector holds several whole ones. It then
// repeats the above for each distance d below the group's size, with lane c of the input exchanged for lane c ^ d.
#ifndef CPU_KERNELS_DEPTHWISE_H
#define CPU_KERNELS_DEPTHWISE_H

#include "cpu/kernels/image.h"
#include "ops/activation.h"

typedef struct cpu_depthwise {
    cpu_image input, output;
    int64_t kernel[2], stride[2], dilation[2], pad[2]; // for y, then x
    // Laid out as [vector of channels][filter row][distance][tap][lane]. The last vector overlaps the one before it, or
    // is padded if it is the only one. The weight for output channel c multiplies input channel c ^ distance.
    const float *weights;
    const float *bias;        // NULL, or readable in whole vectors
    fr_activation activation; // see cpu_depthwise_applies
    // The channels in a group, which is a power of 2. If it is above 1, the image must have at least a vector of
    // channels, and along x the filter must have three taps, no dilation and a stride of 1 or 2.
    int group;
    float *sums; // if not NULL, each channel's results are added to its element
} cpu_depthwise;

#define CPU_DEPTHWISE_MAX_ROWS 16

// Some pixels in some rows of the output. Tiles go down its rows before they go on to the next channels, so that their
// weights and the input rows that they share are in L1.
typedef struct cpu_patch {
    int64_t y, rows, x, pixels;
} cpu_patch;

// Whether the kernel can apply this activation itself.
static inline bool cpu_depthwise_applies(fr_activation_kind kind) {
    return kind == FR_ACT_IDENTITY || kind == FR_ACT_CLAMP || kind == FR_ACT_HARD_SWISH || kind == FR_ACT_SWISH;
}

typedef struct cpu_depthwise_kernels {
    int group_lanes; // the lanes among which vec_exchange works; a group must be narrower
    void (*convolve)(const cpu_depthwise *conv, cpu_patch patch);
} cpu_depthwise_kernels;

#endif
