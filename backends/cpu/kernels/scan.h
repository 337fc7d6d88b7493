// Running sums and products. Each is taken in order, so a sum of terms that are not negative never falls. float32 is
// accumulated in float64: models use CumSum for phases and positions, which must not drift along a long axis.
#ifndef CPU_KERNELS_SCAN_H
#define CPU_KERNELS_SCAN_H

#include <stdbool.h>
#include <stdint.h>

#include "ferrule/ferrule.h"

// The most slices in one call.
#define CPU_SCAN_SLICES 512

typedef struct cpu_scan {
    ferrule_dtype dtype;
    const void *source;
    void *target;
    int64_t count, length;       // of the slices
    int64_t along[2], across[2]; // strides of the source and the target: within a slice, and from one to the next
    bool multiplies;
    bool exclusive; // a result leaves out its own term
} cpu_scan;

typedef struct cpu_scan_kernels {
    void (*scan)(const cpu_scan *scan);
} cpu_scan_kernels;

#endif
