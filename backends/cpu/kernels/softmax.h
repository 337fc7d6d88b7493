// Softmax and its logarithm.
#ifndef CPU_KERNELS_SOFTMAX_H
#define CPU_KERNELS_SOFTMAX_H

#include <stdbool.h>
#include <stdint.h>

// `count` slices of `length` elements, in one of the two layouts that slices.h draws. The strides are between the
// elements of a slice if they are interleaved, and otherwise between slices.
typedef struct cpu_softmax_slices {
    const float *source;
    float *target;
    int64_t count, length, source_stride, target_stride;
    bool is_log;
} cpu_softmax_slices;

typedef struct cpu_softmax_kernels {
    void (*contiguous)(const cpu_softmax_slices *slices);
    void (*interleaved)(const cpu_softmax_slices *slices);
} cpu_softmax_kernels;

#endif
