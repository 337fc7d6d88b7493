// Gathers and scatters. Indices are first checked and turned into offsets, and then slices move to or from those.
#ifndef CPU_KERNELS_INDEXED_H
#define CPU_KERNELS_INDEXED_H

#include <stdbool.h>
#include <stdint.h>

#include "ferrule/ferrule.h"

// A matrix of indices into one axis. Strides are in elements.
typedef struct cpu_index_tile {
    const void *indices;
    bool is_wide; // they are int64, and not int32
    int64_t rows, columns, index_row, index_column;
    int64_t size, stride;                // of the axis
    int64_t base, base_row, base_column; // what each index's own place adds to its offset
    bool accumulates;                    // the offsets hold those of earlier axes, and there is no base
} cpu_index_tile;

// `count` slices of `length` elements. They follow each other in `dense`, and lie in `data` at the offsets, which count
// elements. A kernel that only moves them takes any `element_size`.
typedef struct cpu_slices {
    char *data, *dense;
    const int64_t *offsets;
    int64_t count, length, element_size;
} cpu_slices;

// See fr_cpu_parallel.
static inline int64_t cpu_slice_cost(int64_t bytes) {
    return bytes / 2 + 4;
}

typedef void cpu_slices_fn(const cpu_slices *slices);
typedef enum cpu_scatter_reduction {
    CPU_SCATTER_ADD,
    CPU_SCATTER_MUL,
    CPU_SCATTER_MAX,
    CPU_SCATTER_MIN,
} cpu_scatter_reduction;

typedef struct cpu_indexed_kernels {
    // Returns the tile's offsets, row by row: in `room`, or the indices themselves if they are just that. If an index
    // is out of range it returns NULL, and that index in `bad`.
    const int64_t *(*resolve)(const cpu_index_tile *tile, int64_t *room, int64_t *bad);
    cpu_slices_fn *gather, *scatter;
    // The scatter that combines each slice with what is there, in order. `dtype` is in CPU_NUMBER_TYPES.
    cpu_slices_fn *(*find_reduction)(cpu_scatter_reduction reduction, ferrule_dtype dtype);
} cpu_indexed_kernels;

#endif
