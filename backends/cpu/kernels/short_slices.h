// A contiguous slice of a few elements would leave most of a vector idle. So kernels take such slices a group at a
// time, and interleave them (see slices.h) in a buffer whose rows have CPU_GROUP_SLICES elements.
#ifndef CPU_KERNELS_SHORT_SLICES_H
#define CPU_KERNELS_SHORT_SLICES_H

#include "cpu/vector/vector.h"

#define CPU_GROUP_SLICES 64
#define CPU_SHORT_LENGTH 32

typedef struct cpu_slice_group {
    _Alignas(64) char bytes[CPU_SHORT_LENGTH * CPU_GROUP_SLICES * sizeof(uint64_t)];
} cpu_slice_group;

// `count` slices of `length` elements of `size` bytes, whose starts are `stride` elements apart.
typedef struct cpu_short_slices {
    int64_t size, count, length, stride;
} cpu_short_slices;

#define fr_cpu_interleave CPU_KERNELS(interleave)
#define fr_cpu_deinterleave CPU_KERNELS(deinterleave)
void fr_cpu_interleave(cpu_short_slices slices, const void *source, cpu_slice_group *group);
void fr_cpu_deinterleave(cpu_short_slices slices, const cpu_slice_group *group, void *target);

#endif
