// Depthwise convolution of channels-last images, and convolution in groups so narrow that a vector holds whole ones.
#ifndef CPU_KERNELS_DEPTHWISE_H
#define CPU_KERNELS_DEPTHWISE_H

#include "cpu/kernels/image.h"
#include "ops/activation.h"

typedef struct cpu_depthwise {
    cpu_image input, output;
    int64_t kernel[2], stride[2], dilation[2], pad[2]; // for y, then x
    // For each row of the filter, distance below `group`, and tap of that row, `weight_stride` floats, padded to whole
    // vectors. The one for channel c multiplies input channel c ^ distance.
    const float *weights;
    int64_t weight_stride;
    const float *bias;        // NULL, or readable in whole vectors
    fr_activation activation; // see cpu_depthwise_applies
    // The channels in a group, a power of 2. Above 1 there must be a vector of channels, and along x three taps, no
    // dilation and a stride of 1 or 2.
    int group;
} cpu_depthwise;

// Whether the kernel can apply this activation itself.
static inline bool cpu_depthwise_applies(fr_activation_kind kind) {
    return kind == FR_ACT_IDENTITY || kind == FR_ACT_CLAMP || kind == FR_ACT_HARD_SWISH;
}

typedef struct cpu_depthwise_kernels {
    int group_lanes; // the lanes that groups can share
    // Computes pixels `begin` to `end - 1` of a row of the output.
    void (*row)(const cpu_depthwise *conv, int64_t y, int64_t begin, int64_t end);
} cpu_depthwise_kernels;

#endif
