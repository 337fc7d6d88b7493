// Selecting the k best elements of a slice, in order. NaN counts as the largest value, and of equal values the first is
// the better.
//
// Each element becomes an integer *key* of 32 or 64 bits, which is greater for a better element. A long slice is taken
// a block at a time, and only the elements whose keys reach a bound become candidates. The bound starts as the kth best
// of the maxima of 2k groups within a block. Whenever the list of candidates is full, it is sorted and cut to k, which
// raises the bound. Short lists are sorted by counting each key's rank in vectors, and long ones by radix.
#ifndef CPU_KERNELS_TOP_K_H
#define CPU_KERNELS_TOP_K_H

#include <stdbool.h>
#include <stdint.h>

#include "ferrule/ferrule.h"

// `count` contiguous slices, each of fewer than 2^32 elements. The strides are from one slice to the next.
typedef struct cpu_top_k {
    ferrule_dtype dtype;
    const void *source;
    void *values;
    int64_t *indices;
    int64_t count, length, k, source_stride, result_stride;
    bool largest;
} cpu_top_k;

typedef struct cpu_top_k_kernels {
    int64_t (*scratch_bytes)(int64_t length, int64_t k);
    void (*select)(const cpu_top_k *slices, void *scratch);
} cpu_top_k_kernels;

#endif
