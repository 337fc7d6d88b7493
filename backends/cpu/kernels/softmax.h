// Scaling each slice by a sum over it: Softmax, LogSoftmax and LpNormalization.
#ifndef CPU_KERNELS_SOFTMAX_H
#define CPU_KERNELS_SOFTMAX_H

#include <stdbool.h>
#include <stdint.h>

#include "ferrule/ferrule.h"

// A slice whose norm is 0 becomes zeros.
typedef enum cpu_softmax_kind { CPU_SOFTMAX, CPU_LOG_SOFTMAX, CPU_UNIT_L1, CPU_UNIT_L2 } cpu_softmax_kind;

// `count` slices of `length` elements, in one of the two layouts that slices.h draws. The strides are between the
// elements of a slice if they are interleaved, and otherwise between slices.
typedef struct cpu_softmax_slices {
    cpu_softmax_kind kind;
    ferrule_dtype dtype; // float32 or float64
    const void *source;
    void *target;
    int64_t count, length, source_stride, target_stride;
    bool interleaved;
} cpu_softmax_slices;

typedef struct cpu_softmax_kernels {
    void (*slices)(const cpu_softmax_slices *slices);
} cpu_softmax_kernels;

#endif
