// Depthwise convolution of channels-last images.
#ifndef CPU_KERNELS_DEPTHWISE_H
#define CPU_KERNELS_DEPTHWISE_H

#include "cpu/activation.h"
#include "cpu/isa.h"
#include "cpu/kernels/image.h"

typedef struct cpu_depthwise {
    cpu_image input, output;
    int64_t kernel[2], stride[2], dilation[2], pad[2]; // for y, then x
    const float *weights; // for each tap, `weight_stride` floats: one for each channel, padded to whole vectors
    int64_t weight_stride;
    const float *bias;         // NULL, or readable in whole vectors
    cpu_activation activation; // see cpu_depthwise_applies
} cpu_depthwise;

// Whether the kernel can apply this activation itself.
static inline bool cpu_depthwise_applies(cpu_activation_kind kind) {
    return kind == CPU_IDENTITY || kind == CPU_CLAMP || kind == CPU_HARD_SWISH;
}

typedef struct cpu_depthwise_kernels {
    // Computes pixels `begin` to `end - 1` of a row of the output.
    void (*row)(const cpu_depthwise *conv, int64_t y, int64_t begin, int64_t end);
} cpu_depthwise_kernels;

CPU_DECLARE_KERNELS(depthwise);

#endif
