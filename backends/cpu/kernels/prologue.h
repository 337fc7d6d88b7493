// What a pointwise convolution applies to its input before it multiplies: a batch normalisation or a gate, and then an
// activation.
#ifndef CPU_KERNELS_PROLOGUE_H
#define CPU_KERNELS_PROLOGUE_H

#include "ops/activation.h"

// target = activation((source - mean) * factor + offset), with one mean, factor and offset for each channel.
typedef struct cpu_prologue {
    int64_t channels;
    const float *mean, *factor, *offset; // for a gate, the first and the last are NULL
    fr_activation activation;            // see cpu_prologue_applies
} cpu_prologue;

static inline bool cpu_prologue_applies(fr_activation_kind kind) {
    return kind == FR_ACT_IDENTITY || kind == FR_ACT_CLAMP || kind == FR_ACT_SWISH;
}

typedef struct cpu_prologue_kernels {
    // The target's rows have room for whole vectors.
    void (*apply)(const cpu_prologue *prologue, const float *source, int64_t source_stride, float *target,
                  int64_t target_stride, int64_t rows);
} cpu_prologue_kernels;

#endif
